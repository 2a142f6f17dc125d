"""One sequence's blocks in one cache group."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from trireme.kvcache.block_pool import BlockPool
from trireme.kvcache.prefix_cache import Key
from trireme.kvcache.specs import CacheSpec, PagedKV

# Fills the places of blocks that a sliding window has left behind. No kernel reads them.
_FREED = 0


@dataclass(frozen=True)
class CacheGroup:
    """What all sequences' tables for the layers of one spec have in common."""

    spec: CacheSpec
    pool: BlockPool
    block_size: int
    most_held: int  # By one sequence at a time.
    kept_prefix: int  # Blocks at the start of a sequence that the prefix cache has room for.

    def first_block(self, position: int) -> int:
        """The first block that is still needed once `position` tokens are computed."""
        return self.spec.first_block(position, self.block_size) if isinstance(self.spec, PagedKV) else 0

    def longest_hit(self, keys: Sequence[Key], computed: int, limit: int) -> int:
        """The most leading blocks, up to `limit`, that a sequence could skip. It already has `computed` of them.

        Skipping n blocks takes the ready ones that the next token reads: all n, or only those in its window.
        """
        prefixes = self.pool.prefixes
        while limit > computed:
            needed = range(max(self.first_block(limit * self.block_size), computed), limit)
            missing = next((place for place in needed if not prefixes.is_ready(prefixes.find(keys[place]))), None)
            if missing is None:
                break
            limit = missing
        return limit


@dataclass
class BlockTable:
    """Place i has the block of tokens i * block_size onwards, even after earlier blocks are freed."""

    group: CacheGroup
    blocks: list[int] = field(default_factory=list)
    start: int = 0  # The first place whose block is still held.

    def wanted_length(self, length: int, encoder_length: int) -> int:
        """The places that a sequence of this length should have filled now.

        That is all of them, because half a prompt that is computed and then preempted is waste. But a sliding
        window never needs more than itself and the next chunk.
        """
        group = self.group
        return min(group.spec.table_length(length, encoder_length, group.block_size), self.start + group.most_held)

    def skip_to(self, place: int, keys: Sequence[Key]) -> None:
        """Takes the cached blocks that `longest_hit` found before this place."""
        first = self.group.first_block(place * self.group.block_size)
        passed: list[int] = []
        if first > len(self.blocks):
            passed = self.blocks[self.start :]
            self.blocks = [_FREED] * first
            self.start = first
        self.group.pool.grow(self.blocks, place, keys)  # It cannot fail, as every one of them exists.
        self.group.pool.release(passed)  # Only now, as it may evict.

    def slide(self, computed: int) -> None:
        """Frees the blocks that have fallen out of the window."""
        first = self.group.first_block(computed)
        if first < self.start:  # The sequence is being computed again from its beginning.
            self.free()
        for place in range(self.start, first):
            # The middle of a long sequence must not push its beginning, which others may share, out of the cache.
            self.group.pool.release([self.blocks[place]], evict_first=place >= self.group.kept_prefix)
            self.blocks[place] = _FREED
        self.start = first

    def free(self) -> None:
        self.group.pool.release(self.blocks[self.start :])
        self.blocks = []
        self.start = 0
