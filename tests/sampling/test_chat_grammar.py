"""Whatever tokens a model picks among those that the grammar allows, its calls fit their schemas in every format."""

import json
import random
import re
from dataclasses import asdict

import jsonschema
import numpy as np
import pytest
import tokenizers

from tests.support import tiny
from tests.support.calls import TOOLS, tool
from trireme import RequestError
from trireme.config.request import Limits, SamplingParams
from trireme.sampling.grammar import GrammarCompiler
from trireme.text.answer import Answer, Token
from trireme.text.converted_file import ConvertedTokenizer
from trireme.text.parsers.formats import REASONING_FORMATS, TOOL_FORMATS
from trireme.text.parsers.parts import join
from trireme.text.parsers.write import write_calls
from trireme.text.tokenizer import Tokenizer

WORD = {"type": "string", "minLength": 1, "maxLength": 5}
SMALL = {"type": "integer", "minimum": -5, "maximum": 40}
NODE = {"type": "object", "properties": {"n": SMALL, "next": {"$ref": "#/$defs/node"}}, "required": ["n"]}
HARD_TOOLS = [
    tool("tide", ["port", "days"], port=WORD, days=SMALL, unit={"enum": ["m", "ft", 3]}, deep="boolean"),
    tool("tide.next", ["code"], code={"type": "string", "pattern": "^[A-C]{2}-[0-9]$"}, note=WORD),
    tool("clock"),
    tool(
        "plot",
        ["pair", "chain"],
        pair={"type": "array", "prefixItems": [SMALL, WORD], "minItems": 2, "maxItems": 2},
        marks={"type": "array", "items": {"anyOf": [{"type": "null"}, SMALL]}, "minItems": 1, "maxItems": 3},
        chain={"$ref": "#/$defs/node"},
    ),
]
HARD_TOOLS[-1]["function"]["parameters"]["$defs"] = {"node": NODE}
SCHEMAS = {each["function"]["name"]: each["function"]["parameters"] for each in HARD_TOOLS}
PORT = {"type": "object", "properties": {"port": WORD}, "required": ["port"]}
GUIDE = {"guided_decoding_guide_type": "json_schema", "guided_decoding_guide": json.dumps(PORT)}
TEMPLATE = "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% endfor %}"


class Model:
    """A tokenizer in which the tags of a family's marks are special tokens, and the engine's grammars for it."""

    def __init__(self, folder, family, reasoning="deepseek_r1"):
        marks = [mark for format in TOOL_FORMATS[family] for mark in format.marks()]
        marks += REASONING_FORMATS[reasoning].marks()
        backend = tokenizers.Tokenizer.from_str(tiny.byte_level_tokenizer().backend_tokenizer.to_str())
        backend.add_special_tokens(sorted(set(re.findall(r"<[^<>{}\s]+>|\[/?[A-Z_]+\]", "\n".join(marks)))))
        stored = ConvertedTokenizer(backend.to_str(), TEMPLATE, None, {}, tiny.EOS, False, 40, [])
        (folder / "tokenizer").write_text(json.dumps(asdict(stored)))
        self.tokenizer = Tokenizer(folder / "tokenizer", tool_call_parser=family, reasoning_parser=reasoning)
        self.compiler = GrammarCompiler(self.tokenizer, self.tokenizer.size, frozenset([tiny.EOS]))

    def start(self, said="", tools=HARD_TOOLS, prompt="Hello", **fields):
        """The model has begun with `said`, which must be allowed."""
        chat = json.dumps([{"role": "user", "content": prompt}])
        params = SamplingParams(messages=chat, tools=json.dumps(tools), parse_response=True, **fields)
        self.request = self.tokenizer.tokenize(params, Limits(9999, 9999, self.tokenizer.size))
        self.grammar = self.compiler.compile(self.request, [])
        self.tokens = []
        self.say(said)
        return self

    def say(self, text):
        for token in self.tokenizer.encode(text, add_special_tokens=False):
            assert self.allows(token), f"{self.tokenizer.decode([token])!r} after {self.text!r}"
            self._take(token)

    def allows(self, token):
        return self.grammar.is_free or not self.grammar.forbidden()[token]

    def babble(self, seed):
        """Picks among the allowed tokens, until it ends or the grammar lets go. Returns the parsed answer."""
        generator = random.Random(seed)
        while not self.grammar.is_free and not self.grammar.complete and tiny.EOS not in self.tokens:
            allowed = np.flatnonzero(~self.grammar.forbidden()).tolist()
            assert allowed and not self.grammar.cause and len(self.tokens) < 3000, self.text
            self._take(generator.choice(allowed))
        return self.message()

    def message(self):
        return join(Answer(self.tokenizer, self.request).extend(list(map(Token, self.tokens)), [], "eos_token").parts)

    @property
    def text(self):
        return self.tokenizer.decode(self.tokens)

    def _take(self, token):
        self.tokens.append(token)
        self.grammar.advance(token)


