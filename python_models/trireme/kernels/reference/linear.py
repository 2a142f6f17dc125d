"""Matrix products and embedding look-ups, in plain torch."""

from collections.abc import Callable, Sequence
from copy import copy
from typing import Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from trireme.kernels import operations as ops
from trireme.kernels.interface import Kernels
from trireme.kernels.packed import Packed
from trireme.kernels.reference.rows import own_copy, select_by_adapter

ACTIVATIONS: dict[ops.Activation, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "sigmoid": torch.sigmoid,
    "softplus": F.softplus,
}
_UNPACKED_ELEMENTS = 1 << 24  # A quantized matrix is dequantized so much at a time, to bound the copy's memory.


class Linear:
    """Serves both Linear and AdaptedLinear. The first is the second with one piece and only a bias as its delta."""

    def __init__(self, operation: ops.Linear | ops.AdaptedLinear, kernels: Kernels) -> None:
        self._kernels = kernels
        self.activation = operation.activation
        self.gated = operation.gated
        overflows = operation.overflows_float16 and kernels.dtype == torch.float16
        self._dtype = torch.float32 if overflows else kernels.dtype
        if isinstance(operation, ops.Linear):
            operation = ops.AdaptedLinear([operation.weight], [ops.LoraDelta(operation.bias)])
        self.pieces = [self._own_piece(piece) for piece in operation.pieces]
        self._set_deltas([self._own_delta(delta) for delta in operation.deltas])

    def __call__(self, x: Tensor, residual: Tensor | None = None, /) -> Tensor:
        x = x.to(self._dtype)
        if self._is_plain and isinstance(self.pieces[0], Tensor):
            y = F.linear(x, self.pieces[0], self.deltas[0].bias)
        else:
            products = [self._multiply(x, piece) for piece in self.pieces]
            sums = torch.cat(products, dim=1) if len(products) > 1 else products[0]
            y = self._add_deltas(x, sums)
        y = self._activate(y)
        return y if residual is None else y + residual

    def weight_rows(self, ids: Tensor) -> Tensor:
        [weight] = self.pieces
        return weight.rows(ids).to(self._dtype) if isinstance(weight, Packed) else F.embedding(ids, weight)

    def with_deltas(self, deltas: Sequence[ops.LoraDelta | None]) -> Self:
        """The base's tensors stay where they are, so a CUDA graph of a step without adapters stays right."""
        adapted = copy(self)
        adapted._set_deltas([self._own_delta(delta) if delta else self.deltas[0] for delta in deltas])
        return adapted

    def _set_deltas(self, deltas: list[ops.LoraDelta]) -> None:
        self.deltas = deltas
        self._is_plain = len(self.pieces) == len(deltas) == 1 and deltas[0].up is None

    def _multiply(self, x: Tensor, weight: Tensor | Packed) -> Tensor:
        if isinstance(weight, Tensor):
            return F.linear(x, weight)
        count = max(_UNPACKED_ELEMENTS // weight.inputs, 1)
        parts = (weight.rows(slice(start, start + count)) for start in range(0, len(weight), count))
        return torch.cat([F.linear(x, part.to(x.dtype)) for part in parts], dim=1)

    def _add_deltas(self, x: Tensor, sums: Tensor) -> Tensor:
        return select_by_adapter(self._kernels, self.deltas, lambda delta: _apply_delta(delta, x, sums))

    def _activate(self, y: Tensor) -> Tensor:
        activation = ACTIVATIONS[self.activation]
        if not self.gated:
            return activation(y)
        gate, up = y.chunk(2, dim=-1)
        return activation(gate) * up

    def _own_piece(self, piece: Tensor | Packed) -> Tensor | Packed:
        device = self._kernels.device
        return piece.to(device) if isinstance(piece, Packed) else own_copy(piece, self._dtype, device)

    def _own_delta(self, delta: ops.LoraDelta) -> ops.LoraDelta:
        def own(tensor: Tensor | None) -> Tensor | None:
            return None if tensor is None else own_copy(tensor, self._dtype, self._kernels.device)

        return ops.LoraDelta(own(delta.bias), own(delta.down), own(delta.up), own(delta.gain))


def kept_delta(operation: ops.KeptDelta, kernels: Kernels) -> ops.LoraDelta:
    """It stays on the host, as each WithDeltas lays all adapters' deltas out afresh on the device."""
    return operation.delta


def with_deltas(operation: ops.WithDeltas, kernels: Kernels) -> Linear:
    assert isinstance(operation.base, Linear), "the base is not a Linear of this back end"
    return operation.base.with_deltas(cast(Sequence[ops.LoraDelta | None], operation.deltas))


def _apply_delta(delta: ops.LoraDelta, x: Tensor, sums: Tensor) -> Tensor:
    y = sums if delta.gain is None else sums * delta.gain
    if delta.down is not None and delta.up is not None:
        y = y + F.linear(F.linear(x, delta.down), delta.up)
    return y if delta.bias is None else y + delta.bias


class Embedding:
    def __init__(self, operation: ops.Embedding, kernels: Kernels) -> None:
        self._kernels = kernels
        self._tables = [table for table in operation.tables if isinstance(table, Linear)]
        assert len(self._tables) == len(operation.tables), "a table is not a Linear of this back end"

    def __call__(self, ids: Tensor, /) -> Tensor:
        return select_by_adapter(self._kernels, self._tables, lambda table: table.weight_rows(ids))
