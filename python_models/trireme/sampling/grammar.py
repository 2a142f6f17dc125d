"""Holds an answer to a grammar, through llguidance."""

from collections.abc import Set
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trireme.config.errors import RequestError
from trireme.text.tokenizer import Tokenizer


class Guide:
    """One answer's place in its grammar."""

    def __init__(self, matcher: Any, vocab_size: int) -> None:
        self._matcher, self._vocab_size = matcher, vocab_size

    def forbidden(self) -> NDArray[np.bool_]:
        """For each id, whether it cannot come next."""
        allowed = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        return np.unpackbits(~allowed, count=self._vocab_size, bitorder="little").view(np.bool_)

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)

    @property
    def complete(self) -> bool:
        return bool(self._matcher.is_stopped())

    @property
    def error(self) -> str:
        cause = " ".join(self._matcher.get_error().split())[:500]
        return cause and f"guided_decoding_guide cannot be followed: {cause}. Correct it, or make it simpler."


class Guides:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: Set[int]) -> None:
        self._tokenizer, self._vocab_size, self._eos_ids = tokenizer, vocab_size, eos_ids

    def prepare(self) -> None:
        """Indexing the vocabulary holds the interpreter's lock for half a second, so it is done before any stream."""
        with suppress(ImportError, RequestError):
            _ = self._vocabulary

    def compile(self, grammar: str, generated: list[int]) -> Guide:
        """For any thread: llguidance lets go of the interpreter's lock."""
        import llguidance

        limits = llguidance.LLParserLimits(verbose_errors=False)
        guide = Guide(llguidance.LLMatcher(self._vocabulary, grammar, log_level=0, limits=limits), self._vocab_size)
        for token in generated:
            guide.advance(token)
        guide.forbidden()  # The first mask is the dearest, and finds grammars that allow nothing.
        if guide.error:
            raise RequestError(guide.error)
        return guide

    @cached_property
    def _vocabulary(self) -> Any:
        import llguidance

        size = max(self._vocab_size, self._tokenizer.size)
        try:
            return llguidance.LLTokenizer(self._tokenizer.to_json(), size, sorted(self._eos_ids) or None)
        except ValueError as error:
            raise RequestError(f"This model's tokenizer cannot be guided ({error}). Send no guide.") from None
