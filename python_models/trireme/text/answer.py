"""Detokenizes one request: turns the engine's tokens into the text and details that the client receives."""

from dataclasses import dataclass, field

from trireme.config.request import Request
from trireme.text.details import TokenDetail, TokenDetails, TokenLogprob
from trireme.text.parsers.parts import Part
from trireme.text.stream import Decoder, StopFilter
from trireme.text.tokenizer import Tokenizer


@dataclass
class Token:
    """A token as the engine reports it, without text."""

    id: int
    logprob: float | None = None
    top: list[tuple[int, float]] = field(default_factory=list)  # The likeliest ids here, with log-probabilities.


@dataclass(frozen=True)
class AnswerDelta:
    """What one response adds to the answer."""

    text: str
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)  # Empty unless the request asked for them.
    details: TokenDetails | None = None  # None unless the request asked for them.
    # Empty unless the request asked for its response to be parsed. Then `text` is these parts' Content, joined.
    parts: list[Part] = field(default_factory=list)
    reasoning_tokens: int = 0  # How many of the tokens belong to reasoning.


class Answer:
    """The state that detokenizing keeps between the responses to one request."""

    def __init__(self, tokenizer: Tokenizer, request: Request) -> None:
        self._request = request
        self._tokenizer = tokenizer
        self._decoder = Decoder(tokenizer, request.prompt, request.params.skip_special_tokens)
        self._stop_filter = StopFilter(request.params.stop_words)
        self._started = False
        self._alternative_texts: dict[int, str] = {}

    def extend(self, tokens: list[Token], prompt_logprobs: list[Token], finished: bool) -> AnswerDelta:
        """Takes the next tokens. `prompt_logprobs` scores the prompt from its second token on, in the first call."""
        params = self._request.params
        first = not self._started
        self._started = True

        token_texts = [self._decoder.push(token.id) for token in tokens]
        text = "".join(map(self._stop_filter.push, token_texts))
        if finished:
            incomplete = self._decoder.flush()  # The answer may end in the middle of a character.
            text += self._stop_filter.push(incomplete) + self._stop_filter.flush()
            if token_texts:
                token_texts[-1] += incomplete
        if first and not params.exclude_input_in_output:
            text = self._tokenizer.decode(self._request.prompt, params.skip_special_tokens) + text

        details = None
        if params.wants_details:
            details = TokenDetails(tokens=list(map(self._detail, tokens, token_texts)))
            if first and params.return_prompt_log_probs:
                details.prompt = self._prompt_details(prompt_logprobs)
        logprobs = [token.logprob for token in tokens if params.return_log_probs and token.logprob is not None]
        return AnswerDelta(text, [token.id for token in tokens], logprobs, details)

    def _prompt_details(self, scored: list[Token]) -> list[TokenDetail]:
        decoder = Decoder(self._tokenizer, [], skip_special_tokens=False)
        unscored = Token(self._request.prompt[0])
        return [self._detail(token, decoder.push(token.id)) for token in (unscored, *scored)]

    def _detail(self, token: Token, text: str) -> TokenDetail:
        special = token.id in self._tokenizer.special_ids
        if special:  # It is named here even if the answer's text skips it.
            text = self._tokenizer.decode([token.id])
        top = [self._alternative(id, logprob) for id, logprob in token.top]
        return TokenDetail(token.id, text, special, token.logprob, top)

    def _alternative(self, id: int, logprob: float) -> TokenLogprob:
        special = id in self._tokenizer.special_ids
        if id not in self._alternative_texts:
            self._alternative_texts[id] = self._tokenizer.decode([id]) if special else self._text_after_a_word(id)
        return TokenLogprob(id, self._alternative_texts[id], special, logprob)

    def _text_after_a_word(self, id: int) -> str:
        """Decoded alone, a SentencePiece token would lose its leading space."""
        word = self._tokenizer.encode("a", add_special_tokens=False)
        decoder = Decoder(self._tokenizer, word, skip_special_tokens=False)
        return decoder.push(id) + decoder.flush()
