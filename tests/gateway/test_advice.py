"""Each error's advice is followed as it is written, on the route that gave it, and must then succeed."""

import json
import re
from types import SimpleNamespace

import pytest

from tests.support import tiny
from tests.support.agent import CONTEXT, FUNCTIONS
from tests.support.server import TRIREME, Server
from trireme.config.options import ModelOptions
from trireme.gateway.errors import GatewayError
from trireme.preflight.setup import prepare
from trireme.repository.configs import write_repository

COMPLETIONS, CHAT, RESPONSES, MESSAGES = "/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"
TRITON = "triton"
LONG = "~" * (CONTEXT + 100)
TOOLS = [{"type": "function", "function": FUNCTIONS[1]}]
# The ensemble's names, which no dialect has.
OWN_NAMES = r"\b(text_input|input_ids|truncate|stop_words|guided_decoding_guide\w*|parse_response|allowed_tools)\b"


def user(text):
    return [{"role": "user", "content": text}]


def asking(route, text="Hi"):
    """A request that succeeds, with a short text."""
    return {
        COMPLETIONS: {"prompt": text, "max_tokens": 3},
        RESPONSES: {"input": text, "max_output_tokens": 3},
        TRITON: {"text_input": text, "max_tokens": 3},
        **{each: {"messages": user(text), "max_tokens": 3} for each in (CHAT, MESSAGES)},
    }.get(route, {"inputs": text, "parameters": {"max_new_tokens": 3}})


def changed(body, fields):
    """None leaves a field out. TGI's fields go into `parameters`."""
    if "inputs" in body:
        return body | {"parameters": changed(body["parameters"], fields)}
    return {name: value for name, value in (body | fields).items() if value is not None}


def send(server, route, body, ensemble="ensemble"):
    return server.post(f"{ensemble}/generate", body) if route == TRITON else server.call(route, body)


def refusal(server, route, body, **options):
    status, answer = send(server, route, body, **options)
    assert status != 200, answer
    message = answer["error"] if isinstance(answer["error"], str) else answer["error"]["message"]
    assert route == TRITON or not re.search(
        OWN_NAMES.replace("|truncate", "" if "inputs" in body else "|truncate"), message
    )
    return message


def assert_succeeds(server, route, body, **options):
    status, answer = send(server, route, body, **options)
    assert status == 200, answer


@pytest.mark.parametrize("length", [CONTEXT + 100, 1_000_000])
@pytest.mark.parametrize("route", ["/", "/generate", "/generate_stream", "/invocations", COMPLETIONS, CHAT, TRITON])
def test_a_long_prompt_is_answered_once_it_is_truncated_as_advised(agent, route, length):
    body = asking(route, "~" * length)
    field, count = re.search(r"Shorten it, or set (\w+) to (\d+)\.$", refusal(agent, route, body)).groups()
    assert int(count) == CONTEXT - 3
    assert_succeeds(agent, route, changed(body, {field: int(count)}))


def test_so_is_a_long_list_of_ids(agent):
    body = asking(COMPLETIONS, [7] * (CONTEXT + 100))
    field, count = re.search(r"or set (\w+) to (\d+)\.$", refusal(agent, COMPLETIONS, body)).groups()
    assert_succeeds(agent, COMPLETIONS, changed(body, {field: int(count)}))


@pytest.mark.parametrize("route", [RESPONSES, MESSAGES])
def test_a_route_that_cannot_truncate_does_not_advise_it(agent, route):
    assert refusal(agent, route, asking(route, LONG)).endswith(f"max_input_tokens is {CONTEXT - 1}. Shorten it.")


@pytest.mark.parametrize(
    ("route", "field"),
    [
        *[(route, "max_tokens") for route in (COMPLETIONS, CHAT, MESSAGES, TRITON)],
        (CHAT, "max_completion_tokens"),
        (RESPONSES, "max_output_tokens"),
        ("/generate", "max_new_tokens"),
    ],
)
def test_the_limit_on_the_answer_is_named_as_it_was_sent(agent, route, field):
    body = changed(asking(route), {field: CONTEXT})
    named, count = re.search(r"Set (\w+) to at most (\d+)\.$", refusal(agent, route, body)).groups()
    assert_succeeds(agent, route, changed(body, {named: int(count)}))


