"""The queue between Triton's responses and an HTTP client."""

import asyncio
from collections import deque

from trireme.backend.gateway_wire import Extras, PackedPart, PackedResponse
from trireme.text.parsers.parts import Content

_MOST_SHARED_TOKENS = 64  # Clients limit the length of an event.
_TAKEN_IN_A_ROW = 16  # Before other requests get a turn.


class Arrivals:
    """The responses to a job's choices that its client has not been sent yet. Those of one choice are joined.

    It has no bound. Triton is read as fast as it writes, so that a slow client holds up nothing there.
    """

    def __init__(self) -> None:
        self._queue: deque[tuple[int, PackedResponse] | Exception] = deque()
        self._latest: dict[int, PackedResponse] = {}  # Each choice's last one in the queue.
        self._waiter: asyncio.Future[None] | None = None
        self._taken = 0

    def put(self, choice: int, response: PackedResponse) -> None:
        latest = self._latest.get(choice)
        if latest and latest.new_tokens + response.new_tokens <= _MOST_SHARED_TOKENS:
            _extend(latest, response)
        else:
            self._latest[choice] = response
            self._append((choice, response))

    def fail(self, error: Exception) -> None:
        """get() raises it after the responses that came before."""
        self._append(error)

    async def get(self) -> tuple[int, PackedResponse]:
        """Waits for a choice's response. Only one task may call this."""
        if not self._queue:
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        else:
            self._taken += 1
            if self._taken % _TAKEN_IN_A_ROW == 0:  # Nothing else waits while a backlog goes to a fast client.
                await asyncio.sleep(0)
        arrival = self._queue.popleft()
        if isinstance(arrival, Exception):
            raise arrival
        choice, response = arrival
        if self._latest[choice] is response:
            del self._latest[choice]
        return arrival

    def _append(self, arrival: tuple[int, PackedResponse] | Exception) -> None:
        self._queue.append(arrival)
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


def _extend(response: PackedResponse, later: PackedResponse) -> None:
    """Makes it what the detokenizer would have sent for the tokens of both."""
    if response.extras or later.extras:
        extras = response.extras = response.extras or Extras()
        more = later.extras or Extras()
        if extras.parts or more.parts:
            extras.parts = _parts(response) + _parts(later)
        extras.tokens += more.tokens
        extras.token_ids += more.token_ids
        extras.reasoning_tokens += more.reasoning_tokens
        extras.stop_string = more.stop_string
        extras.times = more.times
    response.text += later.text
    response.new_tokens += later.new_tokens
    response.finish_reason = later.finish_reason


def _parts(response: PackedResponse) -> list[PackedPart]:
    if response.extras and response.extras.parts:
        return response.extras.parts
    return [PackedPart(content=Content(response.text))] if response.text else []
