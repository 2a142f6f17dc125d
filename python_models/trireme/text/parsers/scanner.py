"""Reads text that is still arriving.

The parser is written as if it had the whole text. Its functions are generators, and each `yield` waits for more text.
Nothing here decides until further text could not change the outcome, so it does not matter where the stream is cut.
"""

from collections.abc import Generator, Iterable
from functools import cache
from typing import TypeVar

import regex

from trireme.text.parsers.marks import Pattern, pattern

_Result = TypeVar("_Result")
Reading = Generator[None, None, _Result]

_SPACE = regex.compile(r"\s*")


class MismatchError(Exception):
    """The text does not go on as the format says."""


@cache
def any_but(characters: str) -> Pattern:
    """Matches one character, and then all up to the next of these."""
    return regex.compile(f"(?s).[^{regex.escape(characters)}]*" if characters else "(?s).+")


class Scanner:
    def __init__(self) -> None:
        self.text = ""
        self.position = 0
        self.ended = False  # No more text will come.
        self.ran_out = False  # Something was looked for, and the text ended before it was found or ruled out.

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end."""
        while self.position == len(self.text):
            if self.ended:
                self.ran_out = True
                return ""
            yield
        return self.text[self.position]

    def take(self, run: Pattern) -> str:
        """Takes as much of a run as has arrived."""
        match = run.match(self.text, self.position)
        assert match is not None
        self.position = match.end()
        return match[0]

    def take_whole(self, run: Pattern) -> Reading[str]:
        """Takes a run of characters of one class, which may be empty."""
        text = self.take(run)
        while self.position == len(self.text) and (yield from self.peek()):
            text += self.take(run)
        return text

    def skip_space(self) -> Reading[str]:
        """Returns the next character after it."""
        yield from self.take_whole(_SPACE)
        return (yield from self.peek())

    def skip_rest(self) -> Reading[None]:
        while (yield from self.peek()):
            self.position = len(self.text)

    def look(self, expression: Pattern) -> Reading[regex.Match[str] | None]:
        """Matches here, and stays. No match of the expression may be the start of a better one."""
        while (match := expression.match(self.text, self.position, partial=True)) and match.partial:
            if self.ended:
                self.ran_out = True
                return None
            yield
        return match

    def accept(self, marks: Iterable[str]) -> Reading[regex.Match[str] | None]:
        """Takes the first of these marks that stands right here."""
        for mark in marks:
            if match := (yield from self.look(pattern(mark))):
                self.position = match.end()
                return match
        return None

    def find(self, *marks: str) -> Reading[regex.Match[str] | None]:
        """Takes any white space and one of these marks, or else nothing."""
        start = self.position
        if any(mark.strip() for mark in marks):
            yield from self.skip_space()
        match = yield from self.accept(marks)
        if match is None:
            self.position = start
        return match

    def expect(self, *marks: str) -> Reading[regex.Match[str]]:
        match = yield from self.find(*marks)
        if match is None:
            raise MismatchError
        return match

    def longest(self, words: Iterable[str]) -> Reading[str]:
        """Takes the longest of these words that stands here."""
        for word in sorted(words, key=len, reverse=True):
            while len(here := self.text[self.position : self.position + len(word)]) < len(word):
                if not word.startswith(here):
                    break
                if self.ended:
                    self.ran_out = True
                    break
                yield
            if here == word:
                self.position += len(word)
                return word
        raise MismatchError
