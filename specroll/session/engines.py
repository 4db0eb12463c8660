"""Launches or connects to a session's engines, restarts them, and puts them to sleep."""

import asyncio
import os
import secrets
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import ray

from draft.base import DraftKind
from draft.drafting import Drafting
from draft.kinds import DEFAULT, KINDS, MTP, NONE, trained_kind
from sglang_bridge import versions
from sglang_bridge.client import EngineClient, resolve_admin_key
from sglang_bridge.engine_status import server_info
from sglang_bridge.errors import EngineError
from sglang_bridge.launch.gpu_memory import working_bytes
from sglang_bridge.launch.ray_engines import RayEngines, launch_engines
from sglang_bridge.launch.ray_instance import ray_instance
from sglang_bridge.launch.spec import (
    MAX_REQUESTS,
    MEMORY_SAVER_FLAG,
    Device,
    EngineSpec,
    default_device,
    find_flag,
)
from sglang_bridge.router import engines_behind
from specroll.asyncio_utils import run_sync
from specroll.config.settings import Config
from specroll.console import note, progress
from specroll.errors import ConfigError
from specroll.session.placement import Placement, TrainerGpu, local_gpus, place
from specroll.storage.run_dir import RunFolder
from specroll.trainer.predict_accept import drafting_of
from specroll.user_code import load_function
from specroll_core.target_folder import TargetFolder
from specroll_core.weight_files import map_files, weight_files
from weight_sync import WeightSync

_MEMORY_FLAG = "--mem-fraction-static"
_OFFLOAD_FLAGS = (MEMORY_SAVER_FLAG, "--enable-weights-cpu-backup")
_FEWEST_REQUESTS = 16


def engine_device(config: Config) -> Device:
    """Returns the device for the engines, with `auto` resolved."""
    engine = config.engine
    if engine.device == "cuda" and not engine.ray_address and default_device() != "cuda":
        raise ConfigError("engine.device is cuda, but torch sees no GPU. Set it to auto or cpu.")
    return default_device() if engine.device == "auto" else engine.device


def policy_device(config: Config) -> Device:
    """Returns the policy's device: a local GPU if there is one, unless engines use the CPU."""
    return "cpu" if engine_device(config) == "cpu" else default_device()


def engine_spec(
    config: Config,
    model: Path,
    draft: Path | None,
    key: str | None,
    *,
    kind: DraftKind = DEFAULT,
    placement: Placement | None = None,
) -> EngineSpec:
    """Returns the launch specification of an engine for `config`."""
    config.require_exact_sampling()
    engine, device = config.engine, engine_device(config)
    placement = placement or Placement()
    gpu_flags: list[str] = []
    requests, nccl_cumem = MAX_REQUESTS, None
    if device == "cuda":
        if engine.offload:
            gpu_flags += _OFFLOAD_FLAGS
        if placement.mem_fraction:
            gpu_flags += [_MEMORY_FLAG, f"{placement.mem_fraction:.3f}"]
        # On a GPU, each request that an engine could run takes memory from the start.
        requests = min(requests, config.rollout.episodes_per_engine + config.monitor.probe_prompts)
        # NCCL's own default is on, and SGLang's is off.
        nccl_cumem = os.environ.get("NCCL_CUMEM_ENABLE", "1")
    if draft:
        engine.require_sglang_support()
    return EngineSpec(
        model=model,
        draft=draft,
        device=device,
        kind=kind,
        drafting=config.drafting(kind),
        adaptive_steps=engine.adaptive_steps,
        tensor_parallel=engine.tensor_parallel,
        seed=config.seed,
        reproducible=engine.reproducible,
        admin_key=key,
        extra_flags=(*gpu_flags, *config.engine_flags),
        nccl_cumem=nccl_cumem,
        max_requests=placement.max_requests or requests,
    )


def admin_key(config: Config, launching: bool) -> str | None:
    """Returns the user's admin key, or a new one if the engines to be launched require a key."""
    if key := resolve_admin_key():
        return key
    needed = config.engine.listen == "node" or versions.installed().needs_admin_key
    return secrets.token_hex() if launching and needed else None


def _serving(kind: DraftKind) -> str:
    """Returns the command that starts an engine with this kind of draft."""
    command = "specroll serve --draft DRAFT" if kind.weights == "own" else "specroll serve"
    if kind in (DEFAULT, NONE):
        return command
    return f"{command} -- --speculative-algorithm {kind.algorithms[0]}"


