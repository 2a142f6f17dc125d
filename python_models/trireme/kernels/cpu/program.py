"""Calls the C++ kernels: one at a time, or a whole stack recorded once and replayed at every step.

Each matrix product pushes Python's own code and data out of the processor's caches, so between
kernels the interpreter runs cold: a fifth of a small model's decode step.
"""

import copy
import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Self

import torch
from torch import Tensor

from trireme.kernels import _native
from trireme.kernels.interface import Batch, Ranks, Stack

_MOST_BATCHES = 4


@dataclass(frozen=True)
class Handle:
    """A prepared weight or cache."""

    native: Any
    outputs: int  # The width of what an operation on it returns.
    tensors: tuple[Any, ...]  # Kept alive, as `native` holds their addresses.


class NativeOperations:
    """Each operation as the name of a method of _native.Program, and that method's arguments."""

    def __init__(self, variant: _native.Variant) -> None:
        self._variant = variant

    def linear(self, x: Any, matrix: Handle | list[Handle], residual: Any = None) -> Any:
        return self._row_by_row("linear", matrix, x, residual)

    def norm(self, x: Any, norm: Handle | list[Handle], residual: Any = None) -> Any:
        return self._row_by_row("norm", norm, x, residual)

    def sum(self, x: Any, ranks: Ranks, residual: Any = None) -> Any:
        if not ranks.exchange:
            return self._network_sum(x, ranks, residual)
        return self._call("sum", Handle(ranks.exchange.native, x.shape[1], ()), [x, residual], None, x.shape[1])

    def attention(self, qkv: Any, attention: Handle, batch: Any) -> Any:
        return self._call("attention", attention, [qkv], batch)

    def convolve(self, x: Any, mixer: Handle, batch: Any) -> Any:
        return self._call("convolve", mixer, [x], batch)

    def scan(self, x: Any, step: Any, selection: Any, gate: Any, mixer: Handle, batch: Any) -> Any:
        return self._call("scan", mixer, [x, step, selection, gate], batch, selection.shape[1])

    def _row_by_row(self, name: str, handles: Handle | list[Handle], x: Any, residual: Any) -> Any:
        if isinstance(handles, Handle):
            return self._call(name, handles, [x, residual])
        programs, outputs = [_native.Program(self._variant) for _ in handles], handles[0].outputs
        for program, handle in zip(programs, handles, strict=True):
            getattr(program, name)(handle.native, 0, 1, 2)
        return self._call("by_adapter", Handle(programs, outputs, ()), [x, residual], None, x.shape[1], outputs)

    def _call(self, name: str, handle: Handle, inputs: list[Any], batch: Any = None, *sizes: int) -> Any:
        raise NotImplementedError

    def _network_sum(self, x: Any, ranks: Ranks, residual: Any) -> Any:
        raise NotImplementedError


class Immediate(NativeOperations):
    adapters: Tensor | None = None

    def on(self, adapters: Tensor | None) -> Self:
        operations = copy.copy(self)
        operations.adapters = adapters
        return operations

    def _call(self, name: str, handle: Handle, inputs: list[Any], batch: Any = None, *sizes: int) -> Tensor:
        rows, batches = inputs[0].shape[0], [] if batch is None else [_layout(batch)]
        output = torch.empty((rows, handle.outputs), dtype=torch.float32)
        program = _native.Program(self._variant)
        getattr(program, name)(handle.native, *range(len(batches)), *sizes, *range(len(inputs) + 1))
        program.run([*map(address, inputs), output.data_ptr()], batches, rows, address(self.adapters))
        return output

    def _network_sum(self, x: Tensor, ranks: Ranks, residual: Tensor | None) -> Tensor:
        return ranks.sum(x) if residual is None else ranks.sum(x) + residual


@dataclass(frozen=True)
class _NetworkSum:
    """Stands between two programs, as only torch reaches ranks on other hosts."""

    ranks: Ranks
    width: int
    buffers: list[int]

    def run(self, addresses: list[int], batches: object, rows: int, adapters: int) -> None:
        floats = ctypes.c_float * (rows * self.width)
        x, residual, y = (addresses[buffer] for buffer in self.buffers)
        total = self.ranks.sum(torch.frombuffer(floats.from_address(x), dtype=torch.float32))
        if residual:
            total += torch.frombuffer(floats.from_address(residual), dtype=torch.float32)
        ctypes.memmove(y, total.data_ptr(), total.nbytes)