def assert_valid(model, message):
    assert message.calls and not message.content, model.text
    for call in message.calls:
        jsonschema.validate(json.loads(call.arguments), SCHEMAS[call.name] | {"additionalProperties": False})


@pytest.mark.parametrize("family", TOOL_FORMATS)
def test_forced_and_opened_calls_are_valid(family, tmp_path):
    model, names = Model(tmp_path, family), set()
    for seed in range(8):
        message = model.start("<think>Hm.</think>", tool_choice="required").babble(seed)
        assert_valid(model, message)
        names |= {call.name for call in message.calls}
    assert len(names) > 1
    for seed, format in enumerate(TOOL_FORMATS[family] * 2):
        opening = format.opening + format.heads[0].replace("{name}", "plot") * format.bare
        model.start(opening).babble(seed)
        for other in TOOL_FORMATS[family]:
            if other.bare and other.opening == model.text:  # It has gone on to an opening that commits it to nothing.
                model.say(other.heads[0].replace("{name}", "plot"))
        assert_valid(model, model.babble(seed))


@pytest.mark.parametrize("family", TOOL_FORMATS)
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_valid_call_is_left_alone_whatever_its_arguments_order(family, choice, tmp_path):
    edit = {"tags": ["a", {"k": None}, 1.5], "save": True, "code": '  if <a> "b":\n\t</parameter> é\n', "label": "34"}
    calls = [("edit", edit), ("tide", {"days": 3, "port": "Delos"}), ("clock", {})][: 1 if family == "json" else 3]
    model = Model(tmp_path, family).start(write_calls(TOOL_FORMATS[family][0], calls), TOOLS, tool_choice=choice)
    assert model.grammar.complete or model.allows(tiny.EOS)
    assert [(call.name, json.loads(call.arguments)) for call in model.message().calls] == calls


@pytest.mark.parametrize("family", TOOL_FORMATS)
def test_text_around_calls_is_free(family, tmp_path):
    model = Model(tmp_path, family).start("<think>Hm.</think>", TOOLS)
    assert model.grammar.is_free
    model.say(write_calls(TOOL_FORMATS[family][0], [("clock", {})]) + "\nOne moment.")
    assert model.grammar.is_free and model.message().content == "One moment."


def test_a_missing_end_mark_does_not_trap_the_model(tmp_path):
    call = "<tool_call>\n<function=edit>\n<parameter=code>\nrow()\n<parameter=label>\na\n</function>\n</tool_call>"
    model = Model(tmp_path, "qwen3_xml").start(call, TOOLS)
    assert model.grammar.is_free and json.loads(model.message().calls[0].arguments) == {"code": "row()", "label": "a"}


@pytest.mark.parametrize("reasoning", REASONING_FORMATS)
def test_a_model_thinks_freely_before_a_guide_and_cannot_end_there(reasoning, tmp_path):
    model, marks = Model(tmp_path, "json", reasoning), REASONING_FORMATS[reasoning]
    for seed in range(3):
        model.start(marks.openings[0] + "No JSON here.", tools=[], **GUIDE)
        assert model.grammar.forbidden().nonzero()[0].tolist() == [tiny.EOS]
        model.say(marks.closings[0])
        message = model.babble(seed)
        assert message.reasoning == "No JSON here."
        jsonschema.validate(json.loads(message.content), PORT)


