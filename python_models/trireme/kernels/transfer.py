"""Copies between the host and a device that wait for nothing that the device is still doing."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor


def upload(values: Any, device: torch.device, dtype: type = np.int64) -> Tensor:
    """torch keeps the pinned copy alive until the device has read it."""
    tensor = torch.from_numpy(np.asarray(values, dtype))
    if device.type == "cpu":
        return tensor
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def download(tensor: Tensor) -> Callable[[], list[Any]]:
    """Starts the copy, and returns a function that waits for it."""
    if not tensor.is_cuda:
        return tensor.tolist
    host, done = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True), torch.cuda.Event()
    host.copy_(tensor, non_blocking=True)
    done.record()

    def wait() -> list[Any]:
        done.synchronize()
        return host.tolist()

    return wait
