"""`llm`'s side of the way to `detokenizer`: hands each request to an instance, and sends that instance its tokens.

An Open goes through Triton, which picks the instance. That one answers on its link, and gets the tokens there.
It gets them for all of its requests in one message, and the next message only when it has asked for it. So while it
is busy, tokens queue here, and those of one request then share a response.

Triton does not cancel an ensemble's step that is already running. It does mark the requests of later steps. So each
request also gets a Heartbeat through Triton now and then, and whichever instance finds that marked sends a Cancel.
"""

import selectors
import time
from collections import OrderedDict
from dataclasses import dataclass, field

import msgspec

from trireme.backend.link import Link, Listener
from trireme.backend.tensors import FINAL, ResponseSender, bytes_response, send
from trireme.backend.wire import Ack, Cancel, Heartbeat, Open, Progress, Pull, ToDetokenizer, Tokenized
from trireme.config.callers import Caller

# A heartbeat costs more CPU time than a response does, so they are spaced further apart as requests grow in number.
_HEARTBEAT_SECONDS = 0.25
_MAX_QUIET_HEARTBEATS_PER_SECOND = 64  # Over all requests that get no responses.
_MAX_STREAMING_HEARTBEATS_PER_SECOND = 32  # Over all that do, except that each has one within this many seconds:
_LONGEST_STREAMING_HEARTBEAT_SECONDS = 1.0
_BUNDLED_HEARTBEAT_SECONDS = 4.0  # The gateway cancels its streams itself, unless it has died.
_ACK_SECONDS = 30  # How long a request that has ended waits for an Ack, which may have been lost.


@dataclass(eq=False)
class _Instance:
    """The other end of a link."""

    link: Link
    is_pulling: bool = True  # It is ready for a message.
    due: dict[str, "Delivery"] = field(default_factory=dict)  # Its requests that have something to send.


@dataclass
class Delivery:
    """One request's way to its client. Times are time.monotonic()'s."""

    id: str
    sender: ResponseSender | None  # None once it is closed.
    caller: Caller
    is_streamed: bool  # If not, its tokens are kept for a single response at the end.
    is_bundled: bool = False
    unsent: list[Progress] = field(default_factory=list)
    instance: _Instance | None = None  # None until its Open has been answered.
    awaits_ack: bool = False
    heartbeat_at: float = field(default_factory=time.monotonic)
    active_at: float = field(default_factory=time.monotonic)  # When it last had a response or a heartbeat, or ended.


