"""Syncs an engine without the plugin, through SGLang's stock routes and with no verification.

All that is known about such an engine comes from its flags and the files that it started from.
"""

import json
import socket
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import torch
from huggingface_hub import snapshot_download

from draft import DraftError
from draft.kinds import trained_kind
from sglang_bridge import versions
from sglang_bridge.client import EngineClient
from sglang_bridge.engine_status import ServerInfo, server_info
from sglang_bridge.errors import EngineError, EngineRefusalError
from sglang_bridge.protocol import Backend, JoinGroup, Layout, Role, Shard, TargetModelInfo
from sglang_bridge.weights.digest import MAP_TENSOR
from sglang_bridge.weights.tensors import Tensors, dtype_name
from weight_sync.report import EngineReport, Verdict
from weight_sync.sources.hf_names import adapt_to_sglang
from weight_sync.sources.tensors import read_folder
from weight_sync.transports.broadcast import Sender, engine_host
from weight_sync.updaters.base import NO_OWN_DRAFT, EngineState, TransferContext, Updater
from weight_sync.verify import Expectation, ReplicaMismatch

_INSTALL_HINT = "Install specroll beside SGLang, and restart the engine."


def shapes_only(tensors: Tensors) -> Layout:
    """Returns a layout with these tensors' names, shapes and dtypes, for validation only.

    Its slices are empty, since there are no digests to compare.
    """
    shards = [
        Shard(
            name=name, full_shape=tuple(t.shape), dtype=dtype_name(t.dtype), dim=0, start=0, stop=0
        )
        for name, t in tensors.items()
        if t.ndim
    ]
    return Layout(
        shards=shards, opaque={n: dtype_name(t.dtype) for n, t in tensors.items() if not t.ndim}
    )


@dataclass(frozen=True)
class StockEngine:
    """What can be found out about an engine without the plugin."""

    info: ServerInfo
    architecture: str

    @classmethod
    async def inspect(cls, client: EngineClient) -> "StockEngine":
        """Fetches an engine's flags and architecture, and checks its SGLang version."""
        info = await server_info(client)
        versions.require_supported(info.url, info.version)
        architectures = (await client.get("model_info"))["architectures"] or [""]
        return cls(info, architectures[0])

    def refusal(self, what: str) -> EngineError:
        """Returns an error that gives the missing plugin as the cause of `what`."""
        return EngineError(
            f"{self.info.url} runs without the specroll plugin, so {what}. {_INSTALL_HINT}"
        )

    def is_on_this_host(self) -> bool:
        """Returns whether the engine's address is local, by trying to bind to it."""
        with suppress(OSError), socket.create_server((engine_host(self.info.url), 0)):
            return True
        return False

    def target(self) -> tuple[TargetModelInfo, Layout]:
        """Reads the target's description and shapes from the checkpoint that the engine loaded.

        The trainer must check shapes, because stock SGLang would pad, cut or skip a wrong tensor.
        """
        name = self.info.model_path
        try:
            folder = Path(
                name if Path(name).is_dir() else snapshot_download(name, local_files_only=True)
            )
            config = json.loads((folder / "config.json").read_bytes())
            served = TargetModelInfo(
                architecture=self.architecture,
                vocab_size=(config.get("text_config") or config)["vocab_size"],
                tied=bool(config.get("tie_word_embeddings")),
            )
            return served, shapes_only(dict(adapt_to_sglang(read_folder(folder).items(), served)))
        except (OSError, ValueError, KeyError):
            raise self.refusal(
                f"only {name}, which cannot be read here, tells its shapes"
            ) from None

    def _started_at(self) -> float | None:
        """Returns the start time of the local process on the engine's port, if it can be found."""
        port = urlsplit(self.info.url).port
        with suppress(psutil.Error):
            for found in psutil.net_connections("tcp") if self.is_on_this_host() else ():
                if found.status == psutil.CONN_LISTEN and found.pid and found.laddr[1:] == (port,):
                    return psutil.Process(found.pid).create_time()
        return None

    def draft(self) -> Tensors:
        """Loads the draft that the engine started with, whose vocabulary map it never replaces.

        It raises `EngineError` if the engine takes no draft updates, or if the draft's folder may
        have changed since the engine started.
        """
        kind = trained_kind(self.info.speculative_algorithm)
        if kind is None:
            raise EngineError(f"{self.info.url} {NO_OWN_DRAFT}")
        if not self.info.traits.has_update_sessions:
            raise self.refusal("this SGLang cannot address its draft alone")
        folder, started = Path(self.info.speculative_draft_model_path or ""), self._started_at()
        with suppress(OSError, DraftError):
            # A process's start time is known to about a second.
            if started and all(file.stat().st_ctime < started + 1 for file in folder.iterdir()):
                return kind.draft.load(folder).tensors()
        raise self.refusal(
            f"its vocabulary map is unknown: that takes an engine on this host, and {folder} "
            "unchanged since it started"
        )


