"""Histories and template variables, under small templates that each have the habits of a real family."""

import json
import random

import pytest

from benchmarks.conformance import histories
from benchmarks.conformance.histories import AGAIN, ANSWER, ASK, DELOS, HIGH, LOW, SAMOS, SYSTEM, TOOLS, calls, says
from tests.support import tiny
from trireme import RequestError
from trireme.config.request import SamplingParams
from trireme.text.chat import ChatTemplate

LIST_TOOLS = "{% for t in tools or [] %}<def>{{ t | tojson }}{% endfor %}"
CALLS = "{% for c in m.tool_calls %}<call>{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
ASSISTANT = "{% if add_generation_prompt %}<assistant>{% endif %}"


def turns(body, before=LIST_TOOLS):
    return before + "{% for m in messages %}" + body + "{% endfor %}" + ASSISTANT


def refuse(condition):
    return "{% if " + condition + " %}{{ raise_exception('No.') }}{% endif %}"


TURN = "<{{ m.role }}>{{ m.content }}"
ANYTHING = turns(TURN + "{{ m.reasoning_content }}" + CALLS)
ALTERNATES = refuse("m.role != ['user', 'assistant'][loop.index0 % 2]")
TEMPLATES = {
    "anything": ANYTHING,
    "no tools": turns(TURN, before=""),
    "no calls": turns(TURN),
    "alternating, with no system": turns(ALTERNATES + TURN, before=""),
    "a first system only": turns("{% if loop.first or m.role != 'system' %}" + TURN + CALLS + "{% endif %}"),
    "no results": turns("{% if m.role in ['system', 'user', 'assistant'] %}" + TURN + CALLS + "{% endif %}"),
    "single calls": turns(refuse("m.tool_calls | length > 1") + TURN + CALLS),
    "the first call only": turns(TURN + CALLS.replace("m.tool_calls", "(m.tool_calls or [])[:1]")),
    "calls or text": turns("<{{ m.role }}>{% if m.tool_calls %}" + CALLS + "{% else %}{{ m.content }}{% endif %}"),
    "text or reasoning": turns(refuse("m.tool_calls and m.content and m.thinking") + TURN + "{{ m.thinking }}" + CALLS),
    "text after the results": turns(
        "{% if not m.tool_calls %}" + TURN + "{% endif %}" + CALLS + "{% if m.role == 'tool' and not loop.first "
        "and loop.previtem.tool_calls %}{{ loop.previtem.content }}{% endif %}"
    ),
    "ids of nine": turns(
        refuse("m.role == 'tool' and m.tool_call_id | length != 9")
        + TURN
        + "{{ m.tool_call_id }}"
        + CALLS.replace("<call>", "<call>{{ c.id }}")
    ),
    "named results": turns(TURN + "{% if m.role == 'tool' %}{{ '@' + m.name }}{% endif %}" + CALLS),
    "arguments as text": turns(TURN + CALLS.replace("c.function.arguments | tojson", "'' + c.function.arguments")),
    "arguments as items": turns(TURN + CALLS.replace("| tojson", "| items | list")),
    "null content": turns("{% if m.content is none %}" + CALLS + "{% else %}" + TURN + "{% endif %}"),
    "parts": turns("<{{ m.role }}>{% for part in m.content %}{{ part.text }}{% endfor %}" + CALLS),
    "reasoning always": turns(refuse("m.role == 'assistant' and m.reasoning_content is undefined") + TURN + CALLS),
    "full tools": turns(
        TURN + CALLS,
        "{% for t in tools %}<def>{{ t.function.name + t.function.description }}"
        "{% for name, p in t.function.parameters.properties.items() %}{{ name + p.description }}{% endfor %}"
        "{% endfor %}",
    ),
    "functions": turns(TURN + CALLS, "{{ '<def>' + functions + datetime }}"),
    "a generator": turns(TURN + CALLS, "<def>{{ (tools or []) | map(attribute='function') | tojson }}"),
    "a queue": turns(TURN + CALLS + "{{ queue.append(m.role) or queue.pop(0) }}", "{% set queue = [] %}" + LIST_TOOLS),
}
WITHOUT_CALLS = ("no tools", "no calls", "alternating, with no system")


