"""Collectives between CPU ranks on one machine, through shared memory: gloo takes a millisecond for each."""

import mmap
import os

import torch
from torch import Tensor

from trireme.kernels import _native


class Exchange:
    def __init__(self, descriptor: int, rank: int, size: int) -> None:
        """All ranks are given the same file. It has no name, so it disappears with the last of them."""
        os.ftruncate(descriptor, size * _native.Exchange.RANK_BYTES)
        self._size = size
        self._memory = torch.frombuffer(mmap.mmap(descriptor, 0), dtype=torch.uint8)
        self.native = _native.Exchange(self._memory.data_ptr(), rank, size)

    def gather(self, x: Tensor) -> list[Tensor]:
        """Every rank's x, in rank order."""
        x = x.contiguous()
        parts = x.new_empty((self._size, *x.shape))
        self.native.gather(x.data_ptr(), parts.data_ptr(), x.nbytes)
        return list(parts)
