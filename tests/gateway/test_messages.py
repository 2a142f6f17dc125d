"""Anthropic's Messages API, through its own client, whose types are the oracle for each object and event."""

import json
from itertools import groupby

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent

from tests.support.agent import CONTEXT, FUNCTIONS, TIDE, chat_prompt_tokens, named_events

TOOLS = [{"name": f["name"], "description": f["description"], "input_schema": f["parameters"]} for f in FUNCTIONS]
CHAT_TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
DELOS = ("tide", {"port": "Delos", "days": 3})
SAMOS = ("tide", {"port": "Samos", "days": 1})
CLOCK = ("clock", {})
THOUGHT = [("thinking", "Three banks of oars."), ("text", "It has 170.")]
CACHE = {"cache_control": {"type": "ephemeral"}}
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)


@pytest.fixture(scope="module")
def client(agent):
    return anthropic.Anthropic(base_url=agent.url, api_key="-", max_retries=0)


def user(content):
    return {"role": "user", "content": content}


def said(message):
    return [
        (block.name, block.input) if block.type == "tool_use" else (block.type, getattr(block, block.type))
        for block in message.content
    ]


def ask(client, messages, max_tokens=100, **fields):
    """The message, which must be the same whole and as the client joins its stream."""
    messages = [user(messages)] if isinstance(messages, str) else messages
    request = {"model": "tgi", "messages": messages, "max_tokens": max_tokens, **fields}
    whole = Message.model_validate(client.messages.with_raw_response.create(**request).json())
    with client.messages.stream(**request) as stream:
        streamed = stream.get_final_message()
    assert said(streamed) == said(whole)
    assert (streamed.stop_reason, streamed.stop_sequence) == (whole.stop_reason, whole.stop_sequence)
    assert streamed.usage.model_dump() == whole.usage.model_dump()
    signatures = [[getattr(block, "signature", None) for block in each.content] for each in (streamed, whole)]
    assert signatures[0] == signatures[1]
    return whole


def test_text_has_the_same_counts_as_its_chat(agent, client):
    chat = [{"role": "system", "content": "Be brief."}, user("Go on.")]
    counts = agent.call("/v1/chat/completions", {"messages": chat})[1]["usage"]
    message = ask(client, "Go on.", system="Be brief.", max_tokens=40)
    assert (said(message), message.stop_reason) == ([("text", "Fair winds to you.")], "end_turn")
    assert (message.usage.input_tokens, message.usage.output_tokens) == (
        counts["prompt_tokens"],
        counts["completion_tokens"],
    )

    body = {"model": "tgi", "system": "Be brief.", "messages": [user("Go on.")], "max_tokens": 40, "stream": True}
    events = [*map(EVENT.validate_python, named_events(agent.call("/v1/messages", body)[1]))]
    assert [kind for kind, _ in groupby(event.type for event in events)] == [
        *("message_start", "content_block_start", "content_block_delta", "content_block_stop"),
        *("message_delta", "message_stop"),
    ]
    assert events[0].message.usage.input_tokens == counts["prompt_tokens"]


@pytest.mark.parametrize(
    ("text", "fields", "expected", "reason"),
    [
        ("@think", {}, THOUGHT, "end_turn"),
        ("@think", {"thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}}, THOUGHT, "end_turn"),
        ("@think", {"thinking": {"type": "enabled", "budget_tokens": 1024}}, THOUGHT, "end_turn"),
        ("@think", {"thinking": {"type": "disabled"}}, THOUGHT[1:], "end_turn"),
        ("@think", {"max_tokens": 4}, [("thinking", "Three banks")], "max_tokens"),
        ("@two_calls", {"tools": TOOLS}, [DELOS, CLOCK], "tool_use"),
        ("@two_calls", {"tools": TOOLS, "tool_choice": {"type": "tool", "name": "tide"}}, [DELOS], "tool_use"),
        (
            "@two_calls",
            {"tools": TOOLS, "tool_choice": {"type": "any", "disable_parallel_tool_use": True}},
            [DELOS],
            "tool_use",
        ),
        ("@call_then_text", {"tools": TOOLS}, [SAMOS, ("text", "One moment.")], "tool_use"),
        ("@ebb", {"tools": TOOLS}, [("thinking", "Now the hour."), ("text", "One moment."), CLOCK], "tool_use"),
    ],
)
def test_blocks_come_in_the_model_s_order(client, text, fields, expected, reason):
    message = ask(client, text, **fields)
    assert (said(message), message.stop_reason) == (expected, reason)
    assert (message.usage.output_tokens_details.thinking_tokens > 0) == (expected[0][0] == "thinking")


def test_the_model_is_held_to_its_budget_its_tools_and_its_format(client):
    (_, thinking), answer = said(ask(client, "@think", thinking={"type": "enabled", "budget_tokens": 3}))
    assert thinking.startswith("Three") and "oars" not in thinking and answer == THOUGHT[1]
    greedy = {"tools": TOOLS, "extra_body": {"temperature": 0}}
    assert said(ask(client, "@call", tool_choice={"type": "tool", "name": "clock"}, **greedy)) == [CLOCK]
    assert all(block.type == "text" for block in ask(client, "@call", tool_choice={"type": "none"}, **greedy).content)
    only_samos = {"type": "json_schema", "schema": {"const": {"port": "Samos"}}}
    assert json.loads(ask(client, "@json", output_config={"format": only_samos}).content[0].text) == {"port": "Samos"}


def test_stop_sequences_and_prefill(client):
    message = ask(client, "Go on.", stop_sequences=["never", " to"])
    assert said(message) == [("text", "Fair winds")]
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", " to")
    for begun, rest in (("Fair winds", " to you."), ("", "Fair winds to you.")):
        assert said(ask(client, [user("Go on."), {"role": "assistant", "content": begun}])) == [("text", rest)]


def test_a_call_that_is_cut_short_keeps_its_finished_values(client):
    forced = {"tools": TOOLS, "tool_choice": {"type": "any"}}  # A call this short is otherwise held back, and dropped.
    length = ask(client, "@call", **forced).usage.output_tokens
    messages = [ask(client, "@call", **forced, max_tokens=most) for most in range(length - 7, length - 2)]
    assert {message.stop_reason for message in messages} == {"max_tokens"}
    assert [("tide", {"port": "Delos"})] in map(said, messages)


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_history_of_blocks_gives_the_prompt_of_its_chat(agent, client, display):
    fields = {"system": "Be brief.", "tools": TOOLS, "thinking": {"type": "adaptive", "display": display}}
    first = ask(client, "@ebb", **fields)
    assert first.content[0].thinking == ("" if display == "omitted" else "Now the hour.")
    id = first.content[-1].id
    result = {"type": "tool_result", "tool_use_id": id, "content": [{"type": "text", "text": "Fog"}], "is_error": True}
    messages = [
        user("When?"),
        {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "abc"}, *first.content]},
        user([result]),
    ]
    calls = [{"id": id, "type": "function", "function": {"name": "clock", "arguments": "{}"}}]
    chat = [
        {"role": "system", "content": "Be brief."},
        user("When?"),
        {"role": "assistant", "content": "One moment.", "reasoning_content": "Now the hour.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": id, "content": "Error: Fog"},
    ]
    expected = chat_prompt_tokens(agent, chat, tools=CHAT_TOOLS)
    assert ask(client, messages, **fields).usage.input_tokens == expected
    assert client.messages.count_tokens(model="tgi", messages=messages, **fields).input_tokens == expected


