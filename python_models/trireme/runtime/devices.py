"""Chooses a rank's device, and turns the errors of devices and drivers into a cause and a fix."""

import logging
import re

import torch

from trireme import host
from trireme.config.errors import LoadError
from trireme.config.options import ModelOptions

log = logging.getLogger(__name__)


def take_device(options: ModelOptions, rank: int, ranks: int) -> torch.device:
    """The GPU numbered `rank` among those in CUDA_VISIBLE_DEVICES, or the CPU. `ranks` counts this host's."""
    if not options.may_use_gpus:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        if host.has_gpu():
            log.warning("SLOW PATH: serving from the CPU. There is a GPU, but %s", _why_unusable())
        return torch.device("cpu")
    if ranks > (gpus := torch.cuda.device_count()):
        raise host.too_few_gpus(ranks, gpus)
    device = torch.device("cuda", rank)
    capability = torch.cuda.get_device_capability(device)
    name = torch.cuda.get_device_name(device)
    # The capabilities that torch was built for: sm_80 is (8, 0).
    built = [divmod(int(number), 10) for number in re.findall(r"_(\d+)", " ".join(torch.cuda.get_arch_list()))]
    described = f"GPU {rank} ({name}) has compute capability {capability[0]}.{capability[1]}"
    if built and capability < min(built):
        raise LoadError(
            f"{described}, and torch {torch.__version__} needs {min(built)[0]}.{min(built)[1]}. Install a torch that "
            "was built for it, use a newer card, or set CUDA_VISIBLE_DEVICES= to serve from the CPU."
        )
    if capability < (8, 0) and options.dtype == "bfloat16":
        raise LoadError(f"{described}, and bfloat16 needs 8.0. Use --dtype float16.")
    torch.cuda.set_device(device)
    return device


def _why_unusable() -> str:
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA. Install a CUDA build of torch."
    return (
        f"torch {torch.__version__} cannot use it. Check that nvidia-smi works and shows CUDA {torch.version.cuda} "
        "or newer; in Docker, pass --gpus all."
    )


def explain(error: BaseException) -> str | None:
    """The cause and the fix if the machine is at fault, as when memory runs out. None for any other error."""
    text = " ".join(str(error).split())
    if isinstance(error, MemoryError) or "DefaultCPUAllocator" in text or "Cannot allocate memory" in text:
        return f"Memory ran out ({text[:200] or 'MemoryError'}). {host.MORE_MEMORY}"
    if isinstance(error, torch.OutOfMemoryError) or "out of memory" in text or "ALLOC_FAILED" in text:
        return (
            f"The GPU ran out of memory ({'. '.join(text.split('. ')[:3])[:300]}). If another program shares it, stop "
            "that or lower --cuda-memory-fraction. Otherwise lower --max-batch-prefill-tokens, "
            "--max-total-tokens or --max-concurrent-requests, or use --quantize or more shards."
        )
    if "shared memory segment" in text or "/dev/shm/nccl" in text:
        return f"NCCL ran out of shared memory. {host.MORE_SHARED_MEMORY}"
    if type(error).__name__ == "OutOfResources":
        return f"A kernel needs more than this GPU has ({text[:150]}). Use a 16-bit --dtype, or --kernels reference."
    if "C compiler" in text or "Python.h" in text:
        return "The GPU kernels need a C compiler and Python's headers to start. Run: apt-get install gcc python3-dev"
    return None
