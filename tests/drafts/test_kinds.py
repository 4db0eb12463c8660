"""A kind of draft and a rule of acceptance that specroll does not have, added from outside."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file
from torch.nn.functional import cross_entropy

from draft import OnlineDraft, OnlineSettings, VocabMap
from draft.accept import RULES, Greedy, histogram_of
from draft.base import BaseDraft, DraftShape, TrainedKind
from draft.capture.hf import HuggingFaceTarget
from draft.drafting import Drafting
from draft.kinds import KINDS
from specroll import ConfigError
from specroll.config.settings import config_for
from specroll.model_support import describe
from specroll.session.engines import engine_spec
from specroll.slime.launch import checks
from specroll.slime.launch.plan import DRAFT
from specroll.slime.launch.planner import make_plan
from specroll.slime.launch.summary import summary
from specroll.trainer.distill import untrained_for
from specroll.trainer.draft_learner import DraftLearner
from tests.support.tiny import conversations, features_of, make_tokenizer

BLOCK = 3
EAGER = OnlineSettings(time_share=1e9, max_updates=30, learning_rate=3e-2, good_acceptance=1)


class BlockShape(DraftShape, frozen=True):
    @classmethod
    def for_target(cls, target, draft_vocab_size):
        size, width = target["vocab_size"], target["hidden_size"]
        return cls(vocab_size=size, draft_vocab_size=size, target_hidden_size=width)

    def to_json(self):
        return self.model_dump()

    def captured_layers(self, target_depth):
        return (target_depth - 1,)


class BlockObjective:
    """Predicts a whole block at once, from an anchor's hidden state and the token after it."""

    def __init__(self, model, vocab, target, loss_config):
        self._model, self._embedding = model, target.embedding
        self._rule = loss_config.drafting.rule

    def _block(self, features, anchors):
        states = features.aux[anchors], self._embedding[features.tokens[anchors + 1]]
        inputs = torch.cat([torch.nn.functional.normalize(state) for state in states], 1)
        at = (anchors[:, None] + 2 + torch.arange(BLOCK)).clamp(max=len(features.tokens) - 1)
        return self._model(inputs).view(at.numel(), -1), features.tokens[at].flatten()

    def backward(self, features, anchors):
        logits, wanted = self._block(features, anchors)
        loss = cross_entropy(logits, wanted, reduction="sum")
        loss.backward()
        return torch.tensor([loss.item(), len(wanted)])

    @torch.no_grad()
    def measure(self, features, anchors):
        logits, wanted = self._block(features, anchors)
        certain, histograms = torch.ones_like(logits), {}
        for name, rule in RULES.items():
            chances = rule.chances(logits.softmax(-1), certain, wanted).view(-1, BLOCK).T
            histograms[name] = histogram_of(anchors, chances.cumprod(0))
        return histograms, cross_entropy(logits, wanted, reduction="none")[::BLOCK]


@dataclass(frozen=True, eq=False)
class BlockDraft(BaseDraft):
    algorithm = "BLOCKS"
    objective = staticmethod(BlockObjective)

    @classmethod
    def untrained(cls, config, vocab, target_head, seed=0):
        zeros = torch.zeros(BLOCK * config.vocab_size, 2 * config.target_hidden_size)
        return cls(config, {"weight": zeros}, vocab)

    @classmethod
    def load(cls, folder, model=None):
        config = BlockShape.model_validate_json(Path(folder, "config.json").read_text())
        weights = load_file(Path(folder, "model.safetensors"))
        vocab = VocabMap(torch.arange(config.vocab_size), config.vocab_size)
        return cls(config, weights, vocab, int(weights.pop("version")))

    def tensors(self):
        return dict(self.weights)

    def save(self, folder):
        Path(folder, "config.json").write_text(json.dumps(self.config.to_json()))
        version = {"version": torch.tensor(self.version)}
        save_file(self.tensors() | version, Path(folder, "model.safetensors"))

    def network(self, device, *, copy):
        model = torch.nn.Linear(*self.weights["weight"].T.shape, bias=False, device=device)
        model.load_state_dict(self.weights)
        return model


class BlockKind(TrainedKind):
    name, title, algorithms = "blocks", "Block draft", (BlockDraft.algorithm,)
    shape, draft = BlockShape, BlockDraft

    def server_args(self, drafting, folder):
        return {
            "speculative_algorithm": "BLOCKS",
            "speculative_draft_model_path": folder,
            "speculative_block_size": drafting.verified_tokens,
        }


