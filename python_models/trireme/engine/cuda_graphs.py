"""Captures steps as CUDA graphs, one for each of several sizes, and replays them.

A decode step's graph ends in the logits. Any other step's ends in the hidden states, as only some rows need logits.
"""

import gc
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from trireme.models.inputs import InputBuffers, Inputs

_BATCH_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256, 320, 384, 448, 512)
# A step of more tokens than these keeps the GPU busy for longer than Python takes to launch its kernels.
_TOKEN_COUNTS = (8, 16, 32, 64, 96, 128, 192, 256, 320, 384, 448, 512, 640, 768, 896, 1024)


def batch_sizes(flag: str | None, most: int) -> list[int]:
    """For decode steps. `flag` is --cuda-graphs. No size need be larger than the `most` sequences that can run."""
    sizes = sorted({int(size) for size in flag.split(",")} - {0}) if flag else _BATCH_SIZES
    return sorted({min(size, most) for size in sizes})


def token_counts(flag: str | None, most: int) -> list[int]:
    """For mixed and speculative steps, which have `most` tokens. The flag bounds them at twice its largest size."""
    if flag:
        most = min(most, 2 * max(map(int, flag.split(","))))
    return sorted({min(count, most) for count in _TOKEN_COUNTS} - {0, 1})


@dataclass(frozen=True)
class Graph:
    buffers: InputBuffers  # A graph always reads the same addresses, so each step's inputs are written into these.
    output: Tensor
    launch: Callable[[], object]

    def replay(self) -> Tensor:
        """The next replay of any graph of its kind overwrites the result."""
        self.launch()
        return self.output


class MemoryPool:
    """Where graphs keep their activations. Only one runs at a time, so they share it."""

    def __init__(self, device: torch.device) -> None:
        self._handle = torch.cuda.graph_pool_handle() if device.type == "cuda" else None

    def capture(self, step: Callable[[], object]) -> Callable[[], object]:
        """On another device nothing is captured, and the same step simply runs again on the same buffers."""
        if self._handle is None:
            return step
        gc.collect()  # Freeing an older graph in the middle of a capture would spoil it.
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread goes on asking the driver about its events meanwhile.
        with torch.cuda.graph(graph, pool=self._handle, capture_error_mode="thread_local"):
            step()
        return graph.replay


class CudaGraphs:
    """The graphs of one function, for steps of several numbers of tokens."""

    def __init__(self, compute: Callable[[Inputs], Tensor], pool: MemoryPool, max_length: int) -> None:
        self._compute = compute
        self._pool = pool
        self._max_length = max_length
        self._sizes: Sequence[int] = ()
        self._graphs: dict[tuple[int, bool], Graph] = {}  # By tokens, and by whether rows have adapters.
        self._output: Tensor | None = None  # All of them write into this.

    def capture(self, buffers: InputBuffers, example: Inputs) -> None:
        """Runs the example, which lies in the buffers and has the longest chunk. The largest size must come first."""
        inputs = replace(example, batches=[replace(batch, max_length=self._max_length) for batch in example.batches])
        result = self._compute(inputs)  # Kernels are compiled on first use, which a capture must not include.
        if self._output is None:
            self._output = torch.empty_like(result)
        output = self._output[: len(result)]
        launch = self._pool.capture(lambda: output.copy_(self._compute(inputs)))
        self._graphs[buffers.shape.tokens, buffers.shape.has_adapters] = Graph(buffers, output, launch)
        self._sizes = sorted({*self._sizes, buffers.shape.tokens})

    def size_for(self, tokens: int) -> int | None:
        """The smallest size that holds so many tokens."""
        index = bisect_left(self._sizes, tokens)
        return self._sizes[index] if index < len(self._sizes) else None

    def find(self, size: int, has_adapters: bool) -> Graph | None:
        return self._graphs.get((size, has_adapters))

    def drop_adapted(self) -> None:
        """Those for rows with adapters hold the addresses of the adapters' weights."""
        self._graphs = {key: graph for key, graph in self._graphs.items() if not graph.buffers.shape.has_adapters}
