"""Attention over the paged cache, in plain torch."""

import math
from collections.abc import Sequence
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
        self.norm_weight, self.norm_bias = norm_tables(operation.settings, kernels.device)

    def __call__(
        self, qkv: Tensor, batch: Batch, mean_squares: Tensor | None = None, chosen: Tensor | None = None, /
    ) -> Tensor:
        queries = self._rotate_and_cache(qkv.to(self._dtype), batch, mean_squares)
        return (self._attend(queries, batch, chosen) if self.settings.heads.query else queries).flatten(1)

    def _rotate_and_cache(self, qkv: Tensor, batch: Batch, mean_squares: Tensor | None) -> Tensor:
        """Returns the queries, as [tokens, heads, head_dim]."""
        settings = self.settings
        heads = settings.heads
        norms = settings.norms
        first_value = heads.query + heads.kv
        if heads.value_dim != heads.dim and settings.writes_cache:
            values = qkv[:, first_value * heads.dim :].unflatten(1, (heads.kv, heads.value_dim))
            padded = F.pad(values, (0, heads.dim - heads.value_dim))
            qkv = torch.cat([qkv[:, : first_value * heads.dim], padded.flatten(1)], dim=1)
        x = qkv.view(len(qkv), -1, heads.dim).to(self._wide)
        if norms and not norms.after_rope:
            x = self._norm(x, mean_squares)
        if settings.clip:
            x = x.clamp(-settings.clip, settings.clip)
        if batch.rotation:
            turned = rotate(x[:, :first_value], batch.rotation, settings.interleaved_rope)
            x = torch.cat([turned, x[:, first_value:]], dim=1)
        if norms and norms.after_rope:
            x = self._norm(x, mean_squares)
        x = x.to(qkv.dtype)
        if settings.writes_cache:
            self.keys.flatten(0, 1)[batch.slots] = x[:, heads.query : first_value]
            self.values.flatten(0, 1)[batch.slots] = x[:, first_value:]
        return x[:, : heads.query]

    def _norm(self, x: Tensor, mean_squares: Tensor | None) -> Tensor:
        """Takes and returns [tokens, heads, head_dim]."""
        norms = self.settings.norms
        assert norms and self.norm_weight is not None
        normed = x[:, : norms.heads]
        if norms.centered:
            normed = normed - normed.mean(-1, keepdim=True)
        if mean_squares is None:
            variance = normed.square().mean(-1)
        else:
            is_query = torch.arange(norms.heads, device=x.device) < self.settings.heads.query
            variance = torch.where(is_query, mean_squares[:, :1], mean_squares[:, 1:])
        normed = normed * (variance[:, :, None] + norms.eps).rsqrt() * self.norm_weight
        if self.norm_bias is not None:
            normed = normed + self.norm_bias
        return torch.cat([normed, x[:, norms.heads :]], dim=1)

    def _attend(self, queries: Tensor, batch: Batch, chosen: Tensor | None) -> Tensor:
        """Takes [tokens, heads, head_dim], and returns [tokens, heads, value_dim]."""
        counts = batch.query_starts.diff().tolist()
        choices = [None] * len(counts) if chosen is None else chosen.split(counts)
        key_ends = [None] * len(counts) if batch.key_ends is None else batch.key_ends.split(counts)
        lengths = batch.lengths.tolist()
        sequences = zip(queries.split(counts), choices, key_ends, batch.block_tables, lengths, strict=True)
        outputs = [self._attend_one(*sequence) for sequence, count in zip(sequences, counts, strict=True) if count]
        return torch.cat(outputs).to(queries.dtype)

    def _attend_one(
        self, queries: Tensor, chosen: Tensor | None, key_ends: Tensor | None, block_table: Tensor, length: int
    ) -> Tensor:
        settings = self.settings
        block_size = self.keys.shape[1]
        first_query = length - len(queries)
        first_key = max(first_query - settings.window + 1, 0) if settings.window else 0
        key_positions = torch.arange(first_key, length, device=queries.device)
        places = block_table[key_positions // block_size], key_positions % block_size
        keys = self.keys[places].to(self._wide)
        values = self.values[places][..., : settings.heads.value_dim].to(self._wide)

        outputs = []
        tile = max(_SCORES // (len(keys) * settings.heads.query), 1)
        query_positions = torch.arange(first_query, length, device=queries.device)
        for some, positions in zip(queries.split(tile), query_positions.split(tile), strict=True):
            grouped = some.to(self._wide).unflatten(1, (settings.heads.kv, -1))
            scores = torch.einsum("qhgd,khd->hgqk", grouped, keys) * settings.scale
            if chosen is not None:
                listed = _listed_keys(chosen[positions - first_query], positions, key_positions, settings.group_size)
                scores = scores.masked_fill(~listed, -math.inf)
            adjusted = _adjust(scores.flatten(0, 1), settings, positions, key_positions)
            if settings.causal:
                ends = positions + 1 if key_ends is None else key_ends[positions - first_query]
                adjusted = adjusted.masked_fill(key_positions >= ends[:, None], -math.inf)
            weights = _softmax(adjusted, settings.sinks)
            outputs.append(torch.einsum("hgqk,khd->qhgd", weights.view_as(scores), values).flatten(1, 2))
        return torch.cat(outputs)


class QKMeanSquares:
    def __init__(self, operation: ops.QKMeanSquares, kernels: Kernels) -> None:
        self._widths = operation

    def __call__(self, qkv: Tensor, residual: Tensor | None = None, /) -> Tensor:
        widths = self._widths
        squares = qkv[:, : widths.query_width + widths.key_width].float().square()
        of_queries = squares[:, : widths.query_width].sum(1) / widths.all_queries_width
        of_keys = squares[:, widths.query_width :].sum(1) / widths.all_keys_width
        return torch.stack([of_queries, of_keys], dim=1)


def _on_device(settings: ops.AttentionSettings, device: torch.device) -> ops.AttentionSettings:
    def moved(tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else tensor.to(device).contiguous()

    return replace(settings, bias=moved(settings.bias), slopes=moved(settings.slopes), sinks=moved(settings.sinks))


def norm_tables(settings: ops.AttentionSettings, device: torch.device) -> tuple[Tensor | None, Tensor | None]:
    """The weight and the bias of the heads' norms, if there are any. Each is [normed heads, head_dim] float32."""
    if not (norms := settings.norms):
        return None, None

    def table(pieces: Sequence[Tensor], neutral: float) -> Tensor:
        missing = norms.heads * settings.heads.dim - sum(piece.numel() for piece in pieces)
        numbers = torch.cat([*(piece.flatten() for piece in pieces), torch.full((missing,), neutral)])
        return numbers.view(norms.heads, -1).to(device, torch.float32)

    return table(norms.weights, 1.0), table(norms.biases, 0.0) if norms.biases else None


def _listed_keys(chosen: Tensor, query_positions: Tensor, key_positions: Tensor, group_size: int) -> Tensor:
    """[queries, keys]: whether the key's group was chosen for the query, or is not complete by then."""
    groups = key_positions // group_size
    # The last column is no key's group, and takes the padding of -1.
    is_chosen = chosen.new_zeros((len(chosen), len(groups) // group_size + 2), dtype=torch.bool)
    is_chosen[torch.arange(len(chosen), device=chosen.device)[:, None], chosen.long()] = True
    return is_chosen[:, groups] | (groups >= (query_positions[:, None] + 1) // group_size)


def _softmax(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """Takes [heads, queries, keys]."""
    if sinks is None:
        return scores.softmax(-1)
    return (scores - scores.logsumexp(-1, keepdim=True).logaddexp(sinks[:, None, None])).exp()


def _adjust(scores: Tensor, settings: ops.AttentionSettings, query_positions: Tensor, key_positions: Tensor) -> Tensor:
    """Scales, caps and biases [heads, queries, keys] scores, and masks the keys before a window."""
    ahead = key_positions - query_positions[:, None]
    if scaling := settings.query_scaling:
        periods = (query_positions[:, None] + scaling.offset) // scaling.period
        scores = scores * (1 + scaling.beta * periods.log1p())
    if settings.softcap:
        scores = (scores / settings.softcap).tanh() * settings.softcap
    if settings.bias is not None:
        columns = key_positions[None] if settings.bias_origin < 0 else ahead + settings.bias_origin
        scores = scores + settings.bias[:, columns]
    if settings.chunked:
        scores = scores.masked_fill(ahead < -(query_positions[:, None] % settings.window), -math.inf)
    elif settings.window:
        scores = scores.masked_fill(ahead <= -settings.window, -math.inf)
    return scores


def rotate(x: Tensor, rotation: Rotation, interleaved: bool = False) -> Tensor:
    pairs = rotation.cos.shape[1]
    cos, sin = rotation.cos[:, None], rotation.sin[:, None]
    axis = -1 if interleaved else -2  # Along which the two of a pair lie.
    first, second = x[..., : 2 * pairs].unflatten(-1, (pairs, 2) if interleaved else (2, pairs)).unbind(axis)
    turned = torch.stack([first * cos - second * sin, second * cos + first * sin], dim=axis).flatten(-2)
    return torch.cat([turned.to(x.dtype), x[..., 2 * pairs :]], dim=-1)
