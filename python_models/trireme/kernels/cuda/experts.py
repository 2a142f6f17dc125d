"""The chosen experts of every token, as grouped products in the Triton language.

A pair is a token and one of its experts. Pairs are sorted by expert, and each expert's are cut into tiles. The host
knows only how many tiles there can be at most, so it reads nothing back, and programs past the last tile do nothing.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from trireme.kernels import experts as ops
from trireme.kernels.cuda import rows
from trireme.kernels.cuda.matmul import Matrix, arranged, tile_sums
from trireme.kernels.cuda.pending import PendingSum, computed
from trireme.kernels.interface import Kernels
from trireme.kernels.operations import RowKernel
from trireme.kernels.packed import RUN, Packed
from trireme.kernels.reference.experts import clamped_gate
from trireme.kernels.reference.linear import Linear

_NOT_HERE = -1
_SUM_COLUMNS = 512


@triton.jit
def _dense_sums(
    x_rows: tl.tensor, live: tl.tensor, inputs: tl.tensor, weight: tl.tensor, outputs: tl.tensor, DEPTH: tl.constexpr
) -> tl.tensor:
    """As `tile_sums` in matmul.py, for a weight in floating point."""
    weight_rows = weight + outputs.to(tl.int64) * inputs
    sums = tl.zeros([x_rows.shape[0], outputs.shape[0]], tl.float32)
    for first in range(0, inputs, DEPTH):
        place = first + tl.arange(0, DEPTH)
        values = tl.load(x_rows[:, None] + place[None, :], mask=live[:, None] & (place < inputs)[None, :], other=0.0)
        weights = tl.load(weight_rows[None, :] + place[:, None], mask=(place < inputs)[:, None], other=0.0)
        sums = tl.dot(values, weights, sums, input_precision="ieee")
    return sums


@triton.jit
def _multiply_groups(
    x: tl.tensor, dense: tl.tensor, matrix: Matrix, bias: tl.tensor, y: tl.tensor,
    order: tl.tensor, starts: tl.tensor, layers: tl.tensor,
    experts: tl.tensor, pairs_per_row: tl.tensor, inputs: tl.tensor, outputs: tl.tensor, y_width: tl.tensor,
    EXPERTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, RUNS: tl.constexpr,
) -> None:  # fmt: skip
    """The weights are either `dense` or `matrix`. `layers` has each expert's place in them."""
    tile = tl.program_id(0)
    every = tl.arange(0, EXPERTS)
    begins = tl.load(starts + every, mask=every < experts, other=0)
    ends = tl.load(starts + every + 1, mask=every < experts, other=0)
    tiles = (ends - begins + ROWS - 1) // ROWS
    is_earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int32))
    layer = tl.load(layers + expert, mask=expert < experts, other=-1)
    if layer >= 0:
        own_tile = tile - tl.sum(tl.where(is_earlier, tiles, 0))
        place = tl.load(starts + expert) + own_tile * ROWS + tl.arange(0, ROWS)
        live = place < tl.load(starts + expert + 1)
        pair = tl.load(order + place, mask=live, other=0)
        x_rows = x + pair // pairs_per_row * inputs
        column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
        output = tl.minimum(column, outputs - 1)
        if dense is None:
            sums = tile_sums(x_rows, live, inputs, matrix, layer * outputs + output, 0, 1, RUNS)
        else:
            sums = _dense_sums(x_rows, live, inputs, dense, layer * outputs + output, RUNS * 32)
        if bias is not None:
            sums += tl.load(bias + expert * y_width + output).to(tl.float32)[None, :]
        at = pair[:, None] * y_width + column[None, :]
        tl.store(y + at, sums, mask=live[:, None] & (column < outputs)[None, :])


