"""Reads the parts of a target's checkpoint that are needed to check and load a draft."""

from pathlib import Path
from typing import Any

from torch import Tensor

from draft.eagle3.config import EMBEDDING, HEAD, context_length, dtype_of
from draft.errors import DraftError
from draft.weight_files import map_files, read_config, weight_files


class TargetFolder:
    """A target's Hugging Face checkpoint on disk.

    Its tensors are memory-mapped, so only the config and the rows that are used get read.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        try:
            outer = read_config(folder)
            self.config: dict[str, Any] = outer | (outer.get("text_config") or {})
            self.vocab_size = int(self.config["vocab_size"])
            self.hidden_size = int(self.config["hidden_size"])
            self.depth = int(self.config["num_hidden_layers"])
            self.context = context_length(self.config)
        except (ValueError, KeyError, TypeError) as error:
            reason = f"config.json has no {error}" if isinstance(error, KeyError) else error
            raise DraftError(
                f"Cannot read the target in {folder}: {reason}. Give a Llama- or Qwen-style model."
            ) from None
        self.dtype = dtype_of(self.config)

    @property
    def has_weights(self) -> bool:
        return any(self._folder.glob("*.safetensors"))

    def _mapped(self, *endings: str) -> Tensor:
        """Returns the tensor with the shortest name for the first of `endings` that matches."""
        try:
            tensors = map_files(weight_files(self._folder))
            for ending in endings:
                if name := min((n for n in tensors if n.endswith(ending)), key=len, default=None):
                    return tensors[name]
            raise ValueError(f"no safetensors file has {endings[0]}")
        except ValueError as error:
            raise DraftError(f"Cannot read the target in {self._folder}: {error}.") from None

    @property
    def embedding(self) -> Tensor:
        return self._mapped(EMBEDDING)

    @property
    def head(self) -> Tensor:
        return self._mapped(HEAD, EMBEDDING)  # a tied model stores only the second
