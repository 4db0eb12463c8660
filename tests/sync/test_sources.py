import asyncio
import json
import pickle
import weakref

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from tests.support.engines import sync
from tests.support.tiny import parameters, perturb
from tests.support.trainers import on_ranks
from weight_sync import SourceError, SyncError, Verdict, WeightSync


def under_fsdp2(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def sync_wrapped(url, tiny, wrap):
    policy, weights = wrap(perturb(tiny.load())), WeightSync([url], bucket_bytes=200_000)
    policy(torch.tensor([[1, 2, 3]]))  # which leaves FSDP2's root unsharded
    (report,) = asyncio.run(weights.sync(target=policy, version=5))

    spoilt = next(t for name, t in policy.state_dict().items() if "layers.3.mlp.up_proj" in name)
    spoilt.fill_(torch.nan)
    with pytest.raises(SyncError) as refused:  # midway, with more gathers to come
        asyncio.run(weights.sync(target=policy, version=6))
    return report.verdict, str(refused.value)


@pytest.mark.parametrize("wrap", [DistributedDataParallel, under_fsdp2])
def test_all_ranks_of_a_wrapped_model_share_the_outcome(engine, wrap):
    for verdict, refusal in on_ranks(2, sync_wrapped, engine.url, engine.tiny, wrap):
        assert verdict is Verdict.VERIFIED
        assert "model.layers.3.mlp.up_proj.weight holds NaN" in refusal
    engine.assert_serves(perturb(engine.tiny.load()), "5")


def through_one_buffer(policy):
    buffer = torch.empty(max(parameter.numel() for parameter in policy.parameters()))
    for name, tensor in parameters(policy).items():
        yield name, buffer[: tensor.numel()].view_as(tensor).copy_(tensor)


@pytest.mark.parametrize("transport", ["file", "gloo"])
@pytest.mark.parametrize(
    "form",
    [
        torch.compile,
        through_one_buffer,
        torch.nn.Module.state_dict,
        lambda m: list(m.named_parameters()),
    ],
)
def test_other_forms_of_a_policy(engine, form, transport):
    policy = perturb(engine.tiny.load())
    (report,) = sync(engine, target=form(policy), transport=transport, bucket_bytes=400_000)
    assert (report.verdict, report.transport) == (Verdict.VERIFIED, transport)
    engine.assert_serves(policy)


@pytest.mark.parametrize("transport", ["file", "gloo"])
def test_the_trainer_holds_a_bucket_at_a_time(engine, transport):
    tensors, limit = parameters(perturb(engine.tiny.load())), 100_000
    alive, peak = weakref.WeakSet(), 0

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            nonlocal peak
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor):
                alive.add(result.untyped_storage())
                peak = max(peak, sum(storage.nbytes() for storage in alive))
            return result

    with Watching():
        fresh = ((name, tensor.clone()) for name, tensor in tensors.items())
        sync(engine, target=fresh, transport=transport, bucket_bytes=limit)
    largest = max(tensor.nbytes for tensor in tensors.values())
    assert (
        limit < peak <= limit + 3 * largest < sum(tensor.nbytes for tensor in tensors.values()) / 3
    )


def test_a_tied_model_may_list_its_embedding_twice(llama, shared_engine, tmp_path):
    engine, policy = shared_engine(llama), perturb(llama.load())
    tensors = {name: tensor.clone() for name, tensor in policy.state_dict().items()}
    save_file(
        tensors | {"model.rotary_emb.inv_freq": torch.ones(8)}, tmp_path / "model.safetensors"
    )
    assert sync(engine, target=tmp_path)[0].verdict is Verdict.VERIFIED

    tensors["lm_head.weight"] += 1
    with pytest.raises(SourceError, match="the engines tie the two"):
        sync(engine, target=tensors)
    engine.assert_serves(policy)


def test_a_bad_source_is_named_and_the_engine_goes_on(engine, tmp_path):
    named = list(parameters(engine.tiny.load()).items())
    (tmp_path / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": {"a": "gone"}})
    )
    for target, reason in [
        (3, "is no target"),
        (iter([]), "make a new one for each sync"),
        ([tensor for _, tensor in named], "pairs of a name and a tensor"),
        (named + named[-1:], "two tensors named lm_head.weight"),
        (engine.tiny.load().to("meta"), "has no data"),
        (tmp_path / "nowhere", "it is no folder"),
        (tmp_path, "gone cannot be read"),
    ]:
        with pytest.raises(SourceError, match=reason):
            sync(engine, target=target)
    engine.assert_serves(engine.tiny.load(), "default")


def test_an_error_keeps_its_reports_on_the_way_to_another_process(engine):
    with pytest.raises(SyncError) as failed:
        sync(engine, target={"model.norm.weight": torch.ones(64)})
    copy = pickle.loads(pickle.dumps(failed.value))
    assert (str(copy), copy.reports) == (str(failed.value), failed.value.reports)
    assert "model.embed_tokens.weight is missing" in copy.reports[0].problem
