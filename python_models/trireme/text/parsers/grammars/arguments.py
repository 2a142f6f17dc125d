"""Grammars that hold a call's arguments to the tool's schema, in each syntax.

Arguments may come in any order, because a model that is made to follow the schema's loses those that it has skipped.
"""

import json
import re
from collections.abc import Callable
from itertools import groupby
from typing import Any

from trireme.text.parsers import marks
from trireme.text.parsers.arguments import SPACE, value_endings
from trireme.text.parsers.grammars.lark import (
    NOTHING,
    Lark,
    Members,
    cache_key,
    either,
    literal,
    mark,
    string_constraints,
    without,
)
from trireme.text.parsers.schema_types import branches
from trireme.text.parsers.syntax import CallFormat, Json, Literals, Tagged
from trireme.text.parsers.write import write_literal
from trireme.text.schemas import JsonSchema

_SEPARATORS = {"item_separator": ", ?", "key_separator": ": ?"}
# An object that has no other keywords than these is fully described by Members.
_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties", "$defs", "definitions", "x-guidance"}
_ANNOTATIONS = {"title", "description", "default", "examples", "$schema", "$id", "$comment"}
_PYTHON_CONSTANTS = {"boolean": (True, False), "null": (None,)}
_SINGLE_QUOTED = r"""/'([^'\\]|\\[\\'"nrt])*'/"""


