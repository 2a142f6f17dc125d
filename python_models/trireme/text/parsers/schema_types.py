"""The types that a tool's schema gives its arguments, and reading a value's text as one of them."""

import ast
import json
import warnings
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

from trireme.text.schemas import JsonSchema

JSON_TYPES = ("string", "number", "boolean", "null", "array", "object")
_MAX_DEPTH = 16  # Of references and unions within each other. A schema may refer to itself.
_MAX_BRANCHES = 256


def branches(schema: Any, root: JsonSchema) -> list[JsonSchema]:
    """A schema as the alternatives of a union. Each has one `type`, and no reference or combinator at its top."""
    return [branch for branch, _ in zip(_branches(schema, root, _MAX_DEPTH), range(_MAX_BRANCHES), strict=False)]


def argument_types(parameters: JsonSchema) -> dict[str, list[str]]:
    """The types that each argument may have."""
    types: dict[str, set[str]] = {}
    for branch in branches(parameters, parameters):
        for key, schema in properties_of(branch).items():
            types.setdefault(key, set()).update(each["type"] for each in branches(schema, parameters))
    return {key: sorted(names) for key, names in types.items()}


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
    return json.dumps(text, ensure_ascii=False)


def _python_literal(text: str) -> Any:
    """Many templates print past arguments with Python's str(), so their models write True, None and ['a']."""
    text = text.strip()
    if text not in ("True", "False", "None") and not text.startswith(("[", "{")):
        raise ValueError(text)
    with warnings.catch_warnings(action="ignore"):  # Of unknown escapes in strings.
        return ast.literal_eval(text)


def _branches(schema: Any, root: JsonSchema, depth: int) -> Iterator[JsonSchema]:
    if schema is False or not depth:
        return
    schema = dict(schema) if isinstance(schema, dict) else {}
    if isinstance(reference := schema.pop("$ref", None), str):
        yield from _branches(_merge(_resolve(reference, root), schema), root, depth - 1)
        return
    for keyword in ("anyOf", "oneOf"):
        if isinstance(choices := schema.pop(keyword, None), list):
            for choice in choices:
                yield from _branches(_merge(choice, schema), root, depth - 1)
            return
    if isinstance(parts := schema.pop("allOf", None), list) and parts:
        for first in _branches(parts[0], root, depth - 1):
            yield from _branches(_merge(first, schema | {"allOf": parts[1:]}), root, depth - 1)
        return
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
        yield from (schema | {"type": type} for type in types if type in (*JSON_TYPES, "integer"))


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


def _resolve(reference: str, root: JsonSchema) -> Any:
    """Follows a JSON pointer. One that leads nowhere allows any value."""
    target: Any = root
    try:
        for step in reference.removeprefix("#").split("/")[1:]:
            step = step.replace("~1", "/").replace("~0", "~")
            target = target[int(step) if isinstance(target, list) else step]
    except (LookupError, ValueError, TypeError):
        return {}
    return target
