"""Penalties and sampling in the Triton language. A filter searches for its threshold, so nothing is sorted.

A token's distance is how far its score lies below the row's highest, so its weight is exp(-distance).
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trireme.kernels.reference import sampling as reference
from trireme.kernels.sampling import IN_ANSWER, Setting

_TILE = 1024  # Tokens of the vocabulary that a program holds at a time.
_LARGEST = tl.constexpr(reference.LARGEST)
_LARGEST_BITS = tl.constexpr(0x7F7FFFFF)
_IN_ANSWER = tl.constexpr(IN_ANSWER)
_SETTINGS = tl.constexpr(len(Setting))
_INVERSE_TEMPERATURE = tl.constexpr(Setting.INVERSE_TEMPERATURE.value)
_TOP_K = tl.constexpr(Setting.TOP_K.value)
_TOP_P = tl.constexpr(Setting.TOP_P.value)
_MIN_P_DISTANCE = tl.constexpr(Setting.MIN_P_DISTANCE.value)
_TYPICAL_P = tl.constexpr(Setting.TYPICAL_P.value)
_UNIFORM = tl.constexpr(Setting.UNIFORM.value)
_REPETITION_PENALTY = tl.constexpr(Setting.REPETITION_PENALTY.value)
_PRESENCE_PENALTY = tl.constexpr(Setting.PRESENCE_PENALTY.value)
_FREQUENCY_PENALTY = tl.constexpr(Setting.FREQUENCY_PENALTY.value)
_COUNTS_ROW = tl.constexpr(Setting.COUNTS_ROW.value)


@triton.jit
def _finite(x: tl.tensor) -> tl.tensor:
    """Clamps an infinity, and keeps a NaN."""
    return tl.where(x > _LARGEST, _LARGEST, tl.where(x < -_LARGEST, -_LARGEST, x))


@triton.jit(do_not_specialize=["most_drafts"])
def _penalize(
    logits: tl.tensor, settings: tl.tensor, counts: tl.tensor, drafts: tl.tensor, most_drafts: tl.tensor,
    row_stride: tl.tensor, size: tl.tensor, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """One tile of one row. It touches only the logits of tokens that have occurred."""
    row = tl.program_id(0).to(tl.int64)
    own = settings + row * _SETTINGS
    counts_row = tl.load(own + _COUNTS_ROW).to(tl.int64)
    if counts_row < 0:
        return
    token = tl.program_id(1) * TILE + tl.arange(0, TILE)
    count = tl.load(counts + counts_row * size + token, mask=token < size, other=0)
    if drafts is not None:
        for number in range(most_drafts):
            count += tl.where(token == tl.load(drafts + row * most_drafts + number), _IN_ANSWER, 0)
    x = tl.load(logits + row * row_stride + token, mask=count > 0, other=0.0)
    factor = tl.load(own + _REPETITION_PENALTY).to(tl.float32)
    x = _finite(tl.where(x < 0, x * factor, x / factor))
    times = count // _IN_ANSWER
    cost = times * tl.load(own + _FREQUENCY_PENALTY).to(tl.float32) + tl.load(own + _PRESENCE_PENALTY).to(tl.float32)
    tl.store(logits + row * row_stride + token, tl.where(times > 0, _finite(x - _finite(cost)), x), mask=count > 0)


@triton.jit
def _highest(logits: tl.tensor, size: tl.tensor, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The highest logit, with a NaN as infinity, and the first token that has it."""
    offset = tl.arange(0, TILE)
    highest = tl.full([TILE], float("-inf"), tl.float32)
    best = tl.zeros([TILE], tl.int32)
    for first in range(0, size, TILE):
        x = tl.load(logits + first + offset, mask=first + offset < size, other=float("-inf"))
        x = tl.where(x != x, float("inf"), x)
        best = tl.where(x > highest, first + offset, best)
        highest = tl.maximum(highest, x)
    top = tl.max(highest, 0)
    return top, tl.min(tl.where(highest == top, best, size), 0)


