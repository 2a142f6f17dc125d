"""Turns the indexer over groups of keys into the operands of its C++ struct."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trireme.kernels.cpu.native import CpuKernel, float32_copy, native_dtype
from trireme.kernels.sparse import GroupIndexer

if TYPE_CHECKING:
    from trireme.kernels.cpu.kernels import CpuKernels


def group_indexer(operation: GroupIndexer, cpu: CpuKernels) -> CpuKernel:
    return cpu.native(
        "GroupIndexer",
        operation.output_width,
        **vars(operation.cache),
        block_stride=operation.cache.keys.stride(0),
        dtype=native_dtype(cpu.dtype),
        heads=operation.heads,
        head_dim=len(operation.norm),
        top_k=operation.top_k,
        group_size=operation.group_size,
        norm=float32_copy(operation.norm),
        norm_eps=operation.norm_eps,
    )
