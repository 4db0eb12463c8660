"""Writes an episode into one of slime's samples."""

import base64
from argparse import Namespace
from dataclasses import asdict
from typing import Any

import numpy

from rollout import Trajectory
from rollout.chat.chat_template import ChatTemplate
from rollout.trajectory import Turn
from sglang_bridge.generation import Generation
from specroll.slime import framework
from specroll.slime.samples import METADATA_KEY

_TOP_P_KEYS = ("top_p_token_ids", "top_p_token_offsets")


def _top_p_data(reply: Generation) -> dict[str, str]:
    """Returns slime's top-p replay data for a reply, without that of any trimmed tokens."""
    if not all(reply.meta.get(key) is not None for key in _TOP_P_KEYS):
        return {}
    ids, offsets = (
        numpy.frombuffer(base64.b64decode(reply.meta[k]), numpy.int32) for k in _TOP_P_KEYS
    )
    offsets = offsets[: len(reply.tokens) + 1]
    kept = (ids[: offsets[-1]], offsets)
    return {
        k: base64.b64encode(a.tobytes()).decode() for k, a in zip(_TOP_P_KEYS, kept, strict=True)
    }


def _meta_info(reply: Generation) -> dict[str, Any]:
    """Returns a reply's `meta_info` under the key names that any of the frameworks reads."""
    proposed = reply.meta.get("spec_num_proposed_drafts", 0)
    ends = [end for _, end in reply.versions]
    spans = [
        {"version": version, "start": start, "end": min(end, len(reply.tokens))}
        for (version, end), start in zip(reply.versions, [0, *ends], strict=False)
    ]
    return {
        "finish_reason": {"type": "abort"},
        "completion_tokens": len(reply.tokens),
        "spec_verify_ct": reply.counts.verify_steps,
        "spec_accept_token_num": reply.counts.accepted,
        "spec_num_correct_drafts": reply.counts.accepted,
        "spec_draft_token_num": proposed,
        "spec_num_proposed_drafts": proposed,
        "weight_versions": spans,
        **{key: reply.meta.get(key, 0) for key in ("cached_tokens", "prompt_tokens")},
        **_top_p_data(reply),
    }


def replays_routing(args: Namespace) -> bool:
    return bool(getattr(args, "use_rollout_routing_replay", False))


def _routed_experts(args: Namespace, turns: list[Turn]) -> Any:
    """Returns the experts of every token but the last, as [tokens, layers, top-k]."""
    pieces = [
        numpy.frombuffer(base64.b64decode(piece.encoded), numpy.int32).reshape(
            -1, args.num_layers, args.moe_router_topk
        )[: piece.stop - piece.start]
        for turn in turns
        for piece in turn.routing
    ]
    return framework.routed_experts(args, numpy.concatenate(pieces)) if pieces else None


def _write_turn(args: Namespace, sample: Any, turn: Turn) -> None:
    start = len(sample.tokens)
    for _, reply in turn.replies:
        framework.append_tokens(args, sample, reply.tokens, reply.log_probs, _meta_info(reply))
    framework.add_versions(sample, [span.weight_version for span in turn.spans])
    constraint = turn.constraint and asdict(turn.constraint)
    sample.metadata[METADATA_KEY]["turns"].append(
        {"start": start, "stop": len(sample.tokens), "constraint": constraint}
    )


def write_episode(args: Namespace, chat: ChatTemplate, sample: Any, episode: Trajectory) -> None:
    """Writes the whole episode into the sample, replacing what was there.

    Appending would be wrong, because an unfinished turn may have had to start over.
    """
    prompt = episode.prompt_tokens
    sample.tokens, sample.response_length, sample.weight_versions = list(prompt), 0, []
    sample.loss_mask, sample.rollout_log_probs = [], []
    sample.rollout_top_p_token_ids = sample.rollout_top_p_token_offsets = None
    sample.spec_info, sample.prefix_cache_info = sample.SpecInfo(), sample.PrefixCacheInfo()
    calls = [asdict(call) for call in episode.tool_calls]
    sample.metadata[METADATA_KEY] = {"turns": [], "tool_calls": calls, "answer": episode.answer}
    sample.metadata[METADATA_KEY] |= {"scores": episode.scores, "messages": episode.messages}
    turns = [turn for turn in (*episode.turns, episode.unfinished) if turn and turn.tokens]
    for turn in turns:
        given = episode.tokens[len(sample.tokens) : len(prompt) + turn.spans[0].start]
        framework.append_tokens(args, sample, given)
        _write_turn(args, sample, turn)
    sample.rollout_routed_experts = _routed_experts(args, turns)
    sample.response = chat.decode(sample.tokens[len(prompt) :])
    sample.metadata["round_number"] = len(episode.turns)


def write_failure(
    args: Namespace, chat: ChatTemplate, sample: Any, episode: Trajectory, *, replays_top_p: bool
) -> None:
    """Gives a failed sample placeholder tokens with no loss, since slime still trains on it."""
    stop = chat.grammar_stops[0]
    write_episode(args, chat, sample, Trajectory(episode.prompt, [stop]))
    if replays_top_p:
        sample.rollout_top_p_token_ids, sample.rollout_top_p_token_offsets = [], [0]
    if replays_routing(args):
        experts = numpy.arange(args.moe_router_topk, dtype=numpy.int32)
        tiled = numpy.tile(experts, (1, args.num_layers, 1))
        sample.rollout_routed_experts = framework.routed_experts(args, tiled)
    framework.append_tokens(args, sample, [stop])
    sample.remove_sample, sample.metadata[METADATA_KEY]["error"] = True, str(episode.error)
