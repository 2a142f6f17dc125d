"""Turns a mark (see syntax.py) into a regular expression: a lenient one to parse with, or a tight one for a grammar."""

import re
from collections.abc import Mapping
from functools import cache

import regex

Pattern = regex.Pattern[str]

_PIECES = re.compile(r"(\{(?:name|key|type|id|index|any)\}|(?<=\w) (?=\w)|\s+)")
_PARSED = {
    "{key}": r"(?P<key>[^\n]{1,256}?)",
    "{type}": r"(?P<type>\w{1,16})",
    "{id}": r"[\w-]{1,64}",
    "{index}": r"[0-9]{1,9}",
    "{any}": r"[^\n]{0,128}?",
}
_GENERATED = {"{id}": "[a-zA-Z0-9_-]{1,40}", "{index}": "[0-9]{1,4}"}


@cache
def pattern(mark: str) -> Pattern:
    """Matches the mark without the white space at its ends."""
    return regex.compile(parsed(mark.strip()))


def parsed(mark: str) -> str:
    """The expression that the parser reads a mark with."""
    expression = ""
    for piece, is_space in _pieces(mark):
        if is_space is None:
            expression += _PARSED.get(piece) or regex.escape(piece)
        else:
            expression += r"\s{0,64}" if is_space else r"\s"
    return expression


def generated(mark: str, values: Mapping[str, str] | None = None) -> str:
    """The expression, in Lark's /…/ syntax but without the slashes, that a grammar holds a mark to.

    It allows little white space, or a model could write that for ever. `values` fills placeholders with literal text.
    """
    expression = ""
    for piece, is_space in _pieces(mark):
        if is_space is None:
            expression += _GENERATED.get(piece) or escape((values or {}).get(piece, piece))
        elif not is_space:
            expression += " "
        else:
            expression += " ?" if piece == " " else rf"[ \n]{{0,{len(piece) + 1}}}"
    return expression


def escape(text: str) -> str:
    """Literal text, for Lark's /…/ syntax."""
    return re.sub(r"[^A-Za-z0-9_]", lambda match: f"\\x{{{ord(match[0]):x}}}", text)


def _pieces(mark: str) -> list[tuple[str, bool | None]]:
    """Each with True if it is optional white space, False if it is the space between two words, and else None."""
    pieces = _PIECES.split(mark)
    result: list[tuple[str, bool | None]] = []
    for number, piece in enumerate(pieces):
        if piece.isspace():
            between_words = piece == " " and pieces[number - 1][-1:].isalnum() and pieces[number + 1][:1].isalnum()
            result.append((piece, not between_words))
        elif piece:
            result.append((piece, None))
    return result
