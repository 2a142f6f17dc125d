"""One sequence's blocks in one cache group."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from trireme.kvcache.block_pool import BlockPool
from trireme.kvcache.prefix_cache import Key
from trireme.kvcache.specs import PagedCache, PagedKV

# Fills the places of blocks that a sliding window has left behind. No kernel reads them.
_FREED = 0
_SYSTEM_PROMPT_TOKENS = 4096  # How far into a sequence a prefix that others share is expected to reach.


@dataclass(frozen=True)
class CacheGroup:
    """What all sequences' tables for the layers of one spec have in common."""

    spec: PagedCache
    pool: BlockPool
    block_size: int
    retained: int  # Blocks that the prefix cache was asked to keep.

    @property
    def window_blocks(self) -> int | None:
        """The most blocks that one token reads, if there is a sliding window."""
        return self.spec.window_blocks(self.block_size) if isinstance(self.spec, PagedKV) and self.spec.window else None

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
    resumed_at: int = 0  # The place up to which the sequence was last found in the prefix cache.

    def wanted_length(self, length: int, encoder_length: int) -> int:
        """The places that a sequence of this length must have filled in order to run.

        That is all of them, because half a prompt that is computed and then preempted is waste. But a sliding
        window needs only itself, and gets the blocks for each chunk when that is scheduled.
        """
        group = self.group
        places = group.spec.table_length(length, encoder_length, group.block_size)
        window = group.window_blocks
        return min(places, self.start + window) if window else places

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
        self.resumed_at = place

    def slide(self, computed: int, prompt_length: int) -> None:
        """Frees the blocks that have fallen out of the window."""
        first = self.group.first_block(computed)
        if first < self.start:  # The sequence is being computed again from its beginning.
            self.free()
        for place in range(self.start, first):
            self.group.pool.release([self.blocks[place]], unlikely=not self._is_resume_point(place, prompt_length))
            self.blocks[place] = _FREED
        self.start = first

    def _is_resume_point(self, place: int, prompt_length: int) -> bool:
        """Whether another request may well branch off near this block.

        That is after a system prompt, where this one did, and shortly before its prompt's end. The rest of a long
        sequence must not push those out of the cache.
        """
        group = self.group
        prompt_end = prompt_length // group.block_size
        near_prompt_end = prompt_end - 2 * (group.window_blocks or 0) <= place <= prompt_end
        system_prompt = min(_SYSTEM_PROMPT_TOKENS // group.block_size, group.retained)
        return place < max(system_prompt, self.resumed_at) or near_prompt_end

    def free(self) -> None:
        self.group.pool.release(self.blocks[self.start :])
        self.blocks = []
        self.start = 0
