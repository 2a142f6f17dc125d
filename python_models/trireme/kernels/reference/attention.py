"""Attention over the paged cache, in plain torch."""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from trireme.kernels import operations as ops
from trireme.kernels.interface import Batch, Kernels, Rotation
from trireme.kernels.reference.rows import at_least_float32

_SCORES = 1 << 26  # A long prompt's scores are computed so many at a time, to bound their memory.


class PagedAttention:
    def __init__(self, operation: ops.PagedAttention, kernels: Kernels) -> None:
        self.settings = _on_device(operation.settings, kernels.device)
        self.keys, self.values = operation.cache  # Each is [blocks, block_size, kv_heads, head_dim].
        self._dtype = kernels.dtype
        self._wide = at_least_float32(kernels.dtype)

    def __call__(self, qkv: Tensor, batch: Batch, /) -> Tensor:
        heads = self.settings.heads
        qkv = qkv.to(self._dtype)
        if self.settings.writes_cache:
            queries = self._rotate_and_cache(qkv, batch)
        else:
            queries = qkv.view(len(qkv), -1, heads.dim)
        return (self._attend(queries, batch) if heads.query else queries).flatten(1)

    def _rotate_and_cache(self, qkv: Tensor, batch: Batch) -> Tensor:
        """Returns the queries, as [tokens, heads, head_dim]."""
        heads = self.settings.heads
        queries: Tensor
        queries, keys, values = qkv.view(len(qkv), -1, heads.dim).split([heads.query, heads.kv, heads.kv], dim=1)
        if self.settings.norms:
            queries = self._norm(queries, self.settings.norms[0])
            keys = self._norm(keys, self.settings.norms[1])
        if batch.rotation:
            queries = _rotate(queries, batch.rotation)
            keys = _rotate(keys, batch.rotation)
        self.keys.flatten(0, 1)[batch.slots] = keys
        self.values.flatten(0, 1)[batch.slots] = values
        return queries

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return F.rms_norm(x.to(self._wide), weight.shape, weight.to(self._wide), self.settings.norm_eps).to(x.dtype)

    def _attend(self, queries: Tensor, batch: Batch) -> Tensor:
        """Takes and returns [tokens, heads, head_dim]."""
        by_sequence = queries.split(batch.query_starts.diff().tolist())
        sequences = zip(by_sequence, batch.block_tables, batch.lengths.tolist(), strict=True)
        return torch.cat([self._attend_one(*sequence) for sequence in sequences]).to(queries.dtype)

    def _attend_one(self, queries: Tensor, block_table: Tensor, length: int) -> Tensor:
        settings = self.settings
        block_size = self.keys.shape[1]
        first_query = length - len(queries)
        first_key = max(first_query - settings.window + 1, 0) if settings.window else 0
        key_positions = torch.arange(first_key, length, device=queries.device)
        places = block_table[key_positions // block_size], key_positions % block_size
        keys = self.keys[places].to(self._wide)
        values = self.values[places].to(self._wide)

        outputs = []
        tile = max(_SCORES // (len(keys) * settings.heads.query), 1)
        query_positions = torch.arange(first_query, length, device=queries.device)
        for some, positions in zip(queries.split(tile), query_positions.split(tile), strict=True):
            grouped = some.to(self._wide).unflatten(1, (settings.heads.kv, -1))
            scores = torch.einsum("qhgd,khd->hgqk", grouped, keys) * settings.scale
            weights = _adjust(scores.flatten(0, 1), settings, positions, key_positions).softmax(-1)
            outputs.append(torch.einsum("hgqk,khd->qhgd", weights.view(scores.shape), values).flatten(1, 2))
        return torch.cat(outputs)


def _on_device(settings: ops.AttentionSettings, device: torch.device) -> ops.AttentionSettings:
    return replace(
        settings,
        bias=None if settings.bias is None else settings.bias.to(device).contiguous(),
        slopes=None if settings.slopes is None else settings.slopes.to(device).contiguous(),
        norms=settings.norms and (settings.norms[0].to(device), settings.norms[1].to(device)),
    )


def _adjust(scores: Tensor, settings: ops.AttentionSettings, query_positions: Tensor, key_positions: Tensor) -> Tensor:
    """Caps, biases and masks [heads, queries, keys] scores."""
    ahead = key_positions - query_positions[:, None]
    if settings.softcap:
        scores = (scores / settings.softcap).tanh() * settings.softcap
    if settings.bias is not None:
        columns = key_positions[None] if settings.bias_origin < 0 else ahead + settings.bias_origin
        scores = scores + settings.bias[:, columns]
    if settings.causal:
        scores = scores.masked_fill(ahead > 0, -math.inf)
    if settings.window:
        scores = scores.masked_fill(ahead <= -settings.window, -math.inf)
    return scores


def _rotate(x: Tensor, rotation: Rotation) -> Tensor:
    pairs = rotation.cos.shape[1]
    cos, sin = rotation.cos[:, None], rotation.sin[:, None]
    first, second, rest = x.float().split([pairs, pairs, x.shape[-1] - 2 * pairs], dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1).to(x.dtype)
