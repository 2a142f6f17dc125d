"""Gathers the engine's updates into few messages.

Each message wakes the relay, and each response costs Triton about a millisecond, on cores that the kernels need.
"""

import threading
import time
from collections.abc import Callable

from trireme.engine.messages import Load, Update
from trireme.runtime.messages import Step

_HOLD_SECONDS = 0.045


class Outbox:
    def __init__(self, send: Callable[[Step], None]) -> None:
        self._send = send
        self._held: list[Update] = []
        self._load, self._due, self._last = Load(), 0.0, 0.0
        self._alone = ""
        self._changed = threading.Condition()
        threading.Thread(target=self._send_when_due, daemon=True).start()

    def put(self, updates: list[Update], load: Load) -> None:
        """A request's first and last updates go at once. So do all, if steps are too slow for company to come."""
        with self._changed:
            now, waiting = time.monotonic(), bool(self._held)
            step, self._last = now - self._last, now
            self._due = self._due if waiting else now + _HOLD_SECONDS
            self._held += updates
            urgent = {u.id for u in updates if u.queue_seconds is not None or u.finish_reason or u.error}
            news, self._load = load.running != self._load.running or load.waiting != self._load.waiting, load
            if now + step > self._due or self._alone:
                self._alone = ""
                self._flush()
            elif urgent or news:
                self._send(Step([update for update in self._held if update.id in urgent], load))
                self._held = [update for update in self._held if update.id not in urgent]
            if self._held and not waiting:
                self._changed.notify()

    def announce(self, id: str) -> None:
        """If the engine dies before the next `put`, the client knows on which request, and at which token."""
        with self._changed:
            self._alone = id
            self._flush()

    def _flush(self) -> None:
        self._send(Step(self._held, self._load, self._alone))
        self._held = []

    def _send_when_due(self) -> None:
        """For a step that takes longer than the last."""
        with self._changed:
            while True:
                if self._held and time.monotonic() >= self._due:
                    self._flush()
                self._changed.wait(self._due - time.monotonic() if self._held else None)
