"""What any SGLang engine says about its own settings. It needs no plugin and no admin key."""

from functools import cached_property

from pydantic import BaseModel, ValidationError

from sglang_bridge import versions
from sglang_bridge.client import EngineClient
from sglang_bridge.errors import EngineError


class ServerInfo(BaseModel, frozen=True):
    url: str
    version: str
    max_req_input_len: int
    grammar_backend: str = "xgrammar"
    reasoning_parser: str | None = None
    enable_strict_thinking: bool = False
    speculative_num_draft_tokens: int | None = None

    @cached_property
    def traits(self) -> versions.Traits:
        return versions.of_engine(self.url, self.version)

    @property
    def max_tokens(self) -> int:
        """For prompt and reply together. A verify step needs room for its drafts."""
        return self.max_req_input_len - (self.speculative_num_draft_tokens or 0)


async def server_info(engine: EngineClient) -> ServerInfo:
    reply = await engine.get("server_info")
    try:
        given = {key: value for key, value in reply.items() if value is not None}
        return ServerInfo.model_validate(given | {"url": engine.url})
    except (ValidationError, AttributeError):
        # Not the reply itself, which can hold the server's keys.
        raise EngineError(f"{engine.url} is no SGLang engine, by its /server_info.") from None