class Dispatcher:
    """Belongs to the relay's thread. It is readable, as a file, when poll() has something to receive."""

    def __init__(self) -> None:
        self._listener = Listener()
        self._selector = selectors.EpollSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._instances: list[_Instance] = []
        self._live: OrderedDict[str, Delivery] = OrderedDict()  # The one longest inactive comes first.
        self._ended: dict[str, Delivery] = {}  # Those whose last Progress waits for an Ack, the oldest first.
        self._cancelled: list[str] = []
        self._quiet_heartbeat_at = 0.0

    def fileno(self) -> int:
        return self._selector.fileno()

    def open(self, sender: ResponseSender, start: Tokenized) -> Delivery:
        delivery = Delivery(self._listener.new_id(), sender, start.caller, start.request.params.stream)
        delivery.is_bundled = bool(start.bundle_key)
        self._live[delivery.id] = delivery
        self._send_through_triton(delivery, Open(delivery.id, start))
        return delivery

    def next_progress(self, delivery: Delivery) -> Progress:
        """The request's next response, for the caller to add to. A stream's first token shares none."""
        unsent = delivery.unsent
        if not unsent or (delivery.is_streamed and unsent[-1].is_first):
            unsent.append(Progress(delivery.id))
            if delivery.is_streamed and delivery.instance:
                delivery.instance.due[delivery.id] = delivery
        return unsent[-1]

    def end(self, delivery: Delivery) -> None:
        """Takes a request whose last Progress is complete.

        Triton flags a response as final only if all other steps are done. So `llm` closes its sender first, and the
        last Progress waits for any heartbeat that is under way.
        """
        del self._live[delivery.id]
        if delivery.sender:
            send(delivery.sender, None, FINAL)
            delivery.sender = None
        if delivery.instance:
            delivery.instance.due.pop(delivery.id, None)
        if delivery.awaits_ack:
            delivery.active_at = time.monotonic()
            self._ended[delivery.id] = delivery
        else:
            _make_due(delivery)

    def poll(self) -> list[str]:
        """Receives what has come on the links, without waiting. Returns the ids of the requests to abort."""
        for key, _ in self._selector.select(0):
            if key.data:
                self._receive(key.data)
            elif link := self._listener.accept():
                self._instances.append(_Instance(link))
                self._selector.register(link, selectors.EVENT_READ, self._instances[-1])
        cancelled, self._cancelled = self._cancelled, []
        return cancelled

    def flush(self) -> None:
        """Sends a message to each instance that is ready for one, and the heartbeats that are due."""
        now = time.monotonic()
        while self._ended and (oldest := next(iter(self._ended.values()))).active_at + _ACK_SECONDS <= now:
            _make_due(self._ended.pop(oldest.id))
        for instance in self._instances:
            if instance.is_pulling and instance.due:
                self._keep_watch_over(_send_due(instance), now)
        if self._live and self._quiet_heartbeat_due() <= now:
            self._quiet_heartbeat_at = now
            self._send_heartbeat(next(iter(self._live.values())), now)

    def next_timer(self) -> float | None:
        """When poll() and flush() are needed, even if nothing comes."""
        if self._cancelled:
            return 0
        timers = [self._quiet_heartbeat_due()] if self._live else []
        if self._ended:
            timers.append(next(iter(self._ended.values())).active_at + _ACK_SECONDS)
        return min(timers, default=None)

    def close(self) -> None:
        """Sends what is left without waiting to be asked. An instance fails any request that it then still has."""
        self._listener.close()
        self._selector.close()
        for delivery in self._ended.values():
            _make_due(delivery)
        for instance in self._instances:
            instance.link.stop_receiving()  # Or it might wait to send while we wait for it to read.
            _send_due(instance)
            instance.link.close()

    def _receive(self, instance: _Instance) -> None:
        match instance.link.receive_feedback():
            case Pull():
                instance.is_pulling = True
            case Ack(id):
                self._on_ack(id, instance)
            case Cancel(id):
                self._cancelled.append(id)
            case None:
                self._selector.unregister(instance.link)
                self._instances.remove(instance)
                instance.link.close()
                self._cancelled += [id for id, delivery in self._live.items() if delivery.instance is instance]

    def _on_ack(self, id: str, instance: _Instance) -> None:
        has_ended = id in self._ended
        delivery = self._ended.pop(id) if has_ended else self._live.get(id)
        if delivery is None:
            return _on_late_ack(id, instance)
        delivery.awaits_ack = False
        delivery.instance = delivery.instance or instance  # The first Ack is that of the Open.
        if has_ended or (delivery.is_streamed and delivery.unsent):
            _make_due(delivery)

    def _keep_watch_over(self, responded: list[Delivery], now: float) -> None:
        """A streaming request's heartbeat follows one of its responses, when the other processes are awake anyway."""
        spacing = len(self._live) / _MAX_STREAMING_HEARTBEATS_PER_SECOND
        spacing = min(max(spacing, _HEARTBEAT_SECONDS), _LONGEST_STREAMING_HEARTBEAT_SECONDS)
        for delivery in responded:
            if delivery.id not in self._live:
                continue
            if delivery.heartbeat_at + (_BUNDLED_HEARTBEAT_SECONDS if delivery.is_bundled else spacing) <= now:
                self._send_heartbeat(delivery, now)
            else:
                self._mark_active(delivery, now)

    def _quiet_heartbeat_due(self) -> float:
        needed_at = next(iter(self._live.values())).active_at + _HEARTBEAT_SECONDS
        allowed_at = self._quiet_heartbeat_at + 1 / _MAX_QUIET_HEARTBEATS_PER_SECOND
        return max(needed_at, allowed_at)

    def _send_heartbeat(self, delivery: Delivery, now: float) -> None:
        """A request has at most one message in Triton's queue."""
        self._mark_active(delivery, now)
        if not delivery.awaits_ack:
            delivery.heartbeat_at = now
            self._send_through_triton(delivery, Heartbeat(delivery.id, delivery.caller))

    def _mark_active(self, delivery: Delivery, now: float) -> None:
        delivery.active_at = now
        self._live.move_to_end(delivery.id)

    def _send_through_triton(self, delivery: Delivery, message: Open | Heartbeat) -> None:
        if delivery.sender and send_to_detokenizer(delivery.sender, message, 0, delivery.caller):
            delivery.awaits_ack = True
        else:  # Its client has been sent an error instead.
            delivery.sender = None
            self._cancelled.append(delivery.id)


def send_to_detokenizer(sender: ResponseSender, message: ToDetokenizer, flags: int, caller: Caller) -> bool:
    """Through Triton, as a response of `llm`."""
    return send(sender, bytes_response("progress", msgspec.msgpack.encode(message)), flags, caller)


def _on_late_ack(id: str, instance: _Instance) -> None:
    """The wait for it was given up. If it answers an Open, the instance must still be told to close that stream."""
    error = f"The detokenizer took over {_ACK_SECONDS} s to take the request. Send it again."
    last = Progress(id, error=error, error_code="UNAVAILABLE")
    # If it answers a heartbeat, the request's own ending is due or was sent, and then this one is ignored.
    instance.due.setdefault(id, Delivery(id, sender=None, caller="", is_streamed=False, unsent=[last]))


def _make_due(delivery: Delivery) -> None:
    if delivery.instance:
        delivery.instance.due[delivery.id] = delivery


def _send_due(instance: _Instance) -> list[Delivery]:
    """Returns the requests that the message was for. If the link is broken, poll() finds that out."""
    deliveries = list(instance.due.values())
    instance.link.send([progress for delivery in deliveries for progress in delivery.unsent])
    instance.is_pulling = False
    instance.due.clear()
    for delivery in deliveries:
        delivery.unsent = []
    return deliveries
