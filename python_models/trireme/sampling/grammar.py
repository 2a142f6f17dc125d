"""Structured output: holds an answer to a grammar, through llguidance. No torch here."""

import logging
from collections.abc import Set
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Protocol

import numpy as np
from numpy.typing import NDArray

from trireme.config.errors import RequestError
from trireme.config.parsing import Parsing
from trireme.config.request import Request
from trireme.sampling.chat_grammar import ChatGrammar, Compiled, StandIn
from trireme.text.tokenizer import Tokenizer

if TYPE_CHECKING:  # The engine also runs without llguidance, until a request has a grammar.
    from llguidance import LLMatcher, LLTokenizer

log = logging.getLogger(__name__)

_CACHED_CHAT_GRAMMARS = 8  # An agent sends the same tools with every turn.


class Grammar(Protocol):
    """A compiled grammar, and one answer's place in it."""

    @property
    def is_free(self) -> bool:
        """Whether any token can come next."""

    @property
    def complete(self) -> bool:
        """Whether nothing can follow."""

    @property
    def cause(self) -> str:
        """Empty unless the grammar is invalid, or has hit one of llguidance's limits."""

    @property
    def stand_in(self) -> StandIn | None:
        """A token to take where the model would pick one of some forbidden ones."""

    def forbidden(self) -> NDArray[np.bool_]:
        """For each token id, whether it cannot come next."""

    def advance(self, token: int) -> None: ...


class WholeGrammar:
    """A grammar that holds an answer from its first token to its last."""

    is_free = False
    stand_in = None

    def __init__(self, matcher: "LLMatcher", vocab_size: int) -> None:
        self._matcher = matcher
        self._vocab_size = vocab_size

    @property
    def complete(self) -> bool:
        return self._matcher.is_stopped()

    @property
    def cause(self) -> str:
        return self._matcher.get_error()

    def forbidden(self) -> NDArray[np.bool_]:
        allowed = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        return np.unpackbits(~allowed, count=self._vocab_size, bitorder="little").view(np.bool_)

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)


def grammar_error(request: Request, cause: str) -> str:
    """The message for a request whose grammar llguidance cannot follow."""
    parsing = request.parsing
    fields = ["tools"] if parsing and parsing.tools else []
    if not fields or (parsing and parsing.has_guide):
        fields.append("guided_decoding_guide")
    cause = " ".join(cause.split())[:500]
    return f"{' or '.join(fields)} cannot be followed: {cause}. Correct it, or make it simpler."


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: Set[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_ids = eos_ids
        self._chat_matcher = lru_cache(_CACHED_CHAT_GRAMMARS)(lambda source: _matcher(self._chat_vocabulary, source))

    def warm_up(self) -> None:
        """Indexes the vocabulary. That holds the interpreter's lock for half a second, which would stall streams."""
        with suppress(ImportError, RequestError):
            _ = self._chat_vocabulary if self._tokenizer.template.source else self._vocabulary

    def compile(self, request: Request, generated: list[int]) -> Grammar:
        """Any thread may call this, as llguidance lets go of the interpreter's lock."""
        grammar: Grammar
        if request.parsing is None:
            grammar = WholeGrammar(_matcher(self._vocabulary, request.grammar), self._vocab_size)
        else:
            grammar = self._chat_grammar(request, request.parsing)
        for token in generated:
            grammar.advance(token)
        grammar.forbidden()  # The first mask is the slowest, and it finds grammars that allow nothing.
        if grammar.cause:
            raise RequestError(grammar_error(request, grammar.cause))
        return grammar

    def _chat_grammar(self, request: Request, parsing: Parsing) -> ChatGrammar:
        compiled = None
        try:
            matcher = self._chat_matcher(request.grammar)
            if matcher.is_error():
                raise RequestError(grammar_error(request, matcher.get_error()))
            compiled = Compiled(matcher, self._chat_vocabulary)
        except RequestError as error:
            if parsing.needs_grammar:
                raise
            log.warning("A request's tool calls are not held to their schemas. %s", error)
        return ChatGrammar(compiled, self._tokenizer, request, parsing, self._vocab_size, self._eos_ids)

    @cached_property
    def _vocabulary(self) -> "LLTokenizer":
        import llguidance

        size = max(self._vocab_size, self._tokenizer.size)
        try:
            return llguidance.LLTokenizer(self._tokenizer.to_json(), size, sorted(self._eos_ids) or None)
        except ValueError as error:
            raise RequestError(f"This model's tokenizer cannot be guided ({error}). Send no guide.") from None

    @cached_property
    def _chat_vocabulary(self) -> "LLTokenizer":
        """The vocabulary as the parser sees it. To llguidance a token like <tool_call> would otherwise be no text."""
        import llguidance

        tokenizer, plain = self._tokenizer, self._vocabulary
        not_text = (tokenizer.special_ids - tokenizer.mark_ids(with_calls=True)) | self._eos_ids
        texts = {
            id: text.encode()
            for id, text in tokenizer.added_tokens.items()
            if id not in not_text and plain.is_special_token(id)
        }
        if not texts:
            return plain
        wrapper = llguidance.TokenizerWrapper(_TokenBytes(plain, texts))
        return llguidance.LLTokenizer(wrapper, eos_token=sorted(self._eos_ids) or None)


class _TokenBytes:
    """What llguidance's TokenizerWrapper takes: a vocabulary, in which some special tokens have become text."""

    def __init__(self, vocabulary: "LLTokenizer", texts: dict[int, bytes]) -> None:
        ids = range(vocabulary.vocab_size)
        self.tokens = [texts.get(id) or vocabulary.decode_bytes([id]) for id in ids]
        self.special_token_ids = [id for id in ids if vocabulary.is_special_token(id) and id not in texts]
        self.eos_token_id = vocabulary.eos_token
        self.bos_token_id = None
        self._vocabulary = vocabulary

    def __call__(self, text: bytes) -> list[int]:
        return self._vocabulary.tokenize_bytes(text)


def _matcher(vocabulary: "LLTokenizer", source: str) -> "LLMatcher":
    import llguidance

    # An optional property takes four items of a row. Look-aheads in a pattern of bounded length take the fuel.
    limits = llguidance.LLParserLimits(max_items_in_row=20_000, step_lexer_fuel=2_000_000, verbose_errors=False)
    return llguidance.LLMatcher(vocabulary, source, log_level=0, limits=limits)
