"""Renders an answer's steps as the events of the Messages API, and keeps the whole message that they add up to."""

import uuid
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec.structs import replace
from pydantic_core import from_json

from trireme.gateway.dialects.anthropic import schema
from trireme.gateway.dialects.anthropic.requests import MessagesRequest
from trireme.gateway.dialects.anthropic.schema import BlockDelta, Event
from trireme.gateway.dialects.anthropic.signature import sign
from trireme.gateway.dialects.blocks import Block, Closed, Grew, Opened, Started, Step
from trireme.gateway.events import End


class Renderer:
    def __init__(self, request: MessagesRequest, model: str) -> None:
        self.message = schema.Message(id=f"msg_{uuid.uuid4().hex}", model=model, usage=schema.Usage(input_tokens=0))
        self._hides_thinking = request.thinking is not None and request.thinking.display == "omitted"
        self._reports_cache = request.asks_for_caching

    def events(self, steps: Iterable[Step]) -> list[Event]:
        return [event for step in steps for event in self._render(step)]

    def _render(self, step: Step) -> Iterator[Event]:
        match step:
            case Started():
                yield schema.MessageStart(replace(self.message, usage=self._input_usage(step)))
            case Opened(block):
                empty = schema.ThinkingBlock("", "") if block.kind == "reasoning" else self._content(block)
                yield schema.BlockStart(block.index, empty)
            case Grew(block, text):
                if block.kind == "text":
                    yield BlockDelta(block.index, schema.TextDelta(text))
                elif block.kind == "call":
                    yield BlockDelta(block.index, schema.InputJsonDelta(text))
                elif not self._hides_thinking:
                    yield BlockDelta(block.index, schema.ThinkingDelta(text))
            case Closed(block):
                content = self._content(block)
                self.message = replace(self.message, content=(*self.message.content, content))
                if isinstance(content, schema.ThinkingBlock):
                    yield BlockDelta(block.index, schema.SignatureDelta(content.signature))
                yield schema.BlockStop(block.index)
            case End():
                yield from self._finish(step)

    def _content(self, block: Block) -> schema.ContentBlock:
        if block.kind == "text":
            return schema.TextBlock(block.text)
        if block.kind == "call":
            return schema.ToolUseBlock(block.call_id, block.name, _input(block.text))
        shown, hidden = ("", block.text) if self._hides_thinking else (block.text, "")
        return schema.ThinkingBlock(shown, sign(hidden))

    def _finish(self, end: End) -> Iterator[Event]:
        stop = schema.Stop(_stop_reason(end), end.stop_string)
        details = schema.OutputTokensDetails(end.reasoning_tokens)
        usage = replace(self._input_usage(end), output_tokens=end.generated_tokens, output_tokens_details=details)
        self.message = replace(self.message, stop_reason=stop.stop_reason, stop_sequence=end.stop_string, usage=usage)
        yield schema.MessageDelta(stop, usage)
        yield schema.MessageStop()

    def _input_usage(self, counts: Started | End) -> schema.Usage:
        """A client that sends no cache_control expects the whole prompt in input_tokens."""
        cached = counts.cached_tokens if self._reports_cache else 0
        return schema.Usage(input_tokens=counts.prompt_tokens - cached, cache_read_input_tokens=cached)


def _input(arguments: str) -> dict[str, Any]:
    """Of a call that was cut short it keeps the finished values, as Anthropic's client does with a stream."""
    try:
        value = from_json(arguments, allow_partial=True)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def _stop_reason(end: End) -> schema.StopReason:
    if end.finish_reason == "length":
        return "max_tokens"
    if end.stop_string is not None:
        return "stop_sequence"
    return "tool_use" if end.called_tools and not end.cut_call else "end_turn"
