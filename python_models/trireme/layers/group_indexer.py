"""The indexer of Qwen4's sparse attention: a small attention that chooses the groups of keys which each token sees."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from trireme.kernels import sparse as ops
from trireme.kvcache.specs import GroupKeys
from trireme.layers.interfaces import CacheBinding
from trireme.layers.linear import ColumnParallelLinear, locate
from trireme.layers.norm import NormSpec
from trireme.loader.planner import Planner

if TYPE_CHECKING:
    from torch import Tensor

    from trireme.kernels.interface import Batch


@dataclass(frozen=True, kw_only=True)
class GroupIndexerSpec:
    heads: int  # Of queries. They share one key.
    head_dim: int
    rope_dim: int  # That of its attention's rope, which it uses too.
    group_size: int  # Consecutive tokens that are chosen together.
    top_k: int  # Groups.
    norm: NormSpec  # Of each query and of each group's key. It has no name.

    @property
    def cache(self) -> GroupKeys:
        return GroupKeys(self.head_dim, self.rope_dim, self.group_size)


class GroupIndexer:
    """Every rank runs all of it. It leaves out the scale of its scores, as that changes no choice."""

    def __init__(self, spec: GroupIndexerSpec, planner: Planner, hidden_size: int) -> None:
        self._spec = spec
        planner = planner.within("self_attn.indexer.")
        widths = (spec.heads * spec.head_dim, spec.head_dim)
        query, key = locate(["index_qk_proj"], [(width, range(width)) for width in widths])
        self.query = ColumnParallelLinear(planner, [query], hidden_size)
        self.key = ColumnParallelLinear(planner, [key], hidden_size)
        query_norm = replace(spec.norm, name="q_layernorm")
        self._query_norm = query_norm.build_grouped(planner, spec.heads, spec.head_dim, shared_weight=True)
        self._key_norm = planner.tensor("k_layernorm.weight", spec.head_dim)

    def bind(self, binding: CacheBinding) -> None:
        spec = self._spec
        assert binding.index_cache is not None
        shapes = spec.cache.shapes(binding.kernels.block_size)
        parts = binding.index_cache.split([rows * width for rows, width in shapes], dim=1)
        cache = ops.GroupCache(*(part.unflatten(1, shape) for part, shape in zip(parts, shapes, strict=True)))
        norm = self._key_norm.value + spec.norm.offset
        indexer = ops.GroupIndexer(spec.heads, spec.top_k, spec.group_size, norm, spec.norm.eps, cache)
        self._choose = binding.kernels.prepare(indexer)

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        """The numbers of each token's chosen groups."""
        return self._choose(self._query_norm.kernel(self.query(hidden)), self.key(hidden), batch)

    __call__ = forward
