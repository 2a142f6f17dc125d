"""Grammars that hold a call's arguments to the tool's schema, in each syntax.

Arguments may come in any order, because a model that is made to follow the schema's loses those that it has skipped.
"""

import json
import re
from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any

from trireme.text.parsers import marks
from trireme.text.parsers.arguments import SPACE, is_bare_key, value_endings
from trireme.text.parsers.grammars.lark import (
    NOTHING,
    Lark,
    Member,
    Members,
    either,
    literal,
    mark,
    string_constraints,
    without,
)
from trireme.text.parsers.schema_types import ToolSchema
from trireme.text.parsers.syntax import CallFormat, Json, Literals, Tagged
from trireme.text.parsers.write import write_literal
from trireme.text.schemas import JsonSchema

_SEPARATORS = {"item_separator": ", ?", "key_separator": ": ?"}
_OF_THE_ROOT = {"$defs", "x-guidance"}
# An object or a list with no other keywords than these is fully described by the rules that are written here.
_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties"}
_PLAIN_LIST = {"type", "items", "minItems", "maxItems"}
_SMALL_SCHEMA = 8192  # In characters. In a larger one, nested JSON objects keep their order, which needs fewer rules.
_PYTHON_CONSTANTS = {"boolean": (True, False), "null": (None,)}
# Templates write Python's strings without escapes, so a quote before a word is an apostrophe.
_SINGLE_QUOTED = r"""/'([^'\\]|\\[^uUx]|\\u[0-9a-cA-CeEfF][0-9a-fA-F]{3}|'[a-zA-Z])*'/"""

# The names that a model may give to members which a schema does not list.
_JSON_KEY = r'/([^"\\\x00-\x1f\x7f]|\\["\\nrt]){0,128}/'
_QUOTED_KEY = r"""/[^"'\\\x00-\x1f\x7f]{1,128}/"""
_KEY_EDGE = r"""[^\s"'\\\x00-\x1f\x7f,(){}\[\]<>:=&]"""
_BARE_KEY = rf"/{_KEY_EDGE}(({_KEY_EDGE}| ){{0,126}}{_KEY_EDGE})?/"


