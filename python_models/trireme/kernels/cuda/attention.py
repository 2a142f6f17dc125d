"""Flash attention over the paged cache, in the Triton language.

Keys are split among programs in one of two ways. A decode step of few sequences splits each sequence's equally often.
In any other step a plan gives extra programs to the sequences that have more than their share of the keys. The plan is
made on the device, and the extra programs are bounded, so a CUDA graph can hold it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trireme.kernels.cuda.indexing import find_span, locate_token
from trireme.kernels.interface import Batch
from trireme.kernels.operations import QueryScaling
from trireme.kernels.reference.attention import PagedAttention

_BUSY_PROGRAMS = 512  # About what keeps a large GPU's memory busy. With fewer, a step splits its keys.
_MOST_SPLITS = 64
_KEYS_PER_SPLIT = 128  # At the least.
_PLANNED_SEQUENCES = 256  # The plan takes so many at a time.


@triton.jit
def _load_work(
    query_starts: tl.tensor, lengths: tl.tensor, sequence: tl.tensor, sequences: tl.tensor, longest: tl.tensor,
    GROUP: tl.constexpr, ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The sequences' tiles of queries, and about how many keys each of those reads."""
    there = sequence < sequences
    ends = tl.load(query_starts + sequence + 1, mask=there, other=0)
    count = ends - tl.load(query_starts + sequence, mask=there, other=0)
    keys = tl.minimum(tl.load(lengths + sequence, mask=there, other=0), longest)
    return (count * GROUP + ROWS - 1) // ROWS, keys.to(tl.int64)


