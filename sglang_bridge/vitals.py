"""What can be learnt of an engine without its weights or a tokenizer."""

import json
from dataclasses import dataclass
from pathlib import Path

from sglang_bridge.client import EngineClient
from sglang_bridge.errors import EngineError, EngineRefusalError, NoAnswerError
from sglang_bridge.protocol import Handshake
from sglang_bridge.server_info import ServerInfo, server_info

_UNLIKELY = "~"
_CANARIES = {
    "xgrammar": {
        "structural_tag": json.dumps(
            {"type": "structural_tag", "format": {"type": "const_string", "value": _UNLIKELY}}
        )
    },
}


@dataclass(frozen=True)
class Vitals:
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


async def take_vitals(engine: EngineClient, *, check_grammars: bool) -> Vitals:
    info = await server_info(engine)
    try:
        plugin: Handshake | EngineError = await engine.handshake()
    except NoAnswerError:
        raise
    except EngineError as error:
        plugin = error
    ignores = check_grammars and await _ignores_grammars(engine, info)
    draft = info.speculative_draft_model_path
    return Vitals(info, plugin, ignores, draft is not None and is_eagle3(draft))
