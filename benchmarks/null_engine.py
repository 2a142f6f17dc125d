"""A model that does nothing, for benchmarks/response_path.py.

That benchmark has each Python process call take_over() as it starts. In an engine process, NullEngine then runs between
the real inbox and outbox of whichever checkout is measured.

The environment's folder holds `script.json`, with the tokens to say and the seconds in a step. The engine adds a line
to `times.jsonl` there for each request that it finishes.
"""

import gc
import json
import os
import sys
import threading
import time
import traceback
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

FOLDER = Path(sys.prefix)
WORKERS = {"trireme.runtime.worker", "trireme.engine.worker"}  # The second is 5c96d4a's.


class NullEngine:
    """Gives each live request one token in each step, and sleeps for the rest of the step."""

    def __init__(self) -> None:
        self._messages = import_module("trireme.engine.messages")
        self._token = import_module("trireme.text.answer").Token
        self._live: dict[str, tuple[Any, list[float]]] = {}  # A request's parameters, and when its tokens were made.
        self._script: dict[str, Any] = {}
        self._step_ends = 0.0

    @property
    def idle(self) -> bool:
        return not self._live

    def load(self) -> Any:
        return self._messages.Load(running=len(self._live))

    def submit(self, message: Any) -> None:
        if self.idle:
            self._script = json.loads((FOLDER / "script.json").read_text())
            self._step_ends = time.monotonic()
        request = message.request
        params = request.params if hasattr(request, "params") else request.fields  # As 5c96d4a calls them.
        self._live[message.id] = params, []

    def remove(self, id: str) -> None:
        self._live.pop(id, None)

    def step(self) -> list[Any]:
        self._step_ends = max(self._step_ends + self._script["step_seconds"], time.monotonic())
        time.sleep(max(self._step_ends - time.monotonic(), 0))
        now = time.monotonic()
        tokens = self._script["tokens"]
        updates = []
        for id, (params, made_at) in list(self._live.items()):
            update = self._messages.Update(id, self._token(tokens[(params.seed + len(made_at)) % len(tokens)], -1.0))
            made_at.append(now)
            if len(made_at) == 1:
                update.queue_seconds = 0.0
            if len(made_at) == params.max_tokens:
                update.finish_reason = "length"
                self.remove(id)
                with open(FOLDER / "times.jsonl", "a") as times:
                    print(json.dumps([params.seed, made_at]), file=times)
            updates.append(update)
        return updates


def run_worker(package: str) -> NoReturn:
    messages = import_module(f"{package}.messages")
    channel = messages.Channel(int(sys.orig_argv[sys.orig_argv.index("--channel") + 1]))
    launch = channel.receive()
    inbox = import_module(f"{package}.inbox").Inbox()
    outbox = import_module(f"{package}.outbox").Outbox(channel.send)
    engine = NullEngine()

    def listen() -> NoReturn:
        try:
            while True:
                inbox.put(channel.receive())
        finally:
            os._exit(0)

    def beat() -> NoReturn:
        while True:
            channel.send(messages.Beat(0))
            time.sleep(1)

    for background in (listen, beat):
        threading.Thread(target=background, daemon=True).start()
    gc.freeze()  # As the real one does.
    channel.send(messages.Ready(launch.limits))
    while True:
        inbox.deliver(engine, outbox)
        outbox.put(engine.step(), engine.load())


def take_over() -> None:
    for worker in WORKERS.intersection(sys.orig_argv):
        try:
            run_worker(worker.removesuffix(".worker"))
        finally:  # Or Python would go on to start the real engine.
            traceback.print_exc()
            os._exit(1)