def test_requests_in_claude_code_s_manner_share_their_prefix(client):
    def request(number):
        return {
            "model": "tgi",
            "system": [
                {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2; cch={number};"},
                {"type": "text", "text": "You are a helmsman. " * 10, **CACHE},
            ],
            "messages": [user([{"type": "text", "text": "@call", **CACHE}]), {"role": "system", "content": "Calm."}],
            "tools": [tool | {"input_schema": tool["input_schema"] | {"title": "Input"}} for tool in TOOLS],
            "thinking": {"type": "adaptive"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            "betas": ["interleaved-thinking-2025-05-14"],
        }

    length = client.beta.messages.count_tokens(**request(1)).input_tokens
    first, second = (
        client.beta.messages.create(**request(n), max_tokens=99, metadata={"user_id": "u"}) for n in (1, 2)
    )
    assert said(first) == said(second) == [DELOS]
    assert [each.usage.input_tokens + each.usage.cache_read_input_tokens for each in (first, second)] == [length] * 2
    assert first.usage.cache_read_input_tokens < length / 2 < second.usage.cache_read_input_tokens


IMAGE = [{"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"max_tokens": None}, "max_tokens: Field required"),
        ({"messages": []}, "messages: "),
        ({"messages": [{"role": "tool", "content": "x"}]}, "messages.0.role: "),
        ({"messages": [user(IMAGE)]}, "takes only text"),
        ({"messages": [user([{"type": "tool_result", "tool_use_id": "1", "content": IMAGE}])]}, "takes only text"),
        ({"messages": [user([{"type": "tool_use", "id": "1", "name": "tide"}])]}, "whose role is assistant"),
        ({"messages": [user([{"text": "x"}])]}, "It has no type"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "'web_search_20250305' is not supported"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool"}}, "needs a name"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "oar"}}, "oar"),
        ({"tool_choice": {"type": "any"}}, "tool_choice"),
        ({"thread": {"type": "create"}}, "thread is not supported"),
        ({"mcp_servers": [{"name": "sea"}]}, "mcp_servers: This field is not supported"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "'compact_20260112' is not supported"),
        ({"thinking": {"type": "enabled", "budget_tokens": -1}}, "thinking.budget_tokens must be at least 0"),
        ({"output_format": {"type": "json_schema", "schema": TIDE | {"type": "oar"}}}, "output_format"),
        ({"temperature": -1}, "temperature must be"),
        ({"messages": [user("x" * CONTEXT)]}, "prompt is too long: "),
        ({"max_tokens": CONTEXT}, "prompt is too long: "),
    ],
)
def test_what_is_not_served_is_refused_by_name(agent, fields, words):
    for stream in (False, True):
        request = {"messages": [user("Go on.")], "max_tokens": 9, "stream": stream}
        status, body = agent.call("/v1/messages", request | fields)
        assert (status, body["type"], body["error"]["type"]) == (400, "error", "invalid_request_error"), body
        assert words in body["error"]["message"]


def test_a_prompt_beyond_the_context_can_be_counted(client):
    short, long = (client.messages.count_tokens(model="tgi", messages=[user("x" * n)]) for n in (1, 2 * CONTEXT + 1))
    assert long.input_tokens - short.input_tokens == 2 * CONTEXT
