"""Rewrites a JSON Schema into one that llguidance can enforce."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

JsonSchema = dict[str, Any]

# White space is fixed. If it were free, a model could write it for ever, even under a bounded schema.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}


def enforceable(schema: JsonSchema) -> JsonSchema:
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