@triton.jit
def _sum_pairs(
    by_pair: tl.tensor, routing: tl.tensor, y: tl.tensor, first: tl.tensor, experts: tl.tensor, width: tl.tensor,
    TOP_K: tl.constexpr, WEIGHTED: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros([COLUMNS], tl.float32)
    for slot in range(TOP_K):
        expert = tl.load(routing + 2 * row * TOP_K + slot).to(tl.int32) - first
        is_here = (expert >= 0) & (expert < experts)
        values = tl.load(by_pair + (row * TOP_K + slot) * width + column, mask=is_here & (column < width), other=0.0)
        weight = tl.load(routing + (2 * row + 1) * TOP_K + slot) if WEIGHTED else 1.0
        total += values.to(tl.float32) * weight
    tl.store(y + row * width + column, total, mask=column < width)


@dataclass(frozen=True)
class _SortedPairs:
    order: Tensor  # [pairs]: their numbers, sorted by expert.
    starts: Tensor  # [experts + 1] int32: where each of this rank's experts begins in `order`.


@dataclass(frozen=True)
class _Stack:
    """The same outputs of all experts whose weights are laid out alike, one expert after another."""

    weight: Tensor | Packed
    outputs: range
    layers: Tensor  # [experts] int32: each one's place in the stack, or _NOT_HERE.


class _GroupedLinear:
    """One projection of all experts. That is one stack and one launch, unless they are quantized in different ways."""

    def __init__(self, kernels: Sequence[RowKernel], device: torch.device) -> None:
        linears = [kernel for kernel in kernels if isinstance(kernel, Linear)]
        assert len(linears) == len(kernels), "an expert is not a Linear of this back end"
        self._activation = linears[0].activation
        self._gated = linears[0].gated
        self._outputs = sum(len(piece) for piece in linears[0].pieces)
        biases = [bias for linear in linears if (bias := linear.deltas[0].bias) is not None]
        self._bias = torch.stack(biases) if biases else None
        self._stacks = _stacks(linears, device)

    def __call__(self, x: Tensor, pairs: _SortedPairs) -> Tensor:
        """x has a row for each token, or for each pair. The result has one for each pair."""
        count = len(pairs.order)
        experts = len(pairs.starts) - 1
        # A program's tile: rows, outputs, and runs of inputs.
        height, width, depth = (16, 64, 128 // RUN) if count <= 16 * experts else (64, 64, 64 // RUN)
        most_tiles = count // height + min(experts, count)
        y = x.new_empty(count, self._outputs)
        for stack in self._stacks:
            weight, own = stack.weight, slice(stack.outputs.start, stack.outputs.stop)
            if isinstance(weight, Packed):
                inputs, dense, matrix = arranged(x, weight), None, Matrix.of(weight)
            else:
                inputs, dense, matrix = x, weight, None
            _multiply_groups[most_tiles, triton.cdiv(len(stack.outputs), width)](
                inputs, dense, matrix, None if self._bias is None else self._bias[:, own], y[:, own],
                pairs.order, pairs.starts, stack.layers,
                experts, count // len(x), inputs.shape[1], len(stack.outputs), self._outputs,
                EXPERTS=triton.next_power_of_2(experts), ROWS=height, COLUMNS=width, RUNS=depth,
                num_stages=2 if x.element_size() > 2 else 3,
            )  # fmt: skip
        return y if self._activation == "none" and not self._gated else rows.activate(y, self._activation, self._gated)


def _stacks(linears: Sequence[Linear], device: torch.device) -> list[_Stack]:
    found: list[tuple[range, dict[int, Tensor | Packed]]] = []  # Outputs, and pieces by expert.
    for expert, linear in enumerate(linears):
        outputs = range(0)
        for piece in linear.pieces:
            outputs = range(outputs.stop, outputs.stop + len(piece))
            alike = (pieces for own, pieces in found if own == outputs and _alike(next(iter(pieces.values())), piece))
            if (pieces := next(alike, None)) is None:
                found.append((outputs, {expert: piece}))
            else:
                pieces[expert] = piece

    stacks = []
    for outputs, pieces in found:
        layers = torch.full((len(linears),), _NOT_HERE, dtype=torch.int32)
        layers[list(pieces)] = torch.arange(len(pieces), dtype=torch.int32)
        dense = [piece for piece in pieces.values() if isinstance(piece, Tensor)]
        packed = [piece for piece in pieces.values() if isinstance(piece, Packed)]
        stacks.append(_Stack(torch.cat(dense) if dense else Packed.stack(packed), outputs, layers.to(device)))
    return stacks


def _alike(one: Tensor | Packed, other: Tensor | Packed) -> bool:
    if isinstance(one, Packed) and isinstance(other, Packed):
        return one.alike(other)
    return isinstance(one, Tensor) and isinstance(other, Tensor)


class Experts:
    """It copies the experts' weights into stacks, and keeps none of the Linears."""

    def __init__(self, operation: ops.Experts, kernels: Kernels) -> None:
        self._gate_up = _GroupedLinear(operation.gate_up, kernels.device)
        self._down = _GroupedLinear(operation.down, kernels.device)
        self._own = range(operation.first, operation.first + len(operation.down))
        self._bounds = torch.arange(self._own.start, self._own.stop + 1, dtype=torch.float32, device=kernels.device)
        self._scales_input = operation.scales_input
        self._clamped = operation.clamped

    def __call__(self, x: Tensor, routing: Tensor, residual: Tensor | None = None, /) -> Tensor:
        x = computed(x).contiguous()
        chosen, weights = routing.chunk(2, dim=1)
        sorted_experts, order = chosen.flatten().contiguous().sort(stable=True)
        pairs = _SortedPairs(order, torch.searchsorted(sorted_experts, self._bounds, out_int32=True))

        inputs = (x[:, None] * weights[:, :, None]).to(x.dtype).flatten(0, 1) if self._scales_input else x
        hidden = self._gate_up(inputs, pairs)
        by_pair = self._down(clamped_gate(hidden, self._clamped) if self._clamped else hidden, pairs)

        y = torch.empty_like(x)
        _sum_pairs[len(y), triton.cdiv(y.shape[1], _SUM_COLUMNS)](
            by_pair, routing, y, self._own.start, len(self._own), y.shape[1],
            TOP_K=chosen.shape[1], WEIGHTED=not self._scales_input, COLUMNS=_SUM_COLUMNS,
        )  # fmt: skip
        return y if residual is None else PendingSum.of(y, residual)
