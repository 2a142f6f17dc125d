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
# Cards before sm_89 have no 8-bit floats, so the kernel takes them as bytes, and is told their exponents' bits.
_EXPONENT_BITS = {torch.float8_e4m3fn: 4, torch.float8_e5m2: 5, torch.float8_e8m0fnu: 8}


class Matrix(NamedTuple):
    """A Packed, as one argument of a kernel."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    minimums: Tensor | None
    super_scales: Tensor | None
    super_minimums: Tensor | None
    super_groups: Tensor | None
    run_groups: Tensor
    book: Tensor | None
    runs: int
    groups: int
    super_group_count: int
    bits: tl.constexpr
    spans: tl.constexpr
    code_exponent_bits: tl.constexpr  # 0 unless the codes are 8-bit floats.
    scale_exponent_bits: tl.constexpr  # Likewise.

    @classmethod
    def of(cls, weight: Packed) -> Self:
        runs, spans = weight.run_groups.shape
        scale_exponent_bits = _EXPONENT_BITS.get(weight.scales.dtype, 0)
        return cls(
            codes=weight.codes,
            scales=weight.scales.view(torch.uint8) if scale_exponent_bits else weight.scales,
            zeros=weight.zeros,
            minimums=weight.minimums,
            super_scales=weight.super_scales,
            super_minimums=weight.super_minimums,
            super_groups=weight.super_groups,
            run_groups=weight.run_groups,
            book=weight.book,
            runs=runs,
            groups=weight.scales.shape[1],
            super_group_count=0 if weight.super_scales is None else weight.super_scales.shape[1],
            bits=tl.constexpr(weight.bits),
            spans=tl.constexpr(spans),
            code_exponent_bits=tl.constexpr(_EXPONENT_BITS[weight.float_type] if weight.float_type else 0),
            scale_exponent_bits=tl.constexpr(scale_exponent_bits),
        )


@triton.jit
def _widened(number: tl.tensor, EXPONENT_BITS: tl.constexpr) -> tl.tensor:
    """As float32. With EXPONENT_BITS, the numbers are the bytes of 8-bit floats."""
    if EXPONENT_BITS == 8:
        number = (number.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    elif EXPONENT_BITS == 5:
        number = (number.to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    elif EXPONENT_BITS == 4:
        bits = number.to(tl.uint16)
        half = ((bits & 128) << 8 | (bits & 127) << 7).to(tl.float16, bitcast=True)
        number = half.to(tl.float32) * 256  # float16's exponent has a bias that is greater by 8.
    return number.to(tl.float32)


@triton.jit
def _by_span(
    matrix: Matrix, by_group: tl.tensor, by_super_group: tl.tensor, output: tl.tensor, group: tl.tensor
) -> tl.tensor:
    """Scales, zeros or minimums, as [columns, spans, 1] float32."""
    values = _widened(tl.load(by_group + output * matrix.groups + group), matrix.scale_exponent_bits.value)
    if by_super_group is not None:
        values *= tl.load(by_super_group + output * matrix.super_group_count + tl.load(matrix.super_groups + group))
    return values[:, :, None]


@triton.jit
def _weights(matrix: Matrix, code: tl.tensor, output: tl.tensor, group: tl.tensor) -> tl.tensor:
    """From codes as [columns, spans, inputs], to float32."""
    if matrix.book is not None:
        level = tl.load(matrix.book + code)
    elif matrix.code_exponent_bits.value != 0:
        level = _widened(code, matrix.code_exponent_bits.value)
    elif matrix.zeros is not None:
        level = code.to(tl.float32) - _by_span(matrix, matrix.zeros, None, output, group)
    elif matrix.minimums is not None:
        level = code.to(tl.float32)
    else:
        level = code.to(tl.float32) - (1 << (matrix.bits.value - 1))
    weights = level * _by_span(matrix, matrix.scales, matrix.super_scales, output, group)
    if matrix.minimums is not None:
        weights -= _by_span(matrix, matrix.minimums, matrix.super_minimums, output, group)
    return weights


@triton.jit
def tile_sums(
    x_rows: tl.tensor, live: tl.tensor, inputs: tl.tensor, matrix: Matrix, outputs: tl.tensor,
    split: tl.tensor, splits: tl.tensor, RUNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """One tile of a product, as [rows, columns] float32.

    `x_rows` points to each row of an `arranged` x, which is `inputs` wide. Rows that are not `live` are not read.
    `outputs` has the matrix's row for each column. The inputs are taken RUNS runs at a time, and of every `splits`
    such steps only the one numbered `split`. The runs' first halves are one product and their second halves another,
    unless a run is 32 bytes with one scale.
    """
    BITS: tl.constexpr = matrix.bits.value
    SPANS: tl.constexpr = matrix.spans.value
    WIDTH: tl.constexpr = 32 if BITS == 8 and SPANS == 1 else 16  # Of a run's inputs in one product.
    COLUMNS: tl.constexpr = outputs.shape[0]
    runs = matrix.runs
    output = outputs.to(tl.int64)[:, None]
    lane = tl.arange(0, RUNS * WIDTH)[None, :]
    sums = tl.zeros([x_rows.shape[0], COLUMNS], tl.float32)
    for first in range(split * RUNS, runs, splits * RUNS):
        run = first + tl.arange(0, RUNS)[None, :]
        lane_run = first + lane // WIDTH
        there = lane_run < runs
        run_codes = matrix.codes + (output * runs + lane_run) * (4 * BITS)
        if BITS < 8:
            nibbles = tl.load(run_codes + lane % WIDTH, mask=there, other=0).to(tl.int32)
        for half in tl.static_range(32 // WIDTH):
            within = half * WIDTH + lane % WIDTH  # The input's place in its run.
            code = tl.load(run_codes + within, mask=there, other=0) if BITS == 8 else (nibbles >> (4 * half)) & 15
            if BITS == 5 or BITS == 6:
                bit = within // 4 * (BITS - 4)
                high = tl.load(run_codes + 16 + bit // 8 * 4 + within % 4, mask=there, other=0).to(tl.int32)
                code |= ((high >> (bit % 8)) & ((1 << (BITS - 4)) - 1)) << 4
            group = tl.load(matrix.run_groups + run * SPANS + half % SPANS, mask=run < runs, other=0)
            weights = _weights(matrix, tl.reshape(code, (COLUMNS, RUNS, WIDTH)), output, group)
            weights = tl.reshape(weights.to(x_rows.dtype.element_ty), (COLUMNS, RUNS * WIDTH))
            place = lane_run * 32 + within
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
