"""Chooses a checkpoint's formats of tool calls and reasoning, from its chat template and its added tokens."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from trireme.config.errors import LoadError, did_you_mean
from trireme.config.options import flag_name
from trireme.config.parsing import Parsing
from trireme.text.chat import ChatTemplate
from trireme.text.parsers.formats import REASONING_ALIASES, REASONING_FORMATS, TOOL_ALIASES, TOOL_FORMATS, forced_after
from trireme.text.parsers.parser import ResponseParser
from trireme.text.parsers.parts import join
from trireme.text.parsers.schema_types import argument_types
from trireme.text.parsers.syntax import NO_REASONING, CallFormat, ResponseFormat, Tagged
from trireme.text.parsers.write import fill

GENERIC = "json"
_TAG_START = re.compile(r"<[^<>{}\s]+>?|\[[A-Z_]+\]")
_UNFINISHED_TAG = re.compile(r"<[^<>\s]*\Z")
_NAME = "find_port"
_ARGUMENTS = {"island": "Delos", "days": 3}
_PROPERTIES = {"island": {"type": "string", "description": "Where"}, "days": {"type": "integer", "description": "When"}}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": ["island"]}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": "Finds one.", "parameters": _PARAMETERS}}]
_CALL = {"id": "call00000", "type": "function", "function": {"name": _NAME, "arguments": _ARGUMENTS}}


@dataclass(frozen=True)
class Formats:
    """The formats that a checkpoint is served with."""

    tools: str  # A key of TOOL_FORMATS.
    reasoning: str | None  # A key of REASONING_FORMATS.
    is_unreadable: bool  # The template has tools in a format that is not among ours.
    response: ResponseFormat

    def notes(self) -> list[str]:
        """For `check` and the start-up message."""
        notes = []
        if self.is_unreadable:
            opening = self.response.calls[0].opening.strip()
            unforced = f", and once the model writes {opening}" if opening else ". Its own calls come back as text"
            notes.append(
                "the chat template has tool calls in a format that Trireme cannot read. A grammar forces one call in "
                f"JSON with tool_choice required or a named tool{unforced}. "
                "If the format is a known one, name it with --tool-call-parser"
            )
        elif self.tools != GENERIC:
            notes.append(f"tool calls are read as {self.tools}")
        if self.reasoning:
            notes.append(f"reasoning is read as {self.reasoning}")
        return notes


def check_flags(tool_call_parser: str, reasoning_parser: str) -> None:
    _check_flag("tool_call_parser", tool_call_parser, ["auto", *TOOL_FORMATS], TOOL_ALIASES)
    _check_flag("reasoning_parser", reasoning_parser, ["auto", "none", *REASONING_FORMATS], REASONING_ALIASES)


def choose(
    template: ChatTemplate,
    added_tokens: Collection[str],
    tool_call_parser: str = "auto",
    reasoning_parser: str = "auto",
) -> Formats:
    """The best evidence is how the template writes a call. The next best is a mark in its source, or a token."""
    source = template.source or ""
    tokens = "\n".join(added_tokens)
    tools: str | None = TOOL_ALIASES.get(tool_call_parser, tool_call_parser)
    unknown_opening = ""
    if tools == "auto":
        turn = template.render_turn({"role": "assistant", "content": "", "tool_calls": [_CALL]}, _TOOLS)
        if turn:
            plain_turn = template.render_turn({"role": "assistant", "content": "Yes."}, _TOOLS) or ""
            tools = _reads(turn, plain_turn)
            unknown_opening = "" if tools else _opening(turn, plain_turn)
        else:
            tools = _mentioned(source) or (_mentioned(tokens) if template.reads_tools else None)
    calls = TOOL_FORMATS[tools or GENERIC]
    if unknown_opening:
        calls = (forced_after(unknown_opening), *calls)
    if not template.reads_tools:  # Then the prompt describes the tools in our words, and asks for plain JSON.
        calls = tuple(dict.fromkeys(calls + TOOL_FORMATS[GENERIC]))

    reasoning: str | None = REASONING_ALIASES.get(reasoning_parser, reasoning_parser)
    if reasoning == "auto":
        thought = template.render_turn({"role": "assistant", "content": "Yes.", "reasoning_content": "Hm."}, [])
        reasoning = _reasoning_in(source + (thought or "")) or _reasoning_in(tokens)
    elif reasoning == "none":
        reasoning = None
    format = ResponseFormat(calls, REASONING_FORMATS[reasoning] if reasoning else NO_REASONING)
    return Formats(tools or GENERIC, reasoning, tools is None and template.reads_tools, format)


def _reads(turn: str, plain_turn: str) -> str | None:
    """The family that reads the call in `turn` back. `plain_turn` is one that has only text.

    A family's own marks count most. Without marks, a call must stand where text would, as anything may be around it.
    """
    own = [(name, formats[0]) for name, formats in TOOL_FORMATS.items()]
    others = [(name, format) for name, formats in TOOL_FORMATS.items() for format in formats[1:]]
    for name, format in own + others:
        first = (format.opening + fill(format.heads[0], _NAME)).split()[0][:4]
        starts = [match.start() for match in re.finditer(re.escape(first), turn)]
        if format.bare and "<" not in format.opening + format.heads[0]:
            starts = [start for start in starts if plain_turn.startswith(turn[:start].rstrip())]
        if any(_finds_call(format, turn[start:]) for start in starts):
            return name
    return None


def _opening(turn: str, plain_turn: str) -> str:
    """The start of the call in `turn`: what stands where text would, as far as the name, a brace or the line's end."""
    length = max(size for size in range(len(turn) + 1) if plain_turn.startswith(turn[:size]))
    shared = _UNFINISHED_TAG.sub("", turn[:length])
    return re.split(rf"{_NAME}|[{{\n]", turn[len(shared) :].lstrip())[0].strip()


def _finds_call(format: CallFormat, text: str) -> bool:
    parser = ResponseParser(ResponseFormat((format,)), Parsing({_NAME: argument_types(_PARAMETERS)}))
    calls = join(parser.push(text) + parser.finish(cut_short=False)).calls
    return bool(parser.finished_calls) and json.loads(calls[0].arguments) == _ARGUMENTS


def _mentioned(text: str) -> str | None:
    """The first family whose marks are all in this text."""
    for name, (format, *_) in TOOL_FORMATS.items():
        key = format.arguments.key if isinstance(format.arguments, Tagged) else ""
        marks = f"{format.opening} {format.heads[0]} {key}"
        clues = [format.clue] if format.clue else _TAG_START.findall(marks)
        if clues and all(clue in text for clue in clues):
            return name
    return None


def _reasoning_in(text: str) -> str | None:
    for name, format in REASONING_FORMATS.items():
        clues = [format.clue] if format.clue else [format.openings[0], format.closings[0]]
        if any(clue in text for clue in clues):
            return name
    return None


def _check_flag(flag: str, value: str, names: list[str], aliases: Mapping[str, str]) -> None:
    if value not in (*names, *aliases):
        suggestion = did_you_mean(value, [*names, *aliases])
        raise LoadError(f"{flag_name(flag)} cannot be {value[:100]!r}.{suggestion} Use one of: {', '.join(names)}.")
