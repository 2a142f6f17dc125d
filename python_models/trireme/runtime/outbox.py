"""Batches the engine's updates into few messages.

Each message wakes the parent process, and each response costs CPU time in several more, on cores that the kernels
need.
"""

import threading
import time
from collections.abc import Callable

from trireme.engine.messages import Load, Update
from trireme.runtime.messages import Step

_HOLD_SECONDS = 0.045  # The longest that a token waits for others to share its message.


class Outbox:
    def __init__(self, send: Callable[[Step], None]) -> None:
        self._send = send
        self._held: list[Update] = []
        self._load = Load()
        self._due = 0.0  # When the held updates must be sent.
        self._last_put = 0.0
        self._alone = ""
        self._changed = threading.Condition()
        threading.Thread(target=self._send_when_due, daemon=True).start()

    def put(self, updates: list[Update], load: Load) -> None:
        """Takes one step's updates.

        A request's first and last updates are sent at once. So is everything, if the next step would come too late.
        """
        with self._changed:
            now = time.monotonic()
            step_seconds = now - self._last_put
            self._last_put = now
            was_holding = bool(self._held)
            if not was_holding:
                self._due = now + _HOLD_SECONDS
            self._held += updates
            urgent = {update.id for update in updates if _is_first_or_last(update)}
            load_changed = (load.running, load.waiting) != (self._load.running, self._load.waiting)
            self._load = load
            if now + step_seconds > self._due or self._alone:
                self._alone = ""
                self._flush()
            elif urgent or load_changed:
                self._send(Step([update for update in self._held if update.id in urgent], load))
                self._held = [update for update in self._held if update.id not in urgent]
            if self._held and not was_holding:
                self._changed.notify()

    def announce(self, id: str) -> None:
        """Says that the next step computes only this request, so that the supervisor can blame it for a crash."""
        with self._changed:
            self._alone = id
            self._flush()

    def _flush(self) -> None:
        self._send(Step(self._held, self._load, self._alone))
        self._held = []

    def _send_when_due(self) -> None:
        """Sends the held updates in time even if a step takes longer than the one before it."""
        with self._changed:
            while True:
                if self._held and time.monotonic() >= self._due:
                    self._flush()
                self._changed.wait(self._due - time.monotonic() if self._held else None)


def _is_first_or_last(update: Update) -> bool:
    return update.queue_seconds is not None or bool(update.finish_reason or update.error)
