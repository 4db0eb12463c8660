"""Turns the evidence about each engine into alarms, without contacting any engine."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median

from sglang_bridge.counts import AcceptCounts
from sglang_bridge.engine_status import EngineStatus
from sglang_bridge.errors import MissingPluginError
from sglang_bridge.protocol import Handshake
from sglang_bridge.seed_check import SeedCheck
from sglang_bridge.weights.digest import MAP_TENSOR, Drift
from specroll.monitor.alarms import Alarm
from weight_sync.report import abbreviated

SGLANG_REQUEST_CAP = 48
"""SGLang's default for --max-running-requests under speculation."""
# The share by which the probe may exceed its expected verify steps, to allow for rounding.
MIN_TOLERANCE, MAX_TOLERANCE = 0.15, 0.3
_MIN_EXTRA_STEPS = 3
_DEAD_ACCEPT_LENGTH = 1.05
_NOT_PUSHED = "This run does not push that draft, so restart the engine to restore it"


@dataclass
class EngineHealth:
    """The evidence about one engine. A field that was not checked keeps its default."""

    engine: str
    problem: str | None = None
    """Why the engine cannot serve, if it cannot."""
    unverifiable: str | None = None
    """Why its weights cannot be verified, if they cannot."""
    drifts: Sequence[Drift] = ()
    disagrees_on: str | None = None
    """The role (target or draft) in which it differs from other engines, with no majority."""
    restarted: bool = False
    why_it_ended: str | None = None
    busy: str | None = None
    """What it had no time for, though it is alive."""
    has_stale_cache: bool = False
    status: EngineStatus | None = None
    needed_algorithm: str | None = None
    """SGLang's algorithm for the draft that it is given, if it is given one."""
    draft_is_verified: bool = False
    target_is_verified: bool = False
    concurrency: int | None = None
    """The number of requests that it is given at once."""
    broke_grammar: str | None = None
    greedy_is_not_argmax: bool = False
    is_not_finite: bool = False
    """Whether its log-probs are NaN or infinite."""
    probe: AcceptCounts | None = None
    expected: AcceptCounts | None = None
    seeds: SeedCheck | None = None

    @property
    def handshake(self) -> Handshake | None:
        return self.status.handshake if self.status else None


def _diagnose_drift(drift: Drift, was_verified: bool) -> tuple[str, str]:
    """Returns the alarm name and the evidence for a difference in weights."""
    if drift.equals and drift.tensors != (MAP_TENSOR,):
        return f"stale-{drift.role}", f"its {drift.role} is {drift.equals}"
    where = f"its {drift.role} differs in {abbreviated(drift.tensors)}"
    if drift.after_push:
        name = "draft-not-loaded" if drift.role == "draft" else "target-corrupted"
        return name, f"just after a push, {where}"
    if drift.role == "target":
        return "stale-target" if drift.is_total and not was_verified else "target-corrupted", where
    if drift.tensors == (MAP_TENSOR,):
        return "stale-map", "its draft has the right weights, and another vocabulary map"
    if not drift.is_total:
        return "draft-overwritten", where
    if was_verified:
        return "draft-lost", "every weight of its draft has changed, as after an offload"
    return "draft-not-loaded", "no weight of its draft is the one given"


def _diagnose_settings(health: EngineHealth, status: EngineStatus) -> Iterator[tuple[str, str]]:
    """Yields an alarm name and evidence for each problem in how the engine was started."""
    info, algorithm = status.info, status.info.speculative_algorithm
    wanted = health.needed_algorithm or status.needed_algorithm
    if wanted and algorithm is None:
        yield "draft-not-loaded", "it was started without a draft"
    elif wanted and algorithm != wanted:
        yield "wrong-algorithm", f"it runs {algorithm}, and the draft is for {wanted}"
    if isinstance(status.plugin, MissingPluginError) and (wanted or info.has_own_draft):
        yield (
            "plugin-missing",
            "it doesn't answer the handshake, so a policy push would hit its draft",
        )
    if algorithm and info.accept_threshold < 1:
        yield (
            "lossy-acceptance",
            f"it accepts drafts from a probability of {info.accept_threshold:g}",
        )
    if algorithm and status.handshake and status.handshake.simulates_acceptance:
        yield "simulated-acceptance", "SGLANG_SIMULATE_ACC_LEN is set"
    elif algorithm and health.greedy_is_not_argmax:
        yield "simulated-acceptance", "at temperature 0 it emits tokens that are not the likeliest"
    if (seeds := health.seeds) and not seeds.is_sound:
        changed = f"{seeds.tokens - seeds.equal} of {seeds.tokens}"
        yield "draft-changes-samples", f"{changed} tokens differ from those without the draft"
    draft = status.handshake.draft if status.handshake else None
    if draft and draft.fallback:
        yield "proposal-failed", f"it drafts greedily and without lookup, because {draft.fallback}"
    if status.ignores_grammars or health.broke_grammar:
        yield "constraint-not-applied", health.broke_grammar or "it answered outside a grammar"
    is_capped = algorithm and info.max_running_requests == SGLANG_REQUEST_CAP
    if is_capped and (health.concurrency is None or health.concurrency > SGLANG_REQUEST_CAP):
        yield "concurrency-capped", f"it runs at most {SGLANG_REQUEST_CAP} requests at once"


def falls_short(probe: AcceptCounts, accept_length: float, tolerance: float) -> bool:
    """Returns whether `probe` took too many verify steps for the expected `accept_length`.

    The excess must be above both a fixed number of steps and the relative `tolerance`.
    """
    steps = (probe.verify_steps + probe.accepted) / accept_length
    return probe.verify_steps - steps > max(_MIN_EXTRA_STEPS, tolerance * steps)


