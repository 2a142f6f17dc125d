"""Products with the quantized layout of packed.py, in the Triton language. Weights are widened in registers."""

from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from trireme.kernels.packed import RUN, Packed

_BUSY_PROGRAMS = 256  # With fewer, the inputs are split too.
_MOST_SPLITS = 8


class Matrix(NamedTuple):
    """A Packed, as one argument of a kernel."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    run_groups: Tensor
    book: Tensor | None
    runs: int
    groups: int
    bits: tl.constexpr

    @classmethod
    def of(cls, weight: Packed) -> Self:
        tensors = weight.codes, weight.scales, weight.zeros, weight.run_groups, weight.book
        return cls(*tensors, len(weight.run_groups), weight.scales.shape[1], tl.constexpr(weight.bits))


@triton.jit
def tile_sums(
    x_rows: tl.tensor, live: tl.tensor, inputs: tl.tensor, matrix: Matrix, outputs: tl.tensor,
    split: tl.tensor, splits: tl.tensor, RUNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """One tile of a product, as [rows, columns] float32.

    `x_rows` points to each row of an `arranged` x, which is `inputs` wide. Rows that are not `live` are not read.
    `outputs` has the matrix's row for each column. The inputs are taken RUNS runs at a time, and of every `splits`
    such steps only the one numbered `split`. In 4 bits the runs' first halves are one product, and their second
    halves another.
    """
    BITS: tl.constexpr = matrix.bits.value
    BYTES: tl.constexpr = 4 * BITS  # Of a run.
    COLUMNS: tl.constexpr = outputs.shape[0]
    runs = matrix.runs
    output = outputs.to(tl.int64)[:, None]
    byte = tl.arange(0, RUNS * BYTES)
    sums = tl.zeros([x_rows.shape[0], COLUMNS], tl.float32)
    for first in range(split * RUNS, runs, splits * RUNS):
        run = first + tl.arange(0, RUNS)
        factors = output * matrix.groups + tl.load(matrix.run_groups + run, mask=run < runs, other=0)[None, :]
        scale = tl.load(matrix.scales + factors).to(tl.float32)[:, :, None]
        zero = 1 << (BITS - 1)
        if matrix.zeros is not None:
            zero = tl.load(matrix.zeros + factors).to(tl.float32)[:, :, None]
        there = (first * BYTES + byte < runs * BYTES)[None, :]
        data = tl.load(matrix.codes + (output * runs + first) * BYTES + byte[None, :], mask=there, other=0)
        data = tl.reshape(data, (COLUMNS, RUNS, BYTES)).to(tl.int32)
        for half in tl.static_range(8 // BITS):
            code = (data >> (4 * half)) & ((1 << BITS) - 1)
            level = code.to(tl.float32) - zero if matrix.book is None else tl.load(matrix.book + code)
            weights = tl.reshape((level * scale).to(x_rows.dtype.element_ty), (COLUMNS, RUNS * BYTES))
            place = ((first + byte // BYTES) * 32 + half * 16 + byte % BYTES)[None, :]
            values = tl.load(x_rows[:, None] + place, mask=live[:, None] & (place < inputs), other=0.0)
            sums = tl.dot(values, tl.trans(weights), sums, input_precision="ieee")
    return sums


@triton.jit(do_not_specialize=["rows"])
def _multiply(
    x: tl.tensor, matrix: Matrix, y: tl.tensor, rows: tl.tensor, outputs: tl.tensor, inputs: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, RUNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    split = tl.program_id(2)
    x_rows = x + row.to(tl.int64) * inputs
    output = tl.minimum(column, outputs - 1)
    sums = tile_sums(x_rows, row < rows, inputs, matrix, output, split, tl.num_programs(2), RUNS)
    at = (split * rows + row).to(tl.int64)[:, None] * outputs + column[None, :]
    tl.store(y + at, sums, mask=(row < rows)[:, None] & (column < outputs)[None, :])


def arranged(x: Tensor, weight: Packed) -> Tensor:
    """The inputs, in the order in which the weight's runs take them."""
    if weight.factors is not None:
        x = (x * weight.factors).to(x.dtype)
    if weight.columns is not None:
        x = F.pad(x, (0, 1)).index_select(1, weight.columns)
    return x


def multiply(x: Tensor, weight: Packed) -> Tensor:
    x = arranged(x, weight)
    rows = len(x)
    outputs = len(weight)
    runs = len(weight.run_groups)
    # A program's tile: rows, outputs, and runs of inputs.
    height, width, depth = (16, 32, 256 // RUN) if rows <= 32 else (64, 64, 64 // RUN)
    grid = triton.cdiv(rows, height), triton.cdiv(outputs, width)
    splits = max(min(_BUSY_PROGRAMS // (grid[0] * grid[1]), runs // (4 * depth), _MOST_SPLITS), 1)
    y = x.new_empty((splits, rows, outputs), dtype=torch.float32 if splits > 1 else x.dtype)
    _multiply[*grid, splits](
        x, Matrix.of(weight), y, rows, outputs, x.shape[1],
        ROWS=height, COLUMNS=width, RUNS=depth, num_stages=2 if x.element_size() > 2 else 3,
    )  # fmt: skip
    return y.sum(0).to(x.dtype) if splits > 1 else y[0]
