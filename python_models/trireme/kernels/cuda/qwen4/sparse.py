"""The indexer over groups of keys, in the Triton language. attention.py reads the groups that it chooses."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trireme.kernels.cuda.indexing import key_splits, list_best, load_rotated, locate_token, padded
from trireme.kernels.interface import Batch
from trireme.kernels.reference import sparse as reference

_SCORES = 1 << 26  # It scores so many groups at a time, to bound their memory.


@triton.jit(do_not_specialize=["sequences"])
def _cache_token(
    keys: tl.tensor, cos: tl.tensor, sin: tl.tensor, cached_keys: tl.tensor, angles: tl.tensor, slots: tl.tensor,
    query_starts: tl.tensor, lengths: tl.tensor, sequences: tl.tensor, block_stride: tl.tensor,
    GROUP_SIZE: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr, PAIRS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Caches one token's key, and its angles too if it begins a group."""
    token = tl.program_id(0).to(tl.int64)
    _, position = locate_token(token, query_starts, lengths, sequences)
    slot = tl.load(slots + token)
    block, offset = slot // PAGE * block_stride, slot % PAGE
    d = tl.arange(0, WIDTH)
    tl.store(cached_keys + block + offset * SIZE + d, tl.load(keys + token * SIZE + d, mask=d < SIZE), mask=d < SIZE)
    if position % GROUP_SIZE == 0:
        row = angles + block + offset // GROUP_SIZE * 2 * PAIRS
        tl.store(row + d, tl.load(cos + token * PAIRS + d, mask=d < PAIRS), mask=d < PAIRS)
        tl.store(row + PAIRS + d, tl.load(sin + token * PAIRS + d, mask=d < PAIRS), mask=d < PAIRS)


