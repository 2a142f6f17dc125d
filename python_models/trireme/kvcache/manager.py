"""The scheduler's one door to the cache: how much of a sequence is cached, whether it can grow, and freeing it."""

import sys
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeVar

from trireme.kvcache.block_pool import BlockPool
from trireme.kvcache.block_table import BlockTable, CacheGroup
from trireme.kvcache.layout import CacheLayout, Pool
from trireme.kvcache.prefix_cache import Key, extend_keys
from trireme.kvcache.snapshot_points import Forks
from trireme.kvcache.specs import CrossKV, PagedKV, RecurrentState, blocks_for
from trireme.kvcache.state_pool import StatePool
from trireme.kvcache.state_table import StateTable


class CachedSequence(Protocol):
    """What the manager needs to know of a sequence."""

    tokens: list[int]
    computed: int  # How many of them are in the cache. The manager raises it on a prefix hit.
    encoder_length: int  # How many of them are an encoder's input.
    prefix_salt: str | None  # Only sequences with the same salt share blocks. None shares none.
    prefix_marks: dict[int, bytes]  # By position: what the tokens from there on depend on beside their ids.
    prompt_length: int


AnySequence = TypeVar("AnySequence", bound=CachedSequence)


class SavedState(NamedTuple):
    """A step writes a cache group's recurrent state, as it is after so many of the sequence's tokens, to this block."""

    group: int
    position: int
    block: int


@dataclass(slots=True)
class _Allocation:
    tables: list[BlockTable]  # One for each group of attention layers.
    states: dict[int, StateTable]  # One for each group of recurrent layers, by its number among all groups.
    keys: list[Key] = field(default_factory=list)  # Of the sequence's blocks that can be shared.
    published: int = 0  # How many of those have been marked as ready.
    room: int = 0  # Its tables reach at least as far as a sequence of this length needs.
    fork: Key | None = None  # With recurrent layers: where it wants a snapshot, as its prompt parts from another's.


