"""Starts, hears and ends one group of engine processes."""

import logging
import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any

from trireme import host
from trireme.engine.messages import Channel, Command, Failed, Log, Ready, Report, Step
from trireme.engine.setup import Setup
from trireme.errors import EngineError, LoadError, TriremeError

log = logging.getLogger(__name__)


class EngineProcesses:
    def __init__(self, setup: Setup) -> None:
        """Returns when every rank is ready. Raises LoadError or EngineError, leaving no process."""
        self._processes: list[subprocess.Popen[bytes]] = []
        self._channels: list[Channel[Report]] = []
        with tempfile.TemporaryDirectory(prefix="trireme-") as folder, open(os.memfd_create("trireme")) as memory:
            try:
                self._spawn(setup, f"{folder}/rendezvous", memory.fileno())
                ready: list[Ready] = []
                while len(ready) < len(self._processes):
                    ready += [report for report in self._receive(None, ()) if isinstance(report, Ready)]
            except BaseException:
                self.close()
                raise
        self.limits = ready[0].limits

    def send(self, command: Command) -> None:
        with suppress(OSError):  # If rank 0 is gone, the next `steps` says why.
            self._channels[0].send(command)

    def steps(self, timeout: float | None, also: Sequence[Any] = ()) -> list[Step]:
        """Waits for news, the timeout, or one of `also` to be readable. Raises if a rank has died."""
        return [report for report in self._receive(timeout, also) if isinstance(report, Step)]

    def close(self) -> None:
        for process in self._processes:
            process.kill()  # Ranks hold nothing that needs saving.
        for process in self._processes:
            process.wait()
        for channel in self._channels:
            channel.connection.close()

    def _spawn(self, setup: Setup, rendezvous: str, memory: int) -> None:
        ranks = setup.shards()
        links = [socket.socketpair() for _ in range(1, ranks)]
        for rank in range(ranks):
            ours, theirs = socket.socketpair()
            ends = [link[0] for link in links] if rank == 0 else [links[rank - 1][1]]
            peers = [end.fileno() for end in ends]
            arguments = ["--rank", str(rank), "--channel", str(theirs.fileno())]
            command = [host.python(), "-P", "-m", "trireme.engine.worker", *arguments]
            process = subprocess.Popen(command, pass_fds=[theirs.fileno(), memory, *peers], stdin=subprocess.DEVNULL)
            self._processes.append(process)
            self._channels.append(Channel(ours.detach()))
            self._channels[-1].send(setup.launch(ranks, rendezvous, memory, peers))
            for end in (theirs, *ends):
                end.close()

    def _receive(self, timeout: float | None, also: Sequence[Any]) -> list[Report]:
        readable = wait([*(channel.connection for channel in self._channels), *also], timeout)
        reports: list[Report] = []
        for rank, channel in enumerate(self._channels):
            if channel.connection in readable:
                try:
                    report = channel.receive()
                except EOFError:
                    raise self._diagnose(rank, None) from None
                if isinstance(report, Failed):
                    raise self._diagnose(rank, report)
                if isinstance(report, Log):
                    log.log(report.level, "%s", report.text)
                reports.append(report)
        return reports

    def _diagnose(self, rank: int, failure: Failed | None) -> TriremeError:
        """When one rank ends, the others fail on their broken links. Finds the one to blame."""
        failures = {rank: failure} if failure else {}
        if not (failure and failure.mistake):
            time.sleep(0.2)
            for other, channel in enumerate(self._channels):
                with suppress(EOFError):
                    while channel.connection.poll():
                        if isinstance(report := channel.receive(), Failed):
                            failures[other] = report
        for report in failures.values():
            if report.mistake:
                return LoadError(report.cause)
        for other, process in enumerate(self._processes):
            if (code := process.poll() or 0) < 0:
                hint = " The usual cause is that memory ran out." if -code == signal.SIGKILL else ""
                return EngineError(f"Shard {other} was ended by signal {-code} ({signal.strsignal(-code)}).{hint}")
        for other, report in failures.items():
            return EngineError(f"Shard {other} failed: {report.cause}")
        return EngineError(f"Shard {rank} exited with code {self._processes[rank].poll()}; see its output above.")