class SessionEngines:
    """The SGLang engines of one `Session`.

    The session either launched them (`fleet` is set) or connected to running ones by URL.
    """

    def __init__(
        self, urls: Sequence[str], key: str | None, fleet: RayEngines | None = None
    ) -> None:
        self.urls, self._key, self._fleet = tuple(urls), key, fleet
        self.may_be_asleep = fleet is None  # an earlier trainer may have died while they slept

    def client(self, url: str) -> EngineClient:
        return EngineClient(url, self._key)

    async def _speculation(self, url: str) -> tuple[str, Drafting | None]:
        """Returns an engine's kind of draft, and how it drafts."""
        handshake = await self.client(url).handshake()
        draft = handshake.draft
        if draft is None:
            return NONE.name, None
        if kind := trained_kind(draft.algorithm):
            return kind.name, drafting_of(handshake)
        # Any other draft is left to the engine, and only monitored.
        return MTP.name if draft.weights == MTP.weights else NONE.name, Drafting(draft.steps)

    def drafting(self, kind: str) -> Drafting | None:
        """Returns how the engines draft. All must do so alike, and with this kind of draft."""
        found = {url: run_sync(self._speculation(url)) for url in self.urls}
        drafting = found[self.urls[0]][1]
        if set(found.values()) != {(kind, drafting)}:
            raise EngineError(
                f"All engines need a draft of the kind {kind} and the same speculation flags, but "
                f"they have {found}. Start them with `{_serving(KINDS[kind])}`, or set draft.kind."
            )
        return drafting

    def restart_dead(self, suspects: Collection[str] = ()) -> dict[str, str]:
        """Restarts launched engines that have died or stopped, and returns why each had, by URL.

        A restarted engine holds its start-up weights, so it needs a push.
        """
        if not self._fleet:
            return {}
        causes = self._fleet.restart_dead(suspects)
        self.urls = tuple(self._fleet.urls)
        return causes

    async def _sleep(self, client: EngineClient) -> None:
        info = await server_info(client)
        if info.device != "cpu" and not info.enable_memory_saver:  # it would free nothing
            raise ConfigError(
                f"{client.url} cannot free its memory. Set engine.offload, or start it with "
                f"{' '.join(_OFFLOAD_FLAGS)}."
            )
        if not (await client.handshake()).released:
            await client.post("release_memory_occupation", {})

    async def _wake(self, client: EngineClient) -> None:
        if tags := (await client.handshake()).released:  # any other tag would kill the engine
            await client.post("resume_memory_occupation", {"tags": tags})

    async def _on_each(
        self, urls: Sequence[str], action: Callable[[EngineClient], Awaitable[None]]
    ) -> None:
        async def try_on(url: str) -> None:
            try:
                await action(self.client(url))
            except EngineError as error:  # the next sync restarts it, or takes it out of service
                note(f"An engine did not go to sleep or wake up: {error}")

        await asyncio.gather(*map(try_on, urls))

    def sleep(self, urls: Sequence[str]) -> None:
        self.may_be_asleep = True
        run_sync(self._on_each(urls, self._sleep))

    def wake(self) -> None:
        if self.may_be_asleep:
            run_sync(self._on_each(self.urls, self._wake))
        self.may_be_asleep = False


def _placement(config: Config, spec: EngineSpec, trainer: Sequence[TrainerGpu]) -> Placement:
    """Places engines like `spec`, and warns if memory is short."""
    if not trainer or spec.device != "cuda":
        return Placement()
    is_own_ray = not (config.engine.ray_address or ray.is_initialized())
    weight_bytes = sum(_served_bytes(folder) for folder in (spec.model, spec.draft) if folder)
    vocab_size, most = TargetFolder(spec.model).vocab_size, spec.max_requests
    is_sized_by_user = find_flag(config.engine.flags, [_MEMORY_FLAG])
    limits = [most] if is_sized_by_user else [most, *range(_FEWEST_REQUESTS, most, 16)]
    working = {n: working_bytes(replace(spec, max_requests=n), vocab_size) for n in limits}
    gpus = local_gpus() if is_own_ray else {}
    placement = place(config.engine, weight_bytes, working, trainer, gpus)
    if placement.max_requests != most and len(set(working.values())) > 1:
        note(f"Each engine has memory for {placement.max_requests} requests at once. Others wait.")
    if placement.is_tight and not is_sized_by_user:
        note(
            "The engines and the trainer may not fit on one GPU together. If memory runs out, "
            "leave GPUs free for the engines, raise engine.tensor_parallel, or set engine.offload."
        )
    return placement


def _served_bytes(folder: Path) -> int:
    """Returns the size of a checkpoint's weights on a GPU engine, where none is above 16 bits."""
    return sum(t.numel() * min(2, t.itemsize) for t in map_files(weight_files(folder)).values())


@contextmanager
def open_engines(
    config: Config,
    model: Path,
    run: RunFolder,
    key: str | None,
    urls: Sequence[str] | None,
    trainer: Sequence[TrainerGpu],
) -> Iterator[SessionEngines]:
    """Connects to the engines at `urls`, or launches engines for the duration of the block.

    It also starts Ray, if engines or rollout workers need it.
    """
    engine, kind, placement = config.engine, KINDS[config.draft.kind], Placement()
    draft = run.draft if kind.weights == "own" else None
    spec_for = partial(engine_spec, config, model, draft, key, kind=kind)
    with ExitStack() as running:
        if urls is None:
            placement = _placement(config, spec_for(), trainer)
            note(f"Starting Ray and SGLang. Their output goes to {run.logs}.")
        if urls is None or config.rollout.workers:
            running.enter_context(
                ray_instance(run.logs / "ray", engine.ray_address, placement.gpus)
            )
        if urls is not None:
            yield SessionEngines(run_sync(engines_behind(urls)), key)
            return
        spec = spec_for(placement=placement)
        with progress("Starting engines"):
            fleet = running.enter_context(
                launch_engines(spec, engine.count, run.logs, is_public=engine.listen == "node")
            )
        yield SessionEngines(fleet.urls, key, fleet)


def weight_sync(config: Config, urls: Sequence[str], key: str | None) -> WeightSync:
    """Returns a `WeightSync` for these engines, with the config's `sync` settings."""
    return WeightSync(
        urls,
        admin_key=key,
        transport=config.sync.transport,
        bucket_bytes=config.sync.bucket_mb * 2**20,
        deadline_s=config.sync.deadline_s,
        converter=load_function(config.sync.converter) if config.sync.converter else None,
        delta=config.sync.delta,
        keep_staged=config.sync.keep_staged,
        engines_are_idle=not config.rollout.max_staleness,
    )
