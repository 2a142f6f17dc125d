"""The convolution and the scans of recurrent layers, in the Triton language.

A program takes some channels of one sequence. A scan keeps their state in registers, and takes the tokens in turn.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trireme.kernels.cuda import rows
from trireme.kernels.interface import Batch
from trireme.kernels.recurrent import StateHeads
from trireme.kernels.reference import recurrent as reference

_CHANNELS = 64
_TOKENS = 16
_STATE_FLOATS = 4096  # Of a head's state, in one program.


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
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))  # The series keeps the digits that adding 1 would lose.
    return tl.maximum(x, 0.0) + tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))


@triton.jit
def _floats(addresses: tl.tensor, held: tl.tensor) -> tl.tensor:
    return tl.load(addresses, mask=held, other=0.0).to(tl.float32)


@triton.jit
def _inputs(
    x: tl.tensor, past: tl.tensor, token: tl.tensor, channel: tl.tensor, channels: tl.tensor, count: tl.tensor,
    continues: tl.tensor, HISTORY: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[tokens, channels]. Tokens before the first are those that the state kept."""
    at, held = token[:, None] * channels + channel[None, :], (channel < channels)[None, :]
    new = _floats(x + at, held & ((token >= 0) & (token < count))[:, None])
    return new + _floats(past + HISTORY * channels + at, held & (token < 0)[:, None] & continues)


@triton.jit(do_not_specialize=["table_width"])
def _convolve(
    x: tl.tensor, y: tl.tensor, states: tl.tensor, filters: tl.tensor, bias: tl.tensor, slots: tl.tensor,
    tables: tl.tensor, query_starts: tl.tensor, lengths: tl.tensor, table_width: tl.tensor, state_stride: tl.tensor,
    channels: tl.tensor, TAPS: tl.constexpr, DILATION: tl.constexpr, SILU: tl.constexpr, TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    HISTORY: tl.constexpr = (TAPS - 1) * DILATION
    start, count, block, continues = _sequence(tables, table_width, query_starts, lengths)
    channel, offset = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS), tl.arange(0, TOKENS)
    held, own, past = channel < channels, x + start * channels, states + block * state_stride
    for first in range(0, count, TOKENS):
        token = first + offset
        sums = tl.zeros([TOKENS, CHANNELS], tl.float32) + _floats(bias + channel, held)[None, :]
        for tap in tl.static_range(TAPS):
            earlier = token + (tap * DILATION - HISTORY)
            weight = _floats(filters + channel * TAPS + tap, held)[None, :]
            sums += weight * _inputs(own, past, earlier, channel, channels, count, continues, HISTORY)
        if SILU:
            sums *= tl.sigmoid(sums)
        at = (start + token)[:, None] * channels + channel[None, :]
        tl.store(y + at, sums, mask=(token < count)[:, None] & held[None, :])

    # The block that the sequence started from is written last, as the other saves may still read it.
    cell, kept = offset[:, None] * channels + channel[None, :], (offset < HISTORY)[:, None] & held[None, :]
    in_place = -1
    for token_before in range(0, count):
        slot = tl.load(slots + start + token_before)
        in_place = tl.where(slot == block, token_before, in_place)
        if (slot >= 0) & (slot != block):
            saved = _inputs(
                own, past, token_before + 1 - HISTORY + offset, channel, channels, count, continues, HISTORY
            )
            tl.store(states + slot * state_stride + cell, saved, mask=kept)
    if in_place >= 0:
        last = _inputs(own, past, in_place + 1 - HISTORY + offset, channel, channels, count, continues, HISTORY)
        tl.debug_barrier()  # Every thread has read the old state.
        tl.store(past + cell, last, mask=kept)


class CausalConv(reference.CausalConv):
    def __call__(self, x: Tensor, batch: Batch, /) -> Tensor:
        y = torch.empty_like(x)
        channels, taps = self.filter.shape
        _convolve[len(batch.lengths), triton.cdiv(channels, _CHANNELS)](
            x, y, self.states, self.filter, self.bias, *_addressing(batch, self.states), channels,
            TAPS=taps, DILATION=self.dilation, SILU=self.activation == "silu",
            TOKENS=max(_TOKENS, triton.next_power_of_2(self.states.shape[1])), CHANNELS=_CHANNELS,
        )  # fmt: skip
        return y if self.activation in ("none", "silu") else rows.activate(y, self.activation, False)


