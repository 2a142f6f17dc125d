"""The types in which a family's way of writing reasoning and tool calls is described. formats.py has the instances.

A mark is a piece of markup, written as the model writes it. The parser, the grammar and the writer all read the same
marks. White space in a mark is optional, except between two words. A mark may have these placeholders:

    {name}  the function's name        {key}   an argument's name        {type}  an argument's type
    {id}    the call's id              {index} the call's number         {any}   a few words of no importance
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property


@dataclass(frozen=True)
class Json:
    """Arguments as a JSON object."""

    # The call is itself a JSON object, with the name and the arguments among its members. Those may come in any order.
    in_object: bool = False


@dataclass(frozen=True)
class Tagged:
    """Each argument between two marks. A string is written as it is, and any other value as JSON."""

    key: str
    end: str
    padded: bool = False  # A newline on each side of a value is not part of it.
    wrapper: tuple[str, str] = ("", "")  # Marks that may stand around a string.
    types: Mapping[str, str] = field(default_factory=dict, hash=False)  # What {type} is, for each JSON Schema type.


@dataclass(frozen=True)
class Literals:
    """Arguments in a notation like Python's: `key=value, …`, with lists and dictionaries."""

    assignment: str  # Between an argument's name and its value.
    # What a string without escapes stands between. Then keys have no quotes. If empty, strings are Python's.
    quote: str = ""


@dataclass(frozen=True)
class CallFormat:
    """One way to write a block of calls:  opening  head arguments tail  [separator  head arguments tail]…  closing"""

    opening: str
    heads: tuple[str, ...]  # Alternatives. The first is the usual one.
    arguments: Json | Tagged | Literals
    tails: tuple[str, ...] = ("",)
    closing: str = ""
    separator: str | None = None  # None if a block holds only one call.
    leading: bool = False  # A block may only start a message. It cannot follow text.
    bare: bool = False  # The opening could be ordinary text. Only a tool's name shows that a call has begun.
    ends_reasoning: bool = False  # The model may start a call without having closed its reasoning.
    ends_answer: bool = False  # The model does not know this format, so it would not know how to go on after a call.
    id: str = ""  # The form that the model expects of a call's id in later prompts. If empty, ids are random.
    clue: str = ""  # What shows that a checkpoint has this format, if its template writes no calls. Default: the marks.

    @cached_property
    def trigger(self) -> str:
        """The part of the opening that shows that a block has begun. A list's bracket after a tag is not needed."""
        tag = self.opening.rstrip(" \n[")
        return tag if tag.endswith((">", "]")) else self.opening

    def marks(self) -> Iterator[str]:
        yield from (self.opening, *self.heads, *self.tails, self.closing)
        if isinstance(self.arguments, Tagged):
            yield from (self.arguments.key, self.arguments.end)
        elif isinstance(self.arguments, Literals):
            yield self.arguments.quote


@dataclass(frozen=True)
class ReasoningFormat:
    """How reasoning is set off from the answer, and what other markup stands between the messages of one turn."""

    openings: tuple[str, ...]
    closings: tuple[str, ...]
    headers: tuple[str, ...] = ()  # Dropped at the start of a message.
    # Each ends a message, and is dropped. One that could be ordinary text counts only in a turn that has other markup.
    footers: tuple[str, ...] = ()
    anywhere: bool = False  # The opening is a special token, so reasoning may also begin after text.
    clue: str = ""  # What shows that a checkpoint has this format. Default: the first opening or closing.

    def marks(self) -> Iterator[str]:
        yield from (*self.openings, *self.closings, *self.headers, *self.footers)


NO_REASONING = ReasoningFormat((), ())


@dataclass(frozen=True)
class ResponseFormat:
    """All that a model writes around its text."""

    calls: tuple[CallFormat, ...]  # The first is the model's own. The others are read too.
    reasoning: ReasoningFormat = NO_REASONING

    def marks(self, with_calls: bool) -> list[str]:
        call_marks = [mark for format in self.calls for mark in format.marks()] if with_calls else []
        return [*self.reasoning.marks(), *call_marks]
