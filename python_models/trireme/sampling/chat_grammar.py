"""Holds only some stretches of a chat's answer to a grammar. No torch here.

Reasoning and ordinary text are free, and cost no mask. The engine runs the same parser as the detokenizer, and a
grammar applies from where the parser sees a call open or the reasoning end.
"""

from collections.abc import Callable, Set
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from trireme.config.parsing import Parsing
from trireme.config.request import Request
from trireme.sampling.matchers import consume
from trireme.text.parsers.grammars.response import Entry
from trireme.text.parsers.parser import ResponseParser
from trireme.text.stream import answer_decoder
from trireme.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer


@dataclass(frozen=True)
class Compiled:
    matcher: "LLMatcher"  # At the grammar's start. Requests share it, and only ever copy it.
    vocabulary: "LLTokenizer"
    # Copies share one lexer. Once that has hit a limit, later requests must not get it.
    stop_sharing: Callable[[], None]


@dataclass(frozen=True)
class StandIn:
    """`token` gets the highest logit among `instead_of` and itself."""

    token: int
    instead_of: list[int]


@dataclass(frozen=True)
class _Stretch:
    """A part of the answer that is held to the grammar. It must match one of the entries."""

    entries: tuple[Entry, ...]
    start: int  # In the parser's text.
    lead: str = ""  # What the matchers are given before that text.


