"""Records the kernel calls of a stack of layers once, and replays them in C++ at every step.

Each matrix product pushes Python's own code and data out of the processor's caches. So between kernels the
interpreter runs cold, which would take a fifth of a small model's decode step.
"""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NoReturn

import torch
from torch import Tensor

from trireme.kernels import _native
from trireme.kernels.interface import Batch, Kernels, Stack
from trireme.kernels.memory import lazy_zeros

Argument = Tensor | Batch | None
# What a call runs: a C++ kernel, or a function in torch, for which the replay has to return to Python.
Runnable = _native.Kernel | Callable[..., Tensor]

# The buffers of an argument that is None, of the stack's input, and of its batches' layer_inputs.
_ABSENT, _INPUT, _LAYER_INPUTS = 0, 1, 2


class Placeholder(Tensor):
    """Stands for an activation while a stack is recorded. A kernel that is given one records its call."""

    recording: "Recording"
    width: int
    buffer: int

    @classmethod
    def __torch_function__(cls, function: object, *_: object, **__: object) -> NoReturn:  # type: ignore[override]
        raise RuntimeError(f"A block may only call kernels, as a replay would skip anything else. It calls {function}.")


@dataclass(frozen=True)
class _Call:
    runnable: Runnable
    arguments: list[Placeholder | int | None]  # An int is the index of a batch.
    output: Placeholder

    @property
    def inputs(self) -> list[Placeholder]:
        return [argument for argument in self.arguments if isinstance(argument, Placeholder)]


class Recording:
    """A recorded stack. Calling it replays it, and overwrites its input and its last result."""

    def __init__(self, kernels: Kernels, stack: Stack, width: int, batches: int, layer_inputs: int) -> None:
        self._kernels = kernels
        self._stack = stack  # It keeps alive the weights and caches whose addresses are recorded.
        self._calls: list[_Call] = []
        nothing = torch.empty(0)
        by_layer = self._placeholder(layer_inputs)
        by_layer.buffer = _LAYER_INPUTS
        self._batches = [Batch(nothing, nothing, nothing, nothing, 0, 0, None, by_layer) for _ in range(batches)]
        source = self._placeholder(width)
        source.buffer = _INPUT
        output = stack(source, self._batches)
        assert isinstance(output, Placeholder)
        self._output = output
        widths = self._assign_buffers(width)
        # Where each buffer begins in the workspace, in floats for each row.
        self._starts = [0, *accumulate(width + -width % _native.CHUNK for width in widths)]
        self._workspace = torch.empty(0)
        self._parts = self._compile()
        self._result = torch.empty((0, output.width))
        for placeholder in (by_layer, source, *(call.output for call in self._calls)):
            del placeholder.recording  # Without these cycles, a recording that is replaced is freed at once.

    def add(self, runnable: Runnable, arguments: Sequence[Argument], output_width: int) -> Placeholder:
        """Records one call, and returns what stands for its result."""
        self._calls.append(_Call(runnable, [*map(self._recorded, arguments)], self._placeholder(output_width)))
        return self._calls[-1].output

    def __call__(self, x: Tensor, batches: Sequence[Batch]) -> Tensor:
        rows = x.shape[0]
        if self._workspace.shape[0] < rows * self._starts[-1]:
            self._workspace = lazy_zeros((rows * self._starts[-1],), torch.float32, x.device)
        base = self._workspace.data_ptr()
        addresses = [0, x.data_ptr(), address(batches[0].layer_inputs) if batches else 0]
        addresses += [base + 4 * rows * start for start in self._starts[len(addresses) :]]
        if self._output.buffer != _INPUT and self._result.shape[0] != rows:
            self._result = torch.empty((rows, self._output.width))
        y = x if self._output.buffer == _INPUT else self._result
        addresses[self._output.buffer] = y.data_ptr()
        native_batches = [native_batch(batch) for batch in batches]
        for part in self._parts:
            if isinstance(part, _Call):
                _run_in_torch(part, addresses, batches, rows)
            else:
                part.run(addresses, native_batches, rows, address(self._kernels.row_adapters))
        return y

    def _placeholder(self, width: int) -> Placeholder:
        placeholder = torch.empty(0).as_subclass(Placeholder)
        placeholder.recording = self
        placeholder.width = width
        return placeholder

    def _recorded(self, argument: Argument) -> Placeholder | int | None:
        if isinstance(argument, Batch):
            return next(index for index, batch in enumerate(self._batches) if batch is argument)
        if argument is None or isinstance(argument, Placeholder):
            return argument
        raise TypeError("A kernel in a block takes only other kernels' results. Make a weight one of its operands.")

    def _assign_buffers(self, input_width: int) -> list[int]:
        """Each result takes over the buffer of an equally wide one that is no longer read. Returns their widths."""
        last_reader = {id(value): call for call in self._calls for value in call.inputs}
        last_reader.pop(id(self._output), None)
        widths = [0, input_width, 0]  # Nothing takes over the buffer of the layer inputs.
        free: list[int] = []
        for call in self._calls:
            if fitting := [buffer for buffer in free if widths[buffer] == call.output.width]:
                call.output.buffer = fitting[-1]
                free.remove(call.output.buffer)
            else:
                call.output.buffer = len(widths)
                widths.append(call.output.width)
            free += sorted({value.buffer for value in call.inputs if last_reader.get(id(value)) is call})
        return widths

    def _compile(self) -> list[_native.Program | _Call]:
        """Joins each run of C++ kernels into one program. A call in torch stands between two programs."""
        program = _native.Program()
        parts: list[_native.Program | _Call] = [program]
        for call in self._calls:
            if isinstance(call.runnable, _native.Kernel):
                inputs = [_buffer(value) for value in call.arguments if not isinstance(value, int)]
                batch = next((value for value in call.arguments if isinstance(value, int)), -1)
                program.add(call.runnable, inputs, _buffer(call.output), batch)
            else:
                program = _native.Program()
                parts += [call, program]
        return parts


