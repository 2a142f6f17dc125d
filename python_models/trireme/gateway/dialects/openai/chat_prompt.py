"""Translates the part of a chat request that decides its prompt and its tool calls."""

from dataclasses import replace
from typing import Any

from trireme.config.request import SamplingParams
from trireme.gateway.dialects.chat_images import with_chat
from trireme.gateway.dialects.openai.requests import AllowedToolsChoice, ChatRequest
from trireme.gateway.errors import GatewayError
from trireme.gateway.http import as_json
from trireme.gateway.service import Service


async def chat_prompt(service: Service, request: ChatRequest) -> SamplingParams:
    variables = request.chat_template_kwargs
    if request.documents is not None:
        variables = variables | {"documents": request.documents}
    params = SamplingParams(
        tools=as_json([tool.written for tool in request.tools]) if request.tools else None,
        parallel_tool_calls=request.parallel_tool_calls,
        chat_template_kwargs=as_json(variables) if variables else "",
        reasoning_effort=request.reasoning_effort,
        continue_final_message=request.continue_final_message,
        add_generation_prompt=request.add_generation_prompt,
        add_special_tokens=request.add_special_tokens,
    )
    params = _with_tool_choice(params, request)
    messages = request.messages
    if request.tool_prompt and messages and params.tool_choice in ("auto", "required"):
        messages = [*messages[:-1], _with_text_added(messages[-1], f"\n---\n{request.tool_prompt}")]
    return await with_chat(service, params, messages)


def _with_tool_choice(params: SamplingParams, request: ChatRequest) -> SamplingParams:
    choice = request.tool_choice
    mode: str
    if isinstance(choice, AllowedToolsChoice):
        names = [tool.function.name for tool in choice.allowed_tools.tools]
        if not names and choice.allowed_tools.mode == "required":
            raise GatewayError("validation", "tool_choice requires a call, but allows no tool. List one.")
        mode = choice.allowed_tools.mode if names else "none"
    elif choice in ("auto", "none") or (choice == "required" and request.tools):
        mode, names = choice, []
    elif choice == "required":
        raise GatewayError("validation", "tool_choice asks for a call, but tools has no such function. Add it.")
    else:
        mode, names = "required", [choice if isinstance(choice, str) else choice.function.name]
        params = replace(params, parallel_tool_calls=False)
    for name in set(names) - {tool.function.name for tool in request.tools}:
        raise GatewayError("validation", f"tool_choice has {name[:100]!r}, but tools has no such function. Add it.")
    return replace(params, tool_choice=mode, allowed_tools=tuple(names)) if request.tools else params


def _with_text_added(message: dict[str, Any], text: str) -> dict[str, Any]:
    content = message.get("content") or ""
    if isinstance(content, list):
        return message | {"content": [*content, {"type": "text", "text": text}]}
    return message | {"content": f"{content}{text}"}
