"""The HTTP client for one engine. Every call has a deadline."""

import base64
import json
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import aiohttp

from sglang_bridge import protocol, versions
from sglang_bridge.counts import AcceptCounts
from sglang_bridge.errors import EngineError, EngineRefusalError, MissingRouteError
from sglang_bridge.protocol import EngineHoldings, Handshake, Role, StagedPush

CONTROL_DEADLINE_S = 300.0
GENERATE_DEADLINE_S = 3600.0
_ERROR_BY_STATUS = {400: EngineRefusalError, 404: MissingRouteError}


@dataclass(frozen=True)
class Generation:
    tokens: list[int]
    log_probs: list[float]
    weight_version: str
    counts: AcceptCounts


@dataclass(frozen=True)
class EngineClient:
    url: str
    admin_key: str | None = field(default=None, repr=False)

    async def post(self, route: str, body: Any, deadline_s: float = CONTROL_DEADLINE_S) -> Any:
        address = f"{self.url.rstrip('/')}/{route}"
        timeout = aiohttp.ClientTimeout(total=deadline_s)
        headers = {"Authorization": f"Bearer {self.admin_key}"} if self.admin_key else {}
        try:
            request = aiohttp.request("POST", address, json=body, headers=headers, timeout=timeout)
            async with request as response:
                text = await response.text()
        except TimeoutError:
            raise EngineError(f"{address} did not answer within {deadline_s:g} s.") from None
        except aiohttp.ClientError as error:
            raise EngineError(
                f"{address} did not answer ({error}). Check that the engine runs, and its log."
            ) from None
        if response.status in (401, 403):
            raise EngineError(
                f"{address} answered {response.status}. The engine needs an --admin-api-key, and "
                f"{protocol.ADMIN_KEY_VARIABLE} must hold it. `specroll serve` reads that too."
            )
        if not response.ok:
            kind = _ERROR_BY_STATUS.get(response.status, EngineError)
            raise kind(f"{address} answered {response.status}: {text[:1000]}")
        return json.loads(text)

    async def generate(self, prompt: Sequence[int], **sampling: Any) -> Generation:
        """Tokens in, tokens out. `sampling` holds SGLang's `sampling_params`."""
        body = {"input_ids": list(prompt), "sampling_params": sampling, "return_logprob": True}
        meta = (await self.post("generate", body, GENERATE_DEADLINE_S))["meta_info"]
        if meta["finish_reason"]["type"] == "abort":
            raise EngineError(f"{self.url} aborted a request: {meta['finish_reason']}")
        return Generation(
            tokens=[token for _, token, *_ in meta["output_token_logprobs"]],
            log_probs=[log_prob for log_prob, *_ in meta["output_token_logprobs"]],
            weight_version=meta["weight_version"],
            counts=AcceptCounts(tuple(meta.get("spec_correct_drafts_histogram") or ())),
        )

    async def handshake(self) -> Handshake:
        """Raises unless the plugin is live, since SGLang carries on without a broken one."""
        try:
            reply = await self.post("weights_checker", {"action": protocol.HANDSHAKE_ACTION})
        except EngineRefusalError:
            raise EngineError(
                f"{self.url} runs without the specroll plugin. Install specroll beside SGLang, "
                "add it to SGLANG_PLUGINS if that is set, and restart the engine."
            ) from None
        handshake = Handshake.model_validate_json(reply["message"])
        if handshake.version != protocol.VERSION or handshake.failed_hooks:
            raise EngineError(
                f"The plugin in {self.url} does not fit (protocol {handshake.version}, ours is "
                f"{protocol.VERSION}; failed hooks: {handshake.failed_hooks}). Install this "
                f"specroll and SGLang {versions.TESTED} there."
            )
        return handshake

    async def holdings(self) -> EngineHoldings:
        reply = await self.post("weights_checker", {"action": protocol.HOLDINGS_ACTION})
        return EngineHoldings.model_validate_json(reply["message"])

    async def pause(self) -> None:
        """Requests in flight keep their tokens, and go on after `resume`."""
        await self.post("pause_generation", {"mode": "retract"})

    async def resume(self) -> None:
        await self.post("continue_generation", {"torch_empty_cache": False})

    @asynccontextmanager
    async def updating(self) -> AsyncIterator[None]:
        """The bracket that SGLang wants around pushes, if it is new enough to have one."""
        bracketed = True
        try:
            await self.post("begin_weight_update", {})
        except MissingRouteError:
            bracketed = False
        except EngineRefusalError:  # a trainer that died in mid-push left its bracket open
            await self.post("end_weight_update", {})
            await self.post("begin_weight_update", {})
        yield
        if bracketed:
            await self.post("end_weight_update", {})

    async def push(self, role: Role, staged: Path, weight_version: str | None = None) -> None:
        """Load a whole model from a safetensors file in the engine's staging folder."""
        push = StagedPush(role=role, path=str(staged)).model_dump_json().encode()
        body = {
            "serialized_named_tensors": [base64.b64encode(push).decode()],
            "load_format": protocol.STAGED_FORMAT,
            "weight_version": weight_version,
        }
        await self.post("update_weights_from_tensor", body)
