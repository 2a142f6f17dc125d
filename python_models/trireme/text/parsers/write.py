"""Writes tool calls as a model would, for a chat template that does not write past calls itself."""

import json
from collections.abc import Sequence
from typing import Any

from trireme.text.parsers.schema_types import type_of
from trireme.text.parsers.syntax import CallFormat, Json, Literals, Tagged


def write_calls(format: CallFormat, calls: Sequence[tuple[str, dict[str, Any]]]) -> str:
    """`calls` has each function's name and arguments."""
    texts = [
        fill(format.heads[0], name, index) + _arguments(format.arguments, arguments) + format.tails[0]
        for index, (name, arguments) in enumerate(calls)
    ]
    blocks = texts if format.separator is None else [format.separator.join(texts)]
    return "\n".join(format.opening + block + format.closing for block in blocks)


def fill(mark: str, name: str, index: int = 0) -> str:
    """A call's head or id, with its placeholders filled in."""
    return mark.replace("{index}", str(index)).replace("{id}", f"call{index:05}").replace("{name}", name)


def write_literal(syntax: Literals, value: Any) -> str:
    if isinstance(value, str) and syntax.quote:
        return syntax.quote + value + syntax.quote
    if isinstance(value, list):
        return f"[{', '.join(write_literal(syntax, item) for item in value)}]"
    if isinstance(value, dict):
        keys = list(value) if syntax.quote else map(_json, value)
        members = (f"{key}:{write_literal(syntax, item)}" for key, item in zip(keys, value.values(), strict=True))
        return f"{{{', '.join(members)}}}"
    is_python_constant = not syntax.quote and (value is None or isinstance(value, bool))
    return str(value) if is_python_constant else _json(value)


def _arguments(syntax: Json | Tagged | Literals, arguments: dict[str, Any]) -> str:
    match syntax:
        case Json():
            return _json(arguments)
        case Literals():
            members = (f"{key}{syntax.assignment}{write_literal(syntax, value)}" for key, value in arguments.items())
            return ", ".join(members)
        case Tagged():
            return "".join(_tagged(syntax, key, value) for key, value in arguments.items())


def _tagged(syntax: Tagged, key: str, value: Any) -> str:
    mark = syntax.key.replace("{type}", syntax.types.get(type_of(value), "")).replace("{key}", key)
    padding = "\n" * syntax.padded
    return mark + padding + (value if isinstance(value, str) else _json(value)) + padding + syntax.end


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
