"""Structured output from a random model, which would never keep to a schema by itself."""

import json
import re
from decimal import Decimal
from pathlib import Path

import jsonschema
import pydantic
import pytest
import torch
from tritonclient.utils import InferenceServerException

from tests.support import tiny
from tests.support.engine import LocalEngine
from tests.support.server import Server

WORD = {"type": "string", "maxLength": 6}
POINT = {"type": "array", "items": {"type": "integer", "minimum": -9, "maximum": 120}, "minItems": 2, "maxItems": 3}


def closed(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


SCHEMAS = [
    closed(name=WORD, age={"type": "integer", "minimum": 0, "maximum": 120}),
    {"enum": ["red", "三列", None, 3.5]},
    {"type": "array", "items": closed(ok={"type": "boolean"}), "maxItems": 3},
    closed(a={"$ref": "#/$defs/point"}, b={"anyOf": [{"type": "null"}, WORD]}) | {"$defs": {"point": POINT}},
    closed(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}, day={"type": "string", "format": "date"}),
]
NESTED = r'\{"a": \{("b": 1)?\}\}'


def guide(kind, text):
    return {"guided_decoding_guide_type": kind, "guided_decoding_guide": text}


@pytest.fixture(scope="module")
def server(llama):
    with Server.serve("--model-id", llama.folder, "--speculate", 3) as server:
        yield server


def test_200_seeded_generations_validate_beside_free_ones(llama, server):
    [prompt], texts = tiny.prompts(12), set()
    free = tiny.greedy(llama.model, prompt, 60, eos_token_id=None)[0]
    for seeds in torch.arange(200).split(25):
        others = [server.stream(input_ids=prompt, max_tokens=60, ignore_eos=True) for _ in range(3)]
        guided = [
            server.stream(input_ids=prompt, temperature=1.0, seed=n, **guide("json_schema", json.dumps(SCHEMAS[n % 5])))
            for n in seeds.tolist()
        ]
        for schema, stream in zip(SCHEMAS * 5, guided, strict=True):
            jsonschema.validate(json.loads(stream.finish().text), schema)
            assert stream.finish_reason == "eos_token"
            texts.add(stream.text)
        assert all(stream.finish().joined("output_ids") == free for stream in others)
    assert len(texts) > 100


@pytest.mark.parametrize(
    ("kind", "text", "pattern"),
    [
        ("regex", r"\d{3}-(你好|🚀)", r"[0-9]{3}-(你好|🚀)"),
        ("json", '{"properties": {"a": {"properties": {"b": {"const": 1}}}}, "required": ["a"]}', NESTED),
        ("json", json.dumps({"oneOf": [closed(a={"const": 1}), closed(b={"const": 2})]}), r'\{"a": 1\}|\{"b": 2\}'),
        ("json", json.dumps({"allOf": [{"properties": {"a": {"const": 1}}}, closed(b={"const": 2})]}), r'\{"b": 2\}'),
        ("ebnf_grammar", 'root ::= "(" digit "+" digit ")"\ndigit ::= [0-4]', r"\([0-4]\+[0-4]\)"),
        ("grammar", 'start: "yes" | "no" /!{1,3}/', "yes|no!{1,3}"),
        ("regex", "a<eos>b", "a<eos>b"),  # A special token's spelling is text like any other.
        ("json", '{"const": "a<eos>b"}', '"a<eos>b"'),
        ("json", "", r'(?s)\{(".*|\})'),
    ],
)
def test_each_kind_of_guide(server, kind, text, pattern):
    answer = server.generate(text_input="Hi", max_tokens=40, **guide(kind, text))
    assert re.fullmatch(pattern, answer["text_output"]), answer


CHAIN = {"$ref": "#/$defs/0", "$defs": {str(n): closed(a={"$ref": f"#/$defs/{n + 1}"}) for n in range(1500)}}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (guide("json_schema", "{"), "must be JSON"),
        (guide("json_schema", "[]"), "must be a JSON Schema"),
        (guide("json_schema", '{"type": "colour"}'), "cannot be followed"),
        (guide("json_schema", '{"type": "integer", "minimum": 3, "maximum": 2}'), "cannot be followed"),
        (guide("json_schema", '{"$ref": "file:///nowhere.json"}'), "cannot be followed"),
        (guide("json_schema", json.dumps(CHAIN)), "cannot be followed"),
        (guide("json_schema", '{"items":' * 70 + "{}" + "}" * 70), "nested 64 deep"),
        (guide("regex", "(a"), "cannot be followed"),
        (guide("regex", "(" * 5000 + "a" + ")" * 5000), "cannot be followed"),
        (guide("regex", "a" * 300000), "may have 262144 bytes"),
        (guide("grammar", "start: " + "(" * 5000 + '"a"' + ")" * 5000), "guided_decoding_guide"),
        (guide("grammar", "start: nothing"), "guided_decoding_guide"),
        (guide("yaml", "a"), "must be one of json, json_schema"),
        ({"guided_decoding_guide": "a"}, "go together"),
        (guide("regex", "a") | {"ignore_eos": True}, "Leave out ignore_eos"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_guide_is_a_400(server, fields, words):
    status, body = server.post("ensemble/generate", {"text_input": "Hi", **fields})
    assert (status, words in body["error"]) == (400, True), body
    assert server.metric("engine_restarts_total") == 0


def test_logit_bias(server):
    assert server.generate(text_input="Hi", max_tokens=3, logit_bias='{"40": 100}')["output_ids"] == [40] * 3
    for bias, words in (('{"331": 1}', "logit_bias holds token 331"), ('{"a": 1}', "from -100 to 100")):
        with pytest.raises(InferenceServerException, match=words):
            server.stream(text_input="Hi", logit_bias=bias).finish()


def test_overlapped_steps_follow_a_guide_and_a_bias(llama, monkeypatch):
    fields = {"max_tokens": 30, "logit_bias": '{"70": 2}', **guide("regex", "[a-f]{5,20}")}
    expected = LocalEngine(llama.folder).generate(tiny.prompts(3, 9), **fields)
    monkeypatch.setattr("trireme.kernels.reference.kernels.ReferenceKernels.queued", True)
    queued = LocalEngine(llama.folder, kernels="reference").generate(tiny.prompts(3, 9), **fields)
    assert [output.token_ids for output in queued] == [output.token_ids for output in expected]


@pytest.mark.parametrize(
    ("annotation", "schema"),
    [
        (set[int], {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}),
        (Path, {"type": "string", "format": "path"}),
        (Decimal, {"anyOf": [{"type": "number"}, {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}]}),
    ],
)
def test_schemas_from_pydantic_in_response_format(llama, server, annotation, schema):
    model = pydantic.create_model("Answer", value=(annotation, ...))
    # A random model needs some urging to end a string or a list.
    vocabulary = json.loads((llama.folder / "tokenizer.json").read_text())["model"]["vocab"]
    body = {
        "messages": [{"role": "user", "content": "Hi"}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "Answer", "schema": closed(value=schema)}},
        "logit_bias": {vocabulary[closer]: 2 + 2 * (annotation is Path) for closer in '"]}'},
    }
    for seed in range(5):
        status, reply = server.call("/v1/chat/completions", body | {"seed": seed, "temperature": 1, "max_tokens": 200})
        assert status == 200, reply
        model.model_validate_json(reply["choices"][0]["message"]["content"])
