"""The stream of events that every generation route renders, each in its own dialect.

One HTTP request may ask for several answers, which OpenAI calls choices. Their events are interleaved, and each names
its choice by index. A choice's events are any number of Text, Reasoning and ToolCall, in the order in which the model
wrote them, and then one End. Usage comes last of all.

The events come in batches, so that a route can write each batch to its client at once. A batch is either what one
response of Triton's adds to one choice, or the Usage alone. The former always begins with a Text, which holds the
response's tokens and may have no text.
"""

from collections import defaultdict
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from dataclasses import dataclass, field

from msgspec import Struct

from trireme.backend.gateway_wire import NO_DETAILS, PackedDetails
from trireme.config.limits import UNSTREAMED_LOGPROBS
from trireme.gateway.errors import GatewayError


class Text(Struct):
    """New text of an answer. It is empty if the tokens are reasoning or a tool call, or may begin a stop string."""

    choice: int
    text: str
    tokens: PackedDetails = NO_DETAILS  # All new tokens, if the request asked for details.
    token_ids: list[int] = []  # Their ids, if the job asked for ids.
    # The rest are in a choice's first event only.
    prompt: PackedDetails = NO_DETAILS  # The scored prompt, if the request asked for it.
    prompt_ids: list[int] = []  # If the job asked for ids.
    prompt_tokens: int = 0
    cached_tokens: int = 0  # Those of the prompt that came from the prefix cache.


class Reasoning(Struct):
    """New reasoning of a thinking model."""

    choice: int
    text: str


class ToolCall(Struct):
    """The start of a function call, or more of its arguments."""

    choice: int
    index: int  # Of the call, among the choice's calls.
    arguments: str  # A fragment of JSON.
    name: str | None = None  # At the start only.
    id: str | None = None  # At the start only.


class Durations(Struct):
    """Where a choice's time went, in seconds."""

    validation: float  # In the tokenizer.
    queue: float  # Waiting for its first forward pass.
    total: float

    @property
    def inference(self) -> float:
        return max(self.total - self.validation - self.queue, 0)


class End(Struct):
    """A choice is complete."""

    choice: int
    finish_reason: str  # The ensemble's: "length", "eos_token" or "stop_sequence".
    called_tools: bool
    seed: int
    prompt_tokens: int
    generated_tokens: int
    durations: Durations
    cut_call: bool = False  # The answer has ended inside a call's arguments.
    reasoning_tokens: int = 0  # Among the generated ones.
    cached_tokens: int = 0  # Those of the prompt that came from the prefix cache.
    stop_string: str | None = None  # The one that ended the answer.


class Usage(Struct):
    """The tokens of the whole request. A prompt counts once, however many samples it has."""

    prompt_tokens: int
    generated_tokens: int
    reasoning_tokens: int = 0
    cached_tokens: int = 0


Event = Text | Reasoning | ToolCall | End | Usage
EventStream = AsyncGenerator[list[Event], None]


@dataclass
class Choice:
    """A whole answer, for a route that does not stream."""

    end: End
    text: str = ""
    reasoning: str = ""
    tokens: PackedDetails = NO_DETAILS
    prompt: PackedDetails = NO_DETAILS
    token_ids: list[int] = field(default_factory=list)
    prompt_ids: list[int] = field(default_factory=list)
    tool_calls: list[ToolCall] = field(default_factory=list)  # Each with all of its arguments.

    @property
    def mean_logprob(self) -> float:
        """What `best_of` ranks by. It needs token details."""
        logprobs = [token.logprob or 0.0 for token in self.tokens]
        return sum(logprobs) / max(len(logprobs), 1)


def logprob_count(parts: Iterable[Event | Choice]) -> int:
    """How many log-probabilities they hold. The work of rendering them grows with that."""
    return sum(part.tokens.logprobs + part.prompt.logprobs for part in parts if isinstance(part, Text | Choice))


async def collect(stream: EventStream) -> tuple[list[Choice], Usage]:
    """Reads a stream to its end, and returns its choices in the order of their indices."""
    parts: dict[int, list[Text | Reasoning | ToolCall]] = defaultdict(list)
    choices: dict[int, Choice] = {}
    logprobs = 0
    async with aclosing(stream):
        async for events in stream:
            logprobs += logprob_count(events)
            if logprobs > UNSTREAMED_LOGPROBS:
                cause = f"A response that is not streamed may hold {UNSTREAMED_LOGPROBS} log-probabilities."
                raise GatewayError("validation", f"{cause} Ask for fewer alternatives, or fewer answers at once.")
            for event in events:
                match event:
                    case Text() | Reasoning() | ToolCall():
                        parts[event.choice].append(event)
                    case End():
                        choices[event.choice] = _join(parts[event.choice], event)
                    case Usage():
                        usage = event
    return [choices[index] for index in sorted(choices)], usage


def _join(parts: list[Text | Reasoning | ToolCall], end: End) -> Choice:
    choice = Choice(end)
    for part in parts:
        if isinstance(part, Text):
            choice.text += part.text
            choice.tokens += part.tokens
            choice.prompt += part.prompt
            choice.token_ids += part.token_ids
            choice.prompt_ids += part.prompt_ids
        elif isinstance(part, Reasoning):
            choice.reasoning += part.text
        elif part.index == len(choice.tool_calls):
            choice.tool_calls.append(part)
        else:
            choice.tool_calls[part.index].arguments += part.arguments
    return choice
