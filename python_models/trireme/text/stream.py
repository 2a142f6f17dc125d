"""Incremental detokenization and stop strings. A stream never shows half a character or part of a stop string."""

from bisect import bisect_left
from collections.abc import Sequence, Set

from trireme.config.request import Request
from trireme.text.tokenizer import Tokenizer

_REPLACEMENT = "\ufffd"  # What bytes decode to when they are not, or not yet, a whole UTF-8 character.
_CHARACTER_TOKENS = 4  # A character has at most four bytes, so it spans at most four tokens.


class Decoder:
    """Turns generated tokens into text, one at a time.

    A token cannot be decoded alone. Its leading space may depend on the token before it, and its last bytes may begin
    a character that later tokens complete. So the pending tokens are decoded after a short context of earlier ones.
    """

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], skip_special_tokens: bool, kept: Set[int] = frozenset()
    ) -> None:
        """The special tokens in `kept` are never skipped."""
        self._decode = tokenizer.decode
        self._token_text = tokenizer.token_text
        self._is_byte_level = tokenizer.is_byte_level
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        if kept:
            self._skipped = self._skipped - kept
        self._context = self._context_from(prompt) if tokenizer.continues_prompts else []
        self._pending: list[int] = []  # Tokens whose text may still change.
        self._emitted = 0  # How many characters of their text have been returned already.

    def push(self, token: int) -> str:
        """Returns the text that this token completes, which may be none."""
        if token in self._skipped:
            return ""
        if self._is_byte_level and not self._pending and _REPLACEMENT not in (text := self._token_text(token)):
            return text  # Whole characters after whole characters: the context changes nothing.
        self._pending.append(token)
        text = self._text_of(self._pending)
        if not text.endswith(_REPLACEMENT):
            return self._commit(len(self._pending), text)
        if len(self._pending) > 2 * _CHARACTER_TOKENS:
            # Bytes this far back stay invalid whatever follows. Commit them, or each push would decode them again.
            count = len(self._pending) - _CHARACTER_TOKENS
            head = self._text_of(self._pending[:count])
            if head + self._decode(self._pending[count:]) == text:
                return self._commit(count, head) + self._emit(self._text_of(self._pending).rstrip(_REPLACEMENT))
        return self._emit(text.rstrip(_REPLACEMENT))

    def flush(self) -> str:
        """Returns what was held back, at the end of the answer."""
        return self._emit(self._text_of(self._pending))

    def _context_from(self, prompt: Sequence[int]) -> list[int]:
        """The shortest ending of the prompt that decodes to whole characters."""
        tail = [token for token in prompt[-4 * _CHARACTER_TOKENS :] if token not in self._skipped]
        endings = (tail[-count:] for count in range(1, len(tail) + 1))
        return next((ending for ending in endings if _REPLACEMENT not in self._decode(ending)), [])

    def _text_of(self, tokens: list[int]) -> str:
        """The text that these tokens add to the context's."""
        before = self._token_text(self._context[0]) if len(self._context) == 1 else self._decode(self._context)
        after = self._decode(self._context + tokens)
        # With byte fallback, one invalid byte spoils the whole run of bytes before it, the context's included.
        return after[len(before) :] if after.startswith(before) else self._decode(tokens)

    def _emit(self, pending_text: str) -> str:
        new = pending_text[self._emitted :]
        self._emitted += len(new)
        return new

    def _commit(self, count: int, text: str) -> str:
        """Makes the first `count` pending tokens the context, and returns what is new in their `text`."""
        new = self._emit(text)
        self._context = [] if text.endswith(_REPLACEMENT) else self._pending[:count]
        self._pending = self._pending[count:]
        self._emitted -= len(text)
        return new


def answer_decoder(tokenizer: Tokenizer, request: Request) -> Decoder:
    """The decoder of a request's answer. If that is parsed, its text keeps the marks that the parser reads."""
    kept = tokenizer.mark_ids(with_calls=bool(request.parsing.tools)) if request.parsing else frozenset()
    return Decoder(tokenizer, request.prompt, request.params.skip_special_tokens, kept)


class StopFilter:
    """Passes text on up to the first stop string, holding back what might be the start of one."""

    def __init__(self, stops: Sequence[str], include_stop: bool = False) -> None:
        """With `include_stop`, the stop string itself is passed on too."""
        self.stops = stops
        self.match: str | None = None  # The stop string that was found.
        self._include_stop = include_stop
        self._first_characters = {stop[:1] for stop in stops}
        self._sorted_stops = sorted(stops)
        self._held = ""

    @property
    def stopped(self) -> bool:
        return self.match is not None

    def push(self, text: str) -> str:
        """Returns the text that is now known to come before any stop string."""
        if not self.stops:
            return text
        if self.match is not None:
            return ""
        text = self._held + text
        if found := [(start, stop) for stop in self.stops if (start := text.find(stop)) >= 0]:
            start, self.match = min(found)
            self._held = ""
            return text[:start] + (self.match if self._include_stop else "")
        cut = self._start_of_partial_stop(text)
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        """Returns what was held back, at the end of the answer."""
        return self._held

    def _start_of_partial_stop(self, text: str) -> int:
        for start, character in enumerate(text):
            if character in self._first_characters and self._begins_a_stop(text[start:]):
                return start
        return len(text)

    def _begins_a_stop(self, text: str) -> bool:
        place = bisect_left(self._sorted_stops, text)
        return place < len(self._sorted_stops) and self._sorted_stops[place].startswith(text)
