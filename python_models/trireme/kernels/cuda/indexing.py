"""What the kernels that give each token its own keys share: finding a token, rotating it, and listing its best keys."""

import triton
import triton.language as tl
from torch import Tensor

from trireme.kernels.interface import Batch

_BUSY_PROGRAMS = 512  # About what keeps a large GPU's memory busy. With fewer, a step splits each token's keys.
MOST_SPLITS = 64
_KEYS_PER_SPLIT = 128  # At the least.


@triton.jit
def find_span(index: tl.tensor, starts: tl.tensor, spans: tl.tensor) -> tl.tensor:
    """The last of so many spans that starts at or before the index."""
    span = index * 0
    after = span + spans
    while after - span > 1:
        middle = (span + after) // 2
        begun = tl.load(starts + middle) <= index
        span = tl.where(begun, middle, span)
        after = tl.where(begun, after, middle)
    return span


@triton.jit
def locate_token(token: tl.tensor, query_starts: tl.tensor, lengths: tl.tensor, sequences: tl.tensor) -> tl.tensor:
    """The token's sequence, and its position in that."""
    sequence = find_span(token, query_starts, sequences)
    return sequence, (tl.load(lengths + sequence) - tl.load(query_starts + sequence + 1) + token).to(tl.int32)


@triton.jit
def load_rotated(
    x: tl.tensor, d: tl.tensor, held: tl.tensor, cos: tl.tensor, sin: tl.tensor, PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """x[d] in float32, with the first dimensions turned. Each pair comes out as i and i + PAIRS."""
    turned, is_second, pair = d < 2 * PAIRS, d >= PAIRS, d % PAIRS
    if INTERLEAVED:
        own = tl.where(turned, 2 * pair + is_second.to(tl.int32), d)
        partner = own ^ 1
    else:
        own = d
        partner = tl.where(is_second, pair, pair + PAIRS)
    values = tl.load(x + own, mask=held, other=0.0).to(tl.float32) * tl.load(cos + pair, mask=turned, other=1.0)
    others = tl.load(x + partner, mask=held & turned, other=0.0).to(tl.float32)
    return values + tl.where(is_second, others, -others) * tl.load(sin + pair, mask=turned, other=0.0)


@triton.jit(do_not_specialize=["first_token", "sequences", "longest"])
def _list_best_keys(
    scores: tl.tensor, chosen: tl.tensor, query_starts: tl.tensor, lengths: tl.tensor, first_token: tl.tensor,
    sequences: tl.tensor, longest: tl.tensor, TOP_K: tl.constexpr, GROUP_SIZE: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """For one token. It finds the lowest chosen score four bits at a time, and then lists the keys in order."""
    row = tl.program_id(0).to(tl.int64)
    token = first_token + row
    _, position = locate_token(token, query_starts, lengths, sequences)
    position = (position + 1) // GROUP_SIZE - 1  # Where keys are chosen in groups, each complete group is one key.
    own, listed, offsets = scores + row * longest, chosen + token * TOP_K, tl.arange(0, KEYS)
    if position < TOP_K:
        for first in range(0, TOP_K, KEYS):
            key = first + offsets
            tl.store(listed + key, tl.where(key <= position, key, -1), mask=key < TOP_K)
        return

    lowest = row * 0 - (1 << 31)
    step = row * 0 + (1 << 28)
    higher = position * 0  # How many scores are too high for the bits still to be found to reach.
    for _digit in range(8):
        bounds = (lowest + tl.arange(0, 16) * step).to(tl.int32)
        counts = tl.zeros([16], tl.int32)
        for first in range(0, position + 1, KEYS):
            there = first + offsets <= position
            reached = tl.load(own + first + offsets, mask=there, other=0)[None, :] >= bounds[:, None]
            counts += tl.sum((reached & there[None, :]).to(tl.int32), 1)
        lowest += (tl.sum((counts >= TOP_K).to(tl.int32), 0) - 1) * step
        higher = tl.maximum(higher, tl.max(tl.where(counts < TOP_K, counts, 0), 0))
        step = step // 16

    ties_left = TOP_K - higher
    for first in range(0, position + 1, KEYS):
        key = first + offsets
        score = tl.load(own + key, mask=key <= position, other=0)
        tied = (score == lowest) & (key <= position)
        taken = ((score > lowest) & (key <= position)) | (tied & (tl.cumsum(tied.to(tl.int32), 0) <= ties_left))
        tl.store(listed + tl.cumsum(taken.to(tl.int32), 0) - 1, key, mask=taken)
        listed += tl.sum(taken.to(tl.int32), 0)
        ties_left -= tl.sum(tied.to(tl.int32), 0)


def list_best(scores: Tensor, chosen: Tensor, first_token: int, batch: Batch, group_size: int = 1) -> None:
    """Fills the rows of `chosen` from `first_token` on. `scores` has a row of int32 for each of those tokens."""
    top_k = chosen.shape[1]
    _list_best_keys[len(scores),](
        scores, chosen, batch.query_starts, batch.lengths, first_token, len(batch.lengths), scores.shape[1],
        TOP_K=top_k, GROUP_SIZE=group_size, KEYS=min(16 * padded(top_k), 1024), num_warps=8,
    )  # fmt: skip


def key_splits(programs: int, keys: int) -> int:
    return max(min(_BUSY_PROGRAMS // programs, -(-keys // _KEYS_PER_SPLIT), MOST_SPLITS), 1)


def padded(size: int) -> int:
    """A tile's side is a power of two, and at least 16 in a product."""
    return max(int(triton.next_power_of_2(size)), 16)
