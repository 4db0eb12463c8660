"""Plays the tiny models' task."""

import asyncio

import torch

from rollout import Prompt, RolloutManager, RolloutSettings
from rollout.metrics import Outcome, rollout_metrics
from tests.support import task
from tests.support.runs import ROLLOUT
from tests.support.tiny import question

PROMPTS = [Prompt(question(a, 4), str(a + 4)) for a in range(3)]
_TEXT = {"type": "string", "pattern": "^[A-Z]{100}$"}
_SAY = {"type": "object", "properties": {"u": _TEXT}, "required": ["u"]}
SHIFTED = Prompt(question(1, 1), "", tools=[{"name": "say", "parameters": _SAY}])
"""Its tool's grammar forces letters that no draft has seen."""
FREE = {"reasoning": "auto", "max_reasoning_chars": None}


def manager_for(model, reward=task.reward, tools=(task.add,), **settings):
    return RolloutManager(model, RolloutSettings(**ROLLOUT | settings), reward=reward, tools=tools)


def play(engine, prompts=PROMPTS, *, seed=0, others=(), **options):
    manager = manager_for(engine.tiny.model, **options)
    return asyncio.run(manager.rollout([engine.url, *others], prompts, seed=seed))


def flat(groups):
    return [episode for group in groups for episode in group]


def log_prob_gaps(policy, episode, temperature=1.0):
    """For each sampled token: with the grammar's masks, and without."""
    at, tokens = torch.tensor(episode.sampled_positions), torch.tensor(episode.tokens)
    with torch.no_grad():
        logits = policy(tokens[None]).logits[0, at - 1]
    engines = torch.tensor(episode.rollout_log_probs)[at - len(episode.prompt_tokens)]
    masked = episode.masks.log_probs(logits, tokens[at], temperature)
    unmasked = (logits / temperature).log_softmax(-1)[range(len(at)), tokens[at]]
    return (masked - engines).abs(), (unmasked - engines).abs()


def metrics_of(episodes, seconds):
    return rollout_metrics([list(map(Outcome.of, episodes))], seconds)
