"""A bad push is refused by name, changes no byte, and leaves the engine serving."""

import asyncio
import pickle
import uuid
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from sglang_bridge.errors import EngineRefusalError
from sglang_bridge.protocol import Done, StagedFiles, UpdateWeightsRequest
from sglang_bridge.weights.packing import StagedFile
from sglang_bridge.weights.validate import WeightValidator
from tests.support.engines import sync
from tests.support.stock_client import ROUTES
from tests.support.tiny import parameters, perturb, with_new_map
from weight_sync import SyncError, WeightSync, verify

pytestmark = pytest.mark.contract

DOWN = "model.layers.7.mlp.down_proj.weight"
BAD_FOR_ANY_CLIENT = [
    (DOWN, torch.ones(64, 120), f"{DOWN} has shape"),  # which stock SGLang pads
    (DOWN, torch.ones(64, 136), f"{DOWN} has shape"),  # and cuts
    ("lm_head.weight", torch.ones(96, 64), "lm_head.weight has shape"),
    (DOWN, torch.ones(64, 128, dtype=torch.int32), f"{DOWN} is int32"),
    (
        DOWN,
        torch.ones(64, 128).index_fill(1, torch.tensor(127), torch.inf),
        f"{DOWN} holds NaN or inf",
    ),
    ("midlayer.self_attn.q_proj.weight", torch.ones(64, 128), "midlayer.self_attn.q_proj.weight"),
]
BAD_DRAFTS = [
    ("midlayer.mlp.down_proj.weight", torch.ones(64, 120), "down_proj.weight has shape"),
    ("embed_tokens.weight", torch.ones(333, 64), "embed_tokens.weight is shared with the target"),
    ("norm.weight", None, "norm.weight is missing"),
    ("d2t", None, "d2t is missing"),
    ("norm.weight", torch.full((64,), torch.nan), "norm.weight holds NaN"),
    ("d2t", torch.zeros(95, dtype=torch.long), "d2t has shape"),
    ("d2t", torch.full((96,), 300), r"\(d2t\) leads outside"),
    ("d2t", -torch.arange(96), r"\(d2t\) sends two draft ids"),
]


@contextmanager
def refused(engine, reason, kind=EngineRefusalError):
    before = engine.weight_digests()
    with pytest.raises(kind, match=reason):
        yield
    assert engine.weight_digests() == before


def spoilt(tensors, name, tensor):
    """The bad tensor comes last, when stock SGLang would have written all the others."""
    rest = {key: value for key, value in tensors.items() if key != name}
    return rest if tensor is None else rest | {name: tensor}


def new_target(engine):
    return parameters(perturb(engine.tiny.load()))


def new_draft(engine):
    return with_new_map(engine.tiny.load_draft()).tensors()


def stage(engine, role, *files):
    order = StagedFiles(role=role, files=list(map(str, files)))
    while not asyncio.run(engine.client.ask(order, Done)).done:
        pass


def staged_file(engine, tensors):
    path = Path(engine.handshake().staging_dir) / uuid.uuid4().hex
    StagedFile(path).write(tensors)
    return path


@pytest.mark.essential
@pytest.mark.parametrize("route", ROUTES)
def test_another_clients_bad_target(sharded, route, tmp_path):
    target = new_target(sharded)
    for name, tensor, reason in BAD_FOR_ANY_CLIENT:
        with refused(sharded, reason):
            sharded.stock.push(route, spoilt(target, name, tensor), tmp_path)
    sharded.assert_serves(sharded.tiny.load())


@pytest.mark.sglang("has_update_sessions")
@pytest.mark.parametrize("route", ["send_list", "send_flattened", "broadcast"])
def test_another_clients_bad_draft(sharded, route):
    draft, send = new_draft(sharded), getattr(sharded.stock, route)
    shared = ("model.embed_tokens.weight", torch.ones(333, 64), "is shared with the target")
    for name, tensor, reason in [*BAD_DRAFTS, shared]:
        with refused(sharded, reason), sharded.stock.session():
            send(spoilt(draft, name, tensor), selector="draft")
    assert sharded.accept_length() > 2


