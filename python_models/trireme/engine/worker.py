"""An engine process: python -m trireme.engine.worker --rank N --channel FD."""

import argparse
import gc
import logging
import os
import signal
import threading
import traceback
from contextlib import suppress
from queue import SimpleQueue
from typing import TYPE_CHECKING, NoReturn

from trireme.engine.messages import Channel, Command, Failed, Launch, Log, Ready, Submit
from trireme.engine.outbox import Outbox
from trireme.errors import LoadError
from trireme.models.chunk import Chunk

if TYPE_CHECKING:
    from torch import Tensor

    from trireme.engine.core import Engine
    from trireme.engine.runner import Result


def main() -> NoReturn:
    parser = argparse.ArgumentParser()
    parser.add_argument("--rank", type=int, required=True)
    parser.add_argument("--channel", type=int, required=True)
    arguments = parser.parse_args()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group; the client decides.
    launch = Channel[Launch](os.dup(arguments.channel)).receive()
    client = Channel[Command](arguments.channel)
    commands: SimpleQueue[Command] = SimpleQueue()
    threading.Thread(target=_listen, args=(client, commands), daemon=True).start()
    if arguments.rank == 0:
        logging.getLogger("trireme").addHandler(_Forward(client))
        logging.getLogger("trireme").setLevel(logging.INFO)
    else:
        logging.getLogger("trireme").addHandler(logging.NullHandler())
    try:
        _work(launch, arguments.rank, client, commands)
    except LoadError as error:
        client.send(Failed(str(error), mistake=True))
    except (EOFError, ConnectionError):
        pass  # Another process is gone, and its end is the one to report.
    except Exception as error:
        client.send(_failure(error))
    finally:
        os._exit(1)  # An orderly exit could wait for ever on a peer that is gone.


def _failure(error: Exception) -> Failed:
    with suppress(ImportError, OSError):  # It may be torch itself that failed to load.
        from trireme.engine.devices import explain

        if cause := explain(error):
            return Failed(cause, mistake=True)
    traceback.print_exception(error)
    return Failed(f"{type(error).__name__}: {error}", mistake=False)


def _work(launch: Launch, number: int, client: Channel[Command], commands: SimpleQueue[Command]) -> NoReturn:
    from trireme.engine.startup import make_engine, start_rank  # Slow, so only once _listen is watching.

    rank = start_rank(launch, number)
    peers = [Channel[list[Chunk]](descriptor) for descriptor in launch.peers]

    def run_everywhere(chunks: list[Chunk], drawn: "Tensor | None") -> "Result":
        for peer in peers:
            peer.send(chunks)
        return rank.runner.run(chunks, drawn)

    engine = make_engine(launch, rank, run_everywhere) if number == 0 else None
    gc.freeze()  # Or a full collection would walk all of torch in the middle of a step.
    client.send(Ready(rank.limits))
    outbox = Outbox(client.send)
    while True:
        if engine is None:
            rank.runner.run(peers[0].receive())
        else:
            _lead(engine, outbox, commands)


def _lead(engine: "Engine", outbox: Outbox, commands: SimpleQueue[Command]) -> None:
    """Takes the commands that have come, waiting for one if there is no work, and runs a step."""
    while engine.idle or not commands.empty():
        command = commands.get()
        if isinstance(command, Submit):
            engine.submit(command)
        else:
            engine.remove(command.id)
            outbox.put([], engine.load())
    outbox.put(engine.step(), engine.load())


def _listen(client: Channel[Command], commands: SimpleQueue[Command]) -> NoReturn:
    """Keeps the client from ever blocking on us, and ends this process when the client is gone."""
    try:
        while True:
            commands.put(client.receive())
    finally:
        os._exit(0)


class _Forward(logging.Handler):
    def __init__(self, client: Channel[Command]) -> None:
        super().__init__()
        self._client = client

    def emit(self, record: logging.LogRecord) -> None:
        self._client.send(Log(record.levelno, record.getMessage()))


if __name__ == "__main__":
    main()
