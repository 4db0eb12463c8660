"""One trained draft, written as each family of published drafts would have it."""

import json

import torch
from safetensors.torch import load_file, save_file


def parts(tiny):
    raw = json.loads((tiny.draft / "config.json").read_text())
    del raw["target_hidden_size"]
    return raw, load_file(tiny.draft / "model.safetensors")


def write(folder, config, tensors, form="safetensors"):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(
        json.dumps({k: v for k, v in config.items() if v is not ...})
    )
    tensors = {name: t.clone() for name, t in tensors.items() if t is not None}
    if form == "safetensors":
        save_file(tensors, folder / "model.safetensors")
    elif form == "bin":
        torch.save(tensors, folder / "pytorch_model.bin")
    else:
        files = {
            name: f"model-0000{i % 2 + 1}-of-00002.safetensors" for i, name in enumerate(tensors)
        }
        for file in set(files.values()):
            save_file({n: t for n, t in tensors.items() if files[n] == file}, folder / file)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


def _numbered(tensors):
    return {name.replace("midlayer", "layers.0"): t for name, t in tensors.items()}


def _embedding(tiny):
    return {"embed_tokens.weight": tiny.load().model.embed_tokens.weight.detach()}


def specforge(tiny, folder):
    config, tensors = parts(tiny)
    return write(folder, config, tensors | _embedding(tiny), "sharded")


def eagle(tiny, folder):
    config, tensors = parts(tiny)
    wrong = {"architectures": ["LlamaForCausalLM"], "head_dim": ..., "max_position_embeddings": 256}
    halves = {name: t.half() if t.is_floating_point() else t for name, t in tensors.items()}
    return write(folder, config | wrong | {"dtype": "float16"}, halves, "bin")


def angelslim(tiny, folder):
    config, tensors = parts(tiny)
    wrong = {
        "architectures": ["Eagle3LlamaForCausalLM"],
        "head_dim": 32,
        "tie_word_embeddings": True,
    }
    return write(folder, config | wrong, tensors)


def speculators(tiny, folder, **options):
    layer, tensors = parts(tiny)
    config = {
        "architectures": ["Eagle3Speculator"],
        "speculators_model_type": "eagle3",
        "speculators_config": {"algorithm": "eagle3"},
        "draft_vocab_size": layer.pop("draft_vocab_size"),
        "target_hidden_size": None,
        "norm_before_residual": False,
        "eagle_aux_hidden_state_layer_ids": [2, 4, 5],
        "transformer_layer_config": layer
        | {"rope_parameters": {"rope_theta": layer.pop("rope_theta"), "rope_type": "default"}},
    }
    return write(folder, config | options, _numbered(tensors) | _embedding(tiny))


def modelopt(tiny, folder):
    config, tensors = parts(tiny)
    options = {
        "eagle_aux_hidden_state_layer_ids": [1, 3, 4],
        "use_aux_hidden_state": True,
        "use_last_layernorm": True,
    }
    return write(folder, config | {"eagle_config": options}, _numbered(tensors) | {"t2d": None})


def full_vocabulary(tiny, folder):
    config, tensors = parts(tiny)
    ids = tensors["t2d"].nonzero()[:, 0]
    head = torch.zeros(333, 64).index_copy(0, ids, tensors["lm_head.weight"])
    changes = {"lm_head.weight": head, "d2t": None, "t2d": None}
    return write(folder, config | {"draft_vocab_size": 333}, tensors | changes)


def targets_head(tiny, folder):
    config, tensors = parts(tiny)
    gone = dict.fromkeys(["lm_head.weight", "d2t", "t2d"])
    return write(folder, config | {"draft_vocab_size": None}, _numbered(tensors) | gone)
