"""Which blocks of the KV cache are free, and which hold a prefix that another sequence can use."""

from collections import Counter, OrderedDict
from dataclasses import dataclass
from itertools import count

# The number of the prefix before a block, and the block's tokens. They are compared whole, so none can collide.
Key = tuple[int, tuple[int, ...]]


@dataclass
class Prefix:
    """A full block, with all that comes before it."""

    key: Key
    number: int  # Never given out again, unlike the block.
    block: int
    ready: bool = False  # Else a live sequence is yet to compute it.


class BlockPool:
    """Hands out used blocks before new ones, so that the cache's untouched memory stays untouched."""

    def __init__(self, blocks: int, block_size: int, most_retained: int = 0) -> None:
        """So many blocks may be kept for their prefixes once no sequence holds them."""
        self.blocks = blocks
        self.block_size = block_size
        self._most_retained = most_retained
        self._touched = 0
        self._returned: list[int] = []
        self._holders: Counter[int] = Counter()
        self._by_key: dict[Key, Prefix] = {}
        self._by_block: dict[int, Prefix] = {}
        self._retained: OrderedDict[int, None] = OrderedDict()  # The longest unused first.
        self._numbers = count()

    @property
    def used(self) -> int:
        return len(self._holders)

    def find(self, key: Key) -> Prefix | None:
        return self._by_key.get(key)

    def name(self, key: Key, block: int) -> Prefix:
        """Offers a block to others, unless another already has these tokens."""
        if key not in self._by_key:
            self._by_key[key] = self._by_block[block] = Prefix(key, next(self._numbers), block)
        return self._by_key[key]

    def grow(self, table: list[int], blocks: int, shared: list[int] | None = None) -> bool:
        """Extends a block table to this length, first with the shared blocks, or leaves it and returns False."""
        shared = shared or []
        missing = blocks - len(table) - len(shared)
        if missing + sum(block in self._retained for block in shared) > self.blocks - self.used:
            return False
        for block in shared:
            self._retained.pop(block, None)
        for block in [*shared, *(self._take() for _ in range(missing))]:
            self._holders[block] += 1
            table.append(block)
        return True

    def release(self, table: list[int]) -> None:
        for block in reversed(table):  # So that a prefix outlasts what follows it.
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
                self._retained[block] = None
                if block not in self._by_block or not self._by_block[block].ready:
                    self._forget(block)
        while len(self._retained) > self._most_retained:
            self._forget(next(iter(self._retained)))
        table.clear()

    def _take(self) -> int:
        if not self._returned and self._touched < self.blocks:
            self._touched += 1
            return self._touched - 1
        if not self._returned:
            self._forget(next(iter(self._retained)))
        return self._returned.pop()

    def _forget(self, block: int) -> None:
        del self._retained[block]
        if prefix := self._by_block.pop(block, None):
            del self._by_key[prefix.key]
        self._returned.append(block)
