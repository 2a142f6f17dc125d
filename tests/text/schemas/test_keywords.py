"""Schemas as zod, OpenAPI and people write them."""

import json
import random
import socket
from contextlib import suppress
from copy import deepcopy

import jsonschema
import pytest

from tests.support.walks import allowed, answers, compiler, request_for
from trireme.config.errors import RequestError
from trireme.text.schemas import enforceable

FLAG = {"type": "boolean"}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
LETTER = {"type": "string", "pattern": "^[a-c]$"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}


def record(required="", **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def ref(pointer):
    return {"$ref": f"#/{pointer}"}


def cases(*rows):
    return pytest.mark.parametrize(("schema", "values"), rows, ids=lambda value: json.dumps(value)[:40])


KIND_A = {"properties": {"k": {"const": "a"}}}
A_AND_B = [{}, {"a": True}, {"b": True}, {"a": True, "b": True}]
BASE = record("a", a=FLAG, next=ref("$defs/sub"))


@cases(
    (
        DRAFT_7 | {"type": "array", "items": [FLAG, DIGIT], "additionalItems": LETTER},
        [[True, 1, "a"], [1], [True, 1, 1]],
    ),
    (DRAFT_7 | record("a", a=ref("definitions/d")) | {"definitions": {"d": DIGIT}}, [{"a": 1}, {"a": 10}]),
    (DRAFT_4 | DIGIT | {"exclusiveMinimum": True, "exclusiveMaximum": False}, [0, 1, 9]),
    (record("ab", a=record("x", x=DIGIT), b=ref("properties/a/properties/x")), [{"a": {"x": 1}, "b": 2}]),
    (
        record(a=ref("components/a~1b%20c")) | {"components": {"a/b c": LETTER | {"format": "odd"}}},
        [{"a": "a"}, {"a": 1}],
    ),
    (record(a={"$ref": "#digit"}) | {"$defs": {"d": DIGIT | {"$anchor": "digit"}}}, [{"a": 1}, {"a": "a"}]),
    (
        {"$id": "urn:a", "$ref": "urn:b", "$defs": {"b": {"$id": "urn:b", "$defs": {"c": FLAG}} | ref("$defs/c")}},
        [True, 1],
    ),
    (record(a={"$dynamicRef": "#node"}) | {"$dynamicAnchor": "node"}, [{"a": {"a": {}}}, {"a": 1}]),
    (record(a={"$ref": "#", "type": "object"}), [{"a": {"a": {}}}, {"a": 1}]),
    (
        ref("$defs/base") | {"$defs": {"base": BASE, "sub": {"allOf": [ref("$defs/base"), record("b", b=FLAG)]}}},
        [{"a": True, "next": {"a": True, "b": True}}, {"a": True, "next": {"a": True}}],
    ),
    ({"anyOf": [{"not": {}}, FLAG]}, [True, 1]),
    (record(a={"not": {}}, b=FLAG), A_AND_B),
    (record(a=FLAG, b=FLAG) | {"not": {"required": ["a", "b"]}}, A_AND_B),
    (record(a=FLAG, b=FLAG) | {"dependentRequired": {"a": ["b"]}}, A_AND_B),
    (DRAFT_7 | record(a=FLAG) | {"dependencies": {"a": record("b", b=FLAG)}}, A_AND_B),
    (record(a=FLAG, b=FLAG) | {"minProperties": 1, "maxProperties": 1}, A_AND_B),
    (record(a=FLAG, b=FLAG) | {"minProperties": 1, "maxProperties": 5}, A_AND_B),
    (LETTER | {"not": {"enum": ["a", "b"]}}, ["a", "c"]),
    (LETTER | {"not": {"pattern": "b"}}, ["a", "b"]),
    (DIGIT | {"not": {"enum": [3, 5]}}, [2, 3, 4, 5, 6]),
    (DIGIT | {"not": {"minimum": 2, "maximum": 7}}, [1, 2, 7, 8]),
    ({"type": ["boolean", "null"], "not": {"type": "null"}}, [True, None]),
    (
        record("k", k=LETTER, n=DIGIT)
        | {"if": KIND_A, "then": {"required": ["n"]}, "else": {"properties": {"n": False}}},
        [{"k": "a"}, {"k": "a", "n": 1}, {"k": "b"}, {"k": "b", "n": 1}],
    ),
    (
        record("k", k=LETTER) | {"if": KIND_A, "then": record("n", n=DIGIT)},
        [{"k": "a"}, {"k": "a", "n": 1}, {"k": "b"}],
    ),
    ({"type": "object", "propertyNames": LETTER, "additionalProperties": FLAG}, [{"b": True}, {"d": True}, {"a": 1}]),
    (
        {"type": "object", "propertyNames": {"pattern": "^(?!_)[_a]+$", "maxLength": 2}},
        [{"a_": 1}, {"_": 1}, {"aaa": 1}],
    ),
    ({"type": "object", "propertyNames": {"enum": ["a", "b"]}, "required": ["a"]}, [*A_AND_B, {"a": 1, "c": 1}]),
    ({"type": "object", "patternProperties": {"^a": FLAG, "b$": FLAG}}, [{"ab": True}, {"ab": 1}]),
    ({"type": "array", "prefixItems": [FLAG], "unevaluatedItems": False}, [[True], [True, True]]),
    ({"type": "string", "allOf": [{"pattern": "^a"}, {"pattern": r"\d"}], "maxLength": 3.0}, ["a1", "ab", "a111"]),
    ({"type": "string", "format": "date", "pattern": r"^\d\d/\d\d$"}, ["31/12", "2024-12-31"]),
    ({"type": "integer", "minimum": -(2**53) + 1, "maximum": 2**53 - 1}, [2**53 - 1, 2**53]),
    ({"enum": [{"not": {}, "format": "path"}]}, [{"not": {}, "format": "path"}, {}]),
)
def test_what_is_enforced_agrees_with_jsonschema(schema, values):
    before = deepcopy(schema)
    enforceable(schema)
    assert schema == before
    validator = jsonschema.validators.validator_for(schema)(schema)
    assert allowed(schema, values) == [value for value in values if validator.is_valid(value)]
    for answer in answers(schema, 15):
        validator.validate(json.loads(answer))


MANY_CONDITIONS = [{"if": {"required": [f"a{n}"]}, "then": {"required": [f"b{n}"]}} for n in range(20)]


@cases(
    ({"type": "array", "items": DIGIT, "uniqueItems": True}, ([1, 1], [10])),
    ({"type": "array", "items": DIGIT, "contains": {"const": 3}}, ([1], [10])),
    ({"type": "string", "format": "colour"}, ("red", 1)),
    ({"type": "number", "multipleOf": 1 / 3, "maximum": 1}, (0.5, 2)),
    ({"type": "integer", "multipleOf": 2**31}, (1, 0.5)),
    ({"type": "number", "minimum": -3.4e38, "maximum": 3.4e38}, (1e39, "a")),
    (DIGIT | {"not": {"multipleOf": 2}}, (2, 10)),
    (record(a=FLAG, b=FLAG, c=FLAG) | {"minProperties": 2}, ({"a": True}, {})),
    ({"type": "object", "allOf": MANY_CONDITIONS}, ({"a0": 1}, [])),
    # These are read as their authors mean them.
    ({"type": "string", "enum": ["a"], "nullable": True}, (None, "b")),
    (record(a={"allOf": [{"$ref": "#"}], "nullable": True}), ({"a": {"a": None}}, {"b": 1})),
    (record(a=record(x=FLAG) | {"nullable": True}, b=ref("properties/a/properties/x")), ({"b": True}, {"b": None})),
    ({"type": "OBJECT", "properties": {"a": {"type": "int", "enum": None}}, "required": None}, ({"a": 1}, {"a": 0.5})),
    ({"properties": {"a": FLAG | {"required": True}}}, ({"a": True}, {})),
    ({"type": "string", "format": "date"}, ("2000-02-29", "1900-02-29")),
    ({"type": "string", "format": "email"}, ("o'neil+a@mail.example.org", "a@b")),
    ({"$schema": "https://example.org/mine", "type": "boolean"}, (True, 1)),
)
def test_what_is_relaxed_keeps_the_rest(schema, values):
    assert allowed(schema, values) == [values[0]]


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": 3}, "type must be a string"),
        ({"not": {}}, "Unsatisfiable"),
        (record("a", a={"not": {}}), "required property 'a' is unsatisfiable"),
        (FLAG | {"not": FLAG}, "Unsatisfiable"),
        ({"type": "string", "pattern": "(?=a"}, "regex parse error"),
        ({"type": "string", "pattern": 3}, "Expected string for 'pattern'"),
        ({"type": "string", "maxLength": "3"}, "Expected positive integer for 'maxLength'"),
        ({"type": "number", "minimum": "3"}, "'minimum'"),
        ({"properties": []}, "properties must be an object"),
        ({"properties": {"a": "string"}}, "schema must be an object or boolean"),
        ({"type": "object", "required": "a"}, "Expected array for 'required'"),
        ({"anyOf": {}}, "anyOf must be an array"),
        (ref("$defs/missing"), "/$defs/missing"),
    ],
    ids=str,
)
def test_a_wrong_schema_is_refused_with_the_cause(schema, cause):
    with pytest.raises(RequestError) as refused:
        answers(schema, 1)
    assert cause in str(refused.value)


