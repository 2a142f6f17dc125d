"""Reads a regular expression as JavaScript or Python write it, and writes it in Rust's syntax."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

Ranges = tuple[tuple[int, int], ...]  # Code points, with both ends included.
LAST_CODE_POINT = 0x10FFFF


@dataclass(frozen=True)
class Chars:
    """One character out of a set. `properties` are Unicode classes such as \\p{L}, which only Rust expands."""

    ranges: Ranges
    properties: str = ""
    negated: bool = False

    def __contains__(self, code: int) -> bool:
        return any(low <= code <= high for low, high in self.ranges) != self.negated


@dataclass(frozen=True)
class Concat:
    items: tuple["Node", ...]


@dataclass(frozen=True)
class Choice:
    options: tuple["Node", ...]


@dataclass(frozen=True)
class Repeat:
    item: "Node"
    least: int
    most: int | None


@dataclass(frozen=True)
class Look:
    """A look-ahead or a look-behind. Anchors and word boundaries are written with these too."""

    item: "Node"
    behind: bool
    positive: bool


Node = Chars | Concat | Choice | Repeat | Look

ANY = Chars(((0, LAST_CODE_POINT),))
ANYTHING = Repeat(ANY, 0, None)
EMPTY = Concat(())
START = Look(ANY, behind=True, positive=False)
END = Look(ANY, behind=False, positive=False)

_CLASSES: dict[str, Ranges] = {
    "d": ((48, 57),),
    "w": ((48, 57), (65, 90), (95, 95), (97, 122)),
    "s": ((9, 13), (0x2000, 0x200A), *((ord(c), ord(c)) for c in " \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000")),
}
_POSIX_CLASSES = {"alpha": "a-zA-Z]", "alnum": "a-zA-Z0-9]", "lower": "a-z]", "upper": "A-Z]", "digit": "0-9]"}
_POSIX_CLASSES |= {"xdigit": "0-9a-fA-F]", "punct": "!-/:-@[-`{-~]", "print": " -~]", "space": r"\t-\r ]"}
_DOT = Chars(((10, 10), (13, 13), (0x2028, 0x2029)), negated=True)
_CONTROLS = {"0": 0, "a": 7, "b": 8, "t": 9, "n": 10, "v": 11, "f": 12, "r": 13}


def parse(pattern: str) -> Node:
    """Raises ValueError if this is no regular expression."""
    return _Parser(pattern).parse()


def write(node: Node) -> str:
    """Rust's syntax for a node, without its look-arounds."""
    match node:
        case Chars(((low, high),), "", False) if low == high:
            return _write_char(low)
        case Chars(ranges, properties, negated):
            spans = (_write_char(low) + (f"-{_write_char(high)}" if high > low else "") for low, high in ranges)
            inside = "".join(spans) + properties
            return f"[{'^' * negated}{inside}]" if inside else r"[\s\S]" if negated else r"[^\s\S]"
        case Concat(items):
            return "".join(map(write, items))
        case Choice(options):
            return f"(?:{'|'.join(map(write, options))})"
        case Repeat(item, least, most):
            text = write(item) if isinstance(item, Chars | Choice) else f"(?:{write(item)})"
            return f"{text}{{{least},{'' if most is None else most}}}"
    return ""


def parts(node: Node) -> tuple[Node, ...]:
    match node:
        case Concat(nodes) | Choice(nodes):
            return nodes
        case Repeat(item) | Look(item):
            return (item,)
    return ()


def has_looks(node: Node) -> bool:
    return isinstance(node, Look) or any(map(has_looks, parts(node)))


def concat(*nodes: Node) -> Concat:
    return Concat(tuple(item for node in nodes for item in (node.items if isinstance(node, Concat) else (node,))))


def merged(ranges: Iterable[tuple[int, int]]) -> Ranges:
    result: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if result and low <= result[-1][1] + 1:
            result[-1] = (result[-1][0], max(high, result[-1][1]))
        else:
            result.append((low, high))
    return tuple(result)


def _inverted(ranges: Ranges) -> Ranges:
    edges = [-1, *(edge for span in merged(ranges) for edge in span), LAST_CODE_POINT + 1]
    return tuple((low + 1, high - 1) for low, high in zip(edges[::2], edges[1::2], strict=True) if high - low > 1)


def _write_char(code: int) -> str:
    if 0xD800 <= code <= 0xDFFF:  # Rust has no surrogates. JavaScript means the characters that pairs of them spell.
        code = 0x10000 if code < 0xDC00 else LAST_CODE_POINT
    if code < 128 and chr(code).isalnum():
        return chr(code)
    return f"\\x{code:02X}" if code < 256 else chr(code)


def _word_boundary(positive: bool) -> Choice:
    word = Chars(_CLASSES["w"])
    sides = [(before, before != positive) for before in (True, False)]
    return Choice(tuple(concat(Look(word, True, before), Look(word, False, after)) for before, after in sides))


