"""The tracer follows loaders that no SGLang model has yet, and changes nothing."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from sglang_bridge.protocol import Layout, TargetModelInfo
from sglang_bridge.tracing.trace import trace
from sglang_bridge.weights.digest import loaded_slice
from sglang_bridge.weights.tensors import specs_of
from sglang_bridge.weights.validate import WeightValidator
from weight_sync.sources.hf_names import adapt_to_sglang

CHECKPOINT = {"a": torch.arange(48.0).view(6, 8), "b": torch.arange(16.0).view(2, 8) + 100}


def model_with(load):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.full((4, 4), -1.0), requires_grad=False)

        def load_weights(self, weights):
            tensors = dict(weights)
            if len(tensors) == len(CHECKPOINT):
                load(self, **tensors)

    return Model()


def in_a_thread(model, a, b):
    with ThreadPoolExecutor() as pool:
        pool.submit(model.weight.copy_, a[:4, :4]).result()


def padded(model, a, b):
    model.weight[:2].copy_(b[:, 4:])
    model.weight[2:].zero_()


@pytest.mark.parametrize(
    "load",
    [
        lambda m, a, b: m.weight.copy_(a[1:5, 2:6]),
        lambda m, a, b: m.weight.copy_(a.T.contiguous()[4:, :4]),
        lambda m, a, b: m.weight.copy_(a[:4, ::2].double()),
        lambda m, a, b: m.weight.T.copy_(b.reshape(4, 4)),
        lambda m, a, b: m.weight.copy_(torch.cat([a, b])[4:, 4:]),
        lambda m, a, b: setattr(m, "weight", nn.Parameter(b.view(4, 4))),
        in_a_thread,
        padded,
    ],
)
def test_each_slice_is_where_a_real_load_puts_it(load):
    model = model_with(load)
    tracing = trace(model, specs_of(CHECKPOINT))
    assert (tracing.opaque, model.weight.unique().tolist()) == ({}, [-1])
    assert tracing.shards

    model.load_weights(CHECKPOINT.items())
    for shard, region in tracing.shards:
        assert region.view().flatten().equal(loaded_slice(shard, CHECKPOINT[shard.name]).flatten())


@pytest.mark.parametrize(
    ("load", "reason"),
    [
        (lambda m, a, b: m.weight.copy_(-a[:4, :4].exp()), "transforms"),
        (lambda m, a, b: m.weight.copy_(a[:4, :4]).mul_(2), "transforms"),
        (lambda m, a, b: m.weight.copy_(a[:4, :4].bfloat16()), "transforms"),
        (lambda m, a, b: m.weight[:2].copy_(a[:2, :4]), "only a part"),
        (lambda m, a, b: m.weight.copy_(torch.tensor(a.tolist())[:4, :4]), "could be followed"),
    ],
)
def test_what_cannot_be_followed_is_opaque_with_a_reason(load, reason):
    model = model_with(load)
    tracing = trace(model, specs_of(CHECKPOINT))
    assert (tracing.shards, model.weight.unique().tolist()) == ([], [-1])
    assert [reason in text for text in tracing.opaque.values()] == [True]


def layout_of(tensors):
    def load_weights(model, weights):
        for name, tensor in weights:
            model.get_parameter(str(list(tensors).index(name))).copy_(tensor)

    model = type("Model", (nn.ParameterList,), {"load_weights": load_weights})(tensors.values())
    return Layout(shards=[shard for shard, _ in trace(model, specs_of(tensors)).shards])


def test_a_trainers_experts_are_fused_for_a_checkpoint_that_has_them_so():
    fused = torch.arange(48.0).view(3, 4, 4)
    apart = {
        f"mlp.experts.{expert}.{part}_proj.weight": rows
        for expert in (2, 0, 1)
        for part, rows in zip(("gate", "up"), fused[expert].chunk(2), strict=True)
    }
    served = TargetModelInfo(architecture="", vocab_size=1, tied=False)
    layout = layout_of({"mlp.experts.gate_up_proj": fused})
    ((name, tensor),) = adapt_to_sglang(apart.items(), served, [layout])
    assert (name, tensor.equal(fused)) == ("mlp.experts.gate_up_proj", True)


def test_a_vision_encoder_is_pushed_whole_or_not_at_all():
    names = ["model.norm.weight", "model.visual.a", "model.visual.b"]
    validator = WeightValidator(layout_of({name: torch.ones(2) for name in names}))
    assert [validator.missing(names[:count]) for count in range(4)] == [
        names[:1],
        [],
        names[2:],
        [],
    ]
