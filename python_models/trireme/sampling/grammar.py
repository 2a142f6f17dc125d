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
from trireme.sampling.matchers import consume, excess_of, new_matcher
from trireme.text.tokenizer import Tokenizer

if TYPE_CHECKING:  # The engine also runs without llguidance, until a request has a grammar.
    from llguidance import LLMatcher, LLTokenizer

log = logging.getLogger(__name__)

_CACHED_CHAT_GRAMMARS = 8  # An agent sends the same tools with every turn.


class _Place(Protocol):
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

    def read(self, token: int) -> bool:
        """The quick part of taking the next token. Says whether match() must follow."""

    def match(self, token: int) -> None:
        """The part that llguidance does, which may take long."""


class Grammar:
    """One answer's place in its grammar, with the mask for its next token, so that a step only has to apply that."""

    def __init__(self, place: _Place, generated: list[int]) -> None:
        self._place = place
        for token in generated:
            if place.read(token):
                place.match(token)
        self.complete = place.complete  # Whether nothing can follow.
        self._mask = place.forbidden()

    @property
    def is_free(self) -> bool:
        return self._place.is_free

    @property
    def cause(self) -> str:
        return self._place.cause

    @property
    def stand_in(self) -> StandIn | None:
        return self._place.stand_in

    def forbidden(self) -> NDArray[np.bool_]:
        """For each token id, whether it cannot come next. It has no meaning while the answer is free."""
        return self._mask

    def read(self, token: int) -> bool:
        """Begins to take the next token, and is quick. Says whether match() must follow."""
        needs_matching = self._place.read(token) or not self._place.is_free
        self.complete = self._place.complete
        return needs_matching

    def match(self, token: int, is_last: bool = False) -> None:
        """It may take long, and any thread may call it."""
        self._place.match(token)
        self.complete = self._place.complete
        if not (is_last or self.complete or self.is_free):
            self._mask = self._place.forbidden()

    def advance(self, token: int) -> None:
        if self.read(token):
            self.match(token)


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

    def read(self, token: int) -> bool:
        return True

    def match(self, token: int) -> None:
        consume(self._matcher, [token])


def grammar_error(request: Request, cause: str) -> str:
    """The message for a request whose grammar llguidance cannot follow."""
    parsing = request.parsing
    fields = ["tools"] if parsing and parsing.tools else []
    if not fields or (parsing and parsing.has_guide):
        fields.append("guided_decoding_guide")
    cause = " ".join(cause.split())[:500]
    return f"{' or '.join(fields)} cannot be followed: {cause}. Correct it, or make it simpler."


def _check_size(request: Request) -> None:
    if excess := excess_of(request.grammar):
        raise RequestError(grammar_error(request, excess))


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: Set[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_ids = eos_ids
        self._chat_matcher = lru_cache(_CACHED_CHAT_GRAMMARS)(lambda source: new_matcher(self._chat_vocabulary, source))

    def warm_up(self) -> None:
        """Indexes the vocabulary. That holds the interpreter's lock for half a second, which would stall streams."""
        with suppress(ImportError, RequestError):
            _ = self._chat_vocabulary if self._tokenizer.template.source else self._vocabulary

    def compile(self, request: Request, generated: list[int]) -> Grammar:
        """Any thread may call this, as llguidance lets go of the interpreter's lock."""
        place: _Place
        if request.parsing is None:
            _check_size(request)
            place = WholeGrammar(new_matcher(self._vocabulary, request.grammar), self._vocab_size)
        else:
            place = self._chat_grammar(request, request.parsing)
        grammar = Grammar(place, generated)  # Its first mask finds grammars that allow nothing.
        if grammar.cause:
            raise RequestError(grammar_error(request, grammar.cause))
        return grammar

    def _chat_grammar(self, request: Request, parsing: Parsing) -> ChatGrammar:
        if parsing.starts_thinking and not self._tokenizer.formats.response.reasoning.closings:
            raise RequestError(
                "parsing.starts_thinking is set, and this model does not think. Call the model ensemble."
            )
        compiled = None
        try:
            _check_size(request)
            matcher = self._chat_matcher(request.grammar)
            if matcher.is_error():
                raise RequestError(grammar_error(request, matcher.get_error()))
            compiled = Compiled(matcher, self._chat_vocabulary, self._chat_matcher.cache_clear)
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