@triton.jit(do_not_specialize=["table_width"])
def _selective_scan(
    x: tl.tensor, step: tl.tensor, selection: tl.tensor, gate: tl.tensor, y: tl.tensor, states: tl.tensor,
    a: tl.tensor, d: tl.tensor, slots: tl.tensor, tables: tl.tensor, query_starts: tl.tensor, lengths: tl.tensor,
    table_width: tl.tensor, state_stride: tl.tensor, channels: tl.tensor, width: tl.tensor, STATES: tl.constexpr,
    PADDED: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    start, count, block, continues = _sequence(tables, table_width, query_starts, lengths)
    channel, n = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS), tl.arange(0, PADDED)
    held, cell = channel < channels, channel[:, None] * STATES + n[None, :]
    both = held[:, None] & (n < STATES)[None, :]
    decay, skip = _floats(a + cell, both), _floats(d + channel, held)
    state = _floats(states + block * state_stride + cell, both & continues)
    for offset in range(0, count):
        token = start + offset
        at, ends = token * channels + channel, selection + (token + 1) * width
        value, dt = _floats(x + at, held), _softplus(_floats(step + at, held))
        b, c = _floats(ends - 2 * STATES + n, n < STATES), _floats(ends - STATES + n, n < STATES)
        state = state * tl.exp(dt[:, None] * decay) + (dt * value)[:, None] * b[None, :]
        result = tl.sum(state * c[None, :], 1) + value * skip
        tl.store(y + at, result * _floats(gate + at, held), mask=held)
        slot = tl.load(slots + token)
        if slot >= 0:
            tl.store(states + slot * state_stride + cell, state, mask=both)


class SelectiveScan(reference.SelectiveScan):
    def __call__(self, x: Tensor, step: Tensor, selection: Tensor, gate: Tensor, batch: Batch, /) -> Tensor:
        y = torch.empty_like(x)
        channels, state_size = self.a.shape
        _selective_scan[len(batch.lengths), triton.cdiv(channels, _CHANNELS)](
            x, step, selection, gate, y, self.states, self.a, self.d, *_addressing(batch, self.states), channels,
            selection.shape[1], STATES=state_size, PADDED=triton.next_power_of_2(state_size), CHANNELS=_CHANNELS,
        )  # fmt: skip
        return y


