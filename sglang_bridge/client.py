"""The HTTP client for one engine. Every call has a deadline."""

import base64
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar
from urllib.parse import urlsplit

import aiohttp
from pydantic import BaseModel

from sglang_bridge import protocol, versions
from sglang_bridge.counts import AcceptCounts
from sglang_bridge.errors import (
    EngineError,
    EngineRefusalError,
    MissingPluginError,
    MissingRouteError,
    NoAnswerError,
)
from sglang_bridge.protocol import (
    Handshake,
    Layout,
    Query,
    Role,
    UpdateWeightsRequest,
    WeightDigests,
)

CONTROL_DEADLINE_S = 300.0
_ROUNDING_LOG_PROB = 0.5
_ERROR_BY_STATUS = {400: EngineRefusalError, 404: MissingRouteError}

Answer = TypeVar("Answer", bound=BaseModel)


@dataclass(frozen=True)
class Generation:
    tokens: list[int]
    log_probs: list[float]
    versions: list[tuple[str, int]]
    """Each weight version that sampled some of the tokens, with the index at which they end."""
    counts: AcceptCounts
    aborted: bool
    meta: dict[str, Any] = field(repr=False)
    """SGLang's `meta_info`, without the log-probs."""
    passed_over_best: bool = False
    """Some token was far less likely than the best one. Known only if asked for `with_best`."""

    @classmethod
    def of(cls, meta: dict[str, Any]) -> "Generation":
        rows = meta.get("output_token_logprobs") or ()
        spans = meta.get("weight_versions") or [
            {"version": meta.get("weight_version", "default"), "end": len(rows)}
        ]
        return cls(
            tokens=[row[1] for row in rows],
            log_probs=[float(row[0]) for row in rows],
            versions=[(span["version"], span["end"]) for span in spans],
            counts=AcceptCounts.of_reply(meta),
            aborted=meta["finish_reason"]["type"] == "abort",
            meta={key: value for key, value in meta.items() if "logprobs" not in key},
            passed_over_best=any(
                best and best[0][0] - row[0] > _ROUNDING_LOG_PROB
                for best, row in zip(meta.get("output_top_logprobs") or (), rows, strict=False)
            ),
        )

    @property
    def weight_version(self) -> str:
        return self.versions[-1][0]


def resolve_admin_key(given: str | None = None) -> str | None:
    """Returns the engines' admin key: `given`, or else the one in the environment."""
    return given or os.environ.get(protocol.ADMIN_KEY_VARIABLE) or None


def distinct_urls(urls: Sequence[str]) -> list[str]:
    if isinstance(urls, str) or not urls:
        raise ValueError("Give a list of engine URLs.")
    for url in urls:
        if "@" in url:  # it would go into logs, trajectories and wandb
            raise ValueError(f"A URL must hold no password. Set {protocol.ADMIN_KEY_VARIABLE}.")
        with suppress(ValueError):
            if (
                (parts := urlsplit(url)).scheme in ("http", "https")
                and parts.hostname
                and parts.port != 0
            ):
                continue
        raise ValueError(f"{url} is not a URL. Write it like http://127.0.0.1:30000.")
    return list({url.rstrip("/"): url for url in urls}.values())


def _reason(text: str) -> str:
    try:
        reply = json.loads(text)
        return str(reply.get("error", reply)["message"])[:1000]
    except (ValueError, LookupError, TypeError, AttributeError):
        return text[:1000]


def _plugins_answer(url: str, reply: Any) -> Any:
    """SGLang may add words of its own after it."""
    try:
        return json.JSONDecoder().raw_decode(reply["message"])[0]
    except (ValueError, LookupError, TypeError):
        raise EngineError(f"{url} is no SGLang engine: it answered {reply!r:.80}.") from None


