"""Latent attention and its indexer, in the Triton language. The products with each head's matrix are cuBLAS's."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trireme.kernels.cuda.indexing import MOST_SPLITS, key_splits, list_best, load_rotated, locate_token, padded
from trireme.kernels.interface import Batch
from trireme.kernels.reference import latent as reference

# The queries in a tile, which share each read of the keys. Each has a sum as wide as the latent in registers.
_DECODE_ROWS = 16
_PREFILL_ROWS = 32
_INDEX_KEYS = 64
_INDEX_SCORES = 1 << 26  # The indexer scores so many keys at a time, to bound their memory.


@triton.jit
def _cache_row(
    rows: tl.tensor, cache: tl.tensor, slots: tl.tensor, norm: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    block_stride: tl.tensor, eps: tl.tensor, NORMED: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Norms the first NORMED features of one token's row, rotates the rest, and caches it."""
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token)
    source, target = rows + token * SIZE, cache + slot // PAGE * block_stride + slot % PAGE * SIZE
    d = tl.arange(0, WIDTH)
    if NORMED > 0:
        latent = tl.load(source + d, mask=d < NORMED, other=0.0).to(tl.float32)
        latent *= tl.rsqrt(tl.sum(latent * latent, 0) / NORMED + eps) * tl.load(norm + d, mask=d < NORMED, other=0.0)
        tl.store(target + d, latent, mask=d < NORMED)
    held = d < SIZE - NORMED
    key = load_rotated(source + NORMED, d, held, cos + token * PAIRS, sin + token * PAIRS, PAIRS, INTERLEAVED)
    tl.store(target + NORMED + d, key, mask=held)


