"""Rank 0's part of a step: schedule, run, sample, and see who has finished."""

import time
from collections.abc import Callable

from trireme.engine.messages import Load, Submit, Update
from trireme.engine.runner import Result
from trireme.engine.sampler import Sampler
from trireme.engine.scheduler import Scheduler
from trireme.engine.sequence import Sequence
from trireme.models.chunk import Chunk
from trireme.models.spec import State
from trireme.text.answer import Token
from trireme.text.stream import Decoder, StopFilter
from trireme.text.tokenizer import Tokenizer

_NO_CHOICE = (
    "No token has a finite score. If bad_words does not rule them all out, the model overflowed: "
    "serve it with --dtype bfloat16 or float32, and check its weights for NaN."
)


class Engine:
    def __init__(
        self,
        scheduler: Scheduler,
        run: Callable[[list[Chunk]], Result],
        sampler: Sampler,
        tokenizer: Tokenizer,
        state: State,
        adapters: tuple[str, ...] = (),
    ) -> None:
        self._scheduler = scheduler
        self._run = run
        self._state = state
        self._adapters = {name: number for number, name in enumerate(("", *adapters))}
        self._sampler = sampler
        self._tokenizer = tokenizer
        # Nothing flows back from the detokenizer, so the engine looks for stop strings itself.
        self._watchers: dict[str, tuple[Decoder, StopFilter]] = {}

    @property
    def idle(self) -> bool:
        return not self._scheduler.running and not self._scheduler.waiting

    def load(self) -> Load:
        scheduler = self._scheduler
        return Load(len(scheduler.running), len(scheduler.waiting), scheduler.pool.used / scheduler.pool.blocks)

    def submit(self, message: Submit) -> None:
        request = message.request
        adapter = self._adapters[request.fields.adapter_id]
        self._scheduler.add(Sequence(message.id, request, self._state, message.generated, adapter))
        if request.fields.stop_words:
            decoder = Decoder(self._tokenizer, request.prompt, request.fields.skip_special_tokens)
            self._watchers[message.id] = decoder, StopFilter(request.fields.stop_words)
            for token in message.generated:
                self._meets_stop(message.id, token)

    def remove(self, id: str) -> None:
        self._scheduler.remove(id)
        self._watchers.pop(id, None)

    def step(self) -> list[Update]:
        now, work = time.monotonic(), self._scheduler.schedule()
        work.sort(key=lambda pair: pair[0].adapter)  # Neighbouring rows share the reading of an adapter.
        chunks = [_chunk(sequence, count) for sequence, count in work]
        result = self._run(chunks)
        sampling = []
        for (sequence, count), chunk, scores in zip(work, chunks, result.scores, strict=True):
            sequence.first_scheduled = sequence.first_scheduled or now
            sequence.computed += count
            if scores:  # In place of any from before a preemption.
                sequence.prompt_logprobs[chunk.start :] = scores
            if chunk.samples:
                sampling.append(sequence)
        tokens = self._sampler.sample(result.logits, sampling) if sampling else []
        return [self._advance(sequence, token) for sequence, token in zip(sampling, tokens, strict=True)]

    def _advance(self, sequence: Sequence, token: Token | None) -> Update:
        if token is None:
            self.remove(sequence.id)
            return Update(sequence.id, error=_NO_CHOICE)
        sequence.append(token.id)
        update = Update(sequence.id, token, self._finish_reason(sequence, token.id))
        if sequence.generated == 1:
            update.prompt_logprobs = sequence.prompt_logprobs
            update.queue_seconds = (sequence.first_scheduled or sequence.arrived) - sequence.arrived
        if update.finish_reason:
            self.remove(sequence.id)
        return update

    def _finish_reason(self, sequence: Sequence, token: int) -> str:
        fields = sequence.request.fields
        if fields.stop_words and self._meets_stop(sequence.id, token):
            return "stop_sequence"
        if not fields.ignore_eos and token in self._sampler.ending_ids(fields):
            return "eos_token"
        return "length" if sequence.generated == fields.max_tokens else ""

    def _meets_stop(self, id: str, token: int) -> bool:
        decoder, stops = self._watchers[id]
        stops.push(decoder.push(token))
        # A special token may be left out of the text, and can still be named as a stop string.
        return stops.stopped or (
            token in self._tokenizer.special_ids and self._tokenizer.decode([token]) in stops.stops
        )


def _chunk(sequence: Sequence, count: int) -> Chunk:
    start, end, request = sequence.computed, sequence.computed + count, sequence.request
    scored = request.fields.return_prompt_log_probs and not sequence.generated
    return Chunk(
        tokens=sequence.tokens[start:end],
        start=start,
        prompt_length=sequence.prompt_length,
        blocks=sequence.blocks,
        samples=end == len(sequence.tokens),
        targets=request.prompt[start + 1 : end + 1] if scored else [],
        adapter=sequence.adapter,
    )
