"""The HTTP client for one engine. Every call has a deadline."""

import asyncio
import base64
import json
import os
import re
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar
from urllib.parse import urlsplit
from weakref import WeakValueDictionary

import aiohttp
from pydantic import BaseModel

from sglang_bridge import protocol, versions
from sglang_bridge.errors import (
    EngineError,
    EngineRefusalError,
    MissingPluginError,
    MissingRouteError,
    NoAnswerError,
    NotFiniteError,
)
from sglang_bridge.generation import Generation
from sglang_bridge.liveness import watching
from sglang_bridge.protocol import (
    Handshake,
    Layout,
    Query,
    Role,
    UpdateWeightsRequest,
    WeightDigests,
)
from sglang_bridge.secrets import secret_in

CONTROL_DEADLINE_S = 300.0
_ERROR_BY_STATUS = {400: EngineRefusalError, 404: MissingRouteError}
# Engines with equal layouts share one object, which is fetched once and is quick to compare.
_layouts: WeakValueDictionary[str, Layout] = WeakValueDictionary()
_fetching: WeakValueDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = WeakValueDictionary()

Answer = TypeVar("Answer", bound=BaseModel)


def resolve_admin_key(given: str | None = None) -> str | None:
    """Returns the engines' admin key: `given`, or else the one in the environment."""
    return given or os.environ.get(protocol.ADMIN_KEY_VARIABLE) or None


def resolve_api_key() -> str | None:
    """Returns the key of engines that have an `--api-key`, from the environment."""
    return os.environ.get(protocol.API_KEY_VARIABLE) or None


def distinct_urls(urls: Sequence[str], error: type[ValueError] = ValueError) -> list[str]:
    """Validates engine URLs, and returns them without duplicates.

    Raises `error` for an empty list, a malformed URL, or a URL with credentials.
    """
    if isinstance(urls, str) or not urls:
        raise error("Give a list of engine URLs.")
    for url in urls:
        # A URL goes into logs, trajectories and wandb.
        if re.search("[@?#;]", url) or secret_in(url):
            raise error(f"A URL must hold no password or query. Set {protocol.ADMIN_KEY_VARIABLE}.")
        with suppress(ValueError):
            parts = urlsplit(url)
            if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
                continue
        raise error(f"{url} is not a URL. Write it like http://127.0.0.1:30000.")
    return list({url.rstrip("/"): url for url in urls}.values())


def _error_message(text: str) -> str:
    try:
        reply = json.loads(text)
        return str(reply.get("error", reply)["message"]).strip(" |")[:1000]
    except (ValueError, LookupError, TypeError, AttributeError):
        return text[:1000]


def _parse_plugin_reply(url: str, reply: Any) -> Any:
    """Parses the plugin's JSON from the reply's `message`.

    SGLang may append text to it, and joins it with the empty messages of other DP ranks.
    """
    try:
        return json.JSONDecoder().raw_decode(reply["message"].lstrip(" |"))[0]
    except (ValueError, LookupError, TypeError, AttributeError):
        raise EngineError(f"{url} is no SGLang engine: it answered {reply!r:.80}.") from None


