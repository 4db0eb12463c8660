"""A micro-batch: the inputs of one forward pass, and the log-probs that follow from it."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, Literal, overload

import torch
from torch import Tensor, nn

from draft.capture.hf import ForwardPass, without_logits
from draft.features import Features
from rollout import Trajectory
from specroll.trainer.gaps import GapMeter
from specroll.trainer.packing import BatchPacker, HuggingFacePacker
from specroll.trainer.sampling_bias import tallies
from specroll_core.log_probs import (
    Entropy,
    FromHidden,
    FromLogits,
    LogitTransform,
    Sampling,
    Supports,
)
from specroll_core.masks import TokenMasks
from specroll_core.surprisal import Surprisal

_ALL = slice(None)

_Scorer = Callable[..., Tensor]
"""`Part._from_logits` or `Part._from_hidden`, with the arguments before `kind` given."""


class Part:
    """A micro-batch: the episodes for one forward pass. `Batch.split` makes these.

    Apart from `inputs`, its tensors are flat, with one entry per sampled token, in order.

    Attributes:
        trajectories: The episodes.
        inputs: The keyword arguments for the policy's forward pass, on its device.
        trajectory_index: For each token, the index of its episode in `trajectories`.
        rollout_log_probs: The engine's log-prob of each token.
        advantages: For each token, its episode's reward, standardised within its group.
    """

    def __init__(
        self,
        trajectories: Sequence[Trajectory],
        advantages: Sequence[float],
        packer: BatchPacker,
        temperature: float,
        meter: GapMeter | None = None,
    ) -> None:
        self.trajectories = list(trajectories)
        self._temperature, self._packer, self._meter = temperature, packer, meter
        self._measured_at: int | None = None
        self._sampled = [torch.tensor(episode.sampled_positions) for episode in trajectories]
        self._packed = packer.pack([episode.tokens for episode in trajectories], self._sampled)
        self._masks = TokenMasks.concat([episode.masks for episode in trajectories])
        supports = [ids for episode in trajectories for ids in episode.supports]
        self._supports = Supports.of(supports) if supports else None
        self.inputs: dict[str, Any] = self._packed.inputs
        device = self.inputs["input_ids"].device

        index, tokens, log_probs = [], [], []
        for number, episode in enumerate(trajectories):
            response = episode.tokens[-episode.response_length :]
            for token, is_sampled, log_prob in zip(
                response, episode.loss_mask, episode.rollout_log_probs, strict=True
            ):
                if is_sampled:
                    index.append(number)
                    tokens.append(token)
                    log_probs.append(log_prob)
        self._tokens = torch.tensor(tokens, device=device)
        self.trajectory_index = torch.tensor(index, device=device)
        self.rollout_log_probs = torch.tensor(log_probs, device=device)
        self.advantages = torch.tensor(advantages, device=device)[self.trajectory_index]

    @cached_property
    def weight_versions(self) -> Tensor:
        """For each token, the `Session.step` whose weights sampled it, or -1 if that is unknown."""
        spans = [span for episode in self.trajectories for span in episode.spans]
        versions = [int(s.weight_version) if s.weight_version.isdecimal() else -1 for s in spans]
        lengths = torch.tensor([span.stop - span.start for span in spans])
        return torch.tensor(versions).repeat_interleave(lengths).to(self._tokens.device)

    def log_probs(self, logits: Tensor) -> Tensor:
        """Returns the sampled tokens' log-probs, with gradients, from the logits for `inputs`.

        It uses the engine's temperature, grammar masks, top-p and top-k, without which they would
        not match `rollout_log_probs`.

        Raises:
            ValueError: The shape of `logits` does not match this part.
        """
        return self._noting_gaps(partial(self._from_logits, logits))

    def entropy(self, logits: Tensor) -> Tensor:
        """Returns each sampled token's entropy in nats, under the distribution of `log_probs`.

        It has gradients, and is 0 for a token that a grammar forces.

        Raises:
            ValueError: The shape of `logits` does not match this part.
        """
        return self._from_logits(logits, Entropy)

    def log_probs_from_hidden(self, hidden: Tensor, head: Tensor) -> Tensor:
        """Computes what `log_probs` does, without ever holding all the logits.

        Any scale or soft cap that the policy applies to its logits is applied here too. Both
        arguments get gradients.

        Args:
            hidden: [batch, tokens, hidden], the final hidden states for this part's `inputs`.
            head: [vocabulary, hidden], the policy's whole output matrix.

        Raises:
            ValueError: The shape of `hidden` does not match this part or `head`.
            DraftError: The policy's logits are no multiple of that product.
        """
        return self._noting_gaps(partial(self._from_hidden, self._flat(hidden, head), head))

    def entropy_from_hidden(self, hidden: Tensor, head: Tensor) -> Tensor:
        """Computes what `entropy` does, from the arguments of `log_probs_from_hidden`."""
        return self._from_hidden(self._flat(hidden, head), head, Entropy)

    @overload
    def forward(self, policy: nn.Module, *, with_entropy: Literal[False] = False) -> Tensor: ...

    @overload
    def forward(
        self, policy: nn.Module, *, with_entropy: Literal[True]
    ) -> tuple[Tensor, Tensor]: ...

    def forward(
        self, policy: nn.Module, *, with_entropy: bool = False
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Runs a Hugging Face policy on `inputs`, and returns what `log_probs_from_hidden` does.

        Under DDP or FSDP2, use this, since their hooks need a call of the whole model.

        Args:
            policy: The session's policy, or another model with its tokenizer, such as a reference.
            with_entropy: Whether to return a pair of the log-probs and each token's entropy.

        Raises:
            TypeError: The policy is a Megatron model.
            DraftError: The policy's logits are no multiple of its hidden states times its head.
        """
        if not isinstance(self._packer, HuggingFacePacker):
            raise TypeError("`forward` is for Hugging Face models. Use `log_probs` with Megatron.")

        model, transform = self._packer.model_in(policy)

        def compute(hidden: Tensor, head: Tensor) -> Tensor:
            of = partial(self._from_hidden, self._flat(hidden, head), head, transform=transform)
            entropy = [of(Entropy)] if with_entropy else []
            return torch.stack([self._noting_gaps(of), *entropy])

        with without_logits(model, compute):
            rows: Tensor = policy(**self.inputs | {"logits_to_keep": 0}).logits
        return (rows[0], rows[1]) if with_entropy else rows[0]

    def _flat(self, hidden: Tensor, head: Tensor) -> Tensor:
        expected = (*self.inputs["input_ids"].shape, head.shape[-1])
        if hidden.shape != expected:
            raise ValueError(
                f"These hidden states have shape {tuple(hidden.shape)}, and not {expected}. Pass "
                "the decoder's output for `part.inputs` of this same part."
            )
        return hidden.flatten(0, 1)

    def _allowed(self, chosen: slice, raw: bool) -> tuple[TokenMasks | Supports, float]:
        """Returns the chosen tokens' masks and temperature, or with `raw` none and 1."""
        if raw:
            return TokenMasks.unconstrained(len(self._tokens[chosen])), 1.0
        allowed = self._supports or self._masks
        if chosen != _ALL:
            allowed = allowed.take(torch.arange(len(self._tokens))[chosen])
        return allowed, self._temperature

    def _from_logits(
        self, logits: Tensor, kind: type[Sampling], chosen: slice = _ALL, *, raw: bool = False
    ) -> Tensor:
        expected = self._packed.logits_shape
        if logits.shape[:-1] != expected:
            raise ValueError(
                f"These logits have shape {tuple(logits.shape)}, which does not begin with "
                f"{expected}. Pass `model(**part.inputs).logits` of this same part."
            )
        self._note_dtype(logits)
        vocab_size = self._packed.vocab_size or logits.shape[-1]
        sampling = kind(self._tokens[chosen], *self._allowed(chosen, raw), vocab_size)
        rows = self._packed.logit_rows[chosen]
        result: Tensor = FromLogits.apply(logits.flatten(0, 1), rows, sampling)
        return result

    def _from_hidden(
        self,
        hidden: Tensor,
        head: Tensor,
        kind: type[Sampling],
        chosen: slice = _ALL,
        transform: LogitTransform | None = None,
        *,
        raw: bool = False,
    ) -> Tensor:
        sampling = kind(
            self._tokens[chosen],
            *self._allowed(chosen, raw),
            self._packed.vocab_size or len(head),
            transform or self._packer.logit_transform,
        )
        scoring = hidden[self._packed.hidden_rows[chosen]]
        device = hidden.device.type  # the backward pass has no autocast, and must compute alike
        if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
            scoring = scoring.to(torch.get_autocast_dtype(device))
        self._note_dtype(scoring)
        result: Tensor = FromHidden.apply(scoring, head, sampling)
        return result

    def _note_dtype(self, output: Tensor) -> None:
        if self._meter and output.itemsize < 4:
            self._meter.has_seen_16_bits = True

    def _note(self, log_probs: Tensor, chosen: slice = _ALL, *, is_the_policys: bool) -> None:
        assert self._meter
        places = (self.trajectory_index[chosen], self.weight_versions[chosen])
        gaps = log_probs.detach() - self.rollout_log_probs[chosen]
        self._meter.note(self.trajectories, *places, gaps, is_the_policys=is_the_policys)

    @torch.no_grad()
    def _note_stale(self, score: _Scorer, *, is_the_policys: bool) -> None:
        """Gives the meter the raw log-probs that it needs if no token is of the current weights."""
        assert self._meter
        offset = 0
        for episode, sampled in zip(self.trajectories, self._sampled, strict=True):
            if scores := self._meter.wanted_scores(episode):
                positions = scores.excerpt.positions
                start = offset + int((sampled < positions[0]).sum())
                chosen = slice(start, start + len(positions))
                scores.add(score(Sampling, chosen, raw=True), is_the_policys=is_the_policys)
            offset += len(sampled)

    @torch.no_grad()
    def _read(self, score: _Scorer, *, is_the_policys: bool) -> None:
        """Takes the log-prob gap and the sampling bias from one pass over a few of the tokens."""
        assert self._meter
        bias, version, episodes = self._meter.bias, self._meter.version, self.trajectories
        chosen = bias.positions(episodes, version)
        if chosen.start < len(self._tokens):
            rows, index = score(Surprisal, chosen), self.trajectory_index[chosen]
            self._note(rows[:, 0], chosen, is_the_policys=is_the_policys)
            engines, versions = self.rollout_log_probs[chosen], self.weight_versions[chosen]
            each = tallies(rows, engines, versions == version, index, len(episodes), bias.stride)
            bias.note(episodes, each)

    def _is_wanted(self) -> bool:
        meter = self._meter
        return bool(meter and self._measured_at != meter.version and meter.wants(self.trajectories))

    def _noting_gaps(self, score: _Scorer) -> Tensor:
        log_probs = score(Sampling)
        if self._is_wanted():
            self._read(score, is_the_policys=False)  # they may be a reference model's
            self._note_stale(score, is_the_policys=False)
        return log_probs

    def _measure(self, forward: ForwardPass, head: Tensor) -> None:
        """Takes the readings from a pass that is known to be the policy's."""
        if not (self._meter and self._is_wanted()):
            return
        logits = forward.logits
        score: _Scorer = partial(self._from_hidden, forward.final, head)
        if logits is not None and logits.shape[1:] == self._tokens.shape:
            self._note(logits[0], is_the_policys=True)  # `forward` has just read this pass
        else:
            if logits is not None and logits.shape[:-1] == self._packed.logits_shape:
                score = partial(self._from_logits, logits)
            self._read(score, is_the_policys=True)
        self._note_stale(score, is_the_policys=True)
        self._measured_at = self._meter.version

    def _features(
        self, forward: ForwardPass, windows: Mapping[Trajectory, Tensor]
    ) -> list[Features]:
        each = zip(self._packed.rows, self._sampled, self.trajectories, strict=True)
        return [
            forward.features(rows, sampled, episode.masks, windows[episode])
            for rows, sampled, episode in each
            if episode in windows
        ]
