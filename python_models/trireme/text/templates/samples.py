"""Small chats to probe a template with. Each text is a number, which survives any quoting and change of case."""

from typing import Any

from trireme.text.messages import Message, Tool

SYSTEM_TEXT = "70010007"
QUESTION_TEXT = "70020007"
ANSWER_TEXT = "70030007"
REASONING_TEXT = "70040007"
ARGUMENT_TEXT = "70050007"
RESULT_TEXT = "70060007"
TOOL_NAME = "70070007"

SYSTEM: Message = {"role": "system", "content": SYSTEM_TEXT}
QUESTION: Message = {"role": "user", "content": QUESTION_TEXT}
ANSWER: Message = {"role": "assistant", "content": ANSWER_TEXT}
REASONING: Message = {"reasoning_content": REASONING_TEXT, "thinking": REASONING_TEXT}
ARGUMENTS = {"place": ARGUMENT_TEXT}
RESULT: Message = {"role": "tool", "content": RESULT_TEXT, "name": TOOL_NAME, "tool_call_id": "000000001"}


def call(name: str = TOOL_NAME, arguments: Any = ARGUMENTS) -> dict[str, Any]:
    return {"id": RESULT["tool_call_id"], "type": "function", "function": {"name": name, "arguments": arguments}}


def tool_loop() -> list[Message]:
    """A question, a call that was reasoned about, and its result."""
    return [QUESTION, {"role": "assistant", "content": "", "tool_calls": [call()], **REASONING}, RESULT]


def tools() -> list[Tool]:
    place = {"type": "string", "description": "A place."}
    parameters = {"type": "object", "properties": {"place": place}, "required": ["place"]}
    return [{"type": "function", "function": {"name": TOOL_NAME, "description": "Looks.", "parameters": parameters}}]