class KVCacheManager:
    """Gives each sequence a block table in every group of attention layers, and a state in every recurrent one."""

    def __init__(
        self,
        layout: CacheLayout,
        blocks: Sequence[int],
        block_size: int,
        retained: int | None = None,
        snapshots: int = 0,
    ) -> None:
        """`blocks` has each pool's size.

        `retained` is how many blocks of finished sequences to keep for their prefixes. None turns sharing off.
        `snapshots` is how many recurrent states to keep for them. A model with such states shares nothing without.
        """
        self._block_size = block_size
        self._shares = retained is not None and layout.shareable and bool(snapshots or not layout.holds_states)
        on_evict = self._forget if layout.holds_states else None
        self.pools = [
            StatePool(count, snapshots)
            if isinstance(pool.spec, RecurrentState)
            else BlockPool(count, self._most_retained(pool, retained or 0), on_evict)
            for pool, count in zip(layout.pools, blocks, strict=True)
        ]
        self._groups: list[CacheGroup] = []
        self._state_pools: dict[int, StatePool] = {}  # By the number of their group.
        for number, spec in enumerate(layout.groups):
            pool = self.pools[layout.pool_of_group[number]]
            if isinstance(pool, StatePool):
                self._state_pools[number] = pool
            elif not isinstance(spec, RecurrentState):
                self._groups.append(CacheGroup(spec, pool, block_size, retained or 0))
        self.holds_states = layout.holds_states
        self.slides = any(group.window_blocks for group in self._groups)
        self._forks = Forks()
        self._allocations: dict[CachedSequence, _Allocation] = {}
        self._refused: tuple[CachedSequence, list[int]] | None = None  # With each pool's free blocks at the time.

    @property
    def usage(self) -> float:
        """The share of the fullest pool that sequences hold."""
        return max(pool.used / pool.blocks for pool in self.pools)

    @property
    def snapshots(self) -> int:
        """How many recurrent states are kept for prefixes."""
        return min((pool.snapshots for pool in self._state_pools.values()), default=0)

    def admit(self, sequence: CachedSequence) -> bool:
        """Gives a new or preempted sequence its blocks and skips its cached prefix, or returns False."""
        if self._is_still_refused(sequence) or not all(pool.free for pool in self._state_pools.values()):
            return False
        states = {group: StateTable(pool, self._forks, self._block_size) for group, pool in self._state_pools.items()}
        allocation = self._allocations[sequence] = _Allocation([BlockTable(group) for group in self._groups], states)
        self._skip_cached(sequence)
        if self.reserve(sequence):
            self._refused = None
            if states:
                allocation.fork = self._forks.enter(allocation.keys, sequence.computed // self._block_size)
            return True
        self.free(sequence)
        sequence.computed = 0
        self._refused = sequence, [pool.free for pool in self.pools]
        return False

    def advance(self, running: Collection[CachedSequence]) -> None:
        """Takes note of the last step. Each sequence skips what others computed for it, and windows move on."""
        size = self._block_size
        allocations = self._allocations
        if self.holds_states or self._shares:
            for sequence in running:
                if self.holds_states or sequence.computed // size > allocations[sequence].published:
                    self._publish(sequence)
        if self._shares:
            for sequence in running:
                if len(sequence.tokens) - sequence.computed > 1:
                    self._skip_cached(sequence)
        if self.slides:  # Last, so that a sequence that waited for a block gets it before it is freed.
            for sequence in running:
                allocation = allocations[sequence]
                for table in allocation.tables:
                    table.slide(sequence.computed, sequence.prompt_length)
                    if not table.blocks:
                        allocation.room = 0

    def outgrown(self, running: Iterable[AnySequence]) -> list[AnySequence]:
        """Those that may need more blocks. The others can run without `reserve`."""
        allocations = self._allocations
        return [sequence for sequence in running if len(sequence.tokens) > allocations[sequence].room]

    def reserve(self, sequence: CachedSequence) -> bool:
        """Gives the sequence the blocks that it must have in order to run, or gives it none and returns False."""
        allocation = self._allocations[sequence]
        length = len(sequence.tokens)
        wanted = [(table, table.wanted_length(length, sequence.encoder_length)) for table in allocation.tables]
        short = [(table, places) for table, places in wanted if places > len(table.blocks)]
        costs: dict[BlockPool, int] = {}
        for table, places in short:
            pool = table.group.pool
            costs[pool] = costs.get(pool, 0) + pool.cost(len(table.blocks), places, allocation.keys)
        if any(cost > pool.free for pool, cost in costs.items()):
            return False
        for table, places in short:
            table.group.pool.grow(table.blocks, places, allocation.keys)
        growing = [len(table.blocks) for table in allocation.tables if not isinstance(table.group.spec, CrossKV)]
        allocation.room = sequence.encoder_length + min(growing) * self._block_size if growing else sys.maxsize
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

    def can_hold_chunk(self, length: int, chunk: int) -> bool:
        """Whether a sequence of this length, alone in the cache, can compute so many tokens in one step."""
        size = self._block_size
        return all(
            group.pool.blocks >= min(blocks_for(length, size), group.window_blocks + blocks_for(chunk, size))
            for group in self._groups
            if group.window_blocks
        )

    def plan_states(self, sequence: CachedSequence, tokens: int, drafts: int) -> int:
        """Chooses the recurrent states that the next step saves. Returns for how many drafts there is room."""
        end = sequence.computed + tokens
        for state in self._allocations[sequence].states.values():
            if self._shares and sequence.prefix_salt is not None:
                length = len(sequence.tokens)
                state.plan_snapshots(
                    sequence.computed, end + drafts, self._keys(sequence), length, sequence.prompt_length
                )
            drafts = state.plan_end(end, drafts)
        return drafts

    def not_waiting(self, prefilling: Iterable[AnySequence]) -> list[AnySequence]:
        """Leaves out each sequence whose next block an earlier one is about to compute for it.

        With recurrent layers it is the sequence's fork that counts, as it can skip nothing before there is a snapshot.
        """
        unblocked = []
        claimed: set[Key] = set()
        for sequence in prefilling:
            allocation = self._allocations[sequence]
            ahead = allocation.keys[sequence.computed // self._block_size :]
            awaited = allocation.fork if allocation.states else next(iter(ahead), None)
            if awaited not in claimed or awaited not in ahead:
                unblocked.append(sequence)
            claimed.update(ahead)
        return unblocked

    def block_tables(self, sequence: CachedSequence) -> list[list[int]]:
        """One for each of the layout's groups. A recurrent group's has only the block that the next step reads.

        Each is the same list from step to step for as long as it only grows, apart from places that are read no more.
        """
        allocation = self._allocations[sequence]
        tables = [table.blocks for table in allocation.tables]
        for group, state in allocation.states.items():
            tables.insert(group, [state.source])
        return tables

    def saved_states(self, sequence: CachedSequence) -> list[SavedState]:
        """What `plan_states` chose."""
        states = self._allocations[sequence].states
        return [SavedState(group, *save) for group, state in states.items() for save in state.saves.items()]

    def free(self, sequence: CachedSequence) -> None:
        """What the sequence computed stays in the prefix cache, as far as there is room."""
        self._publish(sequence)
        allocation = self._allocations.pop(sequence)
        for state in allocation.states.values():
            state.free()
        for table in allocation.tables:
            table.free()
        if allocation.fork:
            self._forks.leave(allocation.fork)

    def _forget(self, key: Key) -> None:
        """A snapshot is of no use without the keys and values before it, so it is evicted with its last block."""
        self._forks.forget(key)
        for pool in self._state_pools.values():
            pool.discard(key)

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
            extend_keys(keys, sequence.prefix_salt, sequence.tokens, count, self._block_size, sequence.prefix_marks)
        return keys

    def _publish(self, sequence: CachedSequence) -> None:
        """Offers others the blocks and snapshots that the sequence has completed since the last call."""
        allocation = self._allocations[sequence]
        for state in allocation.states.values():
            state.settle(sequence.computed, self._keys(sequence), len(sequence.tokens))
        if not self._shares or sequence.computed // self._block_size <= allocation.published:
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
        groups: list[CacheGroup | StatePool] = [*self._groups, *self._state_pools.values()]
        # Full attention can resume from any shorter prefix, but a window or a state may not. So ask until all agree.
        while (agreed := min(group.longest_hit(keys, computed, hit) for group in groups)) < hit:
            hit = agreed
        if hit > computed:
            allocation = self._allocations[sequence]
            sequence.computed = hit * self._block_size
            allocation.published = hit
            for state in allocation.states.values():  # First, as moving a window may evict.
                state.skip_to(keys[hit - 1])
            for table in allocation.tables:
                table.skip_to(hit, keys)

    def _most_retained(self, pool: Pool, retained: int) -> int:
        """A window's pool also keeps the end of a long sequence, from which a chat's next turn resumes."""
        if retained and isinstance(pool.spec, PagedKV) and pool.spec.window:
            return retained + pool.spec.resume_blocks(self._block_size)
        return retained
