"""An engine process: python -m trireme.runtime.worker --rank N --channel FD."""

import argparse
import gc
import logging
import os
import re
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn

from trireme.config.errors import LoadError
from trireme.runtime.chunk_codec import ChunkDecoder, ChunkEncoder
from trireme.runtime.inbox import Inbox
from trireme.runtime.messages import (
    Beat,
    BetweenSteps,
    Channel,
    Command,
    DiscardAdapters,
    Disconnected,
    Failed,
    Launch,
    Log,
    Ready,
    StageAdapters,
    SwitchAdapters,
    Verdict,
)
from trireme.runtime.outbox import Outbox
from trireme.runtime.same_files import AdapterError, ModelChangedError, require_same_adapter, require_same_model
from trireme.scheduler.chunk import Chunk

if TYPE_CHECKING:
    from torch import Tensor

    from trireme.engine.core import Engine
    from trireme.runtime.rank_adapters import RankAdapters
    from trireme.sampling.sampler import ModelOutput

# How gloo, NCCL and the rendezvous tell of a peer that is gone.
_BROKEN_LINK = re.compile(r"(closed|reset) by peer|Broken pipe|remote process exited|Connection was likely closed")


class Worker:
    """One rank. Rank 0 runs the engine and sends each step's chunks to the others, which only run the model."""

    # These are set before the rank reports that it is ready, and adapters are changed only after that.
    _adapters: "RankAdapters | None"
    _switch_adapters: Callable[[], None]

    def __init__(self, rank: int, channel: int) -> None:
        self._rank = rank
        self._launch = Channel[Launch](os.dup(channel)).receive()
        self._client = Channel[Command](channel)
        self._inbox = Inbox()
        self._stager = ThreadPoolExecutor(1)
        self._step_began: float | None = None

    def run(self) -> NoReturn:
        for background in (self._listen, self._beat):
            threading.Thread(target=background, daemon=True).start()
        log = logging.getLogger("trireme")
        log.addHandler(logging.NullHandler() if self._rank % self._launch.local_ranks else _LogForwarder(self._client))
        log.setLevel(logging.INFO)
        try:
            self._work()
        except BaseException as error:  # A checkpoint's own code may even call exit().
            failure = self._failure(error)
            if failure.kind == "link" and self._rank == 0 and self._launch.options.nnodes > 1:
                time.sleep(2)  # The rendezvous is in this process, and another host may yet tell it the cause.
            self._client.send(failure)
        finally:
            os._exit(1)  # An orderly exit could wait for ever on a peer that is gone.

    def _failure(self, error: BaseException) -> Failed:
        """Tells a user's mistake, another rank's death and a fault of our own apart."""
        shard = f"Shard {self._rank}"
        if isinstance(error, AdapterError):
            return Failed(str(error), "mistake", adapter=error.id)
        if isinstance(error, ModelChangedError):
            return Failed(str(error), "mistake", final=True)
        cause = str(error) if isinstance(error, LoadError) else None
        with suppress(ImportError, OSError):  # It may be torch itself that failed to load.
            from trireme.runtime.devices import explain

            cause = cause or explain(error)
        if cause:
            return Failed(f"{shard}: {cause}" if self._launch.ranks > 1 else cause, "mistake")
        if isinstance(error, Disconnected) or (self._launch.ranks > 1 and _BROKEN_LINK.search(str(error))):
            return Failed(f"{shard} lost its link to another.", "link")
        traceback.print_exception(error)
        return Failed(f"{shard} failed: {type(error).__name__}: {error}")

    def _work(self) -> NoReturn:
        require_same_model(self._launch)
        for adapter in self._launch.adapters:
            require_same_adapter(adapter)
        gc.disable()  # It would take a third of these imports' time.
        import torch  # Slow, so only once _listen is watching.

        from trireme.runtime import hosts
        from trireme.runtime.startup import make_engine, quiet_garbage_collector, start_rank

        gc.freeze()
        gc.enable()
        launch = self._launch
        store = hosts.meet(launch, self._rank, self._client.send) if launch.options.nnodes > 1 else None
        rank = start_rank(launch, self._rank, store)
        links = [Channel[Iterable[int] | SwitchAdapters](descriptor) for descriptor in launch.peers]
        peers = [hosts.Broadcast()] if store else links
        encoder = ChunkEncoder()
        decoder = ChunkDecoder()

        def run_everywhere(chunks: list[Chunk], sampled: "Tensor | None") -> "ModelOutput":
            if peers:
                numbers = encoder.encode(chunks)
                for peer in peers:
                    peer.send(numbers)
            return rank.runner.run(chunks, sampled)

        def switch_adapters() -> None:
            for link in links if engine else ():
                link.send(SwitchAdapters())
            rank.switch_adapters()
            if engine:
                rank.tell_of_adapters(engine)
            self._client.send(Verdict())

        self._adapters = rank.adapters
        self._switch_adapters = switch_adapters
        engine = make_engine(launch, rank, run_everywhere) if self._rank == 0 else None
        if engine:
            engine.grammars.warm_up()
        quiet_garbage_collector()
        self._client.send(Ready(rank.limits))
        outbox = Outbox(self._client.send)
        with torch.inference_mode():
            while True:
                if engine:
                    self._step(engine, outbox)
                elif isinstance(message := peers[0].receive(), SwitchAdapters):
                    switch_adapters()
                else:
                    rank.runner.run(decoder.decode(message))

    def _step(self, engine: "Engine", outbox: Outbox) -> None:
        self._inbox.deliver(engine, outbox)
        self._step_began = time.monotonic()
        updates = engine.step(outbox.announce)
        self._step_began = None
        outbox.put(updates, engine.load())

    def _listen(self) -> NoReturn:
        """Keeps the client from ever blocking on us, and ends this process when the client is gone."""
        try:
            while True:
                match command := self._client.receive():
                    case StageAdapters() | DiscardAdapters():
                        self._stager.submit(self._stage, command)
                    case SwitchAdapters():
                        self._inbox.put(BetweenSteps(self._switch_adapters))
                    case _:
                        self._inbox.put(command)
        finally:
            os._exit(0)

    def _stage(self, command: StageAdapters | DiscardAdapters) -> None:
        assert self._adapters
        if isinstance(command, DiscardAdapters):
            return self._adapters.discard()
        refusal = ""
        try:
            self._adapters.stage(command.adapters)
        except LoadError as error:
            refusal = str(error)
        except Exception as error:  # torch has many ways to say that a file is damaged, or that memory is short.
            traceback.print_tb(error.__traceback__)  # Its text may quote the file, and the refusal is logged.
            cause = f"{type(error).__name__}: {error}"
            refusal = f"The adapter could not be loaded ({cause}). Save it again, or if memory is short unload another."
        gc.collect()  # Reading files leaves cycles, and this process rarely collects. It skips what the start made.
        self._client.send(Verdict(refusal))

    def _beat(self) -> None:
        """Sends heartbeats, by which the supervisor tells a frozen process or a hung step."""
        with suppress(Disconnected):
            while True:
                began = self._step_began
                self._client.send(Beat(time.monotonic() - began if began else 0))
                time.sleep(min(self._launch.options.shard_timeout / 5, 1))


class _LogForwarder(logging.Handler):
    def __init__(self, client: Channel[Command]) -> None:
        super().__init__()
        self._client = client

    def emit(self, record: logging.LogRecord) -> None:
        self._client.send(Log(record.levelno, record.getMessage()))


def main() -> NoReturn:
    parser = argparse.ArgumentParser()
    parser.add_argument("--rank", type=int, required=True)
    parser.add_argument("--channel", type=int, required=True)
    arguments = parser.parse_args()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group; the client decides.
    Worker(arguments.rank, arguments.channel).run()


if __name__ == "__main__":
    main()
