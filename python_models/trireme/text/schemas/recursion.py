"""Lets a recursive schema be merged with another, as when a subclass has `allOf` of a base that refers back to it.

llguidance cannot merge a definition that it is still reading. So each merge becomes a definition of its own, with
copies in place of its references.
"""

import json
from typing import Any

from trireme.text.schemas.keywords import COMBINATIONS, JsonSchema, as_list, refusal, subschemas

_MOST_COPIES = 200  # References that double at each level would otherwise never end.


def untangled(root: JsonSchema) -> JsonSchema:
    """Takes a rewritten schema, in which every reference is "#" or "#/$defs/NAME"."""
    if not any(map(_merges_reference, subschemas(root))):
        return root
    if "circular references" not in refusal(root | {"x-guidance": {"lenient": True}}):
        return root
    body = json.loads(json.dumps(root))  # No part of this copy is in two places.
    definitions = body.pop("$defs", {})
    targets = {"#": body} | {f"#/$defs/{name}": each for name, each in definitions.items()}
    tops = [each for each in targets.values() if isinstance(each, dict)]
    merges = [each for top in tops for each in subschemas(top) if _merges_reference(each)]
    for number, merge in enumerate(merges):
        if not any(merge is top for top in tops):
            name = f"merge@{number}"  # No other name has an @.
            definitions[name] = targets[f"#/$defs/{name}"] = dict(merge)
            merge.clear()
            merge["$ref"] = f"#/$defs/{name}"

    copies = 0

    def inlined(schema: Any) -> Any:
        nonlocal copies
        if not isinstance(schema, dict):
            return schema
        result: JsonSchema = {}
        for keyword, value in schema.items():
            if keyword == "$ref" and str(value) in targets and copies < _MOST_COPIES:
                copies += 1
                keyword, value = "allOf", [targets[value]]
            if keyword in COMBINATIONS:
                value = result.get(keyword, []) + [inlined(each) for each in as_list(value)]
            result[keyword] = value
        return result

    def resolved(schema: Any) -> Any:
        return inlined(schema) if isinstance(schema, dict) and _merges_reference(schema) else schema

    definitions = {name: resolved(each) for name, each in definitions.items()}
    return {**resolved(body), "$defs": definitions}


def _merges_reference(schema: JsonSchema) -> bool:
    has_siblings = len(schema.keys() - {"$defs"}) > 1 or len(as_list(schema.get("allOf"))) > 1
    return has_siblings and _refers(schema)


def _refers(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return False
    return "$ref" in schema or any(_refers(each) for key in COMBINATIONS for each in as_list(schema.get(key)))
