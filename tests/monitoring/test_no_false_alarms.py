from statistics import fmean

import psutil
import pytest
import torch

from rollout import Prompt
from specroll.monitor.diagnose import MIN_TOLERANCE
from tests.support.episodes import PROMPTS, SHIFTED
from tests.support.leftovers import ResourceUsage, eventually
from tests.support.runs import read_lines


@pytest.mark.soak
@pytest.mark.alone  # it measures the shared memory of the whole host
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_200_healthy_iterations_raise_no_load_failure(qwen3, start_engine, join, dtype):
    engine, policy = start_engine(qwen3, extra_flags=("--dtype", dtype)), qwen3.load()
    optimizer = torch.optim.Adam(policy.parameters(), lr=2e-5)
    settings = [
        "rollout.samples_per_prompt=2",
        "rollout.max_context_tokens=62",
        "monitor.probe_prompts=2",
        "monitor.probe_every=1",
    ]
    rows, lengths, held = [], set(), []
    with join(engine, *settings, "monitor.on_alarm=stop", policy=policy) as session:
        for step in range(200):
            prompts = [SHIFTED] if 60 <= step < 110 else PROMPTS[: 1 if step else 2]
            if step % 4 == 3:  # the context has room for a few tokens only
                prompts = [Prompt("7" * (51 + step % 3), "")]
            batch = session.rollout(prompts)
            lengths |= {episode.response_length for episode in batch.trajectories}
            with session.capture(batch):
                (part,) = batch.split(4)
                log_probs = part.log_probs(policy(**part.inputs).logits)
                (-log_probs * (part.advantages + 0.1)).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            rows.append(session.sync())
            if step % 10 == 9:
                session.save()
                held.append(ResourceUsage.of(psutil.Process(), *engine.processes()))
        # The engine unmaps a push's files shortly after they are deleted.
        baseline = min(usage.shared_bytes for usage in held[:2])
        assert eventually(lambda: ResourceUsage.of().shared_bytes <= baseline, timeout_s=5)

    assert {event["name"] for event in read_lines(session.out / "events.jsonl")} <= {
        "draft-unsuited"
    }
    assert all(
        row["sync/verified_engines"] == 1 and "spec/expected_accept_length" in row for row in rows
    )
    assert held[-1].files <= held[1].files + 2  # connections that are closing
    assert min(lengths) <= 2
    assert rows[-1]["sync/draft_version"] > 20
    assert rows[60]["spec/accept_length"] < 0.75 * rows[0]["spec/accept_length"]
    pairs = [(row["spec/probe_accept_length"], row["spec/expected_accept_length"]) for row in rows]
    if dtype == "float32":
        assert fmean(abs(probed - expected) for probed, expected in pairs) < 0.01
    else:  # rounding flips near ties, so the bound is the monitor's own tolerance
        assert fmean(abs(probed / expected - 1) for probed, expected in pairs) < MIN_TOLERANCE
