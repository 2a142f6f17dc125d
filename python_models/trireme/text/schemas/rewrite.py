"""Copies a schema, keyword by keyword, into the part of JSON Schema 2020-12 that llguidance enforces.

Nothing here refuses a schema. What is malformed or unsatisfiable is passed on, and llguidance names the cause.
"""

import re
from contextlib import suppress
from typing import Any

from trireme.text.schemas.formats import KEY_PATTERNS
from trireme.text.schemas.keywords import (
    COMBINATIONS,
    CONDITIONS,
    REFERENCES,
    JsonSchema,
    as_list,
    is_beyond_llguidance,
    subschemas,
)
from trireme.text.schemas.negation import NoNegationError, negation
from trireme.text.schemas.patterns import Patterns
from trireme.text.schemas.recursion import untangled
from trireme.text.schemas.references import References, reference_in
from trireme.text.schemas.scalars import counts, decimal_options, number_keywords, string_keywords

# White space is fixed. If it were free, a model could write it for ever, even under a bounded schema.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}
# Otherwise a model that begins to write é as \u00e9 could only finish with a control character.
_JSON_OPTIONS["json_allow_general_unicode_escapes"] = True
# Tools that are described by hand often have Python's names for types.
_TYPE_NAMES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean", "none": "null"}
_TYPE_NAMES |= {"list": "array", "tuple": "array", "dict": "object"}
_MOST_OPTIONAL_COUNTED = 50  # llguidance counts optional properties with a rule for each pair of them.


def enforceable(schema: JsonSchema) -> JsonSchema:
    """A copy that llguidance can compile, with its options under "x-guidance".

    What a grammar cannot enforce is left out, and so are annotations. Each $ref is "#" or "#/$defs/NAME".

    Whatever lists `properties` is an object, and has no other properties. That is what authors mean. By the letter of
    JSON Schema a string would pass too, and so would endless further keys.
    """
    references, patterns = References(schema), Patterns()
    rewriter = _Rewriter(references, patterns, with_conditions=True)
    result = rewriter.root()
    # llguidance multiplies conditions out, so a dozen of them can be too many.
    if rewriter.met_conditions and is_beyond_llguidance(result):
        return _Rewriter(references, patterns, with_conditions=False).root()
    return result


