"""Names what is wrong with an engine, from evidence alone."""

from dataclasses import dataclass

# Rounding flips a few greedy tokens in bf16, so only a large shortfall is a finding.
_MIN_SHARE_OF_EXPECTED = 0.5
_MIN_SHORTFALL = 0.25


@dataclass(frozen=True)
class Evidence:
    engine: str
    verified: bool
    drifted: tuple[str, ...] = ()
    probe_accept_length: float | None = None
    expected_accept_length: float | None = None


@dataclass(frozen=True)
class Alarm:
    name: str
    engine: str
    evidence: str
    fix: str
    repaired: bool = False


def out_of_service(engine: str, problem: str) -> Alarm:
    fix = "It gets no rollouts, and each sync tries to bring it back."
    return Alarm("out-of-service", engine, problem.removesuffix("."), fix)


def diagnose(seen: Evidence) -> list[Alarm]:
    alarms = []
    if seen.drifted:
        evidence = f"{len(seen.drifted)} tensors changed between syncs, such as {seen.drifted[0]}"
        fix = "They are restored. Find what else pushes to this engine, or restarted it."
        alarms.append(Alarm("weights-changed", seen.engine, evidence, fix, repaired=True))
    if not seen.verified:
        evidence = "some of its tensors cannot be compared with the trainer's"
        fix = "Watch train/logprob_gap, or serve an unquantised Llama or Qwen."
        alarms.append(Alarm("unverifiable", seen.engine, evidence, fix))
    measured, expected = seen.probe_accept_length, seen.expected_accept_length
    if (
        measured is not None
        and expected is not None
        and expected - measured > max(_MIN_SHORTFALL, _MIN_SHARE_OF_EXPECTED * (expected - 1))
    ):
        evidence = f"the probe's accept length is {measured:.2f}, where {expected:.2f} is expected"
        fix = "Restart the engine from this draft's config.json: its aux layers or RoPE may differ."
        alarms.append(Alarm("draft-not-running", seen.engine, evidence, fix))
    return alarms
