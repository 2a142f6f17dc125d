"""Builds what a client receives from what the engine generates."""

from dataclasses import dataclass, field
from typing import Any

from trireme.config.request import Request
from trireme.text.stream import Decoder, StopFilter
from trireme.text.tokenizer import Tokenizer


@dataclass
class Token:
    id: int
    logprob: float | None = None
    top: list[tuple[int, float]] = field(default_factory=list)  # The likeliest ids here, with log-probabilities.


@dataclass(frozen=True)
class Piece:
    """One response. `details` is None unless the request asked for it."""

    text: str
    token_ids: list[int]
    logprobs: list[float]
    details: dict[str, Any] | None


class Answer:
    def __init__(self, tokenizer: Tokenizer, request: Request) -> None:
        self.request = request
        self._tokenizer = tokenizer
        self._decoder = Decoder(tokenizer, request.prompt, request.params.skip_special_tokens)
        self._stops = StopFilter(request.params.stop_words)
        self._started = False
        self._texts: dict[int, str] = {}

    def extend(self, tokens: list[Token], prompt_logprobs: list[Token], finished: bool) -> Piece:
        fields, first = self.request.params, not self._started
        self._started = True
        texts = [self._decoder.push(token.id) for token in tokens]
        rest = self._decoder.flush() if finished else ""  # Half a character, where the answer was cut off.
        text = "".join(map(self._stops.push, [*texts, rest])) + (self._stops.flush() if finished else "")
        if texts:
            texts[-1] += rest
        if first and not fields.exclude_input_in_output:
            text = self._tokenizer.decode(self.request.prompt, fields.skip_special_tokens) + text
        details = None
        if fields.wants_details:
            details = {"prompt": self._prompt(prompt_logprobs)} if first and fields.return_prompt_log_probs else {}
            details["tokens"] = [self._detail(token, own) for token, own in zip(tokens, texts, strict=True)]
        logprobs = [token.logprob for token in tokens if fields.return_log_probs and token.logprob is not None]
        return Piece(text, [token.id for token in tokens], logprobs, details)

    def _prompt(self, scored: list[Token]) -> list[dict[str, Any]]:
        decoder = Decoder(self._tokenizer, [], skip_special_tokens=False)
        return [self._detail(token, decoder.push(token.id)) for token in (Token(self.request.prompt[0]), *scored)]

    def _detail(self, token: Token, text: str) -> dict[str, Any]:
        top = [self._describe(id, logprob, self._text_of(id)) for id, logprob in token.top]
        return {**self._describe(token.id, token.logprob, text), "top_logprobs": top}

    def _text_of(self, id: int) -> str:
        """A token's text in the middle of a sentence: alone, SentencePiece would drop its space."""
        if id not in self._texts:
            decoder = Decoder(self._tokenizer, self._tokenizer.encode("a", add_special_tokens=False), False)
            self._texts[id] = decoder.push(id) + decoder.flush()
        return self._texts[id]

    def _describe(self, id: int, logprob: float | None, text: str) -> dict[str, Any]:
        special = id in self._tokenizer.special_ids
        text = self._tokenizer.decode([id]) if special else text
        return {"id": id, "text": text, "special": special, "logprob": logprob}
