"""Builds a grammar in llguidance's Lark, rule by rule.

llguidance's lexer takes the longest match and never backs up. So optional white space is always a lexeme of its own.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

from trireme.text.parsers import marks
from trireme.text.parsers.schema_types import ToolSchema, patterned_of, properties_of
from trireme.text.schemas import JsonSchema
from trireme.text.schemas.patterns import whole_text

ANY_TEXT = "/(?s:.*)/"
NOTHING = '""'
_BITS = 64  # In the parameter of a rule.
_MOST_CHARACTERS = 16 << 20  # In a grammar. Each value that has a $ref carries a copy of the definitions.


class Lark:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names: dict[Hashable, str] = {}
        self._count = 0
        self._size = 0

    def text(self, start: str) -> str:
        # Without no_forcing, fixed text could only be written with the tokens that the tokenizer would choose.
        return "\n".join(['%llguidance {"no_forcing": true}', f"start: {start}", *self._lines])

    def name(self) -> str:
        self._count += 1
        return f"r{self._count}"

    def define(self, head: str, *alternatives: str) -> None:
        self._lines.append(f"{head}: {' | '.join(alternatives)}")
        self._size += len(self._lines[-1])
        if self._size > _MOST_CHARACTERS:
            raise ValueError("their grammar is too large")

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
    if "enum" in schema:
        return [either([literal(value) for value in schema["enum"]])]
    constraints = []
    if "minLength" in schema or "maxLength" in schema:
        constraints.append(f"/(?s:.{{{int(schema.get('minLength', 0))},{schema.get('maxLength', '')}}})/")
    if pattern := schema.get("pattern"):
        constraints.append(_matching(pattern))
    return constraints


def _matching(pattern: str) -> str:
    """Any text in which a schema's pattern is found."""
    import llguidance

    expression = whole_text(pattern)
    return ANY_TEXT if expression is None else f"/({llguidance.regex_to_lark(expression, 'dw')})/"


class Member(NamedTuple):
    name: str | None  # None for those that the schema does not list.
    key: str  # An expression for its name.
    schema: Any


class Members:
    """An object's members, to be written in any order and each at most once.

    A rule's parameter has a bit for each member that has been written. The required ones have the lowest.
    """

    def __init__(self, schema: JsonSchema, tool: ToolSchema, any_key: str) -> None:
        """`any_key` is an expression for the names that the syntax can write."""
        required = dict.fromkeys(schema.get("required", ()))
        properties, patterned = properties_of(schema), patterned_of(schema)
        others = schema.get("additionalProperties", True)
        optional = [key for key in properties if key not in required and tool.branches(properties[key])]
        self.names = [*required, *optional]
        self.all = [Member(name, literal(name), properties.get(name, others or True)) for name in self.names]

        unlisted = [any_key]
        if listed := [literal(name) for name in properties | required]:
            unlisted.append(f"~{either(listed)}")
        patterns = {_matching(pattern): each for pattern, each in patterned.items()}
        keys = {" & ".join([*unlisted, pattern]): each for pattern, each in patterns.items()}
        keys[" & ".join([*unlisted, *(f"~{pattern}" for pattern in patterns)])] = others
        self.all += [Member(None, f"({key})", each) for key, each in keys.items() if tool.branches(each)]
        self._bits = dict(zip(self.names, range(_BITS), strict=False))
        self._required = min(len(required), _BITS)

    @property
    def all_have_bits(self) -> bool:
        return len(self.names) <= _BITS

    @property
    def if_complete(self) -> str:
        return f"%if is_ones([0:{self._required}])" if self._required else "%if true"

    @property
    def if_more(self) -> str:
        if len(self.all) > len(self._bits):
            return "%if true"
        return f"%if not(is_ones([0:{len(self._bits)}]))"

    def then(self, key: str | None, rule: str) -> str:
        """The end of the alternative for one member, which goes on with `rule`. None stands for unlisted members."""
        bit = self._bits.get(key) if key is not None else None
        return f"{rule}::_" if bit is None else f"{rule}::set_bit({bit}) %if bit_clear({bit})"
