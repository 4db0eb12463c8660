"""What a training script talks to."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from torch import nn

from rollout import Prompt, TaskError
from rollout.player import Reward
from sglang_bridge.client import distinct_urls
from specroll.batch import Batch
from specroll.conductor import Conductor
from specroll.config import Config, load_config
from specroll.errors import ConfigError
from specroll.ranks import Ranks
from specroll.trainer_rank import TrainerRank


class Session:
    """Speculative rollouts for `policy`, from engines that are proved to hold it.

    Launches the configured engines, or joins the running ones at `engines`. Writes the run folder
    `out`, by default `runs/<time>`. Use it in a `with` block, or call `close`. With several ranks,
    each makes every call.
    """

    def __init__(
        self,
        config: Config | str | Path,
        *,
        policy: nn.Module | Sequence[nn.Module],
        reward: Reward,
        tools: Iterable[Callable[..., Any]] = (),
        engines: Sequence[str] | None = None,
        out: str | Path | None = None,
    ) -> None:
        try:
            urls = None if engines is None else distinct_urls(engines)
        except ValueError as error:
            raise ConfigError(f"{error} Or leave `engines` out, to launch some.") from None
        self.config = config if isinstance(config, Config) else load_config(config)
        self._trainer = TrainerRank(self.config, policy)
        self._ranks = Ranks(self._trainer)
        self._logprob_gaps: list[float] = []
        self._is_closed = False

        def start() -> tuple[Path, tuple[str, ...]]:
            task = (reward, list(tools))
            self._first = Conductor(self.config, self._ranks, self._trainer, task, urls, out)
            return self._first.run.path, self._first.engines

        self.out, self.engines = self._ranks.lead(start)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None:
            self.close()
        elif self._ranks.is_first and not self._is_closed:  # alone, as the error may be its alone
            self._is_closed = True
            self._first.close(failed=True)

    def close(self) -> None:
        """Ends the engines, Ray instance and wandb run that this session started."""
        if not self._is_closed:
            self._is_closed = True
            self._ranks.lead(lambda: self._first.close(failed=False))

    def rollout(self, prompts: Iterable[Prompt | str]) -> Batch:
        """A group of scored episodes per prompt. The first call distils a draft, if need be.

        With several ranks, the first one's prompts are played, and each data-parallel rank gets
        its share of the groups.
        """
        replicas = self._trainer.policy.replicas
        rank, size = (replicas.rank(), replicas.size()) if replicas else (0, 1)

        def checked() -> list[Prompt]:
            if isinstance(prompts, str):
                raise TaskError("`rollout` takes a list of prompts. Put this one in a list.")
            given = [one if isinstance(one, Prompt) else Prompt(one) for one in prompts]
            if len(given) < size:
                raise TaskError(f"`rollout` needs a prompt for each data-parallel rank: {size}.")
            return given

        groups = self._ranks.lead(lambda: self._first.rollout(checked()))
        temperature = self.config.rollout.temperature
        return Batch(groups, self._trainer.policy.packer, temperature, rank, size)

    @contextmanager
    def capture(self, batch: Batch) -> Iterator[None]:
        """Keeps the draft's features from the policy's forward passes over `batch.split(...)`."""
        with self._trainer.policy.capture(batch, self._trainer.keep) as gaps:
            yield
        self._logprob_gaps += gaps

    def sync(self, metrics: Mapping[str, float] | None = None) -> dict[str, float]:
        """Ends the iteration: trains the draft, pushes policy and draft, verifies and logs.

        `metrics` are logged along with ours. Returns all that was logged.
        """
        extra = {key: float(value) for key, value in (metrics or {}).items()}
        gaps, self._logprob_gaps = self._logprob_gaps, []
        total, count = map(sum, zip(*self._ranks.gather((sum(gaps), len(gaps))), strict=True))
        return self._ranks.lead(lambda: self._first.sync(extra, total / count if count else None))
