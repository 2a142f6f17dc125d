"""A request's state inside the engine."""

import time
from collections.abc import Iterable
from copy import copy
from typing import Self

from trireme.config.request import Request
from trireme.kvcache.block_pool import Prefix
from trireme.models.spec import State
from trireme.sampling.grammar import Guide
from trireme.sampling.ngram import Lookup
from trireme.text.answer import Token


class Sequence:
    def __init__(
        self, id: str, request: Request, state: State, generated: Iterable[int] = (), adapter: int = 0
    ) -> None:
        self.id = id
        self.request = request
        self.adapter = adapter
        self._state = state
        self.tokens = request.prompt + ([] if state.decoder_start is None else [state.decoder_start])
        self._given = len(self.tokens)
        self.tokens += generated
        self.computed = 0  # How many of them are in the cache.
        self.blocks: list[int] = []
        self.prefixes: list[Prefix] = []  # For its first blocks.
        self.published = 0  # How many of those it has marked as computed.
        self.lookup = Lookup()
        self.guesses: list[int] = []  # Tokens that this step computes too, in case they come next.
        self.guide: Guide | None = None
        self.prompt_logprobs: list[Token] = []
        self.arrived = time.monotonic()
        self.first_scheduled: float | None = None

    @property
    def generated(self) -> int:
        return len(self.tokens) - self._given

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def shares(self) -> bool:
        """A prompt that is to be scored must be computed whole."""
        return self._state.shareable and not self.request.params.return_prompt_log_probs

    @property
    def history(self) -> list[int]:
        """The tokens that the answer continues, and its own."""
        return self.tokens if self._state.decoder_start is None else self.tokens[self._given - 1 :]

    @property
    def prompt_length(self) -> int:
        """How many tokens the model takes as given at once."""
        return len(self.tokens) if self._state.recompute_after else len(self.request.prompt)

    @property
    def smallest_chunk(self) -> int:
        return self._given if self._state.decoder_start is not None and not self.computed else 1

    def blocks_needed(self, block_size: int, ahead: int = 0) -> int:
        return self._state.blocks(len(self.request.prompt), len(self.tokens) + ahead, block_size)

    def futures(self) -> list[Self]:
        """Itself, and what it will be after each of its guesses if they are right."""
        futures = [self, *(copy(self) for _ in self.guesses)]
        for count, future in enumerate(futures[1:], 1):
            future.tokens = self.tokens + self.guesses[:count]
        return futures

    def append(self, token: int) -> None:
        if len(self.tokens) == self._state.recompute_after:
            self.computed = 0
        self.tokens.append(token)
