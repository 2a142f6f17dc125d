"""The scheduler's one door to the cache: how much of a sequence is cached, whether it can grow, and freeing it."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from trireme.kvcache.block_pool import BlockPool
from trireme.kvcache.block_table import BlockTable, CacheGroup
from trireme.kvcache.layout import CacheLayout, Pool
from trireme.kvcache.prefix_cache import Key, extend_keys
from trireme.kvcache.specs import PagedKV


class CachedSequence(Protocol):
    """What the manager needs to know of a sequence."""

    tokens: list[int]
    computed: int  # How many of them are in the cache. The manager raises it on a prefix hit.
    encoder_length: int  # How many of them are an encoder's input.
    prefix_salt: str | None  # Only sequences with the same salt share blocks. None shares none.

    @property
    def prompt_length(self) -> int: ...


AnySequence = TypeVar("AnySequence", bound=CachedSequence)


@dataclass
class _Allocation:
    tables: list[BlockTable]  # One for each group.
    keys: list[Key] = field(default_factory=list)  # Of the sequence's blocks that can be shared.
    published: int = 0  # How many of those have been marked as ready.


class KVCacheManager:
    """Gives each sequence a block table in every cache group."""

    def __init__(
        self, layout: CacheLayout, blocks: Sequence[int], block_size: int, retained: int | None = None
    ) -> None:
        """`blocks` has each pool's size.

        `retained` is how many blocks of finished sequences to keep for their prefixes. None turns sharing off.
        """
        self._block_size = block_size
        self._shares = retained is not None and layout.shareable
        self.pools = [
            BlockPool(count, self._most_retained(pool, retained or 0))
            for pool, count in zip(layout.pools, blocks, strict=True)
        ]
        self._groups = [
            CacheGroup(spec, self.pools[pool], block_size, retained or 0)
            for spec, pool in zip(layout.groups, layout.pool_of_group, strict=True)
        ]
        self._allocations: dict[CachedSequence, _Allocation] = {}
        self._refused: tuple[CachedSequence, list[int]] | None = None  # With each pool's free blocks at the time.

    @property
    def usage(self) -> float:
        """The share of the fullest pool that sequences hold."""
        return max(pool.used / pool.blocks for pool in self.pools)

    def admit(self, sequence: CachedSequence) -> bool:
        """Gives a new or preempted sequence its blocks and skips its cached prefix, or returns False."""
        if self._is_still_refused(sequence):
            return False
        self._allocations[sequence] = _Allocation([BlockTable(group) for group in self._groups])
        self._skip_cached(sequence)
        if self.reserve(sequence):
            self._refused = None
            return True
        self.free(sequence)
        sequence.computed = 0
        self._refused = sequence, [pool.free for pool in self.pools]
        return False

    def advance(self, running: Collection[CachedSequence]) -> None:
        """Takes note of the last step. Each sequence skips what others computed for it, and windows move on."""
        if self._shares:
            for sequence in running:
                self._publish(sequence)
            for sequence in running:
                self._skip_cached(sequence)
        for sequence in running:  # Last, so that a sequence that waited for a block gets it before it is freed.
            for table in self._allocations[sequence].tables:
                table.slide(sequence.computed, sequence.prompt_length)

    def reserve(self, sequence: CachedSequence) -> bool:
        """Gives the sequence the blocks that it must have in order to run, or gives it none and returns False."""
        allocation = self._allocations[sequence]
        length = len(sequence.tokens)
        wanted = [(table, table.wanted_length(length, sequence.encoder_length)) for table in allocation.tables]
        short = [(table, places) for table, places in wanted if places > len(table.blocks)]
        if not short:
            return True
        costs: Counter[BlockPool] = Counter()
        for table, places in short:
            costs[table.group.pool] += table.group.pool.cost(len(table.blocks), places, allocation.keys)
        if any(cost > pool.free for pool, cost in costs.items()):
            return False
        for table, places in short:
            table.group.pool.grow(table.blocks, places, allocation.keys)
        return True

    def grow(self, sequence: CachedSequence, tokens: int) -> int:
        """Makes room for its next so many tokens, as far as there are free blocks, and returns for how many there is.

        After `reserve` that is at least one.
        """
        allocation = self._allocations[sequence]
        end = sequence.computed + tokens
        for table in allocation.tables:
            wanted = table.group.spec.table_length(end, sequence.encoder_length, self._block_size)
            while len(table.blocks) < wanted:
                if not table.group.pool.grow(table.blocks, len(table.blocks) + 1, allocation.keys):
                    end = sequence.encoder_length + len(table.blocks) * self._block_size
                    break
        return end - sequence.computed

    def not_waiting(self, prefilling: Iterable[AnySequence]) -> list[AnySequence]:
        """Leaves out each sequence whose next block an earlier one is about to compute for it."""
        unblocked = []
        claimed: set[Key] = set()
        for sequence in prefilling:
            ahead = self._allocations[sequence].keys[sequence.computed // self._block_size :]
            if not ahead or ahead[0] not in claimed:
                unblocked.append(sequence)
            claimed.update(ahead)
        return unblocked

    def block_tables(self, sequence: CachedSequence) -> list[list[int]]:
        """One for each of the layout's groups."""
        return [table.blocks for table in self._allocations[sequence].tables]

    def free(self, sequence: CachedSequence) -> None:
        """What the sequence computed stays in the prefix cache, as far as there is room."""
        self._publish(sequence)
        for table in self._allocations.pop(sequence).tables:
            table.free()

    def _is_still_refused(self, sequence: CachedSequence) -> bool:
        """Hashing a prompt takes as long as the prompt is, so one that did not fit waits until blocks are freed."""
        if not self._refused or self._refused[0] is not sequence:
            return False
        return all(pool.free <= free for pool, free in zip(self.pools, self._refused[1], strict=True))

    def _keys(self, sequence: CachedSequence) -> list[Key]:
        """Those of its whole blocks before its last token, which it must compute itself to get the logits."""
        keys = self._allocations[sequence].keys
        if self._shares and sequence.prefix_salt is not None:
            count = (len(sequence.tokens) - 1) // self._block_size
            extend_keys(keys, sequence.prefix_salt, sequence.tokens, count, self._block_size)
        return keys

    def _publish(self, sequence: CachedSequence) -> None:
        """Offers others the blocks that the sequence has completed since the last call, those of its answer too."""
        allocation = self._allocations[sequence]
        if sequence.computed // self._block_size <= allocation.published:
            return
        keys = self._keys(sequence)
        complete = min(sequence.computed // self._block_size, len(keys))
        for table in allocation.tables:
            for place in range(allocation.published, complete):
                table.group.pool.prefixes.mark_ready(keys[place], table.blocks[place])
        allocation.published = complete

    def _skip_cached(self, sequence: CachedSequence) -> None:
        """Moves `computed` to the end of the longest prefix that every group can resume from."""
        computed = sequence.computed // self._block_size
        if computed >= (len(sequence.tokens) - 1) // self._block_size:
            return
        keys = self._keys(sequence)
        hit = len(keys)
        # Full attention can resume from any shorter prefix, but a window may not. So ask until all groups agree.
        while (agreed := min(group.longest_hit(keys, computed, hit) for group in self._groups)) < hit:
            hit = agreed
        if hit > computed:
            allocation = self._allocations[sequence]
            sequence.computed = hit * self._block_size
            allocation.published = hit
            for table in allocation.tables:
                table.skip_to(hit, keys)

    def _most_retained(self, pool: Pool, retained: int) -> int:
        """A window's pool also keeps the end of a long sequence, from which a chat's next turn resumes."""
        if retained and isinstance(pool.spec, PagedKV) and pool.spec.window:
            return retained + pool.spec.resume_blocks(self._block_size)
        return retained
