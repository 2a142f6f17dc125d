"""Groups a model's layers by cache spec, and works out how many blocks each kind of cache needs."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from trireme.kvcache.specs import CacheSpec, CrossKV, PagedKV, RecurrentState, TokenCache, blocks_for


@dataclass(frozen=True)
class Demand:
    """The most that the scheduler can ask of the cache."""

    length: int  # Tokens in one sequence.
    sequences: int  # Running at once.
    chunk: int  # Tokens that one step computes.
    retained: int | None = 0  # Tokens to keep for the prefix cache. None is all that fit.
    states: int = 1  # Blocks in each pool of recurrent states: for running sequences, snapshots and draft tokens.


@dataclass(frozen=True)
class Pool:
    """Blocks of one shape. A block has room for each of the layers."""

    spec: TokenCache | RecurrentState
    layers: int
    # Tables that a sequence fills from this pool. A prompt and its answer share one limit on their length, so
    # cross-attention takes its blocks from the pool of the decoder's own attention.
    tables: int = 1

    def blocks(self, capacity: int, demand: Demand, block_size: int) -> int:
        """For a cache of `capacity` tokens, but no more than the demand can fill."""
        if isinstance(self.spec, RecurrentState):
            return demand.states
        blocks = blocks_for(capacity, block_size)
        spare = self.tables - 1  # Each table's last block may be partly empty.
        fillable = demand.sequences * (blocks_for(demand.length, block_size) + spare)
        if isinstance(self.spec, PagedKV) and self.spec.window:
            fillable = min(fillable, _window_demand(self.spec, demand, block_size))
            if capacity >= self.spec.window:  # A window that starts inside a block touches one more.
                blocks = max(blocks, self.spec.window_blocks(block_size))
        return min(blocks + spare, fillable)

    def tokens_for_one(self, length: int, chunk: int) -> int:
        """The most that a sequence of this length holds. A recurrent state counts as one."""
        if isinstance(self.spec, RecurrentState):
            return min(length, 1)
        return min(length, self.spec.window + chunk) if self.spec.window else length

    def longest_sequence(self, blocks: int, block_size: int) -> int | None:
        """That so many blocks can serve. None means any length."""
        if isinstance(self.spec, RecurrentState):
            return None
        if isinstance(self.spec, PagedKV) and self.spec.window and blocks >= self.spec.window_blocks(block_size):
            return None
        return (blocks - self.tables + 1) * block_size

    def state_bytes(self, rank: int, ranks: int) -> int:
        """Of one block on this rank, if the pool is of recurrent states."""
        return self.layers * self.spec.rank_floats(rank, ranks) * 4 if isinstance(self.spec, RecurrentState) else 0

    def bytes_for_one(self, length: int, chunk: int, rank: int, ranks: int, itemsize: int) -> int:
        """The most that one sequence holds on this rank, before rounding to whole blocks."""
        if isinstance(self.spec, RecurrentState):
            return self.state_bytes(rank, ranks)
        tokens = self.tokens_for_one(length, chunk)
        return tokens * self.layers * self.spec.token_elements(rank, ranks) * itemsize


class CacheLayout:
    """Layers with equal specs are a group. A sequence has a block table for each group, in the order of `groups`."""

    def __init__(self, layers: Iterable[CacheSpec]) -> None:
        layer_counts = Counter(layers)
        self.groups = list(layer_counts)
        pool_specs = list(dict.fromkeys(map(_pool_spec, self.groups)))
        self.pool_of_group = [pool_specs.index(_pool_spec(group)) for group in self.groups]
        self.pools = []
        for spec in pool_specs:
            counts = [count for group, count in layer_counts.items() if _pool_spec(group) == spec]
            self.pools.append(Pool(spec, max(counts), len(counts)))

    @property
    def shareable(self) -> bool:
        return all(group.shareable for group in self.groups)

    @property
    def holds_states(self) -> bool:
        """Whether any layer is recurrent."""
        return any(isinstance(pool.spec, RecurrentState) for pool in self.pools)

    @property
    def holds_tokens(self) -> bool:
        """False if every layer is recurrent, so that the cache's size is a number of sequences."""
        return any(isinstance(pool.spec, TokenCache) for pool in self.pools)

    def capacity_for_one(self, length: int, chunk: int) -> int:
        """The tokens that the cache must hold to serve a sequence of this length, in chunks of this size."""
        return max((pool.tokens_for_one(length, chunk) for pool in self.pools), default=0)

    def blocks(self, capacity: int, demand: Demand, block_size: int, length: int = 0) -> list[int]:
        """For each pool: room for `capacity` tokens, and in any case for one sequence of `length`."""
        return [
            pool.blocks(max(capacity, pool.tokens_for_one(length, demand.chunk)), demand, block_size)
            for pool in self.pools
        ]

    def longest_sequence(self, blocks: Sequence[int], block_size: int) -> int | None:
        """That pools of these sizes can serve. None means any length."""
        lengths = [pool.longest_sequence(count, block_size) for pool, count in zip(self.pools, blocks, strict=True)]
        return min((length for length in lengths if length is not None), default=None)

    def state_bytes(self, rank: int, ranks: int) -> int:
        """What one sequence's recurrent state, or one snapshot, takes on this rank."""
        return sum(pool.state_bytes(rank, ranks) for pool in self.pools)

    def bytes_for_one(self, length: int, chunk: int, rank: int, ranks: int, itemsize: int) -> int:
        return sum(pool.bytes_for_one(length, chunk, rank, ranks, itemsize) for pool in self.pools)


def _window_demand(spec: PagedKV, demand: Demand, block_size: int) -> int:
    """Blocks for every running sequence's window, for one step's chunks, and for the prefix cache."""
    blocks = demand.sequences * spec.window_blocks(block_size) + blocks_for(demand.chunk, block_size)
    if demand.retained is None:  # Enough to resume as many finished sequences as can run.
        return blocks + demand.sequences * spec.resume_blocks(block_size)
    if demand.retained:
        return blocks + demand.retained // block_size + spec.resume_blocks(block_size)
    return blocks


def _pool_spec(group: CacheSpec) -> TokenCache | RecurrentState:
    return PagedKV(group.heads, group.size) if isinstance(group, CrossKV) else group
