"""A request's state inside the engine."""

import time
from collections.abc import Iterable

from trireme.request import Request


class Sequence:
    def __init__(self, id: str, request: Request, generated: Iterable[int] = ()) -> None:
        self.id = id
        self.request = request
        self.tokens = [*request.prompt, *generated]
        self.computed = 0  # How many of them are in the cache.
        self.blocks: list[int] = []
        self.prompt_logprobs: list[float] = []
        self.arrived = time.monotonic()
        self.first_scheduled: float | None = None

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)
