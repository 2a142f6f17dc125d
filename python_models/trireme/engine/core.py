"""Rank 0's part of a step: schedule, run, sample, and see who has finished."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

from torch import Tensor

from trireme.config.request import Limits, SamplingParams
from trireme.engine.messages import Load, Submit, Update
from trireme.engine.probation import Probation
from trireme.engine.runner import Result
from trireme.models.spec import State
from trireme.sampling.grammar import Guide, Guides
from trireme.sampling.sampler import Draw, Sampler
from trireme.scheduler.chunk import Chunk
from trireme.scheduler.scheduler import Scheduler
from trireme.scheduler.sequence import Sequence
from trireme.text.answer import Token
from trireme.text.stream import Decoder, StopFilter
from trireme.text.tokenizer import Tokenizer

_NO_CHOICE = (
    "No token has a finite score. If bad_words and a guide do not rule them all out, the model overflowed: "
    "serve it with --dtype bfloat16 or float32, and check its weights for NaN."
)


Run = Callable[[list[Chunk], Tensor | None], Result]


@dataclass(frozen=True)
class _Flight:
    """A step whose tokens the host has not yet read."""

    chunks: list[tuple[Sequence, Chunk]]
    draw: Draw


class Engine:
    def __init__(
        self,
        scheduler: Scheduler,
        run: Run,
        sampler: Sampler,
        tokenizer: Tokenizer,
        state: State,
        limits: Limits,
        overlaps: bool,
    ) -> None:
        self.guides = Guides(tokenizer, limits.vocab_size, sampler.ending_ids(SamplingParams()))
        self._vocab_size = limits.vocab_size
        self._scheduler = scheduler
        self._run = run
        self._overlaps = overlaps
        self._flight: _Flight | None = None
        self._live: dict[str, Sequence] = {}
        self._probation = Probation()
        self._state = state
        self._adapters = {name: number for number, name in enumerate(("", *limits.adapters))}
        self._sampler = sampler
        self._tokenizer = tokenizer
        # Nothing flows back from the detokenizer, so the engine looks for stop strings itself.
        self._watchers: dict[str, tuple[Decoder, StopFilter]] = {}

    @property
    def idle(self) -> bool:
        return not self._live and not self._flight

    def load(self) -> Load:
        scheduler = self._scheduler
        return Load(len(scheduler.running), len(scheduler.waiting), scheduler.pool.used / scheduler.pool.blocks)

    def submit(self, message: Submit, guide: Guide | None = None) -> None:
        """A request with a grammar comes with its guide, from `guides`."""
        request = message.request
        adapter = self._adapters[request.params.adapter_id]
        self._live[message.id] = Sequence(message.id, request, self._state, message.generated, adapter)
        self._live[message.id].guide = guide
        self._scheduler.add(self._live[message.id])
        self._probation.add(self._live[message.id], message.probation)
        if request.params.stop_words:
            decoder = Decoder(self._tokenizer, request.prompt, request.params.skip_special_tokens)
            self._watchers[message.id] = decoder, StopFilter(request.params.stop_words)
            for token in message.generated:
                self._meets_stop(message.id, token)

    def remove(self, id: str) -> None:
        self._scheduler.remove(id)
        self._probation.remove(id)
        self._live.pop(id, None)
        self._watchers.pop(id, None)

    def step(self, announce: Callable[[str], None] = lambda id: None) -> list[Update]:
        """If steps overlap, this one is queued first, and the updates are those of the one before.

        `announce` is called before a step that a request on probation takes alone.
        """
        if self._probation and self._flight:
            return self._land()
        now, work = time.monotonic(), self._scheduler.schedule()
        if self._probation:
            work, alone = self._probation.narrow(work)
            if alone:
                announce(alone)
        work.sort(key=lambda pair: pair[0].adapter)  # Neighbouring rows share the reading of an adapter.
        chunks = [(sequence, _chunk(sequence, count, self._vocab_size)) for sequence, count in work]
        for sequence, count in work:
            sequence.first_scheduled = sequence.first_scheduled or now
            sequence.computed += count
        drawn = self._flight.draw.ids if self._flight else None
        result = self._run([chunk for _, chunk in chunks], drawn) if work else None
        updates = self._land()  # Before sampling, as penalties need every earlier token.
        if result:
            sampling = [sequence for sequence, chunk in chunks if chunk.samples]
            futures = [future for sequence in sampling for future in sequence.futures()]
            self._flight = _Flight(chunks, self._sampler.draw(result, futures))
            for row, sequence in enumerate(sampling):
                sequence.append(-1 - row)
                if sequence.generated == sequence.request.params.max_tokens:
                    self._scheduler.remove(sequence.id)
        return updates if self._overlaps and not self._probation else updates + self._land()

    def _land(self) -> list[Update]:
        if not (flight := self._flight):
            return []
        self._flight, (drawn, scored), updates = None, flight.draw.read(), list[Update]()
        tokens, scores = iter(drawn), iter(scored)
        for sequence, chunk in flight.chunks:
            if chunk.targets:  # In place of any from before a preemption.
                sequence.prompt_logprobs[chunk.start :] = [_scored(id, scores, chunk) for id in chunk.targets]
            if chunk.samples:
                updates += self._accept(sequence, list(islice(tokens, chunk.samples)))
        return updates

    def _accept(self, sequence: Sequence, drawn: list[Token | None]) -> Iterator[Update]:
        """A token drawn after a guess counts only if the token drawn before it was that very guess."""
        for number, token in enumerate(drawn):
            if number:
                if sequence.tokens[-1] != sequence.guesses[number - 1]:
                    return
                sequence.computed += 1
                sequence.append(0)
            sequence.tokens[-1] = token.id if token else 0
            if self._live.get(sequence.id) is not sequence:  # It ended, perhaps while this step was queued.
                return
            yield self._advance(sequence, token)

    def _advance(self, sequence: Sequence, token: Token | None) -> Update:
        if token and sequence.guide:
            sequence.guide.advance(token.id)
        if (mistake := sequence.guide and sequence.guide.error) or token is None:
            self.remove(sequence.id)
            return Update(sequence.id, error=mistake or _NO_CHOICE, mistake=bool(mistake))
        update = Update(sequence.id, token, self._finish_reason(sequence, token.id))
        if sequence.generated == 1:
            update.prompt_logprobs = sequence.prompt_logprobs
            update.queue_seconds = (sequence.first_scheduled or sequence.arrived) - sequence.arrived
        if update.finish_reason:
            self.remove(sequence.id)
        return update

    def _finish_reason(self, sequence: Sequence, token: int) -> str:
        fields = sequence.request.params
        if fields.stop_words and self._meets_stop(sequence.id, token):
            return "stop_sequence"
        if not fields.ignore_eos and token in self._sampler.ending_ids(fields):
            return "eos_token"
        if sequence.guide and sequence.guide.complete:
            return "eos_token"
        return "length" if sequence.generated == fields.max_tokens else ""

    def _meets_stop(self, id: str, token: int) -> bool:
        decoder, stops = self._watchers[id]
        stops.push(decoder.push(token))
        # A special token may be left out of the text, and can still be named as a stop string.
        return stops.stopped or (
            token in self._tokenizer.special_ids and self._tokenizer.decode([token]) in stops.stops
        )


def _scored(id: int, scores: Iterator[float], chunk: Chunk) -> Token:
    logprob, *top = islice(scores, 1 + 2 * chunk.alternatives)
    return Token(id, logprob, [(int(top[n]), top[chunk.alternatives + n]) for n in range(chunk.alternatives)])


def _chunk(sequence: Sequence, count: int, vocab_size: int) -> Chunk:
    start, end, request = sequence.computed, sequence.computed + count, sequence.request
    scored = request.params.return_prompt_log_probs and not sequence.generated
    return Chunk(
        tokens=sequence.tokens[start:end] + sequence.guesses,
        start=start,
        prompt_length=sequence.prompt_length,
        blocks=sequence.blocks,
        samples=(end == len(sequence.tokens)) + len(sequence.guesses),
        targets=request.prompt[start + 1 : end + 1] if scored else [],
        adapter=sequence.adapter,
        alternatives=min(request.params.top_logprobs, vocab_size),
    )
