"""Tool calls as OpenAI's JSON has them, for Triton's `tool_calls` output and the LLM class."""

from typing import Any

from trireme.text.parsers.parts import Call


def as_openai_call(call: Call) -> dict[str, Any]:
    """A whole call can go back into a chat's messages as it is. One that continues a call has no id and no name."""
    if call.name is None:
        return {"index": call.index, "function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"index": call.index, "id": call.id, "type": "function", "function": function}
