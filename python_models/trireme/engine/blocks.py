"""Which blocks of the KV cache are free."""


class BlockPool:
    """Hands out used blocks before new ones, so that the cache's untouched memory stays untouched."""

    def __init__(self, blocks: int, block_size: int) -> None:
        self.blocks = blocks
        self.block_size = block_size
        self._touched = 0
        self._returned: list[int] = []

    @property
    def used(self) -> int:
        return self._touched - len(self._returned)

    def grow(self, table: list[int], blocks: int) -> bool:
        """Extends a block table to this length, or leaves it and returns False."""
        missing = blocks - len(table)
        if missing > self.blocks - self.used:
            return False
        for _ in range(missing):
            if not self._returned:
                self._returned.append(self._touched)
                self._touched += 1
            table.append(self._returned.pop())
        return True

    def release(self, table: list[int]) -> None:
        self._returned += reversed(table)
        table.clear()
