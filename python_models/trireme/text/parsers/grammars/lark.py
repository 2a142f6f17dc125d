"""Builds a grammar in llguidance's Lark, rule by rule.

llguidance's lexer takes the longest match and never backs up. So optional white space is always a lexeme of its own.
"""

import json
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from trireme.text.parsers import marks
from trireme.text.parsers.schema_types import branches, properties_of
from trireme.text.schemas import JsonSchema

ANY_TEXT = "/(?s:.*)/"
NOTHING = '""'
_BITS = 64  # In the parameter of a rule.


class Lark:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names: dict[Hashable, str] = {}
        self._count = 0

    def text(self, start: str) -> str:
        # Without no_forcing, fixed text could only be written with the tokens that the tokenizer would choose.
        return "\n".join(['%llguidance {"no_forcing": true}', f"start: {start}", *self._lines])

    def name(self) -> str:
        self._count += 1
        return f"r{self._count}"

    def define(self, head: str, *alternatives: str) -> None:
        self._lines.append(f"{head}: {' | '.join(alternatives)}")

    def rule(self, key: Hashable, body: Callable[[], str]) -> str:
        """The name of the one rule for this key. `body` may refer to it."""
        if key not in self._names:
            name = self._names[key] = self.name()
            self.define(name, body())
        return self._names[key]

    def lazy(self, expression: str) -> str:
        """A lexeme that ends at its first match."""
        if expression not in self._names:
            name = self._names[expression] = self.name()
            self.define(name.upper(), expression)
            self.define(f"{name}[lazy]", name.upper())
        return self._names[expression]

    def terminal(self, expression: str) -> str:
        """Only a named lexeme may use the operators & and ~."""
        name = self.name().upper()
        self.define(name, expression)
        return name


def mark(text: str, values: Mapping[str, str] | None = None) -> str:
    """The lexemes of a mark."""
    core = text.strip()
    before, _, after = text.partition(core) if core else (text, "", "")
    lexemes = [f"/{marks.generated(part, values)}/" for part in (before, core, after) if part]
    return " ".join(lexemes) or NOTHING


def literal(text: str) -> str:
    return f"/{marks.escape(text)}/" if text else NOTHING


def either(alternatives: list[str]) -> str:
    if not alternatives:
        raise ValueError("a value's schema allows nothing")
    return f"({' | '.join(alternatives)})"


def without(*expressions: str) -> str:
    """Any text that holds no match of these."""
    return f"({ANY_TEXT} & ~/(?s:.*)({'|'.join(expressions)})(?s:.*)/)"


def string_constraints(schema: JsonSchema) -> list[str]:
    """Expressions that a string without escapes must all match. Its `format` is not among them."""
    import llguidance

    if "enum" in schema:
        return [either([literal(value) for value in schema["enum"]])]
    constraints = []
    if "minLength" in schema or "maxLength" in schema:
        constraints.append(f"/(?s:.{{{int(schema.get('minLength', 0))},{schema.get('maxLength', '')}}})/")
    if pattern := schema.get("pattern"):
        # A pattern is searched for, except where it is anchored.
        before = "" if pattern.startswith("^") else "(?s:.*)"
        after = "" if pattern.endswith("$") else "(?s:.*)"
        body = pattern.removeprefix("^").removesuffix("$") if before or after else pattern
        constraints.append(f"/{before}({llguidance.regex_to_lark(body, 'dw')}){after}/")
    return constraints


class Members:
    """An object's members, to be written in any order and each at most once.

    A rule's parameter has a bit for each member that has been written. The required ones have the lowest.
    """

    def __init__(self, schema: JsonSchema, root: JsonSchema) -> None:
        required = list(dict.fromkeys(schema.get("required", ())))
        properties = properties_of(schema)
        self.others = schema.get("additionalProperties", True)  # The schema of members that are not listed.
        optional = [key for key in properties if key not in required and branches(properties[key], root)]
        self.schemas: dict[str, Any] = {key: properties.get(key, self.others) for key in (*required, *optional)}
        self._bits = dict(zip(self.schemas, range(_BITS), strict=False))
        self._listed = [*properties, *required]
        self._required = min(len(required), _BITS)

    @property
    def all_have_bits(self) -> bool:
        return len(self.schemas) <= _BITS

    @property
    def is_empty(self) -> bool:
        return not self.schemas and self.others is False

    @property
    def if_complete(self) -> str:
        return f"%if is_ones([0:{self._required}])" if self._required else "%if true"

    @property
    def if_more(self) -> str:
        if self.others is not False or not self.all_have_bits:
            return "%if true"
        return f"%if not(is_ones([0:{len(self._bits)}]))"

    def then(self, key: str | None, rule: str) -> str:
        """The end of the alternative for one member, which goes on with `rule`. None stands for unlisted members."""
        bit = self._bits.get(key) if key is not None else None
        return f"{rule}::_" if bit is None else f"{rule}::set_bit({bit}) %if bit_clear({bit})"

    def other_keys(self) -> str:
        """An expression for the names of unlisted members."""
        word = r"/[\w$][\w$.-]{0,63}/"
        return f"({word} & ~{either([literal(key) for key in self._listed])})" if self._listed else word


def cache_key(schema: Any, root: JsonSchema) -> Hashable:
    """Equal schemas share a rule, also among tools. One with a reference means something else in each."""
    if isinstance(schema, dict):
        schema = {key: value for key, value in schema.items() if key not in ("description", "title", "default")}
    text = json.dumps(schema)
    return text, json.dumps(root) if '"$ref"' in text else None
