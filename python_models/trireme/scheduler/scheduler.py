"""Decides which tokens each step computes.

There are no prefill and decode phases. A sequence has tokens that are not yet in the cache, one
if it is decoding and many if it is new or was preempted, and it catches up as the step's token
budget allows. The oldest get cache first, and the youngest are preempted.
"""

from collections import OrderedDict
from dataclasses import dataclass

from trireme.kvcache.block_pool import BlockPool
from trireme.kvcache.prefix_cache import Prefixes
from trireme.scheduler.sequence import Sequence


@dataclass(frozen=True)
class Speculation:
    tokens: int = 0  # For one sequence.
    rows: int = 0  # No guess takes a step beyond so many: it is then bound by arithmetic, and rows are not free.


_NONE = Speculation()


class Scheduler:
    def __init__(
        self,
        pool: BlockPool,
        token_budget: int,
        max_running: int,
        shares: bool = True,
        speculation: Speculation = _NONE,
    ) -> None:
        self.pool = pool
        self._prefixes = Prefixes(pool) if shares else None
        self._speculation = speculation
        self._token_budget = token_budget
        self._max_running = max_running
        # Both are in order of arrival, and every running sequence is older than every waiting one.
        self.running: dict[str, Sequence] = {}
        self.waiting: OrderedDict[str, Sequence] = OrderedDict()
        self._refused: tuple[Sequence, int] | None = None  # With the blocks in use at the time.

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence.id] = sequence

    def remove(self, id: str) -> None:
        self.waiting.pop(id, None)
        if sequence := self.running.pop(id, None):
            self._release(sequence)

    def schedule(self) -> list[tuple[Sequence, int]]:
        """Each sequence to run, with its number of tokens. The caller advances `computed`."""
        for sequence in list(self.running.values()):
            while sequence.id in self.running and not self._reserve(sequence):
                self._preempt_youngest()

        while self.waiting and len(self.running) < min(self._max_running, self._token_budget):
            sequence = next(iter(self.waiting.values()))
            if not self._admit(sequence):
                break
            self.running[sequence.id] = self.waiting.pop(sequence.id)
        counts = self._share_budget()
        if self._speculation.tokens:
            self._speculate(counts)
        return list(counts.items())

    def _admit(self, sequence: Sequence) -> bool:
        """Looking for its prefix takes as long as that is, so one that did not fit waits until blocks are freed."""
        if self._refused and self._refused[0] is sequence and self.pool.used >= self._refused[1]:
            return False
        needed = sequence.blocks_needed(self.pool.block_size)
        fits = self._prefixes.admit(sequence, needed) if self._prefixes else self._reserve(sequence)
        self._refused = None if fits else (sequence, self.pool.used)
        return fits

    def _speculate(self, counts: dict[Sequence, int]) -> None:
        """Guesses take only the rows and the blocks that nothing else wants."""
        rows = min(self._speculation.rows, self._token_budget) - sum(counts.values())
        for sequence in counts:
            left = (sequence.request.params.max_tokens or 0) - sequence.generated - 1
            may = sequence.uncomputed == 1 and sequence.generated and not sequence.guide
            most = min(self._speculation.tokens, rows, left) if may else 0
            guesses = sequence.lookup.guess(sequence.tokens, most)
            fits = self.pool.grow(sequence.blocks, sequence.blocks_needed(self.pool.block_size, len(guesses)))
            sequence.guesses = guesses if fits else []
            rows -= len(sequence.guesses)

    def _share_budget(self) -> dict[Sequence, int]:
        """Decoding goes first. Half of the rest is the oldest prompt's, and then the shortest go first.

        So a short request overtakes a long prompt, and no stream of short ones can starve it.
        """
        behind = [sequence for sequence in self.running.values() if sequence.uncomputed > 1]
        if self._prefixes:
            for sequence in self.running.values():
                self._prefixes.publish(sequence)
            behind = [sequence for sequence in self._prefixes.unblocked(behind) if sequence.uncomputed > 1]
        counts = {sequence: 1 for sequence in self.running.values() if sequence.uncomputed == 1}
        budget = self._token_budget - len(counts)
        turns = [(sequence, (budget + 1) // 2) for sequence in behind[:1]]
        turns += [(sequence, budget) for sequence in sorted(behind, key=lambda sequence: sequence.uncomputed)]
        for sequence, most in turns:
            if budget > 0:
                had = counts.get(sequence, 0)
                # Only an encoder's input can overdraw the budget.
                counts[sequence] = max(min(had + min(most, budget), sequence.uncomputed), sequence.smallest_chunk)
                budget -= counts[sequence] - had
        return counts

    def _reserve(self, sequence: Sequence) -> bool:
        """Takes blocks for a whole prompt at once: half of one, computed and then preempted, is waste."""
        return self.pool.grow(sequence.blocks, sequence.blocks_needed(self.pool.block_size))

    def _release(self, sequence: Sequence) -> None:
        if self._prefixes:
            self._prefixes.publish(sequence)
        self.pool.release(sequence.blocks)

    def _preempt_youngest(self) -> None:
        id, sequence = self.running.popitem()
        self._release(sequence)
        sequence.computed = 0
        self.waiting[id] = sequence
        self.waiting.move_to_end(id, last=False)