ANY_JSON = {"format": {"type": "json_object"}}
CHAT_AS_PROMPT = {"messages": json.dumps(user("Hi")), "text_input": None, "input_ids": None}
PAST_CALL = [{"type": "function_call", "call_id": "1", "name": "f"}, {"role": "assistant", "status": "incomplete"}]
RESULT = {"type": "function_call_output", "call_id": "1", "output": "Done"}
MISTAKES = [
    # The route, the mistake, its advice, and the fields that follow the advice.
    ("/generate", {"best_of": 2, "do_sample": True, "temperature": 0}, "a temperature above 0", {"temperature": 1}),
    ("/generate_stream", {"decoder_input_details": True}, "Leave them out", {"decoder_input_details": None}),
    ("/generate", {"grammar": {"type": "regex", "value": ""}}, "not an empty one", {"grammar": {"type": "json"}}),
    (COMPLETIONS, {"guided_regex": ""}, "not an empty one", {"guided_regex": "a"}),
    (COMPLETIONS, {"guided_regex": "a", "min_tokens": 1}, "Leave out ignore_eos and min_tokens", {"min_tokens": None}),
    (COMPLETIONS, {"min_tokens": 4}, "Lower the first or raise the second", {"max_tokens": 4}),
    (COMPLETIONS, {"use_beam_search": True}, "with n", {"use_beam_search": None, "n": 2}),
    (COMPLETIONS, {"cache_salt": "a"}, "Leave it out", {"cache_salt": None}),
    (CHAT, {"tool_choice": "required"}, "tools has no such function. Add it", {"tools": TOOLS}),
    (CHAT, {"max_completion_tokens": 0}, "max_completion_tokens must be at least 1", {"max_completion_tokens": 1}),
    (CHAT, {"chat_template": "a"}, "Leave it out", {"chat_template": None}),
    (CHAT, {"chat_template_kwargs": {"tools": []}}, "Leave it out", {"chat_template_kwargs": None, "tools": TOOLS}),
    (RESPONSES, {"allowed_token_ids": [1]}, "Use text.format", {"allowed_token_ids": None, "text": ANY_JSON}),
    (RESPONSES, {"structural_tag": "a"}, "Use text.format", {"structural_tag": None, "text": ANY_JSON}),
    (RESPONSES, {"use_beam_search": True}, "Send a request for each sample", {"use_beam_search": None}),
    (RESPONSES, {"input": user("a") * 10_001}, "input may hold 10000 messages", {"input": user("a")}),
    (
        RESPONSES,
        {"input": PAST_CALL},
        "The model cannot continue.*Send their results",
        {"input": [PAST_CALL[0], RESULT]},
    ),
    (RESPONSES, {"tool_choice": "required"}, "Add it", {"tools": [{"type": "function", **FUNCTIONS[1]}]}),
    (MESSAGES, {"tool_choice": {"type": "any"}}, "asks for a call", {"tools": [{"name": "f", "input_schema": {}}]}),
    (
        MESSAGES,
        {"output_format": {"type": "json_schema", "schema": {"type": "oar"}}},
        "^output_format cannot be followed.*Correct it",
        {"output_format": {"type": "json_schema", "schema": {"type": "object"}}},
    ),
    (TRITON, {"tools": json.dumps(TOOLS)}, "Send messages with them, as the prompt", CHAT_AS_PROMPT),
    (TRITON, {"reasoning_effort": "low"}, "Send messages with it, as the prompt", CHAT_AS_PROMPT),
    (TRITON, {"text_input": None, "input_ids": [7], "parse_response": True}, "Send messages instead", CHAT_AS_PROMPT),
    (TRITON, {"thinking_token_budget": 1}, "Set parse_response", {"parse_response": True}),
]


@pytest.mark.parametrize(("route", "mistake", "advice", "fix"), MISTAKES, ids=[each[2] for each in MISTAKES])
def test_a_mistake_is_mended_by_its_advice(agent, route, mistake, advice, fix):
    body = changed(asking(route), mistake)
    assert re.search(advice, refusal(agent, route, body))
    assert_succeeds(agent, route, changed(body, fix))


