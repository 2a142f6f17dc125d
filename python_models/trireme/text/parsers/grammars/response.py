"""The grammar of a chat's answer. It has several entries, as only some stretches of an answer are held to it."""

import json
from collections.abc import Mapping
from enum import StrEnum

from trireme.text.parsers import marks
from trireme.text.parsers.grammars.arguments import ArgumentGrammar
from trireme.text.parsers.grammars.lark import ANY_TEXT, NOTHING, Lark, either, mark
from trireme.text.parsers.syntax import CallFormat, ResponseFormat
from trireme.text.schemas import JsonSchema

_SPACE = r"/[ \n]{0,3}/"
_MOST_MARKS = 3  # Between two messages of a turn.


class Entry(StrEnum):
    """A matcher is given one of these characters first, which chooses what it then matches."""

    OPEN_REASONING = "1"
    CLOSE_REASONING = "2"
    ONE_BLOCK = "3"  # A block of calls that the model has opened itself.
    CALLS = "4"  # The whole answer, as calls.
    GUIDE = "5"  # The whole answer, by the request's own grammar.
    GUIDE_AFTER_REASONING = "6"


def response_grammar(format: ResponseFormat, tools: Mapping[str, JsonSchema], guide: str) -> str:
    """`tools` has the schemas, made enforceable. `guide` is the request's own grammar in llguidance's form, if any."""
    lark = Lark()
    reasoning = format.reasoning
    between = [f"{mark(each)} {_SPACE}" for each in _fixed(*reasoning.headers, *reasoning.footers)]
    lead = lark.rule("lead", lambda: f"{either(between)}{{0,{_MOST_MARKS}}}" if between else NOTHING)
    entries = {}
    if reasoning.openings:
        opening = either([mark(each) for each in _fixed(*reasoning.openings)])
        # A guide may allow no white space first. A model that wrote some would then have no choice but to think.
        entries[Entry.OPEN_REASONING] = f"{'' if guide else _SPACE} {lead} {opening} {ANY_TEXT}"
        entries[Entry.CLOSE_REASONING] = f"{mark(reasoning.closings[0])} {ANY_TEXT}"
    if tools:
        blocks = [_block(lark, each, tools) for each in format.calls]
        entries[Entry.ONE_BLOCK] = f"{either(blocks)} {ANY_TEXT}"
        entries[Entry.CALLS] = f"({_SPACE} {lead} {blocks[0]}){'+' if format.calls[0].separator is None else ''}"
    if guide:
        entries[Entry.GUIDE] = f"{lead} @guide"
        entries[Entry.GUIDE_AFTER_REASONING] = f"{_SPACE} {lead} @guide"
    start = " | ".join(f'"{entry}" {body}' for entry, body in entries.items())
    return json.dumps({"grammars": [{"lark_grammar": lark.text(start)}, *_named_guide(guide)]})


def without_forcing(guide: str) -> str:
    """The same grammar, whose fixed text a model may write with any tokens."""
    return json.dumps({"grammars": [{"lark_grammar": Lark().text("@guide")}, *_named_guide(guide)]})


def _block(lark: Lark, format: CallFormat, tools: Mapping[str, JsonSchema]) -> str:
    def calls() -> str:
        return either([_call(lark, format, name, schema) for name, schema in tools.items()])

    call = lark.rule((format.heads, format.arguments, format.tails), calls)
    more = "" if format.separator is None else f"({mark(format.separator)} {call})*"
    return lark.rule(format, lambda: f"{mark(format.opening)} {call} {more} {mark(format.closing)}")


def _call(lark: Lark, format: CallFormat, name: str, schema: JsonSchema) -> str:
    heads = "|".join(marks.generated(head.rstrip(), {"{name}": name}) for head in format.heads)
    space = format.heads[0].removeprefix(format.heads[0].rstrip())
    try:
        return f"/{heads}/ {mark(space)} {ArgumentGrammar(lark, schema).with_tail(format)}"
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"the parameters of {name[:100]} are not valid ({str(error)[:300]})") from None


def _fixed(*candidates: str) -> list[str]:
    return [each for each in candidates if "{any}" not in each]


def _named_guide(guide: str) -> list[dict[str, object]]:
    """llguidance's form is a Lark grammar, or JSON with a list of grammars of which the first is the root."""
    if not guide:
        return []
    root, *others = json.loads(guide)["grammars"] if guide.lstrip().startswith("{") else [{"lark_grammar": guide}]
    return [root | {"name": "guide"}, *others]
