"""Starts, listens to and stops one host's engine processes, and finds out why they failed."""

import logging
import os
import signal
import socket
import struct
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import wait
from typing import Any

from trireme import host
from trireme.config.request import Limits
from trireme.preflight.setup import Setup
from trireme.runtime.messages import (
    Beat,
    Channel,
    Command,
    Disconnected,
    Failed,
    Launch,
    Log,
    Ready,
    Report,
    ServedAdapter,
    Step,
    Verdict,
)

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.5
_LOADING_PATIENCE = 12  # Times --shard-timeout. Imports from a slow disk hold the GIL, which stops heartbeats.
_LIKELIEST_CAUSE_FIRST = ("mistake", "fault", "link")


@dataclass
class _Rank:
    number: int
    process: "subprocess.Popen[bytes]"
    channel: Channel[Report]
    limits: Limits | None = None  # Once it is ready.
    silence: float = 0.0  # Seconds since its last message.


class EngineProcesses:
    """One process for each of this host's ranks. Once `failure` is set, all that is left to do is `close`."""

    def __init__(self, setup: Setup, node: int = 0, restart_with: list[ServedAdapter] | None = None) -> None:
        """Returns at once. Keep calling `steps`, also while they load, to receive their messages.

        If an earlier engine has died, `restart_with` has the adapters that this one is to serve.
        """
        self._options = setup.options
        self._ranks: list[_Rank] = []
        self._memory_kills = host.memory_kills()
        self._polled_at = time.monotonic()
        self._failures: list[Failed] = []
        self._verdicts: list[Verdict] = []
        self.failure: Failed | None = None
        try:
            with open(os.memfd_create("trireme")) as memory, open(os.memfd_create("rendezvous")) as rendezvous:
                self._spawn(setup, node, restart_with, memory.fileno(), rendezvous.fileno())
        except (OSError, Disconnected) as error:
            self.failure = Failed(f"A shard's process could not be started: {error.__cause__ or error}.")
        except BaseException:
            self.close()
            raise

    @property
    def limits(self) -> Limits | None:
        """None until every rank is ready."""
        return self._ranks[0].limits if self._ranks and all(rank.limits for rank in self._ranks) else None

    def send(self, command: Command) -> None:
        """Sends to rank 0, which runs the scheduler. The next `steps` reports a failure to do so."""
        if not self._failures:
            self._send(self._ranks[0], command)

    def send_to_all(self, command: Command) -> None:
        for rank in self._ranks:
            if not self._failures:
                self._send(rank, command)

    def verdict(self) -> Verdict | None:
        """Once every rank has answered a change of adapters: a refusal if any refused. It is given only once."""
        if len(self._verdicts) < len(self._ranks):
            return None
        verdicts, self._verdicts = self._verdicts, []
        return next((verdict for verdict in verdicts if verdict.refusal), Verdict())

    def steps(self, timeout: float | None, also: Sequence[Any] = ()) -> list[Step]:
        """Receives the ranks' messages, and returns the steps among them. May set `failure`.

        It waits until a message comes, one of the files in `also` is readable or the timeout ends, and at most for
        half a second.
        """
        if self.failure:
            return []
        seconds = _TICK_SECONDS if timeout is None else min(timeout, _TICK_SECONDS)
        readable = wait([*(rank.channel.connection for rank in self._ranks), *also], 0 if self._failures else seconds)
        now = time.monotonic()
        # Capped, because time in which this process was suspended or busy is not a rank's silence.
        elapsed = min(now - self._polled_at, 2 * _TICK_SECONDS)
        self._polled_at = now
        steps: list[Step] = []
        for rank in self._ranks:
            rank.silence += elapsed
            if rank.channel.connection in readable:
                self._receive(rank, steps)
            elif rank.silence > self._options.shard_timeout * (1 if rank.limits else _LOADING_PATIENCE):
                self._failures.append(self._frozen(rank))
        if self._failures:
            self.failure = self._diagnose(steps)
        return steps

    def close(self) -> None:
        for rank in self._ranks:
            rank.process.kill()  # Ranks hold nothing that needs saving.
        for rank in self._ranks:
            with suppress(subprocess.TimeoutExpired):  # One that is stuck in a driver does not even die.
                rank.process.wait(self._options.shard_timeout)
            rank.channel.connection.close()

    def _spawn(
        self, setup: Setup, node: int, restart_with: list[ServedAdapter] | None, memory: int, rendezvous: int
    ) -> None:
        launch = Launch.of(setup, setup.shards())
        # NCCL may use its store at any time. A file without a name lasts as long as the ranks, however they end.
        launch.rendezvous = f"/proc/self/fd/{rendezvous}"
        if restart_with is not None:
            launch.restart = True
            launch.adapters = restart_with
        launch.shared_memory = memory
        # Rank 0 sends each step's batch to the others: over a socket pair on one host, else by a broadcast.
        links = [socket.socketpair() for _ in range(1, launch.ranks)] if self._options.nnodes == 1 else []
        timeval = struct.pack("ll", int(self._options.shard_timeout) + 1, 0)
        for number in range(node * launch.local_ranks, (node + 1) * launch.local_ranks):
            ours, theirs = socket.socketpair()
            for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):  # A rank may freeze in the middle of a message.
                ours.setsockopt(socket.SOL_SOCKET, option, timeval)
            ends = [link[0] for link in links] if number == 0 else [link[1] for link in links[number - 1 : number]]
            launch.peers = [end.fileno() for end in ends]
            arguments = ["--rank", str(number), "--channel", str(theirs.fileno())]
            command = [host.python(), "-P", "-m", "trireme.runtime.worker", *arguments]
            descriptors = [theirs.fileno(), memory, rendezvous, *launch.peers]
            process = subprocess.Popen(command, pass_fds=descriptors, stdin=subprocess.DEVNULL)
            self._ranks.append(_Rank(number, process, Channel(ours.detach())))
            self._ranks[-1].channel.send(launch)
            for end in (theirs, *ends):
                end.close()

    def _send(self, rank: _Rank, command: Command) -> None:
        try:
            rank.channel.send(command)
        except Disconnected:
            self._failures.append(self._frozen(rank))

    def _receive(self, rank: _Rank, steps: list[Step]) -> bool:
        """Handles one message, adding to `steps` if it is one. Returns False if the rank will send no more."""
        rank.silence = 0
        try:
            report = rank.channel.receive()
        except Disconnected:
            self._failures.insert(0, self._ended(rank))  # A death comes before the exceptions that it causes.
            return False
        match report:
            case Step():
                steps.append(report)
            case Log():
                log.log(report.level, "%s", report.text)
            case Ready():
                rank.limits = report.limits
            case Verdict():
                self._verdicts.append(report)
            case Beat() if report.in_step > self._options.step_timeout:
                cause = f"The engine has been in one step for over {self._options.step_timeout:g} s (--step-timeout)."
                self._failures.append(Failed(cause))
            case Failed():
                self._failures.append(report)
        return not isinstance(report, Failed)

    def _diagnose(self, steps: list[Step]) -> Failed:
        """Finds the root cause among the ranks' last messages. When one dies, the others fail on their links to it."""
        time.sleep(0.2)
        for rank in self._ranks:
            while rank.channel.connection.poll() and self._receive(rank, steps):
                pass
        return min(self._failures, key=lambda failure: _LIKELIEST_CAUSE_FIRST.index(failure.kind))

    def _frozen(self, rank: _Rank) -> Failed:
        if rank.process.poll() is not None:
            return self._ended(rank)
        return Failed(f"Shard {rank.number} froze: it gave no sign of life within --shard-timeout.")

    def _ended(self, rank: _Rank) -> Failed:
        """Explains a rank's exit code or signal."""
        try:
            code = rank.process.wait(2)
        except subprocess.TimeoutExpired:
            return self._frozen(rank)
        if code >= 0:  # A rank exits with 1 after it has sent a Failed, which is the better explanation.
            cause = f"Shard {rank.number} exited with code {code}; see its output above."
            return Failed(cause, "link" if code == 1 else "fault")
        cause = f"Shard {rank.number} was ended by signal {-code} ({signal.strsignal(-code)})."
        if -code == signal.SIGBUS:
            cause += " The usual causes are a checkpoint file that changed while in use, and a full /dev/shm."
        elif -code == signal.SIGKILL and self._memory_kills is None:
            cause += " The usual cause is that memory ran out."
        elif -code == signal.SIGKILL and host.memory_kills() != self._memory_kills:
            cause += f" Memory ran out. {host.MORE_MEMORY}"
        elif -code == signal.SIGKILL:
            cause += " The kernel did not do it for lack of memory, so another program sent the signal."
        return Failed(cause)
