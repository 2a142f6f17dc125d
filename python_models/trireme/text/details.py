"""What a client can be told about single tokens: their text, their log-probabilities and their place in the prompt."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple


@dataclass
class TokenLogprob:
    """A token with its text and its log-probability."""

    id: int
    text: str
    special: bool
    logprob: float | None  # None for the prompt's first token, which nothing predicts.
    # The token's own bytes, if they are not those of `text`. That happens where a character spans tokens.
    bytes: list[int] | None = field(default=None, kw_only=True)

    @property
    def own_bytes(self) -> list[int]:
        return list(self.text.encode()) if self.bytes is None else self.bytes

    def to_dict(self) -> dict[str, Any]:
        values = {"id": self.id, "text": self.text, "special": self.special, "logprob": self.logprob}
        return values if self.bytes is None else values | {"bytes": self.bytes}


@dataclass
class TokenDetail(TokenLogprob):
    """A token of the prompt or the answer, with the likeliest tokens at its position."""

    top_logprobs: list[TokenLogprob]

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"top_logprobs": [token.to_dict() for token in self.top_logprobs]}


@dataclass
class Timings:
    """The seconds that a request spent before its first forward pass."""

    validation: float  # In the tokenizer.
    queue: float  # Waiting to be scheduled.


@dataclass
class TokenDetails:
    """The `token_details` output of one response. A part that is None is left out of its JSON."""

    prompt: list[TokenDetail] | None = None  # In the first response only.
    tokens: list[TokenDetail] | None = None

    def parts(self) -> dict[str, list[TokenDetail]]:
        parts = {"prompt": self.prompt, "tokens": self.tokens}
        return {name: part for name, part in parts.items() if part is not None}

    def to_dict(self) -> dict[str, Any]:
        """The public form, which `Generation.token_details` has."""
        return {name: [token.to_dict() for token in part] for name, part in self.parts().items()}


class TokenSpan(NamedTuple):
    """A token of the prompt, and the range of characters that it covers."""

    id: int
    start: int
    stop: int


class PromptSpans(NamedTuple):
    """A prompt's text, after any chat template, and its tokens. Columns of numbers are quick to encode and decode."""

    text: str
    ids: list[int]
    # The characters that each token covers, if they were asked for. Small numbers are several times quicker still.
    steps: list[int]  # From the start of the token before.
    lengths: list[int]

    def spans(self) -> Iterator[TokenSpan]:
        for id, start, length in zip(self.ids, accumulate(self.steps), self.lengths, strict=True):
            yield TokenSpan(id, start, start + length)
