"""`trireme worker`: runs the shards of a host other than the first, under the head's `trireme serve`."""

import logging
import socket
import threading
import time
from contextlib import closing, suppress
from queue import Empty, SimpleQueue
from typing import NoReturn

from trireme.config.errors import LoadError
from trireme.config.options import ModelOptions
from trireme.preflight.setup import Setup
from trireme.runtime.hosts import HostSettings, Rendezvous
from trireme.runtime.messages import Failed, Launch
from trireme.runtime.processes import EngineProcesses

log = logging.getLogger(__name__)


def follow(setup: Setup, node: int) -> NoReturn:
    """Joins the head and runs this host's shards. Raises only for a mistake in this host's flags or checkpoint.

    After any other failure it joins again, as the head restarts its own shards too.
    """
    options = setup.options
    settings = HostSettings.of(Launch.of(setup, setup.shards()))
    while True:
        log.info("Waiting for the head at %s:%d", options.master_addr, options.master_port)
        while not _listening(options):
            time.sleep(0.5)
        with closing(_Head(options, node, settings)) as head:
            if head.join():
                log.info("Joined as node %d", node)
                with closing(EngineProcesses(setup, node)) as processes:
                    while not (processes.failure or head.lost()):
                        processes.steps(None)
                    failure = processes.failure or Failed("The head stopped answering.", "link")
                    head.report(failure)
                if failure.kind == "mistake" and not processes.limits:
                    raise failure.error()
                log.warning("%s", failure.cause)
        time.sleep(1)


def _listening(options: ModelOptions) -> bool:
    """Whether the head's port is open. torch's own retries back off, and print a page of warnings each."""
    with suppress(OSError), socket.create_connection((options.master_addr, options.master_port), timeout=2):
        return True
    return False


class _Head:
    """This worker's connection to the head. It talks from a thread, which is abandoned if a cut link blocks it."""

    def __init__(self, options: ModelOptions, node: int, settings: HostSettings) -> None:
        self._options = options
        self._node = node
        self._settings = settings
        self._joined: SimpleQueue[bool | LoadError] = SimpleQueue()  # From the thread.
        self._leave: SimpleQueue[Failed | None] = SimpleQueue()  # To the thread, with a failure to report first.
        self._answered_at = time.monotonic()
        self._thread = threading.Thread(target=self._talk, daemon=True)
        self._thread.start()

    def join(self) -> bool:
        """Whether the head took this node. Raises LoadError if their settings differ."""
        try:
            joined = self._joined.get(timeout=self._options.shard_timeout)
        except Empty:
            return False
        if isinstance(joined, LoadError):
            raise joined
        return joined

    def lost(self) -> bool:
        return not self._thread.is_alive() or time.monotonic() - self._answered_at > self._options.shard_timeout

    def report(self, failure: Failed) -> None:
        if failure.kind != "link":
            self._leave.put(failure)
            self._thread.join(2)

    def close(self) -> None:
        self._leave.put(None)

    def _talk(self) -> None:
        try:
            rendezvous = Rendezvous.connect(self._options)
            if self._try_to_join(rendezvous):
                self._beat_until_leaving(rendezvous)
        except RuntimeError:  # The head is gone.
            self._joined.put(False)

    def _try_to_join(self, rendezvous: Rendezvous) -> bool:
        if difference := self._settings.difference(rendezvous.head_settings()):
            cause = (
                f"Node {self._node} and the head differ in {difference}. "
                "Give every host the same checkpoint, flags and versions."
            )
            rendezvous.report(Failed(cause, "mistake"))
            self._joined.put(LoadError(cause))
            return False
        if not self._leave.empty():  # `join` has timed out, and the next try must find the node rank free.
            return False
        if not rendezvous.claim(self._node):  # The head may also have yet to notice that we left.
            log.warning("The head already has a node %d. Each worker needs its own --node-rank.", self._node)
            self._joined.put(False)
            return False
        rendezvous.beat(self._node)  # From now on the head notices our silence.
        self._joined.put(True)
        return True

    def _beat_until_leaving(self, rendezvous: Rendezvous) -> None:
        while self._leave.empty():
            rendezvous.beat(self._node)
            self._answered_at = time.monotonic()
            time.sleep(0.2)
        if failure := self._leave.get():
            rendezvous.report(Failed(f"On node {self._node}: {failure.cause}", failure.kind))
