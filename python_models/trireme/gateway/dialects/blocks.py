"""An answer as a list of blocks, as the Responses and Messages APIs have it.

A block is a run of reasoning, a run of text, or one tool call. One is closed before the next is opened.
"""

from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from typing import Literal, TypeVar

from trireme.backend.gateway_wire import PackedDetails
from trireme.gateway.events import End, Event, EventStream, Reasoning, Text, ToolCall, logprob_count
from trireme.gateway.http import rendering

Kind = Literal["reasoning", "text", "call"]
_Rendered = TypeVar("_Rendered")


@dataclass
class Block:
    index: int
    kind: Kind
    name: str = ""  # A call's function.
    call_id: str = ""
    text: str = ""  # So far. That of a call is its arguments.


@dataclass
class Started:
    """The first step. The request has been accepted."""

    prompt_tokens: int
    cached_tokens: int


@dataclass
class Scored:
    """New tokens with their log-probabilities, if the request asked for them. They come before their text."""

    tokens: PackedDetails


@dataclass
class Opened:
    block: Block


@dataclass
class Grew:
    block: Block
    text: str


@dataclass
class Closed:
    block: Block
    cut_short: bool = False  # By the limit on tokens, or if it is a call, by a stop string too.


Step = Started | Scored | Opened | Grew | Closed | End


async def in_blocks(
    stream: EventStream, render: Callable[[Iterator[Step]], _Rendered]
) -> AsyncGenerator[_Rendered, None]:
    """Renders the steps of each batch of a stream that has one choice. A block's text grows as the steps are taken."""
    splitter = _Splitter()
    async with aclosing(stream):
        async for events in stream:
            steps = (step for event in events for step in splitter.steps(event))
            yield await rendering(logprob_count(events), partial(render, steps))


class _Splitter:
    def __init__(self) -> None:
        self._has_started = False
        self._open: Block | None = None

    def steps(self, event: Event) -> Iterator[Step]:
        match event:
            case Text():
                if not self._has_started:
                    self._has_started = True
                    yield Started(event.prompt_tokens, event.cached_tokens)
                if event.tokens:
                    yield Scored(event.tokens)
                yield from self._add("text", event.text)
            case Reasoning():
                yield from self._add("reasoning", event.text)
            case ToolCall():
                if event.name is not None:
                    yield from self._begin("call", event.name, event.id or "")
                yield from self._add("call", event.arguments)
            case End():
                if self._open:
                    yield Closed(self._open, cut_short=event.finish_reason == "length" or event.cut_call)
                yield event

    def _add(self, kind: Kind, text: str) -> Iterator[Step]:
        if not text:
            return
        if self._open is None or self._open.kind != kind:
            yield from self._begin(kind)
        assert self._open is not None
        self._open.text += text
        yield Grew(self._open, text)

    def _begin(self, kind: Kind, name: str = "", call_id: str = "") -> Iterator[Step]:
        if self._open:
            yield Closed(self._open)
        self._open = Block(self._open.index + 1 if self._open else 0, kind, name, call_id)
        yield Opened(self._open)
