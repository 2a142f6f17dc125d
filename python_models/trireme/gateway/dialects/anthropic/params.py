"""Turns a request of the Messages API into the ensemble's parameters."""

from dataclasses import replace
from typing import Any

from trireme.config.request import SamplingParams
from trireme.gateway.dialects.anthropic.requests import (
    CountTokensRequest,
    ImageBlock,
    Message,
    MessagesRequest,
    TextBlock,
    ThinkingBlock,
    Tool,
    ToolResultBlock,
    ToolUseBlock,
)
from trireme.gateway.dialects.anthropic.signature import hidden_thinking
from trireme.gateway.dialects.chat_images import with_chat
from trireme.gateway.dialects.history import History, Image, Part, function_tool
from trireme.gateway.dialects.sampling import with_sampling_fields
from trireme.gateway.errors import GatewayError
from trireme.gateway.http import as_json
from trireme.gateway.service import Service

# This API's names for the ensemble's fields.
_FIELD_NAMES = {
    "stop_words": "stop_sequences",
    "adapter_id": "model",
    "allowed_tools": "tool_choice",
    "reasoning_effort": "output_config.effort",
    "thinking_token_budget": "thinking.budget_tokens",
    "text_input": "",
    "truncate": "",
    "Set continue_final_message to false": "End messages with the user's",
}
_TOOL_CHOICES = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}
# Claude Code opens its system prompt with a block that is meant for Anthropic's servers. It differs in each request,
# so in the prompt it would leave the prefix cache nothing to reuse.
_BILLING_HEADER = "x-anthropic-billing-header:"


def field_names(request: CountTokensRequest) -> dict[str, str]:
    format_field = "output_config.format" if request.output_config.format else "output_format"
    return _FIELD_NAMES | {"guided_decoding_guide": format_field, "Send no guide": f"Leave out {format_field}"}


async def prompt_params(service: Service, request: CountTokensRequest) -> SamplingParams:
    """Parameters that hold what the chat template reads."""
    template_kwargs = request.chat_template_kwargs
    if request.thinking:
        template_kwargs = {"enable_thinking": request.thinking.type != "disabled"} | template_kwargs
    params = SamplingParams(
        chat_template_kwargs=as_json(template_kwargs) if template_kwargs else "",
        reasoning_effort=request.output_config.effort,
        adapter_id=service.served.adapter,
    )
    return await with_chat(service, _with_tools(params, request), _history(request).messages())


async def sampling_params(service: Service, request: MessagesRequest) -> SamplingParams:
    params = replace(
        await prompt_params(service, request),
        parse_response=True,
        max_tokens=request.max_tokens,
        stop_words=tuple(request.stop_sequences),
        stream=request.stream,
    )
    if thinking := request.thinking:  # The budget of 0 is for a template that cannot turn thinking off.
        params = replace(params, thinking_token_budget=0 if thinking.type == "disabled" else thinking.budget_tokens)
    if format := request.output_config.format or request.output_format:
        params = replace(params, guided_decoding_guide_type="json", guided_decoding_guide=as_json(format.json_schema))
    return await with_sampling_fields(
        service, params, temperature=request.temperature, top_p=request.top_p, top_k=request.top_k
    )


def _history(request: CountTokensRequest) -> History:
    history = History()
    system = [block.text for block in request.system if block.text and not _is_billing_header(block.text)]
    if system:
        history.add_message("system", ["\n\n".join(system)])
    for message in request.messages:
        _add_message(history, message)
    return history


def _is_billing_header(text: str) -> bool:
    return text.startswith(_BILLING_HEADER) and "\n" not in text.strip()


def _add_message(history: History, message: Message) -> None:
    """Its text and images come last, because the results of calls must follow the calls at once."""
    for block in message.content:
        match block:
            case ThinkingBlock():
                history.add_reasoning(block.thinking or hidden_thinking(block.signature))
            case ToolUseBlock():
                history.add_call(block.id, block.name, as_json(block.input))
            case ToolResultBlock():
                flag = ["Error: "] if block.is_error else []  # No template has a field for it.
                history.add_result(block.tool_use_id, [*flag, *map(_part, block.content)])
    if parts := [_part(block) for block in message.content if isinstance(block, TextBlock | ImageBlock)]:
        history.add_message(message.role, parts)


def _part(block: TextBlock | ImageBlock) -> Part:
    return block.text if isinstance(block, TextBlock) else Image(block.source.url)


def _with_tools(params: SamplingParams, request: CountTokensRequest) -> SamplingParams:
    choice = request.tool_choice
    is_named = choice.type == "tool"
    if is_named and not choice.name:
        raise GatewayError("validation", "tool_choice of the type tool needs a name. Add that of one of tools.")
    if not request.tools and choice.type in ("auto", "none"):
        return params
    return replace(
        params,
        tools=as_json([_tool(tool) for tool in request.tools]),
        tool_choice=_TOOL_CHOICES[choice.type],
        allowed_tools=(choice.name,) if is_named else (),
        parallel_tool_calls=not (is_named or choice.disable_parallel_tool_use),
    )


def _tool(tool: Tool) -> dict[str, Any]:
    description = tool.description
    if tool.input_examples:
        description = f"{description or ''}\n\nExamples of its input: {as_json(tool.input_examples)}".strip()
    return function_tool(tool.name, description, tool.input_schema, tool.strict)