class ArgumentGrammar:
    """For one tool. `root` is its schema, made enforceable."""

    def __init__(self, lark: Lark, root: JsonSchema) -> None:
        self._lark = lark
        self._root = root

    def with_tail(self, format: CallFormat) -> str:
        """All of a call that follows its head."""
        objects = [branch for branch in branches(self._root, self._root) if branch["type"] == "object"]
        syntax = format.arguments
        if isinstance(syntax, Tagged):
            return either([self._tagged(each, syntax, format.tails[0]) for each in objects])
        if isinstance(syntax, Json):
            arguments = self._rule(Json, self._root, self._json_arguments)
        else:
            arguments = either([self._literal_members(each, syntax, syntax.assignment) for each in objects])
        return f"{arguments} {either([mark(tail) for tail in format.tails])}"

    def _rule(self, kind: object, schema: Any, body: Callable[[], str]) -> str:
        return self._lark.rule((kind, cache_key(schema, self._root)), body)

    def _members(
        self, members: Members, key: Callable[[str], str], assignment: str, value: Callable[[Any], str]
    ) -> str:
        """Members with commas between them. `key` makes a lexeme's expression from that of a name."""
        if members.is_empty:
            return NOTHING
        lark = self._lark
        first, member, rest = lark.name(), lark.name(), lark.name()
        entries: list[tuple[str | None, str, Any]] = [(name, name, each) for name, each in members.schemas.items()]
        if members.others is not False:
            entries.append((None, "", members.others))
        alternatives = []
        for name, text, schema in entries:
            lexeme = lark.terminal(key(members.other_keys() if name is None else literal(text)))
            alternatives.append(f"{lexeme} {mark(assignment)} {value(schema)} {members.then(name, rest)}")
        lark.define(f"{member}::_", *alternatives)
        lark.define(f"{rest}::_", f"{mark(', ')} {member}::_ {members.if_more}", f"{NOTHING} {members.if_complete}")
        lark.define(f"{first}::_", f"{member}::_", f"{NOTHING} {members.if_complete}")
        return f"{first}::0"

    # JSON.

    def _json_arguments(self) -> str:
        members = Members(self._root, self._root)
        is_plain = self._root.keys() <= _PLAIN_OBJECT | _ANNOTATIONS and self._root.get("type") == "object"
        needs_no_escapes = all(key.isprintable() and not {'"', "\\"} & set(key) for key in members.schemas)
        if not (is_plain and needs_no_escapes and members.schemas and members.all_have_bits):
            return self._json(self._root)
        inside = self._members(members, lambda name: f'"\\"" {name} "\\""', ": ", self._json)
        return f'"{{" {inside} "}}"'

    def _json(self, schema: Any) -> str:
        """A value of any part of the tool's schema, as JSON."""
        return self._rule("json", schema, lambda: f"%json {self._standalone(schema)}")

    def _standalone(self, schema: Any) -> str:
        """The text of a schema that carries what its references point to."""
        options = {"x-guidance": self._root["x-guidance"] | _SEPARATORS}
        if schema is self._root:
            return json.dumps(schema | options)
        text = json.dumps(schema)
        if '"$ref"' not in text:
            return json.dumps({"allOf": [schema]} | options)
        root = {key: value for key, value in self._root.items() if key not in ("$id", "$schema", "x-guidance")}
        text = json.dumps({"allOf": [schema], "$defs": {"root": root}} | options)
        return re.sub(r'"\$ref": "#(?=["/])', '"$ref": "#/$defs/root', text)

    # Python's notation, and Gemma's.

    def _literal_members(self, schema: JsonSchema, syntax: Literals, assignment: str, quoted: bool = False) -> str:
        def key(name: str) -> str:
            return f'"\\"" {name} "\\"" | "\'" {name} "\'"' if quoted else name

        return self._members(Members(schema, self._root), key, assignment, lambda each: self._literal(each, syntax))

    def _literal(self, schema: Any, syntax: Literals) -> str:
        def body() -> str:
            return either([self._literal_branch(branch, syntax) for branch in branches(schema, self._root)])

        return self._rule(syntax, schema, body)

    def _literal_branch(self, schema: JsonSchema, syntax: Literals) -> str:
        type = schema["type"]
        if type == "string":
            return self._literal_string(schema, syntax)
        if values := schema.get("enum", _PYTHON_CONSTANTS.get(type)):
            spellings = {write_literal(syntax, value) for value in values}
            spellings |= {json.dumps(value) for value in values if type in _PYTHON_CONSTANTS}
            return either([literal(text) for text in sorted(spellings)])
        if type == "object":
            return f'"{{" {self._literal_members(schema, syntax, ": ", quoted=not syntax.quote)} "}}"'
        if type == "array":
            return f'"[" {self._literal_items(schema, syntax)} "]"'
        return self._json(schema)

    def _literal_string(self, schema: JsonSchema, syntax: Literals) -> str:
        constraints = string_constraints(schema)
        if syntax.quote:
            text = " & ".join([without(marks.escape(syntax.quote)), *constraints])
            return self._lark.lazy(f"{literal(syntax.quote)} ({text}) {literal(syntax.quote)}")
        if "format" in schema:
            return self._json(schema)
        single_quoted = _SINGLE_QUOTED
        if constraints:
            single_quoted = self._lark.terminal(f'''"'" (/[^'\\\\]*/ & {" & ".join(constraints)}) "'"''')
        return either([self._json(schema), single_quoted])

    def _literal_items(self, schema: JsonSchema, syntax: Literals) -> str:
        comma = mark(", ")
        fewest, most = schema.get("minItems", 0), schema.get("maxItems")
        firsts = [self._literal(each, syntax) for each in schema.get("prefixItems", ())[:most]]
        others = schema.get("items", True)
        if not branches(others, self._root) or most == len(firsts):
            return f" {comma} ".join(firsts) or NOTHING
        item = self._literal(others, syntax)
        given = firsts or [item]
        counts = f"{max(fewest - len(given), 0)},{'' if most is None else most - len(given)}"
        more = "" if most == len(given) else f" ({comma} {item}){{{counts}}}"
        items = f" {comma} ".join(given) + more
        return items if fewest else f"({items})?"

    # Each argument between two marks.

    def _tagged(self, schema: JsonSchema, syntax: Tagged, tail: str) -> str:
        """A string ends only where more markup follows, so a value's lexeme takes that markup's first character."""
        lark = self._lark
        members = Members(schema, self._root)
        if members.is_empty:
            return mark(tail)
        key_start, _, key_end = syntax.key.partition("{key}")
        markup, key, text = lark.name(), lark.name(), lark.name()
        entries: list[tuple[str | None, Any]] = list(members.schemas.items())
        if members.others is not False:
            entries.append((None, members.others))

        alternatives = []
        for name, each in entries:
            name_expression = members.other_keys() if name is None else literal(name)
            for said, group in groupby(branches(each, self._root), lambda branch: syntax.types.get(branch["type"], "")):
                lexeme = lark.terminal(f"{name_expression} /{marks.generated(key_end, {'{type}': said})}/")
                choices = list(group)
                if any(branch["type"] == "string" and not string_constraints(branch) for branch in choices):
                    alternatives.append(f"{lexeme} {members.then(name, text)}")
                else:
                    value = either([self._tagged_value(branch, syntax, tail) for branch in choices])
                    alternatives.append(f"{lexeme} {value} {members.then(name, markup)}")
        lark.define(f"{key}::_", *alternatives)
        lark.define(
            f"{markup}::_",
            f"{mark(key_start[1:])} {key}::_ {members.if_more}",
            f"{mark(tail[1:])} {members.if_complete}",
        )

        free_text = _free_text(syntax, tail)
        endings = [f"{lark.lazy(f'{free_text} /{_closed(syntax)}/')} {markup}::_"]
        if unclosed := [lark.lazy(f"{free_text} /{each}/") for each in _unclosed(syntax, tail)]:
            endings += [f"{unclosed[0]} {key}::_ {members.if_more}", f"{unclosed[1]} {members.if_complete}"]
        lark.define(f"{text}::_", *endings)
        return f"{literal(tail[0])} {markup}::0"

    def _tagged_value(self, schema: JsonSchema, syntax: Tagged, tail: str) -> str:
        """Any value but a string without constraints, with its end mark and the next mark's first character."""
        end = f"/{marks.generated(syntax.end)}/ {literal(tail[0])}"
        if schema["type"] == "string":
            text = " & ".join([_free_text(syntax, tail), *string_constraints(schema)])
            padding = r"/\n/" if syntax.padded else ""
            return self._lark.lazy(f"{padding} ({text}) {padding} {end}")
        constants = schema.get("enum", _PYTHON_CONSTANTS[schema["type"]]) if schema["type"] in _PYTHON_CONSTANTS else ()
        value = either([self._json(schema), *(literal(str(constant)) for constant in constants)])
        padding = r"/\n/?" if syntax.padded else ""
        return f"{padding} {value} {padding} {end}"


def _closed(syntax: Tagged) -> str:
    return marks.generated(syntax.end.strip()) + SPACE + marks.escape(syntax.key[0])


def _unclosed(syntax: Tagged, tail: str) -> list[str]:
    return [r"\n" + marks.generated(ending) for ending in value_endings(syntax, tail)]


def _free_text(syntax: Tagged, tail: str) -> str:
    """Text in which the parser finds no end of a value."""
    return without(_closed(syntax), *_unclosed(syntax, tail))
