"""The draft that `specroll slime-run` plans for published models' shapes, with no weights."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig

from draft import Draft, VocabMap
from draft.eagle3.config import DraftConfig
from specroll.slime.launch.planner import make_plan
from tests.slime.test_slime_run import MTP, dry_run

COMMON = {"vocab_size": 1000, "num_hidden_layers": 40, "dtype": "bfloat16"}
LATENT = {"kv_lora_rank": 512, "intermediate_size": 10240}
# Each has its width, heads, key-value heads, other keys, and the most ranks that it is served on.
SHAPES = {
    "GLM-4.7-Flash": (2048, 20, 20, LATENT, 4),
    "GLM-4.7": (5120, 96, 8, {"head_dim": 128, "intermediate_size": 12288}, 32),
    "Qwen3.5-27B": (5120, 24, 4, {"head_dim": 256, "intermediate_size": 17408}, 8),
    "Qwen3.5-35B-A3B": (2048, 16, 2, {"head_dim": 256}, 8),
    "DeepSeek-R1": (7168, 128, 128, LATENT, 64),
    "Kimi-K2": (7168, 64, 64, LATENT, 16),
    "gpt-oss-20b": (2880, 64, 8, {"head_dim": 64, "intermediate_size": 2880}, 8),
    "Qwen2.5-0.5B": (896, 14, 2, {"intermediate_size": 4864}, 2),
}


def config_of(name, **more):
    width, heads, kv_heads, own, _ = SHAPES[name]
    sizes = {"hidden_size": width, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return COMMON | sizes | own | {"architectures": ["Qwen3ForCausalLM"]} | more


def write(folder, config):
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "config.json").write_text(json.dumps(config))
    return Path(folder).resolve()


@pytest.mark.parametrize("name", SHAPES)
def test_an_engine_can_load_split_and_run_it(name, tmp_path):
    draft = DraftConfig.for_target(config_of(name), 100)
    loaded = AutoConfig.from_pretrained(write(tmp_path, draft.to_json()))
    heads, kv_heads = loaded.num_attention_heads, loaded.num_key_value_heads
    assert loaded.hidden_size % heads == heads % kv_heads == heads % SHAPES[name][-1] == 0
    assert draft.obstacle_to_splitting(SHAPES[name][-1]) is None
    assert loaded.head_dim in (64, 128, 256)
    if SHAPES[name][3] is LATENT:  # SGLang sizes the draft's cache as one more of the target's
        assert 2 * kv_heads * loaded.head_dim <= 512 + 64


def test_a_given_draft_whose_config_no_engine_loads_is_a_finding(slime_command, qwen3):
    given = Draft.load(qwen3.draft, qwen3.model)
    shape = given.config.model_copy(update={"num_attention_heads": 3, "num_key_value_heads": 3})
    vocab = VocabMap.most_frequent(qwen3.load().lm_head.weight[:, 0].abs(), shape.draft_vocab_size)
    Draft.untrained(shape, vocab, qwen3.load().lm_head.weight.detach()).save("odd")
    result = dry_run(*slime_command(draft={"path": "odd"}))
    assert (result.exit_code, "cannot load its config.json" in result.stderr) == (1, True)


@pytest.mark.parametrize(
    ("tensors", "reason"),
    [
        (None, "not in safetensors files"),
        ({"head.weight": torch.ones(2)}, "head is not found"),
        ({"lm_head.weight": torch.ones(2, dtype=torch.int8)}, "head is quantised"),
    ],
)
def test_none_is_promised_if_the_targets_head_cannot_be_copied(slime_command, tensors, reason):
    model = write("model", config_of("GLM-4.7"))
    if tensors:
        save_file(tensors, model / "model.safetensors")
    else:
        (model / "pytorch_model.bin").touch()
    result = dry_run(*slime_command(f"--hf-checkpoint {model}", draft={}))
    assert re.search(f"do not speculate, .*{reason}", result.stdout), result.output


def test_a_resumed_run_keeps_the_shape_of_its_draft_even_under_dp_attention(slime_command, qwen3):
    shutil.copytree(qwen3.draft, "run/specroll/draft_0000004")
    Path("run/latest_checkpointed_iteration.txt").write_text("4")
    flags = "--load run --save run --sglang-enable-dp-attention"
    plan = make_plan(*slime_command(flags, draft={"vocab_size": 50}))
    plan.write_engine_files()
    launched, saved = (Draft.load(one, qwen3.model) for one in (plan.new_draft, qwen3.draft))
    assert launched.config == saved.config


@pytest.mark.parametrize(
    ("dtype", "flags", "served"),
    [
        ("bfloat16", "", "bfloat16"),
        ("bfloat16", "--sglang-dtype auto", "bfloat16"),
        ("bfloat16", "--sglang-dtype float16", "float16"),
        ("float32", "", "float16"),
    ],
)
def test_the_draft_is_served_in_the_targets_dtype(slime_command, dtype, flags, served):
    model = write("model", config_of("GLM-4.7", dtype=dtype))
    command = make_plan(*slime_command(f"--hf-checkpoint {model} {flags}")).command
    assert command.get("sglang_dtype") == served


def test_a_nested_config_without_a_dtype_has_the_outer_one(slime_command):
    outer = {"architectures": ["Qwen3ForCausalLM"], "dtype": "bfloat16"}
    model = write("model", outer | {"text_config": config_of("GLM-4.7", dtype=None)})
    command = make_plan(*slime_command(f"--hf-checkpoint {model}")).command
    assert command.get("sglang_dtype") == "bfloat16"


def test_sizes_that_differ_by_layer_count_as_the_largest():
    sizes = {"intermediate_size": [8192, 12288], "num_attention_heads": [96, 48]}
    by_layer = config_of("GLM-4.7", **sizes, num_key_value_heads=[8, 4])
    assert DraftConfig.for_target(by_layer, 100) == DraftConfig.for_target(
        config_of("GLM-4.7"), 100
    )


@pytest.mark.parametrize(
    ("name", "flags", "backend"),
    [
        ("Kimi-K2", "", "triton"),
        ("Kimi-K2", "--sglang-attention-backend flashmla", "triton"),
        ("Kimi-K2", "--sglang-attention-backend fa3", None),
        ("Kimi-K2", "--sglang-speculative-draft-attention-backend fa3", "fa3"),
        ("GLM-4.7", "", None),
    ],
)
def test_it_inherits_no_backend_for_latent_attention(slime_command, name, flags, backend):
    model = write("model", config_of(name))
    command = make_plan(*slime_command(f"--hf-checkpoint {model} {flags}", draft={})).command
    assert command.get("sglang_speculative_draft_attention_backend") == backend


@pytest.mark.parametrize(
    ("layers", "flags", "is_told"),
    [(1, "", True), (1, "--release-train", True), (1, MTP, False), (0, "", False)],
)
def test_a_model_with_mtp_layers_is_told_of_them(slime_command, layers, flags, is_told):
    model = write("model", config_of("GLM-4.7", num_nextn_predict_layers=layers))
    result = dry_run(*slime_command(f"--hf-checkpoint {model} {flags}", draft={}))
    assert (result.exit_code, "draft.kind to mtp" in result.stdout) == (0, is_told)


def test_so_is_one_whose_config_does_not_declare_them_as_qwen3_next(slime_command):
    model = write("model", config_of("Qwen3.5-35B-A3B"))
    tensors = {"lm_head.weight": torch.ones(2), "mtp.fc.weight": torch.ones(2)}
    save_file(tensors, model / "model.safetensors")
    result = dry_run(*slime_command(f"--hf-checkpoint {model}", draft={}))
    assert "draft.kind to mtp" in result.stdout
