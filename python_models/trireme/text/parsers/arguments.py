"""Reads a call's arguments in each syntax, and writes them out as JSON while they arrive."""

import html
import json
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import cache

import regex

from trireme.config.limits import JSON_DEPTH
from trireme.text.parsers import marks
from trireme.text.parsers.scanner import MismatchError, Reading, Scanner, any_but
from trireme.text.parsers.schema_types import JSON_TYPES, UNLISTED, typed_json
from trireme.text.parsers.syntax import Literals, Tagged

Write = Callable[[str], None]
Types = Mapping[str, Collection[str]]  # For each argument that the tool's schema lists, and perhaps for UNLISTED.

SPACE = r"[ \t\r\n]*"  # Between a value's end mark and the next mark.
_JSON_TEXT = regex.compile(r'[^"{}\[\]]*')
_JSON_STRING_TEXT = regex.compile(r'[^"\\]*')
_SCALAR = regex.compile(r"[^,)\]}]*")
_PYTHON_ESCAPE = regex.compile(r"(?s)\\(?:u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}|x[0-9a-fA-F]{2}|[^uUx])")
_NEWLINE = regex.compile(r"\n")


def read_json(scanner: Scanner, write: Write) -> Reading[None]:
    """Copies one object, list or string. Only its brackets and quotes are looked at."""
    if (yield from scanner.skip_space()) not in ("{", "[", '"'):
        raise MismatchError
    depth = 0
    in_string = False
    while True:
        character = yield from _take_character(scanner)
        write(character)
        if in_string and character == "\\":
            write((yield from _take_character(scanner)))
        elif character == '"':
            in_string = not in_string
        elif not in_string:
            depth += (character in "{[") - (character in "}]")
        if depth == 0 and not in_string:
            return
        write(scanner.take(_JSON_STRING_TEXT if in_string else _JSON_TEXT))


def read_json_text(scanner: Scanner) -> Reading[str]:
    """The whole text of one value."""
    if (yield from scanner.skip_space()) not in ("{", "[", '"'):
        return (yield from scanner.take_whole(_SCALAR))
    fragments: list[str] = []
    yield from read_json(scanner, fragments.append)
    return "".join(fragments)


def read_tagged(scanner: Scanner, write: Write, syntax: Tagged, tail: str, types: Types) -> Reading[None]:
    """Stops before `tail`, the mark that ends the call."""
    separator = "{"
    while match := (yield from scanner.find(syntax.key)):
        key = match["key"].strip()
        if key not in types and html.unescape(key) in types:  # Kimi K3 escapes it, as XML does an attribute.
            key = html.unescape(key)
        write(f"{separator}{_json(key)}: ")
        separator = ", "
        allowed = set(types.get(key, types.get(UNLISTED, JSON_TYPES)))
        if syntax.types:  # The model says whether this is a string.
            said = {"string"} if match["type"] == syntax.types["string"] else allowed - {"string"}
            allowed = allowed & said or allowed
        yield from _read_tagged_value(scanner, write, syntax, tail, allowed)
    write("{}" if separator == "{" else "}")


def value_endings(syntax: Tagged, tail: str) -> list[str]:
    """What else ends a value, if the model leaves out its end mark. Each of these stands at the start of a line."""
    return [syntax.key.partition("{key}")[0], tail] if syntax.padded else []


def _read_tagged_value(scanner: Scanner, write: Write, syntax: Tagged, tail: str, types: set[str]) -> Reading[None]:
    wrapper_end = ""
    if syntax.wrapper[0] and (yield from scanner.accept(syntax.wrapper[:1])):
        wrapper_end = syntax.wrapper[1]
    if syntax.padded and (yield from scanner.look(_NEWLINE)):
        scanner.position += 1
    endings, first_characters = _value_patterns(syntax, tail, wrapper_end)
    value = _TypedValue(write, types)
    while (yield from scanner.peek()):
        for ending in endings:
            if match := (yield from scanner.look(ending)):
                scanner.position = match.end("taken")
                return value.close()
        value.add(scanner.take(any_but(first_characters)))
    raise MismatchError


@cache
def _value_patterns(syntax: Tagged, tail: str, wrapper_end: str) -> tuple[list[marks.Pattern], str]:
    """What ends a value, and the characters that this can begin with.

    Strings have no escapes, so the end mark counts only if more markup follows it.
    """
    end = wrapper_end + syntax.end.strip()
    closed = rf"(?P<taken>{marks.parsed(end)}){SPACE}{regex.escape(syntax.key[0])}"
    if not syntax.padded:
        return [regex.compile(closed)], end[0]
    unclosed = [rf"(?P<taken>\n){marks.parsed(mark)}" for mark in value_endings(syntax, tail)]
    return [regex.compile(each) for each in (closed, r"\n" + closed, *unclosed)], end[0] + "\n"


class _TypedValue:
    """Writes a value's text as JSON. A string is passed on as it comes, and anything else once it is whole."""

    def __init__(self, write: Write, types: Collection[str]) -> None:
        self._write = write
        self._types = types
        self._held: list[str] = []
        self._streams = False

    def add(self, text: str) -> None:
        self._held.append(text)
        if not self._streams and self._is_string():
            self._streams = True
            self._write('"')
        if self._streams:
            self._write(_escaped("".join(self._held)))
            self._held.clear()

    def close(self) -> None:
        self._write('"' if self._streams else typed_json("".join(self._held), self._types))

    def _is_string(self) -> bool:
        """Whether it is one whatever follows."""
        others = set(self._types) - {"string"}
        if "string" not in self._types or not others <= {"null"}:
            return False
        return not others or len("".join(self._held).strip()) > len("null")


