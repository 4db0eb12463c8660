"""Says what a slime run gets from specroll, and why."""

from sglang_bridge.protocol import TRACED_ARCHITECTURES
from specroll.slime.deployment import is_disaggregated
from specroll.slime.launch.plan import ALGORITHM, DRAFT, Plan
from specroll.slime.settings import KEY, has_eagle3, has_engines

_NO_TRAINER = "--debug-rollout-only starts no trainer"


def why_draft_is_not_trained(plan: Plan) -> str | None:
    command = plan.command
    if not has_eagle3(command.namespace()):
        return f"the run speculates with {command.get(ALGORITHM)}, and specroll trains only EAGLE3"
    return _NO_TRAINER if command.get("debug_rollout_only") else plan.frozen_because


def why_target_is_not_verified(plan: Plan) -> str | None:
    command, config = plan.command, plan.target().config
    (architecture, *_) = config.get("architectures") or ["its architecture"]
    reasons = {
        _NO_TRAINER: command.get("debug_rollout_only"),
        f"{KEY}.verify_target_every is 0": not plan.settings.verify_target_every,
        f"specroll cannot locate the tensors of {architecture} in an engine": (
            architecture not in TRACED_ARCHITECTURES
        ),
        "its quantised tensors cannot be compared with the trainer's": (
            config.get("quantization_config") or command.get("sglang_quantization")
        ),
        "one data-parallel rank answers for each engine": command.get("sglang_dp_size", 1) > 1,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def _draft(plan: Plan) -> str:
    command, args = plan.command, plan.command.namespace()
    if reason := why_draft_is_not_trained(plan):
        is_pushed = has_eagle3(args) and not is_disaggregated(args)
        return f"only monitored{' and restored' * is_pushed}, because {reason}"
    return f"trained online, from {'an untrained one' if plan.new_draft else command.get(DRAFT)}"


def summary(plan: Plan) -> list[str]:
    """Returns the lines that describe the run."""
    if not has_engines(plan.command.namespace()):
        return ["This run starts no engines, so specroll adds nothing to it."]
    every, reason = plan.settings.verify_target_every, why_target_is_not_verified(plan)
    verified = (
        f"verified against the trainer's in the first iteration, every {every} pushes, and when "
        "accept length collapses"
    )
    lines = [
        f"Draft: {_draft(plan)}.",
        f"Target: {f'not verified, because {reason}' if reason else verified}.",
    ]
    if plan.steps_file:
        lines.append("Speculation: the engines draft only as many tokens as pay, or none.")
    if tools := [tool.rpartition(":")[2] for tool in plan.settings.tools]:
        lines.append(f"Tools: {', '.join(tools)}, under a grammar.")
    return lines + plan.notes
