"""Writes `not` in terms that llguidance knows."""

from itertools import pairwise
from typing import Any

from trireme.text.schemas.keywords import CONDITIONS, REFERENCES, JsonSchema, as_list, is_number
from trireme.text.schemas.patterns import Patterns, one_of_these

_TYPES = ("null", "boolean", "number", "string", "array", "object")
_BOUNDS = {"minimum": "exclusiveMaximum", "maximum": "exclusiveMinimum"}
_BOUNDS |= {opposite: bound for bound, opposite in _BOUNDS.items()}
_COUNTED = {"Length": "string", "Items": "array", "Properties": "object"}
_CANNOT_BE_NEGATED = {
    *CONDITIONS,
    *REFERENCES,
    *("oneOf", "multipleOf", "format", "nullable"),
    *("items", "prefixItems", "contains", "uniqueItems", "unevaluatedItems"),
    *("additionalProperties", "patternProperties", "propertyNames", "unevaluatedProperties"),
}


class NoNegationError(Exception):
    """What a schema refuses cannot be written as a schema."""


def negation(schema: Any, patterns: Patterns) -> JsonSchema | bool:
    """A schema of the values that `schema` refuses: those that break any one of its keywords."""
    if isinstance(schema, bool):
        return not schema
    if not isinstance(schema, dict):
        raise NoNegationError
    options = [option for keyword, value in schema.items() for option in _breaches(keyword, value, patterns)]
    return {"anyOf": options} if options else False


def _breaches(keyword: str, value: Any, patterns: Patterns) -> list[Any]:
    match keyword, value:
        case "not", _:
            return [value]
        case "type", _ if all(name in _TYPES for name in as_list(value)):
            return [{"type": name} for name in _TYPES if name not in as_list(value)]
        case "const", _:
            return _other_values([value], patterns)
        case "enum", list():
            return _other_values(value, patterns)
        case "required", list():
            return [{"type": "object", "properties": {str(name): False}} for name in value]
        case "properties", dict():
            return [
                {"type": "object", "properties": {name: negation(inner, patterns)}, "required": [name]}
                for name, inner in value.items()
            ]
        case "anyOf", list():
            return [{"allOf": [negation(inner, patterns) for inner in value]}]
        case "allOf", list():
            return [negation(inner, patterns) for inner in value]
        case "pattern", str():
            return [_unmatched(value, patterns)]
        case _ if keyword in _BOUNDS and is_number(value):
            return [{"type": "number", _BOUNDS[keyword]: value}]
        case _, int() if keyword[:3] == "max" and keyword[3:] in _COUNTED:
            return [{"type": _COUNTED[keyword[3:]], f"min{keyword[3:]}": value + 1}]
        case _, int() if keyword[:3] == "min" and keyword[3:] in _COUNTED:
            return [{"type": _COUNTED[keyword[3:]], f"max{keyword[3:]}": value - 1}] if value else []
        case _ if keyword in _CANNOT_BE_NEGATED or keyword in _BOUNDS or keyword == "type":
            raise NoNegationError
    return []  # An annotation.


def _unmatched(pattern: str, patterns: Patterns) -> JsonSchema:
    complement = patterns.complement(pattern)
    if complement is None:
        raise NoNegationError
    return {"type": "string", "pattern": complement}


def _other_values(values: list[Any], patterns: Patterns) -> list[JsonSchema]:
    if any(isinstance(value, dict | list) for value in values):
        raise NoNegationError
    texts = [value for value in values if isinstance(value, str)]
    options = [_unmatched(one_of_these(texts), patterns) if texts else {"type": "string"}]
    options += [{"const": each} for each in (None, True, False) if not any(each is value for value in values)]
    for low, high in pairwise([None, *sorted(filter(is_number, values)), None]):
        bounds = {"exclusiveMinimum": low, "exclusiveMaximum": high}
        options.append({"type": "number"} | {bound: value for bound, value in bounds.items() if value is not None})
    return [*options, {"type": ["array", "object"]}]