def read_literals(scanner: Scanner, write: Write, syntax: Literals, tail: str, types: Types) -> Reading[None]:
    """Stops before `tail`, the bracket that ends the call."""
    yield from _LiteralReader(scanner, syntax).members(write, syntax.assignment, tail, types, JSON_DEPTH)


class _LiteralReader:
    def __init__(self, scanner: Scanner, syntax: Literals) -> None:
        self._scanner = scanner
        self._quotes = (syntax.quote,) if syntax.quote else ('"', "'")
        self._has_escapes = not syntax.quote

    def members(self, write: Write, assignment: str, bracket: str, types: Types, depth: int) -> Reading[None]:
        odd_keys = [name + assignment for name in types if name and not is_bare_key(name, assignment)]
        separator = ""
        write("{")
        while (yield from self._scanner.skip_space()) != bracket:
            key = yield from self._key(assignment, odd_keys)
            write(f"{separator}{key}: ")
            separator = ", "
            yield from self._value(write, types.get(json.loads(key), types.get(UNLISTED, ())), depth)
            if not (yield from self._scanner.find(",")):
                break
        write("}")

    def _items(self, write: Write, bracket: str, depth: int) -> Reading[None]:
        separator = ""
        write("[")
        while (yield from self._scanner.skip_space()) != bracket:
            write(separator)
            separator = ", "
            yield from self._value(write, (), depth)
            if not (yield from self._scanner.find(",")):
                break
        yield from self._scanner.expect(bracket)
        write("]")

    def _key(self, assignment: str, odd_keys: list[str]) -> Reading[str]:
        """As JSON. `odd_keys` are known names that only so can be read without quotes, each with its assignment."""
        with suppress(MismatchError):
            return _json((yield from self._scanner.longest(odd_keys)).removesuffix(assignment))
        quote = yield from self._scanner.accept(self._quotes)
        if quote is None:
            match = yield from self._scanner.look(_bare_key(assignment))
            if match is None:
                raise MismatchError
            self._scanner.position = match.end()
            return _json(match[1].strip())
        fragments: list[str] = []
        yield from self._string(fragments.append, quote[0])
        yield from self._scanner.expect(assignment)
        return "".join(fragments)

    def _value(self, write: Write, types: Collection[str], depth: int) -> Reading[None]:
        """`types` is empty if they are not known."""
        scanner = self._scanner
        if not depth:
            raise MismatchError
        yield from scanner.skip_space()
        if quote := (yield from scanner.accept(self._quotes)):
            if "string" in types or not types:
                return (yield from self._string(write, quote[0]))
            fragments: list[str] = []  # Llama 4's template teaches its model to quote every value.
            yield from self._string(fragments.append, quote[0])
            write(typed_json(json.loads("".join(fragments)), types))
        elif (yield from scanner.accept("{")):
            yield from self.members(write, ":", "}", {}, depth - 1)
            yield from scanner.expect("}")
            return
        elif bracket := (yield from scanner.accept("[(")):
            yield from self._items(write, "]" if bracket[0] == "[" else ")", depth - 1)
        elif word := (yield from scanner.take_whole(_SCALAR)).strip():
            write(typed_json(word, types))
        else:
            raise MismatchError

    def _string(self, write: Write, quote: str) -> Reading[None]:
        scanner = self._scanner
        end = _string_end(quote, self._has_escapes)
        write('"')
        while character := (yield from scanner.peek()):
            if (yield from scanner.look(end)):
                scanner.position += len(quote)
                return write('"')
            if character == "\\" and self._has_escapes and (escape := (yield from scanner.look(_PYTHON_ESCAPE))):
                scanner.position = escape.end()
                write(_json_escape(escape[0]))
            else:
                write(_escaped(scanner.take(any_but(quote[0] + "\\"))))
        raise MismatchError


def is_bare_key(name: str, assignment: str) -> bool:
    """Whether a name without quotes is read back even if it is not known."""
    return name == name.strip() and _bare_key(assignment).fullmatch(name + assignment) is not None


@cache
def _bare_key(assignment: str) -> marks.Pattern:
    return regex.compile(rf"([^\n,(){{}}\[\]{assignment}]{{1,256}}){assignment}")


@cache
def _string_end(quote: str, has_escapes: bool) -> marks.Pattern:
    """Some templates do not escape a quote inside a Python string. So there it ends only before punctuation."""
    return regex.compile(regex.escape(quote) + (r"\s{0,64}(?:[,:\]}]|\)\s{0,64}[,)\]}])" if has_escapes else ""))


def _json_escape(escape: str) -> str:
    """A Python escape as JSON writes it. An unknown one keeps its backslash, as in Python."""
    if escape[1] in '"\\/bfnrtu':
        return escape
    if escape[1] in "xU":
        return json.dumps(chr(int(escape[2:], 16)))[1:-1]
    return "'" if escape[1] == "'" else _escaped(escape)


def _take_character(scanner: Scanner) -> Reading[str]:
    character = yield from scanner.peek()
    if not character:
        raise MismatchError
    scanner.position += 1
    return character


def _json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _escaped(text: str) -> str:
    return _json(text)[1:-1]
