"""Builds the ensemble's `messages` and `tools`, which have the form of OpenAI's chats, from another API's pieces."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Image:
    url: str


Part = str | Image


class History:
    """A chat. The assistant's reasoning, text and calls join in one message until someone else speaks."""

    def __init__(self) -> None:
        self._messages: list[dict[str, Any]] = []
        # Of the assistant's messages, by index and key. Joining them one at a time would take quadratic time.
        self._parts: dict[tuple[int, str], list[Part]] = {}

    def messages(self) -> list[dict[str, Any]]:
        for (index, key), parts in self._parts.items():
            texts = [part for part in parts if isinstance(part, str)]
            self._messages[index][key] = "".join(texts) if len(texts) == len(parts) else _content(parts)
        return self._messages

    @property
    def ends_with_assistant(self) -> bool:
        return bool(self._messages) and self._messages[-1]["role"] == "assistant"

    def add_message(self, role: str, parts: Iterable[Part]) -> None:
        if role == "assistant":
            self._add_to_assistant("content", parts)
        else:
            self._messages.append({"role": role, "content": _content(parts)})

    def add_reasoning(self, text: str) -> None:
        self._add_to_assistant("reasoning_content", [text])

    def add_call(self, id: str, name: str, arguments: str) -> None:
        call = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._assistant().setdefault("tool_calls", []).append(call)

    def add_result(self, call_id: str, parts: Iterable[Part]) -> None:
        self._messages.append({"role": "tool", "tool_call_id": call_id, "content": _content(parts)})

    def _add_to_assistant(self, key: str, parts: Iterable[Part]) -> None:
        if paragraph := [part for part in parts if part]:
            self._assistant().setdefault(key, "")
            earlier = self._parts.setdefault((len(self._messages) - 1, key), [])
            earlier += ["\n\n", *paragraph] if earlier else paragraph

    def _assistant(self) -> dict[str, Any]:
        if not self.ends_with_assistant:
            self._messages.append({"role": "assistant", "content": ""})
        return self._messages[-1]


def function_tool(
    name: str, description: str | None, parameters: dict[str, Any], strict: bool | None
) -> dict[str, Any]:
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def _content(parts: Iterable[Part]) -> list[dict[str, str]]:
    return [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image_url", "image_url": part.url}
        for part in parts
    ]
