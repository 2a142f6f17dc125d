"""Turns a request's guide into the grammar that the engine compiles."""

import json
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from trireme.config.errors import RequestError
from trireme.config.limits import parse_json
from trireme.config.request import SamplingParams

# With free white space a model could go on for ever, even under a bounded schema.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}


def grammar_of(fields: SamplingParams) -> str:
    kind, guide = fields.guided_decoding_guide_type, fields.guided_decoding_guide
    if not kind and not guide:
        return ""
    if not kind or (not guide and kind != "json"):
        raise RequestError("guided_decoding_guide and guided_decoding_guide_type go together. Send both.")
    if fields.ignore_eos or fields.min_tokens:
        raise RequestError("A guide decides where its answer ends. Leave out ignore_eos and min_tokens.")
    import llguidance

    try:
        if kind == "regex":  # Rust's \d would allow the digits of every script.
            return llguidance.grammar_from("lark", f"start: /{llguidance.regex_to_lark(guide, 'd')}/")
        if kind not in ("json", "json_schema"):
            return llguidance.grammar_from("grammar", guide)
        schema = parse_json("guided_decoding_guide", guide or '{"type": "object"}', '{"type": "object"}')
        if not isinstance(schema, dict):
            raise RequestError('guided_decoding_guide must be a JSON Schema, such as {"type": "object"}.')
        return llguidance.LLMatcher.grammar_from_json_schema(json.dumps(as_meant(schema)))
    except RequestError:
        raise
    except (ValueError, RecursionError) as error:
        raise RequestError(f"guided_decoding_guide is not a valid {kind}: {str(error)[:500]}") from None


def as_meant(schema: dict[str, Any]) -> dict[str, Any]:
    """Who lists properties means an object, with no others. Strictly, a string would pass too, or endless keys."""
    schema = deepcopy(schema)
    parts = list(_parts(schema))
    merging = any("allOf" in p or ("properties" in p and p.keys() & {"$ref", "anyOf", "oneOf"}) for p in parts)
    for part in parts:
        if isinstance(names := part.get("properties"), dict):
            part.setdefault("type", "object")
            required = part.get("required", [])
            if names and not merging and isinstance(required, list) and {*map(str, required)} <= names.keys():
                part.setdefault("additionalProperties", False)
    return {"x-guidance": _JSON_OPTIONS} | schema


def _parts(schema: Any) -> Iterator[dict[str, Any]]:
    """A schema, and all those in it."""
    if isinstance(schema, list):
        for each in schema:
            yield from _parts(each)
    elif isinstance(schema, dict):
        yield schema
        for key, value in schema.items():
            if key in ("properties", "$defs", "definitions") and isinstance(value, dict):
                yield from _parts([*value.values()])
            elif key in ("items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf"):
                yield from _parts(value)
