"""Decides which tokens each step computes.

There are no prefill and decode phases. A sequence has tokens that are not yet in the cache, one
if it is decoding and many if it is new or was preempted, and it catches up as the step's token
budget allows. The oldest get cache first, and the youngest are preempted.
"""

from collections import OrderedDict

from trireme.engine.blocks import BlockPool
from trireme.engine.sequence import Sequence


class Scheduler:
    def __init__(self, pool: BlockPool, token_budget: int, max_running: int) -> None:
        self.pool = pool
        self._token_budget = token_budget
        self._max_running = max_running
        # Both are in order of arrival, and every running sequence is older than every waiting one.
        self.running: dict[str, Sequence] = {}
        self.waiting: OrderedDict[str, Sequence] = OrderedDict()

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence.id] = sequence

    def remove(self, id: str) -> None:
        if sequence := self.running.pop(id, None) or self.waiting.pop(id, None):
            self.pool.release(sequence.blocks)

    def schedule(self) -> list[tuple[Sequence, int]]:
        """Each sequence to run, with its number of tokens. The caller advances `computed`."""
        for sequence in list(self.running.values()):
            while sequence.id in self.running and not self._reserve(sequence):
                self._preempt_youngest()

        while self.waiting and len(self.running) < min(self._max_running, self._token_budget):
            sequence = next(iter(self.waiting.values()))
            if not self._reserve(sequence):
                break
            self.running[sequence.id] = self.waiting.pop(sequence.id)
        return list(self._share_budget().items())

    def _share_budget(self) -> dict[Sequence, int]:
        """Decoding goes first. Half of the rest is the oldest prompt's, and then the shortest go first.

        So a short request overtakes a long prompt, and no stream of short ones can starve it.
        """
        counts = {sequence: 1 for sequence in self.running.values() if sequence.uncomputed == 1}
        behind = [sequence for sequence in self.running.values() if sequence.uncomputed > 1]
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

    def _preempt_youngest(self) -> None:
        id, sequence = self.running.popitem()
        self.pool.release(sequence.blocks)
        sequence.computed = 0
        self.waiting[id] = sequence
        self.waiting.move_to_end(id, last=False)
