"""OpenAI's /v1/chat/completions. In a response, a field that is UNSET is left out."""

from dataclasses import replace
from functools import partial
from typing import Any

from fastapi import Response
from msgspec import UNSET, Struct, UnsetType

from trireme.config.request import SamplingParams
from trireme.gateway.dialects.openai.common import (
    FIELD_NAMES,
    Envelope,
    finish_reason,
    model_name,
    render_stream,
    with_sampling,
)
from trireme.gateway.dialects.openai.requests import ChatRequest
from trireme.gateway.errors import GatewayError
from trireme.gateway.events import Choice, End, Event, Text, ToolCall, collect
from trireme.gateway.http import SseResponse, as_json, json_response
from trireme.gateway.service import Job, Service
from trireme.gateway.tools import ForcedCall, FreeCalls, call_grammar
from trireme.text.details import TokenDetail
from trireme.text.grammar import JsonSchema


class FunctionCall(Struct, kw_only=True):
    name: str | UnsetType = UNSET
    arguments: str


class MessageToolCall(Struct, kw_only=True):
    """A tool call. In a stream it has an index, and only its first part has an id, a type and a name."""

    index: int | UnsetType = UNSET
    id: str | UnsetType = UNSET
    type: str | UnsetType = UNSET
    function: FunctionCall


class TopLogprob(Struct):
    token: str
    logprob: float | None
    bytes: list[int]


class Logprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class Logprobs(Struct):
    content: list[Logprob]


class Message(Struct):
    role: str = "assistant"
    content: str | None = None
    tool_calls: list[MessageToolCall] | UnsetType = UNSET


class ChatChoice(Struct):
    index: int
    message: Message
    logprobs: Logprobs | None
    finish_reason: str


class Delta(Struct):
    role: str = "assistant"  # OpenAI sends it only in the first chunk, but TGI's client needs it in each.
    tool_calls: list[MessageToolCall] | None = None
    content: str | UnsetType = UNSET


class ChunkChoice(Struct):
    index: int
    delta: Delta
    finish_reason: str | None = None
    logprobs: Logprobs | UnsetType | None = UNSET


async def chat_completions(service: Service, request: ChatRequest) -> Response:
    job = await _job(service, request)
    model = await model_name(service, job.prompts[0])
    if request.stream:
        envelope = Envelope("chat.completion.chunk", model)
        render = partial(_render_chunks, with_logprobs=request.logprobs, with_tools=job.tool_parser is not None)
        return SseResponse(render_stream(service.generate(job), envelope, render, request.stream_options.include_usage))
    choices, usage = await collect(service.generate(job))
    rendered = [_render_choice(choice, with_logprobs=request.logprobs) for choice in choices]
    return json_response(Envelope("chat.completion", model).wrap(rendered, usage))


def chat_prompt(request: ChatRequest) -> SamplingParams:
    """Parameters that hold only what the chat template reads: the messages and the tools."""
    if request.functions:
        raise GatewayError("validation", "functions is not supported. Send them as tools.")
    if not _callable_functions(request):
        return SamplingParams(messages=as_json(request.messages))
    messages = request.messages
    if request.tool_prompt and messages:
        messages = [*messages[:-1], _with_text_added(messages[-1], f"\n---\n{request.tool_prompt}")]
    tools = [tool.model_dump(exclude_none=True) for tool in request.tools]
    return SamplingParams(messages=as_json(messages), tools=as_json(tools))


async def _job(service: Service, request: ChatRequest) -> Job:
    params = replace(
        await with_sampling(chat_prompt(request), request, service),
        max_tokens=request.max_tokens if request.max_completion_tokens is None else request.max_completion_tokens,
        return_token_details=request.logprobs,
        top_logprobs=request.top_logprobs if request.logprobs else 0,
    )
    functions = _callable_functions(request)
    if request.forces_call:
        # The call is the whole answer, and no stop string may cut it.
        grammar = call_grammar(functions)
        params = replace(params, guided_decoding_guide_type="grammar", guided_decoding_guide=grammar, stop_words=())
        return Job([params], FIELD_NAMES | {"guided_decoding_guide": "tools"}, request.n, ForcedCall)
    parser = partial(FreeCalls, functions, request.parallel_tool_calls) if functions else None
    return Job([params], FIELD_NAMES, request.n, parser)


def _callable_functions(request: ChatRequest) -> dict[str, JsonSchema]:
    """The functions that `tool_choice` allows, each with the schema of its arguments."""
    choice = request.tool_choice
    if choice == "none":
        return {}
    functions = {tool.function.name: tool.function.parameters for tool in request.tools}
    if choice == "auto" or (choice == "required" and functions):
        return functions
    name = choice if isinstance(choice, str) else choice.function.name
    if name not in functions:
        raise GatewayError("validation", f"tool_choice is {name[:100]!r}, but tools has no such function. Add it.")
    return {name: functions[name]}


def _with_text_added(message: dict[str, Any], text: str) -> dict[str, Any]:
    content = message.get("content") or ""
    if isinstance(content, list):
        return message | {"content": [*content, {"text": text}]}
    return message | {"content": f"{content}{text}"}


def _render_choice(choice: Choice, with_logprobs: bool) -> ChatChoice:
    message = Message(content=choice.text)
    if choice.tool_calls:
        message.content = choice.text or None
        message.tool_calls = [_tool_call(call, index=UNSET) for call in choice.tool_calls]
    logprobs = _logprobs(choice.tokens) if with_logprobs else None
    return ChatChoice(choice.end.choice, message, logprobs, finish_reason(choice.end))


def _render_chunks(events: list[Event], with_logprobs: bool, with_tools: bool) -> list[ChunkChoice]:
    """A chunk for the text and one for each tool call. The last has the log-probabilities and any finish reason."""
    text, *others = events
    assert isinstance(text, Text)
    deltas = []
    if text.text or not with_tools:  # Even an empty string would give a message of tool calls some content.
        deltas.append(Delta(content=text.text))
    reason = None
    for event in others:
        if isinstance(event, ToolCall):
            deltas.append(Delta(tool_calls=[_tool_call(event, event.index)]))
        elif isinstance(event, End):
            reason = finish_reason(event)
    chunks = [ChunkChoice(text.choice, delta) for delta in deltas or [Delta()]]
    chunks[-1].finish_reason = reason
    chunks[-1].logprobs = _logprobs(text.tokens) if with_logprobs else None
    return chunks


def _tool_call(call: ToolCall, index: int | UnsetType) -> MessageToolCall:
    if call.id is None or call.name is None:  # It continues the arguments of an earlier one.
        return MessageToolCall(index=index, function=FunctionCall(arguments=call.arguments))
    function = FunctionCall(name=call.name, arguments=call.arguments)
    return MessageToolCall(index=index, id=call.id, type="function", function=function)


def _logprobs(tokens: list[TokenDetail]) -> Logprobs:
    content = []
    for token in tokens:
        top = [TopLogprob(each.text, each.logprob, each.own_bytes) for each in token.top_logprobs]
        content.append(Logprob(token.text, token.logprob, token.own_bytes, top))
    return Logprobs(content)
