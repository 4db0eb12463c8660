"""What a training script talks to."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import TracebackType
from typing import Any, Self, TypeVar

from torch import nn

from rollout import Prompt, TaskError
from rollout.agent_loop import Reward
from sglang_bridge.client import distinct_urls
from specroll.config import Config, load_config, with_models
from specroll.console import stage
from specroll.errors import ConfigError, HealthError
from specroll.session.orchestrator import Orchestrator
from specroll.session.rpc import Ranks
from specroll.session.worker import TrainerWorker
from specroll.storage.checkpoints import latest
from specroll.storage.revisions import resolve_revisions
from specroll.trainer.batch import Batch

T = TypeVar("T")


class Session:
    """Speculative rollouts for `policy`, from engines that are proved to hold it.

    Launches the configured engines, or joins the running ones at `engines`. Writes the run folder
    `out`, by default `runs/<time>`, or with `resume` goes on with the run that is there. Use it in
    a `with` block, or call `close`. With several ranks, each makes every call.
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
        resume: bool = False,
    ) -> None:
        try:
            urls = None if engines is None else distinct_urls(engines)
        except ValueError as error:
            raise ConfigError(f"{error} Or leave `engines` out, to launch some.") from None
        given = config if isinstance(config, Config) else load_config(config)
        if resume and out is None:
            raise ConfigError("`resume` needs `out`, the folder of the run.")
        self._ranks: Ranks[TrainerWorker] = Ranks()
        models = self._ranks.run_on_rank0(lambda: resolve_revisions(given, out if resume else None))
        self.config = with_models(given, *models)
        self._unloaded = checkpoint = self._ranks.run_on_rank0(
            lambda: latest(Path(out, "checkpoints").resolve()) if resume and out else None
        )
        self._trainer = self._ranks.worker = TrainerWorker(self.config, policy, checkpoint)
        self.step = checkpoint.manifest.step if checkpoint else 0
        """The number of iterations that are done."""
        self._logprob_gaps: list[float] = []
        self._is_closed = False

        def start() -> tuple[Path, tuple[str, ...]]:
            parts = (self.config, self._ranks, self._trainer, (reward, list(tools)), urls, out)
            self._orchestrator = Orchestrator(*parts, resume=resume, checkpoint=checkpoint)
            return self._orchestrator.run.path, self._orchestrator.engines.urls

        self.out, self.engines = self._ranks.run_on_rank0(start)

    def _run_on_rank0(self, work: Callable[[], T]) -> T:
        if self._unloaded:
            raise ConfigError(f"Call `load` first, to get the policy of {self._unloaded.path}.")
        try:
            result = self._ranks.run_on_rank0(work)
        except HealthError:  # which every rank gets, after its iteration has ended
            self._refresh()
            raise
        self._refresh()
        return result

    def _refresh(self) -> None:
        self.step, self.engines = self._ranks.run_on_rank0(
            lambda: (self._orchestrator.step, self._orchestrator.engines.urls)
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None:
            self.close()
        elif self._ranks.is_first and not self._is_closed:  # alone, as the error may be its alone
            self._is_closed = True
            self._orchestrator.close(failed=True)

    def close(self) -> None:
        """Ends the engines, Ray instance and wandb run that this session started."""
        if not self._is_closed:
            self._is_closed = True
            self._ranks.run_on_rank0(lambda: self._orchestrator.close(failed=False))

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

        groups = self._run_on_rank0(lambda: self._orchestrator.rollout(checked()))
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
        return self._run_on_rank0(
            lambda: self._orchestrator.sync(extra, total / count if count else None)
        )

    def sleep(self) -> None:
        """Frees the engines' GPU memory for the trainer. `sync` and `rollout` wake them."""
        self._run_on_rank0(lambda: self._orchestrator.sleep())

    def wake(self) -> None:
        self._run_on_rank0(lambda: self._orchestrator.wake())

    def save(self, write: Callable[[Path], object] = lambda folder: None) -> Path:
        """Writes a checkpoint after a `sync`, atomically, and returns its folder.

        Each rank's `write(folder)` adds what is yours: policy, optimizer and data position.
        """
        with stage("Saving a checkpoint"), ExitStack() as writing:
            folder = self._run_on_rank0(
                lambda: writing.enter_context(self._orchestrator.checkpointing())
            )
            self._ranks.run_on_all_ranks(lambda: write(folder))
            self._ranks.run_on_rank0(writing.close)
        return folder.with_name(f"{self.step:06d}")

    def load(self, read: Callable[[Path], object]) -> bool:
        """Calls `read(folder)` for the checkpoint that is resumed, and pushes the policy.

        Returns False, and does nothing, if there is none.
        """
        if (checkpoint := self._unloaded) is None:
            return False
        self._ranks.run_on_all_ranks(lambda: read(checkpoint.path))
        self._unloaded = None
        self._run_on_rank0(lambda: self._orchestrator.begin())
        return True