def _buffer(value: Placeholder | None) -> tuple[int, int]:
    return (_ABSENT, 0) if value is None else (value.buffer, value.width)


def _run_in_torch(call: _Call, addresses: list[int], batches: Sequence[Batch], rows: int) -> None:
    def view(value: Placeholder) -> Tensor:
        floats = (ctypes.c_float * (rows * value.width)).from_address(addresses[value.buffer])
        return torch.frombuffer(floats, dtype=torch.float32).view(rows, value.width)

    def resolve(value: Placeholder | int | None) -> Argument:
        if isinstance(value, int):
            return batches[value]
        return None if value is None else view(value)

    assert callable(call.runnable)
    view(call.output).copy_(call.runnable(*map(resolve, call.arguments)))


def run_now(kernel: _native.Kernel, arguments: Sequence[Argument], output: Tensor, adapters: Tensor | None) -> None:
    """Calls one kernel outside any recording."""
    inputs = [argument for argument in arguments if not isinstance(argument, Batch)]
    batches = [native_batch(argument) for argument in arguments if isinstance(argument, Batch)]
    buffers = [(index, 0 if x is None else x.shape[-1]) for index, x in enumerate(inputs)]
    program = _native.Program()
    program.add(kernel, buffers, (len(inputs), output.shape[1]), len(batches) - 1)
    program.run([*map(address, inputs), output.data_ptr()], batches, output.shape[0], address(adapters))


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def native_batch(batch: Batch) -> _native.Batch:
    tensors = (batch.slots, batch.query_starts, batch.lengths, batch.block_tables)
    slots, query_starts, lengths, block_tables = map(address, tensors)
    sequences, table_width = batch.block_tables.shape
    rotation = batch.rotation
    angles = (rotation.cos.data_ptr(), rotation.sin.data_ptr(), rotation.cos.shape[1]) if rotation else (0, 0, 0)
    key_ends = address(batch.key_ends)
    return _native.Batch(slots, query_starts, lengths, block_tables, sequences, table_width, *angles, key_ends)
