"""Turns a regular expression with look-arounds into one without, by way of a deterministic automaton."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise

from trireme.text.schemas.regex_syntax import (
    ANYTHING,
    EMPTY,
    END,
    LAST_CODE_POINT,
    Chars,
    Choice,
    Concat,
    Look,
    Node,
    Ranges,
    Repeat,
    concat,
    merged,
    parts,
)

# A thread is a state of the nondeterministic automaton, with the look-aheads that it has passed and that are not yet
# decided. Each of those is whether it must match, and its own threads.
_Pending = frozenset[tuple[bool, "_Threads"]]
_Threads = frozenset[tuple[int, _Pending]]
_ACCEPT = 0
_MATCHED: _Threads = frozenset({(_ACCEPT, frozenset())})
_MOST_STATES = 300
_MOST_NODES = 2000  # In the result, which can be exponential in the states.


class TooComplexError(Exception):
    """A pattern's look-arounds cannot be written out."""


@dataclass
class Budget:
    """The steps that the patterns of one schema may still take. The default is some tenths of a second."""

    steps: int = 300_000

    def spend(self, steps: int = 1) -> None:
        self.steps -= steps
        if self.steps < 0:
            raise TooComplexError


def without_looks(node: Node, budget: Budget) -> Node:
    """An expression that matches the whole of just those strings in which `node` is found."""
    automaton = _Automaton(node, budget)
    alphabet = automaton.alphabet()
    moves, accepting = automaton.determinize([ranges[0][0] for ranges in alphabet])
    groups = _equivalent_states(moves, accepting, budget)
    spans: dict[tuple[int, int], list[tuple[int, int]]] = defaultdict(list)
    for group, state in {group: state for state, group in enumerate(groups)}.items():
        for ranges, target in zip(alphabet, moves[state], strict=True):
            spans[group, groups[target]] += ranges
    edges: dict[tuple[int, int], Node] = {pair: Chars(merged(ranges)) for pair, ranges in spans.items()}
    return _expression(edges, groups[0], {group for state, group in enumerate(groups) if accepting[state]}, budget)


