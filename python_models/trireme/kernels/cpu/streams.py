"""Turns the operations of residual streams, and of the n-grams that feed them, into the operands of C++ structs."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trireme.kernels import streams as ops
from trireme.kernels.cpu.native import CpuKernel, native_dtype
from trireme.kernels.ngrams import NGramEmbedding

if TYPE_CHECKING:
    from trireme.kernels.cpu.kernels import CpuKernels


def sum_streams(operation: ops.SumStreams, cpu: CpuKernels) -> CpuKernel:
    return cpu.native("SumStreams", operation.output_width, **vars(operation))


def spread_over_streams(operation: ops.SpreadOverStreams, cpu: CpuKernels) -> CpuKernel:
    return cpu.native("SpreadOverStreams", operation.output_width, **vars(operation))


def stream_gates(operation: ops.StreamGates, cpu: CpuKernels) -> CpuKernel:
    return cpu.native("StreamGates", operation.output_width, **vars(operation))


def ngram_embedding(operation: NGramEmbedding, cpu: CpuKernels) -> CpuKernel:
    rows, width = operation.table.values.shape
    return cpu.native(
        "NGramEmbedding",
        operation.output_width,
        **vars(operation.table),
        dtype=native_dtype(cpu.dtype),
        rows=rows,
        width=width,
        first_row=operation.first_row,
        multipliers=operation.multipliers.contiguous(),
        sizes=operation.sizes.contiguous(),
        offsets=operation.offsets.contiguous(),
        heads=len(operation.sizes),
        separator=operation.separator,
    )
