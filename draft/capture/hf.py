"""Captures hidden states from the forward passes of a Hugging Face target model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from draft.eagle3.config import DraftConfig
from draft.errors import DraftError
from draft.features import Features, LogitTransform
from draft.masks import TokenMasks

_LOGIT_TOLERANCE = 0.05
"""The relative error of the teacher's logits that rounding to 16 bits may cause."""


@dataclass(frozen=True, eq=False)
class ForwardPass:
    """The detached hidden states and logits of one forward pass of the target.

    The rows of `aux` and `final` follow `input_ids.flatten()`.
    """

    input_ids: Tensor
    aux: Tensor
    final: Tensor
    logits: Tensor
    logit_transform: LogitTransform = field(default_factory=LogitTransform)

    def features(self, rows: Tensor, sampled: Tensor, masks: TokenMasks) -> Features:
        """Copies one sequence's features to the host. Its token t is in row `rows[t]`."""
        return Features(
            tokens=self.input_ids.flatten()[rows].cpu(),
            aux=self.aux[rows].cpu(),
            sampled=sampled,
            final=self.final[rows[sampled - 1]].cpu(),
            masks=masks,
            logit_transform=self.logit_transform,
        )


class TargetWeights(Protocol):
    """The target's embedding and head, which draft training reads.

    Both are unsharded [vocabulary, hidden] matrices, on the device where the draft is to train.
    """

    @property
    def embedding(self) -> Tensor: ...

    @property
    def head(self) -> Tensor: ...


def _decoder_of(model: Any) -> tuple[nn.Module, nn.ModuleList]:
    """Returns the module that runs a model's decoder layers, and those layers."""
    if hasattr(model, "get_output_embeddings") and model.get_output_embeddings() is not None:
        depth, embedding = (
            model.config.get_text_config().num_hidden_layers,
            model.get_input_embeddings(),
        )
        for decoder in model.modules():  # a vision encoder may be as deep, but embeds no tokens
            lists = [one for one in decoder.children() if isinstance(one, nn.ModuleList)]
            if embedding in decoder.children() and (found := [x for x in lists if len(x) == depth]):
                return decoder, found[0]
    raise DraftError(
        f"{type(model).__name__} is not a Hugging Face language model with a list of layers. Pass "
        "what AutoModelForCausalLM.from_pretrained returns, without a wrapper."
    )


class HuggingFaceTarget:
    """Gives access to the weights and hidden states of a Hugging Face causal language model."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self._decoder, self._layers = _decoder_of(model)

    @property
    def embedding(self) -> Tensor:
        weight: Tensor = self.model.get_input_embeddings().weight
        return weight.detach()

    @property
    def head(self) -> Tensor:
        weight: Tensor = self.model.get_output_embeddings().weight
        return weight.detach()

    @cached_property
    def logit_transform(self) -> LogitTransform:
        """How the model's logits follow from its head's output, measured on a few tokens.

        Models spell a scale in many ways, so it is fitted. It raises `DraftError` if no scale gives
        the model's own logits, since the draft would learn another distribution than the policy's.
        """
        outputs: list[Any] = []
        tokens = torch.arange(4, device=self.embedding.device)[None]
        with torch.no_grad(), self._decoder.register_forward_hook(lambda *a: outputs.append(a[2])):
            logits = self.model.forward(input_ids=tokens, use_cache=False).logits.flatten().float()
        scores = (outputs[0][0].to(self.head) @ self.head.T).flatten().to(logits)
        cap = getattr(self.model.config.get_text_config(), "final_logit_softcapping", None)
        uncapped = cap * (logits / cap).atanh() if cap else logits
        usable = uncapped.isfinite() & (scores != 0) & (logits.abs() < 0.9 * (cap or torch.inf))
        scale = float((uncapped / scores)[usable].median()) if usable.any() else 1.0
        transform = LogitTransform(1.0 if abs(scale - 1) < 0.01 else scale, cap)
        error = (transform.apply_(scores) - logits)[usable].norm() / logits[usable].norm()
        if error > _LOGIT_TOLERANCE:
            raise DraftError(
                f"The logits of {type(self.model).__name__} differ by {error:.0%} from its scaled "
                "final hidden state times its head, so no draft can learn from it. Merge any "
                "adapter on the head, or set draft.kind to none."
            )
        return transform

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
        running, transform = False, self.logit_transform

        def begin(module: nn.Module, args: Any) -> None:
            nonlocal running
            running = True

        def keep_input(layer: int, module: nn.Module, args: Any, kwargs: Any) -> None:
            if running:  # and not a recomputation during the backward pass
                states[layer] = (args[0] if args else kwargs["hidden_states"]).detach()

        def keep_final(module: nn.Module, args: Any, output: Any) -> None:
            states["final"] = output[0].detach()

        def end(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
            nonlocal running
            running = False
            aux = torch.cat([states.pop(layer) for layer in layers], -1).flatten(0, 1)
            final = states.pop("final").flatten(0, 1)
            if (input_ids := args[0] if args else kwargs.get("input_ids")) is not None:
                sink(ForwardPass(input_ids, aux, final, output.logits.detach(), transform))

        with ExitStack() as hooks:
            hooks.enter_context(self.model.register_forward_pre_hook(begin))
            for layer in layers:
                keep = partial(keep_input, layer)
                hooks.enter_context(
                    self._layers[layer].register_forward_pre_hook(keep, with_kwargs=True)
                )
            hooks.enter_context(self._decoder.register_forward_hook(keep_final))
            hooks.enter_context(self.model.register_forward_hook(end, with_kwargs=True))
            yield
