"""Runs the generations that one HTTP request asks for, and merges Triton's responses into one stream of events."""

import asyncio
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace

from trireme.config.request import SamplingParams
from trireme.gateway.errors import GatewayError
from trireme.gateway.events import Durations, End, Event, EventStream, Text, Usage
from trireme.gateway.metrics import Metrics
from trireme.gateway.settings import Settings
from trireme.gateway.tools import ToolParser
from trireme.gateway.triton import EnsembleClient, EnsembleResponse
from trireme.text.details import Timings


@dataclass(frozen=True)
class Job:
    """An HTTP request, in terms that belong to no dialect."""

    prompts: Sequence[SamplingParams]  # Each prompt with its parameters.
    field_names: Mapping[str, str]  # The dialect's names for the ensemble's fields, for error messages.
    samples: int = 1  # For each prompt. Sample `s` of prompt `p` is the choice `p * samples + s`.
    tool_parser: Callable[[], ToolParser] | None = None  # Makes a parser for each choice.

    @property
    def size(self) -> int:
        """How many choices it has."""
        return len(self.prompts) * self.samples


class _Generation:
    """One request to the ensemble. Turns its responses into the events of one choice."""

    def __init__(self, choice: int, params: SamplingParams, seed: int, tool_parser: ToolParser | None) -> None:
        self.params = replace(params, seed=seed)
        self.end: End | None = None
        self._choice = choice
        self._seed = seed
        self._tool_parser = tool_parser
        self._started_at = time.monotonic()
        self._timings = Timings(validation=0.0, queue=0.0)
        self._generated_tokens = 0

    def events(self, response: EnsembleResponse) -> list[Event]:
        self._generated_tokens += response.new_tokens
        text = Text(self._choice, response.text)
        if details := response.details:
            text.tokens = details.tokens or []
            text.prompt = details.prompt or []
            self._timings = details.timings or self._timings
        events: list[Event] = [*self._tool_parser.push(text, response.finish_reason)] if self._tool_parser else [text]
        if response.finish_reason:
            self.end = End(
                choice=self._choice,
                finish_reason=response.finish_reason,
                called_tools=self._tool_parser is not None and self._tool_parser.found_calls,
                seed=self._seed,
                prompt_tokens=response.prompt_tokens,
                generated_tokens=self._generated_tokens,
                durations=Durations(self._timings.validation, self._timings.queue, time.monotonic() - self._started_at),
            )
            events.append(self.end)
        return events


_Arrivals = asyncio.Queue[tuple[_Generation, EnsembleResponse] | Exception]


@dataclass(frozen=True)
class Service:
    """What every route is given: the settings, the connection to Triton, and the metrics."""

    settings: Settings
    ensemble: EnsembleClient
    metrics: Metrics

    async def generate(self, job: Job) -> EventStream:
        """Runs all of a job's choices at once. If one fails, or the stream is closed, the others are cancelled."""
        await self._check_size(job)
        generations = _generations(job)
        self.metrics.record_started(len(generations))
        # The queue has no bound. Triton is read as fast as it writes, so that a slow client holds up nothing there.
        arrivals: _Arrivals = asyncio.Queue()
        readers = [asyncio.create_task(self._read(generation, arrivals)) for generation in generations]
        ends: list[End] = []
        try:
            while len(ends) < len(generations):
                arrival = await arrivals.get()
                if isinstance(arrival, GatewayError):
                    self.metrics.record_failed(arrival.kind, len(generations) - len(ends))
                    raise arrival.with_field_names(job.field_names)
                if isinstance(arrival, Exception):
                    raise arrival
                generation, response = arrival
                events = generation.events(response)
                if generation.end is not None:
                    ends.append(generation.end)
                    self.metrics.record_finished(generation.end)
                yield events
        finally:
            for reader in readers:
                reader.cancel()
        prompt_tokens = sum(end.prompt_tokens for end in ends if end.choice % job.samples == 0)
        yield [Usage(prompt_tokens, sum(end.generated_tokens for end in ends))]

    async def _check_size(self, job: Job) -> None:
        """A job that could never fit is the client's mistake. As an overload, it would be retried for ever."""
        if job.size == 1:
            return
        capacity = (await self.ensemble.cached_status()).max_concurrent_requests
        if job.size > capacity:
            cause = f"This asks for {job.size} answers at once, and --max-concurrent-requests is {capacity}."
            raise GatewayError("validation", f"{cause} Ask for fewer.")

    async def _read(self, generation: _Generation, arrivals: _Arrivals) -> None:
        try:
            async with aclosing(self.ensemble.generate(generation.params)) as responses:
                async for response in responses:
                    arrivals.put_nowait((generation, response))
        except Exception as error:
            arrivals.put_nowait(error)


def _generations(job: Job) -> list[_Generation]:
    generations: list[_Generation] = []
    for params in job.prompts:
        for seed in _seeds(params.seed, job.samples):
            tool_parser = job.tool_parser() if job.tool_parser else None
            generations.append(_Generation(len(generations), params, seed, tool_parser))
    return generations


def _seeds(first: int | None, count: int) -> list[int]:
    """Each sample has a seed of its own, with which a client can repeat that sample alone."""
    if first is None:
        first = secrets.randbits(52)  # A number in JavaScript holds only 53 bits.
    # The first is left as it came, so that one that is out of range is refused.
    return [first, *((first + offset) % 2**64 for offset in range(1, count))]
