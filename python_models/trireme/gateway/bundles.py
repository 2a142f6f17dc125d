"""Takes bundles apart. A bundle is one of Triton's responses, and holds a response for each of several streams.

The detokenizer sends it on the gRPC call of any one of those streams. So a stream's responses may overtake each other,
and are put back in order here.
"""

import asyncio
import itertools
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field

from trireme.backend.gateway_wire import PackedResponse
from trireme.gateway.errors import GatewayError

# Writing to all clients of a large bundle takes so long that more may queue up in Triton. So it is held for as long as
# reading those would take, and queued tokens then share an event.
_LARGE_BUNDLE = 32
_HOLD_SECONDS = 0.003
_MISSING_SECONDS = 30  # A response is lost if later ones have waited this long for it.
_LOST = "A part of the answer was lost on its way from Triton. Send the request again."


@dataclass
class _Receiver:
    on_response: Callable[[PackedResponse], None]
    on_error: Callable[[GatewayError], None]
    key: str
    next_index: int = 0
    early: dict[int, PackedResponse] = field(default_factory=dict)  # By index.
    patience: asyncio.TimerHandle | None = None  # Runs while some are early.


class Bundles:
    """The requests of one process that may share bundles."""

    def __init__(self) -> None:
        self.key = _new_key()  # Whoever sends it with a request may get the others' responses.
        self._numbers = itertools.count(1)
        self._receivers: dict[int, _Receiver] = {}
        self._held: list[PackedResponse] = []

    def __len__(self) -> int:
        return len(self._receivers)

    def add(
        self, on_response: Callable[[PackedResponse], None], on_error: Callable[[GatewayError], None], key: str = ""
    ) -> int:
        """Returns the number by which a new request's responses will name it."""
        number = next(self._numbers)
        self._receivers[number] = _Receiver(on_response, on_error, key)
        return number

    def remove(self, number: int) -> None:
        """Its further responses are dropped."""
        receiver = self._receivers.pop(number, None)
        if receiver and receiver.patience:
            receiver.patience.cancel()

    def retire(self, key: str) -> None:
        """New requests will not share bundles with those that have this key."""
        if key == self.key:
            self.key = _new_key()

    def is_in_use(self, key: str) -> bool:
        return any(receiver.key == key for receiver in self._receivers.values())

    def fail_all(self, key: str, error: GatewayError) -> None:
        """For a broken call, which may have taken responses of any of these requests with it."""
        self._release()
        for receiver in [receiver for receiver in self._receivers.values() if receiver.key == key]:
            receiver.on_error(error)

    def receive(self, bundle: list[PackedResponse]) -> None:
        if len(bundle) < _LARGE_BUNDLE:
            for response in bundle:
                self._deliver(response)
            return
        if not self._held:
            asyncio.get_running_loop().call_later(_HOLD_SECONDS, self._release)
        self._held += bundle

    def _release(self) -> None:
        held, self._held = self._held, []
        for response in held:
            self._deliver(response)

    def _deliver(self, response: PackedResponse) -> None:
        receiver = self._receivers.get(response.request)
        if receiver is None:
            return
        receiver.early[response.index] = response
        while ready := receiver.early.pop(receiver.next_index, None):
            receiver.next_index += 1
            if receiver.patience:
                receiver.patience.cancel()
                receiver.patience = None
            receiver.on_response(ready)
        if receiver.early and not receiver.patience:
            lost = GatewayError("unavailable", _LOST)
            receiver.patience = asyncio.get_running_loop().call_later(_MISSING_SECONDS, receiver.on_error, lost)


def _new_key() -> str:
    return secrets.token_hex(16)
