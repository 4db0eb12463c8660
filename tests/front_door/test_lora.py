import copy

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from torch.distributed.fsdp import fully_shard

from specroll import DraftError
from specroll.storage.untied import engine_model
from tests.support.engines import sync
from tests.support.episodes import PROMPTS
from tests.support.families import checkpoint, model_of
from tests.support.tiny import Tiny
from tests.support.trainers import on_ranks
from weight_sync import SourceError, Verdict
from weight_sync.sources import open_source

KINDS = {
    "plain": {"target_modules": "all-linear"},
    "dora": {"target_modules": ["q_proj", "down_proj"], "use_dora": True},
    "ends": {"target_modules": ["embed_tokens", "lm_head", "v_proj"]},
    "whole-head": {"target_modules": ["v_proj"], "modules_to_save": ["lm_head", "norm"]},
}
ON_TIED_ENDS = {
    "tied": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "tied-whole": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "tied-rows": {"trainable_token_indices": [1, 2]},
    "embedding": {"target_modules": ["embed_tokens"]},
    "head": {"target_modules": ["lm_head"]},
    "head-whole": {"modules_to_save": ["lm_head"]},
}


def adapted(tiny, kind="plain"):
    torch.manual_seed(0)
    options = copy.deepcopy((KINDS | ON_TIED_ENDS)[kind])
    return get_peft_model(tiny.load(), LoraConfig(r=4, task_type="CAUSAL_LM", **options))


def step(policy):
    with torch.no_grad():
        for parameter in filter(lambda p: p.requires_grad, policy.parameters()):
            parameter += 0.03 * torch.randn_like(parameter)
    return policy


def read(policy):
    return {name: tensor.clone() for name, tensor in open_source(policy).tensors(None)}


@pytest.mark.parametrize("kind", KINDS)
def test_what_is_pushed_computes_what_the_policy_does_and_the_policy_stays(qwen3, kind):
    policy, plain, tokens = step(adapted(qwen3, kind)), qwen3.load(), torch.arange(20)[None]
    before, expected = copy.deepcopy(policy.state_dict()), policy(tokens).logits
    assert (plain(tokens).logits - expected).abs().max() > 0.01
    plain.load_state_dict(read(policy))
    torch.testing.assert_close(plain(tokens).logits, expected, atol=1e-3, rtol=0)
    torch.testing.assert_close(policy.state_dict(), before, atol=0, rtol=0)


@pytest.fixture
def tied(tmp_path):
    return checkpoint(tmp_path / "tied", model_of("qwen3", tied=True))


@pytest.mark.parametrize("kind", ON_TIED_ENDS)
def test_engines_get_a_head_of_their_own_if_a_tied_end_is_adapted(tied, tmp_path, kind):
    assert engine_model(tied.model, adapted(tied), tmp_path) == tied.model
    policy, tokens = step(adapted(tied, kind)), torch.arange(20)[None]
    served = Tiny(engine_model(tied.model, policy, tmp_path), None).load()
    torch.testing.assert_close(served(tokens).logits, tied.load()(tokens).logits)
    served.load_state_dict(pushed := read(policy))
    torch.testing.assert_close(served(tokens).logits, policy(tokens).logits, atol=1e-4, rtol=0)
    is_tied = pushed["lm_head.weight"].equal(pushed["model.embed_tokens.weight"])
    assert is_tied == kind.startswith("tied")


@pytest.mark.contract
def test_such_an_engine_serves_a_head_that_differs(tied, tmp_path, start_engine):
    policy = step(adapted(tied, "head"))
    engine = start_engine(Tiny(engine_model(tied.model, policy, tmp_path), None))
    engine.assert_serves(tied.load())
    assert sync(engine, target=policy)[0].verdict is Verdict.VERIFIED
    engine.assert_serves(policy)


def read_sharded(tiny):
    policy = step(adapted(tiny))
    expected = read(policy)
    for layer in policy.get_base_model().model.layers:
        fully_shard(layer)
    fully_shard(policy)
    with torch.no_grad():
        policy(torch.arange(5)[None])
    torch.testing.assert_close(read(policy), expected)
    return len(expected)


def test_adapters_are_merged_under_fsdp2(qwen3):
    assert on_ranks(2, read_sharded, qwen3) == [len(qwen3.load().state_dict())] * 2


def test_a_learned_prompt_is_refused(qwen3):
    config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(SourceError, match="Use LoRA"):
        read(get_peft_model(qwen3.load(), config))


@pytest.mark.parametrize("kind", ["plain", "ends", "whole-head"])
def test_a_session_verifies_it_and_ignores_passes_with_the_adapter_off(engine, join, kind):
    policy = adapted(engine.tiny, kind)
    with join(engine, policy=policy) as session:
        step(policy)
        assert session.sync()["sync/verified_engines"] == 1
        engine.assert_serves(policy, "1")
        rows = []
        for has_own_pass in (True, False):
            (part,) = (batch := session.rollout(PROMPTS)).split(12)
            with session.capture(batch):
                with policy.disable_adapter(), torch.no_grad():
                    reference = policy(**part.inputs).logits
                    assert (part.log_probs(reference) - part.rollout_log_probs).abs().max() > 0.01
                if has_own_pass:
                    part.log_probs(policy(**part.inputs).logits)
            rows.append(session.sync())
        if kind == "ends":
            with pytest.raises(DraftError, match="head has an adapter"):
                part.forward(policy)
        else:
            assert (part.forward(policy) - part.rollout_log_probs).abs().max() < 1e-3
    assert (rows[0]["train/logprob_gap"] < 1e-4, rows[0]["health/alarms"]) == (True, 0)
    assert rows[0]["spec/expected_accept_length"] == rows[0]["spec/probe_accept_length"]
    assert (rows[1]["draft/captured_tokens"], "train/logprob_gap" in rows[1]) == (0, False)
