"""Picks the fastest back end that can run here, and warns if that is plain torch."""

import logging
import os
from importlib.util import find_spec

import torch

from trireme.config.errors import LoadError
from trireme.config.options import ModelOptions
from trireme.kernels.interface import Kernels
from trireme.kernels.reference.kernels import ReferenceKernels

log = logging.getLogger(__name__)


def choose_kernels(options: ModelOptions, device: torch.device, dtype: torch.dtype, threads: int) -> Kernels:
    choice = options.kernels
    for_gpu = choice == "cuda" or device.type == "cuda"
    insists = options.attention in ("flash-attn", "triton")  # On an attention that only the GPU kernels have.
    if insists and (choice == "reference" or not for_gpu):
        raise LoadError(f"--attention {options.attention} is for the GPU kernels, and these are not. Drop the flag.")
    if choice == "reference":
        return ReferenceKernels(device, dtype)
    if for_gpu:
        if not (obstacle := _gpu_obstacle(device)):
            from trireme.kernels.cuda.kernels import CudaKernels

            return CudaKernels(device, dtype, options.attention)
    else:
        try:
            from trireme.kernels.cpu.kernels import VARIANTS, CpuKernels
        except ImportError:
            obstacle = (
                "Trireme was installed without its CPU kernels. Install a C++ compiler and Python's headers "
                "(on Debian or Ubuntu: apt-get install g++ python3-dev), then reinstall Trireme."
            )
        else:
            if choice == "auto" or choice in VARIANTS:
                return CpuKernels(next(iter(VARIANTS)) if choice == "auto" else choice, dtype, threads)
            obstacle = f"This processor and build offer only {', '.join(VARIANTS)}."
    if choice != "auto" or insists:
        raise LoadError(
            f"Cannot use {f'--attention {options.attention}' if insists else f'--kernels {choice}'}. {obstacle}"
        )
    log.warning("SLOW PATH: running on plain torch, several times slower than it could. %s", obstacle)
    return ReferenceKernels(device, dtype)


def _gpu_obstacle(device: torch.device) -> str | None:
    if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        return "torch sees no GPU. Drop the flag, or set TRITON_INTERPRET=1 to rehearse the GPU kernels on the CPU."
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        return "The GPU kernels need compute capability 8.0: use an Ampere or newer card."
    if not find_spec("triton"):
        return "The GPU kernels need the Triton language, which comes with torch's CUDA builds. Run: pip install triton"
    return None
