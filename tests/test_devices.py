"""Code for GPUs, without one: on a pretended device, and without an engine's packages."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from draft import Draft, Features, OnlineDraft, OnlineSettings, TokenMasks, VocabMap
from draft.capture.hf import HuggingFaceTarget
from sglang_bridge.weights import packing
from sglang_bridge.weights.digest import digests
from sglang_bridge.weights.tensors import specs_of
from sglang_bridge.weights.validate import peaks
from specroll import Session, load_config
from tests.bridge.test_digest import samples
from tests.support import mock_device, task
from tests.support.episodes import PROMPTS
from tests.support.mock_device import DeviceMixError, on_mock_device
from tests.support.runs import write_config
from tests.support.tiny import features_of

CPU = torch.device("cpu")
ABSENT = ["sglang", "xgrammar", "llguidance", "ray", "megatron", "wandb", "psutil", "pyarrow"]


def learn(device, tiny, folder, drafting):
    """A direct user of `draft`, who leaves every tensor on the device."""
    target = HuggingFaceTarget(tiny.load().to(device))
    sequences = torch.randint(3, 200, (4, 40), generator=torch.Generator().manual_seed(0))
    counts = sequences[0].to(device).bincount(minlength=333)
    vocab = VocabMap.from_d2t(VocabMap.most_frequent(counts, 96).d2t.to(device), 333)
    draft = Draft.untrained(tiny.load_draft().config, vocab, target.head)
    settings = OnlineSettings(time_share=1e9, max_updates=2, learning_rate=1e-3)
    online = OnlineDraft(draft, target, settings, **drafting)
    for tokens in sequences.to(device):
        item = features_of(target, (2, 4, 5), tokens)._window(32)
        placed = {name: t.to(device) for name, t in vars(item).items() if torch.is_tensor(t)}
        masks = TokenMasks(item.masks.bitmasks.to(device), item.masks.rows.to(device))
        online.observe([replace(item, **placed, masks=masks)])
        online.count(tokens)
    result = online.update()
    online.save(folder)
    assert OnlineDraft(Draft.load(folder), target, settings).resume(folder)
    return result.loss, result.updates, result.remapped_tokens, vocab.coverage(tokens)


@pytest.mark.parametrize("drafting", [{"topk": 2, "draft_tokens": 5}, {"rejection_sampling": True}])
def test_a_draft_learns_as_on_the_cpu(qwen3, tmp_path, drafting):
    expected = learn(CPU, qwen3, tmp_path / "cpu", drafting)
    assert expected[1] == 2
    assert on_mock_device(learn, qwen3, tmp_path / "mock", drafting) == pytest.approx(
        expected, 1e-3
    )


def learn_with_a_planted_fault(device, tiny, folder):
    Features.__post_init__ = lambda features: None  # which moves them to the host
    with pytest.raises(DeviceMixError) as caught:
        learn(device, tiny, folder, {})
    return str(caught.value)


def test_the_device_catches_a_planted_fault(qwen3, tmp_path):
    assert "on the host and on the device" in on_mock_device(
        learn_with_a_planted_fault, qwen3, tmp_path
    )


def digest_and_pack(device):
    tensors = {str(n): tensor.to(device) for n, tensor in enumerate([*samples(), *samples()])}
    unpacked = packing.views(packing.pack(tensors, device), specs_of(tensors))
    mock_device.host_syncs.clear()
    found = digests(unpacked.values())
    digest_syncs = len(mock_device.host_syncs)
    largest = peaks({name: t for name, t in tensors.items() if t.dtype == torch.bfloat16})
    return found, largest, (digest_syncs, len(mock_device.host_syncs) - digest_syncs)


def test_digests_and_peaks_are_the_cpus_and_wait_once():
    assert on_mock_device(digest_and_pack) == (*digest_and_pack(CPU)[:2], (1, 1))


def iterate(device, config, url, tiny, out):
    policy, rows = tiny.load().to(device), []
    with Session(
        config, policy=policy, tools=[task.add], reward=task.reward, engines=[url], out=out
    ) as session:
        for _ in range(2):
            batch = session.rollout(PROMPTS[:1])
            with session.capture(batch):
                first, second = batch.split(2)
                first.log_probs(policy(**first.inputs).logits).sum().backward()
                second.forward(policy).sum().backward()
            with torch.no_grad():
                policy.lm_head.weight[:2] += 1e-3 * policy.lm_head.weight.grad[:2].sign()
            rows.append(session.sync())
    return rows


@pytest.mark.parametrize("transport", ["file", "gloo"])
def test_a_whole_session_runs_on_the_device(engine, tmp_path, transport):
    settings = [f"draft.path={engine.tiny.draft}", f"sync.transport={transport}", "sync.delta=true"]
    config = load_config(write_config(tmp_path, engine.tiny), [*settings, "wandb.mode=disabled"])
    for row in on_mock_device(iterate, config, engine.url, engine.tiny, tmp_path / "run"):
        assert (row["sync/verified_engines"], row["health/alarms"], row["draft/updates"]) == (
            1,
            0,
            2,
        )
        assert row["train/logprob_gap"] < 1e-4
        assert row["spec/probe_accept_length"] == row["spec/expected_accept_length"]


def test_the_gpu_tests_need_none_of_an_engines_packages():
    script = (
        f"import sys; sys.modules.update(dict.fromkeys({ABSENT})); import pytest; "
        "sys.exit(pytest.main(['--noconftest', '-p', 'no:cacheprovider', '-s', 'tests/gpu']))"
    )
    root = Path(__file__).parents[1]
    ran = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert "tokens/s" in ran.stdout