def calibrated_tolerance(fleet: Sequence[EngineHealth]) -> float:
    """Returns the probe's tolerance: three times the smallest relative error, within limits.

    It is computed from the first probe, whose error is the rounding of this dtype and hardware.
    """
    errors = [
        abs(health.probe.verify_steps / health.expected.verify_steps - 1)
        for health in fleet
        if health.probe and health.expected and health.expected.verify_steps
    ]
    return min(MAX_TOLERANCE, max(MIN_TOLERANCE, 3 * min(errors, default=0)))


def policy_is_not_finite(fleet: Sequence[EngineHealth]) -> bool:
    """Returns whether no engine that answers has finite log-probs, so that none is to blame."""
    answers = [health.is_not_finite for health in fleet if not (health.problem or health.busy)]
    return bool(answers) and all(answers)


def _diagnose_probe(
    health: EngineHealth, fleet: Sequence[EngineHealth], tolerance: float
) -> tuple[str, str] | None:
    """Returns an alarm name and evidence if the engine accepts too little on the probe."""
    if not (health.probe and health.probe.accept_length):
        return None
    measured = health.probe.accept_length
    lengths = [other.probe.accept_length for other in fleet if other is not health and other.probe]
    peers = median(filter(None, lengths)) if any(lengths) else None
    expected = health.expected and health.expected.accept_length
    is_short = falls_short(health.probe, expected, tolerance) if expected else None
    evidence = f"the probe's accept length is {measured:.2f}"
    # Engines can sample different texts in 16 bits, so peers get the widest tolerance.
    if is_short is not False and peers and falls_short(health.probe, peers, MAX_TOLERANCE):
        return "bad-engine", f"{evidence}, where the other engines have {peers:.2f}"
    if is_short:
        return "draft-not-running", f"{evidence}, where {expected:.2f} is expected"
    if is_short is None and measured < _DEAD_ACCEPT_LENGTH and not health.draft_is_verified:
        return "draft-accepts-nothing", evidence
    return None


def probe_alarms(fleet: Sequence[EngineHealth], tolerance: float) -> list[Alarm]:
    """Returns the alarms of the probe alone, for engines in which nothing else was found."""
    found = ((health, _diagnose_probe(health, fleet, tolerance)) for health in fleet)
    return [Alarm(short[0], health.engine, short[1]) for health, short in found if short]


def _weight_alarms(health: EngineHealth, *, synced: bool, repaired: bool) -> Iterator[Alarm]:
    """Yields the alarms that a push can repair, and those for a draft that is never pushed."""
    pushed = [drift for drift in health.drifts if not drift.is_left_alone]
    found = [_diagnose_drift(drift, synced) for drift in pushed]
    if health.restarted and not any(drift.after_push for drift in pushed):
        evidence = "; ".join(["it is a new process", *(text for _, text in found)])
        if health.why_it_ended:
            evidence += f". {health.why_it_ended.removesuffix('.')}"
        found = [("engine-restarted", evidence)]
    if health.has_stale_cache:
        found.append(("stale-cache", "its prefix cache is that of an earlier target"))
    length = health.probe and health.probe.accept_length
    for name, evidence in found:
        if repaired and length:
            evidence += f". After the push, the probe's accept length is {length:.2f}"
        yield Alarm(name, health.engine, evidence, repaired)
    for drift in health.drifts:
        if drift.is_left_alone:
            name, evidence = _diagnose_drift(drift, synced)
            yield Alarm(name, health.engine, f"{evidence}. {_NOT_PUSHED}")


def diagnose(
    fleet: Sequence[EngineHealth], tolerance: float = MAX_TOLERANCE, *, synced: bool = True
) -> list[Alarm]:
    """Returns the alarms for all engines.

    `synced` means that each engine was verified earlier and has just been synced again, so a
    difference in weights that the sync found may be repaired already.
    """
    alarms = []
    for health in fleet:
        found = list(_diagnose_settings(health, health.status)) if health.status else []
        explained = {name for name, _ in found} & {"wrong-algorithm", "simulated-acceptance"}
        is_known = explained or any(drift.is_left_alone or not synced for drift in health.drifts)
        shortfall = None if is_known else _diagnose_probe(health, fleet, tolerance)
        if shortfall:
            found.append(shortfall)
        if health.is_not_finite and policy_is_not_finite(fleet):
            found.append(("policy-diverged", "the log-probs that its weights give are not finite"))
        elif health.is_not_finite:
            evidence = "its log-probs are not finite, unlike another engine's"
            alarms.append(Alarm("bad-engine", health.engine, evidence, is_grave=True))
        if health.disagrees_on:
            evidence = f"its {health.disagrees_on} is not that of every other engine"
            found.append(("engines-disagree", evidence))
        if health.busy:
            found.append(("engine-busy", health.busy))
        if health.problem:
            found.append(("out-of-service", health.problem.removesuffix(".")))
        elif health.unverifiable and "plugin-missing" not in dict(found):
            found.append(("unverifiable", health.unverifiable.removesuffix(".")))
        is_verified = health.draft_is_verified or health.target_is_verified
        repaired = synced and is_verified and not (health.problem or shortfall)
        alarms += _weight_alarms(health, synced=synced, repaired=repaired)
        alarms += [Alarm(name, health.engine, text) for name, text in found]
    return alarms
