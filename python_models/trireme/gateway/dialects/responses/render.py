"""Renders an answer's steps as the events of the Responses API. A whole response is that of the last event."""

import time
import uuid
from collections.abc import Iterable, Iterator
from functools import partial

from msgspec.structs import replace

from trireme.config.request import SamplingParams
from trireme.gateway.dialects.blocks import Block, Closed, Grew, Opened, Scored, Started, Step
from trireme.gateway.dialects.responses import schema
from trireme.gateway.dialects.responses.logprobs import TokenFinder
from trireme.gateway.dialects.responses.requests import Mode, ResponsesRequest
from trireme.gateway.dialects.responses.schema import ContentEvent, ErrorEvent, Event, ItemEvent, ResponseEvent
from trireme.gateway.errors import GatewayError
from trireme.gateway.events import End

_ID_PREFIXES = {"text": "msg", "reasoning": "rs", "call": "fc"}


class Renderer:
    def __init__(self, request: ResponsesRequest, params: SamplingParams, model: str) -> None:
        self.response = _empty_response(request, params, model)  # It has the items that are done.
        self._functions = request.functions
        self._tokens = TokenFinder()
        self._sent_events = 0
        self._sent_logprobs = 0  # Of the open item.
        self._item_id = ""

    @property
    def has_begun(self) -> bool:
        return self._sent_events > 0

    def events(self, steps: Iterable[Step]) -> list[Event]:
        return self._numbered([event for step in steps for event in self._render(step)])

    def failure(self, error: GatewayError) -> list[Event]:
        """Some clients heed only the first of these events, and some only the second."""
        self.response = replace(self.response, status="failed", error=schema.Failure(error.message))
        details = error.for_openai()
        notice = ErrorEvent(type="error", code=details.code, message=details.message, error=details)
        return self._numbered([notice, ResponseEvent(type="response.failed", response=self.response)])

    def _numbered(self, events: list[Event]) -> list[Event]:
        for event in events:
            event.sequence_number = self._sent_events
            self._sent_events += 1
        return events

    def _render(self, step: Step) -> Iterator[Event]:
        match step:
            case Started():
                yield ResponseEvent(type="response.created", response=self.response)
                yield ResponseEvent(type="response.in_progress", response=self.response)
            case Scored():
                self._tokens.add(step.tokens)
            case Opened():
                yield from self._open(step.block)
            case Grew():
                yield self._delta(step.block, step.text)
            case Closed():
                yield from self._close(step.block, "incomplete" if step.cut_short else "completed")
            case End():
                self.response = _finished(self.response, step)
                yield ResponseEvent(type=f"response.{self.response.status}", response=self.response)

    def _open(self, block: Block) -> Iterator[Event]:
        self._item_id = f"{_ID_PREFIXES[block.kind]}_{uuid.uuid4().hex}"
        self._sent_logprobs = 0
        item = self._item(block, "in_progress")
        if isinstance(item, schema.FunctionCall):
            yield ItemEvent(type="response.output_item.added", output_index=block.index, item=item)
        else:
            yield ItemEvent(type="response.output_item.added", output_index=block.index, item=replace(item, content=[]))
            yield self._content_event(block)(type="response.content_part.added", part=item.content[0])

    def _delta(self, block: Block, text: str) -> Event:
        event = self._content_event(block)
        if block.kind == "call":
            return event(type="response.function_call_arguments.delta", delta=text)
        if block.kind == "reasoning":
            return event(type="response.reasoning_text.delta", delta=text)
        logprobs = self._tokens.find(block.text)[self._sent_logprobs :]
        self._sent_logprobs += len(logprobs)
        return event(type="response.output_text.delta", delta=text, logprobs=logprobs)

    def _close(self, block: Block, status: schema.ItemStatus) -> Iterator[Event]:
        event = self._content_event(block)
        item = self._item(block, status)
        if isinstance(item, schema.FunctionCall):
            yield event(type="response.function_call_arguments.done", name=item.name, arguments=item.arguments)
        else:
            if isinstance(item, schema.Message):
                yield event(type="response.output_text.done", text=block.text, logprobs=item.content[0].logprobs)
            else:
                yield event(type="response.reasoning_text.done", text=block.text)
            yield event(type="response.content_part.done", part=item.content[0])
            self._tokens.move_past(block.text)
        self.response = replace(self.response, output=(*self.response.output, item))
        yield ItemEvent(type="response.output_item.done", output_index=block.index, item=item)

    def _content_event(self, block: Block) -> partial[ContentEvent]:
        event = partial(ContentEvent, item_id=self._item_id, output_index=block.index)
        return event if block.kind == "call" else partial(event, content_index=0)

    def _item(self, block: Block, status: schema.ItemStatus) -> schema.Item:
        if block.kind == "text":
            return schema.Message(self._item_id, status, [schema.OutputText(block.text, self._tokens.find(block.text))])
        if block.kind == "reasoning":
            return schema.Reasoning(self._item_id, status, [schema.ReasoningText(block.text)])
        call = schema.FunctionCall(self._item_id, status, block.call_id, block.name, block.text)
        namespace, function = self._functions.get(block.name, (None, None))
        return replace(call, namespace=namespace.name, name=function.name) if namespace and function else call


def _empty_response(request: ResponsesRequest, params: SamplingParams, model: str) -> schema.Response:
    choice = request.tool_choice
    return schema.Response(
        id=f"resp_{uuid.uuid4().hex}",
        created_at=int(time.time()),
        model=model,
        instructions=request.instructions,
        tools=[tool.model_dump() for tool in request.tools],
        tool_choice=choice.type if isinstance(choice, Mode) else choice.model_dump(exclude_none=True),
        parallel_tool_calls=request.parallel_tool_calls,
        text=request.text.model_dump(by_alias=True, exclude_none=True),
        reasoning={"effort": request.reasoning.effort, "summary": None},
        max_output_tokens=request.max_output_tokens,
        temperature=params.temperature if request.temperature is None else request.temperature,
        top_p=params.top_p if request.top_p is None else request.top_p,
        top_logprobs=request.top_logprobs,
        metadata=request.metadata,
    )


def _finished(response: schema.Response, end: End) -> schema.Response:
    usage = schema.Usage(
        input_tokens=end.prompt_tokens,
        input_tokens_details=schema.InputTokensDetails(end.cached_tokens),
        output_tokens=end.generated_tokens,
        output_tokens_details=schema.OutputTokensDetails(end.reasoning_tokens),
        total_tokens=end.prompt_tokens + end.generated_tokens,
    )
    if end.finish_reason == "length":
        return replace(response, status="incomplete", usage=usage, incomplete_details=schema.IncompleteDetails())
    return replace(response, status="completed", usage=usage, completed_at=int(time.time()))
