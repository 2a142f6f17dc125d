"""Fused kernels that take each token alone, in the Triton language. All compute in float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trireme.kernels.interface import Batch
from trireme.kernels.operations import HeadNorms
from trireme.kernels.reference.attention import PagedAttention
from trireme.kernels.reference.rows import GroupedNorm, Norm

_COLUMNS = 1024
_HEADS = 8


@triton.jit
def _norm(
    x: tl.tensor, before: tl.tensor, sums: tl.tensor, weight: tl.tensor, bias: tl.tensor, after: tl.tensor,
    y: tl.tensor, size: tl.tensor, eps: tl.tensor, CENTERED: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, WIDTH)
    held, at = column < size, tl.program_id(0).to(tl.int64) * size + column
    values = tl.load(x + at, mask=held, other=0.0).to(tl.float32)
    if before is not None:
        values += tl.load(before + at, mask=held, other=0.0).to(tl.float32)
        tl.store(sums + at, values, mask=held)
    if CENTERED:
        values = tl.where(held, values - tl.sum(values, 0) / size, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 0) / size + eps) * tl.load(weight + column, mask=held, other=0.0)
    if bias is not None:
        values += tl.load(bias + column, mask=held, other=0.0)
    if after is not None:
        values += tl.load(after + at, mask=held, other=0.0).to(tl.float32)
    tl.store(y + at, values, mask=held)


def add_and_norm(x: Tensor, before: Tensor | None, norm: Norm, after: Tensor | None) -> tuple[Tensor, Tensor]:
    """x + before, and norm(x + before) + after."""
    sums = x if before is None else torch.empty_like(x, dtype=torch.promote_types(x.dtype, before.dtype))
    y = torch.empty_like(sums)
    width = triton.next_power_of_2(x.shape[1])
    _norm[len(x),](
        x, before, sums, norm.weight, norm.bias, after, y, x.shape[1], float(norm.eps),
        CENTERED=norm.centered, WIDTH=width, num_warps=min(max(width // 512, 1), 16),
    )  # fmt: skip
    return sums, y


@triton.jit
def _norm_groups(
    x: tl.tensor, weight: tl.tensor, gate: tl.tensor, mean_squares: tl.tensor, y: tl.tensor, width: tl.tensor,
    all_groups: tl.tensor, first_group: tl.tensor, eps: tl.tensor, SIZE: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    row, group, offset = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, PADDED)
    held, column = offset < SIZE, group * SIZE + offset
    values = tl.load(x + row * width + column, mask=held, other=0.0).to(tl.float32)
    if mean_squares is None:
        mean_square = tl.sum(values * values, 0) / SIZE
    else:
        mean_square = tl.load(mean_squares + row * all_groups + first_group + group)
    values *= tl.rsqrt(mean_square + eps) * tl.load(weight + column, mask=held, other=0.0)
    if gate is not None:
        values *= tl.load(gate + row * width + column, mask=held, other=0.0).to(tl.float32)
    tl.store(y + row * width + column, values, mask=held)


def norm_groups(x: Tensor, norm: GroupedNorm, gate: Tensor | None, mean_squares: Tensor | None) -> Tensor:
    y = torch.empty_like(x)
    padded = triton.next_power_of_2(norm.group_size)
    all_groups = 0 if mean_squares is None else mean_squares.shape[1]
    _norm_groups[len(x), x.shape[1] // norm.group_size](
        x, norm.weight, gate, mean_squares, y, x.shape[1], all_groups, norm.first_group, float(norm.eps),
        SIZE=norm.group_size, PADDED=padded, num_warps=min(max(padded // 512, 1), 16),
    )  # fmt: skip
    return y


@triton.jit
def _activate(
    x: tl.tensor, y: tl.tensor, outputs: tl.tensor, KIND: tl.constexpr, GATED: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    held, at = column < outputs, x + row * outputs * (2 if GATED else 1) + column
    values = tl.load(at, mask=held, other=0.0).to(tl.float32)
    if KIND == "silu":
        values *= tl.sigmoid(values)
    elif KIND == "gelu":
        values *= 0.5 + 0.5 * tl.erf(values * 0.7071067811865476)
    elif KIND == "gelu_tanh":  # (1 + tanh(u)) / 2 is the logistic function of 2u.
        values *= tl.sigmoid(1.5957691216057308 * (values + 0.044715 * values * values * values))
    elif KIND == "relu":
        values = tl.where(values < 0, 0.0, values)
    elif KIND == "relu2":
        values = tl.where(values < 0, 0.0, values * values)
    elif KIND == "sigmoid":
        values = tl.sigmoid(values)
    elif KIND == "softplus":
        values = tl.where(values < 0, 0.0, values) + tl.log(1 + tl.exp(-tl.abs(values)))
    if GATED:
        values *= tl.load(at + outputs, mask=held, other=0.0).to(tl.float32)
    tl.store(y + row * outputs + column, values, mask=held)


def activate(x: Tensor, activation: str, gated: bool) -> Tensor:
    y = x.new_empty(len(x), x.shape[1] // (1 + gated))
    _activate[len(y), triton.cdiv(y.shape[1], _COLUMNS)](
        x, y, y.shape[1], KIND=activation, GATED=gated, COLUMNS=_COLUMNS
    )
    return y


@triton.jit
def _statistics(
    x: tl.tensor, held: tl.tensor, given: tl.tensor, eps: tl.tensor, CENTERED: tl.constexpr, DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Each head's mean, and what its norm multiplies by. `given` may point to each head's mean square."""
    mean = tl.sum(x, 1)[:, None] * (1.0 / DIM if CENTERED else 0.0)
    if given is not None:
        variance = tl.load(given)
    else:
        offsets = tl.where(held, x - mean, 0.0) if CENTERED else x
        variance = tl.sum(offsets * offsets, 1)[:, None] / DIM
    return mean, tl.rsqrt(variance + eps)


