"""Lets sequences that begin alike share their blocks, even before those are computed."""

from collections.abc import Iterable

from trireme.kvcache.block_pool import BlockPool, Key
from trireme.scheduler.sequence import Sequence


class Prefixes:
    """A sequence shares only whole blocks before its last token, which it must compute itself to get its logits."""

    def __init__(self, pool: BlockPool) -> None:
        self._pool, self._size = pool, pool.block_size

    def admit(self, sequence: Sequence, blocks: int) -> bool:
        """Gives it so many blocks, as many as can be of them shared, and offers the others' tokens in turn."""
        sequence.prefixes, whole = [], (len(sequence.tokens) - 1) // self._size if sequence.shares else 0
        while len(sequence.prefixes) < whole and (found := self._pool.find(self._next_key(sequence))):
            sequence.prefixes.append(found)
        if not self._pool.grow(sequence.blocks, blocks, [prefix.block for prefix in sequence.prefixes]):
            return False
        self._name(sequence, whole)
        sequence.published = 0
        return True

    def publish(self, sequence: Sequence) -> None:
        """Offers the blocks that it has computed since the last call, those of its answer too."""
        whole = min(sequence.computed, len(sequence.tokens) - 1) // self._size
        if sequence.shares and whole > sequence.published:
            self._name(sequence, whole)
            for number in range(sequence.published, whole):
                sequence.prefixes[number].ready |= sequence.prefixes[number].block == sequence.blocks[number]
            sequence.published = whole

    def unblocked(self, behind: Iterable[Sequence]) -> list[Sequence]:
        """Skips what others have computed. Leaves out those whose next block an older one is about to compute."""
        free, claimed = [], set[int]()
        for sequence in behind:
            number = sequence.computed // self._size
            while number < len(sequence.prefixes) and self._holds_ready(sequence, number):
                number += 1
                sequence.computed = number * self._size
            if number >= len(sequence.prefixes) or sequence.blocks[number] not in claimed:
                free.append(sequence)
            claimed.update(sequence.blocks[number : len(sequence.prefixes)])
        return free

    def _holds_ready(self, sequence: Sequence, number: int) -> bool:
        return sequence.prefixes[number].ready and sequence.prefixes[number].block == sequence.blocks[number]

    def _name(self, sequence: Sequence, whole: int) -> None:
        for block in sequence.blocks[len(sequence.prefixes) : whole]:
            sequence.prefixes.append(self._pool.name(self._next_key(sequence), block))

    def _next_key(self, sequence: Sequence) -> Key:
        start = len(sequence.prefixes) * self._size
        before = sequence.prefixes[-1].number if start else -1 - sequence.adapter  # Adapters share nothing.
        return before, tuple(sequence.tokens[start : start + self._size])
