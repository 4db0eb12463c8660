"""The alarms that can be raised about an engine, the fix for each, and their de-duplication."""

import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from sglang_bridge.secrets import masked

FLEET = "all engines"
"""The engine name of an alarm that is about all engines together."""
_PUSH = "A push restores it: `specroll doctor URL --model MODEL --draft DRAFT --repair`."
_WHO_PUSHES = f"{_PUSH} Find what else pushes to this engine."

WEIGHT_FAULTS = {
    "target-corrupted": f"{_PUSH} What it sampled since the last check is off-policy. If nothing "
    "else pushes to it, suspect its memory.",
    "stale-target": f"{_WHO_PUSHES} What it sampled since the last check is off-policy.",
    "draft-not-loaded": f"{_PUSH} An engine that was started without a draft needs a restart.",
    "draft-overwritten": _WHO_PUSHES,
    "draft-lost": f"{_PUSH} Across offloads, --enable-draft-weights-cpu-backup keeps it.",
    "stale-draft": _WHO_PUSHES,
    "stale-map": f"{_PUSH} Always send the map with its head.",
    "stale-cache": f"{_PUSH} Whatever else pushes to it must flush its cache.",
    "engine-restarted": f"{_PUSH} Its log says why it ended.",
}
"""The fix for each alarm that a push repairs."""
FIXES = WEIGHT_FAULTS | {
    "target-differs": "slime's push or its conversion of weights is at fault, so rollouts are "
    "off-policy. With --colocate, --update-weight-transport disk needs --release-train. Otherwise "
    "run slime with --check-weight-update-equal.",
    "engines-disagree": "Give --model and --draft, to see which is right.",
    "wrong-algorithm": "Restart it with the draft's --speculative-algorithm.",
    "plugin-missing": "Install this specroll beside SGLang, add it to SGLANG_PLUGINS if that is "
    "set, and restart the engine.",
    "lossy-acceptance": "It changes what is sampled. Set --speculative-accept-threshold-single "
    "and --speculative-accept-threshold-acc to 1.",
    "simulated-acceptance": "Its output is not the policy's. Restart it without "
    "SGLANG_SIMULATE_ACC_LEN.",
    "draft-changes-samples": "Verification computes another policy than a prefill does. Try "
    "another --attention-backend, or run without a draft, and please report it.",
    "constraint-not-applied": "Give the engine's own URL, with no proxy in between, and check its "
    "--grammar-backend.",
    "concurrency-capped": "SGLang sets that under speculation. Restart it with a higher "
    "--max-running-requests.",
    "proposal-failed": "Samples are right, but slower. Its log has the cause, which is worth a bug "
    "report.",
    "draft-not-running": "Restart the engine from this draft's config.json: its aux layers or "
    "RoPE may differ.",
    "bad-engine": "Restart it with the flags, the draft folder and the SGLang of the others.",
    "draft-accepts-nothing": "It is dead or out of its domain. For a trained draft, `specroll "
    "doctor URL --model MODEL --draft DRAFT` tells which. For MTP layers, check that the "
    "checkpoints of both the engine and the trainer have them.",
    "draft-unsuited": "Train the draft on this traffic: raise draft.time_share, or run `specroll "
    "draft train`. slime trains MTP layers with --enable-mtp-training.",
    "speculation-does-not-pay": "Nothing is broken, and engines draft only where it helps. Train "
    "the draft further, or see `specroll bench` for a run without one.",
    "nothing-captured": "The draft is not learning. Run the policy's forward passes inside "
    "`session.capture`. If they are, or under slime, raise draft.buffer_mb.",
    "mtp-not-trained": "They fall behind the policy, and accept length with them. slime trains "
    "them with --mtp-num-layers 1 and --enable-mtp-training.",
    "mtp-differs": "Rollouts are right, but slower. slime's push does not reach them, or an "
    "offload lost them: start slime with --mtp-num-layers 1, on the SGLang of its image.",
    "trainer-silent": "No draft is trained, and the target is not compared. Look in the train "
    "actors' log for specroll's message, and check that their backend is Megatron.",
    "metrics-failed": "The run goes on without them. Unless the disk is full, a sample or a value "
    "has a form that specroll does not expect, which is worth a bug report.",
    "unverifiable": "Watch train/logprob_gap, or serve an unquantised or block-FP8 checkpoint.",
    "policy-diverged": "The draft is not at fault. Go back to the last sound checkpoint with a "
    "lower learning rate, and check the loss and the rewards for extreme values.",
    "log-probs-differ": "The trainer and the engines compute different policies from the same "
    "weights, which biases the gradient. Compare their attention, RoPE and dtype. If the gap is "
    "expected, set monitor.max_logprob_gap.",
    "sampling-biased": "The engines do not sample from the policy, which biases the gradient. "
    "Check their temperature, penalties and acceptance thresholds. Then try "
    "engine.rejection_sampling: false, and no draft. If either helps, please report it.",
    "reward-collapsed": "The draft is not at fault. Unless the prompts or the reward have changed, "
    "go back to a checkpoint from before, with a lower learning rate: move the later ones away, "
    "and resume.",
    "episodes-failing": "They are left out of training and of the mean reward, which may bias "
    "both. Each one's `error` says why, in trajectories/ and in wandb's table of episodes.",
    "tool-failing": "The model is learning from its error messages. The `result` of its calls says "
    "why, in trajectories/ and in wandb's table of episodes.",
    "engine-busy": "It is alive, and needs no restart. Ask again when it has less to do.",
    "out-of-service": "It gets no rollouts. Restart it at the same URL if need be, and the next "
    "sync takes it back.",
}
ADVICE = (
    "draft-unsuited",
    "speculation-does-not-pay",
    "unverifiable",
    "concurrency-capped",
    "proposal-failed",
    "engine-busy",
    "mtp-not-trained",
    "nothing-captured",
    "metrics-failed",
)
"""The alarms that only give advice. Nothing is broken, so they never stop a run."""
_WRONG_SAMPLES = (
    "lossy-acceptance",
    "simulated-acceptance",
    "constraint-not-applied",
    "target-differs",
    "policy-diverged",
)


