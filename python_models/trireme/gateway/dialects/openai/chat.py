"""OpenAI's /v1/chat/completions. In a response, a field that is UNSET is left out."""

from collections.abc import Iterable
from dataclasses import replace

from fastapi import Response
from msgspec import UNSET, Raw, Struct, UnsetType

from trireme.gateway.dialects.openai.chat_prompt import chat_prompt
from trireme.gateway.dialects.openai.common import (
    Completion,
    Envelope,
    field_names,
    finish_reason,
    model_name,
    render_stream,
    with_sampling,
)
from trireme.gateway.dialects.openai.requests import ChatRequest
from trireme.gateway.dialects.openai.tokens import Logprob, TokenRenderer, TopLogprob
from trireme.gateway.events import Choice, End, Event, Reasoning, Text, ToolCall, collect, logprob_count
from trireme.gateway.http import SseResponse, json_list, json_response, rendering
from trireme.gateway.service import Job, Service
from trireme.text.details import TokenDetail


class FunctionCall(Struct, kw_only=True):
    name: str | UnsetType = UNSET
    arguments: str


class MessageToolCall(Struct, kw_only=True):
    """A tool call. In a stream it has an index, and only its first part has an id, a type and a name."""

    index: int | UnsetType = UNSET
    id: str | UnsetType = UNSET
    type: str | UnsetType = UNSET
    function: FunctionCall


class Logprobs(Struct):
    content: Raw  # An encoded list of Logprob.


class Message(Struct):
    role: str = "assistant"
    content: str | None = None
    reasoning_content: str | UnsetType = UNSET
    tool_calls: list[MessageToolCall] | UnsetType = UNSET


class ChatChoice(Struct):
    index: int
    message: Message
    logprobs: Logprobs | None
    finish_reason: str
    token_ids: list[int] | UnsetType = UNSET


class Delta(Struct):
    role: str | UnsetType = UNSET
    tool_calls: list[MessageToolCall] | None = None  # TGI's client needs this key in each chunk.
    content: str | UnsetType = UNSET
    reasoning_content: str | UnsetType = UNSET


class ChunkChoice(Struct):
    index: int
    delta: Delta
    finish_reason: str | None = None
    logprobs: Logprobs | UnsetType | None = UNSET
    token_ids: list[int] | UnsetType = UNSET


async def chat_completions(service: Service, request: ChatRequest) -> Response:
    job = await _job(service, request)
    model = await model_name(service, job.prompts[0])
    tokens = TokenRenderer(request, request.top_logprobs)
    if request.stream:
        envelope = Envelope("chat.completion.chunk", model)
        render = _ChunkRenderer(request, envelope, tokens)
        return SseResponse(render_stream(service.generate(job), envelope, render, request.stream_options.include_usage))
    choices, usage = await collect(service.generate(job))

    def respond() -> Response:
        rendered = [_render_choice(choice, request, tokens) for choice in choices]
        completion = Envelope("chat.completion", model).wrap(rendered, usage)
        completion.prompt_logprobs = tokens.prompt_logprobs(choices[0].prompt)
        completion.prompt_token_ids = tokens.ids(choices[0].prompt_ids)
        return json_response(completion)

    return await rendering(logprob_count(choices), respond)


async def _job(service: Service, request: ChatRequest) -> Job:
    params = replace(
        await chat_prompt(service, request),
        max_tokens=request.max_tokens if request.max_completion_tokens is None else request.max_completion_tokens,
        parse_response=True,
        thinking_token_budget=None if request.thinking_token_budget == -1 else request.thinking_token_budget,
        return_token_details=request.logprobs,
        top_logprobs=request.top_logprobs if request.logprobs else 0,
    )
    params = await with_sampling(params, request, service)
    names = field_names(request)
    if params.tool_choice == "required":  # The answer is a call, so there is no text for a format to shape.
        params = replace(params, guided_decoding_guide_type="", guided_decoding_guide="")
        names["guided_decoding_guide"] = "tools"
    return Job([params], names, request.n, with_ids=request.return_token_ids)


def _render_choice(choice: Choice, request: ChatRequest, tokens: TokenRenderer) -> ChatChoice:
    message = Message(content=choice.text)
    if choice.reasoning and request.include_reasoning:
        message.reasoning_content = choice.reasoning
    if choice.tool_calls:
        message.content = choice.text or None
        message.tool_calls = [_tool_call(call, index=UNSET) for call in choice.tool_calls]
    logprobs = _logprobs(choice.tokens, tokens) if request.logprobs else None
    return ChatChoice(choice.end.choice, message, logprobs, finish_reason(choice.end), tokens.ids(choice.token_ids))


class _ChunkRenderer:
    def __init__(self, request: ChatRequest, envelope: Envelope, tokens: TokenRenderer) -> None:
        self._request = request
        self._envelope = envelope
        self._tokens = tokens
        self._repeats_role = request.wants_role_in_each_chunk

    def __call__(self, events: list[Event]) -> list[Completion]:
        """A chunk for each piece of the answer. The last has the tokens' details and any finish reason."""
        text = events[0]
        assert isinstance(text, Text)
        choices = [ChunkChoice(text.choice, delta) for delta in self._deltas(events)]
        last = choices[-1]
        last.logprobs = _logprobs(text.tokens, self._tokens) if self._request.logprobs else None
        last.token_ids = self._tokens.ids(text.token_ids)
        if isinstance(end := events[-1], End):
            last.finish_reason = finish_reason(end)
            if not end.called_tools:  # An answer without calls has content, even if that is empty.
                last.delta.content = last.delta.content or ""
        if self._repeats_role:
            for choice in choices:
                choice.delta.role = "assistant"
        chunks = [self._envelope.wrap([choice]) for choice in choices]
        if text.prompt_tokens:  # It is the choice's first batch.
            choices[0].delta.role = "assistant"
            chunks[0].prompt_logprobs = self._tokens.prompt_logprobs(text.prompt)
            chunks[0].prompt_token_ids = self._tokens.ids(text.prompt_ids)
        return chunks

    def _deltas(self, events: list[Event]) -> list[Delta]:
        deltas = []
        for event in events:
            if isinstance(event, Text) and event.text:
                deltas.append(Delta(content=event.text))
            elif isinstance(event, Reasoning) and self._request.include_reasoning:
                deltas.append(Delta(reasoning_content=event.text))
            elif isinstance(event, ToolCall):
                deltas.append(Delta(tool_calls=[_tool_call(event, event.index)]))
        # Even an empty string would give a message of tool calls some content.
        return deltas or [Delta() if self._request.tools else Delta(content="")]


def _tool_call(call: ToolCall, index: int | UnsetType) -> MessageToolCall:
    if call.id is None or call.name is None:  # It continues the arguments of an earlier one.
        return MessageToolCall(index=index, function=FunctionCall(arguments=call.arguments))
    function = FunctionCall(name=call.name, arguments=call.arguments)
    return MessageToolCall(index=index, id=call.id, type="function", function=function)


def _logprobs(details: Iterable[TokenDetail], tokens: TokenRenderer) -> Logprobs:
    return Logprobs(json_list(_logprob(token, tokens) for token in details))


def _logprob(token: TokenDetail, tokens: TokenRenderer) -> Logprob:
    top = [TopLogprob(tokens.name(each), each.logprob, each.own_bytes) for each in tokens.top(token)]
    return Logprob(tokens.name(token), token.logprob, token.own_bytes, top)
