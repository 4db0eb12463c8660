"""`Session`, the interface between a training script and specroll."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any, Self, TypeVar

from torch import nn

from rollout import Prompt, TaskError, Trajectory
from rollout.data.prompt_files import Prompts
from rollout.environment import Agent, EnvironmentFactory
from rollout.rewards import GroupReward, Reward
from sglang_bridge.client import distinct_urls
from specroll.config.settings import Config, load_config, with_models
from specroll.console import note, stage
from specroll.errors import ConfigError, HealthError
from specroll.hub import local_folder
from specroll.model_support import require_kind
from specroll.session.orchestrator import Orchestrator
from specroll.session.rpc import Ranks
from specroll.session.worker import TrainerWorker
from specroll.storage import integrity
from specroll.storage.checkpoints import latest
from specroll.storage.revisions import resolve_revisions
from specroll.trainer.batch import Batch

T = TypeVar("T")


class Session:
    """Runs speculative rollouts for a policy, on engines that are verified to hold its weights.

    Use it in a `with` block, or call `close`. With several ranks, every rank constructs the session
    and makes every call.

    Args:
        config: A `Config`, or the path of a YAML file.
        policy: A Hugging Face model, plain or under DDP or FSDP2, or a megatron-core `GPTModel` or
            a list of its chunks.
        reward: The function that scores a finished trajectory. It returns a number, or a dict with
            the key `reward` and named scores. Without one, the environment scores it.
        tools: Typed functions with docstrings, which the model may call.
        environment: A class or function that makes a new `Environment` for each episode.
        group_reward: A function from a group's episodes that did not fail to their final rewards.
        agent: A function of a prompt and a base URL, which plays an episode with an OpenAI client.
            It returns what `reward` would, or None to leave that to `reward`.
        engines: The URLs of running engines or routers to use. By default the session launches the
            engines that the config describes.
        out: The run folder, by default `runs/<time>`. It must be new or empty, unless `resume` is
            set.
        resume: Whether to resume the run in `out`. Call `load` before the first rollout.
        save_at_stop: Whether an alarm that stops the run first has the weights saved under
            `stopped/`. Turn it off if the script catches `HealthError` and calls `save`.

    Attributes:
        config: The settings, with hub models pinned to a commit.
        engines: The engines' URLs.
        out: The run folder.
        step: The number of finished iterations.

    Raises:
        ConfigError: The config, the policy or the run folder cannot be used.
        DraftError: The draft cannot be loaded or trained.
        TaskError: A tool or the tokenizer cannot be used.
        EngineError: The engines cannot be started, reached or synced.
        HealthError: The first check raised an alarm that stops the run.
    """

    def __init__(
        self,
        config: Config | str | Path,
        *,
        policy: nn.Module | Sequence[nn.Module],
        reward: Reward | None = None,
        tools: Iterable[Callable[..., Any]] = (),
        environment: EnvironmentFactory | None = None,
        group_reward: GroupReward | None = None,
        agent: Agent | None = None,
        engines: Sequence[str] | None = None,
        out: str | Path | None = None,
        resume: bool = False,
        save_at_stop: bool = True,
    ) -> None:
        try:
            urls = None if engines is None else distinct_urls(engines)
        except ValueError as error:
            raise ConfigError(f"{error} Or leave `engines` out, to launch some.") from None
        if not (reward or environment or group_reward or agent):
            raise ConfigError("Nothing gives rewards. Pass `reward`, `environment` or `agent`.")
        scoring = {"reward": reward, "environment": environment, "group_reward": group_reward}
        given = config if isinstance(config, Config) else load_config(config)
        if resume and out is None:
            raise ConfigError("`resume` needs `out`, the folder of the run.")
        self._ranks = Ranks()
        models = self._ranks.run_on_rank0(lambda: resolve_revisions(given, out if resume else None))
        self.config = with_models(given, *models)
        if urls is None:
            self.config.require_exact_sampling()
            require_kind(self.config.draft.kind, local_folder(self.config.model_name))
        self._checkpoint_to_load = checkpoint = self._ranks.run_on_rank0(
            lambda: latest(Path(out, "checkpoints").resolve()) if resume and out else None
        )
        self._trainer = TrainerWorker(self.config, policy, checkpoint)
        self._ranks.register(
            self._trainer, self._trainer.learner, self._trainer.meter, self._trainer.meter.bias
        )
        self.step = checkpoint.manifest.step if checkpoint else 0
        self._is_closed = self._has_seen_lone_episodes = False

        gpus = list(filter(None, self._ranks.gather(self._trainer.gpu())))

        def start() -> tuple[Path, tuple[str, ...]]:
            task = {**scoring, "agent": agent, "tools": list(tools)}
            parts = (self.config, self._ranks, self._trainer, task, urls, out)
            self._orchestrator = Orchestrator(
                *parts, resume=resume, checkpoint=checkpoint, gpus=gpus
            )
            self._orchestrator.saver.saves_at_stop = save_at_stop
            return self._orchestrator.run.path, self._orchestrator.engines.urls

        self.out, self.engines = self._ranks.run_on_rank0(start)

    def _run_on_rank0(self, work: Callable[[], T]) -> T:
        if self._checkpoint_to_load:
            raise ConfigError(
                f"Call `load` first, to get the policy of {self._checkpoint_to_load.path}."
            )
        try:
            result = self._ranks.run_on_rank0(work)
        except HealthError:  # every rank gets it, and the iteration may have ended by then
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

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.close()
        elif self._ranks.is_first and not self._is_closed:
            # Close without a collective call, because the other ranks may not have this error.
            self._is_closed = True
            self._orchestrator.close(error)

    def close(self) -> None:
        """Ends the engines, the Ray instance and the wandb run that this session started.

        It also saves the draft with its optimizer, and writes the report. A second call does
        nothing.
        """
        if not self._is_closed:
            self._is_closed = True
            self._ranks.run_on_rank0(lambda: self._orchestrator.close())  # only rank 0 has one

    def rollout(self, prompts: Prompts) -> Batch:
        """Samples a group of scored episodes for each prompt.

        The first call distils a draft, if the config asks for that and gives none.

        Args:
            prompts: Texts, `Prompt`s, rows with the config's `data` keys, or a dict of columns such
                as a `DataLoader` yields. With several ranks, only those of rank 0 are used.

        Returns:
            This data-parallel rank's share of the groups.

        Raises:
            TaskError: `prompts` is a single string, or has fewer prompts than there are
                data-parallel ranks.
            ConfigError: The run was resumed, and `load` has not been called.
            EngineError: No engine can serve, or the last sync failed.
            RolloutError: The reward failed, or too many episodes did.
            HealthError: An alarm stops the run: by default, one that means wrong samples. Or the
                policy has diverged so far that the engines cannot sample from it.
        """
        return self._batch(lambda: self._orchestrator.collect(self._checked(prompts, "rollout")))

    def submit(self, prompts: Prompts) -> None:
        """Begins what `rollout` does, and returns at once. `next_batch` gives the result.

        The engines sample while the trainer works, through up to `rollout.max_staleness` syncs. It
        takes and raises what `rollout` does, apart from the errors of sampling.
        """

        def begin() -> None:
            self._orchestrator.submit(self._checked(prompts, "submit"))

        self._run_on_rank0(begin)

    def next_batch(self) -> Batch:
        """Waits for the oldest rollout that `submit` began, and returns what `rollout` would.

        Raises:
            RolloutError: None is under way, the reward failed, or too many episodes did.
            EngineError: No engine can serve, or the last sync failed.
        """
        return self._batch(lambda: self._orchestrator.collect())

    def _checked(self, prompts: Prompts, method: str) -> list[Prompt]:
        given, replicas = self.config.data.as_prompts(prompts), self._trainer.policy.replicas
        size = replicas.size() if replicas else 1
        if method == "evaluate" and not given:
            raise TaskError("`evaluate` needs a prompt.")
        if method != "evaluate" and len(given) < size:
            raise TaskError(f"`{method}` needs a prompt for each data-parallel rank: {size}.")
        return given

    def _batch(self, collect: Callable[[], list[list[Trajectory]]]) -> Batch:
        batch = self._trainer.batch_of(self._run_on_rank0(collect))
        if not self._has_seen_lone_episodes and any(len(group) == 1 for group in batch.groups):
            self._has_seen_lone_episodes = True
            if self._ranks.is_first:
                note(
                    "Warning: a group has one scored episode, so its `advantages` are 0. Raise "
                    "rollout.samples_per_prompt, unless your loss has its own baseline."
                )
        return batch

    def evaluate(
        self, prompts: Prompts, name: str = "eval", **rollout_settings: Any
    ) -> dict[str, float]:
        """Samples and scores episodes that neither the training metrics nor the draft see.

        They are saved under `evaluations/<name>/`, and their metrics join the iteration's row.

        Args:
            prompts: As in `rollout`.
            name: The evaluation's name. Calls with one name in one iteration are logged together.
            **rollout_settings: The `rollout` settings that differ from the config's. With
                `temperature=0` it is greedy, and has one episode per prompt by default.

        Returns:
            The metrics of this call, such as `eval/<name>/reward`.

        Raises:
            ConfigError: The name or a setting is invalid. Otherwise it raises as `rollout` does.
        """
        return self._run_on_rank0(
            lambda: self._orchestrator.evaluate(
                self._checked(prompts, "evaluate"), name, rollout_settings
            )
        )

    def capture(self, batch: Batch) -> AbstractContextManager[None]:
        """Collects the draft's features from this block's forward passes over `batch.split`.

        It keeps none in an iteration that will not train the draft. It always measures
        `train/logprob_gap` and `train/sampling_bias`, until the first optimizer step. Passes over
        the session's other batches count too, and those with adapters switched off do not.

        Raises:
            RuntimeError: The batch is not empty, and the block ran no forward pass over a part.
        """
        return self._trainer.capture(batch)

    def sync(self, metrics: Mapping[str, float] | None = None) -> dict[str, float]:
        """Ends the iteration: trains the draft, pushes, verifies, and returns the logged row.

        Args:
            metrics: More metrics to log. A key that specroll logs itself is ignored. Give
                `train/grad_norm` to have a diverged policy noticed by it.

        Raises:
            EngineError: The sync failed. `rollout` is refused until a later one succeeds.
            HealthError: An alarm stops the run: by default, one that means wrong samples. The row
                is logged first, the weights are saved under `stopped/`, and `save` still works.
            RolloutError: A rollout under way would become older than `rollout.max_staleness`.
                Nothing has changed then.
        """
        extra = {key: float(value) for key, value in (metrics or {}).items()}
        return self._run_on_rank0(lambda: self._orchestrator.sync(extra))

    def sleep(self) -> None:
        """Frees the engines' memory for the trainer. `sync` and `rollout` wake them.

        Raises:
            ConfigError: A GPU engine was started without support for this. Set `engine.offload`.
            RolloutError: A rollout is under way.
        """
        self._run_on_rank0(lambda: self._orchestrator.sleep())

    def wake(self) -> None:
        """Makes sleeping engines take their GPU memory back."""
        self._run_on_rank0(lambda: self._orchestrator.syncer.wake())

    def save(self, write: Callable[[Path], object] = lambda folder: None) -> Path:
        """Writes a checkpoint atomically, and returns its folder. Call it at most once per `sync`.

        It has the digests of its files and of the policy, which a resume must match.

        Args:
            write: A function that every rank calls with the checkpoint's temporary folder. It adds
                the trainer's state: policy, optimizer and position in the data.

        Raises:
            ConfigError: This step has a checkpoint already.
            OSError: The checkpoint could not be written, or `write` failed. Earlier checkpoints are
                kept.
        """
        with stage("Saving a checkpoint"), ExitStack() as writing:
            folder = self._run_on_rank0(
                lambda: writing.enter_context(self._orchestrator.saver.checkpointing(self.step))
            )
            self._ranks.run_on_all_ranks(lambda: write(folder))
            policy = integrity.policy_digests(self.config, self._trainer.policy.source)
            self._ranks.run_on_rank0(lambda: integrity.record(folder, policy))
            self._ranks.run_on_rank0(writing.close)
        return self.out / "checkpoints" / f"{self.step:06d}"

    def load(self, read: Callable[[Path], object]) -> bool:
        """Restores the trainer from the checkpoint that is being resumed, and pushes the policy.

        Args:
            read: A function that every rank calls with the checkpoint's folder. It loads what the
                `write` function of `save` wrote.

        Returns:
            Whether there was a checkpoint to load. If there was none, nothing is done.

        Raises:
            ConfigError: After `read`, the policy is not the one that was saved.
            EngineError: The restored policy could not be synced.
            HealthError: An alarm stops the run: by default, one that means wrong samples.
        """
        checkpoint = self._checkpoint_to_load
        if checkpoint is None:
            return False
        self._ranks.run_on_all_ranks(lambda: read(checkpoint.path))
        policy = integrity.policy_digests(self.config, self._trainer.policy.source)
        self._ranks.run_on_rank0(lambda: integrity.check_policy(checkpoint.path, policy))
        self._checkpoint_to_load = None
        self._run_on_rank0(lambda: self._orchestrator.begin())
        return True
