"""Fused kernels that take each token alone, in the Triton language. All compute in float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trireme.kernels.interface import Batch
from trireme.kernels.reference.attention import PagedAttention
from trireme.kernels.reference.rows import Norm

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
def _rotate_and_cache(
    qkv: tl.tensor, queries: tl.tensor, keys: tl.tensor, values: tl.tensor, slots: tl.tensor, cos: tl.tensor,
    sin: tl.tensor, query_norm: tl.tensor, key_norm: tl.tensor, eps: tl.tensor, HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAIRS: tl.constexpr, TILE: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """A tile of one token's heads, counted through its queries, keys and values."""
    token = tl.program_id(0).to(tl.int64)
    head, d = tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None], tl.arange(0, WIDTH)[None, :]
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    held = (head < HEADS + 2 * KV_HEADS) & (d < DIM)
    partner = tl.where(d < PAIRS, d + PAIRS, d - PAIRS)
    start = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * DIM
    plain = tl.load(start + d, mask=held, other=0.0).to(tl.float32)
    own = plain
    other = tl.load(start + partner, mask=held & (d < 2 * PAIRS), other=0.0).to(tl.float32)
    if query_norm is not None:
        scale = tl.rsqrt(tl.sum(plain * plain, 1) / DIM + eps)[:, None]
        own *= scale * tl.where(is_query, tl.load(query_norm + d, mask=d < DIM), tl.load(key_norm + d, mask=d < DIM))
        turned = d < 2 * PAIRS
        other *= scale * tl.where(
            is_query,
            tl.load(query_norm + partner, mask=turned, other=0.0),
            tl.load(key_norm + partner, mask=turned, other=0.0),
        )
    if PAIRS > 0:
        angle = token * PAIRS + tl.minimum(d, partner)
        own *= tl.load(cos + angle, mask=d < 2 * PAIRS, other=1.0)
        own += tl.where(d < PAIRS, -other, other) * tl.load(sin + angle, mask=d < 2 * PAIRS, other=0.0)
    place = (tl.load(slots + token) * KV_HEADS + head - HEADS) * DIM + d
    tl.store(queries + (token * HEADS + head) * DIM + d, own, mask=held & is_query)
    tl.store(keys + place, own, mask=held & (head >= HEADS) & (head < HEADS + KV_HEADS))
    tl.store(values + place - KV_HEADS * DIM, plain, mask=held & is_value)


def rotate_and_cache(qkv: Tensor, attention: PagedAttention, batch: Batch) -> Tensor:
    """Returns the queries, as [tokens, heads, head_dim]."""
    settings = attention.settings
    heads = settings.heads
    queries = qkv.new_empty(len(qkv), heads.query, heads.dim)
    cos, sin = (batch.rotation.cos, batch.rotation.sin) if batch.rotation else (None, None)
    _rotate_and_cache[len(qkv), triton.cdiv(heads.query + 2 * heads.kv, _HEADS)](
        qkv, queries if heads.query else qkv, attention.keys, attention.values, batch.slots, cos, sin,
        *(settings.norms or (None, None)), float(settings.norm_eps), HEADS=heads.query, KV_HEADS=heads.kv,
        DIM=heads.dim, PAIRS=0 if cos is None else cos.shape[1], TILE=_HEADS, WIDTH=triton.next_power_of_2(heads.dim),
    )  # fmt: skip
    return queries
