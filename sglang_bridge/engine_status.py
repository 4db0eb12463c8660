"""Reads a running engine's settings, and checks its plugin and its handling of grammars.

`server_info` works on any SGLang engine, with no plugin and no admin key.
"""

import json
import logging
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from sglang_bridge import versions
from sglang_bridge.client import EngineClient
from sglang_bridge.errors import EngineError, EngineRefusalError, MissingRouteError, NoAnswerError
from sglang_bridge.generation import PROBE_SAMPLING
from sglang_bridge.protocol import Handshake

_READ_FROM_LAUNCH_FLAGS = ("speculative_num_steps", "speculative_num_draft_tokens")
_STATE_ATTEMPTS = 8
_FORCED_TEXT = "~"
_TEST_GRAMMARS = {
    "xgrammar": {
        "structural_tag": json.dumps(
            {"type": "structural_tag", "format": {"type": "const_string", "value": _FORCED_TEXT}}
        )
    },
}

_log = logging.getLogger(__name__)


class ServerInfo(BaseModel, frozen=True):
    """The fields of SGLang's `/server_info` that specroll uses, and the engine's URL."""

    url: str
    version: str
    max_req_input_len: int
    model_path: str = ""
    quantization: str | None = None
    device: str = "cuda"
    dtype: str = "auto"
    tp_size: int = 1
    pp_size: int = 1
    dp_size: int = 1
    attn_dp_size: int = 1
    enable_memory_saver: bool = False
    enable_deterministic_inference: bool = False
    rl_on_policy_target: str | None = None
    grammar_backend: str = "xgrammar"
    reasoning_parser: str | None = None
    enable_strict_thinking: bool = False
    max_running_requests: int | None = None
    speculative_algorithm: str | None = None
    speculative_draft_model_path: str | None = None
    speculative_adaptive: bool = False
    speculative_num_steps: int | None = None
    speculative_eagle_topk: int = 1
    speculative_num_draft_tokens: int | None = None
    speculative_accept_threshold_single: float = 1.0
    speculative_accept_threshold_acc: float = 1.0
    specroll_traits: dict[str, bool] | None = None
    specroll_reproducible: bool = False
    """Whether a request's seed decides its tokens, whatever the draft."""

    @cached_property
    def traits(self) -> versions.Traits:
        """The traits that the plugin lists, or else those that its version implies."""
        release = versions.require_supported(self.url, self.version)
        implied = versions.traits_where(lambda mark: mark.is_due(release))
        return implied.model_copy(update=self.specroll_traits)

    @property
    def dp_ranks(self) -> int:
        """The number of ranks that each have their own requests and their own prefix cache."""
        return max(self.dp_size, self.attn_dp_size)

    @property
    def samples_from_seeds(self) -> bool:
        """Whether requests need seeds. Stock SGLang gives 42 to all that bring none."""
        is_deterministic = self.enable_deterministic_inference or self.rl_on_policy_target
        return bool(is_deterministic or self.specroll_reproducible)

    @property
    def is_float32(self) -> bool:
        return self.dtype in ("float32", "float")

    @property
    def has_own_draft(self) -> bool:
        """Whether its flags name a draft that is no part of the target. A handshake knows best."""
        algorithm, draft = self.speculative_algorithm, self.speculative_draft_model_path
        is_elsewhere = algorithm is not None and draft not in (None, self.model_path)
        return is_elsewhere or algorithm == "STANDALONE"

    @property
    def draft_depth(self) -> int:
        """The most draft tokens that a step can accept. A block draft makes all in one pass."""
        if self.speculative_eagle_topk == 1 and self.speculative_num_draft_tokens:
            return self.speculative_num_draft_tokens - 1
        return self.speculative_num_steps or 0

    @property
    def max_tokens(self) -> int:
        """The most tokens in prompt and reply together, less a verify step's draft tokens."""
        return self.max_req_input_len - (self.speculative_num_draft_tokens or 0)

    @property
    def accept_threshold(self) -> float:
        """The lower of SGLang's two accept thresholds. Below 1, speculation changes the samples."""
        return min(self.speculative_accept_threshold_single, self.speculative_accept_threshold_acc)


