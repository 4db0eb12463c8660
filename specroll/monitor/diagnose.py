"""Turns the evidence about each engine into alarms, without contacting any engine."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median

from sglang_bridge.counts import AcceptCounts
from sglang_bridge.engine_status import EngineStatus
from sglang_bridge.errors import MissingPluginError
from sglang_bridge.protocol import Handshake
from sglang_bridge.weights.digest import MAP_TENSOR, Drift
from specroll.monitor.alarms import Alarm
from weight_sync.report import abbreviated

SGLANG_REQUEST_CAP = 48
"""SGLang's default for --max-running-requests under speculation."""
# The share by which the probe may exceed its expected verify steps, to allow for rounding.
MIN_TOLERANCE, MAX_TOLERANCE = 0.15, 0.3
_MIN_EXTRA_STEPS = 3
_DEAD_ACCEPT_LENGTH = 1.05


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
    should_have_draft: bool = True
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
    info, plugin = status.info, status.plugin
    algorithm = info.speculative_algorithm
    wanted = status.has_eagle3_checkpoint or health.should_have_draft
    if wanted and algorithm is None:
        yield "draft-not-loaded", "it was started without a draft"
    elif wanted and algorithm != "EAGLE3":
        yield "wrong-algorithm", f"it runs {algorithm}, and the draft is for EAGLE3"
    if isinstance(plugin, MissingPluginError) and (wanted or algorithm == "EAGLE3"):
        yield (
            "plugin-missing",
            "it doesn't answer the handshake, so a policy push would hit its draft",
        )
    if algorithm and info.accept_threshold < 1:
        yield (
            "lossy-acceptance",
            f"it accepts drafts from a probability of {info.accept_threshold:g}",
        )
    if algorithm and isinstance(plugin, Handshake) and plugin.simulates_acceptance:
        yield "simulated-acceptance", "SGLANG_SIMULATE_ACC_LEN is set"
    elif algorithm and health.greedy_is_not_argmax:
        yield "simulated-acceptance", "at temperature 0 it emits tokens that are not the likeliest"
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
    if not (health.probe and (measured := health.probe.accept_length)):
        return None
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


def diagnose(
    fleet: Sequence[EngineHealth], tolerance: float = MAX_TOLERANCE, *, synced: bool = True
) -> list[Alarm]:
    """Returns the alarms for all engines.

    `synced` means that each engine was verified earlier and has just been synced again, so a
    difference in weights that the sync found may be repaired already.
    """
    alarms = []
    for health in fleet:
        weights = [_diagnose_drift(drift, synced) for drift in health.drifts]
        if health.restarted and not any(drift.after_push for drift in health.drifts):
            evidence = "; ".join(["it is a new process", *(e for _, e in weights)])
            cause = f". {health.why_it_ended.removesuffix('.')}" if health.why_it_ended else ""
            weights = [("engine-restarted", evidence + cause)]
        if health.has_stale_cache:
            weights.append(("stale-cache", "its prefix cache is that of an earlier target"))
        found = list(_diagnose_settings(health, health.status)) if health.status else []
        explained = {name for name, _ in found} & {"wrong-algorithm", "simulated-acceptance"}
        is_known = explained or (health.drifts and not synced)
        if shortfall := None if is_known else _diagnose_probe(health, fleet, tolerance):
            found.append(shortfall)
        if health.is_not_finite and policy_is_not_finite(fleet):
            found.append(("policy-diverged", "the log-probs that its weights give are not finite"))
        elif health.is_not_finite:
            evidence = "its log-probs are not finite, unlike another engine's"
            alarms.append(Alarm("bad-engine", health.engine, evidence, is_grave=True))
        if health.disagrees_on:
            found.append(
                ("engines-disagree", f"its {health.disagrees_on} is not that of every other engine")
            )
        if health.busy:
            found.append(("engine-busy", health.busy))
        if health.problem:
            found.append(("out-of-service", health.problem.removesuffix(".")))
        elif health.unverifiable and "plugin-missing" not in dict(found):
            found.append(("unverifiable", health.unverifiable.removesuffix(".")))
        is_verified = health.draft_is_verified or health.target_is_verified
        repaired = synced and is_verified and not (health.problem or shortfall)
        confirmation = ""
        if repaired and health.probe and health.probe.accept_length:
            confirmation = (
                f". After the push, the probe's accept length is {health.probe.accept_length:.2f}"
            )
        alarms += [
            Alarm(name, health.engine, text + confirmation, repaired) for name, text in weights
        ]
        alarms += [Alarm(name, health.engine, text) for name, text in found]
    return alarms
