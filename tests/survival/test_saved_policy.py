"""What `specroll train` saves is the policy, with all that its source had."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from specroll import Config, ConfigError, grpo
from specroll.storage import integrity, policy
from specroll_core.weight_files import read_config
from tests.support.engines import sync
from tests.support.episodes import PROMPTS
from tests.support.families import (
    BLOCK,
    MTP,
    checkpoint,
    fp8_checkpoint,
    model_of,
    mtp_checkpoint,
    quantise,
    tensors_of,
)
from tests.support.tiny import Tiny, perturb
from tests.support.trainers import on_ranks
from weight_sync import Verdict
from weight_sync.sources import open_source
from weight_sync.sources.fp8 import quantise as quantise_one
from weight_sync.sources.tensors import read_folder

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [BLOCK] * 2}
UP = "model.layers.0.mlp.up_proj.weight"


def config_of(model):
    return Config(model=str(model), engine={"device": "cpu"})


def learner_of(model):
    return grpo.Learner(config_of(model), PROMPTS)


def rewrite(folder, tensors, **config):
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(read_config(folder) | config))


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def train_and_save(source, folder):
    """Returns the saved tensors, once plain transformers and a resume have found the policy."""
    learner, resumed = learner_of(source), learner_of(source)
    trained = perturb(learner.policy, 0.01).state_dict()
    learner.write(folder)
    assert_same(Tiny(folder / "policy", None).load().state_dict(), trained)
    resumed.read(folder)
    assert_same(resumed.policy.state_dict(), trained)
    return read_folder(folder / "policy")


def fp8_with_mtp(folder, family):
    """Returns the plain tensors of the checkpoint that it writes."""
    rounded = tensors_of(mtp_checkpoint(folder, family))
    rewrite(folder, quantise(rounded), quantization_config=FP8)
    return rounded


@pytest.mark.parametrize("family", ["glm4_moe", "deepseek_v3"])
def test_an_fp8_source_is_saved_plain_and_with_its_mtp_layer(tmp_path, family, monkeypatch):
    monkeypatch.setattr(policy, "_SHARD_SIZE", "200KB")
    rounded = fp8_with_mtp(tmp_path / "fp8", family)
    saved = train_and_save(tmp_path / "fp8", tmp_path / "first")
    assert saved.keys() == rounded.keys()
    assert len(list(tmp_path.glob("first/policy/*.safetensors"))) > 1
    again = train_and_save(tmp_path / "first" / "policy", tmp_path / "second")
    layer = {name: tensor for name, tensor in rounded.items() if name.startswith(MTP)}
    assert_same({name: again[name] for name in layer}, layer)


@pytest.mark.contract
def test_sglang_speculates_with_what_was_saved(start_engine, tmp_path):
    fp8_with_mtp(tmp_path / "fp8", "glm4_moe")
    train_and_save(tmp_path / "fp8", tmp_path)
    engine = start_engine(saved := Tiny(tmp_path / "policy", None), mtp=True)
    engine.assert_serves(saved.load())
    (report,) = sync(engine, target=saved.model)
    assert (report.verdict, report.transport) == (Verdict.VERIFIED, None)


def test_a_vision_tower_and_layers_named_mtp_are_kept(tmp_path):
    text = model_of("qwen3_5_text").config.to_dict() | {"mtp_num_hidden_layers": 1}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    config = AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision)
    tiny = checkpoint(tmp_path / "source", AutoModelForImageTextToText.from_config(config))
    rewrite(tiny.model, source := tensors_of(tiny) | {"mtp.fc.weight": torch.randn(64, 128)})
    saved = train_and_save(tiny.model, tmp_path)
    assert saved.keys() == source.keys()
    kept = {name for name in source if saved[name].equal(source[name])}
    assert kept == {name for name in source if name.startswith(("mtp.", "model.visual."))}
    expected = read_config(tiny.model)
    expected["text_config"]["dtype"] = "float32"
    assert read_config(tmp_path / "policy") == expected


@pytest.mark.parametrize("family", ["gemma2", "gpt2"])
def test_no_old_weight_is_kept_under_another_name(tmp_path, family):
    tiny = checkpoint(tmp_path / "source", model := model_of(family))
    source = {name.removeprefix("transformer."): t for name, t in tensors_of(tiny).items()}
    rewrite(tiny.model, source | {"lm_head.weight": model.lm_head.weight.detach().clone()})
    assert train_and_save(tiny.model, tmp_path).keys() == source.keys()


@pytest.mark.parametrize(
    ("block", "ending", "settings"),
    [
        ((48, 48), "_scale_inv", FP8 | {"weight_block_size": [48, 48]}),  # the last are cut short
        ((1, 64), "_scale", {"quant_method": "compressed-tensors"}),
        ((128, 64), "_scale", {"quant_method": "fp8"}),
    ],
)
def test_scales_of_any_extent_are_applied(tmp_path, block, ending, settings):
    tiny = checkpoint(tmp_path / "source", model_of("qwen3"))
    source = tensors_of(tiny)
    rounded, scale = quantise_one(source[UP], block)
    scales = {UP + ending: scale.squeeze() if scale.numel() == 1 else scale}
    rewrite(tiny.model, source | {UP: rounded} | scales, quantization_config=settings)
    loaded = learner_of(tiny.model).policy.state_dict()
    torch.testing.assert_close(loaded, source, rtol=2**-4, atol=1e-5)
    assert train_and_save(tiny.model, tmp_path).keys() == source.keys()


def test_packed_weights_are_refused(tmp_path):
    tiny = checkpoint(tmp_path, model_of("qwen3"))
    weights = {"num_bits": 4, "type": "int", "strategy": "channel", "symmetric": True}
    settings = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"all": {"targets": [UP.removesuffix(".weight")], "weights": weights}},
    }
    packed = {
        f"{UP}_packed": torch.zeros(128, 8, dtype=torch.int32),
        f"{UP}_scale": torch.ones(128, 1),
        f"{UP}_shape": torch.tensor([128, 64]),
    }
    others = {name: tensor for name, tensor in tensors_of(tiny).items() if name != UP}
    rewrite(tmp_path, others | packed, quantization_config=settings)
    with pytest.raises(ConfigError, match="16-bit or block-FP8"):
        learner_of(tmp_path)


def test_a_released_fp8_checkpoint_is_read_with_its_scales(tmp_path):
    tiny = fp8_checkpoint(tmp_path / "fp8", model_of("qwen3"))
    learner = learner_of(tiny.model)
    learner.write(tmp_path)
    shutil.rmtree(tmp_path / "policy")
    trained = perturb(tiny.load(), 0.05)
    trained.save_pretrained(tmp_path / "policy")  # as releases up to 0.2 did
    assert load_file(tmp_path / "policy" / "model.safetensors")[UP].dtype == torch.float8_e4m3fn
    assert "quantization_config" not in read_config(tmp_path / "policy")
    learner.read(tmp_path)
    torch.testing.assert_close(
        learner.policy.state_dict(), trained.state_dict(), rtol=2**-4, atol=1e-5
    )


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_a_script_s_own_fp8_model_is_pushed_and_saved_as_it_is(tmp_path, family):
    rounded = tensors_of(checkpoint(tmp_path / "plain", model_of(family)))
    quantise(rounded)
    tiny = fp8_checkpoint(tmp_path / "fp8", model_of(family))
    model = AutoModelForCausalLM.from_pretrained(tiny.model, dtype=torch.float32)
    assert_same(dict(open_source(model).tensors(None)), rounded)
    model.save_pretrained(tmp_path / "saved")
    assert_same(read_folder(tmp_path / "saved"), rounded)


def resume_and_save(source, start, folder):
    learner = learner_of(source)
    learner.read(start)
    learner.write(folder)
    return integrity.policy_digests(config_of(source), learner.policy)


def test_ranks_have_the_checkpoint_and_the_digests_of_one_process(tmp_path):
    fp8_with_mtp(source := tmp_path / "fp8", "glm4_moe")
    saved = train_and_save(source, tmp_path / "one")
    alone = integrity.policy_digests(config_of(source), Tiny(tmp_path / "one/policy", None).load())
    assert on_ranks(2, resume_and_save, source, tmp_path / "one", tmp_path / "two") == [alone] * 2
    assert_same(read_folder(tmp_path / "two" / "policy"), saved)
    assert read_config(tmp_path / "two" / "policy") == read_config(tmp_path / "one" / "policy")
