"""A request's state inside the engine."""

import time
from collections.abc import Iterable

from trireme.models.spec import State
from trireme.request import Request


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
        self.prompt_logprobs: list[float] = []
        self.arrived = time.monotonic()
        self.first_scheduled: float | None = None

    @property
    def generated(self) -> int:
        return len(self.tokens) - self._given

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - self.computed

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

    def blocks_needed(self, block_size: int) -> int:
        return self._state.blocks(len(self.request.prompt), len(self.tokens), block_size)

    def append(self, token: int) -> None:
        if len(self.tokens) == self._state.recompute_after:
            self.computed = 0
        self.tokens.append(token)
