"""Reads the parts of a target's checkpoint that are needed to check and load a draft."""

import re
from pathlib import Path
from typing import Any

from torch import Tensor

from specroll_core.errors import DraftError
from specroll_core.model_config import EMBEDDING, HEAD, context_length, dtype_of
from specroll_core.weight_files import map_files, read_config, weight_files

_MTP_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules")
# GPT-2 and its heirs have names of their own.
_SYNONYMS = {
    "n_embd": "hidden_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
}


class TargetFolder:
    """A target's Hugging Face checkpoint on disk.

    Its tensors are memory-mapped, so only the config and the rows that are used get read.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        try:
            outer = read_config(folder)
            inner = outer.get("text_config") or {}
            given = {key: value for key, value in inner.items() if value is not None}
            renamed = {new: outer[old] for old, new in _SYNONYMS.items() if old in outer}
            self.config: dict[str, Any] = renamed | inner | outer | given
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
        self.architecture = str((outer.get("architectures") or ["its architecture"])[0])

    @property
    def has_weights(self) -> bool:
        return any(self._folder.glob("*.safetensors"))

    @property
    def has_only_pickles(self) -> bool:
        return not self.has_weights and any(self._folder.glob("pytorch_model*.bin"))

    @property
    def is_block_fp8(self) -> bool:
        method = self.config.get("quantization_config") or {}
        return bool(method.get("quant_method") == "fp8" and method.get("weight_block_size"))

    @property
    def has_mtp(self) -> bool:
        """Whether it has MTP layers: by its tensors if they are here, or else by its config.

        `save_pretrained` drops them from a checkpoint, and leaves the config as it was.
        """
        if not self.has_weights:
            return any(map(self.config.get, _MTP_KEYS))
        return any(re.search(r"mtp|nextn|\.eh_proj\.", name) for name in self._tensors())

    def _tensors(self) -> dict[str, Tensor]:
        try:
            return map_files(weight_files(self._folder))
        except ValueError as error:
            raise DraftError(f"Cannot read the target in {self._folder}: {error}.") from None

    def _mapped(self, *endings: str) -> Tensor:
        """Returns the tensor with the shortest name for the first of `endings` that matches."""
        tensors = self._tensors()
        for ending in endings:
            if name := min((n for n in tensors if n.endswith(ending)), key=len, default=None):
                return tensors[name]
        raise DraftError(
            f"Cannot read the target in {self._folder}: no safetensors file has {endings[0]}."
        )

    @property
    def embedding(self) -> Tensor:
        return self._mapped(EMBEDDING)

    @property
    def head(self) -> Tensor:
        return self._mapped(HEAD, EMBEDDING)  # a tied model stores only the second
