"""Each family's answers are read the same wherever the stream cuts their text."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.calls import TOOLS, format_of, parser_for, read, read_decoded, tool
from trireme.text.parsers.formats import REASONING_FORMATS, TOOL_ALIASES, TOOL_FORMATS
from trireme.text.parsers.parts import join
from trireme.text.parsers.schema_types import typed_json
from trireme.text.parsers.write import write_calls

TIDE, CLOCK = ("tide", {"port": "Delos", "days": 3}), ("clock", {})
JSON = '{"port": "Delos", "days": 3}'
CALL = f'{{"name": "tide", "arguments": {JSON}}}'
CLOCK_CALL = '{"name": "clock", "arguments": {}}'
HERMES = format_of("hermes", "deepseek_r1")
QWEN_XML = format_of("qwen3_xml", "deepseek_r1")
HARMONY = format_of("openai", "openai_gptoss")

TWO_CALLS = {
    "hermes": f"<tool_call>\n{CALL}\n</tool_call>\n<tool_call>\n{CLOCK_CALL}\n</tool_call>",
    "qwen3_xml": "<tool_call>\n<function=tide>\n<parameter=port>\nDelos\n</parameter>\n"
    "<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=clock>\n</function>\n</tool_call>",
    "llama3_json": f'<|python_tag|>{{"name": "tide", "parameters": {JSON}}}; {{"name": "clock", "parameters": {{}}}}',
    "llama4_pythonic": '[tide(port="Delos", days="3"), clock()]',
    "llama4_json": f'<|python_start|>{{"name": "tide", "parameters": {JSON}}}{{"name": "clock"}}<|python_end|>',
    "mistral": f"[TOOL_CALLS]tide[ARGS]{JSON}[TOOL_CALLS]clock[CALL_ID]a1b2c3d4e[ARGS]{{}}",
    "mistral_v3": f'[TOOL_CALLS] [{{"arguments": {JSON}, "name": "tide", "id": "a1b2c3d4e"}}, {CLOCK_CALL}]',
    "deepseek_v3": f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>tide\n"
    f"```json\n{JSON}\n```<｜tool▁call▁end｜>\n"
    "<｜tool▁call▁begin｜>function<｜tool▁sep｜>clock\n```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "deepseek_v32": '<｜DSML｜function_calls>\n<｜DSML｜invoke name="tide">\n'
    '<｜DSML｜parameter name="port" string="true">Delos'
    '</｜DSML｜parameter>\n<｜DSML｜parameter name="days" string="false">3</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
    '<｜DSML｜invoke name="clock">\n</｜DSML｜invoke>\n</｜DSML｜function_calls>',
    "glm45": "<tool_call>tide<arg_key>port</arg_key><arg_value>Delos</arg_value>\n<arg_key>days</arg_key>\n"
    "<arg_value>3</arg_value>\n</tool_call><tool_call>clock</tool_call>",
    "kimi_k2": f"<|tool_calls_section_begin|><|tool_call_begin|>functions.tide:0<|tool_call_argument_begin|>{JSON}"
    "<|tool_call_end|><|tool_call_begin|>functions.clock:1<|tool_call_argument_begin|>{}<|tool_call_end|>"
    "<|tool_calls_section_end|>",
    "minimax_m2": '<minimax:tool_call>\n<invoke name="tide">\n<parameter name="port">Delos</parameter>\n'
    '<parameter name="days">3</parameter>\n</invoke>\n<invoke name="clock">\n</invoke>\n</minimax:tool_call>',
    "gemma4": '<|tool_call>call:tide{days:3,port:<|"|>Delos<|"|>}<tool_call|><|tool_call>call:clock{}<tool_call|>',
    "lfm2": "<|tool_call_start|>[tide(port='Delos', days=3), clock()]<|tool_call_end|>",
    "granite": f"<|tool_call|>[{CALL}, {CLOCK_CALL}]",
    "cohere_command3": f'<|START_ACTION|>[\n    {{"tool_call_id": "0", "tool_name": "tide", "parameters": {JSON}}},\n'
    '    {"tool_call_id": "1", "tool_name": "clock", "parameters": {}}\n]<|END_ACTION|>',
    "minicpm5": '<function name="tide"><param name="port"><![CDATA[Delos]]></param>'
    '<param name="days">3</param></function>\n<function name="clock"></function>',
}


@pytest.mark.parametrize("family", TWO_CALLS)
def test_two_calls_after_reasoning(family):
    text = f"<think>\nHm.\n</think>\n\n{TWO_CALLS[family]}"
    assert read_decoded(format_of(family, "deepseek_r1"), text) == ("Hm.", "", [TIDE, CLOCK])


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (CALL, "", [TIDE]),
        (
            f'Let me see.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{{"name": "clock"}}</tool_call>',
            "Let me see.",
            [TIDE, CLOCK],
        ),
        (f"<tool_call>\n{CALL}\n</tool_call>\nOne moment.\n", "One moment.", [TIDE]),
        (f"<tool_call>\n{CALL}", "", [TIDE]),
        (f" [{CALL}, {CLOCK_CALL}]", "", [TIDE, CLOCK]),
        ('{"type": "function", "name": "clock", "parameters": {}}', "", [CLOCK]),
        (json.dumps({"name": "tide", "arguments": JSON}), "", [TIDE]),
        (f"```json\n{CALL}\n```", "", [TIDE]),
        *(
            (text, text, [])
            for text in (
                *("A <tool", f"Like {CALL}", '{"name": "h"}', '{"name": [1]}', CALL[:-3], "[1]", " ", " a\n"),
                *('{"name": "clock", "age": 3}', "<tool_call>no JSON</tool_call>", "Write <think> first."),
            )
        ),
    ],
)
@pytest.mark.parametrize("family", ["hermes", "json"])
def test_json_calls_and_what_only_looks_like_them(family, text, content, calls):
    assert read_decoded(format_of(family, "deepseek_r1"), text) == ("", content, calls)


def test_a_lone_surrogate_in_a_value_stays_an_escape():
    assert typed_json("é\ud83d", ["integer"]) == '"é\\ud83d"'


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ("string", "    if tired:\n        rest()\n", "    if tired:\n        rest()\n"),
        ("string", "34", "34"),
        ("string", "", ""),
        ("string", "End with </parameter> or </function>.", "End with </parameter> or </function>."),
        ("integer", "12", 12),
        ("integer", "twelve", "twelve"),
        ("number", "NaN", "NaN"),
        ("boolean", "True", True),
        ("array", "['a', None]", ["a", None]),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "null", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"$ref": "#/properties/count"}, "7", 7),
        ({"enum": ["1", "2"]}, "2", "2"),
        ({}, '{"a": 1}', {"a": 1}),
        ({}, '"quoted"', '"quoted"'),
    ],
)
def test_a_value_without_quotes_takes_its_type_from_the_schema(schema, text, value):
    call = f"<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>\n</tool_call>"
    assert read_decoded(QWEN_XML, call, tools=[tool("f", a=schema, count="integer")])[2] == [("f", {"a": value})]


@pytest.mark.parametrize("schema", [{"type": "STRING"}, {"type": "str"}, {"allOf": [{"type": "string"}]}])
def test_a_string_stays_one_however_its_type_is_spelled(schema):
    text = "<tool_call>\n<function=f>\n<parameter=a>\n34\n</parameter>\n</function>\n</tool_call>"
    assert read_decoded(format_of("qwen3_xml"), text, tools=[tool("f", a=schema)])[2] == [("f", {"a": "34"})]


@pytest.mark.parametrize("keyword", ["additionalProperties", "patternProperties"])
@pytest.mark.parametrize(
    ("family", "text"),
    [("glm45", "<tool_call>f<arg_key>a</arg_key><arg_value>34</arg_value></tool_call>"), ("pythonic", "[f(a=34)]")],
)
def test_an_argument_that_the_schema_does_not_name_takes_its_type_too(family, text, keyword):
    schema = {"type": "string"} if keyword == "additionalProperties" else {"^a": {"type": "string"}}
    tools = [{"name": "f", "parameters": {"type": "object", keyword: schema}}]
    assert read_decoded(format_of(TOOL_ALIASES.get(family, family)), text, tools=tools)[2] == [("f", {"a": "34"})]


def test_the_longest_name_is_taken():
    tools = [tool("get"), tool("get tide")]
    text = "<tool_call>get tide</tool_call><tool_call>get</tool_call><tool_call>get_x</tool_call>"
    expected = ("", "<tool_call>get_x</tool_call>", [("get tide", {}), ("get", {})])
    assert read_decoded(format_of("glm45"), text, tools=tools) == expected


def test_harmony_s_channels():
    text = (
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>I look.<|end|>"
        f"<|start|>assistant<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{JSON}<|call|>"
    )
    assert read_decoded(HARMONY, text) == ("Hm.", "I look.", [TIDE])
    final = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Write to=functions.f"
    assert read_decoded(HARMONY, final, tools=[]) == read_decoded(HARMONY, final) == ("Hm.", "Write to=functions.f", [])
    assert read_decoded(HARMONY, final[: final.index("final")], cut_short=True) == ("Hm.", "", [])


def test_harmony_s_other_headers():
    call = f"<|channel|>analysis to=functions.tide code<|message|>{JSON}<|call|>"
    assert read_decoded(HARMONY, call) == ("", "", [TIDE])
    built_in = " to=python<|channel|>analysis code<|message|>6 * 7<|call|><|start|>assistant"
    assert read_decoded(HARMONY, f"{built_in}<|channel|>final<|message|>42") == ("6 * 7", "42", [])


@pytest.mark.parametrize("name", ["gemma4", "mistral"])
def test_reasoning_whose_opening_is_a_special_token_may_follow_text(name):
    marks = REASONING_FORMATS[name]
    text = f"Let me see.{marks.openings[0]}\nThree banks.{marks.closings[0]} It has 170."
    assert read_decoded(format_of("json", name), text) == ("Three banks.", "Let me see. It has 170.", [])


def test_a_footer_that_could_be_text_counts_only_beside_other_markup():
    granite, xml = format_of("granite", "granite"), "Send <a><response>1</response></a>."
    assert read_decoded(granite, xml) == ("", xml, [])
    assert read_decoded(granite, "<think>Hm.</think><response>Yes.</response>") == ("Hm.", "Yes.", [])
    apriel, prompt = format_of("apriel", "apriel"), "assistant: [BEGIN FINAL RESPONSE]"
    assert read_decoded(apriel, "Yes.[END FINAL RESPONSE]", prompt=prompt) == ("", "Yes.", [])


def test_llama_s_tag_is_no_content_when_no_call_follows():
    assert read_decoded(format_of("llama3_json"), "<|python_tag|>print(7)") == ("", "print(7)", [])


@pytest.mark.parametrize("name", REASONING_FORMATS)
def test_reasoning_that_the_model_or_the_prompt_opens(name):
    format, marks = format_of("json", name), REASONING_FORMATS[name]
    rest = f"\nThree banks.\n{marks.closings[0]}\n\nIt has 170."
    assert read_decoded(format, marks.openings[0] + rest) == ("Three banks.", "It has 170.", [])
    assert read_decoded(format, rest, prompt=f"Hello{marks.openings[0]}\n") == ("Three banks.", "It has 170.", [])


def test_only_the_prompt_s_last_turn_can_open_reasoning():
    assert read_decoded(HERMES, "Yes.", prompt="user: <think> assistant:") == ("", "Yes.", [])
    continued = "<think>\nLet me"
    text, prompt = " see.</think>Yes.", f"assistant:{continued}"
    assert read_decoded(HERMES, text, prompt=prompt, continued=continued) == ("see.", "Yes.", [])
    assert read_decoded(HERMES, f" {CALL}", prompt="assistant: Like", continued="Like") == ("", f" {CALL}", [])


def test_a_call_in_reasoning_counts_only_where_the_family_s_models_mean_it():
    assert read_decoded(HERMES, f"<think>{TWO_CALLS['hermes']}</think>") == (TWO_CALLS["hermes"], "", [])
    assert read_decoded(QWEN_XML, f"<think>Hm.\n{TWO_CALLS['qwen3_xml']}") == ("Hm.", "", [TIDE, CLOCK])
    thought = "I could write <tool_call> here."
    assert read_decoded(QWEN_XML, f"<think>{thought}</think>No.") == (thought, "No.", [])


def test_the_request_chooses_which_calls_count():
    text = TWO_CALLS["hermes"]
    assert read_decoded(HERMES, text, parallel_tool_calls=False) == ("", "", [TIDE])
    assert read_decoded(HERMES, text, tool_choice="none") == ("", text, [])
    assert read_decoded(HERMES, text, allowed_tools=("clock",))[2] == [CLOCK]


@pytest.mark.parametrize("family", TOOL_FORMATS)
def test_an_answer_that_ends_in_the_markup_after_a_call_has_no_content(family):
    """Its last token may reach past the only call that it is allowed, or be a mark that ends an answer."""
    format = format_of(family)
    one, two = (write_calls(format.calls[0], [("tide", {"port": "Delos"})] * count) for count in (1, 2))
    end = len(one.removesuffix(format.calls[0].closing)) + (format.calls[0].tails[0] == ")")
    expected = ("", "", [("tide", {"port": "Delos"})])
    for size in range(end, len(one) + 1):
        assert read_decoded(format, one[:size]) == expected
    for size in range(end, end + 12):
        assert read_decoded(format, two[:size], parallel_tool_calls=False) == expected


@pytest.mark.parametrize("family", TOOL_FORMATS)
def test_long_arguments_are_sent_while_they_arrive(family):
    code = "row();" * 100
    text = write_calls(TOOL_FORMATS[family][0], [("edit", {"code": code})])
    parser = parser_for(format_of(family))
    [call] = join(parser.push(text[: text.index(code) + 300])).calls
    assert (call.name, call.arguments) == ("edit", '{"code": "' + code[:300])


def test_a_call_that_is_cut_short_is_dropped_unless_it_has_been_sent():
    text = f"Wait.<tool_call>{CALL}</tool_call><tool_call>{CALL[:-6]}"
    assert read(HERMES, text, cut_short=True) == ("", "Wait.", [("tide", JSON)])
    assert read(HERMES, CALL[:-6], cut_short=True, tool_choice="required") == ("", "", [("tide", JSON[:-5])])
    assert read(HERMES, '{"name": "ti', cut_short=True) == ("", '{"name": "ti', [])


def test_ids_are_unique_and_kimi_s_count_on_from_the_chat():
    def ids(family, prompt):
        parser = parser_for(format_of(family), prompt=prompt)
        return [call.id for call in join(parser.push(TWO_CALLS[family]) + parser.finish(False)).calls]

    assert ids("kimi_k2", prompt=TWO_CALLS["kimi_k2"]) == ["functions.tide:2", "functions.clock:3"]
    first, second = ids("mistral", prompt="")
    assert first != second and len(first) == 9 and first.isalnum()


WORDS = st.text(st.sampled_from("ab <>/\"'\\{}[](),:=\n\té🚣"), max_size=12)
PLAIN_WORDS = st.text("ab é", max_size=5)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | PLAIN_WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["k", "a b"]), inner, max_size=2),
    max_leaves=5,
)
EDITS = st.fixed_dictionaries(
    {}, optional={"code": WORDS, "line": st.integers(), "save": st.booleans(), "tags": st.lists(VALUES, max_size=3)}
)
CUTS = st.lists(st.integers(0, 400), max_size=20)


@settings(max_examples=600)
@given(st.sampled_from(list(TOOL_FORMATS)), st.lists(EDITS, min_size=1, max_size=3), CUTS)
def test_what_is_written_is_read_back(family, edits, cuts):
    calls = [("edit", edit) for edit in edits]
    _, content, found = read(format_of(family), write_calls(TOOL_FORMATS[family][0], calls), cuts)
    assert (content, [(name, json.loads(arguments)) for name, arguments in found]) == ("", calls)


@settings(max_examples=600)
@given(st.sampled_from(list(TOOL_FORMATS)), st.sampled_from(list(REASONING_FORMATS)), st.booleans(), CUTS, st.data())
def test_damaged_answers_are_read_the_same_at_any_cuts(family, reasoning, cut_short, cuts, data):
    format = format_of(family, reasoning)
    whole = write_calls(format.calls[0], [TIDE, ("edit", {"code": "row();" * 12, "tags": [{"a": None}]})])
    stretches = st.builds(lambda start, size: whole[start : start + size], st.integers(0, 99), st.integers(0, 400))
    heads = st.integers(0, len(whole)).map(lambda size: whole[:size])
    text = "".join(data.draw(st.lists(st.sampled_from(format.marks(True)) | WORDS | stretches | heads, max_size=6)))
    expected = read(format, text, cut_short=cut_short, tools=TOOLS)
    assert read(format, text, cuts, cut_short) == read(format, text, range(len(text)), cut_short) == expected
