"""Products with the quantized layout of packed.py, in the Triton language. Weights are widened in registers."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from trireme.kernels.packed import RUN, Packed

_BUSY_PROGRAMS = 256  # With fewer, the inputs are split too.
_MOST_SPLITS = 8


@triton.jit(do_not_specialize=["rows"])
def _multiply(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor, run_groups: tl.tensor, book: tl.tensor,
    y: tl.tensor, rows: tl.tensor, outputs: tl.tensor, inputs: tl.tensor, runs: tl.tensor, groups: tl.tensor,
    BITS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, RUNS: tl.constexpr,
) -> None:  # fmt: skip
    """Takes RUNS runs at a time. In 4 bits their first halves are one product, and their second halves another."""
    BYTES: tl.constexpr = 4 * BITS  # Of a run.
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    output = tl.minimum(column, outputs - 1).to(tl.int64)[:, None]
    byte = tl.arange(0, RUNS * BYTES)
    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(tl.program_id(2) * RUNS, runs, tl.num_programs(2) * RUNS):
        run = first + tl.arange(0, RUNS)
        factors = output * groups + tl.load(run_groups + run, mask=run < runs, other=0)[None, :]
        scale = tl.load(scales + factors).to(tl.float32)[:, :, None]
        zero = 1 << (BITS - 1)
        if zeros is not None:
            zero = tl.load(zeros + factors).to(tl.float32)[:, :, None]
        there = (first * BYTES + byte < runs * BYTES)[None, :]
        data = tl.load(codes + (output * runs + first) * BYTES + byte[None, :], mask=there, other=0)
        data = tl.reshape(data, (COLUMNS, RUNS, BYTES)).to(tl.int32)
        for half in tl.static_range(8 // BITS):
            code = (data >> (4 * half)) & ((1 << BITS) - 1)
            level = code.to(tl.float32) - zero if book is None else tl.load(book + code)
            weights = tl.reshape((level * scale).to(x.dtype.element_ty), (COLUMNS, RUNS * BYTES))
            place = ((first + byte // BYTES) * 32 + half * 16 + byte % BYTES)[None, :]
            held = (row < rows)[:, None] & (place < inputs)
            values = tl.load(x + row.to(tl.int64)[:, None] * inputs + place, mask=held, other=0.0)
            sums = tl.dot(values, tl.trans(weights), sums, input_precision="ieee")
    at = (tl.program_id(2) * rows + row).to(tl.int64)[:, None] * outputs + column[None, :]
    tl.store(y + at, sums, mask=(row < rows)[:, None] & (column < outputs)[None, :])


def multiply(x: Tensor, weight: Packed) -> Tensor:
    if weight.factors is not None:
        x = (x * weight.factors).to(x.dtype)
    if weight.columns is not None:
        x = F.pad(x, (0, 1)).index_select(1, weight.columns)
    rows = len(x)
    outputs = len(weight)
    runs = len(weight.run_groups)
    # A program's tile: rows, outputs, and runs of inputs.
    height, width, depth = (16, 32, 256 // RUN) if rows <= 32 else (64, 64, 64 // RUN)
    grid = triton.cdiv(rows, height), triton.cdiv(outputs, width)
    splits = max(min(_BUSY_PROGRAMS // (grid[0] * grid[1]), runs // (4 * depth), _MOST_SPLITS), 1)
    y = x.new_empty((splits, rows, outputs), dtype=torch.float32 if splits > 1 else x.dtype)
    _multiply[*grid, splits](
        x, weight.codes, weight.scales, weight.zeros, weight.run_groups, weight.book, y,
        rows, outputs, x.shape[1], runs, weight.scales.shape[1],
        BITS=weight.bits, ROWS=height, COLUMNS=width, RUNS=depth, num_stages=2 if x.element_size() > 2 else 3,
    )  # fmt: skip
    return y.sum(0).to(x.dtype) if splits > 1 else y[0]
