"""Decode steps over buffers that never move, so that a GPU can replay them as CUDA graphs."""

import gc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trireme.kernels.interface import Kernels
from trireme.models.inputs import Inputs

_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256, 320, 384, 448, 512)


def batch_sizes(flag: str | None, most: int) -> list[int]:
    """`flag` is --cuda-graphs. Of the sizes that hold `most` sequences, only the smallest is needed."""
    sizes = sorted({int(size) for size in flag.split(",")} - {0}) if flag else _SIZES
    return sorted({min(size, most) for size in sizes})


class Replays:
    def __init__(self, compute: Callable[[Sequence[Inputs]], Tensor], kernels: Kernels, max_length: int) -> None:
        self._compute, self._device = compute, kernels.device
        self._max_length, self._table_width = max_length, max_length // kernels.block_size + 2
        self._steps: dict[tuple[int, bool], tuple[list[Inputs], Callable[[], Any]]] = {}
        self._logits: Tensor | None = None
        self._pool = None

    def add(self, example: Sequence[Inputs]) -> None:
        """Runs the example, and keeps its tensors as the buffers for its size. The largest must come first."""
        buffers = [self._widened(inputs) for inputs in example]
        logits = self._compute(buffers)  # Kernels are compiled on first use, which a graph cannot hold.
        self._logits = torch.empty_like(logits) if self._logits is None else self._logits
        output = self._logits[: len(logits)]
        self._steps[_key(example)] = buffers, self._capture(lambda: output.copy_(self._compute(buffers)))

    def size_for(self, count: int) -> int:
        """0 if none is large enough."""
        return min((size for size, _ in self._steps if size >= count), default=0)

    def __call__(self, inputs: Sequence[Inputs]) -> Tensor:
        buffers, replay = self._steps[_key(inputs)]
        for buffer, tensor in zip(_tensors(buffers), _tensors(inputs), strict=True):
            buffer[..., : tensor.shape[-1]].copy_(tensor)  # The rest of a block table is never read.
        replay()
        assert self._logits is not None
        return self._logits

    def _widened(self, inputs: Inputs) -> Inputs:
        tables = F.pad(inputs.batch.block_tables, (0, self._table_width - inputs.batch.block_tables.shape[1]))
        return replace(inputs, batch=replace(inputs.batch, block_tables=tables, max_length=self._max_length))

    def _capture(self, step: Callable[[], Any]) -> Callable[[], Any]:
        if self._device.type != "cuda":
            return step
        gc.collect()  # Freeing an older graph in the middle of a capture would spoil it.
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread goes on asking the driver about its events meanwhile.
        with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
            step()
        self._pool = graph.pool()  # type: ignore[assignment]
        return graph.replay


def _key(inputs: Sequence[Inputs]) -> tuple[int, bool]:
    return len(inputs[0].ids), inputs[0].batch.adapters is not None


def _tensors(all_inputs: Sequence[Inputs]) -> Iterator[Tensor]:
    for inputs in all_inputs:
        yield from (value for value in (*vars(inputs).values(), *vars(inputs.batch).values()) if torch.is_tensor(value))