@triton.jit(do_not_specialize=["sequences", "longest", "programs"])
def _plan_splits(
    query_starts: tl.tensor, lengths: tl.tensor, extra_starts: tl.tensor, sequences: tl.tensor, longest: tl.tensor,
    programs: tl.tensor, GROUP: tl.constexpr, ROWS: tl.constexpr, LEAST_KEYS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """No split gets more than one part in `programs` of the step's keys, so there are at most so many extra ones.

    Sequence i's are those from extra_starts[i] on: equally many for each of its tiles.
    """
    total = tl.zeros([], tl.int64)
    for first in range(0, sequences, BLOCK):
        tiles, keys = _load_work(query_starts, lengths, first + tl.arange(0, BLOCK), sequences, longest, GROUP, ROWS)
        total += tl.sum(tiles * keys, 0)
    share = tl.maximum(total // programs + 1, LEAST_KEYS)
    before = tl.zeros([], tl.int32)
    for first in range(0, sequences + 1, BLOCK):
        sequence = first + tl.arange(0, BLOCK)
        tiles, keys = _load_work(query_starts, lengths, sequence, sequences, longest, GROUP, ROWS)
        extras = tiles * (tl.maximum(keys - 1, 0) // share).to(tl.int32)
        tl.store(extra_starts + sequence, before + tl.cumsum(extras, 0) - extras, mask=sequence <= sequences)
        before += tl.sum(extras, 0)


@triton.jit
def _planned_splits(
    extra_starts: tl.tensor, query_starts: tl.tensor, sequence: tl.tensor, GROUP: tl.constexpr, ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The sequence's first extra program, and the splits of each of its tiles."""
    count = tl.load(query_starts + sequence + 1) - tl.load(query_starts + sequence)
    first = tl.load(extra_starts + sequence)
    return first, (tl.load(extra_starts + sequence + 1) - first) // tl.maximum(
        (count * GROUP + ROWS - 1) // ROWS, 1
    ) + 1


@triton.jit
def _locate_extra(
    extra: tl.tensor, extra_starts: tl.tensor, query_starts: tl.tensor, sequences: tl.tensor, GROUP: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """An extra program's sequence, the first row of its tile, and its split, which is never the first."""
    sequence = find_span(extra, extra_starts, sequences)
    first, splits = _planned_splits(extra_starts, query_starts, sequence, GROUP, ROWS)
    return sequence, (extra - first) // (splits - 1) * ROWS, (extra - first) % (splits - 1) + 1


@triton.jit
def _part(
    first_extra: tl.tensor, first_row: tl.tensor, splits: tl.tensor, split: tl.tensor, ROWS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The rows that hold a planned split's result. A split tile has at most twice as many as it has extra programs."""
    part = 2 * first_extra + first_row // ROWS * splits + split
    return (part * tl.num_programs(1) + tl.program_id(1)) * ROWS + tl.arange(0, ROWS)


@triton.jit(do_not_specialize=["sequences", "table_width", "splits", "extras"])
def _attend(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, output: tl.tensor, totals: tl.tensor, tables: tl.tensor,
    query_starts: tl.tensor, lengths: tl.tensor, bias: tl.tensor, slopes: tl.tensor, sinks: tl.tensor,
    sequences: tl.tensor, table_width: tl.tensor, splits: tl.tensor, query_stride: tl.tensor, bias_width: tl.tensor,
    bias_origin: tl.tensor, window: tl.tensor, scale: tl.tensor, softcap: tl.tensor, HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, CAUSAL: tl.constexpr, WINDOWED: tl.constexpr,
    CHUNKED: tl.constexpr, CAPPED: tl.constexpr, RELATIVE: tl.constexpr, BETA: tl.constexpr, PERIOD: tl.constexpr,
    OFFSET: tl.constexpr, DECODING: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, WIDTH: tl.constexpr,
    VALUE_DIM: tl.constexpr, chosen: tl.tensor, TOP_K: tl.constexpr, KEY_GROUP: tl.constexpr,
    extra_starts: tl.tensor, extras: tl.tensor, parts: tl.tensor, key_ends: tl.tensor,
) -> None:  # fmt: skip
    """One tile of one sequence's queries that share a KV head, over one split of their keys.

    Row r is head r % GROUP of that group, for the sequence's new token r // GROUP. BETA, PERIOD and OFFSET are
    those of QueryScaling.

    In sparse attention each token has a list of keys: its `chosen` groups of KEY_GROUP keys, and then its unfinished
    group. So each token is taken as a decode step of its own.

    With a plan, the first `extras` programs are its extra ones. A tile that it splits writes to `parts`.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    tile, kv_head, split = tl.program_id(0) - extras, tl.program_id(1), tl.program_id(2)
    if DECODING:
        TILES: tl.constexpr = (GROUP + ROWS - 1) // ROWS
        sequence = tile // TILES
        first_row = tile % TILES * ROWS
    else:  # Sequence i's tiles begin at query_starts[i] * GROUP // ROWS + i, which leaves room for all of them.
        sequence = tile * 0
        after = sequence + sequences
        while after - sequence > 1:
            middle = (sequence + after) // 2
            begun = tl.load(query_starts + middle) * GROUP // ROWS + middle <= tile
            sequence = tl.where(begun, middle, sequence)
            after = tl.where(begun, after, middle)
        first_row = (tile - tl.load(query_starts + sequence) * GROUP // ROWS - sequence) * ROWS
    if extra_starts is not None:
        if tile < 0:
            if tl.program_id(0) >= tl.load(extra_starts + sequences):
                return
            extra = tl.program_id(0)
            sequence, first_row, split = _locate_extra(extra, extra_starts, query_starts, sequences, GROUP, ROWS)
        first_extra, splits = _planned_splits(extra_starts, query_starts, sequence, GROUP, ROWS)
    if chosen is None:
        start = tl.load(query_starts + sequence)
        count = tl.load(query_starts + sequence + 1) - start
        length = tl.load(lengths + sequence)
    else:
        start, count = tile // TILES, 1
        sequence, last = locate_token(start, query_starts, lengths, sequences)
        length = last + 1
    if first_row >= count * GROUP:
        return

    row = first_row + tl.arange(0, ROWS)
    real = row < count * GROUP
    token = (start + row // GROUP).to(tl.int64)
    head = kv_head * GROUP + row % GROUP
    position = length - count + row // GROUP
    d = tl.arange(0, WIDTH)
    held = real[:, None] & (d < DIM)[None, :]
    q = tl.load(queries + (token * query_stride + head * DIM)[:, None] + d[None, :], mask=held, other=0.0)

    low = length * 0
    high = length
    if key_ends is not None:
        key_end = tl.load(key_ends + token, mask=real, other=0)
        high = tl.max(key_end, 0)
    elif CAUSAL:
        high = tl.minimum(length, length - count + (first_row + ROWS - 1) // GROUP + 1)
    if CHUNKED:
        low = (length - count + first_row // GROUP) // window * window
    elif WINDOWED:
        low = tl.maximum(length - count + first_row // GROUP - window + 1, 0)
    if chosen is not None:  # `low` and `high` are then places in the token's list.
        in_groups = tl.minimum(length // KEY_GROUP, TOP_K) * KEY_GROUP
        high = in_groups + length % KEY_GROUP
    share = tl.cdiv(tl.cdiv(high - low, KEYS), splits) * KEYS
    low += split * share
    high = tl.minimum(high, low + share)

    highest = tl.full([ROWS], float("-inf"), tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    sums = tl.zeros([ROWS, WIDTH], tl.float32)
    if sinks is not None:  # The sink is one more key of the first split, with no value.
        highest = tl.where(split == 0, tl.load(sinks + head), highest)
        total = tl.where(split == 0, 1.0, total)
    if BETA != 0:
        scale *= (1 + BETA * tl.log(1.0 + (position + OFFSET) // PERIOD))[:, None]
    for first_key in range(low, high, KEYS):
        key = first_key + tl.arange(0, KEYS)
        there = key < high
        if chosen is not None:
            listed = chosen + start.to(tl.int64) * TOP_K + key // KEY_GROUP
            key = tl.load(listed, mask=key < in_groups, other=length // KEY_GROUP) * KEY_GROUP + key % KEY_GROUP
        block = tl.load(tables + sequence.to(tl.int64) * table_width + key // PAGE, mask=there, other=0)
        place = (((block.to(tl.int64) * PAGE + key % PAGE) * KV_HEADS + kv_head) * DIM)[:, None] + d[None, :]
        cached = there[:, None] & (d < DIM)[None, :]  # What lies beyond may be another request's NaN.
        k = tl.load(keys + place, mask=cached, other=0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        if CAPPED:
            scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)
        ahead = key[None, :] - position[:, None]
        seen = real[:, None] & there[None, :]
        if key_ends is not None:
            seen = seen & (key[None, :] < key_end[:, None])
        elif CAUSAL:
            seen = seen & (ahead <= 0)
        if CHUNKED:
            seen = seen & (ahead >= -(position % window)[:, None])
        elif WINDOWED:
            seen = seen & (ahead > -window)
        if slopes is not None:
            scores += tl.load(slopes + head)[:, None] * ahead
        if bias is not None:
            column = ahead + bias_origin if RELATIVE else key[None, :]
            scores += tl.load(bias + head[:, None] * bias_width + column, mask=seen, other=0.0)
        scores = tl.where(seen, scores, float("-inf"))
        higher = tl.maximum(highest, tl.max(scores, 1))
        anchor = tl.where(higher == float("-inf"), 0.0, higher)
        weights = tl.exp(scores - anchor[:, None])
        kept = tl.exp(highest - anchor)
        v = tl.load(values + place, mask=there[:, None] & (d < VALUE_DIM)[None, :], other=0.0)
        sums = tl.dot(weights.to(v.dtype), v, sums * kept[:, None], input_precision="ieee")
        total = total * kept + tl.sum(weights, 1)
        highest = higher

    total = tl.where(total == 0, 1.0, total)
    stored = real[:, None] & (d < VALUE_DIM)[None, :]
    if extra_starts is None:
        result = (token * HEADS + head) * splits + split
        tl.store(output + result[:, None] * VALUE_DIM + d[None, :], sums / total[:, None], mask=stored)
        if totals is not None:
            tl.store(totals + result, highest + tl.log(total), mask=real)
    elif splits == 1:
        tl.store(output + (token * HEADS + head)[:, None] * VALUE_DIM + d[None, :], sums / total[:, None], mask=stored)
    else:
        part = _part(first_extra, first_row, splits, split, ROWS)
        tl.store(parts + part[:, None] * VALUE_DIM + d[None, :], sums / total[:, None], mask=stored)
        tl.store(totals + part, highest + tl.log(total), mask=real)


@triton.jit(do_not_specialize=["sequences"])
def _merge_planned(
    parts: tl.tensor, totals: tl.tensor, output: tl.tensor, extra_starts: tl.tensor, query_starts: tl.tensor,
    sequences: tl.tensor, HEADS: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr, DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """The first extra program of each tile merges all of that tile's splits."""
    extra = tl.program_id(0)
    if extra >= tl.load(extra_starts + sequences):
        return
    sequence, first_row, own_split = _locate_extra(extra, extra_starts, query_starts, sequences, GROUP, ROWS)
    if own_split > 1:
        return
    first_extra, splits = _planned_splits(extra_starts, query_starts, sequence, GROUP, ROWS)
    row, d = first_row + tl.arange(0, ROWS), tl.arange(0, WIDTH)
    token = (tl.load(query_starts + sequence) + row // GROUP).to(tl.int64)
    real = token < tl.load(query_starts + sequence + 1)
    held = real[:, None] & (d < DIM)[None, :]
    highest = tl.full([ROWS], float("-inf"), tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    sums = tl.zeros([ROWS, WIDTH], tl.float32)
    for split in range(splits):
        part = _part(first_extra, first_row, splits, split, ROWS)
        logs = tl.load(totals + part, mask=real, other=0.0)
        higher = tl.maximum(highest, logs)
        anchor = tl.where(higher == float("-inf"), 0.0, higher)
        weight, kept = tl.exp(logs - anchor), tl.exp(highest - anchor)
        own = tl.load(parts + part[:, None] * DIM + d[None, :], mask=held, other=0.0)
        sums = sums * kept[:, None] + own * weight[:, None]
        total = total * kept + weight
        highest = higher
    head = tl.program_id(1) * GROUP + row % GROUP
    tl.store(output + (token * HEADS + head)[:, None] * DIM + d[None, :], sums / total[:, None], mask=held)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts: tl.tensor, totals: tl.tensor, output: tl.tensor, splits: tl.tensor, DIM: tl.constexpr,
    SPLITS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """`totals` has the logarithm of each split's sum of weights."""
    head = tl.program_id(0).to(tl.int64)
    split, d = tl.arange(0, SPLITS), tl.arange(0, WIDTH)
    logs = tl.load(totals + head * splits + split, mask=split < splits, other=float("-inf"))
    weights = tl.exp(logs - tl.max(logs, 0))
    held = (split < splits)[:, None] & (d < DIM)[None, :]
    own = tl.load(parts + (head * splits + split)[:, None] * DIM + d[None, :], mask=held, other=0.0)
    tl.store(output + head * DIM + d, tl.sum(own * weights[:, None], 0) / tl.sum(weights, 0), mask=d < DIM)


def attend(q: Tensor, attention: PagedAttention, batch: Batch, chosen: Tensor | None = None) -> Tensor:
    """Takes [tokens, heads, head_dim], and returns [tokens, heads, value_dim]."""
    settings = attention.settings
    heads = settings.heads
    sequences = len(batch.lengths)
    group = heads.query // heads.kv  # Query heads that share a KV head.
    width = max(triton.next_power_of_2(heads.dim), 16)
    top_k = 0 if chosen is None else chosen.shape[1]
    decoding = batch.max_query == 1 or chosen is not None
    # Sized to fit the 99 KB of on-chip memory that the smallest Ampere cards have.
    row_bytes = width * q.element_size()
    rows = 16 if decoding else min(max(32768 // row_bytes, 16), 64)
    tiles = len(q) * triton.cdiv(group, rows) if decoding else len(q) * group // rows + sequences
    window = settings.window * settings.causal
    longest = min(batch.max_length, window or top_k * settings.group_size or batch.max_length)
    most_splits = triton.cdiv(longest, _KEYS_PER_SPLIT)
    programs = max(_BUSY_PROGRAMS // heads.kv, 1)  # For each KV head.
    splits = max(min(programs // tiles, most_splits, _MOST_SPLITS), 1) if decoding else 1
    extras = min(programs, tiles * (most_splits - 1)) if splits == 1 and chosen is None else 0
    output = q.new_empty((*q.shape[:2], heads.value_dim))
    parts = totals = extra_starts = None
    if splits > 1 or extras:
        shape = (2 * extras, heads.kv, rows) if extras else (*q.shape[:2], splits)
        parts = q.new_empty((*shape, heads.value_dim), dtype=torch.float32)
        totals = parts.new_empty(shape)
    if extras:
        extra_starts = batch.query_starts.new_empty(sequences + 1)
        _plan_splits[1,](
            batch.query_starts, batch.lengths, extra_starts, sequences, longest, programs, GROUP=group, ROWS=rows,
            LEAST_KEYS=_KEYS_PER_SPLIT, BLOCK=_PLANNED_SEQUENCES,
        )  # fmt: skip
    bias = settings.bias if settings.slopes is None else None
    scaling = settings.query_scaling or QueryScaling(beta=0.0, period=1)
    _attend[extras + tiles, heads.kv, splits](
        q, attention.keys, attention.values, parts if splits > 1 else output, totals, batch.block_tables,
        batch.query_starts, batch.lengths, bias, settings.slopes, settings.sinks, sequences,
        batch.block_tables.stride(0), splits, q.stride(0),
        0 if bias is None else bias.stride(0), settings.bias_origin, window, float(settings.scale),
        float(settings.softcap), HEADS=heads.query, KV_HEADS=heads.kv, DIM=heads.dim, PAGE=attention.keys.shape[1],
        CAUSAL=settings.causal, WINDOWED=window > 0, CHUNKED=settings.chunked, CAPPED=settings.softcap > 0,
        RELATIVE=settings.bias_origin >= 0, BETA=scaling.beta, PERIOD=scaling.period, OFFSET=scaling.offset,
        DECODING=decoding, ROWS=rows, KEYS=min(max(16384 // row_bytes, 16), 64), WIDTH=width,
        VALUE_DIM=heads.value_dim, chosen=chosen, TOP_K=top_k, KEY_GROUP=settings.group_size,
        extra_starts=extra_starts, extras=extras, parts=parts if extras else None,
        key_ends=batch.key_ends if settings.causal else None, num_stages=2,
    )  # fmt: skip
    if extras:
        _merge_planned[extras, heads.kv](
            parts, totals, output, extra_starts, batch.query_starts, sequences, HEADS=heads.query, GROUP=group,
            ROWS=rows, DIM=heads.value_dim, WIDTH=width,
        )  # fmt: skip
    if splits > 1:
        _merge[len(q) * heads.query,](
            parts, totals, output, splits, DIM=heads.value_dim, SPLITS=_MOST_SPLITS, WIDTH=width
        )
    return output
