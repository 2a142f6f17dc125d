"""Each family's format of tool calls and of reasoning, as data. syntax.py says how to read it.

The names are those of vLLM's --tool-call-parser and --reasoning-parser, where it has the format.
"""

from dataclasses import replace
from typing import Any

from trireme.text.parsers.syntax import CallFormat, Json, Literals, ReasoningFormat, Tagged

_TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")


def _object(opening: str, closing: str = "", keys: tuple[str, ...] = ("arguments",), **rest: Any) -> CallFormat:
    """{"name": …, "arguments": {…}}"""
    heads = tuple(f'{{"name": "{{name}}", "{key}": ' for key in keys)
    return CallFormat(opening, heads, Json(in_object=True), ("}",), closing, **rest)


def _list(opening: str, closing: str = "", **rest: Any) -> CallFormat:
    """A JSON list of such objects."""
    return _object(opening + "[", "]" + closing, separator=", ", **rest)


def _python(opening: str, closing: str, **rest: Any) -> CallFormat:
    """[f(a=1), g()]"""
    return CallFormat(opening + "[", ("{name}(",), Literals("="), (")",), "]" + closing, ", ", **rest)


def _function_tags(opening: str, closing: str, padded: bool) -> CallFormat:
    """<function=f><parameter=a>1</parameter></function>"""
    arguments = Tagged("<parameter={key}>", "</parameter>\n", padded)
    return CallFormat(opening + "\n", ("<function={name}>\n",), arguments, ("</function>",), "\n" + closing)


def _invoke_tags(section: str, prefix: str = "", attribute: str = "") -> CallFormat:
    """<invoke name="f"><parameter name="a">1</parameter></invoke>, in a section."""
    types = {type: str(type == "string").lower() for type in _TYPES} if attribute else {}
    arguments = Tagged(f'<{prefix}parameter name="{{key}}"{attribute}>', f"</{prefix}parameter>\n", types=types)
    head = f'<{prefix}invoke name="{{name}}">\n'
    return CallFormat(f"<{section}>\n", (head,), arguments, (f"</{prefix}invoke>",), f"\n</{section}>", "\n")


def _dsml(section: str, space: str = "") -> tuple[CallFormat, ...]:
    prefix = f"｜DSML｜{space}"
    return (_invoke_tags(prefix + section, prefix, ' string="{type}"'),)


def _key_value_tags(prefix: str = "", suffix: str = "") -> Tagged:
    """<arg_key>a</arg_key><arg_value>1</arg_value>"""
    key, value = f"{prefix}arg_key{suffix}", f"{prefix}arg_value{suffix}"
    return Tagged(f"<{key}>{{key}}</{key}>\n<{value}>", f"</{value}>\n")


def _deepseek(head: str, tail: str) -> tuple[CallFormat, ...]:
    heads, tails = ("<｜tool▁call▁begin｜>" + head,), (tail + "<｜tool▁call▁end｜>",)
    return (CallFormat("<｜tool▁calls▁begin｜>", heads, Json(), tails, "<｜tool▁calls▁end｜>", "\n"),)


def _gemma(opening: str, closing: str, quote: str) -> tuple[CallFormat, ...]:
    return (CallFormat(opening, ("call:{name}{",), Literals(":", quote), ("}",), closing),)


def _harmony(opening: str, channels: tuple[str, ...] = ("",)) -> CallFormat:
    """The recipient may stand before the channel or after it."""
    content_types = (" <|constrain|>json", " <|constrain|> json", " json", " code", "")
    heads = tuple(f"{{name}}{channel}{type}<|message|>" for channel in channels for type in content_types)
    return CallFormat(opening + " to=functions.", heads, Json(), leading=True, clue="<|channel|>")


def _command_r(opening: str, head: str, closing: str) -> tuple[CallFormat, ...]:
    return (CallFormat(opening + "[\n    ", (head,), Json(in_object=True), ("}",), "\n]" + closing, ",\n    "),)