@triton.jit(do_not_specialize=["table_width"])
def _mamba2_scan(
    x_b_c: tl.tensor, step: tl.tensor, gate: tl.tensor, y: tl.tensor, states: tl.tensor, a: tl.tensor, d: tl.tensor,
    step_bias: tl.tensor, least_step: tl.tensor, most_step: tl.tensor, slots: tl.tensor, tables: tl.tensor,
    query_starts: tl.tensor, lengths: tl.tensor, table_width: tl.tensor, state_stride: tl.tensor, HEADS: tl.constexpr,
    GROUPS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    start, count, block, continues = _sequence(tables, table_width, query_starts, lengths)
    head, row, column = tl.program_id(1), tl.arange(0, ROWS), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    has_row, has_column = row < KEY_DIM, column < VALUE_DIM
    cell, both = (head * KEY_DIM + row[:, None]) * VALUE_DIM + column[None, :], has_row[:, None] & has_column[None, :]
    key, value = HEADS * VALUE_DIM + head // (HEADS // GROUPS) * KEY_DIM + row, head * VALUE_DIM + column
    rate, skip, bias = tl.load(a + head), tl.load(d + head), tl.load(step_bias + head)
    state = _floats(states + block * state_stride + cell, both & continues)
    for offset in range(0, count):
        token = start + offset
        own = x_b_c + token * (HEADS * VALUE_DIM + 2 * GROUPS * KEY_DIM)
        x = _floats(own + value, has_column)
        b, c = _floats(own + key, has_row), _floats(own + GROUPS * KEY_DIM + key, has_row)
        dt = _softplus(tl.load(step + token * HEADS + head).to(tl.float32) + bias)
        dt = tl.minimum(tl.maximum(dt, least_step), most_step)
        state = state * tl.exp(dt * rate) + b[:, None] * (dt * x)[None, :]
        result = tl.sum(state * c[:, None], 0) + x * skip
        at = token * HEADS * VALUE_DIM + value
        if gate is not None:
            result *= _floats(gate + at, has_column)
        tl.store(y + at, result, mask=has_column)
        slot = tl.load(slots + token)
        if slot >= 0:
            tl.store(states + slot * state_stride + cell, state, mask=both)


class Mamba2Scan(reference.Mamba2Scan):
    def __call__(self, x_b_c: Tensor, step: Tensor, gate: Tensor | None, batch: Batch, /) -> Tensor:
        y = x_b_c.new_empty(len(x_b_c), self.heads.value_width)
        grid, shape = _tiling(self.heads, batch)
        _mamba2_scan[grid](
            x_b_c, step, gate, y, self.states, self.a, self.d, self.step_bias, *map(float, self.step_limits),
            *_addressing(batch, self.states), **shape,
        )  # fmt: skip
        return y


@triton.jit(do_not_specialize=["table_width"])
def _delta_rule(
    qkv: tl.tensor, beta: tl.tensor, step: tl.tensor, y: tl.tensor, states: tl.tensor, rates: tl.tensor,
    step_bias: tl.tensor, slots: tl.tensor, tables: tl.tensor, query_starts: tl.tensor, lengths: tl.tensor,
    table_width: tl.tensor, state_stride: tl.tensor, HEADS: tl.constexpr, GROUPS: tl.constexpr, KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEPS: tl.constexpr, BETA_SCALE: tl.constexpr,
    FLOOR: tl.constexpr, EPS: tl.constexpr,
) -> None:  # fmt: skip
    """A head has STEPS decays: one, or one for each row."""
    start, count, block, continues = _sequence(tables, table_width, query_starts, lengths)
    head, row, column = tl.program_id(1), tl.arange(0, ROWS), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    has_row, has_column = row < KEY_DIM, column < VALUE_DIM
    cell, both = (head * KEY_DIM + row[:, None]) * VALUE_DIM + column[None, :], has_row[:, None] & has_column[None, :]
    key, value = head // (HEADS // GROUPS) * KEY_DIM + row, head * VALUE_DIM + column
    own_step = head * STEPS + row % STEPS
    rate, bias = tl.load(rates + head), tl.load(step_bias + own_step)
    state = _floats(states + block * state_stride + cell, both & continues)
    for offset in range(0, count):
        token = start + offset
        own = qkv + token * (2 * GROUPS * KEY_DIM + HEADS * VALUE_DIM)
        q, k = _floats(own + key, has_row), _floats(own + GROUPS * KEY_DIM + key, has_row)
        v = _floats(own + 2 * GROUPS * KEY_DIM + value, has_column)
        q /= tl.sqrt((tl.sum(q * q) + EPS) * KEY_DIM)
        k /= tl.sqrt(tl.sum(k * k) + EPS)
        biased = tl.load(step + token * HEADS * STEPS + own_step).to(tl.float32) + bias
        log_decay = FLOOR * tl.sigmoid(rate * biased) if FLOOR != 0 else -rate * _softplus(biased)
        strength = BETA_SCALE * tl.sigmoid(tl.load(beta + token * HEADS + head).to(tl.float32))
        state *= tl.exp(log_decay)[:, None]
        state += k[:, None] * (strength * (v - tl.sum(state * k[:, None], 0)))[None, :]
        tl.store(y + token * HEADS * VALUE_DIM + value, tl.sum(state * q[:, None], 0), mask=has_column)
        slot = tl.load(slots + token)
        if slot >= 0:
            tl.store(states + slot * state_stride + cell, state, mask=both)


class DeltaRule(reference.DeltaRule):
    def __call__(self, qkv: Tensor, beta: Tensor, step: Tensor, batch: Batch, /) -> Tensor:
        y = qkv.new_empty(len(qkv), self.heads.value_width)
        grid, shape = _tiling(self.heads, batch)
        _delta_rule[grid](
            qkv, beta, step, y, self.states, self.rates, self.step_bias, *_addressing(batch, self.states), **shape,
            STEPS=len(self.step_bias) // self.heads.count, BETA_SCALE=self.beta_scale, FLOOR=self.log_decay_floor,
            EPS=reference.L2_NORM_EPS,
        )  # fmt: skip
        return y


def _addressing(batch: Batch, states: Tensor) -> tuple[Tensor | int, ...]:
    """The arguments by which a program finds its sequence's rows and states."""
    tables = batch.block_tables
    return batch.slots, tables, batch.query_starts, batch.lengths, tables.stride(0), states.stride(0)


def _tiling(heads: StateHeads, batch: Batch) -> tuple[tuple[int, int, int], dict[str, int]]:
    """The grid and the sizes that give a program some columns of one head's state."""
    height = triton.next_power_of_2(heads.key_dim)
    columns = min(max(_STATE_FLOATS // height, 1), triton.next_power_of_2(heads.value_dim))
    sizes = {"HEADS": heads.count, "GROUPS": heads.groups, "KEY_DIM": heads.key_dim, "VALUE_DIM": heads.value_dim}
    grid = len(batch.lengths), heads.count, triton.cdiv(heads.value_dim, columns)
    return grid, sizes | {"ROWS": height, "COLUMNS": columns}
