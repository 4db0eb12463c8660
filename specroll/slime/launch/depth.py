"""Decides whether a slime run's engines adapt their depth, and which CUDA graphs they capture."""

from draft.base import DraftKind
from sglang_bridge.adaptive_steps import DEFAULT_DEPTH, graph_batch_sizes
from specroll.slime.conflicts import trains_adapters
from specroll.slime.deployment import is_disaggregated
from specroll.slime.launch import sglang_limits
from specroll.slime.launch.command import SlimeCommand
from specroll.slime.launch.plan import ADAPTIVE, ADAPTIVE_CONFIG, STEPS, TOKENS, TOPK, Plan
from specroll.slime.settings import KEY

_SHAPE_SETTINGS = {"draft_steps", "draft_tokens"}
_SGLANGS_REQUESTS = 48
_OWN_GRAPH_SIZES = ("sglang_cuda_graph_bs", "sglang_cuda_graph_config")
_GRAPH_LIMITS = (
    "sglang_cuda_graph_max_bs_decode",
    "sglang_cuda_graph_max_bs",
    "sglang_max_running_requests",
)


def _why_steps_are_fixed(plan: Plan, kind: DraftKind) -> str | None:
    args, engine = plan.command.namespace(), plan.settings.engine
    wanted = engine.adaptive_steps
    obstacle = sglang_limits.obstacle_to_adaptive_steps(args)
    reproducible = sglang_limits.reproducibility_flag(args)
    depends_on_draft = reproducible and not plan.settings.engine.reproducible
    reasons = {
        f"SGLang cannot adapt their number under {obstacle}": obstacle,
        "SGLang cannot adapt a tree": plan.command.get(TOPK, engine.draft_topk) > 1,
        f"SGLang cannot adapt a {kind.title}": not kind.adapts_steps,
        "SGLang cannot adapt their number with LoRA": trains_adapters(args),
    }
    if not plan.command.get(ADAPTIVE):
        reasons |= {
            f"{KEY}.engine.adaptive_steps is false": wanted is False,
            "slime does not start the engines": plan.command.get("rollout_external_engine_addrs"),
            "prefill and decode run on separate engines": is_disaggregated(args) and not wanted,
            f"timings would decide what is sampled under {reproducible}": depends_on_draft
            and not wanted,
        }
    return next((reason for reason, holds in reasons.items() if holds), None)


def _thin_out_graphs(command: SlimeCommand) -> None:
    """Captures CUDA graphs at fewer batch sizes, since each count of steps has its own."""
    if not any(name.startswith(_OWN_GRAPH_SIZES) for name in command.names()):
        most = next(filter(None, map(command.get, _GRAPH_LIMITS)), _SGLANGS_REQUESTS)
        command.set("sglang_cuda_graph_bs_decode", graph_batch_sizes(most))


def deepen_if_adaptive(plan: Plan) -> None:
    """Raises the default depth, except under DP attention, whose buffers might not hold it."""
    command, is_given = plan.command, plan.settings.engine.model_fields_set & _SHAPE_SETTINGS
    is_open = not (is_given or {STEPS, TOKENS, ADAPTIVE, ADAPTIVE_CONFIG} & set(command.names()))
    is_fixed = _why_steps_are_fixed(plan, plan.kind)
    if is_open and not (is_fixed or sglang_limits.has_dp_attention(command.namespace())):
        plan.section("engine")["draft_steps"] = DEFAULT_DEPTH


def plan_adaptive_steps(plan: Plan, kind: DraftKind) -> None:
    """Adds the flags for adaptive steps, or records why the depth stays fixed."""
    command = plan.command
    plan.fixed_steps_because = _why_steps_are_fixed(plan, kind)
    if plan.fixed_steps_because or not command.get(STEPS):
        return
    if not (command.get(ADAPTIVE) or command.get(ADAPTIVE_CONFIG)):
        folder = plan.new_draft.parent if plan.new_draft else plan.files_folder()
        plan.steps_file = folder / f"adaptive-steps-{command.get(STEPS)}.json"
        command.set(ADAPTIVE_CONFIG, plan.steps_file)
    command.set(ADAPTIVE)
    _thin_out_graphs(command)
