"""Lays matrices out in the panels that the C++ kernels read."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from trireme.kernels import _native
from trireme.kernels.cpu.program import Handle, address
from trireme.kernels.memory import lazy_zeros
from trireme.kernels.packed import Packed

_ARENA_BYTES = 64 << 20
_PACKING_ROWS = 1024  # A matrix is converted this many rows at a time, to bound the copies' memory.
_UNQUANTIZED = _native.Quantization(0, 0, 0, 0, 0, 0, 0, 0, 0, False)


class Packer:
    def __init__(self, variant: _native.Variant, dtype: torch.dtype) -> None:
        self._lanes, self._dtype = variant.lanes, dtype
        self._rounds_inputs = dtype != torch.float32 and _native.has_integer_dots(variant)
        self._arena = torch.empty(0, dtype=torch.uint8)

    def pack(self, weight: Tensor | Packed, bias: Tensor | None, activation: str, gated: bool) -> Handle:
        outputs = len(weight) // (2 if gated else 1)
        order, function = self._order(outputs, gated), _native.Activation[activation]
        if isinstance(weight, Tensor):
            inputs, dtype, quantization, kept = weight.shape[1], self._dtype, _UNQUANTIZED, []
            panels = self._panels(weight, order, dtype, _native.CHUNK, paired=dtype == torch.bfloat16)
        else:
            inputs, dtype = weight.inputs, weight.scales.dtype
            panels = self._panels(weight.codes.view(torch.int32), order, torch.int32)
            kept = [None if x is None else self._panels(x, order, dtype) for x in (weight.scales, weight.zeros)]
            kept += [weight.run_groups, weight.columns, weight.book, weight.factors]
            sizes = weight.bits, len(weight.run_groups), weight.scales.shape[1]
            quantization = _native.Quantization(
                *sizes, *map(address, kept), self._rounds_inputs and weight.book is None
            )
        bias = None if bias is None else widen(bias)[order]
        native = _native.Linear(
            panels.data_ptr(), address(bias), native_dtype(dtype), inputs, outputs, function, gated, quantization
        )
        return Handle(native, outputs, (panels, bias, kept))

    def _panels(
        self, matrix: Tensor, order: Tensor, dtype: torch.dtype, multiple: int = 1, paired: bool = False
    ) -> Tensor:
        """[panels, columns, panel width]. If paired, two neighbouring columns share 32 bits."""
        width, depth = 2 * self._lanes, round_up(matrix.shape[1], multiple)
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
        """Weights are laid end to end in large mappings, which the kernel can back with huge pages."""
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._arena):
            self._arena = lazy_zeros((max(_ARENA_BYTES, size),), torch.uint8, torch.device("cpu"))
        taken, self._arena = self._arena[:size], self._arena[round_up(size, 64) :]
        return taken.view(dtype).view(shape)


def native_dtype(dtype: torch.dtype) -> _native.Dtype:
    return _native.Dtype[str(dtype).removeprefix("torch.")]


def widen(tensor: Tensor) -> Tensor:
    """Norms and biases are small, so they keep the checkpoint's precision."""
    return tensor.to(torch.float32, copy=True).contiguous()


def round_up(count: int, multiple: int) -> int:
    return count + -count % multiple