@dataclass(frozen=True)
class Alarm:
    """One problem found on an engine.

    Attributes:
        name: A key of `FIXES`.
        engine: The engine's URL, or `FLEET`. For `metrics-failed` it is what has failed.
        evidence: What was observed, as a clause with no full stop.
        repaired: Whether a push has already fixed it.
        is_grave: Whether it means wrong samples this time, though its name does not always.
    """

    name: str
    engine: str
    evidence: str
    repaired: bool = False
    is_grave: bool = False

    @property
    def means_wrong_samples(self) -> bool:
        """Whether the run would go on training on what is not its policy's, and so must stop."""
        return self.is_grave or self.name in _WRONG_SAMPLES

    @property
    def fix(self) -> str:
        fix = FIXES[self.name]
        return fix.replace(_PUSH, "It is repaired.") if self.repaired else fix

    def as_record(self) -> dict[str, str | bool]:
        """Returns the fields and the fix, for `events.jsonl` and `specroll doctor --json`."""
        keys = ("name", "engine", "evidence", "repaired", "fix")
        return {key: getattr(self, key) for key in keys}

    def __str__(self) -> str:
        return f"{self.name} on {self.engine}: {self.evidence}. {self.fix}"


@contextmanager
def tolerating(what: str, report: Callable[[Alarm], object]) -> Iterator[None]:
    """Reports an error in the block as an alarm on `what`. Metrics must never end a run."""
    try:
        yield
    except Exception as error:  # they read whatever users' code has put into samples
        text, place = masked(str(error), 300), traceback.extract_tb(error.__traceback__)[-1]
        evidence = f"{type(error).__name__}: {text} (at {place.filename}:{place.lineno})"
        report(Alarm("metrics-failed", what, evidence))


class AlarmLog:
    """Remembers the alarms of this iteration and the last, so that repeats can be recognised."""

    def __init__(self) -> None:
        self._before: set[tuple[str, str]] = set()
        self._now: set[tuple[str, str]] = set()

    def has_seen(self, alarm: Alarm) -> bool:
        """Returns whether `alarm` was raised in this iteration or the last."""
        return (alarm.name, alarm.engine) in self._before | self._now

    def new_alarms(self, alarms: Iterable[Alarm]) -> list[Alarm]:
        """Records `alarms`, and returns those not yet seen in this iteration or the last."""
        fresh = []
        for alarm in alarms:
            if not self.has_seen(alarm):
                fresh.append(alarm)
            self._now.add((alarm.name, alarm.engine))
        return fresh

    def end_iteration(self) -> None:
        self._before, self._now = self._now, set()
