"""The model behind the `agent` fixture: a template in Qwen3's manner, and what the model says under it."""

import json

from tests.support import scripted

CONTEXT = 8192
TEMPLATE = r"""
{%- set has_system = messages[0].role == 'system' %}
{%- if tools or has_system %}
    {{- '<|im_start|>system\n' + (messages[0].content if has_system else '') }}
    {%- if tools %}
        {{- '\n\n' if has_system }}
        {{- 'These functions are at hand:\n<tools>\n' }}
        {%- for tool in tools %}{{ tool | tojson + '\n' }}{% endfor %}
        {{- '</tools>\nCall one so:\n<tool_call>\n{"name": NAME, "arguments": OBJECT}\n</tool_call>' }}
    {%- endif %}
    {{- '<|im_end|>\n' }}
{%- endif %}
{%- for message in messages[1 if has_system else 0:] %}
    {%- if message.role == 'assistant' %}
        {{- '<|im_start|>assistant\n' }}
        {%- if message.reasoning_content %}
            {{- '<think>\n' + message.reasoning_content + '\n</think>\n\n' }}
        {%- endif %}
        {{- message.content or '' }}
        {%- for call in message.tool_calls or [] %}
            {{- '\n' if message.content or not loop.first }}
            {{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}
            {{- call.function.arguments if call.function.arguments is string else call.function.arguments | tojson }}
            {{- '}\n</tool_call>' }}
        {%- endfor %}
    {%- elif message.role == 'tool' %}
        {{- '<|im_start|>user\n<tool_response>\n' + message.content + '\n</tool_response>' }}
    {%- else %}
        {{- '<|im_start|>' + message.role + '\n' + message.content }}
    {%- endif %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' }}
    {%- if enable_thinking is defined and not enable_thinking %}
        {{- '<think>\n\n</think>\n\n' }}
    {%- endif %}
{%- endif %}
""".strip()

TIDE = {
    "type": "object",
    "properties": {"port": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["port", "days"],
}
CLOCK = {"type": "object", "properties": {}}
FUNCTIONS = [
    {"name": "tide", "description": "The tides of a port.", "parameters": TIDE},
    {"name": "clock", "description": "The hour.", "parameters": CLOCK},
]


def think(*pieces):
    return ["<think>", "\n", *pieces, "\n", "</think>", "\n\n"]


def call(name, *arguments):
    return ["<tool_call>", '\n{"name": "', name, '", "arguments": ', *arguments, "}\n", "</tool_call>"]


DELOS = call("tide", '{"port": ', '"Delos", ', '"days": 3}')
SAMOS = call("tide", '{"port": ', '"Samos", ', '"days": 1}')

# The last cue in the prompt chooses the script. See scripted.py.
SCRIPTS = {
    "": ["Fair", " winds", " to", " you", "."],
    "@think": [*think("Three", " banks", " of", " oars", "."), "It", " has", " 170", "."],
    "@muse": ["<think>", "No", " end", "."],
    "@rower": [b"\xf0\x9f", b"\x9a", b"\xa3"],
    "@json": ['{"port": ', '"Delos", ', '"days": 3}'],
    "@think_json": [*think("A", " port", "."), '{"port": ', '"Delos", ', '"days": 3}'],
    "@set": ['{"value": ', "[2, 3]}"],
    "@path": ['{"value": ', '"/tmp/log"}'],
    "@price": ['{"value": ', '"2.50"}'],
    "@call": DELOS,
    # It is long enough to be sent before it is whole.
    "@long_call": call(
        "tide",
        '{"port": "',
        "The harbour of Delos, between the sacred lake and Mount Kynthos",
        ", or",
        " Samos",
        '", "days": 3}',
    ),
    "@two_calls": [*DELOS, "\n", *call("clock", "{}")],
    "@call_then_text": [*SAMOS, "\n", "One", " moment", "."],
    "@text_then_call": ["One", " moment", ".", "\n", *SAMOS],
    "@namespaced": call("sea__tide", '{"port": ', '"Delos", ', '"days": 3}'),
    "@think_rower": [*think("Row", "."), "Row", " ", b"\xf0\x9f", b"\x9a", b"\xa3", "\n", *call("clock", "{}")],
    # A loop: the user says @voyage, `tide` answers with @ebb, and `clock` with @noon.
    "@voyage": [*think("The", " tide", " first", "."), *DELOS],
    "@ebb": [*think("Now", " the", " hour", "."), "One", " moment", ".", "\n", *call("clock", "{}")],
    "@noon": [*think("All", " is", " known", "."), "Sail", " at", " noon", "."],
}


def save(folder):
    added = [f"<{slash}{name}>" for name in ("think", "tool_call", "tool_response") for slash in ("", "/")]
    return scripted.save(folder, SCRIPTS, TEMPLATE, special=["<|im_start|>"], added=added, context=CONTEXT)


def chat_prompt_tokens(server, messages, **fields):
    """The length of a chat's prompt at /v1/chat/completions."""
    status, body = server.call("/v1/chat/completions", {"messages": messages, "max_tokens": 1, **fields})
    assert status == 200, body
    return body["usage"]["prompt_tokens"]


def named_events(text):
    """The data of server-sent events, each of which must be named after its type."""
    events = []
    for event in filter(None, text.split("\n\n")):
        name, data = event.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events