class ChatGrammar:
    """One answer's place in a grammar that text/parsers/grammars/response.py wrote."""

    def __init__(
        self,
        compiled: Compiled | None,
        tokenizer: Tokenizer,
        request: Request,
        parsing: Parsing,
        vocab_size: int,
        eos_ids: Set[int],
    ) -> None:
        """Without `compiled` nothing is held, but the answer still ends where it should."""
        self.cause = ""  # Of an error.
        self._compiled = compiled
        self._parsing = parsing
        self._vocab_size = vocab_size
        self._eos_ids = [id for id in eos_ids if id < vocab_size]
        self._decoder = answer_decoder(tokenizer, request)
        self._parser = ResponseParser(tokenizer.formats.response, parsing)
        # The grammar could match these as text, but this answer's text would leave them out.
        self._hidden_ids = list(tokenizer.mark_ids(with_calls=True) - tokenizer.mark_ids(bool(parsing.tools)))
        self._last_marks = _last_marks(compiled, tokenizer, self._eos_ids) if parsing.tools else {}
        closings = tokenizer.formats.response.reasoning.closings
        self._closing_ids = tokenizer.encode(closings[0], add_special_tokens=False) if closings else []
        self._thinking_budget = request.params.thinking_token_budget
        self._thinking_tokens = 0
        self._stretch: _Stretch | None = None
        self._matchers: list[LLMatcher] = []  # One for each entry that the stretch may still match.
        self._follow_parser()

    @property
    def is_free(self) -> bool:
        """Whether any token can come next."""
        return not self._matchers and not (self._parser.thinking and self._parsing.holds_answer)

    @property
    def complete(self) -> bool:
        """Whether nothing can follow."""
        if self._parser.finished_calls and not self._parsing.parallel_calls:
            return True
        return bool(self._matchers) and all(matcher.is_stopped() for matcher in self._matchers)

    @property
    def stand_in(self) -> StandIn | None:
        """A model that would end its answer while it thinks closes its reasoning. A mere ban would make it ramble."""
        if self._parser.thinking and self._parsing.holds_answer:
            return StandIn(self._closing_ids[0], self._eos_ids)
        return None

    def forbidden(self) -> NDArray[np.bool_]:
        """For each token id, whether it cannot come next."""
        if not self._matchers:  # It is thinking, and an answer must follow.
            forbidden = np.zeros(self._vocab_size, np.bool_)
        elif self._parser.thinking and len(self._closing_ids) == 1:
            # Its budget is spent. A model would not know a closing mark that is spelled in other tokens.
            forbidden = np.ones(self._vocab_size, np.bool_)
            forbidden[self._closing_ids] = False
        else:
            masks = [np.frombuffer(matcher.compute_bitmask(), np.uint8) for matcher in self._matchers]
            allowed = np.bitwise_or.reduce(masks)
            forbidden = np.unpackbits(~allowed, count=self._vocab_size, bitorder="little").view(np.bool_)
            forbidden[self._hidden_ids] = True
            for id, spelling in self._last_marks.items():
                forbidden[id] &= not any(consume(each.deep_copy(), [*spelling, id]) for each in self._matchers)
            if self._drop_if_failed():
                forbidden[:] = False
        if self._parser.thinking and self._parsing.holds_answer:
            forbidden[self._eos_ids] = True
        return forbidden

    def read(self, token: int) -> bool:
        self._thinking_tokens += self._parser.thinking
        self._parser.push(self._decoder.push(token))
        return bool(self._matchers) or self._current_stretch() != self._stretch

    def match(self, token: int) -> None:
        self._matchers = [matcher for matcher in self._matchers if consume(matcher, [token])]
        self._follow_parser()

    def _follow_parser(self) -> None:
        stretch = self._current_stretch()
        if stretch == self._stretch:
            return
        self._stretch = stretch
        self._matchers = []
        if stretch is None:
            return
        # A token may reach past the mark that began the stretch.
        self._matchers = self._start(stretch.entries, stretch.lead + self._parser.text[stretch.start :])
        if not self._matchers and self._parsing.holds_answer:
            self._matchers = self._start(stretch.entries, "")

    def _current_stretch(self) -> _Stretch | None:
        parser, parsing = self._parser, self._parsing
        if parser.thinking:
            if self._thinking_budget is None or self._thinking_tokens < self._thinking_budget:
                return None
            is_closing = self._stretch is not None and self._stretch.entries == (Entry.CLOSE_REASONING,)
            return self._stretch if is_closing else _Stretch((Entry.CLOSE_REASONING,), len(parser.text))
        if not parsing.holds_answer:
            block = parser.open_block
            return _Stretch((Entry.ONE_BLOCK,), block.start, block.lead) if block else None
        has_thought = parser.answer_start is not None
        entries = [Entry.CALLS] if parsing.tools else []
        if parsing.has_guide:
            entries.append(Entry.GUIDE_AFTER_REASONING if has_thought else Entry.GUIDE)
        if parsing.may_think and not has_thought:
            entries.append(Entry.OPEN_REASONING)
        return _Stretch(tuple(entries), parser.answer_start or 0)

    def _start(self, entries: tuple[Entry, ...], text: str) -> "list[LLMatcher]":
        """A matcher for each entry that can begin with this text.

        They run side by side, because in one grammar the lexer would have to choose between them too early.
        """
        if self._compiled is None:
            return []
        tokenize = self._compiled.vocabulary.greedy_tokenize
        matchers = []
        for entry in entries:
            matcher = self._compiled.matcher.deep_copy()
            if consume(matcher, tokenize(entry) + tokenize(text)):
                matchers.append(matcher)
        return matchers

    def _drop_if_failed(self) -> bool:
        """A matcher fails if it hits one of llguidance's limits."""
        cause = next((matcher.get_error() for matcher in self._matchers if matcher.is_error()), "")
        if cause and self._compiled:
            self._compiled.stop_sharing()
            self._matchers = []
            self.cause = cause if self._parsing.needs_grammar else ""
        return bool(cause)


def _last_marks(compiled: Compiled | None, tokenizer: Tokenizer, eos_ids: list[int]) -> dict[int, list[int]]:
    """The EOS tokens that are also the mark that closes calls. A grammar knows each only by its spelling in others."""
    closings = [format.closing for format in tokenizer.formats.response.calls]
    texts = {id: tokenizer.added_tokens[id] for id in eos_ids if id in tokenizer.added_tokens}
    return {
        id: compiled.vocabulary.greedy_tokenize(text)
        for id, text in texts.items()
        if compiled and any(closing.endswith(text) for closing in closings)
    }
