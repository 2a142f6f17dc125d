"""Turns a request of the Responses API into the ensemble's parameters."""

from dataclasses import replace
from typing import Any

from trireme.config.request import SamplingParams
from trireme.gateway.dialects.chat_images import with_chat
from trireme.gateway.dialects.history import History, Image, Part, function_tool
from trireme.gateway.dialects.responses.requests import (
    AllowedTools,
    CallItem,
    ContentPart,
    Function,
    MessageItem,
    NamedFunction,
    Namespace,
    ReasoningItem,
    ResponsesRequest,
    ResultItem,
    TextFormat,
    TextPart,
    full_name,
)
from trireme.gateway.dialects.sampling import with_sampling_fields
from trireme.gateway.errors import GatewayError
from trireme.gateway.http import as_json
from trireme.gateway.service import Service

# This API's names for the ensemble's fields.
FIELD_NAMES = {
    "max_tokens": "max_output_tokens",
    "stop_words": "stop",
    "adapter_id": "model",
    "allowed_tools": "tool_choice",
    "reasoning_effort": "reasoning.effort",
    "guided_decoding_guide": "text.format",
    "text_input": "",
    "truncate": "",
    "Send no guide": "Leave out text.format",
    "messages needs": "input needs",
    "messages may hold": "input may hold",
    "The JSON in messages": "The JSON in input",
    "continue_final_message cannot": "The model cannot",
    "Set continue_final_message to false": "Set its status to completed",
}


async def sampling_params(service: Service, request: ResponsesRequest) -> SamplingParams:
    history = _history(request)
    if not (messages := history.messages()):
        raise GatewayError("validation", "input is empty. Send a string or a list of items.")
    params = SamplingParams(
        continue_final_message=_continues(request) if history.ends_with_assistant else None,
        chat_template_kwargs=as_json(request.chat_template_kwargs) if request.chat_template_kwargs else "",
        reasoning_effort=request.reasoning.effort or "",
        thinking_token_budget=request.thinking_token_budget,
        parse_response=True,
        adapter_id=service.served.adapter,
        max_tokens=request.max_output_tokens,
        stop_words=(request.stop,) if isinstance(request.stop, str) else tuple(request.stop),
        presence_penalty=request.presence_penalty,
        frequency_penalty=request.frequency_penalty,
        seed=None if request.seed is None else request.seed % 2**64,
        stream=request.stream,
        return_token_details=request.wants_logprobs,
        top_logprobs=request.top_logprobs,
    )
    params = _with_format(_with_tools(params, request), request.text.format)
    return await with_sampling_fields(
        service,
        await with_chat(service, params, messages),
        temperature=request.temperature,
        top_p=request.top_p,
        top_k=request.top_k,
        min_p=request.min_p,
        repetition_penalty=request.repetition_penalty,
    )


def _history(request: ResponsesRequest) -> History:
    history = History()
    if request.instructions:
        history.add_message("system", [request.instructions])
    for item in request.input:
        match item:
            case MessageItem():
                history.add_message(item.role, map(_part, item.content))
            case ReasoningItem():
                history.add_reasoning("\n\n".join(map(_text, item.content or item.summary)))
            case CallItem():
                history.add_call(item.call_id, full_name(item.namespace, item.name), item.arguments)
            case ResultItem():
                history.add_result(item.call_id, map(_part, item.output))
    return history


def _part(part: ContentPart) -> Part:
    return Image(part.image_url or "") if part.type == "input_image" else _text(part)


def _text(part: TextPart) -> str:
    return part.text or part.refusal


def _continues(request: ResponsesRequest) -> bool:
    """As in vLLM, the model continues the assistant's last message only if that is marked as unfinished."""
    last = request.input[-1]
    return isinstance(last, MessageItem) and last.status in ("in_progress", "incomplete")


def _with_tools(params: SamplingParams, request: ResponsesRequest) -> SamplingParams:
    choice = request.tool_choice
    parallel = request.parallel_tool_calls
    if isinstance(choice, NamedFunction):
        mode, allowed, parallel = "required", [choice], False
    elif isinstance(choice, AllowedTools):
        mode, allowed = choice.mode, choice.tools
        if not allowed:
            raise GatewayError("validation", 'tool_choice allows no tools. Name some, or set it to "none".')
    else:
        mode, allowed = choice.type, []
    tools = [_tool(name, namespace, function) for name, (namespace, function) in request.functions.items()]
    if not tools and not allowed and mode != "required":
        return params
    names = tuple(full_name(function.namespace, function.name) for function in allowed)
    return replace(params, tools=as_json(tools), tool_choice=mode, allowed_tools=names, parallel_tool_calls=parallel)


def _tool(name: str, namespace: Namespace | None, function: Function) -> dict[str, Any]:
    description = function.description
    if namespace and namespace.description:
        description = f"{namespace.description}\n\n{description or ''}".strip()
    return function_tool(name, description, function.parameters, function.strict)


def _with_format(params: SamplingParams, format: TextFormat) -> SamplingParams:
    if format.type == "text":
        return params
    if format.type == "json_object":
        return replace(params, guided_decoding_guide_type="json")
    if format.json_schema is None:
        raise GatewayError("validation", 'text.format of the type json_schema needs "schema": {...}.')
    return replace(params, guided_decoding_guide_type="json", guided_decoding_guide=as_json(format.json_schema))