_BARE: dict[str, Any] = {"leading": True, "bare": True}
_BOTH_KEYS = ("arguments", "parameters")
_HERMES = _object("<tool_call>\n", "\n</tool_call>")
_BARE_OBJECT = _object("", keys=_BOTH_KEYS, **_BARE)
# Models that write JSON calls sometimes leave out their marks, or write a code block instead.
_UNMARKED = (
    _BARE_OBJECT,
    _list("", **_BARE),
    _object("```json\n", "\n```", **_BARE),
    _object("```\n", "\n```", **_BARE),
)
_LLAMA_3 = _object("", keys=("parameters", "arguments"), separator="; ", **_BARE)
_PYTHON_LIST = _python("", "", **_BARE)
_FUNCTION_JSON = CallFormat("<function=", ("{name}>",), Json(), ("</function>",))
_QWEN_XML = replace(_function_tags("<tool_call>", "</tool_call>", padded=True), ends_reasoning=True)
_MISTRAL = CallFormat("[TOOL_CALLS]", ("{name}[ARGS]", "{name}[CALL_ID]{id}[ARGS]"), Json())
_MISTRAL_LIST = replace(_list("[TOOL_CALLS] "), tails=("}", ', "id": "{id}"}'))

# A family's first format is its own, which a grammar forces. The others are what its models also write.
# Without a flag, the first family that fits the checkpoint is taken.
TOOL_FORMATS: dict[str, tuple[CallFormat, ...]] = {
    "qwen3_xml": (_QWEN_XML, replace(_QWEN_XML, opening="<function=", heads=("{name}>\n",), ends_reasoning=False)),
    "glm45": (CallFormat("<tool_call>", ("{name}\n",), _key_value_tags(), ("</tool_call>",)),),
    "hermes": (_HERMES, *_UNMARKED),
    "mistral": (_MISTRAL, _MISTRAL_LIST),
    "mistral_v3": (_MISTRAL_LIST, _MISTRAL, *_UNMARKED),
    "deepseek_v3": _deepseek("function<｜tool▁sep｜>{name}\n```json\n", "\n```"),
    "deepseek_v31": _deepseek("{name}<｜tool▁sep｜>", ""),
    "deepseek_v32": _dsml("function_calls"),
    "deepseek_v4": _dsml("tool_calls"),
    "deepseek_v41": _dsml("calls", space=" "),
    "kimi_k2": (
        CallFormat(
            "<|tool_calls_section_begin|>",
            tuple(
                f"<|tool_call_begin|>{prefix}{{name}}:{{index}} <|tool_call_argument_begin|>"
                for prefix in ("functions.", "")
            ),
            Json(),
            ("<|tool_call_end|>",),
            "<|tool_calls_section_end|>",
            separator="",
            ends_reasoning=True,
            id="functions.{name}:{index}",
        ),
    ),
    "kimi_k3": (
        CallFormat(
            "<|open|>tools<|sep|>",
            ('<|open|>call tool="{name}" index="{index}"<|sep|>',),
            Tagged(
                '<|open|>argument key="{key}" type="{type}"<|sep|>',
                "<|close|>argument<|sep|>",
                types={type: type for type in _TYPES} | {"integer": "number"},
            ),
            ("<|close|>call<|sep|>",),
            "<|close|>tools<|sep|>",
            separator="",
        ),
    ),
    "minimax_m2": (_invoke_tags("minimax:tool_call"),),
    "minimax": (_object("<tool_calls>\n", "\n</tool_calls>", separator="\n"),),
    "gemma4": _gemma("<|tool_call>", "<tool_call|>", '<|"|>'),
    "functiongemma": _gemma("<start_function_call>", "<end_function_call>", "<escape>"),
    "lfm2": (_python("<|tool_call_start|>", "<|tool_call_end|>"), _list("<|tool_call_start|>", "<|tool_call_end|>")),
    "granite": (_list("<|tool_call|>"), _list("<tool_call>"), *_UNMARKED),
    "cohere_command3": _command_r(
        "<|START_ACTION|>", '{"tool_call_id": "{index}", "tool_name": "{name}", "parameters": ', "<|END_ACTION|>"
    ),
    "command_r": _command_r("Action: ```json\n", '{"tool_name": "{name}", "parameters": ', "\n```"),
    "openai": (
        _harmony("<|channel|>commentary"),
        _harmony("<|channel|>analysis"),
        _harmony("", channels=("<|channel|>commentary", "<|channel|>analysis")),
    ),
    "seed_oss": (_function_tags("<seed:tool_call>", "</seed:tool_call>", padded=False),),
    "apertus": (CallFormat("<|tools_prefix|>[", ('{"{name}": ',), Json(), ("}",), "]<|tools_suffix|>", ", "),),
    "apriel": (_list("<tool_calls>", "</tool_calls>"),),
    "nemotron_json": (_list("<TOOLCALL>", "</TOOLCALL>"),),
    "firefunction": (_list("functools"),),
    "gigachat3": (_object("<|function_call|>"),),
    "gigachat3_role": (_object("<|message_sep|>\n\nfunction call<|role_sep|>\n"),),
    "hy_v3": (
        CallFormat(
            "<tool_calls:opensource>\n",
            ("<tool_call:opensource>{name}<tool_sep:opensource>\n",),
            _key_value_tags(suffix=":opensource"),
            ("</tool_call:opensource>",),
            "\n</tool_calls:opensource>",
            separator="\n",
        ),
    ),
    "k2_horizon": (
        CallFormat(
            "<ifm|tool_calls>\n",
            ("<ifm|tool_call>{name}\n",),
            _key_value_tags(prefix="ifm|"),
            ("</ifm|tool_call>",),
            "\n</ifm|tool_calls>",
            separator="\n",
        ),
    ),
    "minicpm5": (
        CallFormat(
            '<function name="',
            ('{name}">',),
            Tagged('<param name="{key}">', "</param>", wrapper=("<![CDATA[", "]]>")),
            ("</function>",),
        ),
    ),
    "muse": (_invoke_tags("atem:function_calls", "atem:"),),
    "inkling": (
        CallFormat("", ('{name}<|content_invoke_tool_json|>{"name": "{name}", "args": ',), Json(), ("}",), **_BARE),
    ),
    "solar_open": (
        CallFormat(
            "<|tool_calls|>",
            ("<|tool_call:begin|>{id}<|tool_call:name|>{name}<|tool_call:args|>",),
            Json(),
            ("<|tool_call:end|>",),
            separator="",
        ),
    ),
    "functionary": (_FUNCTION_JSON,),
    # <|python_tag|> also starts code for Llama's built-in tools, so it alone does not open a call.
    "llama3_json": (_LLAMA_3, replace(_LLAMA_3, opening="<|python_tag|>", leading=False), _FUNCTION_JSON, *_UNMARKED),
    "llama4_pythonic": (_PYTHON_LIST, _python("<|python_start|>", "<|python_end|>"), _LLAMA_3),
    "llama4_json": (
        _LLAMA_3,
        _object("<|python_start|>", "<|python_end|>", keys=("parameters",), separator=""),
        _object("<|python_start|><|python_end|>", keys=("parameters",), separator="", **_BARE),
        _python("<|python_start|>", "<|python_end|>"),
        _PYTHON_LIST,
    ),
    # For a model with no format of its own, or one that is unknown.
    "json": (*_UNMARKED, _HERMES),
}


