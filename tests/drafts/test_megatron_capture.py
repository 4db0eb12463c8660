"""What is captured from a sharded GPTModel equals transformers' states for each sequence alone."""

import pytest
import torch

from draft import Draft, MegatronTarget, OnlineDraft, OnlineSettings, VocabMap
from draft.eagle3.config import DraftConfig
from sglang_bridge.protocol import TargetModelInfo
from tests.support.tiny import new_model
from tests.support.trainers import on_ranks
from weight_sync.sources import open_source

RECOMPUTE = {
    "recompute_granularity": "full",
    "recompute_method": "uniform",
    "recompute_num_layers": 1,
}


def sequences(packed, seed):
    generator = torch.Generator().manual_seed(seed)
    lengths = [(8, 24, 16), (32, 16), (16, 8, 24), (48,)] if packed else [(16, 16)] * 4
    return [[torch.randint(333, (n,), generator=generator) for n in batch] for batch in lengths]


def train_with_and_without_capture(hf, packed, options):
    from megatron.core import parallel_state

    from tests.support import megatron, megatron_training

    chunks = megatron.build(hf, adapt=megatron_training.adapt, hidden_dropout=0.1, **options)
    megatron.randomise(chunks)
    data = sequences(packed, parallel_state.get_data_parallel_rank())

    def step(training):
        torch.manual_seed(0)
        for chunk in chunks:
            chunk.train().zero_grad()
            if chunk.pre_process:
                chunk.embedding.embedding_dropout.p = 0.1 * training
            for layer in chunk.decoder.layers:
                layer.hidden_dropout = 0.1 * training
        megatron_training.forward_backward(chunks, data, packed)
        return [
            torch.get_rng_state(),
            *(p.grad.clone() for chunk in chunks for p in chunk.parameters()),
        ]

    config = DraftConfig.for_target(hf.to_dict(), 333)
    target, plain = MegatronTarget(chunks, config), step(True)
    with target.capture():
        watched = step(True)
    torch.testing.assert_close(watched, plain, rtol=0, atol=0)

    with target.capture() as captured:
        step(False)
    with target.capture(max_bytes=4 * 64 * 4 * 100) as capped:  # 100 tokens
        step(False)
    with target.capture(max_bytes=4 * 64 * 4 * 40, sequences=8) as windows:
        step(False)
    served = TargetModelInfo(architecture="", vocab_size=333, tied=hf.tie_word_embeddings)
    weights = dict(open_source(chunks).tensors(served))
    if not target.is_leader:
        return None if not captured else "only leaders get sequences"
    draft = Draft.untrained(config, VocabMap(torch.arange(333), 333), target.head)
    settings = OnlineSettings(time_share=1e9, max_updates=4)
    learner = OnlineDraft(draft, target, settings, group=target.group)
    learner.observe(states.features(torch.arange(2, len(states.tokens))) for states in captured)
    matrices, sample = (target.embedding, target.head), (windows, target.skipped)
    return weights, data, captured, len(capped), sample, matrices, learner.update()


@pytest.mark.parametrize(
    ("tied", "packed", "options"),
    [
        (False, True, {"tp": 2, "pp": 2, "sequence_parallel": True, **RECOMPUTE}),
        (True, True, {"tp": 2, "pp": 1, "cp": 2, "sequence_parallel": True}),
        (True, False, {"tp": 1, "pp": 2, "cp": 2, "chunks": 2, "batch_p2p_comm": False}),
        (False, False, {"tp": 2, "pp": 1}),
    ],
)
def test_captured_states_are_those_of_each_sequence_alone(tied, packed, options):
    model = new_model("qwen3", tied=tied)
    leaders = [
        rank
        for rank in on_ranks(4, train_with_and_without_capture, model.config, packed, options)
        if rank
    ]
    assert len(leaders) == 4 // (options["tp"] * options["pp"] * options.get("cp", 1))
    model.load_state_dict(leaders[0][0], strict=not tied)

    for _, data, captured, capped, (windows, skipped), matrices, learnt in leaders:
        expected = [tokens for batch in data for tokens in batch]
        for tokens, states in zip(expected, captured, strict=True):
            alone = model(tokens[None], output_hidden_states=True).hidden_states
            assert states.tokens.equal(tokens)
            aux = torch.cat([alone[layer][0] for layer in (2, 4, 5)], -1)
            torch.testing.assert_close(
                (states.aux, states.final), (aux, alone[-1][0]), atol=1e-4, rtol=1e-4
            )
        assert capped == (5 if packed else 6)
        assert len(windows) == 4 == len(expected) - len(skipped)
        assert any(window.positions is not None and window.positions[-1] > 10 for window in windows)
        for window in windows:
            (whole,) = (states for states in captured if states.tokens.equal(window.tokens))
            rows = slice(None) if window.positions is None else window.positions
            assert window.aux.equal(whole.aux[rows])
            assert window.final.equal(whole.final[rows])
        torch.testing.assert_close(
            matrices, (model.model.embed_tokens.weight, model.lm_head.weight)
        )
        assert learnt.updates == 4
        assert learnt.loss == leaders[0][-1].loss
