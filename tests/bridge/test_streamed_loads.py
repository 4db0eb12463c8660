"""A custom loader that streams the whole target through one call, as slime's P2P pushes do."""

import weakref

import pytest
import torch

from sglang_bridge.errors import EngineRefusalError
from tests.support.tiny import parameters, perturb

pytestmark = pytest.mark.contract

BATCH_BYTES = 2**16


def stream(model, named):
    """Runs in the engine, and fails if it holds more than a few batches of what it is given."""
    from sglang_bridge.plugin import external_updates

    external_updates._BATCH_BYTES = BATCH_BYTES
    alive, largest = weakref.WeakSet(), max(tensor.nbytes for _, tensor in named)

    def copies():
        for name, tensor in named:
            assert sum(one.nbytes for one in alive) < 2 * (BATCH_BYTES + largest), "it holds them"
            alive.add(copy := tensor.clone())
            yield name, copy

    assert sum(tensor.nbytes for _, tensor in named) > 4 * (BATCH_BYTES + largest)
    model.load_weights(copies())


def test_a_stream_is_validated_and_loaded_in_batches(qwen3, start_engine):
    loader = f"{__name__}.stream"
    engine = start_engine(qwen3, extra_flags=("--custom-weight-loader", loader))
    policy, before = perturb(qwen3.load()), engine.weight_digests()
    tensors = parameters(policy)
    first, *_, last = tensors

    def push_with_nan(name):
        engine.push_stock(tensors | {name: tensors[name] * torch.nan}, load_format=loader)

    with pytest.raises(EngineRefusalError, match=f"refused: {first} holds NaN"):
        push_with_nan(first)
    assert engine.weight_digests() == before
    with pytest.raises(EngineRefusalError, match=f"some weights written: {last} holds NaN"):
        push_with_nan(last)
    engine.push_stock(tensors, load_format=loader)
    engine.assert_serves(policy)
    assert engine.weight_digests()["draft"] == before["draft"]
