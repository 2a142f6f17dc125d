"""Hands out the blocks of one pool, and counts the sequences that hold each."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence

from trireme.kvcache.prefix_cache import Key, PrefixCache


class BlockPool:
    """A block is held by sequences, retained for its prefix, or empty. Retained blocks count as free."""

    def __init__(self, blocks: int, most_retained: int = 0, on_evict: Callable[[Key], None] | None = None) -> None:
        self.blocks = blocks
        self.most_retained = most_retained
        self.prefixes = PrefixCache()
        self._on_evict = on_evict
        self._holders: Counter[int] = Counter()
        # Both are in the order of eviction. Those that are unlikely to be wanted again go before all others.
        self._unlikely: OrderedDict[int, None] = OrderedDict()
        self._retained: OrderedDict[int, None] = OrderedDict()
        self._emptied: list[int] = []
        self._touched = 0  # Blocks from this one on have never been handed out, and take no memory on a CPU.

    @property
    def used(self) -> int:
        """Blocks that sequences hold."""
        return len(self._holders)

    @property
    def free(self) -> int:
        return self.blocks - self.used

    def cost(self, start: int, stop: int, keys: Sequence[Key]) -> int:
        """The free blocks that it takes to fill these places of a table. Those that others already hold cost none."""
        held = sum(self.prefixes.find(key) in self._holders for key in keys[start:stop]) if start < len(keys) else 0
        return max(stop - start, 0) - held

    def grow(self, table: list[int], length: int, keys: Sequence[Key] = ()) -> bool:
        """Extends a block table to this length. If there is no room, leaves it alone and returns False.

        `keys` are those of the table's first places. A place whose key is known gets the block that has it.
        """
        if self.cost(len(table), length, keys) > self.free:
            return False
        known = [self.prefixes.find(key) for key in keys[len(table) : length]]
        for block in known:  # First, so that taking the others cannot evict these.
            if block is not None:
                self._retained.pop(block, None)
                self._unlikely.pop(block, None)
        known += [None] * (length - len(table) - len(known))
        for block in known:
            if block is None:
                block = self._take_empty()
                if len(table) < len(keys):
                    self.prefixes.add(keys[len(table)], block)
            self._holders[block] += 1
            table.append(block)
        return True

    def release(self, blocks: Sequence[int], unlikely: bool = False) -> None:
        """Lets go of a run of blocks. The later ones will be evicted sooner, as they are no use without the earlier."""
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            del self._holders[block]
            if self.prefixes.is_ready(block):
                (self._unlikely if unlikely else self._retained)[block] = None
            else:
                self._empty(block)
        while len(self._unlikely) + len(self._retained) > self.most_retained:
            self._evict()

    def _take_empty(self) -> int:
        """Prefers a used block to an untouched one, and an untouched one to evicting a prefix."""
        if not self._emptied and self._touched < self.blocks:
            self._touched += 1
            return self._touched - 1
        if not self._emptied:
            self._evict()
        return self._emptied.pop()

    def _evict(self) -> None:
        block, _ = (self._unlikely or self._retained).popitem(last=False)
        if self._on_evict:
            self._on_evict(self.prefixes.key_of(block))
        self._empty(block)

    def _empty(self, block: int) -> None:
        self.prefixes.remove(block)
        self._emptied.append(block)
