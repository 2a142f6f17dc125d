"""Rewrites a schema's `pattern` for llguidance, whose regular expressions have Rust's syntax and no look-arounds."""

import re
from contextlib import suppress

from trireme.text.schemas.automata import Budget, TooComplexError, without_looks
from trireme.text.schemas.keywords import is_beyond_llguidance
from trireme.text.schemas.regex_syntax import (
    ANYTHING,
    END,
    START,
    Choice,
    Concat,
    Look,
    Node,
    concat,
    has_looks,
    parse,
    write,
)

# How pydantic 2.12 begins a Decimal's pattern. With max_digits it forgets a $, and so would let any text follow.
PYDANTIC_DECIMAL = "^(?!^[-+.]*$)"


class Patterns:
    """Rewrites the patterns of one schema, within one budget of time."""

    def __init__(self) -> None:
        self._budget = Budget()
        self._rewritten: dict[str, list[str]] = {}

    def all_of(self, pattern: str) -> list[str]:
        """Patterns that a string must all match. The first says most. A malformed one is returned as it is."""
        if pattern not in self._rewritten:
            self._rewritten[pattern] = [pattern]
            if _is_refused(pattern):
                with suppress(ValueError, RecursionError):
                    node = parse(pattern + "$" if pattern.startswith(PYDANTIC_DECIMAL) else pattern)
                    self._rewritten[pattern] = [self._exact(each) or _loose(each) for each in _conjuncts(node)]
        return self._rewritten[pattern]

    def intersection(self, patterns: list[str]) -> str:
        """One pattern for where only one may stand. If that is too much work, it is the first alone."""
        conjuncts = self.all_of(patterns[0])
        if len(patterns) == len(conjuncts) == 1:
            return conjuncts[0]
        return self._found(patterns, positive=True) or conjuncts[0]

    def complement(self, pattern: str) -> str | None:
        """A pattern for the strings that do not match, or None if that is too much work."""
        return self._found([pattern], positive=False)

    def _found(self, patterns: list[str], positive: bool) -> str | None:
        try:
            looks = [Look(concat(ANYTHING, parse(pattern)), behind=False, positive=positive) for pattern in patterns]
        except (ValueError, RecursionError):
            return None
        return self._exact(concat(START, *looks))

    def _exact(self, node: Node) -> str | None:
        whole = _padded(node)
        try:
            pattern = f"^{write(without_looks(node, self._budget) if has_looks(whole) else whole)}$"
        except (TooComplexError, RecursionError):
            return None
        return None if _is_refused(pattern) else pattern


def one_of_these(texts: list[str]) -> str:
    return f"^(?:{'|'.join(map(re.escape, texts))})$"


def whole_text(pattern: str) -> str | None:
    """An expression without anchors for all of a text in which the pattern is found. None if it cannot be read."""
    try:
        return write(_padded(parse(pattern)))
    except (ValueError, RecursionError):
        return None


def _is_refused(pattern: str) -> bool:
    return is_beyond_llguidance({"type": "string", "pattern": pattern})


def _loose(node: Node) -> str:
    return f"^{write(_padded(node))}$"


def _conjuncts(node: Node) -> list[Node]:
    """Splits off the look-arounds next to ^ and $. llguidance intersects patterns at less cost than an automaton."""
    if not isinstance(node, Concat):
        return [node]
    items, looks = list(node.items), list[Node]()
    while len(items) > 1 and items[0] == START and isinstance(look := items[1], Look) and look != END:
        del items[1]
        looks.append(concat(START, look.item if look.positive and not look.behind else look))
    while len(items) > 1 and items[-1] == END and isinstance(look := items[-2], Look) and look != START:
        del items[-2]
        looks.append(concat(look.item if look.positive and look.behind else look, END))
    return [concat(*items), *looks]


def _padded(node: Node) -> Node:
    """What the whole string matches. A pattern may be found anywhere in it, unless ^ or $ say otherwise."""
    return _pad(_pad(node, START), END)


def _pad(node: Node, anchor: Look) -> Node:
    if isinstance(node, Choice):
        return Choice(tuple(_pad(option, anchor) for option in node.options))
    items = list(concat(node).items)
    edge = 0 if anchor == START else -1
    if items and items[edge] == anchor:
        del items[edge]
    elif items and isinstance(items[edge], Choice) and has_looks(items[edge]):
        items[edge] = _pad(items[edge], anchor)
    else:
        items.insert(0 if anchor == START else len(items), ANYTHING)
    return concat(*items)