def prompt(source, chat, tools=(), kwargs=None, **fields):
    kwargs = json.dumps(kwargs) if kwargs is not None else ""
    params = SamplingParams(messages=json.dumps(chat), tools=json.dumps(tools), chat_template_kwargs=kwargs, **fields)
    return ChatTemplate(source, {}).prompt(params).text


@pytest.mark.parametrize("name", TEMPLATES)
def test_ordinary_histories_lose_nothing_and_keep_the_template_s_own_form(name):
    assert histories.misses_of(TEMPLATES[name]) == {}
    template = ChatTemplate(TEMPLATES[name], {})
    for chat, tools in histories.HISTORIES.values():
        text = template.render(json.dumps(chat), json.dumps(tools))
        if name not in WITHOUT_CALLS:
            assert text.count("<call>") == sum(len(message.get("tool_calls", ())) for message in chat)
            assert "You can call" not in text


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_long_random_history_loses_nothing(name):
    rng, chat = random.Random(name), []
    for number in range(60):
        made = [histories.call(f"{number}-{n}", "f", f'{{"a": "kept_{number}_{n}_"}}') for n in range(rng.randrange(4))]
        if made:
            chat.append(calls(*made, content=rng.choice([None, f"kept_{number}_text"])))
            chat += [histories.result(call["id"], f"kept_{number}_result_{n}") for n, call in enumerate(made)]
        else:
            chat.append(says(rng.choice(["user", "assistant", "system"]), f"kept_{number}_text"))
    text = prompt(TEMPLATES[name], [*chat, AGAIN], TOOLS)
    assert [word for word in histories.KEPT.findall(json.dumps(chat)) if word not in text] == []


def test_what_a_template_takes_is_rendered_as_transformers_does():
    call = {"id": "x", "function": {"name": "kept_tide", "arguments": {"port": "Délos"}}}
    chat = [SYSTEM, SYSTEM, ASK, ASK, calls(call, call, content="So.", reasoning="Hm."), LOW, HIGH, SYSTEM]
    source = turns("{{ m | dictsort | tojson }}{# tool #}")
    theirs = tiny.byte_level_tokenizer().apply_chat_template(
        chat, TOOLS, chat_template=source, add_generation_prompt=True, tokenize=False
    )
    assert prompt(source, chat, TOOLS) == theirs


@pytest.mark.parametrize(
    ("name", "chat", "expected"),
    [
        ("alternating, with no system", [SYSTEM, ASK, AGAIN], "<user>rules\n\nquestion\n\nagain"),
        ("alternating, with no system", [ANSWER, ASK], "<user>...<assistant>answer<user>question"),
        ("a first system only", [SYSTEM, SYSTEM, ASK, SYSTEM], "<system>rules\n\nrules<user>question<user>rules"),
        (
            "single calls",
            [calls(DELOS, SAMOS), LOW, HIGH],
            '<assistant><call>tide{"port": "delos"}<tool>high<assistant><call>tide{"port": "samos"}<tool>low',
        ),
        (
            "calls or text",
            [calls(DELOS, content="So."), HIGH],
            '<assistant>So.<assistant><call>tide{"port": "delos"}<tool>high',
        ),
        (
            "text after the results",
            [calls(DELOS, content="So."), HIGH],
            '<assistant>So.<call>tide{"port": "delos"}<tool>high',
        ),
        (
            "text or reasoning",
            [calls(DELOS, content="So.", reasoning="Hm."), HIGH],
            '<assistant>Hm.\n\nSo.<call>tide{"port": "delos"}<tool>high',
        ),
        (
            "ids of nine",
            [calls(DELOS, SAMOS), LOW, HIGH],
            '<assistant><call>000000000tide{"port": "delos"}<call>000000001tide{"port": "samos"}'
            "<tool>low000000001<tool>high000000000",
        ),
        ("named results", [calls(DELOS), HIGH], '<assistant><call>tide{"port": "delos"}<tool>high@tide'),
        ("arguments as text", [calls(histories.call("1", "f", '{"a":1}'))], '<assistant><call>f{"a":1}'),
        ("arguments as items", [calls(histories.call("1", "f", ""))], "<assistant><call>f[]"),
        ("arguments as items", [calls(histories.call("1", "f", "{"))], "<assistant><call>f[('arguments', '{')]"),
        ("no calls", [calls(DELOS), HIGH], '<assistant>{"name": "tide", "arguments": {"port": "delos"}}<tool>high'),
        ("anything", [says("assistant", None, function_call={"name": "f"})], "<assistant><call>f{}"),
    ],
)
def test_only_what_the_template_cannot_take_is_rewritten(name, chat, expected):
    assert prompt(TEMPLATES[name], chat).replace("kept_", "") == expected + "<assistant>"


