"""Tools for the tests of tool calls, and a way to run the parser over text that is cut into pieces."""

import json
from itertools import pairwise

from trireme.config.request import SamplingParams
from trireme.text.parsers.formats import REASONING_FORMATS, TOOL_FORMATS
from trireme.text.parsers.parser import ResponseParser
from trireme.text.parsers.parts import join
from trireme.text.parsers.plan import plan_response
from trireme.text.parsers.syntax import NO_REASONING, ResponseFormat


def tool(name, required=(), **properties):
    properties = {key: {"type": kind} if isinstance(kind, str) else kind for key, kind in properties.items()}
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


TOOLS = [
    tool("tide", ["port"], port="string", days="integer"),
    tool("clock"),
    tool("edit", code="string", line="integer", label="string", save="boolean", tags="array"),
]


def format_of(tools, reasoning=None):
    return ResponseFormat(TOOL_FORMATS[tools], REASONING_FORMATS[reasoning] if reasoning else NO_REASONING)


def parser_for(format, tools=TOOLS, prompt="", continued=None, **fields):
    params = SamplingParams(tools=json.dumps(tools), parse_response=True, **fields)
    return ResponseParser(format, plan_response(format, params, "", prompt, continued)[0])


def read(format, text, cuts=(), cut_short=False, **request):
    """The reasoning, the content, and each call's name and the text of its arguments."""
    parser = parser_for(format, **request)
    edges = [0, *sorted(cut % (len(text) + 1) for cut in cuts), len(text)]
    parts = [part for start, stop in pairwise(edges) for part in parser.push(text[start:stop])]
    message = join(parts + parser.finish(cut_short))
    return message.reasoning, message.content, [(call.name, call.arguments) for call in message.calls]


def read_decoded(format, text, **options):
    """The same with the arguments decoded, after a check that a character at a time gives what the whole does."""
    reasoning, content, calls = whole = read(format, text, **options)
    assert read(format, text, range(len(text)), **options) == whole
    return reasoning, content, [(name, json.loads(arguments)) for name, arguments in calls]