@triton.jit(do_not_specialize=["sequences", "table_width", "splits"])
def _attend_latents(
    absorbed: tl.tensor, queries: tl.tensor, cache: tl.tensor, chosen: tl.tensor, output: tl.tensor, totals: tl.tensor,
    tables: tl.tensor, query_starts: tl.tensor, lengths: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    sequences: tl.tensor, table_width: tl.tensor, splits: tl.tensor, block_stride: tl.tensor, scale: tl.tensor,
    beta: tl.tensor, PERIOD: tl.constexpr, OFFSET: tl.constexpr, TOP_K: tl.constexpr, HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr, LATENT: tl.constexpr, ROPE: tl.constexpr, PAGE: tl.constexpr, INTERLEAVED: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, WIDTH: tl.constexpr, ROPE_WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Some heads of up to TOKENS neighbours in a sequence, over one split of their keys."""
    token, split = tl.program_id(0).to(tl.int64), tl.program_id(2)
    sequence, position = locate_token(token, query_starts, lengths, sequences)
    if (token - tl.load(query_starts + sequence)) % TOKENS != 0:  # It is in an earlier token's tile.
        return
    tokens = tl.minimum(tl.load(lengths + sequence) - position, TOKENS)
    offset = tl.arange(0, ROWS) // (ROWS // TOKENS)
    head = tl.program_id(1) * (ROWS // TOKENS) + tl.arange(0, ROWS) % (ROWS // TOKENS)
    real = (offset < tokens) & (head < HEADS)
    offset = tl.minimum(offset, tokens - 1)
    row, angles = (token + offset) * HEADS + head, (token + offset)[:, None] * (ROPE // 2)
    d, r = tl.arange(0, WIDTH)[None, :], tl.arange(0, ROPE_WIDTH)[None, :]
    q = tl.load(absorbed + row[:, None] * LATENT + d, mask=real[:, None] & (d < LATENT), other=0.0)
    rope_q = load_rotated(
        queries + (row[:, None] + 1) * HEAD_SIZE - ROPE, r, real[:, None] & (r < ROPE), cos + angles, sin + angles,
        ROPE // 2, INTERLEAVED,
    ).to(q.dtype)  # fmt: skip
    own_scale = scale * (1 + beta * tl.log((1 + (position + offset + OFFSET) // PERIOD).to(tl.float32)))

    count = position + tokens
    if chosen is not None:
        count = tl.minimum(count, TOP_K)
    share = tl.cdiv(tl.cdiv(count, KEYS), splits) * KEYS
    low = split * share
    high = tl.minimum(count, low + share)
    highest = tl.full([ROWS], float("-inf"), tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    sums = tl.zeros([ROWS, WIDTH], tl.float32)
    for first_key in range(low, high, KEYS):
        key = first_key + tl.arange(0, KEYS)
        there = key < high  # What lies beyond may be another request's NaN.
        if chosen is not None:
            key = tl.load(chosen + token * TOP_K + key, mask=there, other=0)
        block = tl.load(tables + sequence * table_width + key // PAGE, mask=there, other=0)
        cached = cache + (block.to(tl.int64) * block_stride + key % PAGE * (LATENT + ROPE))[:, None]
        latents = tl.load(cached + d, mask=there[:, None] & (d < LATENT), other=0.0)
        rope_keys = tl.load(cached + LATENT + r, mask=there[:, None] & (r < ROPE), other=0.0)
        scores = tl.dot(q, tl.trans(latents), input_precision="ieee")
        scores = tl.dot(rope_q, tl.trans(rope_keys), scores, input_precision="ieee")
        seen = there[None, :] & (key[None, :] <= (position + offset)[:, None])
        scores = tl.where(seen, scores * own_scale[:, None], float("-inf"))
        higher = tl.maximum(highest, tl.max(scores, 1))
        weights = tl.exp(scores - higher[:, None])
        kept = tl.exp(highest - higher)
        sums = tl.dot(weights.to(latents.dtype), latents, sums * kept[:, None], input_precision="ieee")
        total = total * kept + tl.sum(weights, 1)
        highest = higher

    total = tl.where(total == 0, 1.0, total)
    result = row * splits + split
    tl.store(output + result[:, None] * LATENT + d, sums / total[:, None], mask=real[:, None] & (d < LATENT))
    if totals is not None:
        tl.store(totals + result, highest + tl.log(total), mask=real)


@triton.jit(do_not_specialize=["splits"])
def _merge_latents(
    parts: tl.tensor, totals: tl.tensor, output: tl.tensor, splits: tl.tensor, LATENT: tl.constexpr,
    SPLITS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Some columns of one head. `totals` has the logarithm of each split's sum of weights."""
    head = tl.program_id(0).to(tl.int64)
    split, d = tl.arange(0, SPLITS), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    logs = tl.load(totals + head * splits + split, mask=split < splits, other=float("-inf"))
    weights = tl.exp(logs - tl.max(logs, 0))
    held = (split < splits)[:, None] & (d < LATENT)[None, :]
    own = tl.load(parts + (head * splits + split)[:, None] * LATENT + d[None, :], mask=held, other=0.0)
    tl.store(output + head * LATENT + d, tl.sum(own * weights[:, None], 0) / tl.sum(weights, 0), mask=d < LATENT)


@triton.jit(do_not_specialize=["first_token", "sequences", "table_width", "longest"])
def _score_keys(
    queries: tl.tensor, weights: tl.tensor, cache: tl.tensor, scores: tl.tensor, tables: tl.tensor,
    query_starts: tl.tensor, lengths: tl.tensor, cos: tl.tensor, sin: tl.tensor, first_token: tl.tensor,
    sequences: tl.tensor, table_width: tl.tensor, longest: tl.tensor, block_stride: tl.tensor, TOP_K: tl.constexpr,
    HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """One split of one token's keys. Each score is stored as an int32 that sorts as it does."""
    row = tl.program_id(0).to(tl.int64)
    token = first_token + row
    sequence, position = locate_token(token, query_starts, lengths, sequences)
    if position < TOP_K:  # All its keys are chosen.
        return
    head, d = tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    q = load_rotated(
        queries + (token * HEADS + head) * SIZE, d, (head < HEADS) & (d < SIZE), cos + token * PAIRS,
        sin + token * PAIRS, PAIRS, INTERLEAVED,
    ).to(cache.dtype.element_ty)  # fmt: skip
    weight = tl.load(weights + token * HEADS + head, mask=head < HEADS, other=0.0).to(tl.float32)
    for first_key in range(tl.program_id(1) * KEYS, position + 1, tl.num_programs(1) * KEYS):
        key = first_key + tl.arange(0, KEYS)
        there = key <= position
        block = tl.load(tables + sequence * table_width + key // PAGE, mask=there, other=0)
        cached = cache + (block.to(tl.int64) * block_stride + key % PAGE * SIZE)[:, None]
        keys = tl.load(cached + d, mask=there[:, None] & (d < SIZE), other=0.0)
        products = tl.dot(q, tl.trans(keys), input_precision="ieee")
        bits = tl.sum(tl.maximum(products, 0.0) * weight, 0).to(tl.int32, bitcast=True)
        tl.store(scores + row * longest + key, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), mask=there)


class LatentAttention(reference.LatentAttention):
    def __call__(self, absorbed: Tensor, queries: Tensor, kv: Tensor, chosen: Tensor | None, batch: Batch, /) -> Tensor:
        settings = self.settings
        scaling = settings.query_scaling
        assert batch.rotation
        _cache(kv, self.cache, batch, settings.interleaved, self.norm, settings.norm_eps)
        tokens, heads, latent_size = len(kv), settings.heads, settings.latent_size
        top_k = 0 if chosen is None else chosen.shape[1]
        splits = key_splits(tokens * triton.cdiv(heads, _DECODE_ROWS), min(batch.max_length, top_k or batch.max_length))
        rows, tile_tokens = _DECODE_ROWS, 1
        if splits == 1 and batch.max_query > 1 and absorbed.element_size() == 2:
            tile_heads = min(int(triton.next_power_of_2(heads)), _PREFILL_ROWS)
            # With an indexer, each token has keys of its own.
            rows, tile_tokens = (padded(tile_heads), 1) if top_k else (_PREFILL_ROWS, _PREFILL_ROWS // tile_heads)
        output = parts = torch.empty_like(absorbed)
        totals = None
        if splits > 1:
            parts = absorbed.new_empty((tokens, heads, splits, latent_size), dtype=torch.float32)
            totals = parts.new_empty(parts.shape[:3])
        width = padded(latent_size)
        # Sized to fit the 99 KB of on-chip memory that the smallest Ampere cards have.
        keys = min(max(32768 // (width * absorbed.element_size()), 16), 64)
        _attend_latents[tokens, triton.cdiv(heads, rows // tile_tokens), splits](
            absorbed, queries, self.cache, chosen, parts, totals, batch.block_tables, batch.query_starts, batch.lengths,
            batch.rotation.cos, batch.rotation.sin, len(batch.lengths), batch.block_tables.stride(0), splits,
            self.cache.stride(0), float(settings.scale), float(scaling.beta), PERIOD=scaling.period,
            OFFSET=scaling.offset, TOP_K=top_k, HEADS=heads, HEAD_SIZE=queries.shape[1] // heads, LATENT=latent_size,
            ROPE=settings.rope_size, PAGE=self.cache.shape[1], INTERLEAVED=settings.interleaved, TOKENS=tile_tokens,
            ROWS=rows, KEYS=keys, WIDTH=width, ROPE_WIDTH=padded(settings.rope_size), num_stages=2,
            num_warps=rows // 4,
        )  # fmt: skip
        if splits > 1:
            _merge_latents[tokens * heads, triton.cdiv(latent_size, 128)](
                parts, totals, output, splits, LATENT=latent_size, SPLITS=MOST_SPLITS, COLUMNS=128
            )
        return output


class Indexer(reference.Indexer):
    def __call__(self, queries: Tensor, keys: Tensor, weights: Tensor, batch: Batch, /) -> Tensor:
        indexer = self.operation
        assert batch.rotation
        _cache(keys, indexer.cache, batch, indexer.interleaved)
        tokens, size = keys.shape
        sequences, longest = len(batch.lengths), batch.max_length
        chosen = keys.new_empty((tokens, indexer.top_k), dtype=torch.int32)
        scores = chosen.new_empty((min(max(_INDEX_SCORES // longest, 1), tokens), longest))
        for first in range(0, tokens, len(scores)):
            count = min(len(scores), tokens - first)
            _score_keys[count, key_splits(count, longest)](
                queries, weights, indexer.cache, scores, batch.block_tables, batch.query_starts, batch.lengths,
                batch.rotation.cos, batch.rotation.sin, first, sequences, batch.block_tables.stride(0), longest,
                indexer.cache.stride(0), TOP_K=indexer.top_k, HEADS=indexer.heads, SIZE=size,
                PAGE=indexer.cache.shape[1], PAIRS=batch.rotation.cos.shape[1], INTERLEAVED=indexer.interleaved,
                ROWS=padded(indexer.heads), KEYS=_INDEX_KEYS, WIDTH=padded(size), num_stages=2,
            )  # fmt: skip
            list_best(scores[:count], chosen, first, batch)
        return chosen


def _cache(
    rows: Tensor, cache: Tensor, batch: Batch, interleaved: bool, norm: Tensor | None = None, eps: float = 0.0
) -> None:
    """`norm` is for as many of each row's first features as it is long."""
    assert batch.rotation
    _cache_row[len(rows),](
        rows, cache, batch.slots, norm, batch.rotation.cos, batch.rotation.sin, cache.stride(0), float(eps),
        NORMED=0 if norm is None else len(norm), SIZE=rows.shape[1], PAGE=cache.shape[1],
        PAIRS=batch.rotation.cos.shape[1], INTERLEAVED=interleaved, WIDTH=padded(rows.shape[1]),
    )  # fmt: skip