class _Rewriter:
    def __init__(self, references: References, patterns: Patterns, with_conditions: bool) -> None:
        self.met_conditions = False
        self._references = references
        self._patterns = patterns
        self._with_conditions = with_conditions
        self._root = references.schemas[0]
        # Where schemas are merged, closing one would forbid the properties of the others.
        self._closes = not any(map(_merges_objects, references.schemas))
        self._names: dict[int, str] = {}
        self._definitions: dict[str, Any] = {}
        self._unwritten: list[str] = []

    def root(self) -> JsonSchema:
        result = self._schema(self._root)
        for name in self._unwritten:  # A loop, because a chain of references can be longer than the stack is deep.
            self._definitions[name] = self._schema(self._definitions[name])
        options = self._root.get("x-guidance", _JSON_OPTIONS)
        # Counts of properties that meet optional ones only through allOf or $ref are then ignored, not refused.
        if isinstance(options, dict):
            options = {"lenient": True} | options
        body: JsonSchema = result or ({"anyOf": [False]} if result is False else {})
        if self._definitions:
            body["$defs"] = self._definitions
        # llguidance moves the last keyword to where the options were, which would reorder merged properties.
        return untangled(body) | {"x-guidance": options}

    def _schema(self, schema: Any, partial: bool = False) -> Any:
        """A `partial` schema, such as a `then`, speaks of only some properties, and is taken by the letter."""
        if not isinstance(schema, dict):
            return schema
        given = {keyword: value for keyword, value in schema.items() if value is not None or keyword == "const"}
        if given.get("not") in ({}, True):
            return False
        if "anyOf" in given:
            given["anyOf"] = decimal_options(given["anyOf"])
        result = _type(given, partial) | number_keywords(given) | self._array(given, partial)
        result |= self._object(given, partial)
        result |= {keyword: given[keyword] for keyword in ("const", "enum") if keyword in given}
        for keyword in filter(given.__contains__, COMBINATIONS):
            result[keyword] = self._each(given[keyword], partial)
        if reference_in(given) is not None:
            result["$ref"] = self._reference(schema)
        strings = string_keywords(given, self._patterns)
        further = strings.pop("allOf", []) + self._each(self._conditions(given), partial=True)
        # The order of these keywords decides that of merged properties.
        places = {keyword: place for place, keyword in enumerate(given)}
        result = dict(sorted((result | strings).items(), key=lambda item: places.get(item[0], len(places))))
        if further and "allOf" in result:
            result["allOf"] = as_list(result["allOf"]) + further
        elif further:
            result["allOf"] = further
        return {"anyOf": [result, {"type": "null"}]} if given.get("nullable") is True else result

    def _each(self, schemas: Any, partial: bool) -> Any:
        return [self._schema(each, partial) for each in schemas] if isinstance(schemas, list) else schemas

    def _reference(self, schema: JsonSchema) -> Any:
        target = self._references.target(schema)
        if target is None:
            return reference_in(schema)
        if target is self._root:
            return "#"
        if id(target) not in self._names:
            name = re.sub(r"[^a-zA-Z0-9_.-]", "", reference_in(schema).rpartition("/")[2])
            while not name or name in self._definitions:
                name += f"_{len(self._names)}"
            self._names[id(target)] = name
            self._definitions[name] = target
            self._unwritten.append(name)
        return f"#/$defs/{self._names[id(target)]}"

    def _followed(self, schema: Any) -> Any:
        """What a schema points to, if it is a reference."""
        target = self._references.target(schema) if isinstance(schema, dict) else None
        return schema if target is None else target

    def _array(self, schema: JsonSchema, partial: bool) -> JsonSchema:
        result = counts(schema, "Items")
        first, rest = schema.get("prefixItems"), schema.get("items")
        if isinstance(rest, list):  # A tuple, as drafts before 2020 write it.
            first, rest = rest, schema.get("additionalItems")
        if rest is None and not _combines(schema):
            rest = schema.get("unevaluatedItems")
        if first is not None:
            result["prefixItems"] = self._each(first, partial)
        if rest is not None:
            result["items"] = self._schema(rest, partial)
        return result

    def _object(self, schema: JsonSchema, partial: bool) -> JsonSchema:
        properties = schema.get("properties", {})
        patterned = schema.get("patternProperties", {})
        required = _required(schema)
        if not (isinstance(properties, dict) and isinstance(patterned, dict) and _are_names(required)):
            return {key: schema[key] for key in ("properties", "patternProperties", "required") if key in schema}
        others = schema.get("additionalProperties", None if _combines(schema) else schema.get("unevaluatedProperties"))
        lists_all_keys = (properties and set(required) <= properties.keys()) or (patterned and not required)
        if others is None and lists_all_keys and self._closes and not partial:
            others = False
        others = self._schema(others, partial)
        properties = {name: self._schema(inner, partial) for name, inner in properties.items()}
        patterned = self._disjoint({pattern: self._schema(inner, partial) for pattern, inner in patterned.items()})

        keys = self._followed(schema.get("propertyNames"))
        if isinstance(keys, dict) and others is not False and not patterned:
            value = True if others is None else others
            names = [keys["const"]] if "const" in keys else keys.get("enum")
            if isinstance(names, list):
                properties |= {str(name): value for name in names if str(name) not in properties}
                others = False
            elif pattern := self._key_pattern(keys):
                properties |= {name: value for name in required if name not in properties}
                patterned, others = {pattern: value}, False

        result: JsonSchema = {"properties": properties} if properties or "properties" in schema else {}
        result |= {"patternProperties": patterned} if patterned else {}
        result |= {"required": required} if required else {}
        result |= {} if others is None else {"additionalProperties": others}
        return result | _property_counts(counts(schema, "Properties"), result)

    def _key_pattern(self, keys: JsonSchema) -> str | None:
        rules = [keys.get("pattern") or KEY_PATTERNS.get(str(keys.get("format")))]
        if lengths := counts(keys, "Length"):
            rules.append(rf"^[\s\S]{{{lengths.get('minLength', 0)},{lengths.get('maxLength', '')}}}$")
        patterns = [rule for rule in rules if isinstance(rule, str)]
        return self._patterns.intersection(patterns) if patterns else None

    def _disjoint(self, patterned: JsonSchema) -> JsonSchema:
        """llguidance wants no key to match two patterns. If one could, any of the keys may have any of the values."""
        patterned = {self._patterns.intersection([pattern]): inner for pattern, inner in patterned.items()}
        if len(patterned) > 1 and is_beyond_llguidance({"patternProperties": dict.fromkeys(patterned, True)}):
            either = "|".join(f"(?:{pattern})" for pattern in patterned)
            return {self._patterns.intersection([either]): {"anyOf": list(patterned.values())}}
        return patterned

    def _conditions(self, schema: JsonSchema) -> list[Any]:
        """`not`, `if` and dependencies between properties, as schemas that must also hold."""
        if not self._with_conditions or not any(keyword in schema for keyword in CONDITIONS):
            return []
        self.met_conditions = True
        result: list[Any] = []
        if "not" in schema:
            with suppress(NoNegationError):
                result.append(negation(self._followed(schema["not"]), self._patterns))
        if "if" in schema:
            result.append(self._either(schema["if"], schema.get("then", True), schema.get("else", True)))
        for name, needs in _dependencies(schema):
            result.append(self._either({"type": "object", "required": [name]}, needs, True))
        return result

    def _either(self, condition: Any, then: Any, otherwise: Any) -> JsonSchema:
        with suppress(NoNegationError):
            otherwise = {"allOf": [negation(self._followed(condition), self._patterns), otherwise]}
        return {"anyOf": [{"allOf": [condition, then]}, otherwise]}


