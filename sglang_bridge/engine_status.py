"""What any SGLang engine says about its own settings. It needs no plugin and no admin key."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pydantic import BaseModel, ValidationError

from sglang_bridge import versions
from sglang_bridge.client import EngineClient
from sglang_bridge.errors import EngineError, EngineRefusalError, MissingRouteError, NoAnswerError
from sglang_bridge.protocol import Handshake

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


_UNLIKELY = "~"
_CANARIES = {
    "xgrammar": {
        "structural_tag": json.dumps(
            {"type": "structural_tag", "format": {"type": "const_string", "value": _UNLIKELY}}
        )
    },
}


@dataclass(frozen=True)
class EngineStatus:
    info: ServerInfo
    plugin: Handshake | EngineError
    """Or why there was no handshake."""
    ignores_grammars: bool
    has_eagle3_checkpoint: bool


def is_eagle3(draft: str | None) -> bool:
    """By its config where that can be read from here, and otherwise by its name."""
    try:
        return (
            "eagle3"
            in str(
                json.loads(Path(draft or "", "config.json").read_bytes())["architectures"]
            ).lower()
        )
    except (OSError, ValueError, LookupError, TypeError):
        return "eagle3" in Path(draft or "").name.lower()


async def _ignores_grammars(engine: EngineClient, info: ServerInfo) -> bool:
    """Asks for a text that no model would write unless it is forced to."""
    grammar = _CANARIES.get(info.grammar_backend, {"regex": _UNLIKELY})
    sampling = {"temperature": 0, "max_new_tokens": 1, **grammar}
    try:
        reply = await engine.post("generate", {"input_ids": [0], "sampling_params": sampling})
    except EngineRefusalError:
        return False  # which is not silent
    return bool(reply["text"].strip() != _UNLIKELY)


async def engine_status(engine: EngineClient, *, check_grammars: bool) -> EngineStatus:
    info = await server_info(engine)
    try:
        plugin: Handshake | EngineError = await engine.handshake()
    except NoAnswerError:
        raise
    except EngineError as error:
        plugin = error
    ignores = check_grammars and await _ignores_grammars(engine, info)
    draft = info.speculative_draft_model_path
    return EngineStatus(info, plugin, ignores, draft is not None and is_eagle3(draft))