@dataclass(frozen=True)
class EngineClient:
    """An async HTTP client for one SGLang engine, with or without the specroll plugin.

    Every request can raise `EngineError`. Its subclasses are `NoAnswerError` for a timeout, a
    lost connection or an engine that has stopped, `EngineRefusalError` for HTTP 400, and
    `MissingRouteError` for HTTP 404.

    Attributes:
        url: The engine's base URL, such as `http://127.0.0.1:30000`.
        admin_key: The bearer token for the engine's control routes, if it needs one.
        deadline_s: The timeout of each request, in seconds.
        session: A session whose connections are reused. Without one, each request opens a
            connection.
        api_key: The engine's `--api-key`, if it has one. By default it is `SPECROLL_API_KEY`.
    """

    url: str
    admin_key: str | None = field(default=None, repr=False)
    deadline_s: float = CONTROL_DEADLINE_S
    session: aiohttp.ClientSession | None = None
    api_key: str | None = field(default_factory=resolve_api_key, repr=False)

    def with_timeout(self, deadline_s: float) -> "EngineClient":
        """Returns a copy of this client whose timeout is at most `deadline_s`."""
        return replace(self, deadline_s=min(deadline_s, self.deadline_s))

    async def _send(
        self, method: str, address: str, body: Any, key: str | None
    ) -> tuple[aiohttp.ClientResponse, str]:
        timeout = aiohttp.ClientTimeout(total=self.deadline_s)
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        send = self.session.request if self.session else aiohttp.request
        try:
            async with (
                watching(self.url),
                send(method, address, json=body, headers=headers, timeout=timeout) as response,
            ):
                return response, await response.text(errors="replace")
        except TimeoutError:
            raise NoAnswerError(f"{address} did not answer within {timeout.total:g} s.") from None
        except aiohttp.ClientError as error:
            raise NoAnswerError(
                f"{address} did not answer ({error}). Check that the engine runs, and its log."
            ) from None

    async def _call(self, method: str, route: str, body: Any = None) -> Any:
        address = f"{self.url.rstrip('/')}/{route}"
        # Which routes take which key differs between versions, so the likelier one goes first.
        keys = [key for key in (self.admin_key, self.api_key) if key]
        if route == "generate":
            keys.reverse()
        for key in dict.fromkeys(keys) or [None]:
            response, text = await self._send(method, address, body, key)
            if response.status not in (401, 403):
                break
        else:
            raise EngineError(
                f"{address} answered {response.status}. Put the engine's --admin-api-key in "
                f"{protocol.ADMIN_KEY_VARIABLE}, which `specroll serve` reads too, and any "
                f"--api-key in {protocol.API_KEY_VARIABLE}. SGLang 1.0 needs the first."
            )
        if not response.ok:
            kind = _ERROR_BY_STATUS.get(response.status, EngineError)
            raise kind(f"{address} answered {response.status}: {_error_message(text)}")
        if route == "flush_cache":  # the one route that answers in plain text
            return text
        try:
            return json.loads(text)
        except ValueError:
            raise EngineError(f"{address} is no SGLang engine: it answered {text!r:.80}.") from None

    async def post(self, route: str, body: Any) -> Any:
        """Sends `body` to `route`, which has no leading slash, and returns the parsed reply."""
        return await self._call("POST", route, body)

    async def delete(self, route: str) -> Any:
        return await self._call("DELETE", route)

    async def get(self, route: str) -> Any:
        return await self._call("GET", route)

    async def sample(
        self,
        prompt: Sequence[int] | str,
        *,
        require_reasoning: bool = False,
        with_best: bool = False,
        routed_experts_from: int | None = None,
        dp_rank: int | None = None,
        with_supports: bool = False,
        **sampling: Any,
    ) -> Generation:
        """Generates one completion, and returns it even if the engine aborted it.

        Args:
            prompt: Token ids, or text for the engine to tokenise.
            require_reasoning: SGLang's flag of that name, which starts a grammar only after the
                reasoning ends.
            with_best: Whether to fetch each position's top log-prob too, for
                `Generation.passed_over_best`.
            routed_experts_from: The position from which `Generation.meta` is to hold the experts
                that each token was routed to. None asks for none.
            dp_rank: The data-parallel rank that is to run the request. None leaves it to SGLang.
            with_supports: Whether to fetch `Generation.supports`, and log-probs among those. It
                needs a finite `top_k`.
            **sampling: SGLang's `sampling_params`.
        """
        body = {
            **({"text": prompt} if isinstance(prompt, str) else {"input_ids": list(prompt)}),
            "sampling_params": sampling,
            "return_logprob": True,
            "require_reasoning": require_reasoning,
            "top_logprobs_num": int(with_best),
        }
        if routed_experts_from is not None:
            body |= {"return_routed_experts": True, "routed_experts_start_len": routed_experts_from}
        if dp_rank is not None:
            body["routed_dp_rank"] = dp_rank
        if with_supports:
            body["return_sampling_mask"] = True
        reply = await self.post("generate", body)
        try:
            return Generation.of(reply["meta_info"])
        except FloatingPointError:
            raise NotFiniteError(
                f"The log-probs of {self.url} are not finite. The policy may have diverged, or may "
                "overflow the engine's dtype."
            ) from None
        except (LookupError, TypeError, AttributeError):
            raise EngineError(f"{self.url} answered /generate with {reply!r:.200}.") from None

    async def generate(self, prompt: Sequence[int] | str, **sampling: Any) -> Generation:
        """Calls `sample`, and raises `EngineError` if the engine aborted the request."""
        reply = await self.sample(prompt, **sampling)
        if reply.aborted:
            raise EngineError(f"{self.url} aborted a request.")
        return reply

    async def pause(self) -> None:
        """Pauses generation. Requests in flight keep their tokens, and go on after `resume`."""
        await self.post("pause_generation", {"mode": "retract"})

    async def resume(self) -> None:
        """Continues generation after `pause`."""
        await self.post("continue_generation", {"torch_empty_cache": False})

    async def _ask(self, query: Query) -> Any:
        action = protocol.QUERY_PREFIX + query.model_dump_json()
        return _parse_plugin_reply(self.url, await self.post("weights_checker", {"action": action}))

    async def ask(self, question: Query, answer: type[Answer]) -> Answer:
        """Sends a query to the plugin, and returns its reply as an `answer`."""
        return answer.model_validate(await self._ask(question))

    async def handshake(self) -> Handshake:
        """Checks that the engine runs a working, compatible plugin.

        Call this first: SGLang only logs a plugin that fails to load, and carries on without it.

        Raises:
            MissingPluginError: The engine runs without the plugin.
            EngineError: The request failed, SGLang is too old, the protocol versions differ, or a
                hook could not be applied.
        """
        try:
            answer = await self._ask(protocol.HandshakeQuery())
        except (EngineRefusalError, MissingRouteError) as error:
            if protocol.REFUSED in str(error):  # by the plugin itself
                raise
            raise MissingPluginError(
                f"{self.url} runs without the specroll plugin. Install specroll beside SGLang, "
                "add it to SGLANG_PLUGINS if that is set, and restart the engine."
            ) from None
        versions.require_supported(self.url, answer["sglang_version"])
        if answer["version"] != protocol.VERSION or answer["failed_hooks"]:
            raise EngineError(
                f"The plugin in {self.url} is incompatible (protocol {answer['version']}, expected "
                f"{protocol.VERSION}; failed hooks: {answer['failed_hooks']}). Install this "
                f"version of specroll and an SGLang from {versions.TESTED} there."
            )
        return Handshake.model_validate(answer)

    async def layouts(self) -> dict[Role, Layout]:
        """Returns which slices of checkpoint tensors the engine's ranks hold, for each model."""
        ids = (await self.ask(protocol.LayoutsQuery(brief=True), protocol.Layouts)).ids
        async with _fetching.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
            known = dict(_layouts)
            if not known.keys() >= set(ids.values()):
                reply = await self.ask(protocol.LayoutsQuery(known=list(known)), protocol.Layouts)
                ids, new = reply.ids, {one.id: one for one in reply.roles.values()}
                known |= new
                _layouts.update(new)
        return {role: known[key] for role, key in ids.items()}

    async def weight_digests(
        self, roles: Sequence[Role] | None = None, *, brief: bool = False
    ) -> WeightDigests:
        """Has the plugin digest some models, or by default all, while generation goes on."""
        query = protocol.DigestsQuery(roles=roles, scan=uuid.uuid4().hex, brief=brief)
        while (reply := await self.ask(query, WeightDigests)).is_partial:
            pass
        return reply

    async def update_weights(
        self, request: UpdateWeightsRequest, ranks: int, version: str | None = None
    ) -> WeightDigests:
        """Sends part or all of a push to a paused engine with that many tensor-parallel `ranks`.

        It returns the digests of the roles in `request.expected_digests`, and of no others.
        """
        payload = base64.b64encode(request.model_dump_json().encode()).decode()
        body = {
            "serialized_named_tensors": [payload] * ranks,
            "load_format": protocol.LOAD_FORMAT,
            "weight_version": version,
        }
        reply = await self.post("update_weights_from_tensor", body)
        return WeightDigests.model_validate(_parse_plugin_reply(self.url, reply))
