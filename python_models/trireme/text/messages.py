"""Reads messages and tools in OpenAI's form, and gives them the form that chat templates expect."""

import json
from contextlib import suppress
from typing import Any

from trireme.config import limits
from trireme.config.errors import RequestError

# These stay plain JSON objects, because a template may read any key that a client sends.
Message = dict[str, Any]
Tool = dict[str, Any]

_EXAMPLE = '[{"role": "user", "content": "Hello"}]'
_TOOLS_EXAMPLE = '[{"type": "function", "function": {"name": "f", "parameters": {}}}]'
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


def parse_messages(text: str) -> list[Message]:
    """Decodes and checks the `messages` field."""
    chat = limits.parse_json("messages", text, _EXAMPLE)
    if not _is_list_of_objects(chat) or not chat or not all(isinstance(each.get("role"), str) for each in chat):
        raise RequestError(f"messages must be JSON with at least one message, each with a role, like {_EXAMPLE}.")
    if len(chat) > limits.MESSAGES:
        raise RequestError(f"messages may hold {limits.MESSAGES} messages, not {len(chat)}. Drop the oldest.")
    return [_normalize(message) for message in chat]


def parse_tools(text: str | None) -> list[Tool]:
    """Decodes and checks the `tools` field."""
    tools: list[Tool] = limits.parse_json("tools", text or "[]", _TOOLS_EXAMPLE)
    if not _is_list_of_objects(tools):
        raise RequestError(f"tools must be JSON like {_TOOLS_EXAMPLE}.")
    return tools


def with_tools_as_text(chat: list[Message], tools: list[Tool]) -> list[Message]:
    """Rewrites tools, their calls and their results as plain messages, for a template that does not support them."""
    plain = [_as_plain_text(message) for message in chat]
    if tools:
        listed = "\n".join(json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)
        how = 'To call one, answer with only {"name": <its name>, "arguments": <an object>}.'
        # They join the first message, because some templates allow no system message.
        content = f"You can call these functions:\n{listed}\n{how}\n\n{plain[0].get('content', '')}"
        plain[0] = plain[0] | {"content": content}
    return plain


def _as_plain_text(message: Message) -> Message:
    content = message.get("content", "")
    if message["role"] == "tool":
        return {"role": "user", "content": f"The function returned: {content}"}
    lines = [content] if content else []
    for call in message.get("tool_calls", ()):
        lines.append(json.dumps({key: call["function"].get(key) for key in ("name", "arguments")}))
    return message | {"content": "\n".join(lines)} if lines else message


def _normalize(message: Message) -> Message:
    # Templates expect a key to be absent where OpenAI's clients send null.
    message = {key: value for key, value in message.items() if value is not None}
    # Templates disagree on the key for reasoning.
    if reasoning := [message[key] for key in _REASONING_KEYS if key in message]:
        message["reasoning_content"] = reasoning[0]
        message.setdefault("thinking", reasoning[0])
    if not isinstance(message.get("content", ""), str):
        message["content"] = _join_text_parts(message["content"])
    if calls := message.pop("tool_calls", None):
        _decode_arguments(calls)
        message = {"content": "", **message, "tool_calls": calls}
    return message


def _join_text_parts(parts: Any) -> str:
    if not _is_list_of_objects(parts) or not all(isinstance(part.get("text"), str) for part in parts):
        raise RequestError("In messages, content must be a string or a list of text parts. Only text is served.")
    return "".join(part["text"] for part in parts)


def _decode_arguments(calls: Any) -> None:
    """OpenAI's clients send a call's arguments as a JSON string, and templates expect an object."""
    if not _is_list_of_objects(calls) or not _is_list_of_objects([call.get("function") for call in calls]):
        raise RequestError('In messages, each of tool_calls must be like {"function": {"name": "f"}}.')
    for call in calls:
        function = call["function"]
        with suppress(TypeError, ValueError):  # Anything else is passed on as it is.
            function["arguments"] = limits.parse_json("arguments", function.get("arguments"), "{}")


def _is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(each, dict) for each in value)
