"""Builds the ensemble's `messages` and `tools`, which have the form of OpenAI's chats, from another API's pieces."""

from collections.abc import Iterable
from typing import Any


class History:
    """A chat. The assistant's reasoning, text and calls join in one message until someone else speaks."""

    def __init__(self) -> None:
        self.messages: list[dict[str, Any]] = []

    @property
    def ends_with_assistant(self) -> bool:
        return bool(self.messages) and self.messages[-1]["role"] == "assistant"

    def add_message(self, role: str, texts: Iterable[str]) -> None:
        if role == "assistant":
            self._add_to_assistant("content", "".join(texts))
        else:
            self.messages.append({"role": role, "content": _parts(texts)})

    def add_reasoning(self, text: str) -> None:
        self._add_to_assistant("reasoning_content", text)

    def add_call(self, id: str, name: str, arguments: str) -> None:
        call = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._assistant().setdefault("tool_calls", []).append(call)

    def add_result(self, call_id: str, texts: Iterable[str]) -> None:
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": _parts(texts)})

    def _add_to_assistant(self, key: str, text: str) -> None:
        if text:
            message = self._assistant()
            message[key] = f"{message[key]}\n\n{text}" if message.get(key) else text

    def _assistant(self) -> dict[str, Any]:
        if not self.ends_with_assistant:
            self.messages.append({"role": "assistant", "content": ""})
        return self.messages[-1]


def function_tool(
    name: str, description: str | None, parameters: dict[str, Any], strict: bool | None
) -> dict[str, Any]:
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def _parts(texts: Iterable[str]) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]
