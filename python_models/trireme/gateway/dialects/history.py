"""Builds the ensemble's `messages` and `tools`, which have the form of OpenAI's chats, from another API's pieces."""

from collections.abc import Iterable
from typing import Any


class History:
    """A chat. The assistant's reasoning, text and calls join in one message until someone else speaks."""

    def __init__(self) -> None:
        self._messages: list[dict[str, Any]] = []
        # Of the assistant's messages, by index and key. Joining them one at a time would take quadratic time.
        self._paragraphs: dict[tuple[int, str], list[str]] = {}

    def messages(self) -> list[dict[str, Any]]:
        for (index, key), paragraphs in self._paragraphs.items():
            self._messages[index][key] = "\n\n".join(paragraphs)
        return self._messages

    @property
    def ends_with_assistant(self) -> bool:
        return bool(self._messages) and self._messages[-1]["role"] == "assistant"

    def add_message(self, role: str, texts: Iterable[str]) -> None:
        if role == "assistant":
            self._add_to_assistant("content", "".join(texts))
        else:
            self._messages.append({"role": role, "content": _parts(texts)})

    def add_reasoning(self, text: str) -> None:
        self._add_to_assistant("reasoning_content", text)

    def add_call(self, id: str, name: str, arguments: str) -> None:
        call = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._assistant().setdefault("tool_calls", []).append(call)

    def add_result(self, call_id: str, texts: Iterable[str]) -> None:
        self._messages.append({"role": "tool", "tool_call_id": call_id, "content": _parts(texts)})

    def _add_to_assistant(self, key: str, text: str) -> None:
        if text:
            self._assistant().setdefault(key, "")
            self._paragraphs.setdefault((len(self._messages) - 1, key), []).append(text)

    def _assistant(self) -> dict[str, Any]:
        if not self.ends_with_assistant:
            self._messages.append({"role": "assistant", "content": ""})
        return self._messages[-1]


def function_tool(
    name: str, description: str | None, parameters: dict[str, Any], strict: bool | None
) -> dict[str, Any]:
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def _parts(texts: Iterable[str]) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]
