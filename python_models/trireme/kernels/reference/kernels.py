"""The kernels in plain torch, for any device: the oracle for the others."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from trireme.kernels.interface import Attention, Batch, Change, Heads, Mixer, Ranks, Recorded, Rotation, Stack
from trireme.kernels.memory import lazy_zeros
from trireme.kernels.packed import Packed

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
}
_UNPACKED_ELEMENTS = 1 << 24  # A quantized matrix is multiplied so much at a time, to bound the copy's memory.
_SCORES = 1 << 26  # Likewise for attention.


@dataclass(frozen=True)
class Matrix:
    pieces: list[Tensor | Packed]
    changes: list[Change]
    activation: str
    gated: bool
    dtype: torch.dtype


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    bias: Tensor | None
    eps: float
    centered: bool


@dataclass(frozen=True)
class PagedAttention:
    settings: Attention
    keys: Tensor  # [blocks, block_size, kv_heads, head_dim]
    values: Tensor


@dataclass(frozen=True)
class StatefulMixer:
    weights: Mixer
    inputs: Tensor  # [blocks, taps - 1, channels]: the convolution's last
    states: Tensor  # [blocks, channels, states]


class ReferenceKernels:
    description = "reference (plain torch)"
    block_size = 32
    queued = False
    adapters: Tensor | None = None

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = self.activations = dtype
        self._wide = torch.promote_types(dtype, torch.float32)

    def on(self, adapters: Tensor | None) -> Self:
        kernels = copy.copy(self)
        kernels.adapters = adapters
        return kernels

    def prepare_matrix(
        self,
        weight: Tensor | Packed,
        bias: Tensor | None = None,
        activation: str = "none",
        gated: bool = False,
        large: bool = False,
    ) -> Matrix:
        return self.prepare_composite([weight], [Change(bias)], activation, gated, large)

    def prepare_composite(
        self, pieces: Sequence[Tensor | Packed], changes: Sequence[Change], activation: str, gated: bool, large: bool
    ) -> Matrix:
        dtype = self._wide if large and self.dtype == torch.float16 else self.dtype
        pieces = [piece.to(self.device) if isinstance(piece, Packed) else self._own(piece, dtype) for piece in pieces]
        changes = [Change(*(x if x is None else self._own(x, dtype) for x in vars(c).values())) for c in changes]
        return Matrix(list(pieces), list(changes), activation, gated, dtype)

    def prepare_norm(self, weight: Tensor, bias: Tensor | None, eps: float, centered: bool) -> Norm:
        return Norm(self._own(weight, self._wide), None if bias is None else self._own(bias, self._wide), eps, centered)

    def block_bytes(self, layers: Sequence[Heads]) -> int:
        return sum(2 * self.block_size * heads.kv * heads.dim for heads in layers) * self.dtype.itemsize

    def allocate_cache(self, layers: Sequence[Heads], blocks: int) -> list[Tensor]:
        return [lazy_zeros((2, blocks, self.block_size, h.kv, h.dim), self.dtype, self.device) for h in layers]

    def prepare_attention(self, attention: Attention, cache: Tensor) -> PagedAttention:
        bias, slopes = (
            None if x is None else x.to(self.device).contiguous() for x in (attention.bias, attention.slopes)
        )
        norms = attention.norms and (attention.norms[0].to(self.device), attention.norms[1].to(self.device))
        return PagedAttention(replace(attention, bias=bias, slopes=slopes, norms=norms), cache[0], cache[1])

    def prepare_mixers(self, layers: Sequence[Mixer], blocks: int) -> list[StatefulMixer]:
        return [
            StatefulMixer(
                Mixer(*(weight.to(self.device).contiguous() for weight in vars(mixer).values())),
                lazy_zeros((blocks, *mixer.filter.T.shape), torch.float32, self.device)[:, 1:],
                lazy_zeros((blocks, *mixer.a.shape), torch.float32, self.device),
            )
            for mixer in layers
        ]

    def embed(self, ids: Tensor, table: Matrix) -> Tensor:
        [weight] = table.pieces
        return weight.rows(ids).to(table.dtype) if isinstance(weight, Packed) else F.embedding(ids, weight)

    def record(self, stack: Stack, width: int) -> Recorded:
        return lambda x, batches: stack(self.on(batches[0].adapters), x, batches)

    def linear(self, x: Tensor, matrix: Matrix | list[Matrix], residual: Tensor | None = None) -> Tensor:
        if isinstance(matrix, list):
            return self._by_adapter(matrix, lambda own: self.linear(x, own, residual))
        inputs, [first, *others] = x.to(matrix.dtype), matrix.pieces
        if isinstance(first, Tensor) and not others and not matrix.changes[1:] and matrix.changes[0].up is None:
            y = F.linear(inputs, first, matrix.changes[0].bias)
        else:
            products = [self._multiply(inputs, piece) for piece in matrix.pieces]
            sums = torch.cat(products, dim=1) if others else products[0]
            y = self._by_adapter(matrix.changes, lambda change: _changed(inputs, sums, change))
        y = self._activate(y, matrix.activation, matrix.gated)
        return y if residual is None else y + residual

    def sum(self, x: Tensor, ranks: Ranks, residual: Tensor | None = None) -> Tensor:
        return ranks.sum(x) if residual is None else ranks.sum(x) + residual

    def norm(self, x: Tensor, norm: Norm | list[Norm], residual: Tensor | None = None) -> Tensor:
        if isinstance(norm, list):
            return self._by_adapter(norm, lambda own: self._norm(x, own, residual))
        return self._norm(x, norm, residual)

    def _norm(self, x: Tensor, norm: Norm, residual: Tensor | None) -> Tensor:
        wide, shape = x.to(self._wide), x.shape[-1:]
        y = (
            F.layer_norm(wide, shape, norm.weight, None, norm.eps)
            if norm.centered
            else F.rms_norm(wide, shape, norm.weight, norm.eps)
        )
        y = (y if norm.bias is None else y + norm.bias).to(x.dtype)
        return y if residual is None else y + residual

    def attention(self, qkv: Tensor, attention: PagedAttention, batch: Batch) -> Tensor:
        heads, qkv = attention.settings.heads, qkv.to(self.dtype)
        q = (
            self._rotate_and_cache(qkv, attention, batch)
            if attention.settings.caches
            else qkv.view(len(qkv), -1, heads.dim)
        )
        return (self._attend(q, attention, batch) if heads.query else q).flatten(1)

    def convolve(self, x: Tensor, mixer: StatefulMixer, batch: Batch) -> Tensor:
        outputs, weights = [], mixer.weights
        for rows, past in _recurrences(batch, mixer.inputs):
            inputs = torch.cat([past, x[rows].float()])
            past.copy_(inputs[len(inputs) - len(past) :])
            outputs.append((inputs.unfold(0, weights.filter.shape[1], 1) * weights.filter).sum(-1) + weights.bias)
        return F.silu(torch.cat(outputs)).to(x.dtype)

    def scan(
        self, x: Tensor, step: Tensor, selection: Tensor, gate: Tensor, mixer: StatefulMixer, batch: Batch
    ) -> Tensor:
        weights, inputs, dt = mixer.weights, x.float(), F.softplus(step.float())
        b, c = selection[:, -2 * weights.a.shape[1] :].float().chunk(2, dim=1)
        y = inputs * weights.d
        for rows, state in _recurrences(batch, mixer.states):
            for t in range(rows.start, rows.stop):
                state.mul_((dt[t, :, None] * weights.a).exp()).addr_(dt[t] * inputs[t], b[t])
                y[t] += state @ c[t]
        return (y * gate).to(x.dtype)

    def _activate(self, y: Tensor, activation: str, gated: bool) -> Tensor:
        if not gated:
            return ACTIVATIONS[activation](y)
        gate, up = y.chunk(2, dim=-1)
        return ACTIVATIONS[activation](gate) * up

    def _rotate_and_cache(self, qkv: Tensor, attention: PagedAttention, batch: Batch) -> Tensor:
        """Returns the queries, as [tokens, heads, head_dim]."""
        settings, heads = attention.settings, attention.settings.heads
        q, k, v = qkv.view(len(qkv), -1, heads.dim).split([heads.query, heads.kv, heads.kv], dim=1)
        if settings.norms:
            pairs = zip((q, k), settings.norms, strict=True)
            q, k = (self.norm(x, Norm(weight.to(self._wide), None, settings.norm_eps, False)) for x, weight in pairs)
        if batch.rotation:
            q, k = _rotate(q, batch.rotation), _rotate(k, batch.rotation)
        attention.keys.flatten(0, 1)[batch.slots] = k
        attention.values.flatten(0, 1)[batch.slots] = v
        queries: Tensor = q
        return queries

    def _multiply(self, x: Tensor, weight: Tensor | Packed) -> Tensor:
        if isinstance(weight, Tensor):
            return F.linear(x, weight)
        count = max(_UNPACKED_ELEMENTS // weight.inputs, 1)
        parts = (weight.rows(slice(start, start + count)) for start in range(0, len(weight), count))
        return torch.cat([F.linear(x, part.to(x.dtype)) for part in parts], dim=1)

    def _by_adapter(self, variants: Sequence[Any], compute: Callable[[Any], Tensor]) -> Tensor:
        """Computes every row in every way, so that the host need not know which rows are whose."""
        y = compute(variants[0])
        for number, variant in enumerate(variants):
            if self.adapters is not None and variant is not variants[0]:
                y = compute(variant).where((self.adapters == number)[:, None], y)
        return y

    def _attend(self, q: Tensor, attention: PagedAttention, batch: Batch) -> Tensor:
        """Takes and returns [tokens, heads, head_dim]."""
        outputs, settings = [], attention.settings
        queries = q.split(batch.query_starts.diff().tolist())
        for query, table, length in zip(queries, batch.block_tables, batch.lengths.tolist(), strict=True):
            blocks = table[: math.ceil(length / self.block_size)]
            keys, values = (x[blocks].flatten(0, 1)[:length].to(self._wide) for x in (attention.keys, attention.values))
            end = length - len(query)
            for some in query.split(max(_SCORES // (length * settings.heads.query), 1)):
                grouped, end = some.to(self._wide).unflatten(1, (settings.heads.kv, -1)), end + len(some)
                scores = torch.einsum("qhgd,khd->hgqk", grouped, keys) * settings.scale
                weights = _adjust(scores.flatten(0, 1), settings, end).softmax(-1).view(scores.shape)
                outputs.append(torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1, 2))
        return torch.cat(outputs).to(q.dtype)

    def _own(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """A copy, as the tensor may be a view of a mapped file that someone could overwrite."""
        return torch.empty(tensor.shape, dtype=dtype, device=self.device).copy_(tensor)


def _changed(x: Tensor, sums: Tensor, change: Change) -> Tensor:
    y = sums if change.gain is None else sums * change.gain
    if change.down is not None and change.up is not None:
        y = y + F.linear(F.linear(x, change.down), change.up)
    return y if change.bias is None else y + change.bias


def _adjust(scores: Tensor, settings: Attention, end: int) -> Tensor:
    """Caps, biases and masks [heads, queries, keys]; the queries' positions are those just before `end`."""
    count, length = scores.shape[1:]
    keys = torch.arange(length, device=scores.device)
    ahead = keys - torch.arange(end - count, end, device=scores.device)[:, None]
    if settings.softcap:
        scores = (scores / settings.softcap).tanh() * settings.softcap
    if settings.bias is not None:
        scores = scores + settings.bias[:, keys[None] if settings.bias_origin < 0 else ahead + settings.bias_origin]
    if settings.causal:
        scores = scores.masked_fill((ahead > 0) | (ahead <= -(settings.window or length)), -math.inf)
    return scores


def _rotate(x: Tensor, rotation: Rotation) -> Tensor:
    pairs = rotation.cos.shape[1]
    cos, sin = rotation.cos[:, None], rotation.sin[:, None]
    a, b, rest = x.float().split([pairs, pairs, x.shape[-1] - 2 * pairs], dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1).to(x.dtype)


def _recurrences(batch: Batch, states: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Each sequence's rows and its state, which is cleared if the sequence is new."""
    starts, blocks = batch.query_starts.tolist(), batch.block_tables[:, 0].tolist()
    for start, end, length, block in zip(starts, starts[1:], batch.lengths.tolist(), blocks, strict=False):
        yield slice(start, end), states[block].zero_() if length == end - start else states[block]
