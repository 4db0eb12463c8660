"""Captures hidden states from the forward passes of a Hugging Face target model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from draft.base import DraftShape
from draft.features import Features, Window
from specroll_core.adapters import is_adapted, merged
from specroll_core.errors import DraftError
from specroll_core.log_probs import LogitTransform
from specroll_core.masks import TokenMasks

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
    logits: Tensor | None
    """None if the model returned none, as with a fused loss."""
    logit_transform: LogitTransform = field(default_factory=LogitTransform)

    def features(
        self, rows: Tensor, sampled: Tensor, masks: TokenMasks, window: Tensor | None = None
    ) -> Features:
        """Copies one sequence's features to the host. Its token t is in row `rows[t]`.

        `window` has the positions to keep, by default all.
        """
        tokens, history = self.input_ids.flatten()[rows].cpu(), None
        if window is not None and len(window) <= sampled[-1]:
            history = tokens
            tokens, sampled, chosen = Window.of(history, sampled, window)
            window, masks = window[: len(tokens)], masks.take(chosen)
            rows = rows[window]
        else:
            window = None
        aux, final = self.aux[rows], self.final[rows[sampled - 1]]
        return Features(tokens, aux, sampled, final, masks, self.logit_transform, window, history)


def _decoder_of(model: Any) -> tuple[nn.Module, nn.ModuleList]:
    """Returns the module that runs a model's decoder layers, and those layers."""
    if hasattr(model, "get_output_embeddings") and model.get_output_embeddings() is not None:
        depth = model.config.get_text_config().num_hidden_layers
        embedding = model.get_input_embeddings()
        for decoder in model.modules():  # a vision encoder may be as deep, but embeds no tokens
            lists = [one for one in decoder.children() if isinstance(one, nn.ModuleList)]
            if embedding in decoder.children() and (found := [x for x in lists if len(x) == depth]):
                return decoder, found[0]
    raise DraftError(
        f"{type(model).__name__} is not a Hugging Face language model with a list of layers. Pass "
        "what AutoModelForCausalLM.from_pretrained returns, without a wrapper."
    )


def is_sharded(model: object) -> bool:
    """Returns whether FSDP2's `fully_shard` has been applied to the model as a whole."""
    return isinstance(model, FSDPModule)


def _whole(weight: Tensor) -> Tensor:
    """Gathers an FSDP2 parameter. On a GPU it is in bfloat16, in which the draft computes there."""
    if not isinstance(weight, DTensor):
        return weight
    device = weight.device_mesh.device_type
    dtype = torch.bfloat16 if device == "cuda" else weight.dtype
    return cast(DTensor, weight.detach().to(device, dtype)).full_tensor()


@contextmanager
def without_logits(model: Any, compute: Callable[[Tensor, Tensor], Tensor]) -> Iterator[None]:
    """Has the model return `compute(final hidden states, head)` in place of its logits.

    That happens inside its forward pass, where FSDP2 holds the whole head and sees the result.
    """
    if hasattr(model.get_output_embeddings(), "base_layer"):
        raise DraftError(
            "The output head has an adapter, which only its own forward pass applies. Use "
            "`part.log_probs(policy(**part.inputs).logits)`."
        )
    results: list[Tensor] = []

    def divert(head: Any, args: Any) -> Tensor:
        results.append(compute(args[0], head.weight))
        nothing: Tensor = args[0][:, :0]
        return nothing

    def deliver(module: nn.Module, args: Any, output: Any) -> None:
        output.logits = results.pop()

    with (
        model.get_output_embeddings().register_forward_pre_hook(divert),
        model.register_forward_hook(deliver, prepend=True),
    ):
        yield