def _type(schema: JsonSchema, partial: bool) -> JsonSchema:
    if "type" not in schema:
        return {"type": "object"} if isinstance(schema.get("properties"), dict) and not partial else {}
    names = ["null" if name is None else name for name in as_list(schema["type"])]
    names = [_TYPE_NAMES.get(name.lower(), name.lower()) if isinstance(name, str) else name for name in names]
    if "any" in names:
        return {}
    return {"type": names if isinstance(schema["type"], list) else names[0]}


def _required(schema: JsonSchema) -> Any:
    """The required names. Draft 3, and many a person, write `"required": true` in the property itself."""
    required, properties = schema.get("required", []), schema.get("properties")
    if isinstance(required, bool):
        required = []
    if not isinstance(required, list) or not isinstance(properties, dict):
        return required
    marked = [name for name, inner in properties.items() if isinstance(inner, dict) and inner.get("required") is True]
    return required + marked


def _are_names(names: Any) -> bool:
    return isinstance(names, list) and all(isinstance(name, str) for name in names)


def _property_counts(limits: JsonSchema, schema: JsonSchema) -> JsonSchema:
    """Among optional properties, llguidance can enforce "at least one" and "at most one", and no other count."""
    required = set(schema.get("required", ()))
    optional = schema.get("properties", {}).keys() - required
    if not optional or not all(isinstance(limit, int) for limit in limits.values()):
        return limits
    is_closed = schema.get("additionalProperties") is False and "patternProperties" not in schema
    if not is_closed or len(optional) > _MOST_OPTIONAL_COUNTED:
        return {}
    one_more = len(required) + 1
    result = {"minProperties": one_more} if limits.get("minProperties", 0) >= one_more else {}
    return result | ({"maxProperties": one_more} if limits.get("maxProperties", one_more + 1) <= one_more else {})


def _dependencies(schema: JsonSchema) -> list[tuple[str, Any]]:
    """For a property, the schema that its object must satisfy when it is there."""
    tables = [schema.get(keyword) for keyword in ("dependencies", "dependentRequired", "dependentSchemas")]
    pairs = [pair for table in tables if isinstance(table, dict) for pair in table.items()]
    return [(name, {"required": needs} if isinstance(needs, list) else needs) for name, needs in pairs]


def _combines(schema: JsonSchema) -> bool:
    return any(keyword in schema for keyword in (*COMBINATIONS, *REFERENCES, "if"))


def _merges_objects(schema: JsonSchema) -> bool:
    """Whether the properties of one object may be listed in several places."""
    properties = schema.get("properties")
    if properties is not None and any(keyword in schema for keyword in ("anyOf", "oneOf", *REFERENCES)):
        return True
    members = [each for each in as_list(schema.get("allOf")) if isinstance(each, dict)]
    sources = [each for each in members if any(map(_may_name_properties, subschemas(each)))]
    if len(sources) + any(key in schema for key in ("properties", "required", "anyOf", "oneOf", *REFERENCES)) > 1:
        return True
    branches = [schema.get(keyword) for keyword in ("if", "then", "else")]
    branches += [needs for _, needs in _dependencies(schema)]
    listed = properties if isinstance(properties, dict) else {}
    for inner in (inner for branch in branches if isinstance(branch, dict) for inner in subschemas(branch)):
        names = [
            name for key in ("properties", "required") if isinstance(inner.get(key), dict | list) for name in inner[key]
        ]
        if reference_in(inner) is not None or any(str(name) not in listed for name in names):
            return True
    return False


def _may_name_properties(schema: JsonSchema) -> bool:
    return any(keyword in schema for keyword in ("properties", "patternProperties", "required", *REFERENCES))
