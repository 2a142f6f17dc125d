"""Whatever tokens a model picks among those that the grammar allows, its calls fit their schemas in every format."""

import json
import random
import re
from copy import copy
from dataclasses import asdict
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import jsonschema
import llguidance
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

    def __init__(self, folder, family, reasoning, template):
        marks = [mark for format in TOOL_FORMATS[family] for mark in format.marks()]
        marks += REASONING_FORMATS[reasoning].marks()
        backend = tokenizers.Tokenizer.from_str(tiny.byte_level_tokenizer().backend_tokenizer.to_str())
        backend.add_special_tokens(sorted(set(re.findall(r"<[^<>{}\s]+>|\[/?[A-Z_]+\]", "\n".join(marks)))))
        stored = ConvertedTokenizer(backend.to_str(), template, None, {}, tiny.EOS, False, 40, [])
        (folder / "tokenizer").write_text(json.dumps(asdict(stored)))
        self.tokenizer = Tokenizer(folder / "tokenizer", tool_call_parser=family, reasoning_parser=reasoning)
        self.compiler = GrammarCompiler(self.tokenizer, self.tokenizer.size, frozenset([tiny.EOS]))

    def start(self, said="", tools=HARD_TOOLS, prompt="Hello", **fields):
        """The model has begun with `said`, which must be allowed."""
        chat = json.dumps([{"role": "user", "content": prompt}])
        params = SamplingParams(messages=chat, tools=json.dumps(tools), parse_response=True, **fields)
        self.request = self.tokenizer.tokenize(params, Limits(99_999, 99_999, self.tokenizer.size))
        self.grammar = self.compiler.compile(self.request, [])
        self.tokens = []
        self.say(said)
        return self

    def say(self, text):
        assert self.try_to_say(text), f"Of {text!r} only {self.text!r} is allowed."

    def try_to_say(self, text):
        for token in self.tokenizer.encode(text, add_special_tokens=False):
            if not self.allows(token):
                return False
            self._take(token)
        return True

    def allows(self, token):
        return self.grammar.is_free or not self.grammar.forbidden()[token]

    def babble(self, seed):
        """Picks among the allowed tokens, until it ends or the grammar lets go. Returns the parsed answer."""
        generator = random.Random(seed)
        while not self.grammar.is_free and not self.grammar.complete and tiny.EOS not in self.tokens:
            allowed = np.flatnonzero(~self.grammar.forbidden()).tolist()
            assert allowed and not self.grammar.cause and len(self.tokens) < 3000, self.text
            ends = tiny.EOS in allowed and generator.random() < 0.5
            self._take(tiny.EOS if ends else generator.choice(allowed))
        return self.message()

    def message(self):
        return join(Answer(self.tokenizer, self.request).extend(list(map(Token, self.tokens)), [], "eos_token").parts)

    @property
    def text(self):
        return self.tokenizer.decode(self.tokens)

    def _take(self, token):
        self.tokens.append(token)
        self.grammar.advance(token)


@cache
def model_of(family, reasoning="deepseek_r1", template=TEMPLATE):
    with TemporaryDirectory() as folder:
        return Model(Path(folder), family, reasoning, template)


def assert_valid(model, message):
    assert message.calls and not message.content, model.text
    for call in message.calls:
        jsonschema.validate(json.loads(call.arguments), SCHEMAS[call.name] | {"additionalProperties": False})


@pytest.mark.parametrize("family", TOOL_FORMATS)
def test_forced_and_opened_calls_are_valid(family):
    model, names = model_of(family), set()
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
def test_a_valid_call_is_left_alone_whatever_its_arguments_order(family, choice):
    edit = {"tags": ["a", {"k": None}, 1.5], "save": True, "code": '  if <a> "b":\n\t</parameter> é\n', "label": "34"}
    calls = [("edit", edit), ("tide", {"days": 3, "port": "Delos"}), ("clock", {})][: 1 if family == "json" else 3]
    model = model_of(family).start(write_calls(TOOL_FORMATS[family][0], calls), TOOLS, tool_choice=choice)
    assert model.grammar.complete or model.allows(tiny.EOS)
    assert [(call.name, json.loads(call.arguments)) for call in model.message().calls] == calls


