"""Finds the tokens of each message, because only messages have log-probabilities in this API."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable

from msgspec import Raw, json

from trireme.gateway.dialects.openai.tokens import Logprob, TopLogprob
from trireme.text.details import TokenDetail


class TokenFinder:
    """Holds all of an answer's tokens, marks and calls among them, and looks for each block's text in theirs."""

    def __init__(self) -> None:
        self._logprobs: list[Raw] = []  # Each is an encoded Logprob.
        self._starts: list[int] = []  # Of each token, in the text.
        self._text = ""
        self._passed = 0  # Where the last closed block ends in the text.

    def add(self, tokens: Iterable[TokenDetail]) -> None:
        texts = [self._text]
        length = len(self._text)
        for token in tokens:
            if not token.special:
                top = [TopLogprob(each.text, each.logprob, each.own_bytes) for each in token.top_logprobs]
                self._logprobs.append(Raw(json.encode(Logprob(token.text, token.logprob, token.own_bytes, top))))
                self._starts.append(length)
                texts.append(token.text)
                length += len(token.text)
        self._text = "".join(texts)

    def find(self, text: str) -> list[Raw]:
        """The tokens that overlap the open block's text."""
        start = self._text.find(text, self._passed)
        if start < 0 or not text:
            return []
        # The first bytes of a character have no text, so several tokens may start at one place.
        first_start = self._starts[bisect_right(self._starts, start) - 1]
        return self._logprobs[bisect_left(self._starts, first_start) : bisect_left(self._starts, start + len(text))]

    def move_past(self, text: str) -> None:
        if (start := self._text.find(text, self._passed)) >= 0:
            self._passed = start + len(text)
