"""Adds each row's own LoRA delta to a product, in the Triton language.

A program takes a tile of rows, and reads only the adapters that those rows have. The engine puts the rows of one
adapter side by side, so that is usually one.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch import Tensor

from trireme.kernels.operations import LoraDelta

_ROWS = 16
_RANKS = 16
_FEATURES = 128  # Of the inputs or the outputs.
_MOST_SPLITS = 8  # Of the inputs, in a step of few rows.
_BUSY_PROGRAMS = 256


@triton.jit
def _next_adapter(own: tl.tensor, after: tl.tensor, count: tl.tensor) -> tl.tensor:
    """The rows' first adapter after this one, or `count` if there is none."""
    return tl.min(tl.where(own > after, own, count), 0)


@triton.jit(do_not_specialize=["rows"])
def _shrink(
    x: tl.tensor, downs: tl.tensor, rank_starts: tl.tensor, adapters: tl.tensor, low: tl.tensor, rows: tl.tensor,
    inputs: tl.tensor, most_rank: tl.tensor, count: tl.tensor, ROWS: tl.constexpr, RANKS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:  # fmt: skip
    """x @ down.T, for one tile of rows and ranks, over one split of the inputs."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    rank = tl.program_id(1) * RANKS + tl.arange(0, RANKS)
    split = tl.program_id(2)
    own = tl.load(adapters + row, mask=row < rows, other=-1)
    sums = tl.zeros([ROWS, RANKS], tl.float32)
    adapter = _next_adapter(own, -1, count)
    while adapter < count:
        start = tl.load(rank_starts + adapter)
        own_rank = tl.load(rank_starts + adapter + 1) - start
        if tl.program_id(1) * RANKS < own_rank:
            products = tl.zeros([ROWS, RANKS], tl.float32)
            for first in range(split * FEATURES, inputs, tl.num_programs(2) * FEATURES):
                feature = first + tl.arange(0, FEATURES)
                there = (feature < inputs)[None, :]
                values = tl.load(x + row[:, None] * inputs + feature, mask=(row < rows)[:, None] & there, other=0.0)
                at = (start + rank)[:, None] * inputs + feature
                down = tl.load(downs + at, mask=(rank < own_rank)[:, None] & there, other=0.0)
                products = tl.dot(values, tl.trans(down), products, input_precision="ieee")
            sums = tl.where((own == adapter)[:, None], products, sums)
        adapter = _next_adapter(own, adapter, count)
    held = (row < rows)[:, None] & (rank < most_rank)[None, :]
    tl.store(low + (split * rows + row)[:, None] * most_rank + rank, sums, mask=held)


@triton.jit(do_not_specialize=["rows", "splits"])
def _expand(
    y: tl.tensor, low: tl.tensor, ups: tl.tensor, gains: tl.tensor, biases: tl.tensor, rank_starts: tl.tensor,
    adapters: tl.tensor, rows: tl.tensor, splits: tl.tensor, outputs: tl.tensor, most_rank: tl.tensor,
    count: tl.tensor, ROWS: tl.constexpr, RANKS: tl.constexpr, FEATURES: tl.constexpr,
) -> None:  # fmt: skip
    """y = gain * y + low @ up.T + bias, for one tile of rows and outputs."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    feature = tl.program_id(1) * FEATURES + tl.arange(0, FEATURES)
    there = (feature < outputs)[None, :]
    held = (row < rows)[:, None] & there
    own = tl.load(adapters + row, mask=row < rows, other=-1)
    sums = tl.load(y + row[:, None] * outputs + feature, mask=held, other=0.0).to(tl.float32)
    if gains is not None:
        sums *= tl.load(gains + own[:, None] * outputs + feature, mask=held, other=0.0).to(tl.float32)
    if biases is not None:
        sums += tl.load(biases + own[:, None] * outputs + feature, mask=held, other=0.0).to(tl.float32)
    if low is not None:
        adapter = _next_adapter(own, -1, count)
        while adapter < count:
            start = tl.load(rank_starts + adapter)
            own_rank = tl.load(rank_starts + adapter + 1) - start
            for first in range(0, own_rank, RANKS):
                rank = first + tl.arange(0, RANKS)
                wanted = (own == adapter)[:, None] & (rank < own_rank)[None, :]
                values = tl.zeros([ROWS, RANKS], tl.float32)
                for split in range(splits):
                    values += tl.load(low + (split * rows + row)[:, None] * most_rank + rank, mask=wanted, other=0.0)
                at = (start + rank)[:, None] * outputs + feature
                up = tl.load(ups + at, mask=(rank < own_rank)[:, None] & there, other=0.0)
                products = tl.dot(values.to(up.dtype), up, input_precision="ieee")
                sums += tl.where((own == adapter)[:, None], products, 0.0)  # One adapter's NaN stays in its own rows.
            adapter = _next_adapter(own, adapter, count)
    tl.store(y + row[:, None] * outputs + feature, sums, mask=held)


class StackedDeltas:
    """All adapters' deltas of one matrix. Their ranks lie end to end, so none is padded to another's."""

    def __init__(self, deltas: Sequence[LoraDelta], device: torch.device) -> None:
        ranks = [0 if delta.down is None else len(delta.down) for delta in deltas]
        self._count = len(deltas)
        self._most_rank = max(ranks)
        self._rank_starts = torch.tensor([0, *accumulate(ranks)], device=device)
        self._downs = self._ups = None
        if self._most_rank:
            self._downs = torch.cat([delta.down for delta in deltas if delta.down is not None])
            self._ups = torch.cat([delta.up.T for delta in deltas if delta.up is not None]).contiguous()
        self._gains = _stacked([delta.gain for delta in deltas], absent=1)
        self._biases = _stacked([delta.bias for delta in deltas], absent=0)

    def add(self, x: Tensor, y: Tensor, adapters: Tensor) -> Tensor:
        """`y` is x times the base weight. It may be overwritten."""
        if self._downs is None and self._gains is None and self._biases is None:
            return y
        x, y = x.contiguous(), y.contiguous()
        (rows, inputs), outputs = x.shape, y.shape[1]
        tile = {"ROWS": _ROWS, "RANKS": _RANKS, "FEATURES": _FEATURES}
        low, splits = None, 0
        if self._downs is not None:
            grid = triton.cdiv(rows, _ROWS), triton.cdiv(self._most_rank, _RANKS)
            splits = max(min(_BUSY_PROGRAMS // (grid[0] * grid[1]), inputs // _FEATURES, _MOST_SPLITS), 1)
            low = x.new_empty((splits, rows, self._most_rank), dtype=torch.float32)
            _shrink[*grid, splits](
                x, self._downs, self._rank_starts, adapters, low, rows, inputs, self._most_rank, self._count, **tile
            )
        _expand[triton.cdiv(rows, _ROWS), triton.cdiv(outputs, _FEATURES)](
            y, low, self._ups, self._gains, self._biases, self._rank_starts, adapters, rows, splits, outputs,
            self._most_rank, self._count, **tile,
        )  # fmt: skip
        return y


def _stacked(vectors: Sequence[Tensor | None], absent: float) -> Tensor | None:
    """[adapters, outputs], or None if no adapter has one."""
    some = next((vector for vector in vectors if vector is not None), None)
    if some is None:
        return None
    return torch.stack([torch.full_like(some, absent) if vector is None else vector for vector in vectors])
