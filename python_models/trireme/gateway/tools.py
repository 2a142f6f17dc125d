"""Tool calling: a grammar that forces a call, and the parsers that find calls in a model's text."""

import json
import re
import secrets
from collections.abc import Collection, Mapping
from typing import Protocol

from msgspec.structs import replace

from trireme.gateway.events import Text, ToolCall
from trireme.gateway.http import as_json
from trireme.text.grammar import JsonSchema, tighten_schema

_TAG = "<tool_call>"
# How a call can begin, without white space. Hermes and Qwen write the tag. Llama 3 and Mistral seem to write bare JSON,
# because their markers are special tokens, which the text leaves out.
_OPENINGS = (_TAG, '{"name"', '{"type"', '[{"name"', '```json{"name"', '```{"name"')
_BETWEEN_CALLS = re.compile(r"(\s|[,;\[\]]|</?tool_call>|```(json)?)*")
# What call_grammar() puts before the arguments. The group is the function's name, as a JSON string.
_FORCED_HEAD = re.compile(r'\{"name": ("(?:[^"\\]|\\.)*"), "arguments": ')


class ToolParser(Protocol):
    """Splits the text of one choice into plain text and tool calls, as it streams."""

    found_calls: bool

    def push(self, event: Text, finish_reason: str) -> list[Text | ToolCall]:
        """Returns the event with only its plain text, and then any calls. `finish_reason` is empty until the last."""


def call_grammar(schemas: Mapping[str, JsonSchema]) -> str:
    """A Lark grammar for one call of any of these functions: {"name": …, "arguments": {…}}.

    One JSON Schema for all of them would break the $refs in each, which are relative to its own root.
    """
    rules = ["start: " + " | ".join(f"call{number}" for number in range(len(schemas)))]
    for number, (name, schema) in enumerate(schemas.items()):
        head = json.dumps(f'{{"name": {json.dumps(name)}, "arguments": ')
        defaults: JsonSchema = {"type": "object"}
        if not schema or schema.get("properties") == {}:  # The function takes no arguments.
            defaults["additionalProperties"] = False
        rules.append(f'call{number}: {head} arguments{number} "}}"')
        rules.append(f"arguments{number}: %json {as_json(tighten_schema(defaults | schema))}")
    return "\n".join(rules)


class ForcedCall:
    """Parses an answer that follows call_grammar(). The arguments are streamed as they come."""

    def __init__(self) -> None:
        self.found_calls = False
        self._held = ""

    def push(self, event: Text, finish_reason: str) -> list[Text | ToolCall]:
        self._held += event.text
        events: list[Text | ToolCall] = [replace(event, text="")]
        if not self.found_calls:
            head = _FORCED_HEAD.match(self._held)
            if head is None:
                return events
            self.found_calls = True
            self._held = self._held[head.end() :]
            events.append(_new_call(event.choice, 0, name=json.loads(head[1]), arguments=""))
        # Unless the answer was cut short, the last character may be the brace that closes the call itself.
        cut_short = finish_reason not in ("", "eos_token")
        arguments = self._held if cut_short else self._held[:-1]
        if arguments:
            self._held = self._held[len(arguments) :]
            events.append(ToolCall(event.choice, 0, arguments))
        return events


class FreeCalls:
    """Parses an answer in which the model may call functions or not, as with `tool_choice` "auto".

    Whatever looks like the start of a call is held back with all that follows. At the end it is sent as calls if it
    parses, and else as text.
    """

    def __init__(self, names: Collection[str], parallel: bool) -> None:
        """Without `parallel`, only the first call is kept."""
        self.found_calls = False
        self._names = names
        self._parallel = parallel
        self._held = ""
        self._has_sent_text = False
        self._in_calls = False

    def push(self, event: Text, finish_reason: str) -> list[Text | ToolCall]:
        self._held += event.text
        text = self._release_plain_text()
        calls: list[ToolCall] = []
        if finish_reason:
            calls = self._parse_held(event.choice)
            self.found_calls = bool(calls)
            if not calls:
                text += self._held
        return [replace(event, text=text), *(calls if self._parallel else calls[:1])]

    def _release_plain_text(self) -> str:
        """Takes from the held text what cannot belong to a call.

        A call may open the answer in any form. After plain text, only the tag begins one.
        """
        if self._in_calls:
            return ""
        if not self._has_sent_text:
            start = "".join(self._held.split())
            self._in_calls = start.startswith(_OPENINGS)
            if self._in_calls or any(opening.startswith(start) for opening in _OPENINGS):
                return ""
        if _TAG in self._held:
            self._in_calls = True
            length = self._held.index(_TAG)
        else:
            partial_tag = max(size for size in range(len(_TAG)) if self._held.endswith(_TAG[:size]))
            length = len(self._held) - partial_tag
        text = self._held[:length]
        self._held = self._held[length:]
        self._has_sent_text |= bool(text)
        return text

    def _parse_held(self, choice: int) -> list[ToolCall]:
        """Finds no calls unless all of the held text is calls of known functions."""
        calls: list[ToolCall] = []
        rest = self._held
        while rest := _BETWEEN_CALLS.sub("", rest, count=1):
            try:
                call, end = json.JSONDecoder().raw_decode(rest)
                name = call["name"]
                arguments = call.get("arguments", call.get("parameters", {}))  # Llama 3 writes "parameters".
                if name not in self._names or not isinstance(arguments, dict):
                    return []
                calls.append(_new_call(choice, len(calls), name, as_json(arguments)))
            except (ValueError, TypeError, KeyError, RecursionError):
                return []
            rest = rest[end:]
        return calls


def _new_call(choice: int, index: int, name: str, arguments: str) -> ToolCall:
    id = secrets.token_hex(5)[:9]  # Mistral's template insists on nine letters or digits.
    return ToolCall(choice, index, arguments, name, id)