@triton.jit
def _weigh(
    logits: tl.tensor, token: tl.tensor, size: tl.tensor, highest: tl.tensor, scale: tl.tensor, limit: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The tokens' distances, and their weights. Those that lie beyond the limit weigh nothing."""
    distance = (highest - tl.load(logits + token, mask=token < size, other=float("-inf"))) * scale
    return distance, tl.where(distance <= limit, tl.exp(-distance), 0.0)


@triton.jit
def _moments(
    logits: tl.tensor, size: tl.tensor, highest: tl.tensor, scale: tl.tensor, limit: tl.tensor, TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The total weight within the limit, and the mean distance under those weights."""
    total = tl.zeros([TILE], tl.float32)
    moment = tl.zeros([TILE], tl.float32)
    for first in range(0, size, TILE):
        distance, weight = _weigh(logits, first + tl.arange(0, TILE), size, highest, scale, limit)
        total += weight
        moment += weight * tl.where(weight > 0, distance, 0.0)
    return tl.sum(total, 0), tl.sum(moment, 0) / tl.sum(total, 0)


@triton.jit
def _radius(
    logits: tl.tensor, size: tl.tensor, highest: tl.tensor, scale: tl.tensor, limit: tl.tensor, centre: tl.tensor,
    wanted: tl.tensor, COUNTING: tl.constexpr, TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The least radius around the distance `centre` that holds the wanted weight, or so many tokens if COUNTING.

    Positive floats are in the order of their bits, so each pass over the row finds four more bits of it.
    """
    low = tl.zeros([], tl.int64)
    step = low + (1 << 28)
    for _digit in range(8):
        bits = tl.minimum(low + (tl.arange(0, 16) + 1) * step - 1, _LARGEST_BITS)
        radii = bits.to(tl.int32).to(tl.float32, bitcast=True)
        sums = tl.zeros([16, TILE], tl.float32)
        for first in range(0, size, TILE):
            distance, weight = _weigh(logits, first + tl.arange(0, TILE), size, highest, scale, limit)
            inside = tl.abs(distance - centre)[None, :] <= radii[:, None]
            sums += tl.where(inside, 1.0 if COUNTING else weight[None, :], 0.0)
        held = tl.sum(sums, 1)
        low += tl.minimum(tl.sum(((held < wanted) | (held == 0)).to(tl.int32), 0), 15) * step
        step = step // 16
    return tl.minimum(low, _LARGEST_BITS).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _sample(
    logits: tl.tensor, settings: tl.tensor, ids: tl.tensor, highests: tl.tensor, row_stride: tl.tensor,
    size: tl.tensor, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """One row. Top-k, top-p and min-p each lower a limit on the distance. Typical-p keeps a band around its mean."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * row_stride
    own = settings + row * _SETTINGS
    highest, best = _highest(logits, size, TILE)
    tl.store(highests + row, highest)
    scale = tl.load(own + _INVERSE_TEMPERATURE).to(tl.float32)
    if (scale == 0) | (tl.abs(highest) > _LARGEST):
        tl.store(ids + row, best)
        return

    centre = tl.zeros([], tl.float32)
    limit = centre + _LARGEST
    radius = limit
    top_k = tl.load(own + _TOP_K).to(tl.float32)
    if (top_k > 0) & (top_k < size):
        limit = _radius(logits, size, highest, scale, limit, centre, top_k, True, TILE)
    top_p = tl.load(own + _TOP_P).to(tl.float32)
    if top_p < 1:
        total, _ = _moments(logits, size, highest, scale, limit, TILE)
        limit = tl.minimum(limit, _radius(logits, size, highest, scale, limit, centre, top_p * total, False, TILE))
    limit = tl.minimum(limit, tl.load(own + _MIN_P_DISTANCE).to(tl.float32))
    typical_p = tl.load(own + _TYPICAL_P).to(tl.float32)
    if typical_p < 1:
        total, centre = _moments(logits, size, highest, scale, limit, TILE)
        radius = _radius(logits, size, highest, scale, limit, centre, typical_p * total, False, TILE)

    offset = tl.arange(0, TILE)
    totals = tl.zeros([TILE], tl.float64)
    for first in range(0, size, TILE):
        distance, weight = _weigh(logits, first + offset, size, highest, scale, limit)
        totals += tl.where(tl.abs(distance - centre) <= radius, weight, 0.0).to(tl.float64)
    left = tl.load(own + _UNIFORM) * tl.sum(totals, 0)
    # The last token with any weight that begins at or before the draw. So rounding cannot pick one that is ruled out.
    drawn = tl.zeros([TILE], tl.int32)
    for first in range(0, size, TILE):
        distance, weight = _weigh(logits, first + offset, size, highest, scale, limit)
        kept = tl.where(tl.abs(distance - centre) <= radius, weight, 0.0).to(tl.float64)
        drawn = tl.where((kept > 0) & (tl.cumsum(kept, 0) - kept <= left), first + offset, drawn)
        left -= tl.sum(kept, 0)
    tl.store(ids + row, tl.max(drawn, 0))


class Penalize(reference.Penalize):
    def __call__(self, logits: Tensor, settings: Tensor, counts: Tensor, drafts: Tensor | None, /) -> None:
        rows, size = logits.shape
        most_drafts = 0 if drafts is None else drafts.shape[1]
        _penalize[rows, -(-size // _TILE)](
            logits, settings, counts, drafts, most_drafts, logits.stride(0), size, TILE=_TILE
        )


class Sample(reference.Sample):
    def __call__(self, logits: Tensor, settings: Tensor, /) -> tuple[Tensor, Tensor]:
        rows, size = logits.shape
        ids = logits.new_empty(rows, dtype=torch.int64)
        highest = logits.new_empty(rows)
        _sample[rows,](logits, settings, ids, highest, logits.stride(0), size, TILE=_TILE, num_warps=8)
        return ids, highest
