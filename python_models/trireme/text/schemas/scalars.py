"""The keywords of strings and numbers, as far as llguidance can enforce them."""

import re
from decimal import Decimal
from typing import Any

from trireme.text.schemas import formats
from trireme.text.schemas.keywords import JsonSchema, is_beyond_llguidance, is_number, refusal
from trireme.text.schemas.patterns import PYDANTIC_DECIMAL, Patterns

_LARGEST_COUNT = 100_000  # No answer is so long, and llguidance's work grows with some counts.
_LARGEST_BOUND = 10**17  # llguidance computes bounds in 64-bit integers.
_LARGEST_INTEGER = 2**63 - 1024  # The largest of those that a float holds too.
_SMALLEST_BOUND = 1e-30  # It nests a group for each digit.
# It has a state for each remainder of a multipleOf, and between two bounds it searches them at each token.
_MOST_REMAINDERS = 100_000
_MOST_BOUNDED_REMAINDERS = 5000
_HTTP_URL_LENGTH = 2083  # This maxLength is all that tells pydantic's HttpUrl from any other URI.


def counts(schema: JsonSchema, of: str) -> JsonSchema:
    """minLength and maxLength, or their like for "Items" and "Properties"."""
    result = {}
    for keyword in (f"min{of}", f"max{of}"):
        count = schema.get(keyword)
        if isinstance(count, float) and count.is_integer():
            count = int(count)
        if count is not None and not (keyword == f"max{of}" and is_number(count) and count > _LARGEST_COUNT):
            result[keyword] = count
    return result


def string_keywords(schema: JsonSchema, patterns: Patterns) -> JsonSchema:
    lengths = counts(schema, "Length")
    pattern = schema.get("pattern")
    if pattern is None:
        return _joined(_format(schema)) | lengths
    if not isinstance(pattern, str):
        return {"pattern": pattern}
    rules = [{"pattern": each} for each in patterns.all_of(pattern)]
    both = rules + _format(schema)
    if len(both) > len(rules) and not refusal({"type": "string"} | _joined(both) | lengths):
        return _joined(both) | lengths
    # llguidance gives up on an intersection when it cannot soon find a string in it.
    attempts = [_joined(rules) | lengths, rules[0] | lengths] if lengths or len(rules) > 1 else []
    return next((each for each in attempts if not is_beyond_llguidance({"type": "string"} | each)), rules[0])


def number_keywords(schema: JsonSchema) -> JsonSchema:
    result = {}
    for inclusive, exclusive, sign in (("minimum", "exclusiveMinimum", -1), ("maximum", "exclusiveMaximum", 1)):
        bounds = {keyword: schema[keyword] for keyword in (inclusive, exclusive) if keyword in schema}
        if isinstance(bounds.get(exclusive), bool) and bounds.pop(exclusive) and bounds:  # Draft 4 and OpenAPI 3.0.
            bounds = {exclusive: bounds[inclusive]}
        for keyword, bound in bounds.items():
            if not is_number(bound) or not bound or _SMALLEST_BOUND <= abs(bound) <= _LARGEST_BOUND:
                result[keyword] = bound
            elif abs(bound) < _SMALLEST_BOUND:
                result[exclusive if bound * sign < 0 else inclusive] = 0
            elif bound * sign < 0:
                result[keyword] = -sign * _LARGEST_BOUND
            elif schema.get("type") == "integer" and abs(bound) <= 2**64:
                result[keyword] = sign * min(abs(bound), _LARGEST_INTEGER)
    if "multipleOf" in schema and not _is_too_fine(schema["multipleOf"], bounded=len(result) > 1):
        result["multipleOf"] = schema["multipleOf"]
    return result


def decimal_options(options: Any) -> Any:
    """Mends the `anyOf` of pydantic's Decimal, whose number has only the bounds, and its string only the digits."""
    # Any bound also rules out an exponent, with which a number could be infinite.
    digits: JsonSchema = {"minimum": -_LARGEST_BOUND}
    match options:
        case [{"type": "number"} as number, {"format": "fraction" | "decimal"} as text, *rest]:
            return [digits | number, text, *rest]
        case [{"type": "number"} as number, {"pattern": str(pattern)} as text, *rest]:
            if not pattern.startswith(PYDANTIC_DECIMAL):
                return options
        case _:
            return options
    if whole := re.search(r"\(\?:\\d\{0,(\d\d?)\}", pattern):
        digits = {"exclusiveMinimum": -(10 ** int(whole[1])), "exclusiveMaximum": 10 ** int(whole[1])}
    if places := re.search(r"\\d\{0,(\d)\}0\*", pattern):
        digits["multipleOf"] = 10 ** -int(places[1])
    if len(number) > 1:
        return [number | {"allOf": [digits]}, *rest]
    return [text, *rest] if whole and not places else [number | digits, text, *rest]


def _is_too_fine(step: Any, bounded: bool) -> bool:
    if not is_number(step) or step <= 0:
        return False
    remainders = int(f"{Decimal(str(step)).normalize():f}".replace(".", ""))
    if remainders > (_MOST_BOUNDED_REMAINDERS if bounded else _MOST_REMAINDERS):
        return True
    return step < 1e-9 or is_beyond_llguidance({"type": "number", "multipleOf": step})


def _format(schema: JsonSchema) -> list[JsonSchema]:
    name = schema.get("format", "base64" if schema.get("contentEncoding") == "base64" else "")
    if name == "uri" and schema.get("maxLength") == _HTTP_URL_LENGTH:
        name = "http-url"
    if not isinstance(name, str) or name in formats.BUILT_IN:
        return [{"format": name}]
    if name not in formats.PATTERNS or "enum" in schema or "const" in schema:
        return []
    # Next to a pattern, these say what the author allows, and ours would only narrow it.
    if "pattern" in schema and name in ("base64", "base64url", "decimal", "duration"):
        return []
    return [{"pattern": formats.PATTERNS[name]}]


def _joined(rules: list[JsonSchema]) -> JsonSchema:
    if len(rules) > 1:
        return rules[0] | {"allOf": rules[1:]}
    return rules[0] if rules else {}
