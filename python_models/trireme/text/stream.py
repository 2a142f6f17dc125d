"""Turns tokens into text as they come, never showing half a character or the start of a stop string."""

from collections.abc import Sequence

from trireme.text.tokenizer import Tokenizer

_INCOMPLETE = "\ufffd"
_CHARACTER_TOKENS = 4  # A character has at most four bytes, so it spans at most four tokens.


class Decoder:
    """A token's text can depend on the one before (a leading space) and on later ones (UTF-8)."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], skip_special_tokens: bool) -> None:
        self._decode = tokenizer.decode
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        prompt = prompt if tokenizer.continues_prompts else []
        tail = [token for token in prompt[-4 * _CHARACTER_TOKENS :] if token not in self._skipped]
        endings = (tail[-count:] for count in range(1, len(tail) + 1))
        self._context = next((ids for ids in endings if _INCOMPLETE not in self._decode(ids)), [])
        self._pending: list[int] = []
        self._given = 0  # Characters of the pending tokens' text that were already returned.

    def push(self, token: int) -> str:
        if token in self._skipped:
            return ""
        self._pending.append(token)
        text = self._text(self._pending)
        settled = len(text.rstrip(_INCOMPLETE))
        if settled == len(text):
            return self._settle(len(self._pending), text)
        if len(self._pending) > 2 * _CHARACTER_TOKENS:
            # Bytes this far back stay invalid whatever follows, and must not be decoded for ever.
            count = len(self._pending) - _CHARACTER_TOKENS
            head = self._text(self._pending[:count])
            if head + self._decode(self._pending[count:]) == text:
                return self._settle(count, head) + self._give(self._text(self._pending).rstrip(_INCOMPLETE))
        return self._give(text[:settled])

    def flush(self) -> str:
        return self._give(self._text(self._pending))

    def _text(self, tokens: list[int]) -> str:
        before, after = self._decode(self._context), self._decode(self._context + tokens)
        # With byte fallback, one invalid byte spoils the whole run of bytes before it.
        return after[len(before) :] if after.startswith(before) else self._decode(tokens)

    def _give(self, text: str) -> str:
        new = text[self._given :]
        self._given += len(new)
        return new

    def _settle(self, count: int, text: str) -> str:
        new = self._give(text)
        self._context = [] if text.endswith(_INCOMPLETE) else self._pending[:count]
        self._pending, self._given = self._pending[count:], self._given - len(text)
        return new


class StopFilter:
    """Passes text on up to the first stop string, holding back what might be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stops = stops
        self._held = ""
        self.stopped = False

    def push(self, text: str) -> str:
        if self.stopped:
            return ""
        text = self._held + text
        if found := [start for stop in self.stops if (start := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        cut = next((i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self.stops)), len(text))
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        return self._held
