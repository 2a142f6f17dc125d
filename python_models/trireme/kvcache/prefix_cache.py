"""Prefix caching: finds a block by the tokens that it was computed from."""

import hashlib
from array import array
from collections.abc import Mapping, Sequence

# A hash of the adapter's name and of every token and image up to a block's end.
Key = bytes


def extend_keys(
    keys: list[Key], salt: str, tokens: Sequence[int], count: int, block_size: int, marks: Mapping[int, bytes] = {}
) -> None:
    """Extends the keys of a sequence's first blocks to `count` of them. Each of `marks` is hashed at its position.

    The hash is a cryptographic one, so that no one can craft a prompt whose key is that of someone else's.
    """
    while len(keys) < count:
        start = len(keys) * block_size
        before = keys[-1] if keys else hashlib.sha256(b"salt " + salt.encode()).digest()
        content = array("q", tokens[start : start + block_size]).tobytes()
        for position, mark in marks.items():
            if start <= position < start + block_size:
                content += mark
        keys.append(hashlib.sha256(before + content).digest())


class PrefixCache:
    """Which of a pool's blocks has which key.

    A block is entered as soon as a sequence takes it, and becomes ready once it is computed. So sequences that
    arrive together share their common prefix too.
    """

    def __init__(self) -> None:
        self._blocks: dict[Key, int] = {}
        self._keys: dict[int, Key] = {}
        self._ready: set[int] = set()

    def find(self, key: Key) -> int | None:
        return self._blocks.get(key)

    def key_of(self, block: int) -> Key:
        return self._keys[block]

    def is_ready(self, block: int | None) -> bool:
        return block in self._ready

    def add(self, key: Key, block: int) -> None:
        """Does nothing if another block already has this key."""
        if key not in self._blocks:
            self._blocks[key] = block
            self._keys[block] = key

    def mark_ready(self, key: Key, block: int) -> None:
        self.add(key, block)
        if self._blocks[key] == block:
            self._ready.add(block)

    def remove(self, block: int) -> None:
        if block in self._keys:
            del self._blocks[self._keys.pop(block)]
            self._ready.discard(block)
