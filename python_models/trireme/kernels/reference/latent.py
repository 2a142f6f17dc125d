"""Latent attention and its indexer, in plain torch."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from trireme.kernels import latent as ops
from trireme.kernels.interface import Batch, Kernels
from trireme.kernels.reference.rows import at_least_float32, own_copy

_SCORES = 1 << 26  # A long prompt's scores are computed so many at a time, to bound their memory.


class HeadwiseLinear:
    def __init__(self, operation: ops.HeadwiseLinear, kernels: Kernels) -> None:
        self._weight = own_copy(operation.weight, kernels.dtype, kernels.device)

    def __call__(self, x: Tensor, residual: Tensor | None = None, /) -> Tensor:
        heads, outputs, inputs = self._weight.shape
        by_head = x.to(self._weight.dtype).unflatten(1, (heads, -1))[:, :, :inputs].transpose(0, 1)
        y = torch.bmm(by_head, self._weight.mT).transpose(0, 1).reshape(len(x), heads * outputs).contiguous()
        return y if residual is None else y + residual


class LatentAttention:
    def __init__(self, operation: ops.LatentAttention, kernels: Kernels) -> None:
        self.settings = operation.settings
        self.cache = operation.cache
        self.norm = own_copy(operation.norm, at_least_float32(kernels.dtype), kernels.device)

    def __call__(self, absorbed: Tensor, queries: Tensor, kv: Tensor, chosen: Tensor | None, batch: Batch, /) -> Tensor:
        settings = self.settings
        wide = self.norm.dtype
        latents, rope_keys = kv.to(wide).split([settings.latent_size, settings.rope_size], dim=1)
        latents = F.rms_norm(latents, self.norm.shape, self.norm, settings.norm_eps)
        rope_keys = _rotate(rope_keys[:, None], batch, settings.interleaved)[:, 0]
        _write(self.cache, torch.cat([latents, rope_keys], dim=1), batch)

        rope_queries = queries.to(wide).unflatten(1, (settings.heads, -1))[:, :, -settings.rope_size :]
        rope_queries = _rotate(rope_queries, batch, settings.interleaved)
        whole_queries = torch.cat([absorbed.to(wide).unflatten(1, (settings.heads, -1)), rope_queries], dim=2)
        outputs = [
            self._attend(whole_queries[rows], positions, keys.to(wide), None if chosen is None else chosen[rows])
            for rows, positions, keys in _tiles(self.cache, batch, settings.heads)
        ]
        return torch.cat(outputs).flatten(1).to(absorbed.dtype)

    def _attend(self, queries: Tensor, positions: Tensor, keys: Tensor, chosen: Tensor | None) -> Tensor:
        """Takes [tokens, heads, features] queries of one sequence, and all of its keys."""
        settings = self.settings
        scaling = settings.query_scaling
        scales = settings.scale * (1 + scaling.beta * ((positions + scaling.offset) // scaling.period).log1p())
        scores = queries @ keys.T * scales[:, None, None]
        seen = torch.arange(len(keys), device=keys.device) <= positions[:, None]
        if chosen is not None:
            listed = seen.new_zeros(len(queries), 1 + len(keys)).scatter_(1, 1 + chosen.long(), True)
            seen &= listed[:, 1:]  # The first column takes the padding of -1.
        return scores.masked_fill(~seen[:, None], -math.inf).softmax(-1) @ keys[:, : settings.latent_size]


class Indexer:
    def __init__(self, operation: ops.Indexer, kernels: Kernels) -> None:
        self.operation = operation

    def __call__(self, queries: Tensor, keys: Tensor, weights: Tensor, batch: Batch, /) -> Tensor:
        indexer = self.operation
        queries = _rotate(queries.float().unflatten(1, (indexer.heads, -1)), batch, indexer.interleaved)
        _write(indexer.cache, _rotate(keys.float()[:, None], batch, indexer.interleaved)[:, 0], batch)
        choices = [
            self._choose(queries[rows], weights[rows].float(), positions, cached.float())
            for rows, positions, cached in _tiles(indexer.cache, batch, indexer.heads)
        ]
        return torch.cat(choices).int()

    def _choose(self, queries: Tensor, weights: Tensor, positions: Tensor, keys: Tensor) -> Tensor:
        top_k = self.operation.top_k
        scores = ((queries @ keys.T).relu() * weights[:, :, None]).sum(1)
        scores = scores.masked_fill(torch.arange(len(keys), device=keys.device) > positions[:, None], -math.inf)
        best = scores.argsort(dim=1, descending=True, stable=True)[:, :top_k].sort(dim=1).values
        return F.pad(best.masked_fill(best > positions[:, None], -1), (0, top_k - best.shape[1]), value=-1)


def _write(cache: Tensor, rows: Tensor, batch: Batch) -> None:
    block_size = cache.shape[1]
    cache[batch.slots // block_size, batch.slots % block_size] = rows.to(cache.dtype)


def _tiles(cache: Tensor, batch: Batch, heads: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Some of one sequence's new tokens at a time: their rows, their positions, and the sequence's cached rows."""
    block_size = cache.shape[1]
    ends = batch.query_starts.tolist()
    for table, length, start, end in zip(batch.block_tables, batch.lengths.tolist(), ends, ends[1:], strict=False):
        positions = torch.arange(length, device=cache.device)
        keys = cache[table[positions // block_size], positions % block_size]
        tile = max(_SCORES // (length * heads), 1)
        for first in range(start, end, tile):
            last = min(first + tile, end)
            yield slice(first, last), positions[length - end + first : length - end + last], keys


def _rotate(x: Tensor, batch: Batch, interleaved: bool) -> Tensor:
    """Turns the first dimensions of [tokens, heads, features]. Each pair comes out as i and i + pairs."""
    assert batch.rotation
    cos, sin = batch.rotation.cos[:, None], batch.rotation.sin[:, None]
    turned, rest = x.tensor_split([2 * cos.shape[-1]], dim=-1)
    first, second = (turned[..., 0::2], turned[..., 1::2]) if interleaved else turned.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)
