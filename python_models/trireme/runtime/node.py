"""What `trireme worker` does on a host other than the first: it runs that host's shards for as long as a head wants."""

import json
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
from trireme.runtime import hosts
from trireme.runtime.messages import Failed, Launch
from trireme.runtime.processes import EngineProcesses

log = logging.getLogger(__name__)


def follow(setup: Setup, node: int) -> NoReturn:
    """Joins again after any failure, as the head restarts its shards too. Raises only for a mistake of this host's."""
    options, own = setup.options, hosts.settings(Launch.of(setup, setup.shards()))
    while True:
        log.info("Waiting for the head at %s:%d", options.master_addr, options.master_port)
        while not _listening(options):
            time.sleep(0.5)
        with closing(_Head(options, node, own)) as head:
            if head.join():
                log.info("Joined as node %d", node)
                with closing(EngineProcesses(setup, node)) as processes:
                    while not (processes.failure or head.lost()):
                        processes.steps(None)
                    failure = processes.failure or Failed("The head stopped answering.", "link")
                    head.tell(failure)
                if failure.kind == "mistake" and not processes.limits:
                    raise failure.error()
                log.warning("%s", failure.cause)
        time.sleep(1)


def _listening(options: ModelOptions) -> bool:
    """torch would keep trying too, but ever more seldom, and with a page of warnings each time."""
    with suppress(OSError), socket.create_connection((options.master_addr, options.master_port), timeout=2):
        return True
    return False


class _Head:
    """Talks to the rendezvous from a thread, which is abandoned if a cut link leaves it waiting."""

    def __init__(self, options: ModelOptions, node: int, settings: dict[str, str]) -> None:
        self._options, self._node, self._settings = options, node, settings
        self._verdict: SimpleQueue[bool | LoadError] = SimpleQueue()
        self._last_words: SimpleQueue[Failed | None] = SimpleQueue()
        self._answered = time.monotonic()
        self._thread = threading.Thread(target=self._talk, daemon=True)
        self._thread.start()

    def join(self) -> bool:
        with suppress(Empty):
            if isinstance(verdict := self._verdict.get(timeout=self._options.shard_timeout), LoadError):
                raise verdict
            return verdict
        return False

    def lost(self) -> bool:
        return not self._thread.is_alive() or time.monotonic() - self._answered > self._options.shard_timeout

    def tell(self, failure: Failed) -> None:
        if failure.kind != "link":
            self._last_words.put(failure)
            self._thread.join(2)

    def close(self) -> None:
        self._last_words.put(None)

    def _talk(self) -> None:
        try:
            store = hosts.connect(self._options)
            if mismatch := self._mismatch(json.loads(store.get(hosts.SETTINGS))):
                store.set(hosts.FAILURE, json.dumps([mismatch, "mistake"]))
                return self._verdict.put(LoadError(mismatch))
            if not self._last_words.empty():  # `join` has given up, and the next try must find the place free.
                return
            if store.add(f"trireme/joined/{self._node}", 1) > 1:  # The head has yet to notice that we left.
                log.warning("The head already has a node %d. Each worker needs its own --node-rank.", self._node)
                return self._verdict.put(False)
            store.add(hosts.beat_key(self._node), 1)  # From now on the head notices our silence.
            self._verdict.put(True)
            while self._last_words.empty():
                store.add(hosts.beat_key(self._node), 1)
                self._answered = time.monotonic()
                time.sleep(0.2)
            if failure := self._last_words.get():
                store.set(hosts.FAILURE, json.dumps([f"On node {self._node}: {failure.cause}", failure.kind]))
                store.check([hosts.FAILURE])  # Setting does not wait.
        except RuntimeError:  # The head is gone.
            self._verdict.put(False)

    def _mismatch(self, theirs: dict[str, str]) -> str:
        for name, value in self._settings.items():
            if theirs.get(name) != value:
                return (
                    f"Node {self._node} and the head differ in {name}: {value} against {theirs.get(name)}. "
                    "Give every host the same checkpoint, flags and versions."
                )
        return ""