class ArgumentGrammar:
    """For one tool. `root` is its schema, made enforceable."""

    def __init__(self, lark: Lark, root: JsonSchema) -> None:
        self._lark = lark
        self._root = root
        self._tool = ToolSchema(root)

    def with_tail(self, format: CallFormat) -> str:
        """All of a call that follows its head."""
        objects = [branch for branch in self._tool.branches(self._root) if branch["type"] == "object"]
        syntax = format.arguments
        if isinstance(syntax, Tagged):
            return either([self._tagged(each, syntax, format.tails[0]) for each in objects])
        if isinstance(syntax, Json):
            arguments = self._json_in_any_order(self._root)
        else:
            arguments = either([self._literal_arguments(each, syntax) for each in objects])
        return f"{arguments} {either([mark(tail) for tail in format.tails])}"

    def _rule(self, kind: object, schema: Any, body: Callable[[], str]) -> str:
        """Equal schemas share a rule, also among tools. One with a reference means something else in each."""
        text = json.dumps(schema)
        return self._lark.rule((kind, text, id(self._root) if '"$ref"' in text else None), body)

    def _members(
        self, members: Members, key: Callable[[Member], str], assignment: str, value: Callable[[Any], str]
    ) -> str:
        """Members with commas between them. `key` gives the expression for a member's name, with any quotes."""
        if not members.all:
            return NOTHING
        lark = self._lark
        first, member, rest = lark.name(), lark.name(), lark.name()
        alternatives = [
            f"{lark.terminal(key(each))} {mark(assignment)} {value(each.schema)} {members.then(each.name, rest)}"
            for each in members.all
        ]
        lark.define(f"{member}::_", *alternatives)
        lark.define(f"{rest}::_", f"{mark(', ')} {member}::_ {members.if_more}", f"{NOTHING} {members.if_complete}")
        lark.define(f"{first}::_", f"{member}::_", f"{NOTHING} {members.if_complete}")
        return f"{first}::0"

    def _items(self, schema: JsonSchema, value: Callable[[Any], str]) -> str:
        """A list's items with commas between them."""
        comma = mark(", ")
        fewest, most = schema.get("minItems", 0), schema.get("maxItems")
        firsts = [value(each) for each in schema.get("prefixItems", ())[:most]]
        others = schema.get("items", True)
        if not self._tool.branches(others) or most == len(firsts):
            return f" {comma} ".join(firsts) or NOTHING
        item = value(others)
        given = firsts or [item]
        counts = f"{max(fewest - len(given), 0)},{'' if most is None else most - len(given)}"
        more = "" if most == len(given) else f" ({comma} {item}){{{counts}}}"
        items = f" {comma} ".join(given) + more
        return items if fewest else f"({items})?"

    # JSON.

    def _json_in_any_order(self, schema: Any) -> str:
        """llguidance keeps the order of an object's properties, so the way down to each object is written here."""
        may_have_properties = isinstance(schema, dict) and re.search(r'"properties"|"\$ref"', json.dumps(schema))
        if not may_have_properties or (schema is not self._root and self._tool.size > _SMALL_SCHEMA):
            return self._json(schema)
        return self._rule("any order", schema, lambda: self._json_structure(schema) or self._json(schema))

    def _json_structure(self, schema: JsonSchema) -> str | None:
        """None if the schema says more than these rules could."""
        keywords = schema.keys() - _OF_THE_ROOT
        if keywords == {"$ref"} and schema["$ref"].startswith("#") and self._tool.branches(schema):
            return self._json_in_any_order(self._tool.resolve(schema["$ref"]))
        if keywords in ({"anyOf"}, {"oneOf"}):
            options = filter(self._tool.branches, schema.get("anyOf") or schema.get("oneOf") or ())
            return either([self._json_in_any_order(each) for each in options])
        if schema.get("type") == "array" and keywords <= _PLAIN_LIST:
            return f'"[" {self._items(schema, self._json_in_any_order)} "]"'
        if schema.get("type") != "object" or not keywords <= _PLAIN_OBJECT:
            return None
        members = Members(schema, self._tool, _JSON_KEY)
        needs_no_escapes = all(name.isprintable() and not {'"', "\\"} & set(name) for name in members.names)
        if not (needs_no_escapes and members.all_have_bits):
            return None
        inside = self._members(members, lambda each: f'"\\"" {each.key} "\\""', ": ", self._json_in_any_order)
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

    def _literal_arguments(self, schema: JsonSchema, syntax: Literals) -> str:
        members = Members(schema, self._tool, _BARE_KEY)
        return self._members(members, lambda each: each.key, syntax.assignment, partial(self._literal, syntax=syntax))

    def _literal_object(self, schema: JsonSchema, syntax: Literals) -> str:
        def key(member: Member) -> str:
            if syntax.quote and (member.name is None or is_bare_key(member.name, ":")):
                return member.key
            quotes = [literal(syntax.quote)] if syntax.quote else [literal('"'), literal("'")]
            return " | ".join(f"{quote} {member.key} {quote}" for quote in quotes)

        members = Members(schema, self._tool, _BARE_KEY if syntax.quote else _QUOTED_KEY)
        return f'"{{" {self._members(members, key, ": ", partial(self._literal, syntax=syntax))} "}}"'

    def _literal(self, schema: Any, syntax: Literals) -> str:
        def body() -> str:
            return either([self._literal_branch(branch, syntax) for branch in self._tool.branches(schema)])

        return self._rule(syntax, schema, body)

    def _literal_branch(self, schema: JsonSchema, syntax: Literals) -> str:
        type = schema["type"]
        if type == "string":
            return self._literal_string(schema, syntax)
        if values := schema.get("enum", _PYTHON_CONSTANTS.get(type)):
            spellings = {write_literal(syntax, value) for value in values}
            spellings |= {spell(value) for value in values if type in _PYTHON_CONSTANTS for spell in (json.dumps, str)}
            return either([literal(text) for text in sorted(spellings)])
        if type == "object":
            return self._literal_object(schema, syntax)
        if type == "array":
            return f'"[" {self._items(schema, partial(self._literal, syntax=syntax))} "]"'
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

    # Each argument between two marks.

    def _tagged(self, schema: JsonSchema, syntax: Tagged, tail: str) -> str:
        """A string ends only where more markup follows, so a value's lexeme takes that markup's first character."""
        lark = self._lark
        members = Members(schema, self._tool, _BARE_KEY)
        if not members.all:
            return mark(tail)
        key_start, _, key_end = syntax.key.partition("{key}")
        markup, key, text = lark.name(), lark.name(), lark.name()
        alternatives = []
        for name, name_expression, each in members.all:
            for said, group in groupby(self._tool.branches(each), lambda branch: syntax.types.get(branch["type"], "")):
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
        value = either([self._json_in_any_order(schema), *(literal(str(constant)) for constant in constants)])
        padding = r"/\n/?" if syntax.padded else ""
        return f"{padding} {value} {padding} {end}"


def _closed(syntax: Tagged) -> str:
    return marks.generated(syntax.end.strip()) + SPACE + marks.escape(syntax.key[0])


def _unclosed(syntax: Tagged, tail: str) -> list[str]:
    return [r"\n" + marks.generated(ending) for ending in value_endings(syntax, tail)]


def _free_text(syntax: Tagged, tail: str) -> str:
    """Text in which the parser finds no end of a value."""
    return without(_closed(syntax), *_unclosed(syntax, tail))
