"""Reduces values over the data-parallel ranks that train copies of one draft."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Replicas:
    """The ranks of a process group. If `group` is None, this process is the only one."""

    group: Any
    device: torch.device

    @property
    def is_first(self) -> bool:
        return self.group is None or dist.get_rank(self.group) == 0

    def sum(self, tensor: Tensor) -> Tensor:
        """Returns the sum of `tensor` over all ranks, in place if it is on `device`."""
        if self.group is None:
            return tensor
        placed = tensor.to(self.device)
        dist.all_reduce(placed, group=self.group)
        return placed.to(tensor.device)

    def all(self, condition: bool) -> bool:
        """Returns whether `condition` holds on every rank."""
        return not self.sum(torch.tensor(int(not condition)))

    def any(self, condition: bool) -> bool:
        """Returns whether `condition` holds on at least one rank."""
        return not self.all(not condition)