def test_the_user_s_own_words_are_not_renamed(agent):
    body = asking(RESPONSES) | {"tools": [{"type": "function", "name": "max_tokens_"}]}
    message = refusal(agent, RESPONSES, body | {"tool_choice": {"type": "function", "name": "max_tokens"}})
    assert message == "tool_choice names 'max_tokens', but tools has no such function. Did you mean max_tokens_?"


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("The prompt's max_tokens, and the model's max_tokens.", "The prompt's limit, and the model's limit."),
        (
            "max_tokens isn't \"it's max_tokens\" or 'a\\'max_tokens'.",
            "limit isn't \"it's max_tokens\" or 'a\\'max_tokens'.",
        ),
        ("max_tokens is bad: no\nmax_tokens, or set truncate.", "limit is bad: no\nmax_tokens, or set truncate."),
        ("Shorten it, or set truncate to 5. Did you mean max_tokens?", "Shorten it. Did you mean max_tokens?"),
    ],
)
def test_only_our_own_words_are_renamed(message, expected):
    error = GatewayError("validation", message)
    assert error.with_field_names({"max_tokens": "limit", "truncate": ""}).message == expected


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Two models and no default. `bare` has no chat template, and that of `deaf` leaves the assistant out."""
    root = tmp_path_factory.mktemp("advice")
    templates = {"bare": "", "deaf": "{% for m in messages if m.role != 'assistant' %}{{ m.content }}{% endfor %}"}
    for name, template in templates.items():
        path = tiny.llama(root / name).folder / "chat_template.jinja"
        path.write_text(template) if template else path.unlink()
        write_repository(prepare(ModelOptions.parse({"model_id": root / name})), root / "repository", name)
    flags = [
        "--model-control-mode=explicit",
        "--disable-auto-complete-config",
        *(f"--load-model={n}" for n in templates),
    ]
    with (
        Server.repository(root / "repository", *flags) as triton,
        Server.start([TRIREME, "gateway", "--triton", f"127.0.0.1:{triton.grpc_port}"], "Ready:") as gateway,
    ):
        yield SimpleNamespace(triton=triton, gateway=gateway)


def test_a_route_whose_body_has_no_model_advises_the_query(site):
    assert "no default. Add ?model= to the path" in refusal(site.gateway, "/generate", asking("/generate"))
    assert_succeeds(site.gateway, "/generate?model=bare", asking("/generate"))
    assert "no default. Set `model`" in refusal(site.gateway, COMPLETIONS, asking(COMPLETIONS))
    assert_succeeds(site.gateway, COMPLETIONS, asking(COMPLETIONS) | {"model": "bare"})


@pytest.mark.parametrize(
    ("route", "ending", "other_route", "other_body"),
    [
        (CHAT, ", or use /v1/completions.", COMPLETIONS, {"prompt": "Hi"}),
        ("/tokenize", ", or send prompt instead.", "/tokenize", {"prompt": "Hi"}),
        ("/chat_tokenize", ", or send inputs to /tokenize.", "/tokenize", {"inputs": "Hi"}),
        *[(route, ".", None, None) for route in (RESPONSES, MESSAGES, f"{MESSAGES}/count_tokens")],
    ],
)
def test_a_model_without_a_template(site, route, ending, other_route, other_body):
    message = refusal(site.gateway, f"{route}?model=bare", asking(RESPONSES if route == RESPONSES else CHAT))
    assert message.endswith(f"Start the server with --chat-template{ending}")
    if other_route:
        assert_succeeds(site.gateway, f"{other_route}?model=bare", other_body)


def test_a_model_without_a_template_on_triton_s_port(site):
    message = refusal(site.triton, TRITON, {"messages": json.dumps(user("Hi"))}, ensemble="bare")
    assert message.endswith("or send text_input instead.")
    assert_succeeds(site.triton, TRITON, asking(TRITON), ensemble="bare")


def test_a_last_message_that_the_template_leaves_out(site):
    begun = {"role": "assistant", "content": "Well"}
    chat = asking(CHAT) | {"model": "deaf", "messages": [*user("Hi"), begun]}
    assert refusal(site.gateway, CHAT, chat).endswith("Set continue_final_message to false.")
    assert_succeeds(site.gateway, CHAT, chat | {"continue_final_message": False})

    assert refusal(site.gateway, MESSAGES, chat).endswith("End messages with the user's.")
    assert_succeeds(site.gateway, MESSAGES, chat | {"messages": [*chat["messages"], *user("Go on")]})

    def with_status(status):
        return asking(RESPONSES, [*user("Hi"), begun | {"status": status}]) | {"model": "deaf"}

    assert refusal(site.gateway, RESPONSES, with_status("incomplete")).endswith("Set its status to completed.")
    assert_succeeds(site.gateway, RESPONSES, with_status("completed"))
