"""Runs the generations that one HTTP request asks for, and merges Triton's responses into one stream of events."""

import secrets
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import msgspec

from trireme.backend.gateway_wire import Extras, PackedPart, PackedResponse
from trireme.config.callers import overloaded
from trireme.config.limits import REPEATED_BYTES
from trireme.config.request import SamplingParams
from trireme.gateway.arrivals import Arrivals
from trireme.gateway.catalog import Catalog, Served
from trireme.gateway.errors import GatewayError
from trireme.gateway.events import Durations, End, Event, EventStream, Reasoning, Text, ToolCall, Usage
from trireme.gateway.observe.metrics import Metrics
from trireme.gateway.observe.observation import GenerationSpan, Observation
from trireme.gateway.settings import DEFAULT_PAYLOAD_LIMIT, Settings
from trireme.gateway.triton import Call, EnsembleClient, Origin
from trireme.text.details import Timings

if TYPE_CHECKING:
    from trireme.gateway.media.fetch import Fetcher


@dataclass(frozen=True)
class Job:
    """An HTTP request, in terms that belong to no dialect."""

    prompts: Sequence[SamplingParams]  # Each prompt with its parameters.
    field_names: Mapping[str, str]  # The dialect's names for the ensemble's fields, for error messages.
    samples: int = 1  # For each prompt. Sample `s` of prompt `p` is the choice `p * samples + s`.
    with_ids: bool = False  # Whether Text is to list the ids of the prompt and of the new tokens.

    @property
    def size(self) -> int:
        """How many choices it has."""
        return len(self.prompts) * self.samples


class _Generation:
    """One request to the ensemble. Turns its responses into the events of one choice."""

    def __init__(self, choice: int, params: SamplingParams, seed: int, span: GenerationSpan) -> None:
        self.span = span
        self.params = replace(params, seed=seed)
        self.end: End | None = None
        self.choice = choice
        self._seed = seed
        self._started_at = time.monotonic()
        self._timings = Timings(validation=0.0, queue=0.0)
        self._generated_tokens = 0
        self._reasoning_tokens = 0
        self._cached_tokens = 0
        self._last_arguments: list[str] = []  # The fragments of the latest call.

    def events(self, response: PackedResponse) -> list[Event]:
        text = Text(self.choice, response.text)
        events: list[Event] = [text]
        if not self._generated_tokens:
            self.span.note_first_token()
            text.prompt_tokens = response.prompt_tokens
        self._generated_tokens += response.new_tokens
        self.span.generated_tokens = self._generated_tokens
        if extras := response.extras:
            self._add_extras(extras, text)
            if extras.parts:
                events = self._parsed_events(extras.parts, text)
        if response.finish_reason:
            self.end = self._end(response)
            self.span.finish(self.end, response.extras.times if response.extras else None)
            events.append(self.end)
        return events

    def _add_extras(self, extras: Extras, text: Text) -> None:
        text.tokens = extras.tokens
        text.token_ids = extras.token_ids
        text.prompt = extras.prompt
        text.prompt_ids = extras.prompt_ids
        text.cached_tokens = extras.cached_tokens
        self._timings = extras.timings or self._timings
        self._cached_tokens += extras.cached_tokens
        self._reasoning_tokens += extras.reasoning_tokens

    def _parsed_events(self, parts: list[PackedPart], first: Text) -> list[Event]:
        """`first` keeps only the text that comes before any reasoning or call."""
        first.text = ""
        events: list[Event] = [first]
        for part in parts:
            last = events[-1]
            if call := part.call:
                if call.name is not None:
                    self._last_arguments.clear()
                self._last_arguments.append(call.arguments)
                if isinstance(last, ToolCall) and last.index == call.index:
                    last.arguments += call.arguments
                else:
                    events.append(ToolCall(self.choice, call.index, call.arguments, call.name, call.id))
            elif prose := part.content or part.thought:
                kind = Text if part.content else Reasoning
                if isinstance(last, kind):
                    last.text += prose.text
                else:
                    events.append(kind(self.choice, prose.text))
        return events

    def _end(self, response: PackedResponse) -> End:
        return End(
            choice=self.choice,
            finish_reason=response.finish_reason,
            called_tools=bool(self._last_arguments),
            cut_call=bool(self._last_arguments) and not _is_json("".join(self._last_arguments)),
            seed=self._seed,
            prompt_tokens=response.prompt_tokens,
            generated_tokens=self._generated_tokens,
            durations=Durations(self._timings.validation, self._timings.queue, time.monotonic() - self._started_at),
            reasoning_tokens=self._reasoning_tokens,
            cached_tokens=self._cached_tokens,
            stop_string=response.extras.stop_string if response.extras else None,
        )


