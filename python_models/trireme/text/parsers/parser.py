"""The streaming parser: splits a chat's answer into content, reasoning and tool calls.

It gives the same parts wherever the text is cut. White space around reasoning is dropped, and so is that between the
content's ends and reasoning or calls.
"""

from os.path import commonprefix

import regex

from trireme.config.parsing import Parsing
from trireme.text.parsers.calls import CallReader, OpenBlock
from trireme.text.parsers.marks import pattern
from trireme.text.parsers.parts import Call, Content, Part, Thought
from trireme.text.parsers.scanner import Reading, Scanner, any_but
from trireme.text.parsers.syntax import CallFormat, ResponseFormat

_CHARACTER = regex.compile(r"(?s).")
_CONTROL_TOKEN = regex.compile(r"<\|\w+\|>")


class _Trimmed:
    """Text whose white space is held back until more follows."""

    def __init__(self) -> None:
        self.space = ""
        self.has_begun = False

    def add(self, text: str, keeps_leading_space: bool) -> str:
        body = text.rstrip()
        if not body:
            self.space += text
            return ""
        ready = self.space + body
        self.space = text[len(body) :]
        if not self.has_begun and not keeps_leading_space:
            ready = ready.lstrip()
        self.has_begun = True
        return ready


class ResponseParser:
    def __init__(self, format: ResponseFormat, parsing: Parsing) -> None:
        self.thinking = parsing.starts_thinking
        self.answer_start: int | None = None  # Where in `text` the reasoning ended.
        self._reasoning = format.reasoning
        self._formats = format.calls if parsing.tools else ()
        # A grammar's own text may spell an opening.
        self._inline_openings = self._reasoning.openings if self._reasoning.anywhere and not parsing.has_guide else ()
        self._scanner = Scanner()
        self._calls = CallReader(self._scanner, parsing, self._add_call)
        self._content = _Trimmed()
        self._thought = _Trimmed()
        self._saw_markup = False
        self._prompt_has_markup = not parsing.may_think  # It has begun this turn's message, or closed its reasoning.
        self._parts: list[Part] = []
        self._switching_characters = frozenset(_first_characters(*self._reasoning.openings, *self._reasoning.closings))
        self._reader = self._read(at_message_start=not parsing.continues)

    def add(self, text: str) -> None:
        """Reads more text, and keeps its parts for the next push()."""
        self._scanner.text += text
        next(self._reader, None)

    def may_switch(self, text: str) -> bool:
        """False if `thinking` is sure to stay as it is all through this next text."""
        is_undecided = bool(self._formats) or self._scanner.position < len(self._scanner.text)
        return is_undecided or not self._switching_characters.isdisjoint(text)

    def push(self, text: str) -> list[Part]:
        """Reads more text, and returns the parts that are new."""
        self.add(text)
        parts, self._parts = self._parts, []
        return parts

    def finish(self, cut_short: bool) -> list[Part]:
        """Returns what was held back. An answer is cut short by max_tokens or a stop string."""
        self._scanner.ended = True
        self._calls.cut_short = cut_short
        return self.push("")

    @property
    def text(self) -> str:
        """All that was pushed."""
        return self._scanner.text

    @property
    def open_block(self) -> OpenBlock | None:
        return self._calls.open_block

    @property
    def finished_calls(self) -> int:
        return self._calls.finished

    def _read(self, at_message_start: bool) -> Reading[None]:
        scanner = self._scanner
        reasoning = self._reasoning
        inline_formats = [format for format in self._formats if not format.leading]
        inline_marks = [*reasoning.footers, *self._inline_openings, *(format.opening for format in inline_formats)]
        plain = any_but(_first_characters(*inline_marks))
        while character := (yield from scanner.peek()):
            if self.thinking:
                yield from self._read_reasoning()
                at_message_start = True
            elif not character.isspace() and (yield from self._read_markup(at_message_start, inline_formats)):
                self._saw_markup = at_message_start = True
            elif self._is_unfinished_mark((*reasoning.openings, *reasoning.headers, *reasoning.footers)):
                break
            else:
                text = scanner.take(_CHARACTER if at_message_start else plain)
                self._add(Content, self._content.add(text, keeps_leading_space=not self._saw_markup))
                at_message_start = at_message_start and text.isspace()
        if not self._calls.started and (self._content.has_begun or not self._saw_markup):
            self._add(Content, self._content.space)

    def _read_markup(self, at_message_start: bool, inline_formats: list[CallFormat]) -> Reading[bool]:
        """Reads calls or a mark, if they stand here."""
        scanner = self._scanner
        reasoning = self._reasoning
        for format in self._formats if at_message_start else inline_formats:
            if (yield from self._calls.block(format)):
                return True
        if (yield from scanner.accept(reasoning.openings if at_message_start else self._inline_openings)):
            self.thinking = True
            return True
        if at_message_start and (yield from scanner.accept((*reasoning.headers, *reasoning.closings))):
            return True
        has_markup = self._saw_markup or self._prompt_has_markup
        footers = [mark for mark in reasoning.footers if has_markup or _CONTROL_TOKEN.match(mark)]
        idle_openings = [format.opening for format in inline_formats if format.bare]  # Tokens that no call follows.
        return bool((yield from scanner.accept([*footers, *idle_openings])))

    def _read_reasoning(self) -> Reading[None]:
        scanner = self._scanner
        closings = self._reasoning.closings
        call_openings = [_start_of_call(format) for format in self._formats if format.ends_reasoning]
        plain = any_but(_first_characters(*closings, *call_openings))
        self._saw_markup = True
        self._thought.space = "\n"  # Between this and any earlier reasoning.
        yield from scanner.skip_space()
        yield from scanner.accept(self._reasoning.openings)  # A model may repeat the one that its prompt ends with.
        while (yield from scanner.peek()) and not (yield from scanner.accept(closings)):
            if call := (yield from scanner.accept(call_openings)):
                scanner.position = call.start()
                break
            if self._is_unfinished_mark(closings):
                scanner.position = len(scanner.text)
            else:
                self._add(Thought, self._thought.add(scanner.take(plain), keeps_leading_space=False))
        self.thinking = False
        self.answer_start = scanner.position

    def _is_unfinished_mark(self, marks: tuple[str, ...]) -> bool:
        """Whether the answer ends here inside a mark of several tokens. Its first tokens are no text."""
        text, position = self._scanner.text, self._scanner.position
        if not self._scanner.ended or not _CONTROL_TOKEN.match(text, position):
            return False
        matches = (pattern(mark).match(text, position, partial=True) for mark in marks)
        return any(match and match.partial for match in matches)

    def _add(self, kind: type[Content | Thought], text: str) -> None:
        last = self._parts[-1] if self._parts else None
        if isinstance(last, kind):
            last.text += text
        elif text:
            self._parts.append(kind(text))

    def _add_call(self, call: Call) -> None:
        last = self._parts[-1] if self._parts else None
        if isinstance(last, Call) and last.index == call.index:
            last.arguments += call.arguments
        else:
            self._parts.append(call)


def _start_of_call(format: CallFormat) -> str:
    """All that comes before the name. With less, a model could not speak of its own marks while it thinks."""
    return format.opening + commonprefix([head.partition("{name}")[0] for head in format.heads])  # noqa: RUF071


def _first_characters(*marks: str) -> str:
    return "".join(sorted({mark.lstrip()[0] for mark in marks}))