async def _raw_server_info(engine: EngineClient) -> Any:
    """Returns the reply to `/server_info`, and asks again while it lacks the scheduler's state.

    slime's SGLang waits only 2 s for a busy scheduler, and then answers without it.
    """
    for _ in range(_STATE_ATTEMPTS):
        try:
            reply = await engine.get("server_info")
        except MissingRouteError:
            reply = await engine.get("get_server_info")  # its name in older versions
        if not isinstance(reply, dict) or reply.get("internal_states") != []:
            return reply
    _log.warning(
        "%s is too busy to report its settings, so they are read from its launch flags. A change "
        "through /set_internal_state would go unseen until the next check.",
        engine.url,
    )
    return reply


async def server_info(engine: EngineClient) -> ServerInfo:
    """Fetches an engine's current settings. Raises `EngineError` if it is not an SGLang engine."""
    reply = await _raw_server_info(engine)
    try:
        # The top level has the launch flags. The scheduler's state has any later changes.
        states = [reply, *(reply.get("internal_states") or ())[:1]]
        given = {
            key: value for state in states for key, value in state.items() if value is not None
        }
        # Adaptive speculation changes these from step to step.
        given |= {key: reply[key] for key in _READ_FROM_LAUNCH_FLAGS if reply.get(key)}
        return ServerInfo.model_validate(given | {"url": engine.url})
    except (ValidationError, AttributeError, TypeError):
        # The message leaves out the reply, which can hold the server's API keys.
        raise EngineError(
            f"{engine.url} is no SGLang engine, by its /server_info. Give an engine's URL."
        ) from None


@dataclass(frozen=True)
class EngineStatus:
    """What `engine_status` found out about one engine."""

    info: ServerInfo
    plugin: Handshake | EngineError
    """The plugin's handshake, or the error that prevented it."""
    ignores_grammars: bool
    needed_algorithm: str | None
    """The algorithm that the draft with which it was started is made for, if that is known."""

    @property
    def handshake(self) -> Handshake | None:
        return self.plugin if isinstance(self.plugin, Handshake) else None


async def _ignores_grammars(engine: EngineClient, info: ServerInfo) -> bool:
    """Returns whether the engine ignores a grammar that forces a text no model would choose."""
    grammar = _TEST_GRAMMARS.get(info.grammar_backend, {"regex": _FORCED_TEXT})
    sampling = {**PROBE_SAMPLING, "max_new_tokens": 1, **grammar}
    try:
        reply = await engine.post("generate", {"input_ids": [0], "sampling_params": sampling})
    except EngineRefusalError:
        return False  # a refusal is not a silent failure
    return bool(reply["text"].strip() != _FORCED_TEXT)


def algorithm_for(draft: str) -> str | None:
    """Returns the one algorithm under which the draft at this path works, if that is known.

    It goes by the draft's config if this host can read it, and otherwise by its name.
    """
    try:
        name = str(json.loads(Path(draft, "config.json").read_bytes())["architectures"])
    except (OSError, ValueError, LookupError, TypeError):
        name = Path(draft).name
    return "EAGLE3" if "eagle3" in name.lower() else None


async def engine_status(engine: EngineClient, *, check_grammars: bool) -> EngineStatus:
    """Fetches an engine's settings and handshake, and optionally tests a grammar on it.

    A failed handshake is part of the result, unless the engine did not answer at all.
    """
    info = await server_info(engine)
    try:
        plugin: Handshake | EngineError = await engine.handshake()
    except NoAnswerError:
        raise
    except EngineError as error:
        plugin = error
    ignores = check_grammars and await _ignores_grammars(engine, info)
    draft = info.speculative_draft_model_path
    return EngineStatus(info, plugin, ignores, algorithm_for(draft) if draft else None)