class HuggingFaceTarget:
    """Gives access to the weights and hidden states of a Hugging Face causal language model.

    Under FSDP2, every rank must construct it and call `gather_weights` and `logit_transform`.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        self._decoder, self._layers = _decoder_of(model)
        self.is_sharded = is_sharded(model)
        self._gathered: tuple[Tensor, Tensor] | None = None
        self._ends = model.get_input_embeddings(), model.get_output_embeddings()
        self._has_copies = self.is_sharded or any(map(is_adapted, self._ends))
        self.gather_weights()

    def _plain(self, module: nn.Module) -> Any:
        return merged(module, _whole) if is_adapted(module) else module

    def _live_weights(self) -> tuple[Tensor, Tensor]:
        embedding, head = (self._plain(end).weight for end in self._ends)
        return embedding, head

    def gather_weights(self) -> None:
        """Updates the whole copies of `embedding` and `head` that shards or adapters need."""
        self._gathered = None  # first, so that its memory is used again
        if self.is_sharded:
            self.model.reshard()  # a pass without gradients leaves them whole, and soon stale
        if self._has_copies:
            embedding, head = self._live_weights()
            whole = _whole(embedding)
            self._gathered = whole, whole if head is embedding else _whole(head)

    @property
    def embedding(self) -> Tensor:
        return (self._gathered or self._live_weights())[0].detach()

    @property
    def head(self) -> Tensor:
        return (self._gathered or self._live_weights())[1].detach()

    @cached_property
    def logit_transform(self) -> LogitTransform:
        """How the model's logits follow from its head's output, measured on a few tokens.

        Models spell a scale in many ways, so it is fitted. It raises `DraftError` if no scale gives
        the model's own logits, since the draft would learn another distribution than the policy's.
        """
        outputs: list[Any] = []
        tokens = torch.arange(4, device=self.embedding.device)[None]
        with torch.no_grad(), self._decoder.register_forward_hook(lambda *a: outputs.append(a[2])):
            run = self.model if self.is_sharded else self.model.forward  # FSDP2 needs its hooks
            logits = run(input_ids=tokens, use_cache=False).logits.flatten().float()
        self.gather_weights()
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
                "final hidden state times its head, so no draft can learn from it. Set draft.kind "
                "to none."
            )
        return transform

    def layers_for(self, draft: DraftShape) -> tuple[int, ...]:
        """Returns the layers whose inputs `draft` reads. Raises if it is for another target."""
        vocab_size, hidden_size = self.embedding.shape
        return draft.layers_in(vocab_size, hidden_size, len(self._layers))

    @contextmanager
    def capture(self, layers: Sequence[int], sink: Callable[[ForwardPass], None]) -> Iterator[None]:
        """Calls `sink` after each forward pass in the block, with the inputs of `layers`.

        The hooks do not change what the model computes. A pass without `input_ids` is skipped. One
        through the model's decoder alone counts too, and has no logits.
        """
        states: dict[int | str, Tensor] = {}
        running: list[nn.Module] = []
        transform = self.logit_transform

        def begin(module: nn.Module, args: Any) -> None:
            running.append(module)

        def keep_input(layer: int, module: nn.Module, args: Any, kwargs: Any) -> None:
            if running:  # and not a recomputation during the backward pass
                states[layer] = (args[0] if args else kwargs["hidden_states"]).detach()

        def end(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
            running.pop()
            if output is None:  # the pass has raised
                return
            if module is self._decoder:
                states["final"] = output[0].detach()
            if running:
                return
            final = states.pop("final").flatten(0, 1)
            # With a device map, the layers are on different GPUs.
            inputs = [states.pop(at).to(final.device).flatten(0, 1) for at in layers]
            aux = torch.cat(inputs, -1) if layers else final[:, :0]
            logits = getattr(output, "logits", None)
            if (input_ids := args[0] if args else kwargs.get("input_ids")) is not None:
                logits = None if logits is None else logits.detach()
                sink(ForwardPass(input_ids, aux, final, logits, transform))

        with ExitStack() as hooks:
            for module in (self.model, self._decoder):
                hooks.enter_context(module.register_forward_pre_hook(begin, prepend=True))
                hooks.enter_context(
                    module.register_forward_hook(end, with_kwargs=True, always_call=True)
                )
            for layer in layers:
                keep = partial(keep_input, layer)
                hooks.enter_context(
                    self._layers[layer].register_forward_pre_hook(keep, with_kwargs=True)
                )
            yield
