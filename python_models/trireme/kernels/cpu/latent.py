"""Turns the operations of latent attention into the operands of their C++ structs."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch.nn.functional as F

from trireme.kernels import _native
from trireme.kernels import latent as ops
from trireme.kernels.cpu.native import CpuKernel, float32_copy, native_dtype

if TYPE_CHECKING:
    from trireme.kernels.cpu.kernels import CpuKernels


def headwise_linear(operation: ops.HeadwiseLinear, cpu: CpuKernels) -> CpuKernel:
    heads, outputs, inputs = operation.weight.shape
    padding = -outputs % (2 * _native.CHUNK)  # So that each head fills whole panels of any variant.
    stacked = F.pad(operation.weight, (0, 0, 0, padding)).flatten(0, 1)
    return cpu.native(
        "HeadwiseLinear",
        operation.output_width,
        weight=cpu.packer.pack(stacked, bias=None, gated=False).weight,
        dtype=native_dtype(cpu.dtype),
        heads=heads,
        inputs=inputs,
        outputs=outputs,
        padded_outputs=outputs + padding,
    )


def latent_attention(operation: ops.LatentAttention, cpu: CpuKernels) -> CpuKernel:
    settings = operation.settings
    return cpu.native(
        "LatentAttention",
        operation.output_width,
        blocks=operation.cache,
        block_stride=operation.cache.stride(0),
        width=operation.cache.shape[2],
        dtype=native_dtype(cpu.dtype),
        norm=float32_copy(operation.norm),
        heads=settings.heads,
        latent_size=settings.latent_size,
        rope_size=settings.rope_size,
        scale=settings.scale,
        norm_eps=settings.norm_eps,
        interleaved=settings.interleaved,
        scaling_beta=settings.query_scaling.beta,
        scaling_period=settings.query_scaling.period,
        scaling_offset=settings.query_scaling.offset,
    )


def indexer(operation: ops.Indexer, cpu: CpuKernels) -> CpuKernel:
    return cpu.native(
        "Indexer",
        operation.output_width,
        blocks=operation.cache,
        block_stride=operation.cache.stride(0),
        width=operation.cache.shape[2],
        dtype=native_dtype(cpu.dtype),
        heads=operation.heads,
        top_k=operation.top_k,
        interleaved=operation.interleaved,
    )
