"""Mamba's convolution and scan, in the Triton language. A program takes some channels of one sequence."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trireme.kernels.interface import Batch
from trireme.kernels.reference import mamba as reference

_CHANNELS = 64
_TOKENS = 16


@triton.jit
def _sequence(
    tables: tl.tensor, table_width: tl.tensor, query_starts: tl.tensor, lengths: tl.tensor,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Its first row, its number of rows, its block, and whether that holds a state from earlier steps."""
    sequence = tl.program_id(0).to(tl.int64)
    start = tl.load(query_starts + sequence)
    count = tl.load(query_starts + sequence + 1) - start
    block = tl.load(tables + sequence * table_width).to(tl.int64)
    return start.to(tl.int64), count, block, tl.load(lengths + sequence) > count


@triton.jit
def _inputs(
    x: tl.tensor, past: tl.tensor, token: tl.tensor, channel: tl.tensor, channels: tl.tensor, count: tl.tensor,
    continues: tl.tensor, TAPS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[tokens, channels]. Tokens before the first are those that the state kept."""
    at, held = token[:, None] * channels + channel[None, :], (channel < channels)[None, :]
    new = tl.load(x + at, mask=held & ((token >= 0) & (token < count))[:, None], other=0.0).to(tl.float32)
    return new + tl.load(past + (TAPS - 1) * channels + at, mask=held & (token < 0)[:, None] & continues, other=0.0)


@triton.jit(do_not_specialize=["table_width"])
def _convolve(
    x: tl.tensor, y: tl.tensor, states: tl.tensor, filters: tl.tensor, bias: tl.tensor, tables: tl.tensor,
    query_starts: tl.tensor, lengths: tl.tensor, table_width: tl.tensor, state_stride: tl.tensor, channels: tl.tensor,
    TAPS: tl.constexpr, TOKENS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    start, count, block, continues = _sequence(tables, table_width, query_starts, lengths)
    channel, offset = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS), tl.arange(0, TOKENS)
    held, own, past = channel < channels, x + start * channels, states + block * state_stride
    for first in range(0, count, TOKENS):
        token = first + offset
        sums = tl.zeros([TOKENS, CHANNELS], tl.float32) + tl.load(bias + channel, mask=held, other=0.0)[None, :]
        for tap in tl.static_range(TAPS):
            weight = tl.load(filters + channel * TAPS + tap, mask=held, other=0.0)[None, :]
            sums += weight * _inputs(own, past, token + (tap + 1 - TAPS), channel, channels, count, continues, TAPS)
        at = (start + token)[:, None] * channels + channel[None, :]
        tl.store(y + at, sums * tl.sigmoid(sums), mask=(token < count)[:, None] & held[None, :])
    last = _inputs(own, past, count + (1 - TAPS) + offset, channel, channels, count, continues, TAPS)
    tl.debug_barrier()  # Every thread has read the old state.
    tl.store(
        past + offset[:, None] * channels + channel[None, :], last, mask=(offset < TAPS - 1)[:, None] & held[None, :]
    )


class CausalConv(reference.CausalConv):
    def __call__(self, x: Tensor, batch: Batch, /) -> Tensor:
        y = torch.empty_like(x)
        channels, taps = self.filter.shape
        _convolve[len(batch.lengths), triton.cdiv(channels, _CHANNELS)](
            x, y, self.states, self.filter, self.bias, batch.block_tables, batch.query_starts,
            batch.lengths, batch.block_tables.stride(0), self.states.stride(0), channels,
            TAPS=taps, TOKENS=max(_TOKENS, triton.next_power_of_2(taps)), CHANNELS=_CHANNELS,
        )  # fmt: skip
        return y


@triton.jit(do_not_specialize=["table_width"])
def _scan(
    x: tl.tensor, step: tl.tensor, selection: tl.tensor, gate: tl.tensor, y: tl.tensor, states: tl.tensor,
    a: tl.tensor, d: tl.tensor, tables: tl.tensor, query_starts: tl.tensor, lengths: tl.tensor,
    table_width: tl.tensor, state_stride: tl.tensor, channels: tl.tensor, width: tl.tensor, STATES: tl.constexpr,
    PADDED: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    start, count, block, continues = _sequence(tables, table_width, query_starts, lengths)
    channel, n = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS), tl.arange(0, PADDED)
    held, cell = channel < channels, channel[:, None] * STATES + n[None, :]
    both = held[:, None] & (n < STATES)[None, :]
    decay, skip = tl.load(a + cell, mask=both, other=0.0), tl.load(d + channel, mask=held, other=0.0)
    state = tl.load(states + block * state_stride + cell, mask=both & continues, other=0.0)
    for token in range(0, count):
        at, ends = (start + token) * channels + channel, selection + (start + token + 1) * width
        value = tl.load(x + at, mask=held, other=0.0).to(tl.float32)
        dt = tl.load(step + at, mask=held, other=0.0).to(tl.float32)
        small = tl.exp(-tl.abs(dt))  # Softplus. The series keeps the digits that adding 1 would lose.
        dt = tl.maximum(dt, 0.0) + tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
        b = tl.load(ends - 2 * STATES + n, mask=n < STATES, other=0.0).to(tl.float32)
        c = tl.load(ends - STATES + n, mask=n < STATES, other=0.0).to(tl.float32)
        state = state * tl.exp(dt[:, None] * decay) + (dt * value)[:, None] * b[None, :]
        result = tl.sum(state * c[None, :], 1) + value * skip
        tl.store(y + at, result * tl.load(gate + at, mask=held, other=0.0).to(tl.float32), mask=held)
    tl.store(states + block * state_stride + cell, state, mask=both)


class SelectiveScan(reference.SelectiveScan):
    def __call__(self, x: Tensor, step: Tensor, selection: Tensor, gate: Tensor, batch: Batch, /) -> Tensor:
        y = torch.empty_like(x)
        channels, state_size = self.a.shape
        _scan[len(batch.lengths), triton.cdiv(channels, _CHANNELS)](
            x, step, selection, gate, y, self.states, self.a, self.d, batch.block_tables, batch.query_starts,
            batch.lengths, batch.block_tables.stride(0), self.states.stride(0), channels, selection.shape[1],
            STATES=state_size, PADDED=triton.next_power_of_2(state_size), CHANNELS=_CHANNELS,
        )  # fmt: skip
        return y
