"""OpenAI's Responses API, through its own client, whose types are the oracle for each object and event."""

import json
from itertools import groupby

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.support.agent import CONTEXT, FUNCTIONS, TIDE, chat_prompt_tokens, named_events

TOOLS = [{"type": "function", **function} for function in FUNCTIONS]
CHAT_TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
DELOS = ("function_call", "tide", {"port": "Delos", "days": 3})
SAMOS = ("function_call", "tide", {"port": "Samos", "days": 1})
CLOCK = ("function_call", "clock", {})
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
VARYING = ("id", "call_id", "created_at", "completed_at", "cached_tokens")


@pytest.fixture(scope="module")
def client(agent):
    return openai.OpenAI(base_url=agent.url + "/v1", api_key="-", max_retries=0)


def steady(value):
    if isinstance(value, dict):
        return {key: steady(each) for key, each in value.items() if key not in VARYING}
    return [*map(steady, value)] if isinstance(value, list) else value


def respond(server, input, **fields):
    """The response, which must be the same whole, at the stream's end, and as the stream's deltas add up."""
    body = {"model": "tgi", "input": input, **fields}
    status, whole = server.call("/v1/responses", body)
    assert status == 200, whole
    events = named_events(server.call("/v1/responses", body | {"stream": True})[1])
    assert [EVENT.validate_python(event).sequence_number for event in events] == [*range(len(events))]
    assert events[-1]["type"] == f"response.{whole['status']}"
    assert steady(events[-1]["response"]) == steady(whole)
    items = events[-1]["response"]["output"]
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == items
    for index, item in enumerate(items):
        deltas = [event for event in events if "delta" in event and event["output_index"] == index]
        part = item["content"][0] if "content" in item else {"text": item["arguments"]}
        assert all(delta["item_id"] == item["id"] for delta in deltas)
        assert "".join(delta["delta"] for delta in deltas) == part["text"]
        assert [each for delta in deltas for each in delta.get("logprobs", [])] == part.get("logprobs", [])
    return Response.model_validate(whole)


def said(response):
    return [
        (item.type, item.name, json.loads(item.arguments))
        if item.type == "function_call"
        else (item.type, item.content[0].text)
        for item in response.output
    ]


def test_text_has_the_same_counts_as_its_chat(agent, client):
    request = {"model": "tgi", "instructions": "Be brief.", "input": "Go on.", "max_output_tokens": 40}
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Go on."}]
    chat = client.chat.completions.create(model="tgi", messages=messages).usage
    with client.responses.stream(**request) as stream:
        kinds = [kind.removeprefix("response.") for kind, _ in groupby(event.type for event in stream)]
        streamed = stream.get_final_response()
    assert kinds == [
        *("created", "in_progress", "output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done", "completed"),
    ]
    for response in (client.responses.create(**request), streamed):
        assert (response.output_text, response.status) == ("Fair winds to you.", "completed")
        counts = (response.usage.input_tokens, response.usage.output_tokens, response.usage.total_tokens)
        assert counts == (chat.prompt_tokens, chat.completion_tokens, chat.total_tokens)
        assert 0 < response.usage.input_tokens_details.cached_tokens < chat.prompt_tokens


@pytest.mark.parametrize(
    ("input", "fields", "expected"),
    [
        ("@think", {}, [("reasoning", "Three banks of oars."), ("message", "It has 170.")]),
        ("@think", {"reasoning": {"effort": "none"}}, [("message", "It has 170.")]),
        ("@think", {"chat_template_kwargs": {"enable_thinking": False}}, [("message", "It has 170.")]),
        ("Go on.", {"stop": " to"}, [("message", "Fair winds")]),
        ("@two_calls", {"tools": TOOLS}, [DELOS, CLOCK]),
        ("@two_calls", {"tools": TOOLS, "parallel_tool_calls": False}, [DELOS]),
        ("@two_calls", {"tools": TOOLS, "tool_choice": {"type": "function", "name": "tide"}}, [DELOS]),
        ("@call_then_text", {"tools": TOOLS}, [SAMOS, ("message", "One moment.")]),
        ("@text_then_call", {"tools": TOOLS}, [("message", "One moment."), SAMOS]),
        ("@voyage", {"tools": TOOLS, "tool_choice": "required"}, [("reasoning", "The tide first."), DELOS]),
    ],
)
def test_items_come_in_the_model_s_order(agent, input, fields, expected):
    response = respond(agent, input, **fields)
    assert (said(response), response.status) == (expected, "completed")
    assert (response.usage.output_tokens_details.reasoning_tokens > 0) == (expected[0][0] == "reasoning")


