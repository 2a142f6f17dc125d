"""The engine's side of structured output: pauses a sequence while a thread works on its grammar."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from trireme.config.errors import RequestError
from trireme.engine.messages import Submit, Update
from trireme.kernels.transfer import upload
from trireme.sampling.grammar import Grammar, GrammarCompiler, grammar_error
from trireme.sampling.grammar_workers import GrammarWorkers
from trireme.sampling.sampler import ModelOutput
from trireme.scheduler.chunk import Chunk
from trireme.scheduler.scheduler import Scheduler
from trireme.scheduler.sequence import Sequence

log = logging.getLogger(__name__)

# A suspect's grammar is waited for, so that a crash in it is blamed on it. Each further death makes the wait longer.
_SECONDS_PER_PROBATION_TOKEN = 0.05
_ONLY_SAMPLES = Chunk([], 0, 0, [], samples=1)


class Guided:
    """The live sequences that have a grammar."""

    def __init__(self, compiler: GrammarCompiler, workers: GrammarWorkers, scheduler: Scheduler) -> None:
        self._compiler = compiler
        self._workers = workers
        self._scheduler = scheduler
        self._sequences: dict[str, tuple[Sequence, Submit]] = {}
        self._withheld: dict[str, Update] = {}  # The grammar may yet end the answer at this token, or fail it.
        # With overlapped steps a forward pass is under way before the mask is known to be late. Its row is kept.
        self._kept_logits: dict[Sequence, Tensor] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self._workers)

    def add(self, sequence: Sequence, message: Submit) -> None:
        """The scheduler gets the sequence once its grammar is compiled."""

        def compile() -> None:
            sequence.grammar = self._compiler.compile(message.request, message.generated)

        self._sequences[sequence.id] = sequence, message
        self._workers.compile(sequence.id, compile, self._patience(sequence.id), message.request.grammar)
        if message.probation:
            self._workers.wait()

    def remove(self, id: str) -> None:
        if entry := self._sequences.pop(id, None):
            self._workers.forget(id)
            self._withheld.pop(id, None)
            self._kept_logits.pop(entry[0], None)
            self._scheduler.paused.discard(entry[0])

    def advance(self, sequence: Sequence, grammar: Grammar, token: int, update: Update) -> Update | None:
        """Gives the grammar a new token. If that takes a thread, the update comes later, from collect()."""
        try:
            if not grammar.read(token):
                return _with_verdict(sequence, update)
        except Exception as error:  # It parses text that the request can steer, and must fail no other.
            return _failure(sequence.id, error)
        self._withheld[sequence.id] = update
        self._scheduler.paused.add(sequence)
        work = partial(grammar.match, token, is_last=bool(update.finish_reason))
        self._workers.advance(sequence.id, work, self._patience(sequence.id))
        return None

    def collect(self, is_idle: bool) -> Iterator[Update]:
        """Lets the sequences go on whose grammars are ready. It waits a moment for those that have just got a token."""
        self._workers.wait()
        if is_idle:
            self._workers.rest()
        for id, error in self._workers.finished(self._scheduler.running):
            sequence, _ = self._sequences[id]
            update = self._withheld.pop(id, None)
            if not sequence.is_masked:
                self._workers.forget(id)
            if sequence not in self._kept_logits:
                self._scheduler.paused.discard(sequence)
            if error:
                yield _failure(id, error)
            elif update:
                yield _with_verdict(sequence, update)
            else:
                self._scheduler.add(sequence)

    def exchange_rows(
        self, sequences: list[Sequence], chunks: list[Chunk], output: ModelOutput | None
    ) -> tuple[list[Sequence], list[Chunk], ModelOutput | None]:
        """Takes out of a step the rows whose masks are late, and adds the kept ones whose masks have come."""
        ready = [sequence for sequence in self._kept_logits if sequence.id not in self._withheld]
        parts = [self._kept_logits.pop(sequence) for sequence in ready]
        self._scheduler.paused.difference_update(ready)
        chunks = chunks.copy()
        if output is None:
            return ready, [_ONLY_SAMPLES] * len(ready), ModelOutput(torch.cat(parts)) if ready else None
        sampling = [index for index, chunk in enumerate(chunks) if chunk.samples]
        in_time = []
        for row, index in enumerate(sampling):  # Overlapped steps have no draft tokens, so each has one row.
            if sequences[index].id in self._withheld:
                self._kept_logits[sequences[index]] = output.logits[row : row + 1].clone()
                chunks[index] = replace(chunks[index], samples=0)
            else:
                in_time.append(row)
        logits = output.logits
        if len(in_time) < len(sampling):
            logits = logits[upload(in_time, logits.device)]
        if ready:
            logits = torch.cat([logits, *parts] if in_time else parts)
        return sequences + ready, chunks + [_ONLY_SAMPLES] * len(ready), ModelOutput(logits, output.prompt_scores)

    def _patience(self, id: str) -> float:
        sequence, message = self._sequences[id]
        is_suspect = sequence.generated <= len(message.generated) + message.probation
        return message.probation * _SECONDS_PER_PROBATION_TOKEN if is_suspect else 0


def _with_verdict(sequence: Sequence, update: Update) -> Update:
    """The update, once the grammar has had its token."""
    if (grammar := sequence.grammar) and grammar.cause:
        return Update(sequence.id, error=grammar_error(sequence.request, grammar.cause), mistake=True)
    if grammar and grammar.complete and update.finish_reason != "stop_sequence":
        update.finish_reason = "eos_token"
    return update


def _failure(id: str, error: BaseException) -> Update:
    if isinstance(error, RequestError):
        return Update(id, error=str(error), mistake=True)
    log.warning("A request's grammar failed: %r", error)
    return Update(id, error=f"The grammar failed: {error!r}")
