"""Parses an engine's reply to `/generate`, and lists the sampling parameters of a request."""

import math
import re
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from sglang_bridge.counts import AcceptCounts
from sglang_bridge.protocol import PIN_PARAMETER

_ROUNDING_LOG_PROB = 0.5
_UNSET = ("stop", "stop_token_ids", "stop_regex", "logit_bias", "sampling_seed", "custom_params")
NEUTRAL_SAMPLING: dict[str, Any] = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": -1,
    "min_p": 0.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
    "repetition_penalty": 1.0,
    "min_new_tokens": 0,
    "n": 1,
    "ignore_eos": False,
    **dict.fromkeys((*_UNSET, "json_schema", "regex", "ebnf", "structural_tag")),
}
"""The values that leave the policy's distribution alone.

An engine's `--preferred-sampling-params` fill in whatever a request does not name.
"""
PROBE_SAMPLING = NEUTRAL_SAMPLING | {"temperature": 0, "custom_params": {PIN_PARAMETER: True}}
"""For a request that checks an engine. It is greedy, drafts to the full depth, and never queues."""


@dataclass(frozen=True)
class Generation:
    """One reply of SGLang's `/generate`: the sampled tokens, their log-probs and accept counts."""

    tokens: list[int]
    log_probs: list[float]
    versions: list[tuple[str, int]]
    """Each weight version that sampled some of the tokens, with the index at which they end."""
    counts: AcceptCounts
    aborted: bool
    meta: dict[str, Any] = field(repr=False)
    """SGLang's `meta_info`, without the log-probs and supports."""
    passed_over_best: bool = False
    """Whether some token was far less likely than the top one. It needs `with_best=True`."""
    supports: Sequence[Sequence[int]] = field(default=(), repr=False)
    """The token ids that top-p and top-k left at each position. It needs `with_supports=True`."""

    @classmethod
    def of(cls, meta: dict[str, Any]) -> "Generation":
        """Parses the `meta_info` of a `/generate` reply.

        Raises `FloatingPointError` for a log-prob that is not finite, which JSON has as null.
        """
        rows = meta.get("output_token_logprobs") or ()
        spans = meta.get("weight_versions") or [
            {"version": meta.get("weight_version", "default"), "end": len(rows)}
        ]
        # The ordinary log-probs are from before top-p and top-k.
        log_probs = meta.get("output_token_sampling_logprobs") or [row[0] for row in rows]
        log_probs = log_probs[: len(rows)]
        if None in log_probs or not all(map(math.isfinite, log_probs)):
            raise FloatingPointError
        return cls(
            tokens=[row[1] for row in rows],
            log_probs=list(map(float, log_probs)),
            versions=[(span["version"], span["end"]) for span in spans],
            counts=AcceptCounts.of_reply(meta),
            aborted=meta["finish_reason"]["type"] == "abort",
            meta={
                key: value for key, value in meta.items() if not re.search("logprobs|_mask", key)
            },
            supports=[array("i", ids) for ids in meta.get("output_token_sampling_mask") or ()],
            passed_over_best=any(
                best and best[0][0] - row[0] > _ROUNDING_LOG_PROB
                for best, row in zip(meta.get("output_top_logprobs") or (), rows, strict=False)
            ),
        )

    def first(self, count: int) -> "Generation":
        """Returns the reply with only its first `count` tokens."""
        return replace(
            self,
            tokens=self.tokens[:count],
            log_probs=self.log_probs[:count],
            supports=self.supports[:count],
        )

    @property
    def weight_version(self) -> str:
        """The weight version that sampled the last token."""
        return self.versions[-1][0]