def forced_after(opening: str) -> CallFormat:
    """For a model whose own format is unknown: once it writes that format's opening, a grammar forces a JSON call."""
    return _object(opening + " ", ends_answer=True)


TOOL_ALIASES = {
    "qwen3_coder": "qwen3_xml",
    "step3p5": "qwen3_xml",
    "glm47": "glm45",
    "granite4": "hermes",
    "cohere_command4": "cohere_command3",
    "pythonic": "llama4_pythonic",
    "xlam": "json",
}


def _tags(name: str) -> ReasoningFormat:
    return ReasoningFormat((f"<{name}>",), (f"</{name}>",))


# Without a flag, the first format that fits the checkpoint is taken.
REASONING_FORMATS: dict[str, ReasoningFormat] = {
    "openai_gptoss": ReasoningFormat(
        # A message to one of the model's built-in tools, which nobody here can run, counts as reasoning.
        openings=(
            "<|channel|>analysis<|message|>",
            "<|channel|>analysis {any}<|message|>",
            "<|channel|>commentary to={any}<|message|>",
            " to={any}<|channel|>{any}<|message|>",
        ),
        closings=("<|end|>", "<|call|><|start|>assistant"),
        headers=(
            "<|start|>assistant",
            "<|channel|>final<|message|>",
            "<|channel|>final <|constrain|>json<|message|>",
            "<|channel|>{any}<|message|>",
        ),
        footers=("<|end|>", "<|call|>"),
        clue="<|channel|>analysis",
    ),
    "muse": ReasoningFormat(
        (" to=self<|message|>",),
        ("<|eom|>",),
        headers=("<|start|>assistant", " to=user<|message|>", " to={any}<|message|>", "<|message|>"),
        footers=("<|eom|>",),
        clue="to=self",
    ),
    "kimi_k3": ReasoningFormat(
        ("<|open|>think<|sep|>",),
        ("<|close|>think<|sep|>", "<|open|>response<|sep|>"),
        headers=("<|open|>response<|sep|>",),
        footers=("<|close|>response<|sep|>", "<|close|>message<|sep|>"),
    ),
    "cohere_command3": ReasoningFormat(
        ("<|START_THINKING|>",),
        ("<|END_THINKING|>",),
        headers=("<|START_RESPONSE|>", "<|START_TEXT|>"),
        footers=("<|END_RESPONSE|>", "<|END_TEXT|>"),
    ),
    "inkling": ReasoningFormat(
        ("<|content_thinking|>",),
        ("<|end_message|>",),
        headers=("<|message_model|>", "<|content_text|>"),
        footers=("<|end_message|>",),
        clue="<|content_thinking|>",
    ),
    "solar_open": ReasoningFormat(
        ("<|think|>",),
        ("<|end|>",),
        headers=("<|begin|>assistant", "<|content|>"),
        footers=("<|end|>",),
        clue="<|begin|>assistant",
    ),
    "apriel": ReasoningFormat(
        ("Here are my reasoning steps:",), ("[BEGIN FINAL RESPONSE]",), footers=("[END FINAL RESPONSE]",)
    ),
    "granite": ReasoningFormat(
        ("<think>",), ("</think>",), ("<response>",), ("</response>",), clue="<response></response>"
    ),
    "gemma4": ReasoningFormat(("<|channel>thought",), ("<channel|>",), anywhere=True),
    "mistral": ReasoningFormat(("[THINK]",), ("[/THINK]",), anywhere=True),
    "apertus": ReasoningFormat(("<|inner_prefix|>",), ("<|inner_suffix|>",)),
    "seed_oss": _tags("seed:think"),
    "minimax_m3": _tags("mm:think"),
    "k2_horizon": _tags("ifm|think"),
    "hy_v3": _tags("think:opensource"),
    "deepseek_r1": _tags("think"),
}
REASONING_ALIASES = {
    **dict.fromkeys(("qwen3", "deepseek_v3", "deepseek_v4", "glm45", "glm47", "kimi_k2"), "deepseek_r1"),
    **dict.fromkeys(("minimax_m2", "nemotron_v3", "olmo3", "step3", "step3p5"), "deepseek_r1"),
    "cohere_command4": "cohere_command3",
}
