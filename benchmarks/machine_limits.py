"""Names this machine's processor, and measures how fast it can read memory and multiply, on all its cores.

Each limit is the best time of the best of several methods, so that a share of it is never flattered.
Other machines on the same host can slow most tries, so that method's median is given too.
"""

import ctypes
import os
import platform
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from statistics import median

import torch

from trireme.host import available_cores
from trireme.kernels.memory import lazy_zeros

_STREAMS = (1, 2, 4, 8)  # That a thread reads at once.
_PREFETCH_DISTANCES = (0, 1024, 4096)  # In bytes.
# Bytes for each thread are a multiple of this. Its odd factor keeps the streams out of each other's cache sets.
_READ_UNIT = 64 * max(_STREAMS) * 1021
_PRODUCTS = ((1024, 1536, 576), (1536, 1536, 1536))  # Rows, outputs and inputs.
_FIRST_TRIES = 3
_FURTHER_TRIES = 40


@dataclass(frozen=True, order=True)
class Rate:
    """Bytes or operations a second."""

    limit: float  # The best try.
    median: float


def processor() -> str:
    """As in "AMD EPYC (family 25, model 17), 2 cores". A virtual machine's name alone often hides the generation."""
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    fields = {name.strip(): value.strip() for name, _, value in lines}
    name = fields.get("model name", platform.machine())
    if "cpu family" in fields:
        name += f" (family {fields['cpu family']}, model {fields['model']})"
    return f"{name}, {available_cores()} cores"


def bytes_per_second(size: int) -> Rate:
    """Over about so many bytes on huge pages, in the number of streams and with the prefetching that suit best."""
    threads = available_cores()
    unit = _READ_UNIT * threads
    words = lazy_zeros((max(size // unit, 1) * unit // 8,), torch.int64, torch.device("cpu")).fill_(1)

    def read(streams: int, ahead: int, threads: int = threads) -> None:
        if _read_probe()(words.data_ptr(), words.nbytes, streams, ahead, threads) != len(words):
            raise RuntimeError("read_probe.c did not read every word once.")

    methods = [partial(read, streams, ahead) for streams in _STREAMS for ahead in _PREFETCH_DISTANCES]
    alone = partial(read, 1, max(_PREFETCH_DISTANCES), threads=1)  # On a shared host, one core can outrun two.
    return _rate(words.nbytes, [*methods, alone, words.view(torch.float32).sum])


def operations_per_second() -> Rate:
    """Multiplications and additions in a large matrix product, in the faster of float32 and bfloat16."""
    dtypes = [torch.float32]
    if torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported():
        dtypes.append(torch.bfloat16)
    rates = []
    for rows, outputs, inputs in _PRODUCTS:
        methods = []
        for dtype in dtypes:
            methods += _products(torch.randn(rows, inputs, dtype=dtype), torch.randn(outputs, inputs, dtype=dtype))
        rates.append(_rate(2 * rows * outputs * inputs, methods))
    return max(rates)


def _products(x: torch.Tensor, weight: torch.Tensor) -> list[Callable[[], object]]:
    """torch's own product, and oneDNN's on a weight that is packed beforehand."""
    methods: list[Callable[[], object]] = [partial(torch.mm, x, weight.T.contiguous())]
    if torch.backends.mkldnn.is_available():
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, len(x))
        methods.append(partial(torch.ops.mkldnn._linear_pointwise, x, packed, None, "none", [], ""))
    return methods


@cache
def _read_probe() -> Callable[[int, int, int, int, int], int]:
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("read_probe.c"), f"{folder}/read_probe.so"
        flags = ["-O3", "-march=native", "-fopenmp", "-shared", "-fPIC"]
        subprocess.run([os.environ.get("CC", "cc"), *flags, str(source), "-o", library], check=True)
        probe = ctypes.CDLL(library).read_in_parallel
    probe.argtypes = [ctypes.c_void_p, *[ctypes.c_size_t] * 4]
    probe.restype = ctypes.c_uint64
    return probe


def _rate(work: int, methods: list[Callable[[], object]]) -> Rate:
    """Tries each method a few times, and then the fastest one some more."""
    torch.set_num_threads(available_cores())
    shortest = {method: min(_times(method, _FIRST_TRIES)) for method in methods}
    fastest = min(shortest, key=shortest.__getitem__)
    further = _times(fastest, _FURTHER_TRIES)
    return Rate(work / min(shortest[fastest], *further), work / median(further))


def _times(work: Callable[[], object], tries: int) -> list[float]:
    times = []
    for _ in range(tries):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return times


if __name__ == "__main__":
    reads, products = bytes_per_second(1 << 28), operations_per_second()
    print(f"{processor()}: {reads.limit / 1e9:.1f} GB/s, {products.limit / 1e9:.0f} GFLOP/s")
