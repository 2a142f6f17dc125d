"""Watches an answer for its stop strings. Nothing flows back from the detokenizer, so the engine must look too."""

from trireme.config.request import Request
from trireme.text.stream import StopFilter, answer_decoder
from trireme.text.tokenizer import Tokenizer


class StopWatcher:
    def __init__(self, tokenizer: Tokenizer, request: Request) -> None:
        self._tokenizer = tokenizer
        self._decoder = answer_decoder(tokenizer, request)
        self._filter = StopFilter(request.params.stop_words)

    def push(self, token: int) -> bool:
        """Takes the answer's next token, and says whether it completes a stop string."""
        self._filter.push(self._decoder.push(token))
        if self._filter.stopped:
            return True
        # A special token may be left out of the text, and can still be named as a stop string.
        return token in self._tokenizer.special_ids and self._tokenizer.decode([token]) in self._filter.stops