@dataclass(frozen=True)
class EngineClient:
    url: str
    admin_key: str | None = field(default=None, repr=False)
    deadline_s: float = CONTROL_DEADLINE_S
    session: aiohttp.ClientSession | None = None
    """Without one, each call has a connection of its own."""

    def with_timeout(self, deadline_s: float) -> "EngineClient":
        return replace(self, deadline_s=min(deadline_s, self.deadline_s))

    async def _call(self, method: str, route: str, body: Any, deadline_s: float) -> Any:
        address = f"{self.url.rstrip('/')}/{route}"
        timeout = aiohttp.ClientTimeout(total=deadline_s)
        headers = {"Authorization": f"Bearer {self.admin_key}"} if self.admin_key else {}
        try:
            send = self.session.request if self.session else aiohttp.request
            async with send(
                method, address, json=body, headers=headers, timeout=timeout
            ) as response:
                text = await response.text(errors="replace")
        except TimeoutError:
            raise NoAnswerError(f"{address} did not answer within {deadline_s:g} s.") from None
        except aiohttp.ClientError as error:
            raise NoAnswerError(
                f"{address} did not answer ({error}). Check that the engine runs, and its log."
            ) from None
        if response.status in (401, 403):
            raise EngineError(
                f"{address} answered {response.status}. The engine needs an --admin-api-key, and "
                f"{protocol.ADMIN_KEY_VARIABLE} must hold it. `specroll serve` reads that too."
            )
        if not response.ok:
            kind = _ERROR_BY_STATUS.get(response.status, EngineError)
            raise kind(f"{address} answered {response.status}: {_reason(text)}")
        if route == "flush_cache":  # the one route that answers in prose
            return text
        try:
            return json.loads(text)
        except ValueError:
            raise EngineError(f"{address} is no SGLang engine: it answered {text!r:.80}.") from None

    async def post(self, route: str, body: Any, deadline_s: float | None = None) -> Any:
        return await self._call("POST", route, body, deadline_s or self.deadline_s)

    async def delete(self, route: str) -> Any:
        return await self._call("DELETE", route, None, self.deadline_s)

    async def get(self, route: str) -> Any:
        return await self._call("GET", route, None, self.deadline_s)

    async def sample(
        self,
        prompt: Sequence[int] | str,
        *,
        require_reasoning: bool = False,
        with_best: bool = False,
        **sampling: Any,
    ) -> Generation:
        """Tokens in, tokens out. `sampling` holds SGLang's `sampling_params`."""
        body = {
            **({"text": prompt} if isinstance(prompt, str) else {"input_ids": list(prompt)}),
            "sampling_params": sampling,
            "return_logprob": True,
            "require_reasoning": require_reasoning,
            "top_logprobs_num": int(with_best),
        }
        reply = await self.post("generate", body)
        try:
            return Generation.of(reply["meta_info"])
        except (LookupError, TypeError, AttributeError):
            raise EngineError(f"{self.url} answered /generate with {reply!r:.200}.") from None

    async def generate(self, prompt: Sequence[int] | str, **sampling: Any) -> Generation:
        """As `sample`, for callers who cannot use part of a reply."""
        if (reply := await self.sample(prompt, **sampling)).aborted:
            raise EngineError(f"{self.url} aborted a request.")
        return reply

    async def pause(self) -> None:
        """Requests in flight keep their tokens, and go on after `resume`."""
        await self.post("pause_generation", {"mode": "retract"})

    async def resume(self) -> None:
        await self.post("continue_generation", {"torch_empty_cache": False})

    async def _ask(self, query: Query) -> Any:
        action = protocol.QUERY_PREFIX + query.model_dump_json()
        return _plugins_answer(self.url, await self.post("weights_checker", {"action": action}))

    async def ask(self, query: Query, answer: type[Answer]) -> Answer:
        return answer.model_validate(await self._ask(query))

    async def handshake(self) -> Handshake:
        """Raises unless the plugin is live, since SGLang carries on without a broken one."""
        try:
            answer = await self._ask(protocol.HandshakeQuery())
        except (EngineRefusalError, MissingRouteError) as error:
            if protocol.REFUSED in str(error):  # by the plugin itself
                raise
            raise MissingPluginError(
                f"{self.url} runs without the specroll plugin. Install specroll beside SGLang, "
                "add it to SGLANG_PLUGINS if that is set, and restart the engine."
            ) from None
        versions.of_engine(self.url, answer["sglang_version"])
        if answer["version"] != protocol.VERSION or answer["failed_hooks"]:
            raise EngineError(
                f"The plugin in {self.url} does not fit (protocol {answer['version']}, ours is "
                f"{protocol.VERSION}; failed hooks: {answer['failed_hooks']}). Install this "
                f"specroll and SGLang {versions.TESTED} there."
            )
        return Handshake.model_validate(answer)

    async def layouts(self) -> dict[Role, Layout]:
        return (await self.ask(protocol.LayoutsQuery(), protocol.Layouts)).roles

    async def weight_digests(self) -> WeightDigests:
        return await self.ask(protocol.DigestsQuery(), WeightDigests)

    async def update_weights(
        self, request: UpdateWeightsRequest, ranks: int, version: str | None = None
    ) -> WeightDigests:
        """The answer has digests of the roles that `request` seals."""
        payload = base64.b64encode(request.model_dump_json().encode()).decode()
        body = {
            "serialized_named_tensors": [payload] * ranks,
            "load_format": protocol.LOAD_FORMAT,
            "weight_version": version,
        }
        reply = await self.post("update_weights_from_tensor", body)
        return WeightDigests.model_validate(_plugins_answer(self.url, reply))

    # The names that release 0.1 gave these methods, which its users may call.
    holdings, deliver, hurried = weight_digests, update_weights, with_timeout
