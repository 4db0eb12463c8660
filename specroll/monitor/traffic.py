"""What a loop tells the monitor about an iteration's rollouts."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from rollout.metrics import Metrics
from sglang_bridge.counts import AcceptCounts
from sglang_bridge.protocol import Handshake
from weight_sync import EngineReport, Verdict

LEARNING_ITERATIONS = 20
"""How long an untrained draft may accept little, before that is worth an alarm."""


@dataclass
class Traffic:
    """What the engines did in an iteration's rollouts."""

    counts: Mapping[str, AcceptCounts] = field(default_factory=dict)
    concurrency: int = 0
    """The number of requests that each engine was given at once."""
    grammar_failures: Mapping[str, str] = field(default_factory=dict)
    """The error, by URL, of each engine that sampled outside a grammar."""
    judges_draft: bool = True
    """False if a low accept length would not be the draft's fault, or would be no news."""
    target_is_suspect: bool = False
    """Whether the engines' target is, or seems to be, not the trainer's. None is verified then."""
    rollout_s: float = 0.0
    overhead_s: float = 0.0
    """The iteration's time that a loop without specroll would not have spent."""
    engines: Sequence[Handshake] = ()
    """Handshakes from after the rollouts, if the last check came before them."""
    pushes_target: bool = True
    """False under slime, where a sync's verdict on the target is only that engines agree."""
    matched_targets: Collection[str] | None = None
    """There, the engines whose target a comparison has just found to be the trainer's."""

    def verdict_metrics(self, reports: Sequence[EngineReport]) -> Metrics:
        """Counts the verified engines, which takes a comparison with the trainer's target."""
        trusted = [] if self.target_is_suspect else reports
        sound = {report.url for report in trusted if report.verdict is Verdict.VERIFIED}
        if self.pushes_target:
            return {"sync/verified_engines": len(sound)}
        matched = self.matched_targets
        return {
            "sync/agreeing_engines": len(sound),
            "sync/verified_engines": None if matched is None else len(sound.intersection(matched)),
        }
