"""Decides which tokens each step computes.

There are no prefill and decode phases. A sequence has tokens that are not yet in the cache, one
if it is decoding and many if it is new or was preempted, and it catches up as the step's token
budget allows. The oldest go first, and the youngest are preempted.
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

        backlog = sum(len(sequence.tokens) - sequence.computed for sequence in self.running.values())
        while self.waiting and backlog < self._token_budget and len(self.running) < self._max_running:
            sequence = next(iter(self.waiting.values()))
            if not self._reserve(sequence):
                break
            self.running[sequence.id] = self.waiting.pop(sequence.id)
            backlog += len(sequence.tokens)

        # Only the youngest can be left with a part of its tokens, so no decoding sequence misses a step.
        work, budget = [], self._token_budget
        for sequence in self.running.values():
            count = min(len(sequence.tokens) - sequence.computed, budget)
            work.append((sequence, count))
            budget -= count
        return work

    def _reserve(self, sequence: Sequence) -> bool:
        """Takes blocks for a whole prompt at once: half of one, computed and then preempted, is waste."""
        return self.pool.grow(sequence.blocks, len(sequence.tokens))

    def _preempt_youngest(self) -> None:
        id, sequence = self.running.popitem()
        self.pool.release(sequence.blocks)
        sequence.computed = 0
        self.waiting[id] = sequence
        self.waiting.move_to_end(id, last=False)