@triton.jit
def _block_of(table: tl.tensor, position: tl.tensor, block_stride: tl.tensor, PAGE: tl.constexpr) -> tl.tensor:
    """Where this position's block begins in each of the cache's tensors."""
    return tl.load(table + position // PAGE).to(tl.int64) * block_stride


@triton.jit(do_not_specialize=["sequences", "table_width"])
def _compress_group(
    keys: tl.tensor, angles: tl.tensor, compressed: tl.tensor, norm: tl.tensor, tables: tl.tensor,
    query_starts: tl.tensor, lengths: tl.tensor, sequences: tl.tensor, table_width: tl.tensor, block_stride: tl.tensor,
    eps: tl.tensor, GROUP_SIZE: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr, PAIRS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Makes the key of the group that one token ends, if it ends one. All is read from the cache."""
    sequence, last = locate_token(tl.program_id(0).to(tl.int64), query_starts, lengths, sequences)
    if (last + 1) % GROUP_SIZE != 0:
        return
    table = tables + sequence * table_width
    first = last + 1 - GROUP_SIZE
    d = tl.arange(0, WIDTH)
    held, turned, pair = d < SIZE, d < 2 * PAIRS, d % PAIRS
    partner = tl.where(d < PAIRS, pair + PAIRS, pair)  # The other dimension that the rotation reads.

    own = tl.zeros([WIDTH], tl.float32)
    other = tl.zeros([WIDTH], tl.float32)
    for member in range(GROUP_SIZE):
        key = keys + _block_of(table, first + member, block_stride, PAGE) + (first + member) % PAGE * SIZE
        own += tl.load(key + d, mask=held, other=0.0).to(tl.float32) / GROUP_SIZE
        other += tl.load(key + partner, mask=turned, other=0.0).to(tl.float32) / GROUP_SIZE
    scale = tl.rsqrt(tl.sum(own * own, 0) / SIZE + eps)
    own *= scale * tl.load(norm + d, mask=held, other=0.0)
    other *= scale * tl.load(norm + partner, mask=turned, other=0.0)

    row = angles + _block_of(table, first, block_stride, PAGE) + first % PAGE // GROUP_SIZE * 2 * PAIRS
    cos = tl.load(row + pair, mask=turned, other=1.0).to(tl.float32)
    sin = tl.load(row + PAIRS + pair, mask=turned, other=0.0).to(tl.float32)
    target = compressed + _block_of(table, last, block_stride, PAGE) + last % PAGE // GROUP_SIZE * SIZE
    tl.store(target + d, own * cos + tl.where(d < PAIRS, -other, other) * sin, mask=held)


@triton.jit(do_not_specialize=["first_token", "sequences", "table_width", "longest"])
def _score_groups(
    queries: tl.tensor, compressed: tl.tensor, scores: tl.tensor, tables: tl.tensor, query_starts: tl.tensor,
    lengths: tl.tensor, cos: tl.tensor, sin: tl.tensor, first_token: tl.tensor, sequences: tl.tensor,
    table_width: tl.tensor, longest: tl.tensor, block_stride: tl.tensor, TOP_K: tl.constexpr, HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr, PAIRS: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, GROUPS: tl.constexpr,
) -> None:  # fmt: skip
    """One split of one token's groups. No score is negative, so its bits sort as it does."""
    row = tl.program_id(0).to(tl.int64)
    token = first_token + row
    sequence, position = locate_token(token, query_starts, lengths, sequences)
    complete = (position + 1) // GROUP_SIZE
    if complete <= TOP_K:  # All are chosen.
        return
    head, d = tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    q = load_rotated(
        queries + (token * HEADS + head) * SIZE, d, (head < HEADS) & (d < SIZE), cos + token * PAIRS,
        sin + token * PAIRS, PAIRS, False,
    ).to(compressed.dtype.element_ty)  # fmt: skip
    for first_group in range(tl.program_id(1) * GROUPS, complete, tl.num_programs(1) * GROUPS):
        group = first_group + tl.arange(0, GROUPS)
        there = group < complete
        last = (group + 1) * GROUP_SIZE - 1
        block = tl.load(tables + sequence * table_width + last // PAGE, mask=there, other=0)
        cached = compressed + (block.to(tl.int64) * block_stride + last % PAGE // GROUP_SIZE * SIZE)[:, None]
        keys = tl.load(cached + d, mask=there[:, None] & (d < SIZE), other=0.0)
        products = tl.dot(q, tl.trans(keys), input_precision="ieee")
        score = tl.sum(tl.where(products > 0, products, 0.0), 0)
        tl.store(scores + row * longest + group, score.to(tl.int32, bitcast=True), mask=there)


class GroupIndexer(reference.GroupIndexer):
    def __call__(self, queries: Tensor, keys: Tensor, batch: Batch, /) -> Tensor:
        assert batch.rotation
        indexer, cache = self.operation, self.cache
        cos, sin = batch.rotation.cos, batch.rotation.sin
        tokens, size = keys.shape
        sequences = len(batch.lengths)
        table_width, block_stride = batch.block_tables.stride(0), cache.keys.stride(0)
        shape = {"GROUP_SIZE": indexer.group_size, "SIZE": size, "PAGE": cache.keys.shape[1]}
        shape |= {"PAIRS": cos.shape[1], "WIDTH": padded(size)}
        _cache_token[tokens,](
            keys, cos, sin, cache.keys, cache.angles, batch.slots, batch.query_starts, batch.lengths, sequences,
            block_stride, **shape,
        )  # fmt: skip
        _compress_group[tokens,](
            cache.keys, cache.angles, cache.compressed, self.norm, batch.block_tables, batch.query_starts,
            batch.lengths, sequences, table_width, block_stride, float(indexer.norm_eps), **shape,
        )  # fmt: skip

        longest = max(batch.max_length // indexer.group_size, 1)
        chosen = keys.new_empty((tokens, indexer.top_k), dtype=torch.int32)
        scores = chosen.new_empty((min(max(_SCORES // longest, 1), tokens), longest))
        # Sized to fit the 99 KB of on-chip memory that the smallest Ampere cards have.
        tile = min(max(32768 // (padded(size) * keys.element_size()), 16), 64)
        for first in range(0, tokens, len(scores)):
            count = min(len(scores), tokens - first)
            _score_groups[count, key_splits(count, longest)](
                queries, cache.compressed, scores, batch.block_tables, batch.query_starts, batch.lengths, cos, sin,
                first, sequences, table_width, longest, block_stride, TOP_K=indexer.top_k, HEADS=indexer.heads,
                ROWS=padded(indexer.heads), GROUPS=tile, num_stages=2, **shape,
            )  # fmt: skip
            list_best(scores[:count], chosen, first, batch, indexer.group_size)
        return chosen
