"""Asynchronous copies between the host and a device."""

import struct
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

_ALIGNMENT = 16  # The Triton language compiles a kernel again for a pointer that is not a multiple of this.
_STRUCT_CODES = {torch.int64: "q", torch.int32: "i"}


def upload(values: ArrayLike, device: torch.device, dtype: type = np.int64) -> Tensor:
    """Starts a copy to the device. torch keeps the pinned copy alive until the device has read it."""
    tensor = torch.from_numpy(np.asarray(values, dtype))
    if device.type == "cpu":
        return tensor
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


class IntegerBuffers:
    """Flat tensors that share one allocation on the device, so that one copy fills them all."""

    def __init__(self, sizes: Sequence[tuple[int, torch.dtype]], device: torch.device) -> None:
        """Takes each tensor's length and dtype."""
        codes = "="
        starts = []
        for length, dtype in sizes:
            starts.append(struct.calcsize(codes))
            codes += f"{length}{_STRUCT_CODES[dtype]}{-length * dtype.itemsize % _ALIGNMENT}x"
        self._format = struct.Struct(codes)
        self._host = torch.empty(self._format.size, dtype=torch.uint8)
        self._host_bytes = self._host.numpy().data
        self._bytes = self._host if device.type == "cpu" else torch.empty_like(self._host, device=device)
        self.tensors = [
            self._bytes[start : start + length * dtype.itemsize].view(dtype)
            for start, (length, dtype) in zip(starts, sizes, strict=True)
        ]

    def write(self, values: Sequence[int]) -> None:
        """Takes the values of all the tensors, end to end. Work that is already queued still sees the old ones."""
        self._format.pack_into(self._host_bytes, 0, *values)
        if self._bytes is not self._host:
            self._bytes.copy_(self._host.pin_memory() if self._bytes.is_cuda else self._host, non_blocking=True)


def download(tensor: Tensor) -> Callable[[], list[float]]:
    """Starts copying a flat tensor to the host, and returns a function that waits for it."""
    if not tensor.is_cuda:
        return tensor.tolist
    host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    done = torch.cuda.Event()
    host.copy_(tensor, non_blocking=True)
    done.record()

    def wait() -> list[float]:
        done.synchronize()
        return host.tolist()

    return wait
