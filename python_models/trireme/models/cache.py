"""The tensors behind the cache's blocks, on one rank."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trireme.distributed.group import Group
from trireme.kernels.interface import Kernels
from trireme.kernels.memory import lazy_zeros
from trireme.kvcache.layout import CacheLayout, Pool
from trireme.kvcache.specs import CacheSpec, LatentKV, PagedKV, RecurrentState


def cache_bytes(layout: CacheLayout, blocks: Sequence[int], kernels: Kernels, group: Group) -> int:
    """What pools of these sizes take when they are full."""
    return sum(count * _block_bytes(pool, kernels, group) for pool, count in zip(layout.pools, blocks, strict=True))


def allocate_caches(layers: Sequence[CacheSpec], blocks: Sequence[int], kernels: Kernels, group: Group) -> list[Tensor]:
    """Each layer's cache, with so many blocks in each of the layout's pools."""
    layout = CacheLayout(layers)
    pools = [_allocate(pool, count, kernels, group) for pool, count in zip(layout.pools, blocks, strict=True)]
    # Groups that share a pool use the same tensors, and are kept apart by their blocks.
    unassigned = {spec: iter(pools[pool]) for spec, pool in zip(layout.groups, layout.pool_of_group, strict=True)}
    return [next(unassigned[spec]) for spec in layers]


def allocate_index_cache(
    layout: CacheLayout, spec: CacheSpec, blocks: Sequence[int], kernels: Kernels
) -> Tensor | None:
    """What one layer's indexer keeps beside its keys and values, as [blocks, elements]. None if it has no such."""
    if not (isinstance(spec, PagedKV) and spec.index):
        return None
    count = blocks[layout.pool_of_group[layout.groups.index(spec)]]
    return lazy_zeros((count, spec.index.block_elements(kernels.block_size)), kernels.dtype, kernels.device)


def _block_bytes(pool: Pool, kernels: Kernels, group: Group) -> int:
    if isinstance(pool.spec, RecurrentState):
        return pool.state_bytes(group.rank, group.size)
    if isinstance(pool.spec, LatentKV):
        tokens = pool.layers * kernels.block_size
        return tokens * pool.spec.token_elements(group.rank, group.size) * kernels.dtype.itemsize
    kv_bytes = kernels.kv_block_bytes(pool.spec.rank_heads(group.rank, group.size), pool.spec.size)
    index_elements = pool.spec.index.block_elements(kernels.block_size) if pool.spec.index else 0
    return pool.layers * (kv_bytes + index_elements * kernels.dtype.itemsize)


def _allocate(pool: Pool, blocks: int, kernels: Kernels, group: Group) -> list[Tensor]:
    if isinstance(pool.spec, RecurrentState):
        shape = (blocks, pool.layers, pool.spec.rank_floats(group.rank, group.size))
        return list(lazy_zeros(shape, torch.float32, kernels.device).unbind(1))
    if isinstance(pool.spec, LatentKV):
        shape = (blocks, pool.layers, kernels.block_size * pool.spec.token_elements(group.rank, group.size))
        return list(lazy_zeros(shape, kernels.dtype, kernels.device).unbind(1))
    return kernels.allocate_kv_cache(pool.spec.rank_heads(group.rank, group.size), pool.spec.size, pool.layers, blocks)
