"""The data-parallel copies of a draft. Without a process group there is just this one."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Replicas:
    group: Any
    device: torch.device

    @property
    def is_first(self) -> bool:
        return self.group is None or dist.get_rank(self.group) == 0

    def sum(self, tensor: Tensor) -> Tensor:
        """In place if `tensor` is on the replicas' device."""
        if self.group is None:
            return tensor
        placed = tensor.to(self.device)
        dist.all_reduce(placed, group=self.group)
        return placed.to(tensor.device)

    def all(self, condition: bool) -> bool:
        return not self.sum(torch.tensor(int(not condition)))

    def any(self, condition: bool) -> bool:
        return not self.all(not condition)