def accepts(model, family, schema, arguments):
    """Whether a model may write these arguments. If so, they must be read back."""
    text = write_calls(TOOL_FORMATS[family][0], [("f", arguments)])
    model.start(tools=[{"name": "f", "parameters": schema}], tool_choice="required")
    if not model.try_to_say(text):
        return False
    assert [json.loads(call.arguments) for call in model.message().calls] == [arguments]
    return True


def record(required=(), **properties):
    return tool("f", required, **properties)["function"]["parameters"]


POINT = record(["y"], x=SMALL, y=SMALL)
FREE = {"type": "object"}
LISTED = {"type": "array", "items": {"anyOf": [{"$ref": "#/$defs/point"}, {"type": "null"}]}, "maxItems": 2}
PATTERNED = {"type": "object", "patternProperties": {"^x-": SMALL}}


@pytest.mark.parametrize("family", ["hermes", "qwen3_xml", "gemma4", "lfm2"])  # One for each syntax.
@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        pytest.param(
            record(at=POINT, path=LISTED) | {"$defs": {"point": POINT}},
            [{"at": {"y": 1, "x": 2}}, {"path": [{"y": 1, "x": 2}, None]}, {"path": []}],
            [{"at": {"x": 2}}, {"at": {"y": 1, "z": 2}}, {"path": [{"y": 99}]}, {"path": [None] * 3}],
            id="nested objects in any order",
        ),
        pytest.param(
            record(env=FREE) | {"additionalProperties": SMALL},
            [{"env": {"Content Type": 1, "größe": 2, "a/b": 3, "@id": 4}}, {"top speed": 3, "/bin": 4}],
            [{"top speed": 99}],
            id="names that are not listed",
        ),
        pytest.param(
            PATTERNED | {"properties": {"inner": PATTERNED}},
            [{"inner": {"x-b": 2}, "x-a": 1}],
            [{"y": 1}, {"x-a": 99}, {"inner": {"y": 1}}, {"inner": {"x-b": 99}}],
            id="names that match a pattern",
        ),
        pytest.param(
            record(**{"ids[]": SMALL, "a=b": SMALL, "dc:title": record(**{"k": SMALL})}),
            [{"ids[]": 1, "a=b": 2, "dc:title": {"k": 3}}],
            [{"ids[]": 99}],
            id="names with punctuation",
        ),
        pytest.param(
            record(a={"type": "string", "pattern": "^ab|c$"}, b={"type": "string", "pattern": r"^[0-9]\$"}),
            [{"a": "abx"}, {"a": "xc"}, {"b": "1$ each"}],
            [{"a": "xab"}, {"a": "cx"}, {"b": "1"}],
            id="anchors in a pattern",
        ),
    ],
)
def test_the_grammar_allows_what_the_schema_does_and_no_more(family, schema, valid, invalid):
    model = model_of(family)
    assert [each for each in valid + invalid if accepts(model, family, schema, each)] == valid


def test_a_name_in_json_may_have_escapes():
    schema = record(files={"type": "object", "additionalProperties": POINT})
    assert accepts(model_of("hermes"), "hermes", schema, {"files": {'C:\\"a"': {"y": 1, "x": 2}, "": {"y": 1}}})


@pytest.mark.parametrize(
    ("family", "text", "arguments"),
    [
        ("lfm2", r"[edit(code='it's \u00e9 \d')]", {"code": "it's é \\d"}),
        ("gemma4", "call:edit{save:True,tags:[None]}", {"save": True, "tags": [None]}),
        ("hermes", r'{"name": "edit", "arguments": {"code": "\u00e9\ud83d\udea3"}}', {"code": "é🚣"}),
    ],
)
def test_other_spellings_of_a_value_are_allowed(family, text, arguments):
    format = TOOL_FORMATS[family][0]
    model = model_of(family).start(format.opening.rstrip("[") + text + format.closing.lstrip("]"), TOOLS)
    assert model.grammar.is_free and json.loads(model.message().calls[0].arguments) == arguments


