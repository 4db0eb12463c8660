"""What any SGLang engine says about its own settings. It needs no plugin and no admin key."""

from functools import cached_property

from pydantic import BaseModel, ValidationError

from sglang_bridge import versions
from sglang_bridge.client import EngineClient
from sglang_bridge.errors import EngineError, MissingRouteError

_AS_AT_THE_START = ("speculative_num_steps", "speculative_num_draft_tokens")


class ServerInfo(BaseModel, frozen=True):
    url: str
    version: str
    max_req_input_len: int
    device: str = "cuda"
    enable_memory_saver: bool = False
    grammar_backend: str = "xgrammar"
    reasoning_parser: str | None = None
    enable_strict_thinking: bool = False
    max_running_requests: int | None = None
    speculative_algorithm: str | None = None
    speculative_draft_model_path: str | None = None
    speculative_adaptive: bool = False
    speculative_num_steps: int | None = None
    speculative_num_draft_tokens: int | None = None
    speculative_accept_threshold_single: float = 1.0
    speculative_accept_threshold_acc: float = 1.0

    @cached_property
    def traits(self) -> versions.Traits:
        return versions.of_engine(self.url, self.version)

    @property
    def max_tokens(self) -> int:
        """For prompt and reply together. A verify step needs room for its drafts."""
        return self.max_req_input_len - (self.speculative_num_draft_tokens or 0)

    @property
    def accept_threshold(self) -> float:
        return min(self.speculative_accept_threshold_single, self.speculative_accept_threshold_acc)


async def server_info(engine: EngineClient) -> ServerInfo:
    try:
        reply = await engine.get("server_info")
    except MissingRouteError:
        reply = await engine.get("get_server_info")  # its name in older versions
    try:
        # The flags are as at the start. The scheduler's own copy has what was changed since.
        states = [reply, *(reply.get("internal_states") or ())[:1]]
        given = {
            key: value for state in states for key, value in state.items() if value is not None
        }
        # Adaptive speculation changes these from step to step.
        given |= {key: reply[key] for key in _AS_AT_THE_START if reply.get(key)}
        return ServerInfo.model_validate(given | {"url": engine.url})
    except (ValidationError, AttributeError, TypeError):
        # Not the reply itself, which can hold the server's keys.
        raise EngineError(f"{engine.url} is no SGLang engine, by its /server_info.") from None
