"""Tool calls: a grammar that forces one, and the reading of those in a model's text."""

import json
import re
import secrets
from collections.abc import Collection, Mapping
from typing import Any

from trireme.gateway.http import as_json
from trireme.text.grammar import as_meant

# What a call begins with, in the forms of Hermes and Qwen, Llama 3 and Mistral, whose own marks are special tokens.
_TAG = "<tool_call>"
_OPENINGS = (_TAG, '{"name"', '{"type"', '[{"name"', '```json{"name"', '```{"name"')
_BETWEEN_CALLS = re.compile(r"(\s|[,;\[\]]|</?tool_call>|```(json)?)*")
_FORCED_HEAD = re.compile(r'\{"name": ("(?:[^"\\]|\\.)*"), "arguments": ')

Delta = dict[str, Any]


def call_grammar(schemas: Mapping[str, dict[str, Any]]) -> str:
    """One call of one of these functions. Each schema stays a document of its own, so its $refs still hold."""
    lines = ["start: " + " | ".join(f"call{number}" for number in range(len(schemas)))]
    for number, (name, schema) in enumerate(schemas.items()):
        head = json.dumps(f'{{"name": {json.dumps(name)}, "arguments": ')
        none = {"additionalProperties": False} if not schema or schema.get("properties") == {} else {}
        arguments = as_json(as_meant({"type": "object", **none, **schema}))
        lines += [f'call{number}: {head} arguments{number} "}}"', f"arguments{number}: %json {arguments}"]
    return "\n".join(lines)


class ForcedCall:
    """Streams what call_grammar allows."""

    def __init__(self) -> None:
        self._held = ""
        self.calls = 0

    def push(self, text: str, finished: bool, complete: bool) -> list[Delta]:
        self._held, deltas = self._held + text, []
        if not self.calls and (head := _FORCED_HEAD.match(self._held)):
            self._held, self.calls = self._held[head.end() :], 1
            deltas.append(_call(0, json.loads(head[1]), ""))
        # The last character may be the brace that closes the call, and not its arguments.
        if self.calls and (arguments := self._held if finished and not complete else self._held[:-1]):
            self._held = self._held[len(arguments) :]
            deltas.append({"tool_calls": [{"index": 0, "function": {"arguments": arguments}}]})
        return deltas


class FreeCalls:
    """Passes text on, but holds back what looks like calls until the end shows whether it is."""

    def __init__(self, names: Collection[str], parallel: bool) -> None:
        self._names, self._parallel = names, parallel
        self._held, self._begun, self._calling = "", False, False
        self.calls = 0

    def push(self, text: str, finished: bool, complete: bool) -> list[Delta]:
        self._held += text
        free = 0 if self._calling else self._free_length()
        content, self._held = self._held[:free], self._held[free:]
        self._begun |= bool(content)
        calls = self._parse(self._held)[: None if self._parallel else 1] if finished else []
        content += self._held if finished and not calls else ""
        self.calls = len(calls)
        return [{"content": content}] * bool(content) + [_call(number, *call) for number, call in enumerate(calls)]

    def _free_length(self) -> int:
        """A call may open the answer in any form, and follow text only with its tag."""
        if not self._begun:
            start = "".join(self._held.split())
            self._calling = start.startswith(_OPENINGS)
            if self._calling or any(opening.startswith(start) for opening in _OPENINGS):
                return 0
        if _TAG in self._held:
            self._calling = True
            return self._held.index(_TAG)
        return len(self._held) - next(size for size in reversed(range(len(_TAG))) if self._held.endswith(_TAG[:size]))

    def _parse(self, text: str) -> list[tuple[str, str]]:
        calls = []
        while text := _BETWEEN_CALLS.sub("", text, count=1):
            try:
                call, end = json.JSONDecoder().raw_decode(text)
                name, arguments = call["name"], call.get("arguments", call.get("parameters", {}))
                if name not in self._names or not isinstance(arguments, dict):
                    return []
                calls.append((name, as_json(arguments)))
            except (ValueError, TypeError, KeyError, RecursionError):
                return []
            text = text[end:]
        return calls


def _call(index: int, name: str, arguments: str) -> Delta:
    id = secrets.token_hex(5)[:9]  # Mistral's template insists on nine letters or digits.
    function = {"name": name, "arguments": arguments}
    return {"tool_calls": [{"index": index, "id": id, "type": "function", "function": function}]}
