"""Structured output: translates a request's JSON Schema, regular expression or grammar into llguidance's form."""

import json
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from trireme.config.errors import RequestError
from trireme.config.limits import parse_json
from trireme.config.request import SamplingParams

JsonSchema = dict[str, Any]

_ANY_OBJECT = '{"type": "object"}'
# White space is fixed. If it were free, a model could write it for ever, even under a bounded schema.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}


def grammar_of(params: SamplingParams) -> str:
    """The grammar that the engine will compile, or "" if the answer is not constrained."""
    kind = params.guided_decoding_guide_type
    source = params.guided_decoding_guide
    if not kind and not source:
        return ""
    if not kind or (not source and kind != "json"):
        raise RequestError("guided_decoding_guide and guided_decoding_guide_type go together. Send both.")
    if params.ignore_eos or params.min_tokens:
        raise RequestError("A guide decides where its answer ends. Leave out ignore_eos and min_tokens.")
    try:
        return _translate(kind, source)
    except RequestError:
        raise
    except (ValueError, RecursionError) as error:
        raise RequestError(f"guided_decoding_guide is not a valid {kind}: {str(error)[:500]}") from None


def tighten_schema(schema: JsonSchema) -> JsonSchema:
    """A copy in which whatever lists `properties` is an object, and has no other properties.

    That is what authors mean. By the letter of JSON Schema a string would pass too, and so would endless further keys.
    """
    schema = deepcopy(schema)
    subschemas = list(_subschemas(schema))
    # Where schemas are merged, closing one would forbid the properties of the others.
    merges = any(map(_merges_schemas, subschemas))
    for subschema in subschemas:
        properties = subschema.get("properties")
        if not isinstance(properties, dict):
            continue
        subschema.setdefault("type", "object")
        required = subschema.get("required", [])
        lists_all_required = isinstance(required, list) and set(map(str, required)) <= properties.keys()
        if properties and lists_all_required and not merges:
            subschema.setdefault("additionalProperties", False)
    return {"x-guidance": _JSON_OPTIONS} | schema


def _translate(kind: str, source: str) -> str:
    import llguidance  # Not among transformers' dependencies, and only a request with a grammar needs it.

    if kind == "regex":
        # "d" limits \d to ASCII. In Rust's syntax it would match the digits of every script.
        return llguidance.grammar_from("lark", f"start: /{llguidance.regex_to_lark(source, 'd')}/")
    if kind not in ("json", "json_schema"):
        return llguidance.grammar_from("grammar", source)
    schema = parse_json("guided_decoding_guide", source or _ANY_OBJECT, example=_ANY_OBJECT)
    if not isinstance(schema, dict):
        raise RequestError(f"guided_decoding_guide must be a JSON Schema, such as {_ANY_OBJECT}.")
    return llguidance.LLMatcher.grammar_from_json_schema(json.dumps(tighten_schema(schema)))


def _merges_schemas(schema: JsonSchema) -> bool:
    return "allOf" in schema or ("properties" in schema and any(key in schema for key in ("$ref", "anyOf", "oneOf")))


def _subschemas(schema: Any) -> Iterator[JsonSchema]:
    """Yields a schema and all that are nested in it."""
    if isinstance(schema, list):
        for each in schema:
            yield from _subschemas(each)
    elif isinstance(schema, dict):
        yield schema
        for key, value in schema.items():
            if key in ("properties", "$defs", "definitions") and isinstance(value, dict):
                yield from _subschemas(list(value.values()))
            elif key in ("items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf"):
                yield from _subschemas(value)
