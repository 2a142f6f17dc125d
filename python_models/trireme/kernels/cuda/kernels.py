"""The kernels for NVIDIA GPUs: cuBLAS for dense products, and ours in the Triton language for the rest."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trireme.config.errors import LoadError
from trireme.kernels.cuda import attention, flash, mamba, matmul, rows
from trireme.kernels.interface import Attention, Batch, Ranks, Recorded, Stack
from trireme.kernels.packed import Packed
from trireme.kernels.reference.kernels import Norm, PagedAttention, ReferenceKernels

log = logging.getLogger(__name__)

_FLASH_DECODE_CONTEXT = 8192


class CudaKernels(ReferenceKernels):
    queued = True
    convolve, scan = staticmethod(mamba.convolve), staticmethod(mamba.scan)

    def __init__(self, device: torch.device, dtype: torch.dtype, choice: str = "auto") -> None:
        """`choice` is the --attention flag."""
        super().__init__(device, dtype)
        self.description = "CUDA" if device.type == "cuda" else "CUDA, in the Triton language's interpreter"
        self._choice, self._told = choice, set[str]()
        self._not_flash = flash.obstacle(dtype) if choice in ("auto", "flash-attn") else f"--attention is {choice}"
        if not self._not_flash:
            self.block_size = flash.PAGE

    def prepare_attention(self, attention: Attention, cache: Tensor) -> PagedAttention:
        obstacle = self._not_flash or flash.layer_obstacle(attention)
        if obstacle and self._choice == "flash-attn":
            raise LoadError(f"Cannot use --attention flash-attn: {obstacle}. Drop the flag, or use --attention triton.")
        own = "plain torch" if self._choice == "reference" else "Trireme's Triton-language kernel"
        text = f"{own}, as {obstacle}" if obstacle else "flash-attn, as it is installed and applies"
        if attention.heads.query and text not in self._told:
            self._told.add(text)
            log.info("Attention: %s", text)
        return super().prepare_attention(attention, cache)

    def record(self, stack: Stack, width: int) -> Recorded:
        return lambda x, batches: _settled(stack(_Deferring(self.on(batches[0].adapters)), x, batches))

    def _multiply(self, x: Tensor, weight: Tensor | Packed) -> Tensor:
        return matmul.multiply(x, weight) if isinstance(weight, Packed) else super()._multiply(x, weight)

    def _activate(self, y: Tensor, activation: str, gated: bool) -> Tensor:
        return y if activation == "none" and not gated else rows.activate(y, activation, gated)

    def _norm(self, x: Tensor, norm: Norm, residual: Tensor | None) -> Tensor:
        return rows.add_and_norm(x, None, norm, residual)[1]

    def _rotate_and_cache(self, qkv: Tensor, attention: PagedAttention, batch: Batch) -> Tensor:
        return rows.rotate_and_cache(qkv, attention, batch)

    def _attend(self, q: Tensor, paged: PagedAttention, batch: Batch) -> Tensor:
        if self._choice == "reference":
            return super()._attend(q, paged, batch)
        # flash-attn splits a decode step's keys by the block table's width, which a graph pads to the whole context.
        padded = self._choice == "auto" and batch.max_query == 1 and batch.max_length > _FLASH_DECODE_CONTEXT
        own = padded or self._not_flash or flash.layer_obstacle(paged.settings)
        return attention.attend(q, paged, batch) if own else flash.attend(q, paged, batch)


@dataclass
class _Sum:
    """An addition to the residual stream that the next norm will make on its way."""

    value: Tensor
    owed: Tensor | None


def _settled(x: Any) -> Any:
    if not isinstance(x, _Sum):
        return x
    if x.owed is not None:
        x.value, x.owed = x.value + x.owed, None
    return x.value


class _Deferring:
    """The operations inside a stack, where nothing else looks at an activation."""

    def __init__(self, kernels: CudaKernels) -> None:
        self._k = kernels
        self.attention, self.convolve, self.scan = kernels.attention, kernels.convolve, kernels.scan

    def linear(self, x: Any, matrix: Any, residual: Any = None) -> Any:
        y = self._k.linear(_settled(x), matrix)
        return y if residual is None else _Sum(y, _settled(residual))

    def sum(self, x: Any, ranks: Ranks, residual: Any = None) -> Any:
        y = ranks.sum(_settled(x))
        return y if residual is None else _Sum(y, _settled(residual))

    def norm(self, x: Any, norm: Norm | list[Norm], residual: Any = None) -> Tensor:
        if not isinstance(x, _Sum) or isinstance(norm, Sequence):
            return self._k.norm(_settled(x), norm, _settled(residual))
        after = _settled(residual)
        (x.value, y), x.owed = rows.add_and_norm(x.value, x.owed, norm, after), None
        return y
