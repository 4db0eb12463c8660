"""Decides when the probe is worth its time.

Digests prove what an engine holds, in every iteration. The probe adds whether the engine runs it
correctly, which changes only with the engine's process or state.
"""

from collections import defaultdict
from collections.abc import Sequence

from specroll.monitor.diagnose import EngineHealth
from specroll.monitor.traffic import Traffic
from specroll.monitor.trends import CollapseWatch

_ROLLOUT_SHARE = 0.01
"""The time of the probes that nothing calls for, as a share of the rollouts' time."""
_FALLEN = 0.8
"""Lookup keeps much of the acceptance when the network dies, so a modest fall counts."""


def _processes(fleet: Sequence[EngineHealth]) -> set[str | None]:
    """Returns the instance id of each working engine, or None for one without the plugin."""
    working = (health for health in fleet if not (health.problem or health.is_not_finite))
    return {health.handshake.instance if health.handshake else None for health in working}


class ProbeSchedule:
    """Calls for a probe when something has changed, and otherwise now and then.

    With `every`, at most that many iterations pass between two probes.
    """

    def __init__(self, every: int | None) -> None:
        self._every = every
        self._is_called_for = True
        self._probed: set[str | None] = set()
        self._rollouts_s = 0.0
        self._falls: defaultdict[str, CollapseWatch] = defaultdict(
            lambda: CollapseWatch(expects_accepts=False, fallen=_FALLEN)
        )
        self.lag = 0
        """The iterations since that of the last probe."""
        self.cost_s = 0.0
        """How long the last probe took."""

    def call_for_one(self) -> None:
        self._is_called_for = True

    def observe(self, traffic: Traffic) -> None:
        """Takes the rollouts since the last check."""
        self._rollouts_s += traffic.rollout_s
        falls = [self._falls[url].observe(counts) for url, counts in traffic.counts.items()]
        self._is_called_for |= any(falls)

    def is_due(self, fleet: Sequence[EngineHealth]) -> bool:
        """Returns whether to probe, by what a sync has found out about these engines."""
        return (
            self._is_called_for
            or any(health.restarted or health.drifts for health in fleet)
            or _ROLLOUT_SHARE * self._rollouts_s >= self.cost_s
            or bool(self._every and self.lag >= self._every)
        )

    def has_strangers(self, fleet: Sequence[EngineHealth]) -> bool:
        """Returns whether their status shows a process that the last probe may have missed."""
        processes = _processes(fleet)
        return None in processes or not processes <= self._probed

    def record(self, fleet: Sequence[EngineHealth], seconds: float) -> None:
        """Takes note of a probe of these engines."""
        self._probed, self._is_called_for = _processes(fleet), False
        self._rollouts_s, self.lag, self.cost_s = 0.0, 0, seconds
