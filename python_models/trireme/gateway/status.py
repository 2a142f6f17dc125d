"""What the gateway knows of an ensemble's Status, so that few requests have to wait for a query."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

from trireme.config.callers import Status
from trireme.gateway.errors import GatewayError

_QUERY_SECONDS = 10  # An ensemble that has answered nothing for so long is down.
_RECENT_SECONDS = 2  # Triton may reload the ensemble with another model at any time.
_PATIENCE_SECONDS = 0.25  # For a query, if an earlier answer can stand in for it.
_Result = TypeVar("_Result")


class SharedQuery(Generic[_Result]):
    """Runs one query at a time, however many ask. Each caller gets the result of one that began after it asked."""

    def __init__(self, query: Callable[[], Awaitable[_Result]]) -> None:
        self._query = query
        self._turn = asyncio.Lock()
        self._next: asyncio.Task[_Result] | None = None

    def __call__(self) -> asyncio.Future[_Result]:
        if self._next is None:
            self._next = asyncio.create_task(self._run())
            self._next.add_done_callback(_ignore_failure)
        return asyncio.shield(self._next)

    async def _run(self) -> _Result:
        async with self._turn:
            self._next = None
            return await self._query()


class StatusWatch:
    """A query passes through all three of the ensemble's steps, so it is a health check too."""

    def __init__(self, query: Callable[[], Awaitable[Status]]) -> None:
        self.last: Status | None = None
        self.fresh = SharedQuery(self._ask)
        self._query = query
        self._last_at = -math.inf
        self._alive_at = -math.inf

    def note_alive(self) -> None:
        """For a new request's first response, which has passed through all three steps as well."""
        self._alive_at = time.monotonic()

    def doubt(self) -> None:
        """For a request that did not reach the ensemble. It may come back with another model."""
        self._last_at = self._alive_at = -math.inf

    async def recent(self) -> Status:
        """For what changes seldom, such as the model's id and its limits."""
        if self.last and time.monotonic() - self._last_at < _RECENT_SECONDS:
            return self.last
        return await self.soon()

    async def soon(self) -> Status:
        """A fresh one, unless the query is queued behind a flood of requests that are being answered."""
        answer = self.fresh()
        try:
            await asyncio.wait([answer], timeout=_PATIENCE_SECONDS)
            if not answer.done() and self.last and time.monotonic() - self._alive_at < _QUERY_SECONDS:
                return self.last
            return await answer
        finally:
            answer.cancel()  # The query itself goes on.

    async def _ask(self) -> Status:
        try:
            async with asyncio.timeout(_QUERY_SECONDS):
                self.last = await self._query()
        except TimeoutError:
            raise GatewayError("unavailable", f"The model did not answer within {_QUERY_SECONDS} s.") from None
        self._last_at = self._alive_at = time.monotonic()
        return self.last


def _ignore_failure(task: asyncio.Task[_Result]) -> None:
    """All its callers may have left, and asyncio would then log it."""
    if not task.cancelled():
        task.exception()
