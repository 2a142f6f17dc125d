"""Asynchronous copies between the host and a device."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor


def upload(values: ArrayLike, device: torch.device, dtype: type = np.int64) -> Tensor:
    """Starts a copy to the device. torch keeps the pinned copy alive until the device has read it."""
    tensor = torch.from_numpy(np.asarray(values, dtype))
    if device.type == "cpu":
        return tensor
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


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
