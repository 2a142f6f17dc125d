"""Picks the fastest kernels that can run here, and says so when they are the slow ones."""

import logging

import torch

from trireme.errors import LoadError
from trireme.kernels.interface import Kernels
from trireme.kernels.reference import ReferenceKernels

log = logging.getLogger(__name__)


def choose_kernels(choice: str, device: torch.device, dtype: torch.dtype, threads: int) -> Kernels:
    """`choice` is the --kernels flag."""
    if choice == "reference":
        return ReferenceKernels(device, dtype)
    if device.type == "cuda":
        obstacle = _flash_attn_obstacle(device, dtype)
        if obstacle is None:
            from trireme.kernels.cuda import CudaKernels

            return CudaKernels(device, dtype)
    else:
        try:
            from trireme.kernels.cpu import VARIANTS, CpuKernels
        except ImportError:
            obstacle = (
                "Trireme was installed without its CPU kernels. Install a C++ compiler and Python's headers "
                "(on Debian or Ubuntu: apt-get install g++ python3-dev), then reinstall Trireme."
            )
        else:
            if choice == "auto" or choice in VARIANTS:
                return CpuKernels(next(iter(VARIANTS)) if choice == "auto" else choice, dtype, threads)
            obstacle = f"This processor and build offer only {', '.join(VARIANTS)}."
    if choice != "auto":
        raise LoadError(f"Cannot use --kernels {choice}. {obstacle}")
    log.warning("SLOW PATH: running on plain torch, several times slower than it could. %s", obstacle)
    return ReferenceKernels(device, dtype)


def _flash_attn_obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    if dtype == torch.float32:
        return "flash-attn does not compute in float32. Use --dtype bfloat16 or float16."
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "flash-attn needs an Ampere or newer GPU."
    try:
        import flash_attn  # noqa: F401
    except ImportError as error:
        return f"flash-attn cannot be imported ({error}). Run: pip install --no-build-isolation flash-attn"
    return None
