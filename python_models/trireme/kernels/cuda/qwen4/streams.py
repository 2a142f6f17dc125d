"""Reading and writing several residual streams, in the Triton language. All compute in float32."""

import triton
import triton.language as tl
from torch import Tensor

from trireme.kernels.cuda.pending import computed
from trireme.kernels.reference import streams as reference

_COLUMNS = 1024


@triton.jit
def _sum_streams(
    x: tl.tensor, weights: tl.tensor, y: tl.tensor, STREAMS: tl.constexpr, SIZE: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Some columns of one token."""
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    held = column < SIZE
    sums = tl.zeros([COLUMNS], tl.float32)
    for stream in tl.static_range(STREAMS):
        at = (token * STREAMS + stream) * SIZE + column
        weight = tl.load(weights + at, mask=held, other=0.0).to(tl.float32)
        sums += weight * tl.load(x + at, mask=held, other=0.0).to(tl.float32)
    tl.store(y + token * SIZE + column, sums, mask=held)


class SumStreams(reference.SumStreams):
    def __call__(self, x: Tensor, weights: Tensor, /) -> Tensor:
        streams, size = self.operation.streams, self.operation.size
        y = x.new_empty(len(x), size)
        _sum_streams[len(x), triton.cdiv(size, _COLUMNS)](x, weights, y, STREAMS=streams, SIZE=size, COLUMNS=_COLUMNS)
        return y


@triton.jit
def _spread(
    x: tl.tensor, weights: tl.tensor, residual: tl.tensor, y: tl.tensor, scale: tl.tensor, STREAMS: tl.constexpr,
    SIZE: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Some columns of one token."""
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    held = column < SIZE
    scaled = scale * tl.load(x + token * SIZE + column, mask=held, other=0.0).to(tl.float32)
    for stream in tl.static_range(STREAMS):
        at = (token * STREAMS + stream) * SIZE + column
        values = scaled
        if weights is not None:
            values *= tl.load(weights + token * STREAMS + stream).to(tl.float32)
        if residual is not None:
            values += tl.load(residual + at, mask=held, other=0.0).to(tl.float32)
        tl.store(y + at, values, mask=held)


class SpreadOverStreams(reference.SpreadOverStreams):
    def __call__(self, x: Tensor, weights: Tensor | None = None, residual: Tensor | None = None, /) -> Tensor:
        spread = self.operation
        x = computed(x)
        y = x.new_empty(len(x), spread.output_width)
        _spread[len(x), triton.cdiv(spread.size, _COLUMNS)](
            x, weights, residual, y, float(spread.scale), STREAMS=spread.streams, SIZE=spread.size, COLUMNS=_COLUMNS
        )
        return y


@triton.jit
def _gate_streams(
    queries: tl.tensor, keys: tl.tensor, gates: tl.tensor, floor: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """One stream of one token."""
    stream = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, WIDTH)
    query = tl.load(queries + stream * SIZE + column, mask=column < SIZE, other=0.0).to(tl.float32)
    key = tl.load(keys + stream * SIZE + column, mask=column < SIZE, other=0.0).to(tl.float32)
    score = tl.sum(query * key, 0) * SIZE**-0.5
    sign = (score > 0).to(tl.float32) - (score < 0).to(tl.float32)
    tl.store(gates + stream, tl.sigmoid(sign * tl.sqrt(tl.maximum(tl.abs(score), floor))))


class StreamGates(reference.StreamGates):
    def __call__(self, queries: Tensor, keys: Tensor, /) -> Tensor:
        size = self.operation.size
        gates = queries.new_empty(len(queries), self.operation.streams)
        _gate_streams[gates.numel(),](
            queries, keys, gates, float(self.operation.floor), SIZE=size, WIDTH=triton.next_power_of_2(size)
        )
        return gates