def test_tool_choice_holds_the_model_back(agent):
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "clock"}]}
    fields = {"tools": TOOLS, "max_output_tokens": 60, "temperature": 0}
    assert said(respond(agent, "@call", tool_choice=allowed, **fields))[0] == CLOCK
    assert "function_call" not in [item.type for item in respond(agent, "@call", tool_choice="none", **fields).output]


def test_structured_text_follows_free_reasoning(agent, client):
    class Tide(pydantic.BaseModel):
        port: str
        days: int

    response = client.responses.parse(model="tgi", input="@think_json", text_format=Tide)
    assert (response.output[0].content[0].text, response.output_parsed) == ("A port.", Tide(port="Delos", days=3))
    only_samos = {"type": "json_schema", "name": "port", "schema": {"const": {"port": "Samos"}}}
    assert json.loads(respond(agent, "@json", text={"format": only_samos}).output_text) == {"port": "Samos"}
    fields = {"text": {"format": {"type": "json_object"}}, "reasoning": {"effort": "none"}, "max_output_tokens": 1}
    assert respond(agent, "Go on.", **fields).output_text.startswith("{")


def test_the_limit_on_tokens_leaves_the_last_item_incomplete(agent):
    response = respond(agent, "@think", max_output_tokens=11)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert ([item.status for item in response.output], response.output_text) == (["completed", "incomplete"], "It")
    length = respond(agent, "@call", tools=TOOLS).usage.output_tokens
    assert respond(agent, "@call", tools=TOOLS, max_output_tokens=length - 4).output == []
    [call] = respond(agent, "@call", tools=TOOLS, tool_choice="required", max_output_tokens=length - 4).output
    assert (call.status, call.name) == ("incomplete", "tide")
    assert call.arguments and '{"port": "Delos", "days": 3'.startswith(call.arguments)


def test_log_probabilities_are_those_of_the_message_alone(agent):
    response = respond(agent, "@think_rower", tools=TOOLS, include=["message.output_text.logprobs"], top_logprobs=2)
    [part] = response.output[1].content
    expected = [list(b"Row"), [32], [240, 159], [154], [163]]
    assert (part.text, [token.bytes for token in part.logprobs]) == ("Row 🚣", expected)
    assert [(len(token.top_logprobs), token.top_logprobs[0].bytes) for token in part.logprobs] == [
        (2, each) for each in expected
    ]


def test_a_history_of_items_gives_the_prompt_of_its_chat(agent):
    first = respond(agent, "@ebb", tools=TOOLS)
    call = first.output[-1]
    items = [
        {"role": "developer", "content": [{"type": "input_text", "text": "Be brief."}]},
        {"type": "message", "role": "user", "content": "When?"},
        *(item.model_dump() for item in first.output),
        {"type": "function_call_output", "call_id": call.call_id, "output": [{"type": "input_text", "text": "@noon"}]},
    ]
    calls = [{"id": call.call_id, "type": "function", "function": {"name": "clock", "arguments": "{}"}}]
    chat = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "When?"},
        {"role": "assistant", "content": "One moment.", "reasoning_content": "Now the hour.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": call.call_id, "content": "@noon"},
    ]
    response = respond(agent, items, tools=TOOLS)
    assert response.output_text == "Sail at noon."
    assert response.usage.input_tokens == chat_prompt_tokens(agent, chat, tools=CHAT_TOOLS)


def test_only_an_unfinished_message_is_continued(agent):
    begun = {"role": "assistant", "content": "Fair winds"}
    user = {"role": "user", "content": "Go on."}
    assert respond(agent, [user, begun]).output_text == "Fair winds to you."
    assert respond(agent, [user, begun | {"status": "incomplete"}]).output_text == " to you."


