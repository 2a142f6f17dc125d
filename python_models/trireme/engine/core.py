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
from trireme.engine.messages import Load, Submit, Update
from trireme.engine.probation import Probation
from trireme.engine.stops import StopWatcher
from trireme.sampling.grammar import Grammar, GrammarCompiler, grammar_error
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


@dataclass(frozen=True)
class _PendingStep:
    """A step whose tokens the host has not yet read."""

    chunks: list[tuple[Sequence, Chunk]]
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
    ) -> None:
        self.scheduler = scheduler
        self.grammars = GrammarCompiler(tokenizer, limits.vocab_size, sampler.ending_ids(SamplingParams()))
        self._run_model = run_model
        self._sampler = sampler
        self._tokenizer = tokenizer
        self._rules = rules
        self._vocab_size = limits.vocab_size
        self._adapter_numbers = {name: number for number, name in enumerate(("", *limits.adapters))}
        self._overlaps = overlaps
        self._pending: _PendingStep | None = None
        self._live: dict[str, Sequence] = {}
        self._stop_watchers: dict[str, StopWatcher] = {}
        self._probation = Probation()

    @property
    def idle(self) -> bool:
        return not self._live and not self._pending

    def load(self) -> Load:
        cache = self.scheduler.cache
        return Load(len(self.scheduler.running), len(self.scheduler.waiting), cache.usage, cache.snapshots)

    def submit(self, message: Submit, grammar: Grammar | None = None) -> None:
        """A request that has a grammar comes with it compiled, by `grammars`."""
        request = message.request
        adapter = self._adapter_numbers[request.params.adapter_id]
        sequence = Sequence(message.id, request, self._rules, message.generated, adapter)
        sequence.grammar = grammar
        self._live[message.id] = sequence
        self.scheduler.add(sequence)
        self._probation.add(sequence, message.probation)
        if request.params.stop_words:
            watcher = self._stop_watchers[message.id] = StopWatcher(self._tokenizer, request)
            for token in message.generated:
                watcher.push(token)

    def remove(self, id: str) -> None:
        self.scheduler.remove(id)
        self._probation.remove(id)
        self._live.pop(id, None)
        self._stop_watchers.pop(id, None)

    def step(self, announce: Callable[[str], None] = lambda id: None) -> list[Update]:
        """Runs one step. If steps overlap, the updates are those of the step before.

        `announce` is called with the id of a request on probation, before a step that holds nothing else.
        """
        if self._probation and self._pending:  # A suspect's step must not overlap with another.
            return self._finish_step()
        chunks = self._start_chunks(self._schedule(announce))
        last_ids = self._pending.sampled.ids if self._pending else None
        output = self._run_model([chunk for _, chunk in chunks], last_ids) if chunks else None
        updates = self._finish_step()  # Before sampling, as penalties need every earlier token.
        if output:
            self._sample(chunks, output)
        if not self._overlaps or self._probation:
            updates += self._finish_step()
        return updates

    def _schedule(self, announce: Callable[[str], None]) -> Work:
        work = self.scheduler.schedule()
        if self._probation:
            work, suspect = self._probation.narrow(work)
            if suspect:
                announce(suspect)
        return sorted(work, key=lambda pair: pair[0].adapter)  # Neighbouring rows share the reading of an adapter.

    def _start_chunks(self, work: Work) -> list[tuple[Sequence, Chunk]]:
        """Describes the work for the model, and counts its tokens as computed."""
        now = time.monotonic()
        chunks = []
        for sequence, count in work:
            params = sequence.request.params
            start = sequence.computed
            end = start + count
            scores_prompt = params.return_prompt_log_probs and not sequence.generated
            chunk = Chunk(
                tokens=sequence.tokens[start:end] + sequence.draft_tokens,
                start=start,
                prompt_length=sequence.prompt_length,
                block_tables=self.scheduler.cache.block_tables(sequence),
                samples=(end == len(sequence.tokens)) + len(sequence.draft_tokens),
                targets=sequence.request.prompt[start + 1 : end + 1] if scores_prompt else [],
                adapter=sequence.adapter,
                top_logprobs=min(params.top_logprobs, self._vocab_size),
                saved_states=self.scheduler.cache.saved_states(sequence),
            )
            chunks.append((sequence, chunk))
            sequence.first_scheduled = sequence.first_scheduled or now
            sequence.advance(count)
        return chunks

    def _sample(self, chunks: list[tuple[Sequence, Chunk]], output: ModelOutput) -> None:
        sampling = [sequence for sequence, chunk in chunks if chunk.samples]
        contexts = [context for sequence in sampling for context in sequence.sampling_contexts()]
        self._pending = _PendingStep(chunks, self._sampler.sample(output, contexts))
        for row, sequence in enumerate(sampling):
            sequence.append(-1 - row)  # A placeholder, until the step is finished.
            if sequence.generated == sequence.request.params.max_tokens:
                self.scheduler.remove(sequence.id)

    def _finish_step(self) -> list[Update]:
        """Waits for the pending step, if there is one, and gives its tokens to their sequences."""
        pending, self._pending = self._pending, None
        if not pending:
            return []
        all_tokens, all_scores = pending.sampled.read()
        tokens, scores = iter(all_tokens), iter(all_scores)
        updates: list[Update] = []
        for sequence, chunk in pending.chunks:
            if chunk.targets:  # These take the place of any from before a preemption.
                sequence.prompt_logprobs[chunk.start :] = [
                    read_logprobs(id, list(islice(scores, 1 + 2 * chunk.top_logprobs)), chunk.top_logprobs)
                    for id in chunk.targets
                ]
            if chunk.samples:
                updates += self._accept(sequence, list(islice(tokens, chunk.samples)))
        return updates

    def _accept(self, sequence: Sequence, sampled: list[Token | None]) -> Iterator[Update]:
        """Takes the next token, and then the one after each draft token for as long as the drafts were right."""
        for number, token in enumerate(sampled):
            if number:
                if sequence.tokens[-1] != sequence.draft_tokens[number - 1] or sequence.is_masked:
                    return
                sequence.computed += 1
                sequence.append(0)
            sequence.tokens[-1] = token.id if token else 0
            if self._live.get(sequence.id) is not sequence:  # It has ended, perhaps while this step was queued.
                return
            yield self._update(sequence, token)

    def _update(self, sequence: Sequence, token: Token | None) -> Update:
        """Reports a sequence's new token, and removes the sequence if that ends it."""
        if token and sequence.grammar:
            sequence.grammar.advance(token.id)
        if cause := sequence.grammar and sequence.grammar.cause:
            self.remove(sequence.id)
            return Update(sequence.id, error=grammar_error(sequence.request, cause), mistake=True)
        if token is None:
            self.remove(sequence.id)
            return Update(sequence.id, error=_NO_CHOICE)
        update = Update(sequence.id, token, self._finish_reason(sequence, token.id))
        if sequence.generated == 1:
            update.prompt_logprobs = sequence.prompt_logprobs
            update.cached_tokens = sequence.cached_tokens
            update.queue_seconds = (sequence.first_scheduled or sequence.arrived) - sequence.arrived
        if update.finish_reason:
            self.remove(sequence.id)
        return update

    def _finish_reason(self, sequence: Sequence, token: int) -> str:
        params = sequence.request.params
        if params.stop_words and self._stop_watchers[sequence.id].push(token):
            return "stop_sequence"
        if token in params.stop_token_ids or (not params.ignore_eos and token in self._sampler.ending_ids(params)):
            return "eos_token"
        if sequence.grammar and sequence.grammar.complete:
            return "eos_token"
        return "length" if sequence.generated == params.max_tokens else ""