def test_a_request_that_is_bad_on_one_rank_only(sharded):
    good = pickle.dumps([("model.norm.weight", torch.zeros(64))])
    bad = pickle.dumps([("model.norm.weight", torch.zeros(63))])
    for payloads, fields, reason in [
        ([good, bad], {}, "model.norm.weight has shape"),
        ([good, bad], {"load_format": "direct"}, "model.norm.weight of shape"),
        ([good, b"junk"], {}, "Push refused"),
        ([b"junk", good], {}, "Push refused"),
        ([good, good], {"load_format": "no-such-format"}, "no-such-format"),
    ]:
        with refused(sharded, reason), sharded.stock.session():
            sharded.stock.send_pickles(payloads, **fields)
    sharded.assert_serves(sharded.tiny.load())


def test_a_checkpoint_that_is_cut_short(sharded, tmp_path):
    whole = (sharded.tiny.model / "model.safetensors").read_bytes()
    (tmp_path / "model.safetensors").write_bytes(whole[:-100])
    with refused(sharded, "cannot be read as safetensors"):
        sharded.stock.from_disk(tmp_path, "1")


@pytest.mark.essential
def test_our_own_bad_files(sharded):
    unknown = ("module.lm_head.weight", torch.ones(333, 64), "no tensor named module.lm_head")
    cases = {
        "target": (new_target(sharded), [*BAD_FOR_ANY_CLIENT, unknown]),
        "draft": (new_draft(sharded), [*BAD_DRAFTS, unknown]),
    }
    for role, (tensors, faults) in cases.items():
        for name, tensor, reason in faults:
            path = staged_file(sharded, spoilt(tensors, name, tensor))
            with refused(sharded, reason):
                stage(sharded, role, path)
            regardless = UpdateWeightsRequest(
                push=path.name, buckets=[StagedFiles(role=role, files=[str(path)])]
            )
            with refused(sharded, "not staged"):
                asyncio.run(sharded.client.update_weights(regardless, ranks=2))
    sync(sharded, target=sharded.tiny.model, version=1)
    assert sharded.accept_length() > 2


def test_a_reused_file_that_is_damaged_is_never_served(engine, monkeypatch):
    weights, policy, write = WeightSync([engine.url]), engine.tiny.load(), StagedFile.write
    asyncio.run(weights.sync(target=perturb(policy)))

    def damaging(file, tensors):
        write(file, tensors | {"model.norm.weight": torch.full((64,), torch.nan)})

    monkeypatch.setattr(StagedFile, "write", damaging)
    with pytest.raises(SyncError, match=r"differs from the trainer's in model\.norm\.weight"):
        asyncio.run(weights.sync(target=perturb(policy)))
    engine.assert_serves_nothing()


class Unchecked:
    """Stands in for a `Draft`, which cannot be made with these faults."""

    def __init__(self, tensors):
        self.tensors = lambda: tensors


def test_our_own_draft_in_several_buckets_is_all_or_nothing(sharded, monkeypatch):
    draft = new_draft(sharded)
    # A client that checks nothing, so that the engine has to.
    monkeypatch.setattr(WeightValidator, "check", lambda *_, **__: None)
    monkeypatch.setattr(WeightValidator, "check_complete", lambda *_: None)
    monkeypatch.setattr(verify, "peaks", lambda _: {})
    monkeypatch.setattr(verify.Expectation, "digests", lambda _, at: [""] * len(at.shards))
    for name, tensor, reason in BAD_DRAFTS:
        with refused(sharded, reason, SyncError):
            bad = Unchecked(spoilt(draft, name, tensor))
            sync(sharded, draft=bad, transport="gloo", bucket_bytes=50_000)
    assert sharded.accept_length() > 2


def test_only_staged_weights_in_the_staging_folder_are_read(sharded):
    folder, outside = (
        Path(sharded.handshake().staging_dir),
        sharded.tiny.model / "model.safetensors",
    )
    (folder / "link.safetensors").symlink_to(outside)
    torch.save(new_target(sharded), folder / "pickle.safetensors")
    for path, reason in [
        (outside, "is outside"),
        (folder / "link.safetensors", "is outside"),
        (f"{folder}/../../..{outside}", "is outside"),
        (folder / "pickle.safetensors", "cannot be read as staged weights"),
    ]:
        with refused(sharded, reason):
            stage(sharded, "target", path)
