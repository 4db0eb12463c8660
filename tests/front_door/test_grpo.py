import torch

from specroll import grpo, load_config
from specroll.trainer.batch import Batch
from specroll.trainer.packing import HuggingFacePacker
from tests.support.episodes import PROMPTS, play
from tests.support.runs import write_config


def test_gradient_checkpointing_saves_activations_and_changes_no_gradient(engine, tmp_path):
    groups, file = play(engine), write_config(tmp_path, engine.tiny)

    def backward(enabled):
        config = load_config(file, [f"train.gradient_checkpointing={enabled}"])
        learner, saved = grpo.Learner(config, PROMPTS), []
        for layer in learner.policy.model.layers:
            layer.self_attn.attention_dropout = 0.5  # which must stay off
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: saved.append(tensor.nbytes) or tensor, lambda tensor: tensor
        ):
            learner.backward(Batch(groups, HuggingFacePacker(learner.policy, True), 1.0))
        return [parameter.grad for parameter in learner.policy.parameters()], sum(saved)

    (plain, plain_bytes), (recomputed, fewer_bytes) = backward(False), backward(True)
    torch.testing.assert_close(recomputed, plain)
    assert all(gradient.any() for gradient in plain)
    assert fewer_bytes < plain_bytes / 3