class Switched(Greedy):
    def server_args(self):
        return {"speculative_switched": True}


@pytest.fixture
def kind(monkeypatch):
    monkeypatch.setitem(KINDS, "blocks", BlockKind())
    return KINDS["blocks"]


@pytest.fixture(scope="module")
def target(qwen3):
    return HuggingFaceTarget(qwen3.load())


def traffic_for(draft, target):
    tokenizer, layers = make_tokenizer(), target.layers_for(draft.config)
    rows = conversations(tokenizer, 12, random.Random(5))["input_ids"]
    return [features_of(target, layers, row[row != tokenizer.pad_token_id]) for row in rows]


def test_a_config_refuses_a_kind_that_is_not_in_the_table(qwen3):
    with pytest.raises(ConfigError, match=r"draft\.kind: 'blocks' is not one of eagle3, mtp, none"):
        config_for(str(qwen3.model), ["draft.kind=blocks"])


def test_a_new_kind_is_listed_and_gives_an_engine_its_flags(kind, qwen3, tmp_path):
    assert any(
        line.startswith("Block draft (draft.kind: blocks): yes") for line in describe(qwen3.model)
    )
    config = config_for(str(qwen3.model), ["draft.kind=blocks", "engine.draft_steps=7"])
    spec = engine_spec(config, qwen3.model, Path("d"), None, kind=KINDS[config.draft.kind])
    flags = " ".join(spec.flags(1, tmp_path))
    assert flags.count("--speculative") == 3
    assert "algorithm BLOCKS --speculative-draft-model-path d --speculative-block-size 8" in flags


@pytest.mark.parametrize(
    ("named", "flags"), [("blocks", []), (None, ["--sglang-speculative-algorithm", "BLOCKS"])]
)
def test_slime_starts_from_an_untrained_draft_of_a_new_kind(kind, qwen3, tmp_path, named, flags):
    file = tmp_path / "c.yaml"
    file.write_text(yaml.safe_dump({"specroll": {"draft": {"kind": named}}}))
    words = ["train.py", "--hf-checkpoint", str(qwen3.model), "--save", str(tmp_path), *flags]
    plan = make_plan(file, words)
    plan.write_engine_files()

    given = {n: plan.command.get(n) for n in plan.command.names() if "speculative" in n}
    assert given == {
        "sglang_speculative_algorithm": "BLOCKS",
        DRAFT: str(plan.new_draft),
        "sglang_speculative_block_size": 4,
    }
    assert (checks.check(plan), BlockDraft.load(plan.new_draft).version) == (True, 0)
    assert "Draft: trained online, from an untrained one." in summary(plan)
    assert checks.check(
        make_plan(file, [*words, "--sglang-speculative-draft-model-path", given[DRAFT]])
    )


def test_a_new_kind_is_trained_saved_and_resumed(kind, target, tmp_path):
    shape = kind.shape.for_target(target.model.config.to_dict(), 0)
    draft = untrained_for(kind, [], shape, target.head, seed=0)
    learner = OnlineDraft(draft, target, EAGER, steps=BLOCK)
    learner.observe(traffic_for(draft, target))
    result = learner.update()
    assert (result.published, type(learner.current)) == (True, BlockDraft)
    assert result.accept_length > 1.5

    learner.save(tmp_path)
    assert OnlineDraft(kind.draft.load(tmp_path), target, steps=BLOCK).resume(tmp_path)


def test_a_new_rule_gives_flags_and_a_metric(qwen3, target, monkeypatch):
    monkeypatch.setitem(RULES, "switched", Switched("switched"))
    drafting, draft = Drafting(rule=RULES["switched"]), qwen3.load_draft()
    assert KINDS["mtp"].server_args(drafting, None)["speculative_switched"] is True

    settings = OnlineSettings(time_share=1e9, good_acceptance=0.1)
    learner = DraftLearner(draft, target, settings, temperature=1.0, group=None, folder=None)
    learner.start(drafting)
    learner.keep(traffic_for(draft, target))
    metrics = learner.update(torch.zeros(0), 0)
    assert metrics["draft/accept_length_switched"] == metrics["draft/accept_length_greedy"] > 1.5
