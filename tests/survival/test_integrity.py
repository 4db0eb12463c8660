"""A resume that does not match its checkpoint's digests stops, and deletes nothing."""

import pytest
import torch
from transformers import AutoConfig

from specroll import Config, ConfigError
from specroll.storage import integrity
from tests.support.tiny import perturb
from tests.support.trainers import on_ranks


@pytest.mark.parametrize("damage", ["flipped", "swapped", "cut", "deleted"])
def test_any_damage_to_a_file_is_named(tmp_path, monkeypatch, damage):
    monkeypatch.setattr(integrity, "_PIECE_BYTES", 4)
    (file := tmp_path / "rank-1" / "optimizer").parent.mkdir()
    file.write_text("aaaabbbbc")
    integrity.record(tmp_path, {})
    (tmp_path / "notes").touch()
    integrity.check_files(tmp_path)
    file.unlink()
    if damage != "deleted":
        file.write_text({"flipped": "aaaabbbbd", "swapped": "bbbbaaaac", "cut": "aaaabbbb"}[damage])
    with pytest.raises(ConfigError, match="rank-1/optimizer"):
        integrity.check_files(tmp_path)


def test_a_wrong_load_reaches_no_engine_and_rotates_no_checkpoint(engine, join):
    policy, options = engine.tiny.load(), {"resume": True}
    with join(engine, policy=policy) as session:
        for _ in range(2):
            perturb(policy, 1e-3)
            session.sync()
            last = session.save(lambda at: torch.save(policy.state_dict(), at / "mine.pt"))
    kept, held = sorted(last.parent.iterdir()), engine.weight_digests()
    options["policy"] = policy = engine.tiny.load()

    def read(folder):
        policy.load_state_dict(torch.load(folder / "mine.pt"))

    def read_one_wrongly(folder):
        read(folder)
        policy.model.norm.weight.data[0] += 1e-6

    with (
        pytest.raises(ConfigError, match=r"1 of its \d+ tensors.*model.norm.weight"),
        join(engine, "checkpoint.keep=1", **options) as session,
    ):
        session.load(read_one_wrongly)
    assert (len(kept), sorted(last.parent.iterdir()), engine.weight_digests()) == (2, kept, held)

    state = last / "draft" / "training" / "state.safetensors"
    state.write_bytes(state.read_bytes()[:-1] + b"\xff")
    before = sorted(session.out.rglob("*"))
    with pytest.raises(ConfigError, match=r"state\.safetensors does not match"):
        join(engine, **options)
    assert sorted(session.out.rglob("*")) == before

    (last / "digests.json").unlink()
    with join(engine, **options) as session:
        assert session.load(read)


def megatron_digests(model):
    from tests.support import megatron

    chunks = megatron.build(AutoConfig.from_pretrained(model), tp=2, pp=1)
    megatron.randomise(chunks)
    before = integrity.policy_digests(Config(model=str(model)), chunks)
    chunks[0].output_layer.weight.data[0, 0] += torch.distributed.get_rank()
    after = integrity.policy_digests(Config(model=str(model)), chunks)
    return [name for name in before if before[name] != after[name]]


def test_a_megatron_policy_s_digests_cover_every_rank(qwen3):
    assert on_ranks(2, megatron_digests, qwen3.model)[0] == ["lm_head.weight"]
