"""Formats other than the `agent` fixture's, each chosen from its checkpoint by a real server."""

import json
import os

import pytest

from tests.support import scripted
from tests.support.calls import TOOLS
from tests.support.chats import chat, client_of
from tests.support.server import Faults, Server, wait_for

DELOS = ("tide", {"port": "Delos", "days": 3})
EDIT = {"code": "    if tired:\n        rest()", "line": 12, "label": "34", "save": True, "tags": ["a", "b"]}


def template(call):
    """`call` writes one call, whose function is `f`."""
    calls = f"{{% for call in m.tool_calls %}}{{% set f = call.function %}}{call}{{% endfor %}}"
    turns = f"{{% for m in messages %}}{{{{ m.role }}}}\n{{{{ m.content }}}}{calls}<|im_end|>{{% endfor %}}"
    return "{{ tools | tojson if tools }}" + turns + "{% if add_generation_prompt %}assistant\n{% endif %}"


def test_marks_that_are_special_tokens(tmp_path):
    says = ["[TOOL_CALLS]", "tide", "[ARGS]", '{"port": ', '"Delos", ', '"days": 3}']
    says += ["[TOOL_CALLS]", "clock", "[ARGS]", "{}"]
    source = template("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}")
    folder = scripted.save(tmp_path, {"": says}, source, special=["[TOOL_CALLS]", "[ARGS]"])
    with Server.serve("--model-id", folder) as server:
        assert "tool calls are read as mistral" in server.log
        for choice in ("auto", "required"):
            answer = chat(client_of(server), "When?", tools=TOOLS, tool_choice=choice)
            assert answer == (None, None, [DELOS, ("clock", {})], "tool_calls")


def test_an_unknown_format_falls_back_on_a_forced_call(tmp_path):
    call = ['{"name": "', "tide", '", "arguments": ', '{"port": ', '"Delos", ', '"days": 3}', "}"]
    scripts = {"": ["Fair", " winds."], "@call": ["One", " moment.", "<act>", *call, "</act>"]}
    source = template("<act>{{ f.name }}{% for key in f.arguments %} --{{ key }}{% endfor %}</act>")
    with Server.serve("--model-id", scripted.save(tmp_path, scripts, source, special=["<act>", "</act>"])) as server:
        assert "a format that Trireme cannot read" in server.log and "once the model writes <act>" in server.log
        client = client_of(server)
        assert chat(client, "When?", tools=TOOLS) == (None, "Fair winds.", [], "stop")
        assert chat(client, "@call", tools=TOOLS) == (None, "One moment.", [DELOS], "tool_calls")
        assert chat(client, "@call", tools=TOOLS, tool_choice="required") == (None, None, [DELOS], "tool_calls")


def xml_call(name, arguments):
    pieces = ["<tool_call>", f"\n<function={name}>\n"]
    for key, value in arguments.items():
        pieces += [f"<parameter={key}>\n", value if isinstance(value, str) else json.dumps(value), "\n</parameter>\n"]
    return [*pieces, "</function>\n", "</tool_call>"]


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return Faults(tmp_path_factory.mktemp("faults"))


@pytest.fixture(scope="module")
def coder(tmp_path_factory, faults):
    """A model in Qwen3-Coder's manner, on a server that speculates."""
    each = "{% for key, value in f.arguments | items %}<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}"
    source = template(f"<tool_call>\n<function={{{{ f.name }}}}>\n{each}</function>\n</tool_call>")
    scripts = {
        "": xml_call("edit", EDIT),
        "@wrong": ["I", " will", " call.", "\n", *xml_call("oar", {})],
    }
    folder = scripted.save(tmp_path_factory.mktemp("coder"), scripts, source, added=["<tool_call>", "</tool_call>"])
    with Server.serve("--model-id", folder, "--speculate", 4, env=os.environ | faults.environment) as server:
        yield server


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_tagged_arguments_take_the_schema_s_types_and_keep_their_indentation(coder, choice):
    answer = chat(client_of(coder), "Go on.", tools=TOOLS, tool_choice=choice)
    assert answer == (None, None, [("edit", EDIT)], "tool_calls")


def test_draft_tokens_cannot_lead_a_call_out_of_its_grammar(coder):
    """The history has the script's own tokens, so they are proposed as drafts. They call a tool that is not offered."""
    history = [
        {"role": "user", "content": "@wrong"},
        {"role": "assistant", "content": "I will call.\n<tool_call>\n<function=oar>\n</function>\n</tool_call>"},
    ]
    body = {"messages": [*history, history[0]], "tools": TOOLS[1:2], "max_tokens": 100, "temperature": 0}
    message = coder.call("/v1/chat/completions", body)[1]["choices"][0]["message"]
    assert (message["content"], message["tool_calls"][0]["function"]["name"]) == ("I will call.", "clock")


def test_a_call_outlives_the_shard_that_began_it(coder, faults):
    def read(stream):
        return "".join(call.function.arguments for c in stream for call in c.choices[0].delta.tool_calls or ())

    def start():
        messages = [{"role": "user", "content": "Go on."}]
        # With the pieces' own tokens banned the model spells them, which takes long enough to be interrupted.
        bias = dict.fromkeys(map(str, range(256, 256 + pieces)), -100)
        return client_of(coder).chat.completions.create(
            model="tgi", messages=messages, tools=TOOLS, tool_choice="required", stream=True, logit_bias=bias
        )

    pieces = coder.call("/tokenize", {"prompt": "<|im_end|>"})[1]["tokens"][0] - 256
    with faults("slow"):
        stream = iter(start())
        begun = ""
        while "if" not in begun:
            begun += read([next(stream)])
        coder.ranks()[0].kill()
    assert json.loads(begun + read(stream)) == EDIT
    wait_for(lambda: "1 request" in coder.log)
    assert coder.metric("engine_restarts_total") == 1
