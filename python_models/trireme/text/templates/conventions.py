"""The form in which a template wants a chat's values. It is found by rendering samples in each form."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from typing import Any, Self, TypeVar

from trireme.text.messages import IMAGE_SLOT, REASONING_KEYS, Message, Tool
from trireme.text.templates import samples
from trireme.text.templates.sandbox import Program

_Choice = TypeVar("_Choice")
_THINKING_PART = "a part of the content"
_REASONING_PLACES = ("reasoning_content", "reasoning", "tool_plan", "thought", _THINKING_PART)


@dataclass(frozen=True)
class Template:
    """A template with its conventions. The defaults are those of transformers."""

    program: Program
    wants_functions: bool = False  # It takes the tools as JSON text, in the variable `functions`.
    wants_tools: bool = False  # It fails if `tools` is None, and takes an empty list.
    roles_with_parts: frozenset[str] = frozenset()  # Their content must be a list of text parts.
    arguments_as_text: bool = False
    null_content: bool = False  # It writes a message's calls only if the content is None.
    reasoning_place: str = "reasoning_content"

    @classmethod
    def probe(cls, program: Program) -> Self:
        template = cls(program)
        choices = [template, replace(template, wants_tools=True)]
        choices += [replace(each, roles_with_parts=frozenset({"user"})) for each in choices]
        if "functions" in program.variables:
            choices.append(replace(template, wants_functions=True))
        template = _first(choices, lambda each: each._shows_text([samples.QUESTION], samples.QUESTION_TEXT))

        for message in (samples.SYSTEM, samples.ANSWER, samples.RESULT):
            template = template._with_form_of_content(message)

        choices = [
            replace(template, arguments_as_text=as_text, null_content=null)
            for null in (False, True)
            for as_text in (False, True)
        ]
        template = _first(choices, lambda each: each._shows_arguments())

        choices = [replace(template, reasoning_place=place) for place in _REASONING_PLACES]
        return _first(choices, lambda each: each._shows_reasoning())

    @property
    def reads_tools(self) -> bool:
        return self.wants_functions or "tools" in self.program.variables

    @cached_property
    def shows_tools(self) -> bool:
        """Whether it lists the tools by name, at least in a simple chat."""
        chats = ([samples.QUESTION], [samples.SYSTEM, samples.QUESTION])
        return any(samples.TOOL_NAME in self.attempt(chat, samples.tools()) for chat in chats)

    @cached_property
    def knows_developer(self) -> bool:
        """Whether it treats that role differently from one that is made up."""
        developer, made_up = (
            self.attempt([samples.SYSTEM | {"role": role}, samples.QUESTION]).lower().replace("narrator", "developer")
            for role in ("developer", "narrator")
        )
        return samples.SYSTEM_TEXT in developer and developer != made_up

    def fill(self, chat: Sequence[Message], tools: Sequence[Tool] = (), /, **variables: Any) -> str:
        """Renders a chat. A template is the checkpoint's code, and may raise anything."""
        given: dict[str, Any] = {"add_generation_prompt": True}
        if self.wants_functions:
            functions = [tool.get("function", tool) for tool in tools]
            given["functions"] = json.dumps(functions, indent=4, ensure_ascii=False)
            given["datetime"] = date.today().isoformat()
        given |= variables
        given["messages"] = [self._in_its_form(message) for message in chat]
        given["tools"] = list(tools) if tools or self.wants_tools else None
        return self.program.run(given)

    def attempt(self, chat: Sequence[Message], tools: Sequence[Tool] = (), /, **variables: Any) -> str:
        """Like fill(), but empty if the template fails."""
        try:
            return self.fill(chat, tools, **variables)
        except Exception:
            return ""

    def _in_its_form(self, message: Message) -> Message:
        message = dict(message)
        text = message["content"]
        reasoning = message.get("reasoning_content")
        if reasoning and self.reasoning_place == _THINKING_PART:
            message["content"] = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": text}]
        elif IMAGE_SLOT in text:
            message["content"] = _as_parts(text)
        elif message["role"] in self.roles_with_parts:
            message["content"] = [{"type": "text", "text": text}]
        elif self.null_content and "tool_calls" in message and not text:
            message["content"] = None
        if reasoning and self.reasoning_place != _THINKING_PART:
            message.setdefault(self.reasoning_place, reasoning)
        if self.arguments_as_text and "tool_calls" in message:
            message["tool_calls"] = [_with_arguments_as_text(call) for call in message["tool_calls"]]
        return message

    def _with_form_of_content(self, message: Message) -> Self:
        chats = {
            "system": [message, samples.QUESTION],
            "assistant": [samples.QUESTION, message, samples.QUESTION],
            "tool": samples.tool_loop(),
        }
        choices = [self, replace(self, roles_with_parts=self.roles_with_parts | {message["role"]})]
        return _first(choices, lambda each: each._shows_text(chats[message["role"]], message["content"]))

    def _shows_text(self, chat: list[Message], text: str) -> bool:
        """Python's way of printing a list of parts does not count."""
        prompt = self.attempt(chat)
        return text in prompt and f"'text': '{text}'" not in prompt and f'"text": "{text}"' not in prompt

    def _shows_arguments(self) -> bool:
        """Python's way of printing a dictionary does not count."""
        prompt = self.attempt(samples.tool_loop()[:2], samples.tools(), add_generation_prompt=False)
        return samples.ARGUMENT_TEXT in prompt and repr(samples.ARGUMENTS) not in prompt

    def _shows_reasoning(self) -> bool:
        """In the turn under way, since many templates drop older reasoning on purpose."""
        switches = {"enable_thinking": True, "add_generation_prompt": False}
        prompts = [
            self.attempt(samples.tool_loop(), samples.tools(), **switches),
            self.attempt([samples.QUESTION, samples.ANSWER | samples.REASONING], **switches),
        ]
        as_data = [f"{quote}{key}{quote}: {quote}{samples.REASONING_TEXT}" for key in REASONING_KEYS for quote in "'\""]
        return any(samples.REASONING_TEXT in text and not any(each in text for each in as_data) for text in prompts)


def _first(choices: Sequence[_Choice], works: Callable[[_Choice], bool]) -> _Choice:
    """The first choice that works, or the first of all."""
    return next(filter(works, choices), choices[0])


def _as_parts(text: str) -> list[dict[str, str]]:
    """Text and images, in the form that transformers gives a template."""
    parts: list[dict[str, str]] = []
    for between in text.split(IMAGE_SLOT):
        parts += [{"type": "text", "text": between}] if between else []
        parts.append({"type": "image"})
    return parts[:-1]


def _with_arguments_as_text(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"].get("arguments", "")
    if isinstance(arguments, str):
        return call
    return call | {"function": call["function"] | {"arguments": json.dumps(arguments, ensure_ascii=False)}}
