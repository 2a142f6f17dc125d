"""The types that a tool's schema gives its arguments, and reading a value's text as one of them."""

import ast
import json
import warnings
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

from trireme.text.schemas import JsonSchema

JSON_TYPES = ("string", "number", "boolean", "null", "array", "object")
UNLISTED = ""  # Among a tool's argument types, the key for those of the arguments that its schema does not name.
_MAX_DEPTH = 16  # Of references and unions within each other. A schema may refer to itself.
_STEPS_PER_CHARACTER = 2


class ToolSchema:
    """A tool's parameters. Unions within unions multiply, so the work of reading them is bounded by their size."""

    def __init__(self, root: JsonSchema) -> None:
        self.root = root
        self.size = len(json.dumps(root))
        self._steps_left = _STEPS_PER_CHARACTER * self.size + 100
        self._known: dict[str, list[JsonSchema]] = {}

    def branches(self, schema: Any) -> list[JsonSchema]:
        """A part of the root as the alternatives of a union. Each has one `type`, and no reference or combinator.

        Raises ValueError if that is too much work.
        """
        text = json.dumps(schema)
        self._spend(1 + len(text) // 256)
        if text not in self._known:
            self._known[text] = list(self._branches(schema, _MAX_DEPTH))
        return self._known[text]

    def resolve(self, reference: str) -> Any:
        """Follows a JSON pointer. One that leads nowhere allows any value."""
        target: Any = self.root
        try:
            for step in reference.removeprefix("#").split("/")[1:]:
                step = step.replace("~1", "/").replace("~0", "~")
                target = target[int(step) if isinstance(target, list) else step]
        except (LookupError, ValueError, TypeError):
            return {}
        return target

    def _branches(self, schema: Any, depth: int) -> Iterator[JsonSchema]:
        self._spend(1)
        if schema is False or not depth:
            return
        schema = dict(schema) if isinstance(schema, dict) else {}
        self._spend((len(schema) + len(properties_of(schema))) // 16)
        if isinstance(reference := schema.pop("$ref", None), str):
            yield from self._branches(_merge(self.resolve(reference), schema), depth - 1)
            return
        for keyword in ("anyOf", "oneOf"):
            if isinstance(choices := schema.pop(keyword, None), list):
                for choice in choices:
                    yield from self._branches(_merge(choice, schema), depth - 1)
                return
        if isinstance(parts := schema.pop("allOf", None), list) and parts:
            for first in self._branches(parts[0], depth - 1):
                yield from self._branches(_merge(first, schema | {"allOf": parts[1:]}), depth - 1)
            return
        if isinstance(values := schema.get("enum"), list):
            self._spend(len(values) // 16)
        yield from _by_type(schema)

    def _spend(self, steps: int) -> None:
        self._steps_left -= steps
        if self._steps_left < 0:
            raise ValueError("its unions have too many combinations")


def argument_types(parameters: JsonSchema) -> dict[str, list[str]]:
    """The types that each argument may have, as far as they can be told."""
    tool = ToolSchema(parameters)
    types: dict[str, set[str]] = {}
    with suppress(ValueError):
        for branch in tool.branches(parameters):
            unlisted = [*patterned_of(branch).values(), branch.get("additionalProperties")]
            members = [*properties_of(branch).items(), *((UNLISTED, each) for each in unlisted if each)]
            for key, schema in members:
                names = {each["type"] for each in tool.branches(schema)}
                types[key] = types.get(key, set()) | names
    return {key: sorted(names) for key, names in types.items()}


def patterned_of(schema: JsonSchema) -> dict[str, Any]:
    patterned = schema.get("patternProperties")
    return patterned if isinstance(patterned, dict) else {}


def properties_of(schema: JsonSchema) -> dict[str, Any]:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def type_of(value: Any) -> str:
    names = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
    return names.get(type(value), "null")


def typed_json(text: str, types: Collection[str]) -> str:
    """The JSON for a value that was written without quotes. It stays a string unless `types` allows something else."""
    for read in (json.loads, _python_literal):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = read(text)
            kind = type_of(value)
            fits = kind in types or (kind == "integer" and "number" in types)
            if "string" not in types or (fits and kind != "string"):
                return json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()
    return json.dumps(text, ensure_ascii=False).encode(errors="backslashreplace").decode()  # For a lone surrogate.


def _python_literal(text: str) -> Any:
    """Many templates print past arguments with Python's str(), so their models write True, None and ['a']."""
    text = text.strip()
    if text not in ("True", "False", "None") and not text.startswith(("[", "{")):
        raise ValueError(text)
    with warnings.catch_warnings(action="ignore"):  # Of unknown escapes in strings.
        return ast.literal_eval(text)


def _by_type(schema: JsonSchema) -> Iterator[JsonSchema]:
    """Splits a schema that has no reference or combinator. It may be changed."""
    if schema.pop("nullable", None):
        yield {"type": "null"}
    if "const" in schema:
        schema["enum"] = [schema.pop("const")]
    declared = schema.get("type", "object" if "properties" in schema else JSON_TYPES)
    types = declared if isinstance(declared, list | tuple) else [declared]
    if isinstance(values := schema.get("enum"), list):
        for type in dict.fromkeys(map(type_of, values)):
            if type in types or (type == "integer" and "number" in types):
                yield {"type": type, "enum": [value for value in values if type_of(value) == type]}
    else:
        yield from (schema | {"type": type} for type in (*JSON_TYPES, "integer") if type in types)


def _merge(schema: Any, other: JsonSchema) -> Any:
    """Both schemas at once. Where they set one keyword differently, the second wins."""
    if not isinstance(schema, dict):
        return other if schema is not False else False
    merged = schema | other
    if "properties" in schema and "properties" in other:
        merged["properties"] = properties_of(schema) | properties_of(other)
    if isinstance(schema.get("required"), list) and isinstance(other.get("required"), list):
        merged["required"] = schema["required"] + other["required"]
    return merged