class _Automaton:
    """Thompson's construction, in which an edge may also be a look-around."""

    def __init__(self, node: Node, budget: Budget) -> None:
        self._budget = budget
        # An edge has a label and a target. A look-around's label has the state at which its own automaton starts.
        self._edges: list[list[tuple[Chars | tuple[Look, int] | None, int]]] = [[]]
        self._behind: dict[Node, int] = {}  # Inner look-behinds come before those that hold them.
        self._start = self._build(concat(ANYTHING, node), _ACCEPT)

    def alphabet(self) -> list[Ranges]:
        """The sets of characters that no edge tells apart."""
        classes = list({label for edges in self._edges for label, _ in edges if isinstance(label, Chars)})
        if any(chars.properties for chars in classes):
            raise TooComplexError
        cuts = {cut for chars in classes for low, high in chars.ranges for cut in (low, high + 1)}
        alike = defaultdict(list)
        for low, end in pairwise(sorted(cuts | {0, 0xD800, 0xE000, LAST_CODE_POINT + 1})):
            self._budget.spend(len(classes) + len(cuts) // 8)
            if not 0xD800 <= low < 0xE000:
                alike[tuple(low in chars for chars in classes)].append((low, end - 1))
        return [tuple(ranges) for ranges in alike.values()]

    def determinize(self, codes: list[int]) -> tuple[list[list[int]], list[bool]]:
        """For each state, where each character leads, and whether a string may end there. The first is the start."""
        states = [tuple(map(_threads_at, (self._start, *self._behind.values())))]
        numbers = {states[0]: 0}
        moves, accepting = [], []
        for state in states:
            seen: set[int] = set()  # The look-behinds whose text ends here.
            for start, threads in zip(self._behind.values(), state[1:], strict=True):
                if self._step(threads, None, seen):
                    seen.add(start)
            accepting.append(bool(self._step(state[0], None, seen)))
            row = []
            for code in codes:
                target = tuple(self._step(threads, code, seen) for threads in state)
                if target not in numbers:
                    numbers[target] = len(states)
                    states.append(target)
                row.append(numbers[target])
            moves.append(row)
            if len(states) > _MOST_STATES:
                raise TooComplexError
        return moves, accepting

    def _state(self, *edges: tuple[Chars | tuple[Look, int] | None, int]) -> int:
        self._edges.append(list(edges))
        return len(self._edges) - 1

    def _build(self, node: Node, then: int) -> int:
        """Adds states that match `node` and go on to `then`. Returns the first."""
        self._budget.spend()
        match node:
            case Chars():
                return self._state((node, then))
            case Concat(items):
                for item in reversed(items):
                    then = self._build(item, then)
                return then
            case Choice(options):
                return self._state(*((None, self._build(option, then)) for option in options))
            case Repeat(item, least, most):
                if max(least, most or 0) > _MOST_STATES:
                    raise TooComplexError
                first = then
                if most is None:
                    first = self._state((None, then))
                    self._edges[first].append((None, self._build(item, first)))
                for _ in range(least, most or 0):
                    first = self._state((None, then), (None, self._build(item, first)))
                return self._build(Concat((item,) * least), first)
            case Look(item, behind=False):
                return self._state(((node, self._build(item, _ACCEPT)), then))
            case _:
                if _looks_ahead(node.item):
                    raise TooComplexError
                if node.item not in self._behind:
                    self._behind[node.item] = self._build(concat(ANYTHING, node.item, END), _ACCEPT)
                return self._state(((node, self._behind[node.item]), then))

    def _step(self, threads: _Threads, code: int | None, seen: set[int]) -> _Threads:
        """The threads after one more character. At the string's end, `code` is None, and all is decided."""
        stack = []
        for state, pending in threads:
            waiting = _undecided({(positive, self._step(inner, code, seen)) for positive, inner in pending})
            if waiting is not None:
                stack.append((state, waiting))
        visited, result = set(), set()
        while stack:
            self._budget.spend()
            state, pending = thread = stack.pop()
            if thread in visited:
                continue
            visited.add(thread)
            if state == _ACCEPT:
                result.add(thread)
            for label, target in self._edges[state]:
                if label is None:
                    stack.append((target, pending))
                elif isinstance(label, Chars):
                    if code is not None and code in label:
                        result.add((target, pending))
                elif (waiting := self._pass(*label, code, seen)) is not None:
                    stack.append((target, pending | waiting))
        return _MATCHED if result >= _MATCHED else frozenset(result)

    def _pass(self, look: Look, start: int, code: int | None, seen: set[int]) -> _Pending | None:
        if look.behind:
            return frozenset() if (start in seen) == look.positive else None
        return _undecided({(look.positive, self._step(_threads_at(start), code, seen))})


def _threads_at(state: int) -> _Threads:
    return frozenset({(state, frozenset())})


def _undecided(looks: set[tuple[bool, _Threads]]) -> _Pending | None:
    """The look-aheads that are still open, or None if one has failed."""
    if (True, frozenset()) in looks or (False, _MATCHED) in looks:
        return None
    return frozenset(looks - {(True, _MATCHED), (False, frozenset())})


def _looks_ahead(node: Node) -> bool:
    return (isinstance(node, Look) and not node.behind) or any(map(_looks_ahead, parts(node)))


def _equivalent_states(moves: list[list[int]], accepting: list[bool], budget: Budget) -> list[int]:
    """Moore's minimization: a number for each state, which is the same for states that no string tells apart."""
    groups = list(map(int, accepting))
    while True:
        budget.spend(len(moves))
        numbers: dict[tuple[int, ...], int] = {}
        signatures = [(group, *(groups[target] for target in row)) for group, row in zip(groups, moves, strict=True)]
        refined = [numbers.setdefault(signature, len(numbers)) for signature in signatures]
        if len(numbers) == len(set(groups)):
            return refined
        groups = refined


def _expression(edges: dict[tuple[int, int], Node], start: int, accepting: set[int], budget: Budget) -> Node:
    """Removes the states one by one, writing the ways through each on the edges that remain."""
    entrance, way_out = -1, -2
    states = {source for source, _ in edges}
    edges = edges | {(entrance, start): EMPTY} | {(state, way_out): EMPTY for state in accepting}
    sizes = dict.fromkeys(edges, 1)
    while states:
        budget.spend(len(edges))
        sources, targets = defaultdict(list), defaultdict(list)
        for source, target in edges:
            if source != target:
                sources[target].append(source)
                targets[source].append(target)
        state = min(states, key=lambda each: (len(sources[each]) * len(targets[each]), -each))
        states.remove(state)
        loop = Repeat(edges[state, state], 0, None) if (state, state) in edges else EMPTY
        for pair in ((source, target) for source in sources[state] for target in targets[state]):
            budget.spend()
            into, out_of = (pair[0], state), (state, pair[1])
            way = concat(edges[into], loop, edges[out_of])
            edges[pair] = Choice((edges[pair], way)) if pair in edges else way
            sizes[pair] = sum(sizes.get(each, 0) for each in (pair, into, (state, state), out_of))
            if sizes[pair] > _MOST_NODES:
                raise TooComplexError
        edges = {pair: node for pair, node in edges.items() if state not in pair}
    return edges.get((entrance, way_out), Chars(()))
