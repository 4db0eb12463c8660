import pytest
import torch

from specroll import ConfigError, grpo, load_config
from specroll.trainer.batch import Batch
from specroll.trainer.packing import HuggingFacePacker
from tests.support.episodes import PROMPTS, play
from tests.support.runs import write_config
from tests.support.tiny import parameters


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


def test_only_the_chosen_parameters_train_and_a_resume_may_choose_others(engine, tmp_path):
    groups, file = play(engine), write_config(tmp_path, engine.tiny)

    def changed_by_a_step(learner):
        before = {name: tensor.clone() for name, tensor in parameters(learner.policy).items()}
        learner.backward(Batch(groups, HuggingFacePacker(learner.policy, True), 1.0))
        learner.step()
        return {
            name for name, now in parameters(learner.policy).items() if not now.equal(before[name])
        }

    some = grpo.Learner(load_config(file, [r"train.only_train=[layers\.7\.mlp, lm_head]"]), PROMPTS)
    assert changed_by_a_step(some) == {
        "lm_head.weight",
        *(f"model.layers.7.mlp.{name}_proj.weight" for name in ("gate", "up", "down")),
    }
    some.write(tmp_path)
    whole = grpo.Learner(load_config(file), PROMPTS)
    whole.read(tmp_path)
    assert changed_by_a_step(whole) == set(parameters(whole.policy))


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("layers.99", "matches no parameter.*such as model.layers"),
        ("(", "not a regular expression"),
    ],
)
def test_a_pattern_that_chooses_nothing_is_refused(qwen3, tmp_path, pattern, message):
    file = write_config(tmp_path, qwen3)
    with pytest.raises(ConfigError, match=message):
        grpo.Learner(load_config(file, [f"train.only_train=[lm_head, '{pattern}']"]), PROMPTS)