@dataclass(frozen=True)
class Service:
    """What every route is given: the settings, the model that the request has chosen, and where to report."""

    settings: Settings
    catalog: Catalog
    served: Served
    metrics: Metrics
    observation: Observation
    fetcher: "Fetcher | None"  # Only with --allowed-media-domains.

    @property
    def ensemble(self) -> EnsembleClient:
        return self.catalog.ensemble(self.served)

    async def generate(self, job: Job) -> EventStream:
        """Runs all of a job's choices at once. If one fails, or the stream is closed, the others are cancelled."""
        status = await self.ensemble.cached_status()
        _check_size(job, status.max_concurrent_requests)
        if job.samples > 1:
            _check_repetition(job, self.settings.payload_limit or DEFAULT_PAYLOAD_LIMIT)
        self.observation.describe(status.model_id, job.prompts)
        generations = _generations(job, self.observation)
        self.metrics.record_started(len(generations))
        arrivals = Arrivals()
        calls: list[Call] = []
        ends: list[End] = []
        try:
            # Triton would refuse it too, but a flood of such requests would first queue there, ahead of all others.
            if len(self.ensemble.bundles) + job.size > status.max_concurrent_requests:
                raise GatewayError("overloaded", overloaded(status.max_concurrent_requests))
            for generation in generations:
                origin = Origin(self.observation.request_id, generation.span.headers())
                on_response = partial(arrivals.put, generation.choice)
                calls.append(self.ensemble.start(generation.params, job.with_ids, origin, on_response, arrivals.fail))
            while len(ends) < len(generations):
                choice, response = await arrivals.get()
                generation = generations[choice]
                events = generation.events(response)
                if generation.end is not None:
                    ends.append(generation.end)
                    self.metrics.record_finished(generation.end)
                yield events
        except GatewayError as error:
            self.metrics.record_failed(error.kind, len(generations) - len(ends))
            self.observation.fail(error.kind)
            raise error.with_field_names(job.field_names) from None
        finally:
            for call in calls:
                call.cancel()
        usage = _usage(ends, job.samples)
        self.observation.count(usage)
        yield [usage]


def _check_size(job: Job, capacity: int) -> None:
    """A job that could never fit is the client's mistake. As an overload, it would be retried for ever."""
    if job.size > capacity:
        cause = f"This asks for {job.size} answers at once, and --max-concurrent-requests is {capacity}."
        raise GatewayError("validation", f"{cause} Ask for fewer.")


def _check_repetition(job: Job, payload_limit: int) -> None:
    """Triton gets a prompt again for each sample. Text counts only beyond the limit, in the room meant for images."""
    images = sum(len(image) for params in job.prompts for image in params.images)
    text = sum(len(value) for params in job.prompts for value in vars(params).values() if isinstance(value, str))
    size = images + max(text - payload_limit, 0)
    if size * job.samples > REPEATED_BYTES:
        cause = f"The images have {size} bytes, and go with each of {job.samples} answers."
        fix = f"Ask for at most {max(REPEATED_BYTES // size, 1)} at once, or scale the images down."
        raise GatewayError("validation", f"{cause} {fix}")


def _is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True


def _generations(job: Job, observation: Observation) -> list[_Generation]:
    generations: list[_Generation] = []
    for params in job.prompts:
        for seed in _seeds(params.seed, job.samples):
            generations.append(_Generation(len(generations), params, seed, observation.generation()))
    return generations


def _usage(ends: list[End], samples: int) -> Usage:
    by_choice = sorted(ends, key=lambda end: end.choice)
    by_prompt = [by_choice[start : start + samples] for start in range(0, len(ends), samples)]
    return Usage(
        prompt_tokens=sum(group[0].prompt_tokens for group in by_prompt),
        generated_tokens=sum(end.generated_tokens for end in ends),
        reasoning_tokens=sum(end.reasoning_tokens for end in ends),
        # One of a prompt's samples computes it, and the others find it in the cache.
        cached_tokens=sum(min(end.cached_tokens for end in group) for group in by_prompt),
    )


def _seeds(first: int | None, count: int) -> list[int]:
    """Each sample has a seed of its own, with which a client can repeat that sample alone."""
    if first is None:
        first = secrets.randbits(52)  # A number in JavaScript holds only 53 bits.
    # The first is left as it came, so that one that is out of range is refused.
    return [first, *((first + offset) % 2**64 for offset in range(1, count))]
