"""Runs the one or several generations that an HTTP request asks for, and keeps what has come of each."""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

from trireme.gateway.errors import Refusal
from trireme.gateway.metrics import Metrics
from trireme.gateway.settings import Settings
from trireme.gateway.triton import Ensemble, Piece


@dataclass
class Choice:
    index: int
    values: Mapping[str, Any]  # Its request fields.
    text: str = ""
    prompt: list[dict[str, Any]] = field(default_factory=list)
    tokens: list[dict[str, Any]] = field(default_factory=list)  # This and the prompt, if details were asked for.
    prompt_tokens: int = 0
    new_tokens: int = 0
    finish_reason: str = ""
    seconds: dict[str, float] = field(default_factory=dict)
    began: float = field(default_factory=time.monotonic)

    def add(self, piece: Piece) -> None:
        self.text += piece.text
        self.prompt += piece.details.get("prompt", ())
        self.tokens += piece.details.get("tokens", ())
        self.prompt_tokens, self.new_tokens = piece.prompt_tokens, self.new_tokens + piece.new_tokens
        self.finish_reason = piece.finish_reason
        self.seconds |= piece.details.get("timings", {})
        if piece.finish_reason:
            total = time.monotonic() - self.began
            self.seconds |= {"total": total, "inference": max(total - sum(self.seconds.values()), 0)}

    @property
    def mean_logprob(self) -> float:
        return float(sum(token["logprob"] for token in self.tokens) / len(self.tokens))


def seeded(values: Mapping[str, Any], count: int) -> list[dict[str, Any]]:
    """So many samples. Each has its own seed, by which it can be had again alone."""
    seed = secrets.randbits(52) if values.get("seed") is None else values["seed"]  # JavaScript holds 53 bits.
    return [{**values, "seed": (seed + number) % 2**64 if number else seed} for number in range(count)]


@dataclass(frozen=True)
class Service:
    """What the routes work with."""

    settings: Settings
    ensemble: Ensemble
    metrics: Metrics

    async def finish(self, requests: Sequence[Mapping[str, Any]], names: Mapping[str, str]) -> list[Choice]:
        async with aclosing(self.stream(requests, names)) as updates:
            choices = {choice.index: choice async for choice, _ in updates}
        return [choices[index] for index in range(len(requests))]

    async def stream(
        self, requests: Sequence[Mapping[str, Any]], names: Mapping[str, str]
    ) -> AsyncGenerator[tuple[Choice, Piece], None]:
        """If one fails, all are cancelled. `names` has the client's words for Triton's fields, for its errors."""
        if len(requests) > 1 and len(requests) > (most := (await self.ensemble.facts())["max_concurrent_requests"]):
            asked = f"This asks for {len(requests)} answers at once, and --max-concurrent-requests is {most}."
            raise Refusal("validation", f"{asked} Ask for fewer.")
        # Triton is read as fast as it writes, so that a client that does not read holds up nothing there.
        arrivals: asyncio.Queue[tuple[Choice, Piece] | Exception] = asyncio.Queue()

        async def read(choice: Choice) -> None:
            try:
                async with aclosing(self.ensemble.generate(choice.values)) as pieces:
                    async for piece in pieces:
                        arrivals.put_nowait((choice, piece))
            except Exception as error:
                arrivals.put_nowait(error)

        self.metrics.count.inc(left := len(requests))
        readers = [asyncio.create_task(read(Choice(*numbered))) for numbered in enumerate(requests)]
        try:
            while left:
                if isinstance(arrival := await arrivals.get(), Refusal):
                    self.metrics.failure.labels(arrival.kind).inc(left)
                    raise arrival.renamed(names)
                if isinstance(arrival, Exception):
                    raise arrival
                choice, piece = arrival
                choice.add(piece)
                if choice.finish_reason:
                    left -= 1
                    self._count(choice)
                yield arrival
        finally:
            for reader in readers:
                reader.cancel()

    def _count(self, choice: Choice) -> None:
        self.metrics.success.inc()
        self.metrics.observe(
            duration=choice.seconds["total"],
            **{f"{part}_duration": choice.seconds[part] for part in ("validation", "queue", "inference")},
            mean_time_per_token_duration=choice.seconds["inference"] / choice.new_tokens,
            input_length=choice.prompt_tokens,
            generated_tokens=choice.new_tokens,
        )
