"""Lays matrices out in the panels that the C++ kernels read: see csrc/matrix.h."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from trireme.checkpoint.quantized.packing import E2M1
from trireme.kernels import _native
from trireme.kernels.memory import lazy_zeros
from trireme.kernels.packed import Packed

_ARENA_BYTES = 64 << 20
_PACKING_ROWS = 1024  # A matrix is converted this many rows at a time, to bound the copies' memory.
# The enum Byte in csrc/matrix.h.
_BYTE_TYPES = {torch.int8: 1, torch.float8_e4m3fn: 2, torch.float8_e5m2: 3, torch.float8_e8m0fnu: 4}


@dataclass(frozen=True)
class Quantization:
    """The fields of the struct of this name in csrc/matrix.h. The defaults mean an unquantized matrix."""

    bits: int = 0
    runs: int = 0
    spans: int = 0
    groups: int = 0
    super_group_count: int = 0
    float_type: int = 0
    scale_type: int = 0
    scales: Tensor | None = None
    zeros: Tensor | None = None
    minimums: Tensor | None = None
    super_scales: Tensor | None = None
    super_minimums: Tensor | None = None
    super_groups: Tensor | None = None
    run_groups: Tensor | None = None
    columns: Tensor | None = None
    book: Tensor | None = None
    factors: Tensor | None = None
    integer: bool = False


@dataclass(frozen=True)
class Panels:
    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype  # Of the weight, or of its scales if it is quantized and they are wider than a byte.
    inputs: int
    quantization: Quantization


class Packer:
    def __init__(self, variant: _native.Variant, dtype: torch.dtype) -> None:
        self._lanes = variant.lanes
        self._dtype = dtype
        self._rounds_inputs = dtype != torch.float32 and _native.has_integer_dots(variant)
        self._arena = torch.empty(0, dtype=torch.uint8)

    def pack(self, weight: Tensor | Packed, bias: Tensor | None, gated: bool) -> Panels:
        order = self._order(len(weight) // (2 if gated else 1), gated)
        bias = None if bias is None else bias.float()[order]
        if isinstance(weight, Tensor):
            panels = self._panels(weight, order, self._dtype, _native.CHUNK, paired=self._dtype == torch.bfloat16)
            return Panels(panels, bias, self._dtype, weight.shape[1], Quantization())
        codes = weight.codes if weight.float_type else weight.codes.view(torch.int32)
        panels = self._panels(codes, order, codes.dtype)
        dtype = torch.float32 if weight.scales.dtype in _BYTE_TYPES else weight.scales.dtype
        return Panels(panels, bias, dtype, weight.inputs, self._quantization(weight, order))

    def _quantization(self, weight: Packed, order: Tensor) -> Quantization:
        def in_panels(tensor: Tensor | None, dtype: torch.dtype = weight.scales.dtype) -> Tensor | None:
            return None if tensor is None else self._panels(tensor, order, dtype)

        # Twice an E2M1 float is an integer.
        has_integer_levels = weight.float_type is None and (weight.book is None or weight.book.equal(E2M1))
        runs, spans = weight.run_groups.shape
        return Quantization(
            bits=weight.bits,
            runs=runs,
            spans=spans,
            groups=weight.scales.shape[1],
            super_group_count=0 if weight.super_scales is None else weight.super_scales.shape[1],
            float_type=_BYTE_TYPES[weight.float_type] if weight.float_type else 0,
            scale_type=_BYTE_TYPES.get(weight.scales.dtype, 0),
            scales=in_panels(weight.scales),
            zeros=in_panels(weight.zeros),
            minimums=in_panels(weight.minimums),
            super_scales=in_panels(weight.super_scales, torch.float32),
            super_minimums=in_panels(weight.super_minimums, torch.float32),
            super_groups=weight.super_groups,
            run_groups=weight.run_groups,
            columns=weight.columns,
            book=weight.book,
            factors=weight.factors,
            integer=self._rounds_inputs and has_integer_levels,
        )

    def _panels(
        self, matrix: Tensor, order: Tensor, dtype: torch.dtype, multiple: int = 1, paired: bool = False
    ) -> Tensor:
        """[panels, columns, panel width]. If paired, two neighbouring columns share 32 bits."""
        width = 2 * self._lanes
        depth = round_up(matrix.shape[1], multiple)
        panels = self._allocate((len(order) // width, depth // (1 + paired), width), torch.int32 if paired else dtype)
        for rows, target in zip(order.split(_PACKING_ROWS), panels.split(_PACKING_ROWS // width), strict=True):
            part = matrix.index_select(0, rows).to(dtype)
            part = (F.pad(part, (0, depth - part.shape[1])) if depth > part.shape[1] else part).contiguous()
            target.copy_(part.view(target.dtype).unflatten(0, (-1, width)).transpose(1, 2))
        return panels

    def _order(self, outputs: int, gated: bool) -> Tensor:
        """The row of the weight for each column of the panels. The last output also fills the padding."""
        lanes = self._lanes
        order = torch.arange(round_up(outputs, lanes if gated else 2 * lanes)).clamp(max=outputs - 1).view(-1, lanes)
        return (torch.stack([order, order + outputs], dim=1) if gated else order).flatten()

    def _allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Weights are laid end to end in large mappings, which the operating system can back with huge pages."""
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._arena):
            self._arena = lazy_zeros((max(_ARENA_BYTES, size),), torch.uint8, torch.device("cpu"))
        taken = self._arena[:size]
        self._arena = self._arena[round_up(size, 64) :]
        return taken.view(dtype).view(shape)


def round_up(count: int, multiple: int) -> int:
    return count + -count % multiple
