"""Reads a chat in OpenAI's form, and gives it the form that chat templates expect."""

import json
from contextlib import suppress
from typing import Any

from trireme.config import limits
from trireme.config.errors import RequestError

Message = dict[str, Any]

_EXAMPLE = '[{"role": "user", "content": "Hello"}]'
_TOOLS_EXAMPLE = '[{"type": "function", "function": {"name": "f", "parameters": {}}}]'
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


def parse_messages(text: str) -> list[Message]:
    chat = limits.parse_json("messages", text, _EXAMPLE)
    if not _objects(chat) or not chat or not all(isinstance(message.get("role"), str) for message in chat):
        raise RequestError(f"messages must be JSON with at least one message, each with a role, like {_EXAMPLE}.")
    if len(chat) > limits.MESSAGES:
        raise RequestError(f"messages may hold {limits.MESSAGES} messages, not {len(chat)}. Drop the oldest.")
    return [*map(_tidy, chat)]


def parse_tools(text: str | None) -> list[Message]:
    tools: list[Message] = limits.parse_json("tools", text or "[]", _TOOLS_EXAMPLE)
    if not _objects(tools):
        raise RequestError(f"tools must be JSON like {_TOOLS_EXAMPLE}.")
    return tools


def with_tools_as_text(chat: list[Message], tools: list[Message]) -> list[Message]:
    """For a template that knows nothing of tools. They go in the first message, as some allow no system one."""
    plain = []
    for message in chat:
        lines = [message.get("content", "")]
        for call in message.get("tool_calls", ()):
            lines.append(json.dumps({key: call["function"].get(key) for key in ("name", "arguments")}))
        if message["role"] == "tool":
            message, lines = {"role": "user"}, [f"The function returned: {lines[0]}"]
        plain.append(message | {"content": "\n".join(filter(None, lines))} if any(lines) else message)
    if tools:
        listed = "\n".join(json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)
        how = 'To call one, answer with only {"name": <its name>, "arguments": <an object>}.'
        plain[0] = plain[0] | {
            "content": f"You can call these functions:\n{listed}\n{how}\n\n{plain[0].get('content', '')}"
        }
    return plain


def _tidy(message: Message) -> Message:
    # Templates expect an absent key where OpenAI's clients send null, and disagree on the name for reasoning.
    message = {key: value for key, value in message.items() if value is not None}
    if reasoning := [message[key] for key in _REASONING_KEYS if key in message]:
        message["reasoning_content"] = reasoning[0]
        message.setdefault("thinking", reasoning[0])
    if not isinstance(parts := message.get("content", ""), str):
        if not _objects(parts) or not all(isinstance(part.get("text"), str) for part in parts):
            raise RequestError("In messages, content must be a string or a list of text parts. Only text is served.")
        message["content"] = "".join(part["text"] for part in parts)
    if calls := message.pop("tool_calls", None):
        if not _objects(calls) or not _objects([call.get("function") for call in calls]):
            raise RequestError('In messages, each of tool_calls must be like {"function": {"name": "f"}}.')
        for function in (call["function"] for call in calls):
            with suppress(TypeError, ValueError):  # OpenAI's are a string, and templates take an object.
                function["arguments"] = limits.parse_json("arguments", function.get("arguments"), "{}")
        message = {"content": "", **message, "tool_calls": calls}
    return message


def _objects(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(each, dict) for each in value)