def test_a_reference_to_elsewhere_is_not_fetched():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        with pytest.raises(RequestError, match=r"ship\.json"):
            answers(record(a={"$ref": f"http://127.0.0.1:{listener.getsockname()[1]}/ship.json"}), 1)
        with pytest.raises(BlockingIOError):
            listener.accept()


KEYWORDS = [
    *("type", "enum", "const", "nullable", "$ref", "$id", "$anchor", "$defs", "x-guidance"),
    *("properties", "patternProperties", "additionalProperties", "propertyNames", "required", "minProperties"),
    *("not", "if", "then", "else", "allOf", "anyOf", "oneOf", "dependencies", "dependentRequired"),
    *("items", "prefixItems", "pattern", "format", "minLength", "minimum", "exclusiveMaximum", "multipleOf"),
]


def jumble(chance, depth):
    if not depth or chance.random() < 0.3:
        return chance.choice(
            [None, True, False, 0, -1, 2.5, 10**400, "", "#", "#/not", "//[", "object", "(?=a", [], {}]
        )
    if chance.random() < 0.2:
        return [jumble(chance, depth - 1) for _ in range(2)]
    return {keyword: jumble(chance, depth - 1) for keyword in chance.sample(KEYWORDS, 4)}


def test_a_jumble_of_keywords_compiles_or_is_a_request_error():
    chance, compiled = random.Random(0), 0
    for _ in range(1000):
        with suppress(RequestError):
            compiler().compile(request_for(jumble(chance, 3)), [])
            compiled += 1
    assert 0 < compiled < 1000
