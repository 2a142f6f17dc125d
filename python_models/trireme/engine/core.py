"""The step loop, on rank 0: schedule, run the model, sample, and see which requests have finished.

On a GPU steps overlap. The next one is queued before the host has read the last one's tokens, so the device never
waits for Python. Until it is read, such a token is a placeholder: see Chunk.tokens.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

from torch import Tensor

from trireme.config.request import Limits, SamplingParams
from trireme.engine.guided import Guided
from trireme.engine.images.encoder import ImageEncoder
from trireme.engine.messages import Load, Submit, Update
from trireme.engine.probation import Probation
from trireme.engine.stops import StopWatcher
from trireme.sampling.grammar import GrammarCompiler
from trireme.sampling.grammar_workers import GrammarWorkers
from trireme.sampling.sampler import ModelOutput, Sampled, Sampler, read_logprobs
from trireme.scheduler.chunk import Chunk
from trireme.scheduler.scheduler import Scheduler, Work
from trireme.scheduler.sequence import Sequence, SequenceRules
from trireme.text.answer import Token
from trireme.text.tokenizer import Tokenizer

_NO_CHOICE = (
    "No token has a finite score. If bad_words and a guide do not rule them all out, the model overflowed: "
    "serve it with --dtype bfloat16 or float32, and check its weights for NaN."
)

# Computes a step on all ranks. It takes the chunks, and the ids that the last step sampled.
RunModel = Callable[[list[Chunk], Tensor | None], ModelOutput]


@dataclass(slots=True)
class _PendingStep:
    """A step whose tokens the host has not yet read."""

    sequences: list[Sequence]
    chunks: list[Chunk]  # One for each of them.
    sampled: Sampled


class Engine:
    def __init__(
        self,
        scheduler: Scheduler,
        run_model: RunModel,
        sampler: Sampler,
        tokenizer: Tokenizer,
        rules: SequenceRules,
        limits: Limits,
        overlaps: bool,
        encoder: ImageEncoder | None = None,
    ) -> None:
        self.scheduler = scheduler
        self.encoder = encoder
        self.grammars = GrammarCompiler(tokenizer, limits.vocab_size, sampler.ending_ids(SamplingParams()))
        self._guided = Guided(self.grammars, GrammarWorkers(limits.vocab_size, sampler.is_on_host), scheduler)
        self.adapter_slots = {"": 0}  # By adapter_id. It is replaced, between steps, as adapters come and go.
        self._run_model = run_model
        self._sampler = sampler
        self._tokenizer = tokenizer
        self._rules = rules
        self._vocab_size = limits.vocab_size
        self._overlaps = overlaps
        self._pending: _PendingStep | None = None
        self._live: dict[str, Sequence] = {}
        self._stop_watchers: dict[str, StopWatcher] = {}
        self._probation = Probation()
        self._was_idle = False  # Whether the last step had no tokens to compute.
        self._is_encoder_s_step = False  # During a probation, every other one is.
        self._draft_tokens = 0
        self._accepted_draft_tokens = 0

    @property
    def idle(self) -> bool:
        return not self._live and not self._pending

    def load(self) -> Load:
        cache = self.scheduler.cache
        return Load(
            running=len(self.scheduler.running),
            waiting=len(self.scheduler.waiting),
            cache_usage=cache.usage,
            snapshots=cache.snapshots,
            draft_tokens=self._draft_tokens,
            accepted_draft_tokens=self._accepted_draft_tokens,
            encoded_images=self.encoder.encoded if self.encoder else 0,
        )

    def submit(self, message: Submit) -> None:
        request = message.request
        adapter = self.adapter_slots[request.params.adapter_id]
        sequence = Sequence(message.id, request, self._rules, message.generated, adapter)
        sequence.is_watched = bool(request.grammar or request.params.stop_words)
        eos_ids = () if request.params.ignore_eos else self._sampler.ending_ids(request.params)
        sequence.ending_ids = {*eos_ids, *request.params.stop_token_ids}
        self._live[message.id] = sequence
        if request.images and self.encoder and not self.encoder.add(sequence):
            return
        if request.grammar:
            self._guided.add(sequence, message)
        else:
            self.scheduler.add(sequence)
        self._probation.add(sequence, message.probation)
        if request.params.stop_words:
            watcher = self._stop_watchers[message.id] = StopWatcher(self._tokenizer, request)
            for token in message.generated:
                watcher.push(token)

    def remove(self, id: str) -> None:
        self.scheduler.remove(id)
        self._guided.remove(id)
        self._probation.remove(id)
        if self.encoder:
            self.encoder.remove(id)
        self._live.pop(id, None)
        self._stop_watchers.pop(id, None)

    def step(self, announce: Callable[[str], None] = lambda id: None) -> list[Update]:
        """Runs one step. If steps overlap, the updates are those of the step before.

        `announce` is called with the id of a request on probation, before a step that holds nothing else.
        """
        if self._probation and self._pending:  # A suspect's step must not overlap with another.
            return self._finish_step()
        if self.encoder and self.encoder.is_in_use:
            return self._step_with_images(self.encoder, announce)
        return self._compute(self._schedule(announce))

    def _step_with_images(self, encoder: ImageEncoder, announce: Callable[[str], None]) -> list[Update]:
        """The encoder's turn comes first, and the step's prompts get what it leaves of the budget.

        During a probation its turns are steps of their own, as an image too may have killed the last engine.
        """
        self._is_encoder_s_step = not self._is_encoder_s_step
        next_id = encoder.plan()
        has_turn = bool(next_id) and (self._is_encoder_s_step or not self._probation)
        is_alone = has_turn and bool(self._probation)
        if is_alone and next_id in self._probation:
            announce(next_id)
        spent = encoder.take_turn(self._was_idle, is_alone) if has_turn else 0
        failures = [*map(self._end_if_last, encoder.take_failures())]
        if is_alone or failures:
            return failures
        return self._compute(self._schedule(announce, spent))

    def _compute(self, work: Work) -> list[Update]:
        self._was_idle = not work
        chunks = self._start_chunks(work)
        last_ids = self._pending.sampled.ids if self._pending else None
        output = self._run_model(chunks, last_ids) if chunks else None
        updates = self._finish_step()  # Before sampling, as penalties need every earlier token.
        sequences = [sequence for sequence, _ in work]
        if self._overlaps and self.scheduler.paused:
            sequences, chunks, output = self._guided.exchange_rows(sequences, chunks, output)
        if output:
            self._sample(sequences, chunks, output)
        elif not updates:
            updates = self._collect_guided(is_idle=True)
        if not self._overlaps or self._probation:
            updates += self._finish_step()
        return updates

    def _schedule(self, announce: Callable[[str], None], spent: int = 0) -> Work:
        work = self.scheduler.schedule(spent)
        if self._probation:
            work, suspect = self._probation.narrow(work)
            if suspect:
                announce(suspect)
        if len(work) > 1:
            work = _keeping_rows(work)
        if len(self.adapter_slots) > 1:
            work.sort(key=lambda pair: pair[0].adapter)  # Neighbouring rows share the reading of an adapter.
        return work

    def _start_chunks(self, work: Work) -> list[Chunk]:
        """Describes the work for the model, and counts its tokens as computed."""
        chunks = []
        for sequence, count in work:
            chunk = sequence.decode_chunk
            if chunk and not sequence.draft_tokens:
                chunk.start = sequence.computed
                chunk.tokens[0] = sequence.tokens[-1]
                sequence.computed += 1
            else:
                chunk = self._new_chunk(sequence, count)
            chunks.append(chunk)
        return chunks

    def _new_chunk(self, sequence: Sequence, count: int) -> Chunk:
        cache = self.scheduler.cache
        params = sequence.request.params
        start = sequence.computed
        end = start + count
        scores_prompt = params.return_prompt_log_probs and not sequence.generated
        chunk = Chunk(
            tokens=sequence.tokens[start:end] + sequence.draft_tokens,
            start=start,
            prompt_length=sequence.prompt_length,
            block_tables=cache.block_tables(sequence),
            samples=(end == len(sequence.tokens)) + len(sequence.draft_tokens),
            targets=sequence.request.prompt[start + 1 : end + 1] if scores_prompt else (),
            adapter=sequence.adapter,
            top_logprobs=min(params.top_logprobs, self._vocab_size),
            saved_states=cache.saved_states(sequence) if cache.holds_states else (),
        )
        if sequence.images:
            chunk.images = sequence.images.of_chunk(start, end)
            chunk.rope_shift = sequence.images.rope_shift(start)
        # A recurrent state's blocks change at each step, and so does all of a sequence that may be computed again.
        decodes = len(chunk.tokens) == chunk.samples == 1 and not chunk.targets and not chunk.images
        sequence.decode_chunk = chunk if decodes and self._rules.reversible and not cache.holds_states else None
        sequence.first_scheduled = sequence.first_scheduled or time.monotonic()
        sequence.advance(count)
        return chunk

    def _sample(self, sequences: list[Sequence], chunks: list[Chunk], output: ModelOutput) -> None:
        sampling = [sequence for sequence, chunk in zip(sequences, chunks, strict=True) if chunk.samples]
        if self.scheduler.speculates:
            contexts = [context for sequence in sampling for context in sequence.sampling_contexts()]
        else:
            contexts = [sequence.sampling_context() for sequence in sampling]
        self._pending = _PendingStep(sequences, chunks, self._sampler.sample(output, contexts))
        for row, sequence in enumerate(sampling):
            sequence.append(-1 - row)  # A placeholder, until the step is finished.
            if len(sequence.tokens) == sequence.max_length:
                self.scheduler.remove(sequence.id)

    def _finish_step(self) -> list[Update]:
        """Waits for the pending step, if there is one, and gives its tokens to their sequences."""
        pending, self._pending = self._pending, None
        if not pending:
            return []
        tokens, all_scores = pending.sampled.read()
        scores = iter(all_scores)
        updates: list[Update] = []
        row = 0
        for sequence, chunk in zip(pending.sequences, pending.chunks, strict=True):
            if chunk.targets:  # These take the place of any from before a preemption.
                sequence.prompt_logprobs[chunk.start :] = [
                    read_logprobs(id, list(islice(scores, 1 + 2 * chunk.top_logprobs)), chunk.top_logprobs)
                    for id in chunk.targets
                ]
            if chunk.samples:
                token = tokens[row]
                sequence.tokens[-1] = token.id if token else 0  # In place of the placeholder.
                # It may have ended while this step was queued.
                if self._live.get(sequence.id) is sequence and (update := self._update(sequence, token)):
                    updates.append(update)
                if chunk.samples > 1:
                    updates += self._accept_drafts(sequence, tokens[row + 1 : row + chunk.samples])
                row += chunk.samples
        return updates + self._collect_guided()

    def _collect_guided(self, is_idle: bool = False) -> list[Update]:
        return [*map(self._end_if_last, self._guided.collect(is_idle))] if self._guided.is_busy else []

    def _accept_drafts(self, sequence: Sequence, sampled: list[Token | None]) -> Iterator[Update]:
        """Takes the token after each draft token, for as long as the drafts were right."""
        self._draft_tokens += len(sampled)
        for draft, token in zip(sequence.draft_tokens, sampled, strict=True):
            is_stopped = sequence in self.scheduler.paused or self._live.get(sequence.id) is not sequence
            if is_stopped or sequence.tokens[-1] != draft:
                return
            self._accepted_draft_tokens += 1
            sequence.computed += 1
            sequence.append(token.id if token else 0)
            if update := self._update(sequence, token):
                yield update

    def _update(self, sequence: Sequence, token: Token | None) -> Update | None:
        """Reports a sequence's new token, and removes the sequence if that ends it. None if its grammar needs time."""
        is_plain = token and not sequence.is_watched and token.id not in sequence.ending_ids
        is_first = len(sequence.tokens) == sequence.given + 1
        if is_plain and not is_first and len(sequence.tokens) != sequence.max_length:
            return Update(sequence.id, token)
        if token is None:
            return self._end_if_last(Update(sequence.id, error=_NO_CHOICE))
        update = Update(sequence.id, token, self._finish_reason(sequence, token.id))
        if sequence.generated == 1:
            update.prompt_logprobs = sequence.prompt_logprobs
            update.cached_tokens = sequence.cached_tokens
            update.queue_seconds = (sequence.first_scheduled or sequence.arrived) - sequence.arrived
        checked = self._guided.advance(sequence, sequence.grammar, token.id, update) if sequence.grammar else update
        return checked and self._end_if_last(checked)

    def _end_if_last(self, update: Update) -> Update:
        if update.finish_reason or update.error:
            self.remove(update.id)
        return update

    def _finish_reason(self, sequence: Sequence, token: int) -> str:
        if (watcher := self._stop_watchers.get(sequence.id)) and watcher.push(token):
            return "stop_sequence"
        if token in sequence.ending_ids:
            return "eos_token"
        return "length" if len(sequence.tokens) == sequence.max_length else ""


def _keeping_rows(work: Work) -> Work:
    """Orders the work so that sequences keep their rows of the last step, where their block tables already are."""
    rows = len(work)
    ordered = work.copy()
    is_taken = [False] * rows
    moving = []
    for pair in work:
        row = pair[0].row
        if row < rows and not is_taken[row]:
            ordered[row] = pair
            is_taken[row] = True
        else:
            moving.append(pair)
    row = 0
    for pair in moving:
        row = is_taken.index(False, row)
        ordered[row] = pair
        is_taken[row] = True
        pair[0].row = row
    return ordered
