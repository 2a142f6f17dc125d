"""Captures decode steps as CUDA graphs, one for each of several batch sizes, and replays them."""

import gc
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from trireme.kernels.interface import Batch, Kernels
from trireme.models.inputs import Inputs

_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256, 320, 384, 448, 512)


def batch_sizes(flag: str | None, most: int) -> list[int]:
    """`flag` is --cuda-graphs. No size need be larger than the `most` sequences that can run."""
    sizes = sorted({int(size) for size in flag.split(",")} - {0}) if flag else _SIZES
    return sorted({min(size, most) for size in sizes})


@dataclass(frozen=True)
class _Graph:
    inputs: Inputs  # A graph always reads the same addresses, so each step's inputs are copied into these.
    replay: Callable[[], object]


class CudaGraphs:
    """On another device nothing is captured, and the same step simply runs again on the same buffers."""

    def __init__(self, decode: Callable[[Inputs], Tensor], kernels: Kernels, max_length: int) -> None:
        self._decode = decode
        self._device = kernels.device
        self._max_length = max_length
        self._table_width = max_length // kernels.block_size + 2
        self._graphs: dict[tuple[int, bool], _Graph] = {}  # By batch size, and by whether rows have adapters.
        self._logits: Tensor | None = None  # All graphs write into this.
        self._memory_pool = None

    def capture(self, example: Inputs) -> None:
        """Runs the example, and keeps its tensors as the buffers for its batch size. The largest must come first."""
        buffers = replace(example, batches=[self._widened(batch) for batch in example.batches])
        logits = self._decode(buffers)  # Kernels are compiled on first use, which a capture must not include.
        if self._logits is None:
            self._logits = torch.empty_like(logits)
        output = self._logits[: len(logits)]
        self._graphs[_key(example)] = _Graph(buffers, self._captured(lambda: output.copy_(self._decode(buffers))))

    def size_for(self, count: int) -> int:
        """The smallest captured batch size that holds so many sequences, or 0 if none does."""
        return min((size for size, _ in self._graphs if size >= count), default=0)

    def replay(self, inputs: Inputs) -> Tensor:
        """Returns a buffer whose first rows are the logits."""
        graph = self._graphs[_key(inputs)]
        for buffer, tensor in zip(_tensors(graph.inputs), _tensors(inputs), strict=True):
            buffer[..., : tensor.shape[-1]].copy_(tensor)  # The rest of a block table is never read.
        graph.replay()
        assert self._logits is not None
        return self._logits

    def _widened(self, batch: Batch) -> Batch:
        """With room for the longest sequence."""
        tables = F.pad(batch.block_tables, (0, self._table_width - batch.block_tables.shape[1]))
        return replace(batch, block_tables=tables, max_length=self._max_length)

    def _captured(self, step: Callable[[], object]) -> Callable[[], object]:
        if self._device.type != "cuda":
            return step
        gc.collect()  # Freeing an older graph in the middle of a capture would spoil it.
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread goes on asking the driver about its events meanwhile.
        with torch.cuda.graph(graph, pool=self._memory_pool, capture_error_mode="thread_local"):
            step()
        self._memory_pool = graph.pool()  # type: ignore[assignment]
        return graph.replay


def _key(inputs: Inputs) -> tuple[int, bool]:
    return len(inputs.ids), inputs.adapters is not None


def _tensors(inputs: Inputs) -> Iterator[Tensor]:
    for holder in (inputs, *inputs.batches):
        yield from (value for value in vars(holder).values() if isinstance(value, Tensor))
