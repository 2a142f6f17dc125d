"""Structured output: holds an answer to a grammar, through llguidance. No torch here."""

from collections.abc import Set
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from trireme.config.errors import RequestError
from trireme.text.tokenizer import Tokenizer

if TYPE_CHECKING:  # The engine also runs without llguidance, until a request has a grammar.
    from llguidance import LLMatcher, LLTokenizer


class Grammar:
    """A compiled grammar, and one answer's place in it."""

    def __init__(self, matcher: "LLMatcher", vocab_size: int) -> None:
        self._matcher = matcher
        self._vocab_size = vocab_size

    def forbidden(self) -> NDArray[np.bool_]:
        """For each token id, whether it cannot come next."""
        allowed = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        return np.unpackbits(~allowed, count=self._vocab_size, bitorder="little").view(np.bool_)

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)

    @property
    def complete(self) -> bool:
        """Whether nothing can follow."""
        return self._matcher.is_stopped()

    @property
    def error(self) -> str:
        """Empty unless the grammar is invalid, or has hit one of llguidance's limits."""
        cause = " ".join(self._matcher.get_error().split())[:500]
        return cause and f"guided_decoding_guide cannot be followed: {cause}. Correct it, or make it simpler."


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: Set[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_ids = eos_ids

    def warm_up(self) -> None:
        """Indexes the vocabulary. That holds the interpreter's lock for half a second, which would stall streams."""
        with suppress(ImportError, RequestError):
            _ = self._vocabulary

    def compile(self, source: str, generated: list[int]) -> Grammar:
        """Any thread may call this, as llguidance lets go of the interpreter's lock."""
        import llguidance

        limits = llguidance.LLParserLimits(verbose_errors=False)
        grammar = Grammar(llguidance.LLMatcher(self._vocabulary, source, log_level=0, limits=limits), self._vocab_size)
        for token in generated:
            grammar.advance(token)
        grammar.forbidden()  # The first mask is the slowest, and it finds grammars that allow nothing.
        if grammar.error:
            raise RequestError(grammar.error)
        return grammar

    @cached_property
    def _vocabulary(self) -> "LLTokenizer":
        import llguidance

        size = max(self._vocab_size, self._tokenizer.size)
        try:
            return llguidance.LLTokenizer(self._tokenizer.to_json(), size, sorted(self._eos_ids) or None)
        except ValueError as error:
            raise RequestError(f"This model's tokenizer cannot be guided ({error}). Send no guide.") from None