class StockUpdater(Updater):
    """The updater for an engine without the plugin. It broadcasts, and cannot verify."""

    def __init__(self, engine: EngineState, stock: StockEngine, roles: Collection[Role]) -> None:
        if stock.info.dp_ranks > 1 or stock.info.pp_size > 1:
            raise stock.refusal("its data- or pipeline-parallel ranks cannot be reached")
        if stock.info.quantization and "target" in roles:
            raise stock.refusal("it would cast pushed weights with no regard to its quantisation")
        if engine.missed_target and "target" not in roles:
            raise EngineError(f"{stock.info.url} does not hold the last target. Sync that too.")
        self.served, target = stock.target()
        layouts: dict[Role, Layout] = {"target": target} if "target" in roles else {}
        if "draft" in roles:
            draft = stock.draft()
            layouts["draft"], self._d2t = shapes_only(draft), draft.get(MAP_TENSOR)
        super().__init__(engine, layouts)
        self._stock = stock
        self._sender: Sender | None = None
        self._device = torch.device("cpu")
        self._in_session = False
        self._may_resume = True

    async def check(self, role: Role, bucket: Tensors, peak_of: Mapping[str, float]) -> None:
        await super().check(role, bucket, peak_of)
        d2t = bucket.get(MAP_TENSOR) if role == "draft" else None
        if d2t is not None and self._d2t is not None and not torch.equal(d2t.cpu(), self._d2t):
            raise self._stock.refusal("it would ignore this draft's new vocabulary map")

    async def connect(self, context: TransferContext) -> None:
        if self._sender:
            return
        info = self._stock.info
        on_gpus = context.device.type == info.device == "cuda"
        # An engine on this host may share the trainer's GPU, which NCCL refuses.
        backend: Backend = "nccl" if on_gpus and not self._stock.is_on_this_host() else "gloo"
        if context.transport == "gloo" or (context.transport == "nccl" and on_gpus):
            backend = context.transport
        elif context.transport:
            raise self._stock.refusal(f"it cannot use the {context.transport} transport")

        async def request_join(client: EngineClient, join_request: JoinGroup) -> None:
            body = {
                "master_address": join_request.host,
                "master_port": join_request.port,
                "backend": backend,
            }
            ranks = {"rank_offset": 1, "world_size": 1 + info.tp_size}
            await client.post(
                "init_weights_update_group", body | ranks | {"group_name": join_request.group}
            )

        self._device, members = context.device, [(self.client, info.tp_size)]
        self._sender = await Sender.connect(members, backend, self.client.deadline_s, request_join)

    async def _begin(self) -> None:
        """Pauses the engine, opens an update session if SGLang has them, and flushes the cache."""
        await self._pause()
        if self._stock.info.traits.has_update_sessions:
            try:
                await self.client.post("begin_weight_update", {})
            except EngineRefusalError:  # a trainer that died in mid-push left its session open
                self._may_resume = False
                if "target" not in self.layouts:
                    raise self._stock.refusal(
                        "only a target can repair its unfinished push"
                    ) from None
                await self.client.post("end_weight_update", {})
                await self.client.post("begin_weight_update", {})
            self._in_session = True
        try:  # nothing can fill the cache again before the engine resumes
            await self.client.post("flush_cache", {})
        except EngineRefusalError:
            raise self._stock.refusal("it cannot flush its cache with requests in flight") from None

    async def send(self, role: Role, bucket: Tensors) -> None:
        assert self._sender
        if self._paused_at is None:
            await self._begin()
        # The map is unchanged, and on a GPU stock SGLang fails on one.
        tensors = {name: tensor for name, tensor in bucket.items() if name != MAP_TENSOR}
        body = {
            "names": list(tensors),
            "dtypes": [dtype_name(tensor.dtype) for tensor in tensors.values()],
            "shapes": [list(tensor.shape) for tensor in tensors.values()],
            "group_name": self._sender.name,
            "selector": role if self._stock.info.has_own_draft else "all",  # with any MTP layers
            "flush_cache": False,
        }
        self._may_resume = False
        request = self.client.post("update_weights_from_distributed", body)
        await self._sender.send_to_stock(self.client, tensors, self._device, request)

    async def _end_session(self) -> None:
        if self._in_session:
            await self.client.post("end_weight_update", {})

    async def _leave_group(self) -> None:
        if self._sender:
            with suppress(EngineRefusalError):
                await self.client.post(
                    "destroy_weights_update_group", {"group_name": self._sender.name}
                )
        self.close()

    def close(self) -> None:
        if self._sender:
            self._sender.close()

    async def commit(self, expected: Mapping[Role, Expectation], version: str | None) -> None:
        if version is not None:
            await self.client.post(
                "update_weight_version", {"new_version": version, "abort_all_requests": False}
            )
        await self._end_session()

    async def release(self, mismatch: ReplicaMismatch | None = None) -> EngineReport:
        assert self._sender
        url, backend = self.client.url, self._sender.backend
        pause_s = await self._resume()
        await self._leave_group()
        problem = f"{url} runs without the specroll plugin, so it has no digests. {_INSTALL_HINT}"
        return EngineReport(url, Verdict.UNVERIFIABLE, problem, backend, pause_s, has_digests=False)

    async def abort(self) -> bool:
        if self._paused_at is not None and self._may_resume:
            await self._end_session()
            await self._resume()
        await self._leave_group()
        return self._may_resume
