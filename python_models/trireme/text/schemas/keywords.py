"""Where a JSON Schema holds other schemas, and what llguidance says of one."""

import json
from collections.abc import Iterator
from typing import Any

JsonSchema = dict[str, Any]

COMBINATIONS = ("allOf", "anyOf", "oneOf")
CONDITIONS = ("not", "if", "then", "else", "dependencies", "dependentRequired", "dependentSchemas")
REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")

_SCHEMAS_BY_NAME = {"properties", "patternProperties", "$defs", "definitions", "dependencies", "dependentSchemas"}
_SCHEMAS = {
    *COMBINATIONS,
    *("not", "if", "then", "else"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
}


def children(schema: JsonSchema) -> Iterator[JsonSchema]:
    """The schemas directly inside one. A property called "not", or an `enum` of objects, is no keyword."""
    for keyword, value in schema.items():
        if keyword in _SCHEMAS_BY_NAME and isinstance(value, dict):
            yield from (each for each in value.values() if isinstance(each, dict))
        elif keyword in _SCHEMAS:
            yield from (each for each in as_list(value) if isinstance(each, dict))


def subschemas(schema: JsonSchema) -> Iterator[JsonSchema]:
    """A schema and all that are nested in it."""
    yield schema
    for child in children(schema):
        yield from subschemas(child)


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def refusal(schema: JsonSchema) -> str:
    """Why llguidance would not compile a schema, or "" if it would."""
    import llguidance  # Not among transformers' dependencies, and only a request with a grammar needs it.

    grammar = json.dumps({"grammars": [{"json_schema": schema}]})
    failed, messages = llguidance.LLMatcher.validate_grammar_with_warnings(grammar)
    return messages[0] if failed else ""


def is_beyond_llguidance(schema: JsonSchema) -> bool:
    """Whether llguidance refuses a schema for any reason but that no value satisfies it."""
    cause = refusal(schema)
    return bool(cause) and "Unsatisfiable" not in cause