@pytest.mark.parametrize("family", TOOL_FORMATS)
def test_text_around_calls_is_free(family):
    model = model_of(family).start("<think>Hm.</think>", TOOLS)
    assert model.grammar.is_free
    model.say(write_calls(TOOL_FORMATS[family][0], [("clock", {})]) + "\nOne moment.")
    assert model.grammar.is_free and model.message().content == "One moment."


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_the_mark_that_closes_calls_may_be_an_eos_token(choice):
    model = copy(model_of("apertus"))
    [suffix] = model.tokenizer.encode("<|tools_suffix|>", add_special_tokens=False)
    model.compiler = GrammarCompiler(model.tokenizer, model.tokenizer.size, frozenset([tiny.EOS, suffix]))
    assert not model.start('<|tools_prefix|>[{"tide": {"port": "De', TOOLS, tool_choice=choice).allows(suffix)
    model.say('los"}}]')
    assert not model.allows(tiny.EOS)
    model.say("<|tools_suffix|>")
    assert (model.message().content, model.message().calls[0].arguments) == ("", '{"port": "Delos"}')


def test_a_missing_end_mark_does_not_trap_the_model():
    call = "<tool_call>\n<function=edit>\n<parameter=code>\nrow()\n<parameter=label>\na\n</function>\n</tool_call>"
    model = model_of("qwen3_xml").start(call, TOOLS)
    assert model.grammar.is_free and json.loads(model.message().calls[0].arguments) == {"code": "row()", "label": "a"}


@pytest.mark.parametrize("reasoning", REASONING_FORMATS)
def test_a_model_thinks_freely_before_a_guide_and_cannot_end_there(reasoning):
    model, marks = model_of("json", reasoning), REASONING_FORMATS[reasoning]
    for seed in range(3):
        model.start(marks.openings[0] + "No JSON here.", tools=[], **GUIDE)
        assert model.grammar.forbidden().nonzero()[0].tolist() == [tiny.EOS]
        model.say(marks.closings[0])
        message = model.babble(seed)
        assert message.reasoning == "No JSON here."
        jsonschema.validate(json.loads(message.content), PORT)


def test_a_model_may_skip_its_reasoning_and_must_if_the_prompt_has_closed_it():
    model = model_of("hermes")
    [think] = model.tokenizer.encode("<think>", add_special_tokens=False)
    assert model.start('{"port": "Delos"}', tools=[], **GUIDE).grammar.complete
    assert model.start(tools=[], **GUIDE).allows(think)
    assert not model.allows(*model.tokenizer.encode("\n", add_special_tokens=False)), "it would then have to think"
    model = model_of("hermes", template=TEMPLATE + "<think></think>\n")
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
def test_with_tools_and_a_guide_the_model_calls_or_answers(family, kind, guide, answer):
    model, fields = model_of(family), {"guided_decoding_guide_type": kind, "guided_decoding_guide": guide}
    for reasoning in ("", "<think>Hm.</think>\n\n"):
        assert model.start(reasoning + answer, **fields).message().content == answer
        call = write_calls(TOOL_FORMATS[family][0], [("clock", {})])
        assert [call.name for call in model.start(reasoning + call, **fields).message().calls] == ["clock"]
    assert not model.start(**fields).allows(*model.tokenizer.encode("x", add_special_tokens=False))


def test_a_guide_s_own_text_may_spell_the_opening_of_reasoning():
    answer = '{"port": "[THINK]"}'
    guide = GUIDE | {"guided_decoding_guide": json.dumps(record(port="string"))}
    assert model_of("mistral", "mistral").start(answer, tools=[], **guide).message().content == answer


