"""Chooses the tokens that the next forward pass computes.

There are no separate prefill and decode phases. A sequence has tokens that are not yet in the cache: one if it
is decoding, and many if it is new or was preempted. Each step computes as many as its token budget allows.
The oldest sequences get cache blocks first, and the youngest are preempted.
"""

from collections import OrderedDict
from collections.abc import Collection
from dataclasses import dataclass

from trireme.kvcache.manager import KVCacheManager
from trireme.scheduler.sequence import Sequence

Work = list[tuple[Sequence, int]]  # Each sequence in a step, with its number of tokens.


@dataclass(frozen=True)
class Speculation:
    tokens: int = 0  # The most draft tokens for one sequence.
    rows: int = 0  # Drafts never take a step beyond so many rows, as it would then be bound by arithmetic.


_NO_SPECULATION = Speculation()


class Scheduler:
    def __init__(
        self, cache: KVCacheManager, token_budget: int, max_running: int, speculation: Speculation = _NO_SPECULATION
    ) -> None:
        self.cache = cache
        self.token_budget = token_budget
        self._max_running = min(max_running, token_budget)  # Every running sequence must be able to decode.
        self._speculation = speculation
        self.speculates = speculation.tokens > 0
        # Both are in order of arrival, and every running sequence is older than every waiting one.
        self.running: dict[str, Sequence] = {}
        self.waiting: OrderedDict[str, Sequence] = OrderedDict()
        self.paused: set[Sequence] = set()  # These wait for their grammars. They keep their blocks, and get no work.

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence.id] = sequence

    def remove(self, id: str) -> None:
        self.waiting.pop(id, None)
        if sequence := self.running.pop(id, None):
            self.cache.free(sequence)

    @property
    def can_prefill(self) -> bool:
        """Whether any running sequence has a prompt that could go on now."""
        return any(sequence.uncomputed > 1 and not _waits_for_image(sequence) for sequence in self.running.values())

    def schedule(self, spent: int = 0) -> Work:
        """The caller runs the work, and advances each sequence's `computed`.

        `spent` is the part of the budget that has gone to encoding images. It is taken only from prompts.
        """
        self.cache.advance(self.running.values())
        self._reserve_for_running()
        if self.cache.slides:
            self._reserve_for_images()
        if self.waiting:
            self._admit_waiting()
        counts = self._share_budget(self.token_budget - spent)
        if self.speculates:
            self._propose_drafts(counts)
        if self.cache.holds_states:
            for sequence, count in counts.items():
                del sequence.draft_tokens[self.cache.plan_states(sequence, count, len(sequence.draft_tokens)) :]
        return list(counts.items())

    def _reserve_for_running(self) -> None:
        for sequence in self.cache.outgrown(self.running.values()):
            while sequence.id in self.running and not self.cache.reserve(sequence):
                self._preempt_youngest()

    def _reserve_for_images(self) -> None:
        """A run whose tokens attend both ways is one chunk, which a sliding window must find the blocks for."""
        for sequence in [sequence for sequence in self.running.values() if sequence.images]:
            assert sequence.images
            tokens = sequence.images.chunk_length(sequence.computed, 1)
            while tokens > 1 and sequence.id in self.running and self.cache.grow(sequence, tokens) < tokens:
                self._preempt_youngest()

    def _preempt_youngest(self) -> None:
        id, sequence = self.running.popitem()
        self.cache.free(sequence)
        sequence.computed = 0
        sequence.decode_chunk = None  # Its block tables are gone.
        self.waiting[id] = sequence
        self.waiting.move_to_end(id, last=False)

    def _admit_waiting(self) -> None:
        # A sliding window gets its blocks chunk by chunk. Newcomers must not take those of the oldest prompt's next.
        if self.cache.slides and (prompt := next((s for s in self.running.values() if s.uncomputed > 1), None)):
            self.cache.grow(prompt, min(prompt.uncomputed, self.token_budget))
        while self.waiting and len(self.running) < self._max_running:
            oldest = next(iter(self.waiting.values()))
            if not self.cache.admit(oldest):
                return
            self.running[oldest.id] = self.waiting.pop(oldest.id)

    def _share_budget(self, budget: int) -> dict[Sequence, int]:
        """Decoding sequences go first. The oldest prompt gets half of the rest, and then the shortest go first.

        So a short request overtakes a long prompt, and no stream of short ones can starve it.
        """
        active: Collection[Sequence] = self.running.values()
        if self.paused:
            active = [sequence for sequence in active if sequence not in self.paused]
        counts = {
            sequence: 1
            for sequence in active
            if len(sequence.tokens) - sequence.computed == 1 and not (sequence.images and _waits_for_image(sequence))
        }
        if len(counts) == len(active):
            return counts
        budget -= len(counts)
        prefilling = self.cache.not_waiting([sequence for sequence in active if sequence not in counts])
        prefilling = [sequence for sequence in prefilling if not _waits_for_image(sequence)]
        turns = [(oldest, (budget + 1) // 2) for oldest in prefilling[:1]]
        turns += [(sequence, budget) for sequence in sorted(prefilling, key=lambda sequence: sequence.uncomputed)]
        for sequence, share in turns:
            if budget <= 0:
                break
            before = counts.get(sequence, 0)
            wanted = min(before + min(share, budget), sequence.uncomputed)
            if count := self._chunk_length(sequence, wanted):
                counts[sequence] = count
                budget -= count - before
        return counts

    def _chunk_length(self, sequence: Sequence, wanted: int) -> int:
        """Only what cannot be split can overdraw the budget: an encoder's input, or a bidirectional image."""
        if not (images := sequence.images):
            return max(self.cache.grow(sequence, wanted), sequence.smallest_chunk)
        room = self.cache.grow(sequence, images.chunk_length(sequence.computed, wanted))
        count = images.chunk_length(sequence.computed, room)
        return count if count <= room else 0

    def _propose_drafts(self, counts: dict[Sequence, int]) -> None:
        """Draft tokens take only the rows and the blocks that nothing else wants."""
        spare_rows = min(self._speculation.rows, self.token_budget) - sum(counts.values())
        for sequence in counts:
            sequence.draft_tokens = []
            if sequence.uncomputed > 1 or not sequence.generated or sequence.is_masked:
                continue
            tokens_left = (sequence.request.params.max_tokens or 0) - sequence.generated - 1
            drafts = sequence.proposer.propose(sequence.tokens, min(self._speculation.tokens, spare_rows, tokens_left))
            if drafts:
                sequence.draft_tokens = drafts[: self.cache.grow(sequence, 1 + len(drafts)) - 1]
                spare_rows -= len(sequence.draft_tokens)


def _waits_for_image(sequence: Sequence) -> bool:
    return sequence.images is not None and sequence.images.waits(sequence.computed)
