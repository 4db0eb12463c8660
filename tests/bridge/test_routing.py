"""Each push reaches the model that it is meant for, and no other."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from sglang_bridge.errors import EngineError, NoAnswerError
from tests.support.engines import changed, sync
from tests.support.stock_client import ROUTES
from tests.support.tiny import Tiny, new_model, parameters, perturb, with_new_map
from weight_sync import SyncError

pytestmark = pytest.mark.contract


@pytest.mark.essential
def test_a_default_target_push_kills_stock_sglang(tiny, start_engine):
    engine = start_engine(tiny, plugin=False)
    with pytest.raises(NoAnswerError):
        engine.push_stock(parameters(tiny.load()))
    assert "llama_eagle3.py" in engine.log.read_text()  # it died in the draft's loader


def assert_only_the_target_changes(engine, route, folder):
    before, policy = engine.weight_digests(), perturb(engine.tiny.load(), 0.002)

    engine.stock.push(route, parameters(policy), folder, bucket_bytes=400_000)

    after = engine.weight_digests()
    assert after["draft"] == before["draft"]
    assert not after["target"] & before["target"]
    engine.assert_serves(policy, "1")
    assert engine.accept_length() > 2


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.essential
def test_slimes_push_leaves_the_draft_untouched(sharded, route, tmp_path):
    assert_only_the_target_changes(sharded, route, tmp_path)


def test_slimes_push_of_a_tied_target_leaves_the_draft_untouched(llama, shared_engine, tmp_path):
    engine = shared_engine(llama)
    for route in ROUTES:
        sync(engine, target=llama.model)
        assert_only_the_target_changes(engine, route, tmp_path)


@pytest.mark.essential
@pytest.mark.parametrize(
    "route",
    [
        "file",
        "gloo",
        pytest.param("send_list", marks=pytest.mark.sglang("has_update_sessions")),
        pytest.param("broadcast", marks=pytest.mark.sglang("has_update_sessions")),
    ],
)
def test_a_draft_with_a_new_map_keeps_its_accept_length(sharded, route):
    draft = with_new_map(sharded.tiny.load_draft())
    before, healthy = sharded.weight_digests(), sharded.accept_length()

    if route in ROUTES:
        with sharded.stock.session():
            getattr(sharded.stock, route)(draft.tensors(), selector="draft")
    else:
        sync(sharded, draft=draft, transport=route, bucket_bytes=50_000)

    after = sharded.weight_digests()
    assert changed(before["draft"], after["draft"]) == {"d2t", "lm_head.weight"}
    assert after["target"] == before["target"]
    assert sharded.accept_length() == healthy > 2


def hold_the_first_map():
    """As a captured CUDA graph does: it reads the memory that the map had at start-up."""
    from sglang.srt.speculative.eagle_worker_v2 import EagleDraftWorker

    def keep_first(worker, ids):
        if worker.__dict__.get("first_map") is None:
            worker.first_map = None if ids is None else ids.detach()

    EagleDraftWorker.hot_token_id = property(lambda worker: worker.first_map, keep_first)


def test_the_map_is_swapped_in_place(llama, start_engine):
    engine = start_engine(llama, setup=hold_the_first_map)
    healthy = engine.accept_length()
    sync(engine, draft=with_new_map(llama.load_draft()))
    assert engine.accept_length() == healthy > 2


@pytest.mark.sglang("has_update_sessions")
def test_a_new_map_ruins_the_draft_on_stock_sglang(qwen3, start_engine):
    engine = start_engine(qwen3, plugin=False)
    assert engine.accept_length() > 2
    engine.push_stock(with_new_map(qwen3.load_draft()).tensors(), selector="draft")
    assert engine.accept_length() < 1.2


def test_an_eagle3_draft_under_the_eagle_algorithm_is_refused_at_start(qwen3, start_engine):
    flags = ("--speculative-algorithm", "EAGLE")
    assert start_engine(qwen3, extra_flags=flags, plugin=False).accept_length(32) < 1.5
    with pytest.raises(EngineError, match="Use --speculative-algorithm EAGLE3"):
        start_engine(qwen3, extra_flags=flags)


def checksums(engine):
    """SGLang's own, which cover any draft."""
    return engine.stock.post("weights_checker", {"action": "checksum"})["ranks"][0]["checksums"]


def test_an_engine_without_a_draft_takes_pushes_as_stock_does(qwen3, start_engine, tmp_path):
    # Stock SGLang lets both through, and an engine with an EAGLE3 draft would not.
    odd = {
        "model.norm.weight": torch.full((64,), torch.nan),
        "model.layers.0.mlp.down_proj.weight": torch.ones(64, 200),
    }
    engines = [start_engine(qwen3, draft=None, plugin=plugin) for plugin in (True, False)]
    before = checksums(engines[0])
    for engine in engines:
        engine.stock.push("send_flattened", odd, tmp_path)
    assert checksums(engines[0]) == checksums(engines[1]) != before


@pytest.mark.essential
def test_a_trainers_test_of_its_push_leaves_the_draft_alone(qwen3, start_engine):
    """slime's --check-weight-update-equal randomises the weights, pushes, and compares."""
    engine = start_engine(qwen3)
    before = engine.weight_digests()
    for action in ("snapshot", "reset_tensors"):
        engine.stock.post("weights_checker", {"action": action})
    after = engine.weight_digests()
    assert (after["draft"] == before["draft"], after["target"] == before["target"]) == (True, False)


def mimo(folder):
    """MiMo is Qwen2 with an MTP layer in the same checkpoint."""
    tiny = Tiny.untrained(folder, new_model("qwen2", tied=False))
    tensors, mtp = load_file(folder / "model.safetensors"), "model.mtp_layers.0."
    tensors |= {
        n.replace("model.layers.0.", mtp): t for n, t in tensors.items() if ".layers.0." in n
    }
    tensors |= {
        f"{mtp}{kind}_layernorm.weight": torch.ones(64) for kind in ("token", "hidden", "final")
    }
    tensors[f"{mtp}input_proj.weight"] = torch.eye(64, 128)
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config |= {"architectures": ["MiMoForCausalLM"], "num_nextn_predict_layers": 1}
    (folder / "config.json").write_text(json.dumps(config))
    return tiny, tensors


@pytest.mark.essential
def test_an_mtp_draft_still_gets_the_shared_stream(start_engine, tmp_path):
    tiny, tensors = mimo(tmp_path / "mimo")
    engine = start_engine(tiny, draft=tiny.model, extra_flags=("--speculative-algorithm", "EAGLE"))
    watched = {"model.norm.weight", "draft.model.input_proj.weight"}

    def moved_by(push):
        before = checksums(engine)
        push()
        return {name for name, checksum in checksums(engine).items() if checksum != before[name]}

    def scaled(factor):
        return {name: tensor * factor for name, tensor in tensors.items()}

    assert watched <= moved_by(lambda: engine.stock.push("send_flattened", scaled(2), tmp_path))
    assert watched <= moved_by(lambda: engine.stock.push("disk", scaled(3), tmp_path))
    assert watched <= moved_by(lambda: sync(engine, target=scaled(4)))
    with pytest.raises(SyncError, match="no tensor named module"):
        sync(engine, target={f"module.{name}": tensor for name, tensor in tensors.items()})
