"""Tiny chat models that have learnt to call a tool, each with a distilled draft."""

import hashlib
import json
import random
import shutil
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path

import torch
from filelock import FileLock
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from draft import Draft, VocabMap
from draft.capture.hf import HuggingFaceTarget
from draft.drafting import Drafting, LossConfig
from draft.eagle3.config import DraftConfig
from draft.training.trainer import DraftTrainer
from specroll_core.atomic import atomic_folder
from specroll_core.masks import TokenMasks

_ROOT = Path(__file__).parents[2]
_CACHE = _ROOT / ".tiny_cache"

CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Single tokens in Qwen3, which are not marked as special.
MARKERS = ("<think>", "</think>", "<tool_call>", "</tool_call>", "</tool_response>")
DRAFT_VOCAB_SIZE = 96
LOSS_CONFIG = LossConfig(Drafting(steps=3), temperature=1.0)
MOE = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "norm_topk_prob": True,
}


def question(a, b):
    return f"What is {a} plus {b}?"


def conversation(rng):
    a, b = rng.randrange(10), rng.randrange(10)
    words = rng.choices(["so", "well", "now", "hm", "right"], [8, 4, 2, 1, 1], k=rng.randint(2, 5))
    call = json.dumps({"name": "add", "arguments": {"a": a, "b": b}})
    turn = f"<think>{' '.join(words)}</think>\n\n<tool_call>\n{call}\n</tool_call>"
    return [
        {"role": "user", "content": question(a, b)},
        {"role": "assistant", "content": turn},
        {"role": "tool", "content": str(a + b)},
        {"role": "assistant", "content": f"{rng.choice(['It is', 'That makes'])} {a + b}."},
    ]


def make_tokenizer(added=()):
    rng = random.Random(0)
    texts = [f"{m['role']}\n{m['content']}" for _ in range(200) for m in conversation(rng)]
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=333,  # no multiple of 32 or 64, so engines and bitmasks must pad
        special_tokens=["<|pad|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator(texts, trainer)
    bpe.add_tokens(list(added))
    return PreTrainedTokenizerFast(
        tokenizer_object=bpe,
        eos_token="<|im_end|>",
        pad_token="<|pad|>",
        chat_template=CHAT_TEMPLATE,
        model_max_length=4096,  # without one, /tokenize fails on SGLang 0.5.15
    )


def new_model(model_type, *, tied, vocab_size=333, **options):
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 8,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 1024,
    }
    tokens = {"vocab_size": vocab_size, "bos_token_id": 1, "eos_token_id": 2}
    config = AutoConfig.for_model(model_type, tie_word_embeddings=tied, **sizes | tokens | options)
    return AutoModelForCausalLM.from_config(config)


def conversations(tokenizer, count, rng):
    chats = [conversation(rng) for _ in range(count)]
    return tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt", return_dict=True)


def teach(model, tokenizer, settling_steps, steps=120):
    """A falling learning rate at the end makes a stray token far less likely."""
    rng = random.Random(0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=4e-3, betas=(0.9, 0.95), fused=True)
    for step in range(steps + settling_steps):
        if step > steps:
            optimizer.param_groups[0]["lr"] = 4e-3 * (1 - (step - steps) / settling_steps)
        batch = conversations(tokenizer, 8, rng)
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        model(**batch, labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    model.eval()


def features_of(target, layers, tokens, first_sampled=1):
    passes = []
    with torch.no_grad(), target.capture(layers, passes.append):
        target.model(torch.as_tensor(tokens)[None])
    sampled = torch.arange(first_sampled, len(tokens))
    masks = TokenMasks.unconstrained(len(sampled), len(target.head))
    return passes[0].features(torch.arange(len(tokens)), sampled, masks)


def distill(model, tokenizer, updates=150, **options):
    target = HuggingFaceTarget(model)
    config = DraftConfig.for_target(model.config.to_dict(), DRAFT_VOCAB_SIZE)
    config = config.model_copy(update=options)
    batch = conversations(tokenizer, 48, random.Random(1))
    sequences = [row[row != tokenizer.pad_token_id] for row in batch["input_ids"]]
    counts = torch.cat(sequences).bincount(minlength=config.vocab_size)
    draft = Draft.untrained(config, VocabMap.most_frequent(counts, DRAFT_VOCAB_SIZE), target.head)
    pool = [features_of(target, target.layers_for(config), tokens) for tokens in sequences]
    trainer = DraftTrainer(draft, target, LOSS_CONFIG)
    for _ in range(updates):
        trainer.update(trainer.choose(pool), 5e-3)
    return trainer.snapshot(1)


def _cache_key(*arguments):
    sources = [
        Path(__file__),
        *sorted([*_ROOT.glob("draft/**/*.py"), *_ROOT.glob("specroll_core/*.py")]),
    ]
    libraries = list(map(version, ("torch", "transformers", "tokenizers")))
    recipe = repr((arguments, libraries, [source.read_text() for source in sources]))
    return hashlib.sha256(recipe.encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Tiny:
    model: Path
    draft: Path

    @classmethod
    def build(cls, folder, model_type, *, tied, added=(), settling_steps=0, **options):
        tiny, tokenizer = cls(folder / "model", folder / "draft"), make_tokenizer(added)
        model = new_model(model_type, tied=tied, vocab_size=len(tokenizer), **options)
        teach(model, tokenizer, settling_steps)
        model.save_pretrained(tiny.model)
        tokenizer.save_pretrained(tiny.model)
        distill(model, tokenizer).save(tiny.draft)
        return tiny

    @classmethod
    def cached(cls, folder, model_type, **options):
        """As `build`, from a copy that is kept until the code or the libraries change."""
        kept = _CACHE / _cache_key(model_type, options)
        with FileLock(_CACHE / "lock"):  # parallel workers share the cache
            if not kept.exists():
                with atomic_folder(kept) as partial:
                    cls.build(partial, model_type, **options)
        shutil.copytree(kept, folder, dirs_exist_ok=True)
        return cls(folder / "model", folder / "draft")

    @classmethod
    def untrained(cls, folder, model):
        """With no draft."""
        model.save_pretrained(folder)
        make_tokenizer().save_pretrained(folder)
        return cls(folder, None)

    def load(self):
        return AutoModelForCausalLM.from_pretrained(self.model)

    def load_draft(self):
        return Draft.load(self.draft)

    def prompts(self, count=4):
        chats = [[{"role": "user", "content": question(i % 10, i * 7 % 9)}] for i in range(count)]
        tokenizer = AutoTokenizer.from_pretrained(self.model)
        return tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)


def with_new_map(draft):
    """The same draft, with its head's rows and its map rotated together."""
    head = draft.weights["lm_head.weight"].roll(7, 0)
    vocab = VocabMap(draft.vocab.token_ids.roll(7), draft.vocab.target_size)
    return replace(draft, weights={**draft.weights, "lm_head.weight": head}, vocab=vocab)


def perturb(model, scale=0.01):
    """Changes every parameter, as an optimizer step does."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += scale * torch.randn(parameter.shape, generator=generator)
    return model


def sampled_logits(model, prompt, reply):
    with torch.no_grad():
        return model(torch.tensor([[*prompt, *reply]])).logits[0, len(prompt) - 1 : -1]


def log_probs(model, prompt, reply):
    return sampled_logits(model, prompt, reply).log_softmax(-1)[range(len(reply)), reply].tolist()


def parameters(model):
    return {name: parameter.detach() for name, parameter in model.named_parameters()}