@dataclass(eq=False)
class _Value:
    """Stands for an activation. It is no tensor, so a torch call on it fails and cannot go unrecorded."""

    shape: tuple[None, int]
    buffer: int = 0


class Recording(NativeOperations):
    def __init__(self, variant: _native.Variant, stack: Stack, width: int) -> None:
        super().__init__(variant)
        self._stack = stack  # It keeps alive the weights and caches whose addresses are recorded.
        self._calls: list[tuple[str, list[Any], list[_Value], _Value]] = []
        self._absent, self._input = _Value((None, 0), buffer=0), _Value((None, width), buffer=1)
        stand_ins: Any = (self._input, range(_MOST_BATCHES))
        self._output: Any = stack(self, *stand_ins)
        widths = self._share_buffers()
        self._starts = [0, *accumulate(width + -width % _native.CHUNK for width in widths)]  # In floats for each row.
        self._workspace = torch.empty(0)
        self._parts: list[_native.Program | _NetworkSum] = [_native.Program(variant)]
        for name, settings, inputs, output in self._calls:
            buffers = [value.buffer for value in (*inputs, output)]
            if name == "network_sum":
                self._parts += [_NetworkSum(settings[0], output.shape[1], buffers), _native.Program(variant)]
            else:
                getattr(self._parts[-1], name)(*settings, *buffers)

    def __call__(self, x: Tensor, batches: Sequence[Batch]) -> Tensor:
        """Overwrites x."""
        rows, (_, width) = x.shape[0], self._output.shape
        if self._workspace.shape[0] < rows * self._starts[-1]:
            self._workspace = torch.empty(rows * self._starts[-1])
        base, y = self._workspace.data_ptr(), x if self._output.buffer == 1 else torch.empty((rows, width))
        addresses = [0, x.data_ptr(), *(base + 4 * rows * start for start in self._starts[2:])]
        addresses[self._output.buffer] = y.data_ptr()
        layouts = [*map(_layout, batches)]
        for part in self._parts:
            part.run(addresses, layouts, rows, address(batches[0].adapters))
        return y

    def _call(self, name: str, handle: Handle, inputs: list[Any], batch: Any = None, *sizes: int) -> _Value:
        settings = [handle.native, *([] if batch is None else [batch]), *sizes]
        output = _Value((None, handle.outputs))
        self._calls.append((name, settings, [value or self._absent for value in inputs], output))
        return output

    def _network_sum(self, x: _Value, ranks: Ranks, residual: _Value | None) -> _Value:
        return self._call("network_sum", Handle(ranks, x.shape[1], ()), [x, residual])

    def _share_buffers(self) -> list[int]:
        """A value takes over the buffer of an equally wide one that is no longer read. Returns their widths."""
        last_read = {value: call for call, (_, _, inputs, _) in enumerate(self._calls) for value in inputs}
        widths, free = [0, self._input.shape[1]], list[int]()
        for call, (_, _, inputs, output) in enumerate(self._calls):
            if fitting := [buffer for buffer in free if widths[buffer] == output.shape[1]]:
                output.buffer = fitting[-1]
                free.remove(output.buffer)
            else:
                output.buffer = len(widths)
                widths.append(output.shape[1])
            free += sorted(v.buffer for v in set(inputs) - {self._absent, self._output} if last_read[v] == call)
        return widths


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _layout(batch: Batch) -> _native.Batch:
    slots, starts, lengths, tables = map(address, (batch.slots, batch.query_starts, batch.lengths, batch.block_tables))
    sequences, table_width = batch.block_tables.shape
    turn = batch.rotation
    angles = (turn.cos.data_ptr(), turn.sin.data_ptr(), turn.cos.shape[1]) if turn else (0, 0, 0)
    return _native.Batch(slots, starts, lengths, tables, sequences, table_width, *angles)