@pytest.mark.parametrize(
    ("source", "role"),
    [
        (turns(TURN, "Obey the developer. "), "<system>"),
        (turns("{% if m.role in ['system', 'user'] %}" + TURN + "{% endif %}", "Obey the developer. "), "<system>"),
        (turns("{% if m.role in ['developer', 'user'] %}" + TURN + "{% endif %}"), "<developer>"),
    ],
)
def test_a_developer_is_the_system_unless_the_template_has_that_role(source, role):
    assert role + "Answer in Greek." in prompt(source, [says("developer", "Answer in Greek."), ASK])


@pytest.mark.parametrize(
    "shown",
    [
        "{{ m.reasoning_content }}",
        "{{ m.thinking }}",
        "{{ m.reasoning }}",
        "{{ m.tool_plan }}",
        "{% if m.content is not string %}{{ m.content[0].thinking }}{% endif %}",
    ],
)
def test_reasoning_reaches_the_key_that_the_template_reads(shown):
    source = turns("{% if m.content is string %}" + TURN + "{% endif %}" + shown + CALLS)
    assert "Hm.<call>" in prompt(source, [ASK, calls(DELOS, reasoning_content="Hm."), HIGH])


def test_with_tool_choice_none_there_are_no_tools_but_past_calls():
    text = prompt(ANYTHING, histories.LOOP, TOOLS, tool_choice="none")
    assert ("<def>" in text, "<call>kept_tide" in text) == (False, True)


def test_a_family_s_writer_shows_how_to_call_and_writes_past_calls():
    template = ChatTemplate(TEMPLATES["no tools"], {}, write_calls=lambda made: f"CALL {made[0][0]} {made[0][1]}")
    text = template.render(json.dumps(histories.LOOP), json.dumps(TOOLS))
    assert "in this form:\nCALL function_name" in text
    assert "<assistant>CALL kept_tide {'port': 'kept_delos'}<user>" in text


def test_a_turn_is_rendered_alone():
    turn = {name: ChatTemplate(source, {}).render_turn(calls(DELOS), TOOLS) for name, source in TEMPLATES.items()}
    assert turn["reasoning always"] == turn["arguments as text"] == '<assistant><call>kept_tide{"port": "kept_delos"}'
    assert turn["no calls"] is None


@pytest.mark.parametrize(
    ("chat", "fields", "theirs"),
    [
        ([ASK, says("assistant", "It is ")], {}, {"continue_final_message": True}),
        ([ASK], {"continue_final_message": True}, {"continue_final_message": True}),
        ([ASK, ANSWER], {"continue_final_message": False}, {"add_generation_prompt": True}),
        ([ASK, ANSWER], {"add_generation_prompt": False}, {}),
        ([ASK], {"kwargs": {"add_generation_prompt": False}}, {}),
        ([ASK], {"kwargs": {"mood": "calm", "self": 1}}, {"add_generation_prompt": True, "mood": "calm"}),
    ],
)
@pytest.mark.parametrize("trim", ["", "| trim"])
def test_the_end_of_the_prompt_is_as_in_transformers(chat, fields, theirs, trim):
    source = turns("<{{ m.role }}>{{ m.content " + trim + " }}<end>", "{{ mood }}")
    expected = tiny.byte_level_tokenizer().apply_chat_template(chat, chat_template=source, tokenize=False, **theirs)
    assert prompt(source, chat, **fields) == expected


