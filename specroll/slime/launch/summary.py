"""Says what a slime run gets from specroll, and why."""

from draft import DraftError
from specroll.model_support import unproved_part
from specroll.slime.conflicts import obstacle_to_trainer_hooks, unreachable_ranks
from specroll.slime.deployment import is_disaggregated
from specroll.slime.draft_store import is_ever_saved
from specroll.slime.hiding import hidden_tool
from specroll.slime.launch.plan import ALGORITHM, DRAFT, Plan
from specroll.slime.settings import KEY, has_engines, has_mtp, trained_kind_in

_NO_TRAINER = "--debug-rollout-only starts no trainer"


def why_draft_is_not_trained(plan: Plan) -> str | None:
    command = plan.command
    if not command.get(ALGORITHM):
        return "the run has no draft"
    if not trained_kind_in(command.namespace()):
        return f"the run speculates with {command.get(ALGORITHM)}, which specroll does not train"
    return _NO_TRAINER if command.get("debug_rollout_only") else plan.frozen_because


def why_target_is_not_verified(plan: Plan) -> str | None:
    command, ranks = plan.command, unreachable_ranks(plan.command.namespace())
    reasons = {
        _NO_TRAINER: command.get("debug_rollout_only"),
        f"{KEY}.verify_target_every is 0": not plan.settings.verify_target_every,
        f"some ranks do not answer with {ranks}": ranks,
    }
    found = (reason for reason, holds in reasons.items() if holds)
    return next(found, obstacle_to_trainer_hooks(command.namespace()))


def _unproved_part(plan: Plan) -> str | None:
    method = plan.command.get("sglang_quantization")
    if method and not plan.target().config.get("quantization_config"):
        return f"the tensors that SGLang itself quantises to {method}"
    if plan.command.get("sglang_enable_eplb"):
        return "the experts, which --sglang-enable-eplb moves"
    return unproved_part(plan.target())


def _draft(plan: Plan) -> str:
    command, args = plan.command, plan.command.namespace()
    if not command.get(ALGORITHM):
        return f"the engines do not speculate, because {plan.without_draft_because}"
    if has_mtp(args) and command.get("mtp_num_layers"):
        trained = "trained by slime" if command.get("enable_mtp_training") else "not trained"
        return f"MTP layers, {trained}, and compared with the trainer's after each push"
    if has_mtp(args):
        return "MTP layers, which slime neither loads nor trains. They are checked for any change"
    if reason := why_draft_is_not_trained(plan):
        if trained_kind_in(args) and not is_disaggregated(args):
            return f"only monitored and restored, because {reason}"
        if command.get(DRAFT) and not is_disaggregated(args):
            return f"only guarded and checked for any change, because {reason}"
        return f"only monitored, because {reason}"
    return f"trained online, from {'an untrained one' if plan.new_draft else command.get(DRAFT)}"


def _steps(plan: Plan) -> str:
    if plan.steps_file:
        return "the engines draft only as many tokens as pay, or none"
    if not plan.fixed_steps_because:
        return "the engines adapt the number of draft steps, as your own flags say"
    steps = plan.settings.engine.draft_steps
    cost = ". Until the draft has learnt, that slows rollouts down" if plan.new_draft else ""
    return f"always {steps} draft steps, because {plan.fixed_steps_because}{cost}"


def _mtp_advice(plan: Plan) -> str | None:
    is_chosen = plan.command.get(ALGORITHM) and not plan.new_draft
    try:
        if is_chosen or not plan.target().has_mtp:
            return None
    except DraftError:  # this host may have only some of the weights
        return None
    return (
        f"this model has MTP layers, which are a trained draft already. Set {KEY}.draft.kind to "
        "mtp to speculate with them, and add --mtp-num-layers 1 --enable-mtp-training for slime to "
        "train them"
    )


def _kept(plan: Plan) -> str:
    metrics = f"metrics and events, in {plan.settings.out or f'{plan.shared_folder}/runs'}"
    if why_draft_is_not_trained(plan):
        return metrics
    if is_ever_saved(plan.command.namespace()):
        return f"{metrics}, and the draft, whenever slime saves"
    return (
        f"only {metrics}. What the draft learns is lost when the run ends, because slime never "
        "saves. Add --save and --save-interval to keep it"
    )


def summary(plan: Plan) -> list[str]:
    """Returns the lines that describe the run."""
    if not has_engines(plan.command.namespace()):
        return ["This run starts no engines, so specroll adds nothing to it."]
    every, reason = plan.settings.verify_target_every, why_target_is_not_verified(plan)
    verified = (
        f"verified against the trainer's in the first iteration, every {every} pushes, and when "
        "accept length collapses"
    )
    if part := _unproved_part(plan):
        verified = f"only in part {verified}. That leaves out {part}"
    if plan.command.get("megatron_to_hf_mode") == "bridge" and not plan.settings.converter:
        verified += (
            ". That holds only if miles' raw converter knows this model, as the first iteration "
            f"will say. If it does not, set {KEY}.converter"
        )
    if reason:
        verified = f"not verified, because {reason}"
    lines = [f"Draft: {_draft(plan)}.", f"Target: {verified}."]
    if plan.is_miles:
        lines.insert(0, "Framework: miles. What is said of slime holds for it.")
    if trained_kind_in(plan.command.namespace()) or plan.steps_file or plan.fixed_steps_because:
        lines.append(f"Speculation: {_steps(plan)}.")
    if not has_mtp(plan.command.namespace()) and (advice := _mtp_advice(plan)):
        lines.append(f"MTP: {advice}.")
    lines.append(f"Kept: {_kept(plan)}.")
    if tools := [hidden_tool(tool).rpartition(":")[2] for tool in plan.settings.tools]:
        lines.append(f"Tools: {', '.join(tools)}, under a grammar.")
    if environment := plan.settings.environment:
        lines.append(f"Environment: a new {environment.rpartition(':')[2]} for each episode.")
    if agent := plan.settings.agent:
        lines.append(f"Agent: {agent.rpartition(':')[2]}, through an OpenAI-compatible endpoint.")
        if not plan.command.get("use_dynamic_batch_size"):
            lines[-1] += " If it rewrites its history, add --use-dynamic-batch-size."
    return lines + plan.notes
