"""Hands out the blocks of a pool of recurrent states, and keeps the snapshots among them."""

from collections import Counter, OrderedDict
from collections.abc import Sequence
from itertools import chain

from trireme.kvcache.prefix_cache import Key


class StatePool:
    """A block holds one sequence's state in all of the pool's layers.

    A snapshot is the state at the end of a block of tokens, and has that block's key. It is never written again.
    Snapshots that no sequence is about to read count as free, and the least recently used is evicted first.

    Every request brings new snapshots, most of which serve once or never. They would push out a system prompt's
    between two bursts. So those that have served twice are evicted last, up to a quarter of the budget.
    """

    def __init__(self, blocks: int, most_snapshots: int = 0) -> None:
        self.blocks = blocks
        self._most_snapshots = most_snapshots
        self._holders: Counter[int] = Counter()
        self._snapshots: OrderedDict[Key, int] = OrderedDict()  # In the order of eviction.
        self._published: set[int] = set()  # Their blocks.
        self._served: set[Key] = set()  # Those that a sequence has resumed from.
        self._popular: OrderedDict[Key, None] = OrderedDict()  # Those that several have, the latest last.
        self._budgeted: set[int] = set()  # All that were taken for snapshots, written or not.
        self._emptied: list[int] = []
        self._touched = 0  # Blocks from this one on have never been handed out, and take no memory on a CPU.

    @property
    def used(self) -> int:
        """Blocks that sequences hold."""
        return len(self._holders)

    @property
    def free(self) -> int:
        return self.blocks - self.used

    @property
    def snapshots(self) -> int:
        return len(self._snapshots)

    def has(self, key: Key) -> bool:
        return key in self._snapshots

    def longest_hit(self, keys: Sequence[Key], computed: int, limit: int) -> int:
        """The most leading blocks of tokens, up to `limit`, that a sequence could skip. It has `computed` of them."""
        return next((place for place in range(limit, computed, -1) if self.has(keys[place - 1])), min(computed, limit))

    def take(self) -> int | None:
        """A block to write to, or None if all are held."""
        if not self._emptied and self._touched < self.blocks:
            self._emptied.append(self._touched)
            self._touched += 1
        if not self._emptied and not self._evict():
            return None
        block = self._emptied.pop()
        self._holders[block] = 1
        return block

    def take_for_snapshot(self) -> int | None:
        """As `take`, within the budget for snapshots."""
        if len(self._budgeted) >= self._most_snapshots and not self._evict():
            return None
        if (block := self.take()) is not None:
            self._budgeted.add(block)
        return block

    def publish(self, key: Key, block: int) -> bool:
        """Makes a block from `take_for_snapshot` a snapshot. Returns False if there already is one with this key."""
        if self.has(key):
            return False
        self._snapshots[key] = block
        self._published.add(block)
        return True

    def hold(self, key: Key) -> int:
        """A snapshot's block, which stays as it is until it is released."""
        self.touch(key)
        self._note_use(key)
        self._holders[self._snapshots[key]] += 1
        return self._snapshots[key]

    def touch(self, key: Key) -> None:
        """Puts the snapshot, if there is one, last in the order of eviction."""
        if self.has(key):
            self._snapshots.move_to_end(key)

    def release(self, block: int) -> None:
        self._holders[block] -= 1
        if not self._holders[block]:
            del self._holders[block]
            self._empty_if_unused(block)

    def discard(self, key: Key) -> None:
        """Drops the snapshot, if there is one. A sequence that holds it can still read it."""
        if (block := self._snapshots.pop(key, None)) is not None:
            self._published.remove(block)
            self._served.discard(key)
            self._popular.pop(key, None)
            self._empty_if_unused(block)

    def _note_use(self, key: Key) -> None:
        if key in self._served:
            self._popular[key] = None
            self._popular.move_to_end(key)
            if len(self._popular) > self._most_snapshots // 4:
                self._popular.popitem(last=False)
        self._served.add(key)

    def _evict(self) -> bool:
        ordinary = (key for key in self._snapshots if key not in self._popular)
        key = next((key for key in chain(ordinary, self._popular) if self._snapshots[key] not in self._holders), None)
        if key:
            self.discard(key)
        return key is not None

    def _empty_if_unused(self, block: int) -> None:
        if block not in self._holders and block not in self._published:
            self._empty(block)

    def _empty(self, block: int) -> None:
        self._budgeted.discard(block)
        self._emptied.append(block)