class _Parser:
    def __init__(self, pattern: str) -> None:
        self._pattern = pattern
        self._position = 0
        self._flags = ""

    def parse(self) -> Node:
        node = self._choice()
        if self._position < len(self._pattern):
            raise ValueError("a ) closes no group")
        return node

    def _take(self, syntax: str) -> re.Match[str] | None:
        found = re.compile(syntax, re.DOTALL).match(self._pattern, self._position)
        if found:
            self._position = found.end()
        return found

    def _expect(self, syntax: str) -> str:
        if found := self._take(syntax):
            return found[0]
        raise ValueError(f"unexpected text or end at {self._position}")

    def _choice(self) -> Node:
        options = [self._concat()]
        while self._take(r"\|"):
            options.append(self._concat())
        return options[0] if len(options) == 1 else Choice(tuple(options))

    def _concat(self) -> Node:
        items = []
        while not self._take(r"(?=[|)])|\Z"):
            if not ("x" in self._flags and self._take(r"\s+|#[^\n]*")):
                items.append(self._repeated(self._atom()))
        return concat(*items)

    def _repeated(self, item: Node) -> Node:
        if sign := self._take(r"([*+?])[?+]?"):
            return Repeat(item, int(sign[1] == "+"), 1 if sign[1] == "?" else None)
        if count := self._take(r"\{(?=,?\d)(\d*)(,?)(\d*)\}[?+]?"):
            least = int(count[1] or 0)
            most = int(count[3]) if count[3] else None if count[2] else least
            if most is not None and most < least:
                raise ValueError("a count is out of order")
            return Repeat(item, least, most)
        return item

    def _atom(self) -> Node:
        if self._take(r"\^|\\A"):
            return START
        if self._take(r"\$|\\[zZ]"):
            return END
        if self._take(r"\."):
            return ANY if "s" in self._flags else _DOT
        if boundary := self._take(r"\\[bB]"):
            return _word_boundary(boundary[0] == r"\b")
        if self._take(r"\\[1-9]\d*|\\k<\w+>|\(\?P=\w+\)"):  # No automaton can follow a back-reference.
            return ANYTHING
        if self._take(r"\("):
            return self._group()
        if self._take(r"\["):
            return self._class()
        if self._take(r"[*+?]"):
            raise ValueError("there is nothing to repeat")
        return self._cased(self._char())

    def _group(self) -> Node:
        if self._take(r"\?#[^)]*\)"):
            return EMPTY
        outer_flags = self._flags
        if flags := self._take(r"\?([a-zA-Z]*)(?:-([a-z]+))?([:)])"):
            self._flags = "".join(set(self._flags + flags[1]) - set(flags[2] or ""))
            if flags[3] == ")":
                return EMPTY
        look = self._take(r"\?(<?)([=!])")
        self._take(r"\?P?<\w+>|\?>")
        node = self._choice()
        self._expect(r"\)")
        self._flags = outer_flags
        return Look(node, behind=bool(look[1]), positive=look[2] == "=") if look else node

    def _class(self) -> Chars:
        negated = bool(self._take(r"\^"))
        members = []
        while not self._take(r"\]"):
            posix = self._take(rf"\[:({'|'.join(_POSIX_CLASSES)}):\]")
            first = _Parser(_POSIX_CLASSES[posix[1]])._class() if posix else self._char()
            if _is_single(first) and self._take(r"-(?!\]|\\[dwsDWSpP])"):
                low, high = first.ranges[0][0], self._char().ranges[0][0]
                if high < low:
                    raise ValueError("a range is out of order")
                first = Chars(((low, high),))
            members.append(first)
        ranges = merged(span for member in members for span in member.ranges)
        return self._cased(Chars(ranges, "".join(member.properties for member in members), negated))

    def _char(self) -> Chars:
        if named := self._take(r"\\([dwsDWS])"):
            ranges = _CLASSES[named[1].lower()]
            return Chars(merged(ranges) if named[1].islower() else _inverted(ranges))
        if unicode_class := self._take(r"\\[pP](?:\{[^}]+\}|[A-Z])"):
            return Chars((), unicode_class[0])
        code = self._code_point()
        if code > LAST_CODE_POINT:
            raise ValueError("there is no such character")
        return Chars(((code, code),))

    def _code_point(self) -> int:
        if pair := self._take(r"(?i)\\u(d[89ab][0-9a-f]{2})\\u(d[c-f][0-9a-f]{2})"):
            return ord(bytes.fromhex(pair[1] + pair[2]).decode("utf-16-be"))
        if number := self._take(r"\\(?:[ux]\{(\w+)\}|x(\w{2})|u(\w{4})|U(\w{8}))"):
            return int(next(filter(None, number.groups())), 16)
        if control := self._take(r"\\c([a-zA-Z])"):
            return ord(control[1]) % 32
        if self._take(r"\\"):
            escaped = self._expect(".")
            return _CONTROLS.get(escaped, ord(escaped))
        return ord(self._expect("."))

    def _cased(self, chars: Chars) -> Chars:
        if "i" not in self._flags:
            return chars
        letters = [chr(code) for low, high in chars.ranges for code in range(low, min(high + 1, 128))]
        others = [(ord(letter.swapcase()),) * 2 for letter in letters]
        return Chars(merged([*chars.ranges, *others]), chars.properties, chars.negated)


def _is_single(chars: Chars) -> bool:
    return len(chars.ranges) == 1 and chars.ranges[0][0] == chars.ranges[0][1]