def test_a_model_may_skip_its_reasoning_and_must_if_the_prompt_has_closed_it(tmp_path):
    model = Model(tmp_path, "hermes")
    [think] = model.tokenizer.encode("<think>", add_special_tokens=False)
    assert model.start('{"port": "Delos"}', tools=[], **GUIDE).grammar.complete
    assert model.start(tools=[], **GUIDE).allows(think)
    assert not model.allows(*model.tokenizer.encode("\n", add_special_tokens=False)), "it would then have to think"
    model.tokenizer = Tokenizer(tmp_path / "tokenizer", chat_template=TEMPLATE + "<think></think>\n")
    assert not model.start(tools=[], **GUIDE).allows(think)


@pytest.mark.parametrize("family", ["llama3_json", "hermes"])
@pytest.mark.parametrize(
    ("kind", "guide", "answer"),
    [
        ("json_schema", json.dumps(PORT), '{"port": "Delos"}'),
        ("regex", r"\{[a-z]+\}", "{oar}"),
        ("grammar", '%ignore " "\nstart: "{" "a" "}"', "{ a }"),
        ("ebnf_grammar", 'root ::= "yes" | "no"', "no"),
    ],
)
def test_with_tools_and_a_guide_the_model_calls_or_answers(family, kind, guide, answer, tmp_path):
    model, fields = Model(tmp_path, family), {"guided_decoding_guide_type": kind, "guided_decoding_guide": guide}
    for reasoning in ("", "<think>Hm.</think>\n\n"):
        assert model.start(reasoning + answer, **fields).message().content == answer
        call = write_calls(TOOL_FORMATS[family][0], [("clock", {})])
        assert [call.name for call in model.start(reasoning + call, **fields).message().calls] == ["clock"]
    assert not model.start(**fields).allows(*model.tokenizer.encode("x", add_special_tokens=False))


def test_a_named_tool_is_called_once(tmp_path):
    model = Model(tmp_path, "mistral", "mistral")
    fields = {"tool_choice": "required", "allowed_tools": ("tide",), "parallel_tool_calls": False}
    for seed in range(5):
        assert [call.name for call in model.start("[THINK][/THINK]", **fields).babble(seed).calls] == ["tide"]


def test_reasoning_is_closed_at_its_budget(tmp_path):
    model = Model(tmp_path, "hermes").start("<think>xz", tools=[], thinking_token_budget=3)
    assert model.grammar.is_free
    model.say("q")
    assert model.babble(0).reasoning == "xzq" and model.text.endswith("</think>")


@pytest.mark.parametrize("family", ["hermes", "qwen3_xml", "gemma4"])
def test_a_thousand_optional_arguments(family, tmp_path):
    tools = [tool("set", ["p999"], **{f"p{number}": "integer" for number in range(1000)})]
    arguments = {"p7": 1, "p500": 2, "p999": 3}
    model = Model(tmp_path, family)
    model.start(write_calls(TOOL_FORMATS[family][0], [("set", arguments)]), tools, tool_choice="required")
    assert json.loads(model.message().calls[0].arguments) == arguments


@pytest.mark.parametrize("family", ["hermes", "qwen3_xml"])
@pytest.mark.parametrize("schema", [{"type": 3}, {"type": "integer", "minimum": 5, "maximum": 1}])
def test_a_broken_schema_is_refused_only_if_the_call_must_fit_it(family, schema, tmp_path):
    model, tools = Model(tmp_path, family), [tool("f", ["a"], a=schema)]
    model.start(write_calls(TOOL_FORMATS[family][0], [("f", {"a": 1})]), tools)
    assert [call.name for call in model.message().calls] == ["f"]
    with pytest.raises(RequestError, match="tools cannot be followed"):
        model.start(tools=tools, tool_choice="required")
    tools[0]["function"]["strict"] = True
    with pytest.raises(RequestError, match="tools cannot be followed"):
        model.start(tools=tools)
