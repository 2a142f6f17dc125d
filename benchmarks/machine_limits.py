"""How fast this machine can read memory and multiply, at best, with as many threads as the kernels use."""

import time
from collections.abc import Callable

import torch

from trireme.host import available_cores
from trireme.kernels.memory import lazy_zeros


def bytes_per_second(size: int) -> float:
    """Over so many bytes on huge pages, in as many streams at once as suit the processor."""
    data = lazy_zeros((size // 65536, 16384), torch.float32, torch.device("cpu")).fill_(1)
    vector = torch.ones(16384)
    return data.nbytes / min(_best(data.sum), _best(lambda: data.sum(1)), _best(lambda: data @ vector))


def operations_per_second() -> float:
    """Multiplications and additions in a large matrix product, in the faster of float32 and bfloat16."""
    wide = torch.randn(1536, 1536)
    narrow = wide.bfloat16()
    seconds = _best(lambda: wide @ wide)
    if torch.cpu._is_avx512_bf16_supported():
        seconds = min(seconds, _best(lambda: narrow @ narrow))
    return 2 * len(wide) ** 3 / seconds


def _best(work: Callable[[], object]) -> float:
    torch.set_num_threads(available_cores())
    times = []
    for _ in range(15):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)
