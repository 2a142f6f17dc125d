"""Reasoning, tool calls and template arguments on /v1/chat/completions. tests/support/agent.py has the scripts."""

from decimal import Decimal
from pathlib import Path

import openai
import pytest
from pydantic import create_model

from tests.support.agent import CONTEXT
from tests.support.chats import chat, client_of

TIDE = {"type": "object", "properties": {"port": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [
    {"type": "function", "function": {"name": "tide", "parameters": TIDE}},
    {"type": "function", "function": {"name": "clock"}},
]
DELOS = ("tide", {"port": "Delos", "days": 3})
SAMOS = ("tide", {"port": "Samos", "days": 1})
CLOCK = ("clock", {})


@pytest.fixture(scope="module")
def client(agent):
    return client_of(agent)


def test_reasoning_is_apart_from_the_content(client):
    assert chat(client, "@think") == ("Three banks of oars.", "It has 170.", [], "stop")
    assert chat(client, "@think", extra_body={"include_reasoning": False}) == (None, "It has 170.", [], "stop")
    usage = client.chat.completions.create(model="tgi", messages=[{"role": "user", "content": "@think"}]).usage
    assert 5 <= usage.completion_tokens_details.reasoning_tokens <= usage.completion_tokens - 5


@pytest.mark.parametrize("fields", [{"chat_template_kwargs": {"enable_thinking": False}}, {"reasoning_effort": "none"}])
def test_thinking_can_be_turned_off(agent, client, fields):
    assert chat(client, "@think", extra_body=fields) == (None, "It has 170.", [], "stop")
    prompt = agent.call("/chat_tokenize", {"messages": [{"role": "user", "content": "Hi"}], **fields})[1]
    assert prompt["templated_text"].endswith("assistant\n<think>\n\n</think>\n\n")


def test_a_thinking_budget(client):
    reasoning, *_ = chat(client, "@think", max_tokens=100, extra_body={"thinking_token_budget": 3})
    assert reasoning in ("Three", "Three banks", "Three banks of")


def test_a_model_that_would_end_while_it_thinks_goes_on_to_its_forced_answer(client):
    assert chat(client, "@muse", extra_body={"guided_choice": ["Yes"]}) == ("No end.", "Yes", [], "stop")


def test_the_end_of_the_prompt(agent, client):
    def prompt(**fields):
        return agent.call("/chat_tokenize", {"messages": messages, **fields})[1]["templated_text"]

    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Fair winds"}]
    assert prompt(continue_final_message=True, add_generation_prompt=False).endswith("assistant\nFair winds")
    assert prompt(continue_final_message=False).endswith("Fair winds<|im_end|>\n<|im_start|>assistant\n")
    assert prompt(continue_final_message=False, add_generation_prompt=False).endswith("Fair winds<|im_end|>\n")


@pytest.mark.parametrize(
    ("cue", "expected"),
    [
        ("", (None, "Fair winds to you.", [], "stop")),
        ("@two_calls", (None, None, [DELOS, CLOCK], "tool_calls")),
        ("@call_then_text", (None, "One moment.", [SAMOS], "tool_calls")),
        ("@ebb", ("Now the hour.", "One moment.", [CLOCK], "tool_calls")),
    ],
)
def test_calls(client, cue, expected):
    assert chat(client, cue, tools=TOOLS) == expected


def test_a_call_that_a_stop_string_cuts_is_not_offered_for_running(agent):
    """Each API has its own way to tell a client to run the calls."""
    ask = {"model": "tgi", "messages": [{"role": "user", "content": "@long_call"}], "max_tokens": 100}
    for stops, reason, status in ((["Samos"], "stop", "incomplete"), (["Naxos"], "tool_calls", "completed")):
        [choice] = agent.call("/v1/chat/completions", ask | {"tools": TOOLS, "stop": stops})[1]["choices"]
        assert (choice["finish_reason"], len(choice["message"]["tool_calls"])) == (reason, 1)
        body = {"input": "@long_call", "tools": [{"type": "function", **TOOLS[0]["function"]}], "stop": stops}
        assert [item["status"] for item in agent.call("/v1/responses", body)[1]["output"]] == [status]


def test_tool_choice(client):
    def calls(cue, **fields):
        return chat(client, cue, tools=TOOLS, **fields)[2]

    def allowed(mode, *tools):
        return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(tools)}}

    assert calls("@two_calls", parallel_tool_calls=False) == [DELOS]
    assert calls("@two_calls", tool_choice={"type": "function", "function": {"name": "tide"}}) == [DELOS]
    assert calls("@call", tool_choice=allowed("required", TOOLS[0])) == [DELOS]
    assert calls("@call", tool_choice="required", response_format={"type": "json_object"}) == [DELOS]
    assert calls("", tool_choice=allowed("auto", TOOLS[0])) == calls("", tool_choice="none") == []
    with pytest.raises(openai.BadRequestError, match="'oar', but tools has no such function"):
        calls("", tool_choice=allowed("auto", {"type": "function", "function": {"name": "oar"}}))


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_beyond_the_context_has_its_own_code(client, stream):
    with pytest.raises(openai.BadRequestError) as error:
        client.chat.completions.create(
            model="tgi", messages=[{"role": "user", "content": "x" * CONTEXT}], stream=stream
        )
    assert error.value.code == "context_length_exceeded"


DECIMAL = {"anyOf": [{"type": "number"}, {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}]}


@pytest.mark.parametrize(
    ("kind", "schema", "cue", "value"),
    [
        (set[int], {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}, "@set", {2, 3}),
        (Path, {"type": "string", "format": "path"}, "@path", Path("/tmp/log")),
        (Decimal, DECIMAL, "@price", Decimal("2.50")),
    ],
)
def test_schemas_as_pydantic_writes_them(client, kind, schema, cue, value):
    """tests/sampling/test_grammar.py has the same schemas with a model that would not keep to them by itself."""
    whole = {"type": "object", "properties": {"value": schema}, "required": ["value"]}
    format = {"type": "json_schema", "json_schema": {"name": "Answer", "schema": whole}}
    _, content, *_ = chat(client, cue, response_format=format, max_tokens=80)
    assert create_model("Answer", value=kind).model_validate_json(content).value == value
