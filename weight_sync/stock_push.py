"""As much of the transaction as SGLang allows safely without the plugin. None of it is verified.

It goes by broadcast, the one route on which an error in loading does not kill a stock engine.
"""

from collections.abc import Collection, Mapping
from contextlib import suppress

import torch

from sglang_bridge.errors import EngineError, EngineRefusalError
from sglang_bridge.protocol import Backend, Join, Layout, Role
from sglang_bridge.tensors import Tensors, dtype_name
from weight_sync.expectation import Expectation
from weight_sync.peers import Dissent
from weight_sync.push import Engine, Means, Push
from weight_sync.report import EngineReport, Verdict
from weight_sync.stock_engine import INSTALL, StockEngine, shapes_only
from weight_sync.transports.sender import Sender


class StockPush(Push):
    def __init__(self, engine: Engine, stock: StockEngine, roles: Collection[Role]) -> None:
        if stock.flags["dp_size"] > 1 or stock.flags["pp_size"] > 1:
            raise stock.refusal("its data- or pipeline-parallel ranks cannot be reached")
        if stock.flags["quantization"] and "target" in roles:
            raise stock.refusal("it would cast pushed weights with no regard to its quantisation")
        if engine.missed_target and "target" not in roles:
            raise EngineError(f"{stock.url} does not hold the last target. Sync that too.")
        self.served, target = stock.target()
        layouts: dict[Role, Layout] = {"target": target} if "target" in roles else {}
        if "draft" in roles:
            draft = stock.draft()
            layouts["draft"], self._d2t = shapes_only(draft.tensors()), draft.vocab.d2t
        super().__init__(engine, layouts)
        self._stock = stock
        self._sender: Sender | None = None
        self._in_session = False
        self._may_resume = True

    async def check(self, role: Role, bucket: Tensors, peak_of: dict[str, float]) -> None:
        await super().check(role, bucket, peak_of)
        if role == "draft" and "d2t" in bucket and not torch.equal(bucket["d2t"].cpu(), self._d2t):
            raise self._stock.refusal("it would ignore this draft's new vocabulary map")

    def lacks(self, expected: Expectation) -> bool:
        return True

    async def connect(self, means: Means) -> None:
        if self._sender:
            return
        flags = self._stock.flags
        on_gpus = means.device.type == flags["device"] == "cuda"
        # On this host it may be on our own GPU, which NCCL refuses.
        backend: Backend = "nccl" if on_gpus and not self._stock.is_on_this_host() else "gloo"
        if means.transport == "gloo" or (means.transport == "nccl" and on_gpus):
            backend = means.transport
        elif means.transport:
            raise self._stock.refusal(f"it cannot use the {means.transport} transport")

        async def invite(terms: Join) -> None:
            body = {"master_address": terms.host, "master_port": terms.port, "backend": backend}
            ranks = {"rank_offset": 1, "world_size": 1 + flags["tp_size"]}
            await self.client.post(
                "init_weights_update_group", body | ranks | {"group_name": terms.group}
            )

        self.engine.disconnect()
        self._sender = await Sender.connect(
            self.client, backend, means.device, flags["tp_size"], invite
        )
        self.engine.sender = self._sender

    async def _begin(self) -> None:
        await self._pause()
        if self._stock.traits.has_update_sessions:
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
        try:  # nothing can fill the cache again before we resume
            await self.client.post("flush_cache", {})
        except EngineRefusalError:
            raise self._stock.refusal("it cannot flush its cache with requests in flight") from None

    async def send(self, role: Role, bucket: Tensors) -> None:
        assert self._sender
        if self._paused_at is None:
            await self._begin()
        # The map is unchanged, and on a GPU stock SGLang fails on one.
        tensors = {name: tensor for name, tensor in bucket.items() if name != "d2t"}
        # EAGLE here is MTP, whose layers are part of the target's checkpoint.
        shared = self._stock.flags["speculative_algorithm"] in ("EAGLE", "NEXTN") and (
            self._stock.flags["speculative_draft_model_path"]
            in (None, self._stock.flags["model_path"])
        )
        body = {
            "names": list(tensors),
            "dtypes": [dtype_name(tensor.dtype) for tensor in tensors.values()],
            "shapes": [list(tensor.shape) for tensor in tensors.values()],
            "group_name": self._sender.terms.group,
            "selector": "all" if shared else role,
            "flush_cache": False,
        }
        self._may_resume = False
        await self._sender.send(tensors, self.client.post("update_weights_from_distributed", body))

    async def _end_session(self) -> None:
        if self._in_session:
            await self.client.post("end_weight_update", {})

    async def _leave_group(self) -> None:
        if self._sender:
            with suppress(EngineRefusalError):
                await self.client.post(
                    "destroy_weights_update_group", {"group_name": self._sender.terms.group}
                )
        self.engine.disconnect()

    async def commit(self, expected: Mapping[Role, Expectation], version: str | None) -> None:
        if version is not None:
            await self.client.post(
                "update_weight_version", {"new_version": version, "abort_all_requests": False}
            )
        await self._end_session()

    async def release(self, dissent: Dissent | None = None) -> EngineReport:
        assert self._sender
        url, backend = self.client.url, self._sender.terms.backend
        pause_s = await self._resume()
        await self._leave_group()
        problem = f"{url} runs without the specroll plugin, so it has no digests. {INSTALL}"
        return EngineReport(url, Verdict.UNVERIFIABLE, problem, backend, pause_s, has_digests=False)

    async def back_out(self) -> bool:
        if self._paused_at is not None and self._may_resume:
            await self._end_session()
            await self._resume()
        await self._leave_group()
        return self._may_resume