@triton.jit
def _normed(
    x: tl.tensor, mean: tl.tensor, scale: tl.tensor, weight: tl.tensor, bias: tl.tensor, at: tl.tensor,
    applies: tl.tensor,
) -> tl.tensor:  # fmt: skip
    y = (x - mean) * scale * tl.load(weight + at, mask=applies, other=0.0)
    if bias is not None:
        y += tl.load(bias + at, mask=applies, other=0.0)
    return tl.where(applies, y, x)


@triton.jit
def _rotate_and_cache(
    qkv: tl.tensor, queries: tl.tensor, keys: tl.tensor, values: tl.tensor, slots: tl.tensor, cos: tl.tensor,
    sin: tl.tensor, weight: tl.tensor, bias: tl.tensor, mean_squares: tl.tensor, eps: tl.tensor, CLIP: tl.constexpr,
    NORMED: tl.constexpr, CENTERED: tl.constexpr, AFTER_ROPE: tl.constexpr, INTERLEAVED: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr, PAIRS: tl.constexpr,
    TILE: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """A tile of one token's heads, counted through its queries, keys and values. The first NORMED have a norm."""
    token = tl.program_id(0).to(tl.int64)
    head, d = tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None], tl.arange(0, WIDTH)[None, :]
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    held = (head < HEADS + 2 * KV_HEADS) & (d < tl.where(is_value, VALUE_DIM, DIM))
    turned = (head < HEADS + KV_HEADS) & (d < 2 * PAIRS)
    if INTERLEAVED:
        is_first, partner, pair = d % 2 == 0, d ^ 1, d // 2
    else:
        is_first = d < PAIRS
        partner = tl.where(is_first, d + PAIRS, d - PAIRS)
        pair = tl.minimum(d, partner)
    start = qkv + token * ((HEADS + KV_HEADS) * DIM + KV_HEADS * VALUE_DIM) + head * DIM
    start -= tl.maximum(head - HEADS - KV_HEADS, 0) * (DIM - VALUE_DIM)
    own = tl.load(start + d, mask=held, other=0.0).to(tl.float32)
    other = tl.load(start + partner, mask=turned, other=0.0).to(tl.float32)
    if mean_squares is not None:
        mean_squares += 2 * token + tl.where(is_query, 0, 1)
    if NORMED > 0 and not AFTER_ROPE:
        mean, scale = _statistics(own, held, mean_squares, eps, CENTERED, DIM)
        own = _normed(own, mean, scale, weight, bias, head * DIM + d, held & (head < NORMED))
        other = _normed(other, mean, scale, weight, bias, head * DIM + partner, turned & (head < NORMED))
    if CLIP > 0:
        own, other = tl.clamp(own, -CLIP, CLIP), tl.clamp(other, -CLIP, CLIP)
    if PAIRS > 0:
        cosine = tl.load(cos + token * PAIRS + pair, mask=d < 2 * PAIRS, other=1.0)
        sine = tl.load(sin + token * PAIRS + pair, mask=d < 2 * PAIRS, other=0.0)
        own = tl.where(turned, own * cosine + tl.where(is_first, -other, other) * sine, own)
    if NORMED > 0 and AFTER_ROPE:
        mean, scale = _statistics(own, held, mean_squares, eps, CENTERED, DIM)
        own = _normed(own, mean, scale, weight, bias, head * DIM + d, held & (head < NORMED))
    tl.store(queries + (token * HEADS + head) * DIM + d, own, mask=held & is_query)
    if KV_HEADS > 0:
        place = (tl.load(slots + token) * KV_HEADS + head - HEADS) * DIM + d
        tl.store(keys + place, own, mask=held & (head >= HEADS) & (head < HEADS + KV_HEADS))
        tl.store(values + place - KV_HEADS * DIM, own, mask=held & is_value)


def rotate_and_cache(qkv: Tensor, attention: PagedAttention, batch: Batch, mean_squares: Tensor | None) -> Tensor:
    """Returns the queries, as [tokens, heads, head_dim]."""
    settings = attention.settings
    heads = settings.heads
    norms = settings.norms or HeadNorms(heads=0, eps=0.0)
    if not (settings.writes_cache or norms.heads or settings.clip or batch.rotation):
        return qkv.view(len(qkv), heads.query, heads.dim)
    kv_heads = heads.kv if settings.writes_cache else 0
    queries = qkv.new_empty(len(qkv), heads.query, heads.dim)
    cos, sin = (batch.rotation.cos, batch.rotation.sin) if batch.rotation else (None, None)
    _rotate_and_cache[len(qkv), triton.cdiv(heads.query + 2 * kv_heads, _HEADS)](
        qkv, queries if heads.query else qkv, attention.keys, attention.values, batch.slots, cos, sin,
        attention.norm_weight, attention.norm_bias, mean_squares, float(norms.eps), CLIP=float(settings.clip),
        NORMED=norms.heads, CENTERED=norms.centered, AFTER_ROPE=norms.after_rope,
        INTERLEAVED=settings.interleaved_rope, HEADS=heads.query, KV_HEADS=kv_heads, DIM=heads.dim,
        VALUE_DIM=heads.value_dim, PAIRS=0 if cos is None else cos.shape[1], TILE=_HEADS,
        WIDTH=triton.next_power_of_2(heads.dim),
    )  # fmt: skip
    return queries