@pytest.mark.parametrize(
    ("kind", "guide"),
    [
        ("regex", r"<think>[a-z]{1,4}<\/think>yes"),
        ("regex", r"\x{3c}think\x{3e}a\x{3c}\x{2f}think\x{3e}yes"),  # As the gateway writes a choice.
        ("grammar", 'start: <think> /[a-z]{1,4}/ </think> "yes"'),
        ("ebnf_grammar", 'root ::= "<think>" [a-z] "</think>yes"'),
    ],
)
def test_a_guide_that_spells_the_reasoning_describes_the_whole_answer(kind, guide):
    model, fields = model_of("hermes"), {"guided_decoding_guide_type": kind, "guided_decoding_guide": guide}
    model.start(tools=[], **fields).babble(0)
    assert re.fullmatch("<think>[a-z]+</think>yes", model.text)
    for other in ({"tools": TOOLS}, {"tools": [], "thinking_token_budget": 9}):
        with pytest.raises(RequestError, match="spells the reasoning, so it cannot go with"):
            model.start(**other, **fields)


def test_a_named_tool_is_called_once():
    model = model_of("mistral", "mistral")
    fields = {"tool_choice": "required", "allowed_tools": ("tide",), "parallel_tool_calls": False}
    for seed in range(5):
        assert [call.name for call in model.start("[THINK][/THINK]", **fields).babble(seed).calls] == ["tide"]


def test_reasoning_is_closed_at_its_budget():
    model = model_of("hermes").start("<think>xz", tools=[], thinking_token_budget=3)
    assert model.grammar.is_free
    model.say("q")
    assert [model.tokenizer.decode([id]) for id in np.flatnonzero(~model.grammar.forbidden())] == ["</think>"]
    assert model.babble(0).reasoning == "xzq" and model.text.endswith("</think>")


@pytest.mark.parametrize("family", ["hermes", "qwen3_xml", "gemma4"])
def test_a_thousand_optional_arguments(family):
    tools = [tool("set", ["p999"], **{f"p{number}": "integer" for number in range(1000)})]
    arguments = {"p7": 1, "p500": 2, "p999": 3}
    model = model_of(family)
    model.start(write_calls(TOOL_FORMATS[family][0], [("set", arguments)]), tools, tool_choice="required")
    assert json.loads(model.message().calls[0].arguments) == arguments


DIGITS = {"anyOf": [{"type": "integer", "minimum": -digit} for digit in range(10)]}


def test_unions_that_multiply_are_given_up_on():
    model, tools = model_of("qwen3_xml"), [tool("f", a={"allOf": [DIGITS] * 12})]
    model.start(write_calls(TOOL_FORMATS["qwen3_xml"][0], [("f", {"a": 1})]), tools)
    assert json.loads(model.message().calls[0].arguments) == {"a": 1}
    with pytest.raises(RequestError, match="too many combinations"):
        model.start(tools=tools, tool_choice="required")


@pytest.mark.parametrize("family", ["hermes", "qwen3_xml"])
@pytest.mark.parametrize("schema", [{"type": 3}, {"type": "integer", "minimum": 5, "maximum": 1}])
def test_a_broken_schema_is_refused_only_if_the_call_must_fit_it(family, schema):
    model, tools = model_of(family), [tool("f", ["a"], a=schema)]
    model.start(write_calls(TOOL_FORMATS[family][0], [("f", {"a": 1})]), tools)
    assert [call.name for call in model.message().calls] == ["f"]
    with pytest.raises(RequestError, match="tools cannot be followed"):
        model.start(tools=tools, tool_choice="required")
    tools[0]["function"]["strict"] = True
    with pytest.raises(RequestError, match="tools cannot be followed"):
        model.start(tools=tools)


def test_a_lexer_that_has_overflowed_is_not_given_to_the_next_request(monkeypatch):
    limits = llguidance.LLParserLimits
    monkeypatch.setattr(llguidance, "LLParserLimits", lambda **given: limits(**given, max_lexer_states=300))
    model = model_of("hermes")
    fields = {"guided_decoding_guide_type": "regex", "guided_decoding_guide": "[ab]*a[ab]{12}"}

    def tokens_until_it_fails():
        grammar, chance = model.start(**fields).grammar, random.Random(0)
        for count in range(1000):
            grammar.advance(*model.tokenizer.encode(chance.choice("ab"), add_special_tokens=False))
            if grammar.cause:
                return count
        return None

    assert tokens_until_it_fails() == tokens_until_it_fails() > 10
