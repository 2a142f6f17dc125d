"""The ranks that hold one model, and the collectives between them."""

import os
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from trireme.distributed.partition import share

if TYPE_CHECKING:
    from trireme.distributed.exchange import Exchange


@dataclass(frozen=True)
class Group:
    """A tensor-parallel process group."""

    rank: int = 0
    size: int = 1
    exchange: "Exchange | None" = None  # If set, it stands in for torch.distributed.

    @classmethod
    def join(cls, rank: int, size: int, rendezvous: str | dist.Store, shared_memory: int, device: torch.device) -> Self:
        """Waits for the other ranks. On one host `rendezvous` is a path that only they know, not a port."""
        if size == 1:
            return cls()
        if isinstance(rendezvous, str):
            if device.type == "cpu":
                with suppress(ImportError):
                    from trireme.distributed.exchange import Exchange

                    return cls(rank, size, Exchange(shared_memory, rank, size))
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            rendezvous = dist.FileStore(rendezvous, size)
        backend, gpu = ("nccl", device) if device.type == "cuda" else ("gloo", None)
        dist.init_process_group(backend, store=rendezvous, rank=rank, world_size=size, device_id=gpu)
        return cls(rank, size)

    @property
    def exchange_address(self) -> int | None:
        return self.exchange.native.address if self.exchange else None

    def sum(self, x: Tensor) -> Tensor:
        """An all-reduce. It may overwrite x."""
        if self.size == 1:
            return x
        if x.is_cuda:
            dist.all_reduce(x)
            return x
        # gloo's all-reduce adds in an order that depends on an element's place, and so on the batch.
        total, *others = self._gather(x)
        for part in others:
            total += part
        return total

    def broadcast(self, x: Tensor) -> Tensor:
        """Returns rank 0's x on every rank."""
        return x if self.size == 1 else self._gather(x)[0]

    def join_columns(self, x: Tensor, total: int) -> Tensor:
        """Puts the ranks' shares of `total` columns side by side."""
        if self.size == 1:
            return x
        widths = [len(share(total, rank, self.size)) for rank in range(self.size)]
        parts = self._gather(F.pad(x, (0, max(widths) - x.shape[1])))
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], dim=1)

    def least(self, value: int, device: torch.device) -> int:
        """The smallest of the ranks' values. Every rank waits here for the others."""
        if self.size == 1:
            return value
        return min(int(part) for part in self._gather(torch.tensor([value], device=device)))

    def first(self, value: int, device: torch.device) -> int:
        """Rank 0's value."""
        return value if self.size == 1 else int(self.broadcast(torch.tensor([value], device=device)))

    def _gather(self, x: Tensor) -> list[Tensor]:
        if self.exchange:
            return self.exchange.gather(x)
        parts = [torch.empty_like(x) for _ in range(self.size)]
        dist.all_gather(parts, x)
        return parts
