"""Detokenizes one request: turns the engine's tokens into the text and details that the client receives."""

from dataclasses import dataclass, field

from trireme.config.request import Request
from trireme.text.details import TokenDetail, TokenDetails, TokenLogprob
from trireme.text.parsers.parser import ResponseParser
from trireme.text.parsers.parts import Content, Part
from trireme.text.stream import Decoder, StopFilter, answer_decoder
from trireme.text.token_bytes import raw_bytes
from trireme.text.tokenizer import Tokenizer


@dataclass
class Token:
    """A token as the engine reports it, without text."""

    id: int
    logprob: float | None = None
    top: list[tuple[int, float]] = field(default_factory=list)  # The likeliest ids here, with log-probabilities.


@dataclass
class AnswerDelta:
    """What one response adds to the answer."""

    text: str
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)  # Empty unless the request asked for them.
    details: TokenDetails | None = None  # None unless the request asked for them.
    # Empty unless the request asked for its response to be parsed. Then `text` is these parts' Content, joined.
    parts: list[Part] = field(default_factory=list)
    reasoning_tokens: int = 0  # How many of the tokens belong to reasoning.
    cum_logprob: float = 0.0  # The sum of `logprobs` over the answer so far.
    stop_string: str | None = None  # The one that has ended the answer.


class Answer:
    """The state that detokenizing keeps between the responses to one request."""

    def __init__(self, tokenizer: Tokenizer, request: Request) -> None:
        self._request = request
        self._tokenizer = tokenizer
        self._decoder = answer_decoder(tokenizer, request)
        self._parser = ResponseParser(tokenizer.formats.response, request.parsing) if request.parsing else None
        self._stop_filter = StopFilter(request.params.stop_words, request.params.include_stop_str_in_output)
        self._hidden_stops = () if request.params.include_stop_str_in_output else request.params.stop_token_ids
        self._started = False
        self._cum_logprob = 0.0
        self._alternatives: dict[int, tuple[str, list[int] | None]] = {}  # Their text and bytes, by id.

    def extend(self, tokens: list[Token], prompt_logprobs: list[Token], finish_reason: str) -> AnswerDelta:
        """Takes the next tokens. `prompt_logprobs` scores the prompt from its second token on, in the first call.

        `finish_reason` is empty until the last call. Anything but "eos_token" means that the answer was cut short.
        """
        finished = bool(finish_reason)
        params = self._request.params
        first = not self._started
        self._started = True

        ids = [token.id for token in tokens]
        token_texts = ["" if id in self._hidden_stops else self._decoder.push(id) for id in ids]
        pieces = list(map(self._stop_filter.push, token_texts)) if params.stop_words else token_texts.copy()
        rest = ""
        if finished:
            incomplete = self._decoder.flush()  # The answer may end in the middle of a character.
            rest = self._stop_filter.push(incomplete) + self._stop_filter.flush()
            if token_texts:
                token_texts[-1] += incomplete
        stop_string = self._stop_filter.match
        if finished and tokens and stop_string is None:
            stop_string = self._special_stop_string(tokens[-1].id)
            if stop_string and params.include_stop_str_in_output:
                rest += stop_string
        text = "".join(pieces) + rest
        parts: list[Part] = []
        reasoning_tokens = 0
        if self._parser:
            parts, reasoning_tokens = _parse(self._parser, pieces, rest, finish_reason)
            text = "".join([part.text for part in parts if isinstance(part, Content)])
        if first and not params.exclude_input_in_output:
            prompt = self._tokenizer.decode(self._request.prompt, params.skip_special_tokens)
            text = prompt + text
            parts = [Content(prompt), *parts] if self._parser else parts

        details = None
        if params.wants_details:
            details = TokenDetails(tokens=list(map(self._detail, tokens, token_texts)))
            if first and params.return_prompt_log_probs:
                details.prompt = self._prompt_details(prompt_logprobs)
        logprobs = []
        if params.return_log_probs:
            logprobs = [token.logprob for token in tokens if token.logprob is not None]
            self._cum_logprob += sum(logprobs)
        return AnswerDelta(text, ids, logprobs, details, parts, reasoning_tokens, self._cum_logprob, stop_string)

    def _special_stop_string(self, id: int) -> str | None:
        """A special token is left out of the text, and can still be named as a stop string."""
        stops = self._stop_filter.stops
        if stops and id in self._tokenizer.special_ids and (name := self._tokenizer.decode([id])) in stops:
            return name
        return None

    def _prompt_details(self, scored: list[Token]) -> list[TokenDetail]:
        decoder = Decoder(self._tokenizer, [], skip_special_tokens=False)
        unscored = Token(self._request.prompt[0])
        return [self._detail(token, decoder.push(token.id)) for token in (unscored, *scored)]

    def _detail(self, token: Token, text: str) -> TokenDetail:
        special = token.id in self._tokenizer.special_ids
        if special:  # It is named here even if the answer's text skips it.
            text = self._tokenizer.decode([token.id])
        elif token.id in self._hidden_stops:
            text = text or self._text_after_a_word(token.id)
        top = [self._alternative(id, logprob) for id, logprob in token.top]
        return TokenDetail(token.id, text, special, token.logprob, top, bytes=self._own_bytes(token.id, text))

    def _alternative(self, id: int, logprob: float) -> TokenLogprob:
        special = id in self._tokenizer.special_ids
        if id not in self._alternatives:
            text = self._tokenizer.decode([id]) if special else self._text_after_a_word(id)
            self._alternatives[id] = text, self._own_bytes(id, text)
        text, own_bytes = self._alternatives[id]
        return TokenLogprob(id, text, special, logprob, bytes=own_bytes)

    def _own_bytes(self, id: int, text: str) -> list[int] | None:
        """The token's bytes, if they differ from those of the text that it completed."""
        own = raw_bytes(self._tokenizer, id)
        if own is None and (not text or "\ufffd" in text):  # Its text waited for, or came with, another token's bytes.
            own = self._text_after_a_word(id).encode()
        return None if own is None or own == text.encode() else list(own)

    def _text_after_a_word(self, id: int) -> str:
        """Decoded alone, a SentencePiece token would lose its leading space."""
        word = self._tokenizer.encode("a", add_special_tokens=False)
        decoder = Decoder(self._tokenizer, word, skip_special_tokens=False)
        return decoder.push(id) + decoder.flush()


def _parse(parser: ResponseParser, pieces: list[str], rest: str, finish_reason: str) -> tuple[list[Part], int]:
    """`pieces` has each token's text. Returns the parts, and how many of the tokens are reasoning or its marks."""
    unread = "".join(pieces)
    reasoning_tokens = len(pieces) if parser.thinking else 0
    if parser.may_switch(unread):  # Only then must it read token by token.
        unread = ""
        reasoning_tokens = 0
        for piece in pieces:
            was_thinking = parser.thinking
            parser.add(piece)
            reasoning_tokens += was_thinking or parser.thinking
    if not finish_reason:
        return parser.push(unread), reasoning_tokens
    parser.add(unread + rest)
    return parser.finish(cut_short=finish_reason != "eos_token"), reasoning_tokens
