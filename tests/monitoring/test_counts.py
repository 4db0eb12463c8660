import asyncio
import json
from dataclasses import replace

import pytest

from sglang_bridge.counts import AcceptCounts
from sglang_bridge.probe import Probe, reading
from tests.support.tiny import with_new_map


def test_accept_length_pools_verify_steps():
    counts = AcceptCounts.total([AcceptCounts.binned((3,)), AcceptCounts.binned((1, 2, 0, 2))])
    assert counts.accept_length == 2.0
    assert [counts.rate_at(position) for position in (1, 2, 3, 4)] == [0.5, 0.25, 0.25, 0.0]
    assert AcceptCounts().accept_length is None


@pytest.mark.parametrize(
    ("fields", "accept_length"),
    [
        ({"spec_correct_drafts_histogram": [1, 0, 0, 1]}, 2.5),
        ({"spec_num_correct_drafts": 3}, 2.5),
        ({"spec_num_correct_drafts": 0}, 1.0),
        ({}, None),
    ],
)
def test_either_count_is_read_and_a_missing_count_is_missing(fields, accept_length):
    assert AcceptCounts.of_reply({"spec_verify_ct": 2, **fields}).accept_length == accept_length


@pytest.mark.contract
def test_a_dead_draft_reads_1_on_short_replies(qwen3, start_engine, tmp_path):
    draft = qwen3.load_draft()
    replace(draft, vocab=with_new_map(draft).vocab).save(tmp_path / "dead")
    engine = start_engine(qwen3, draft=tmp_path / "dead")
    body = {
        "input_ids": qwen3.prompts()[0],
        "sampling_params": {"max_new_tokens": 2, "temperature": 0},
    }
    meta = asyncio.run(engine.client.post("generate", body))["meta_info"]
    assert (meta["spec_accept_length"], AcceptCounts.of_reply(meta).accept_length) == (2.0, 1.0)


@pytest.mark.contract
@pytest.mark.sglang("has_cpu_speculation")
def test_speculation_that_is_switched_off_is_not_dead_and_the_probe_turns_it_on(
    qwen3, start_engine, tmp_path
):
    steps = {"1": {"candidate_steps": [3]}, "2": {"candidate_steps": [0]}}
    (tmp_path / "steps.json").write_text(json.dumps(steps))
    flags = (
        "--speculative-adaptive",
        "--speculative-adaptive-config",
        str(tmp_path / "steps.json"),
    )
    engine = start_engine(qwen3, extra_flags=flags)
    sampling = {"max_new_tokens": 16, "temperature": 0, "ignore_eos": True}
    (alone,) = engine.generate(qwen3.prompts(1), **sampling)
    body = {"input_ids": qwen3.prompts(8), "sampling_params": sampling}
    replies = asyncio.run(engine.client.post("generate", body))
    counts = AcceptCounts.total(AcceptCounts.of_reply(reply["meta_info"]) for reply in replies)
    assert counts.off_share > 0.8
    # Read as steps that accepted nothing, the batch's would bring this down to about 1.1.
    assert AcceptCounts.total([alone.counts, counts]).accept_length > 1.5

    probed = asyncio.run(Probe(qwen3.prompts(), 16).run(engine.client))
    assert not any(reply.counts.idle_steps for reply in probed)
    assert (reading(probed).accept_length > 2, engine.handshake().draft.steps) == (True, 3)