THREE_WORDS = "{% set e = reasoning_effort | default('no_think') %}" + refuse("e not in ['no_think', 'low', 'high']")
SWITCH_AND_EFFORT = (
    refuse("thinking_effort | default('max') not in ['low', 'max']") + "{{ thinking }} {{ thinking_effort }}"
)


@pytest.mark.parametrize(
    ("source", "effort", "kwargs", "expected"),
    [
        ("{{ enable_thinking }}", "", None, ""),
        ("{{ enable_thinking }}", "", {"enable_thinking": False}, "False"),
        ("{{ enable_thinking }}", "none", None, "False"),
        ("{{ enable_thinking }}", "minimal", None, "True"),
        ("{{ enable_thinking }}", "high", {"enable_thinking": False}, "False"),
        ("{{ enable_thinking }}", "", {"reasoning_effort": "none"}, "False"),
        ("{{ thinking }}", "", {"enable_thinking": True}, "True"),
        ("{{ thinking }}", "high", {"enable_thinking": True, "thinking": False}, "False"),
        ("{{ disable_reasoning }}", "none", None, "True"),
        ("{{ thinking_budget }}", "", {"enable_thinking": False}, "0"),
        ("{{ thinking_budget }}", "none", {"thinking_budget": 512}, "512"),
        ("{{ thinking_mode == 'disabled' }}", "none", None, "True"),
        ("{{ reasoning_effort }}", "medium", None, "medium"),
        ("{{ reasoning_effort }}", "xhigh", None, "high"),
        ("{{ reasoning_effort }}", "none", None, "low"),
        ("{{ reasoning_effort }}", "", {"enable_thinking": True}, ""),
        ("{{ reasoning_effort }}", "low", {"reasoning_effort": "ultra"}, "ultra"),
        (THREE_WORDS + "{{ e }}", "none", None, "no_think"),
        (THREE_WORDS + "{{ e }}", "minimal", None, "low"),
        (THREE_WORDS + "{{ e }}", "", {"enable_thinking": True}, "high"),
        (SWITCH_AND_EFFORT, "xhigh", None, "True max"),
        (SWITCH_AND_EFFORT, "none", None, "False "),
        ("no switch", "high", {"enable_thinking": True}, "no switch"),
    ],
)
def test_thinking_reaches_the_template_s_own_switch(source, effort, kwargs, expected):
    text = prompt("{{ messages[0].content }}:" + source, [ASK], kwargs=kwargs, reasoning_effort=effort)
    assert text == f"kept_question:{expected}"


@pytest.mark.parametrize(
    ("source", "chat", "fields", "error"),
    [
        (ANYTHING, [ASK], {"kwargs": {"messages": []}}, "may not set messages"),
        (ANYTHING, [ASK], {"kwargs": {"tools": []}}, "may not set tools"),
        (ANYTHING, [ASK], {"kwargs": [1]}, "must be a JSON object"),
        (ANYTHING, [ASK, calls(DELOS)], {"continue_final_message": True}, "a message with tool_calls"),
        (TEMPLATES["no results"], [says("usr", "Hello")], {}, "has no role 'usr'"),
        ("{{ '-' * width }}", [ASK], {"kwargs": {"width": 10**12}}, "makes more than"),
        (
            "{% set l = [1] %}{% if go %}{% for _ in l %}{{ l.append(1) }}{% endfor %}{% endif %}",
            [ASK],
            {"kwargs": {"go": 1}},
            "items",
        ),
        ("{{ [].append.__globals__.keys() }}", [ASK], {}, "unsafe"),
        ("{{ messages.pop() }}", [ASK], {}, "unsafe"),
        ("{% if %}", [ASK], {}, "Expected an expression"),
    ],
)
def test_bad_requests_and_templates_are_refused(source, chat, fields, error):
    with pytest.raises(RequestError, match=error):
        prompt(source, chat, **fields)
