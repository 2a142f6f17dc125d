"""A checkpoint's formats are chosen from its template and its tokens, with no flag."""

import json

import pytest

from tests.support.calls import TOOLS
from tests.support.server import run
from trireme import LoadError
from trireme.config.options import ModelOptions
from trireme.config.request import SamplingParams
from trireme.preflight.setup import prepare
from trireme.text.chat import ChatTemplate
from trireme.text.parsers.detect import choose
from trireme.text.parsers.formats import REASONING_ALIASES, REASONING_FORMATS, TOOL_ALIASES, TOOL_FORMATS

EACH = "{% for key, value in f.arguments.items() %}"
OBJECT = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
UNKNOWN = f"<act>{OBJECT}</act>"


def template(call="", lead="{{ tools | tojson }}"):
    calls = f"{{% for call in m.tool_calls %}}{{% set f = call.function %}}{call}{{% endfor %}}"
    turns = f"{{% for m in messages %}}{{{{ m.role }}}}: {{{{ m.content }}}}{calls}<end>{{% endfor %}}"
    return lead + turns + "{% if add_generation_prompt %}assistant: {% endif %}"


@pytest.mark.parametrize(
    ("source", "tokens", "tools", "reasoning"),
    [
        (template(f"<tool_call>{OBJECT}</tool_call>"), ["<think>"], "hermes", "deepseek_r1"),
        (
            template(
                f"<tool_call><function={{{{ f.name }}}}>{EACH}<parameter={{{{ key }}}}>{{{{ value }}}}</parameter>"
                "{% endfor %}</function></tool_call>"
            ),
            [],
            "qwen3_xml",
            None,
        ),
        (template("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"), ["[THINK]"], "mistral", "mistral"),
        (template(f"[TOOL_CALLS][{OBJECT}]"), ["[ARGS]"], "mistral_v3", None),
        (template(OBJECT), [], "llama3_json", None),
        (template(f"<|python_start|><|python_end|>{OBJECT}"), [], "llama4_json", None),
        (
            template(f'[{{{{ f.name }}}}({EACH}{{{{ key }}}}="{{{{ value }}}}", {{% endfor %}})]'),
            [],
            "llama4_pythonic",
            None,
        ),
        # These do not write calls.
        (template(), ["<|tool_call_start|>"], "lfm2", None),
        (template(), ["<tool_call>"], "hermes", None),
        (template(lead="{{ tools }} Write <tool_call><function=f><parameter=a>."), ["<tool_call>"], "qwen3_xml", None),
        (template(lead="{{ tools }}<|channel|>analysis"), [], "openai", "openai_gptoss"),
        # These know no tools.
        (template(lead=""), ["<tool_call>"], "json", None),
        (template(lead="{# </think> #}"), [], "json", "deepseek_r1"),
        (None, [], "json", None),
        ("{% broken", [], "json", None),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_the_formats_are_found(source, tokens, tools, reasoning):
    formats = choose(ChatTemplate(source, {}), tokens)
    assert (formats.tools, formats.reasoning, formats.is_unreadable) == (tools, reasoning, False)


def test_the_flags_override_and_take_vllm_s_names():
    hermes = ChatTemplate(template(f"<think></think><tool_call>{OBJECT}</tool_call>"), {})
    formats = choose(hermes, [], "qwen3_coder", "none")
    assert (formats.tools, formats.reasoning) == ("qwen3_xml", None)
    assert set(TOOL_ALIASES.values()) <= TOOL_FORMATS.keys()
    assert set(REASONING_ALIASES.values()) <= REASONING_FORMATS.keys()
    with pytest.raises(LoadError, match=r"--tool-call-parser cannot be 'hermse'. Did you mean hermes"):
        prepare(ModelOptions.parse({"tool_call_parser": "hermse"}))


def test_check_says_when_a_template_s_calls_cannot_be_read(llama):
    def notes(call):
        return json.loads(run("check", "--json", "--model-id", llama.folder, "--chat-template", template(call)).stdout)

    assert any("cannot read" in note and "tool_choice required" in note for note in notes(UNKNOWN)["notes"])
    assert "tool calls are read as hermes" in notes(f"<tool_call>{OBJECT}</tool_call>")["notes"]


@pytest.mark.parametrize(
    ("call", "opening"),
    [(UNKNOWN, "<act>"), ("DO {{ f.name }} WITH {{ f.arguments }}", "DO"), ("{{ f.name }}! {{ f.arguments }}", "")],
)
def test_the_opening_of_an_unknown_format_is_found(call, opening):
    formats = choose(ChatTemplate(template(call), {}), [])
    assert (formats.is_unreadable, formats.response.calls[0].opening.strip()) == (True, opening)


def test_past_calls_are_written_in_the_family_s_format_if_the_template_writes_none(llama):
    options = {"model_id": llama.folder, "chat_template": template(), "tool_call_parser": "lfm2"}
    call = {"id": "1", "function": {"name": "tide", "arguments": '{"port": "Delos", "days": 3}'}}
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "tool_calls": [call]}, {"role": "tool"}]
    params = SamplingParams(messages=json.dumps(chat), tools=json.dumps(TOOLS))
    text = prepare(ModelOptions.parse(options)).tokenizer().spans(params).text
    assert '<|tool_call_start|>[tide(port="Delos", days=3)]<|tool_call_end|>' in text
