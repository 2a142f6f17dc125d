"""Reads messages and tools in OpenAI's form, and gives them the form that chat templates expect."""

import json
import secrets
from contextlib import suppress
from typing import Any

from trireme.config import limits
from trireme.config.errors import RequestError

# These stay plain JSON objects, because a template may read any key that a client sends.
Message = dict[str, Any]
Tool = dict[str, Any]

_EXAMPLE = '[{"role": "user", "content": "Hello"}]'
_TOOLS_EXAMPLE = '[{"type": "function", "function": {"name": "f", "parameters": {}}}]'
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# Stands for an image in a message's content, which stays a string while it is rewritten. No input holds this number.
IMAGE_SLOT = str(10**15 + secrets.randbelow(9 * 10**15))
_IMAGE_PARTS = ("image", "image_url", "input_image")
_UNSERVED_PARTS = {
    "audio": "audio",
    "video": "video",
    "file": "a file",
    "document": "a document",
}  # By a word of the type.


def parse_messages(
    text: str, decode_arguments: bool = True, image_urls: list[str | None] | None = None
) -> list[Message]:
    """Decodes and checks the `messages` field. Each message gets a string as its content.

    An image becomes IMAGE_SLOT there, and its URL is added to `image_urls`, or None if its part has none.
    """
    chat = limits.parse_json("messages", text, _EXAMPLE)
    if not _is_list_of_objects(chat) or not chat or not all(isinstance(each.get("role"), str) for each in chat):
        raise RequestError(f"messages must be JSON with at least one message, each with a role, like {_EXAMPLE}.")
    if len(chat) > limits.MESSAGES:
        raise RequestError(f"messages may hold {limits.MESSAGES} messages, not {len(chat)}. Drop the oldest.")
    urls = [] if image_urls is None else image_urls
    return [_normalize(message, decode_arguments, urls) for message in chat]


def parse_tools(text: str | None) -> list[Tool]:
    """Decodes and checks the `tools` field."""
    tools: list[Tool] = limits.parse_json("tools", text or "[]", _TOOLS_EXAMPLE)
    if not _is_list_of_objects(tools):
        raise RequestError(f"tools must be JSON like {_TOOLS_EXAMPLE}.")
    return tools


def parse_template_kwargs(text: str) -> dict[str, Any]:
    """Decodes and checks the `chat_template_kwargs` field."""
    example = '{"enable_thinking": false}'
    variables = limits.parse_json("chat_template_kwargs", text or "{}", example)
    if not isinstance(variables, dict):
        raise RequestError(f"chat_template_kwargs must be a JSON object, like {example}.")
    if taken := sorted(variables.keys() & {"messages", "tools"}):
        raise RequestError(
            f"chat_template_kwargs may not set {taken[0]}. Leave it out, and use the request's own field."
        )
    if "chat_template" in variables:
        raise RequestError(
            "chat_template_kwargs may not set chat_template. Leave it out, and start with --chat-template."
        )
    return variables


def arguments_object(call: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments. Those that are no JSON object are kept as they came, under the key "arguments"."""
    arguments = _decoded(call["function"].get("arguments"))
    return arguments if isinstance(arguments, dict) else {"arguments": arguments}


def _normalize(message: Message, decode_arguments: bool, image_urls: list[str | None]) -> Message:
    # Templates expect a key to be absent where OpenAI's clients send null.
    message = {key: value for key, value in message.items() if value is not None}
    # Templates disagree on the key for reasoning.
    if reasoning := [message[key] for key in REASONING_KEYS if key in message]:
        message["reasoning_content"] = reasoning[0]
        message.setdefault("thinking", reasoning[0])
    content = message.get("content", "")
    message["content"] = content if isinstance(content, str) else _join_parts(content, image_urls)
    if not message["content"] and isinstance(message.get("refusal"), str):
        message["content"] = message["refusal"]
    # OpenAI's older form of results and calls.
    if message["role"] == "function":
        message["role"] = "tool"
    if "function_call" in message and not message.get("tool_calls"):
        message["tool_calls"] = [{"type": "function", "function": message.pop("function_call")}]
    if calls := message.pop("tool_calls", None):
        _normalize_calls(calls, decode_arguments)
        message["tool_calls"] = calls
    return message


def _join_parts(parts: Any, image_urls: list[str | None]) -> str:
    texts = []
    for part in parts if _is_list_of_objects(parts) else [{}]:
        if part.get("type") in _IMAGE_PARTS:
            image_urls.append(_image_url(part))
            texts.append(IMAGE_SLOT)
        elif isinstance(text := part.get("text", part.get("refusal")), str):
            texts.append(text)
        else:
            kinds = [f"It has {kind}. " for word, kind in _UNSERVED_PARTS.items() if word in str(part.get("type"))]
            raise RequestError(
                f"In messages, content must be a string or a list of text parts and images. {''.join(kinds[:1])}"
                "Only text and images are served."
            )
    return "".join(texts)


def _image_url(part: dict[str, Any]) -> str | None:
    """In OpenAI's form or in transformers'."""
    url = next((part[key] for key in ("image_url", "url", "image", "path") if part.get(key) is not None), None)
    url = url.get("url", {}) if isinstance(url, dict) else url
    if url is not None and not isinstance(url, str):
        example = '{"type": "image_url", "image_url": {"url": "data:image/png;base64,…"}}'
        raise RequestError(f"In messages, an image must be like {example}.")
    return url


def _normalize_calls(calls: Any, decode_arguments: bool) -> None:
    """OpenAI's clients send a call's arguments as a JSON string, and most templates expect an object."""
    if not _is_list_of_objects(calls) or not _is_list_of_objects([call.get("function") for call in calls]):
        raise RequestError('In messages, each of tool_calls must be like {"function": {"name": "f"}}.')
    for function in (call["function"] for call in calls if "name" in call["function"]):
        decoded = _decoded(function.get("arguments"))
        if decode_arguments or not decoded:
            function["arguments"] = decoded


def _decoded(arguments: Any) -> dict[str, Any] | str:
    """An object if they are one or are empty, or else their text."""
    if isinstance(arguments, dict):
        return arguments
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    if text.strip() in ("", "null"):
        return {}
    with suppress(RequestError):
        if isinstance(decoded := limits.parse_json("arguments", text, "{}"), dict):
            return decoded
    return text


def _is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(each, dict) for each in value)
