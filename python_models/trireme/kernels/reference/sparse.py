"""The indexer over groups of keys, in plain torch."""

import math
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from trireme.kernels import sparse as ops
from trireme.kernels.interface import Batch, Kernels, Rotation
from trireme.kernels.reference.attention import rotate
from trireme.kernels.reference.rows import own_copy

_SCORES = 1 << 26  # A long prompt's scores are computed so many at a time, to bound their memory.


class GroupIndexer:
    def __init__(self, operation: ops.GroupIndexer, kernels: Kernels) -> None:
        self.operation = operation
        self.cache = operation.cache
        self.norm = own_copy(operation.norm, torch.float32, kernels.device)

    def __call__(self, queries: Tensor, keys: Tensor, batch: Batch, /) -> Tensor:
        assert batch.rotation
        indexer = self.operation
        queries = rotate(queries.float().unflatten(1, (indexer.heads, -1)), batch.rotation)
        angles = torch.cat([batch.rotation.cos, batch.rotation.sin], dim=1)
        choices = []
        bounds = pairwise(batch.query_starts.tolist())
        for table, length, (start, end) in zip(batch.block_tables, batch.lengths.tolist(), bounds, strict=True):
            positions = torch.arange(length, device=keys.device)
            new = positions[start - end :]
            self._cache(keys[start:end], angles[start:end], table, new)
            lasts = positions[indexer.group_size - 1 :: indexer.group_size]
            compressed = self.cache.compressed[self._places(table, lasts, indexer.group_size)].float()
            tile = max(_SCORES // (length * indexer.heads), 1)
            for some, own_positions in zip(queries[start:end].split(tile), new.split(tile), strict=True):
                choices.append(self._choose(some, own_positions, compressed))
        return torch.cat(choices).int()

    def _cache(self, keys: Tensor, angles: Tensor, table: Tensor, positions: Tensor) -> None:
        """Takes one sequence's new tokens."""
        cache = self.cache
        size = self.operation.group_size
        dtype = cache.keys.dtype
        cache.keys[self._places(table, positions)] = keys.to(dtype)
        is_first = positions % size == 0
        cache.angles[self._places(table, positions[is_first], size)] = angles[is_first].to(dtype)

        lasts = positions[positions % size == size - 1]
        members = lasts[:, None] + torch.arange(1 - size, 1, device=keys.device)
        means = cache.keys[self._places(table, members)].float().mean(1)
        normed = F.rms_norm(means, self.norm.shape, self.norm, self.operation.norm_eps)
        rotation = Rotation(*cache.angles[self._places(table, members[:, 0], size)].float().chunk(2, dim=1))
        cache.compressed[self._places(table, lasts, size)] = rotate(normed[:, None], rotation)[:, 0].to(dtype)

    def _places(self, table: Tensor, positions: Tensor, tokens_per_row: int = 1) -> tuple[Tensor, Tensor]:
        block_size = self.cache.keys.shape[1]
        return table[positions // block_size], positions % block_size // tokens_per_row

    def _choose(self, queries: Tensor, positions: Tensor, compressed: Tensor) -> Tensor:
        top_k = self.operation.top_k
        complete = (positions[:, None] + 1) // self.operation.group_size
        scores = (queries @ compressed.T).relu().sum(1)
        scores = scores.masked_fill(torch.arange(len(compressed), device=scores.device) >= complete, -math.inf)
        best = scores.argsort(dim=1, descending=True, stable=True)[:, :top_k].sort(dim=1).values
        return F.pad(best.masked_fill(best >= complete, -1), (0, top_k - best.shape[1]), value=-1)
