"""Captures hidden states from the forward passes of a Hugging Face target model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from draft.eagle3.config import DraftConfig
from draft.errors import DraftError
from draft.features import Features
from draft.masks import TokenMasks


@dataclass(frozen=True, eq=False)
class ForwardPass:
    """The detached hidden states and logits of one forward pass of the target.

    The rows of `aux` and `final` follow `input_ids.flatten()`.
    """

    input_ids: Tensor
    aux: Tensor
    final: Tensor
    logits: Tensor

    def features(self, rows: Tensor, sampled: Tensor, masks: TokenMasks) -> Features:
        """Copies one sequence's features to the host. Its token t is in row `rows[t]`."""
        return Features(
            tokens=self.input_ids.flatten()[rows].cpu(),
            aux=self.aux[rows].cpu(),
            sampled=sampled,
            final=self.final[rows[sampled - 1]].cpu(),
            masks=masks,
        )


class TargetWeights(Protocol):
    """The target's embedding and head, which draft training reads.

    Both are unsharded [vocabulary, hidden] matrices, on the device where the draft is to train.
    """

    @property
    def embedding(self) -> Tensor: ...

    @property
    def head(self) -> Tensor: ...


class HuggingFaceTarget:
    """Gives access to the weights and hidden states of a Llama-style Hugging Face model."""

    def __init__(self, model: Any) -> None:
        self.model = model
        try:
            self._layers = self.model.model.layers
            self._norm = self.model.model.norm
        except AttributeError:
            raise DraftError(
                f"{type(model).__name__} is not a Llama-style Hugging Face model. Pass what "
                "AutoModelForCausalLM.from_pretrained returns, without a wrapper."
            ) from None

    @property
    def embedding(self) -> Tensor:
        weight: Tensor = self.model.get_input_embeddings().weight
        return weight.detach()

    @property
    def head(self) -> Tensor:
        weight: Tensor = self.model.get_output_embeddings().weight
        return weight.detach()

    def layers_for(self, draft: DraftConfig) -> tuple[int, ...]:
        """Returns the layers whose inputs `draft` reads. Raises if it is for another target."""
        vocab_size, hidden_size = self.embedding.shape
        return draft.layers_in(vocab_size, hidden_size, len(self._layers))

    @contextmanager
    def capture(self, layers: Sequence[int], sink: Callable[[ForwardPass], None]) -> Iterator[None]:
        """Calls `sink` after each forward pass in the block, with the inputs of `layers`.

        The hooks do not change what the model computes. A pass without `input_ids` is skipped.
        """
        states: dict[int | str, Tensor] = {}
        running = False

        def begin(module: nn.Module, args: Any) -> None:
            nonlocal running
            running = True

        def keep_input(layer: int, module: nn.Module, args: Any, kwargs: Any) -> None:
            if running:  # and not a recomputation during the backward pass
                states[layer] = (args[0] if args else kwargs["hidden_states"]).detach()

        def keep_final(module: nn.Module, args: Any, output: Tensor) -> None:
            states["final"] = output.detach()

        def end(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
            nonlocal running
            running = False
            aux = torch.cat([states.pop(layer) for layer in layers], -1).flatten(0, 1)
            final = states.pop("final").flatten(0, 1)
            if (input_ids := args[0] if args else kwargs.get("input_ids")) is not None:
                sink(ForwardPass(input_ids, aux, final, output.logits.detach()))

        with ExitStack() as hooks:
            hooks.enter_context(self.model.register_forward_pre_hook(begin))
            for layer in layers:
                keep = partial(keep_input, layer)
                hooks.enter_context(
                    self._layers[layer].register_forward_pre_hook(keep, with_kwargs=True)
                )
            hooks.enter_context(self._norm.register_forward_hook(keep_final))
            hooks.enter_context(self.model.register_forward_hook(end, with_kwargs=True))
            yield
