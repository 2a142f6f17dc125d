"""Records the decoder's kernel calls once, to replay them in C++ at every step.

Each matrix product pushes Python's own code and data out of the processor's caches, so between
kernels the interpreter runs cold: a fifth of a small model's decode step.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor

from trireme.kernels import _native
from trireme.kernels.interface import Stack

if TYPE_CHECKING:
    from trireme.kernels.cpu import Cache, Matrix, Norm


@dataclass(eq=False)
class _Value:
    """Stands for an activation. It is no tensor, so a torch call on it fails and cannot go unrecorded."""

    width: int
    place: int = -1


_ABSENT = _Value(0)


class Program:
    def __init__(self, variant: _native.Variant, stack: Stack, width: int) -> None:
        self._stack = stack  # It keeps alive the weights and caches whose addresses are recorded.
        self._native = _native.Program(variant)
        self._calls: list[tuple[Callable[..., None], list[_Value], _Value]] = []
        self._input = _Value(width, place=0)
        stand_ins: Any = (self, self._input, None, None)
        self._output = cast(_Value, stack(*stand_ins))
        self._floats_per_row = self._place_values()
        self._workspace = torch.empty(0)
        for call, inputs, output in self._calls:
            call(*(value.place for value in (*inputs, output)))

    def run(self, x: Tensor, batch: _native.Batch) -> Tensor:
        rows = len(x)
        if len(self._workspace) < rows * self._floats_per_row:
            self._workspace = torch.empty(rows * self._floats_per_row)
        self._view(self._input, rows).copy_(x)
        self._native.run(self._workspace.data_ptr(), rows, batch)
        return self._view(self._output, rows).clone()

    def linear(self, x: _Value, matrix: "Matrix", residual: _Value | None = None) -> _Value:
        return self._add(partial(self._native.linear, matrix.native), [x, residual or _ABSENT], matrix.outputs)

    def norm(self, x: _Value, norm: "Norm") -> _Value:
        return self._add(partial(self._native.norm, norm.native), [x], x.width)

    def attention(self, qkv: _Value, _rotation: None, cache: "Cache", _batch: None, scale: float) -> _Value:
        call = partial(self._native.attention, cache.native, scale)
        return self._add(call, [qkv], cache.heads.query * cache.heads.dim)

    def _add(self, call: Callable[..., None], inputs: list[_Value], width: int) -> _Value:
        self._calls.append((call, inputs, output := _Value(width)))
        return output

    def _place_values(self) -> int:
        """A value takes over the place of an equally wide one that is no longer read."""
        last_read = {value: call for call, (_, inputs, _) in enumerate(self._calls) for value in inputs}
        free: dict[int, list[int]] = {}
        end = self._input.width
        for call, (_, inputs, output) in enumerate(self._calls):
            if free.get(output.width):
                output.place = free[output.width].pop()
            else:
                output.place = end + -end % _native.CHUNK
                end = output.place + output.width
            for value in set(inputs) - {_ABSENT, self._output}:
                if last_read[value] == call:
                    free.setdefault(value.width, []).append(value.place)
        return end

    def _view(self, value: _Value, rows: int) -> Tensor:
        return self._workspace[value.place * rows : (value.place + value.width) * rows].view(rows, -1)