def test_a_request_in_codex_s_manner_with_a_namespace(agent):
    fields = {
        "instructions": "Sail well.",
        "tools": [{"type": "namespace", "name": "sea", "description": "Of the sea.", "tools": TOOLS}],
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "reasoning": {"effort": "medium", "summary": "auto"},
        "prompt_cache_key": "k",
        "client_metadata": {},
        "previous_response_id": None,
    }
    [call] = respond(agent, "@namespaced", **fields).output
    assert (call.namespace, call.name) == ("sea", "tide")
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "@noon"}
    items = [{"role": "user", "content": "When?"}, call.model_dump(), result]
    lengths = [respond(agent, [items[0], items[1] | {"namespace": name}, result], **fields) for name in ("sea", None)]
    assert lengths[0].usage.input_tokens - lengths[1].usage.input_tokens == len("sea__")


IMAGE = [{"type": "input_image", "image_url": "data:image/png;base64,"}]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id: This field is not supported"),
        ({"conversation": {"id": "conv_1"}}, "conversation: "),
        ({"background": True}, "background: "),
        ({"prompt": {"id": "pmpt_1"}}, "prompt: "),
        ({"context_management": [{"type": "compaction"}]}, "context_management: "),
        ({"structured_outputs": {"regex": "a"}}, "structured_outputs is not supported"),
        ({"truncation": "auto"}, "truncation: "),
        ({"text": {"verbosity": "low"}}, "text.verbosity: "),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "'item_reference' is not supported"),
        ({"input": [{"id": "msg_1"}]}, "'item_reference' is not supported"),
        ({"input": [{"type": "web_search_call", "id": "ws_1"}]}, "'web_search_call' is not supported"),
        ({"input": [{"role": "user", "content": IMAGE}]}, "takes only text"),
        ({"input": [{"type": "function_call_output", "call_id": "1", "output": IMAGE}]}, "takes only text"),
        ({"input": [{"type": ["message"]}]}, "input.0: "),
        ({"input": [7]}, "input.0: "),
        ({"input": []}, "input is empty"),
        ({"tools": [{"type": "web_search"}]}, "tools.0: The type 'web_search' is not supported"),
        ({"tools": CHAT_TOOLS}, "name: Field required"),
        ({"tool_choice": {"type": "file_search"}}, "'file_search' is not supported"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "name": "oar"}}, "oar"),
        ({"text": {"format": {"type": "json_schema", "name": "x"}}}, '"schema"'),
        ({"text": {"format": {"type": "json_schema", "schema": TIDE | {"type": "oar"}}}}, "text.format"),
        ({"reasoning": {"effort": "heroic"}}, "reasoning.effort must be one of"),
        ({"max_output_tokens": 0}, "max_output_tokens must be at least 1"),
    ],
)
def test_what_is_not_served_is_refused_by_name(agent, fields, words):
    for stream in (False, True):
        status, body = agent.call("/v1/responses", {"input": "Go on.", "stream": stream} | fields)
        assert (status, body["error"]["type"]) == (400, "invalid_request_error"), body
        assert words in body["error"]["message"]


@pytest.mark.parametrize(("length", "most"), [(CONTEXT, 1), (CONTEXT * 100, 1), (100, CONTEXT)])
def test_a_full_context_has_its_own_code(agent, length, most):
    text = "x" * length
    bodies = {
        "/v1/responses": {"input": text, "max_output_tokens": most},
        "/v1/chat/completions": {"messages": [{"role": "user", "content": text}], "max_tokens": most},
        "/v1/completions": {"prompt": text, "max_tokens": most},
    }
    for path, request in bodies.items():
        for stream in (False, True):
            status, body = agent.call(path, request | {"stream": stream})
            assert (status, body["error"]["code"], body["error_type"]) == (400, "context_length_exceeded", "validation")
    assert "truncate" not in agent.call("/v1/responses", bodies["/v1/responses"])[1]["error"]["message"]
    assert agent.call("/generate", {"inputs": text, "parameters": {"max_new_tokens": most}})[0] == 422
