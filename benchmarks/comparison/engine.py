"""The side `engine`."""

import time
import uuid

from trireme.cli.bench.workloads import Timing
from trireme.config.request import Request, SamplingParams
from trireme.runtime.supervisor import Supervisor


class EngineTarget:
    """The engine's processes, with no Triton before them."""

    def __init__(self, name: str, engine: Supervisor) -> None:
        self.name = name
        self.processes: list[int] = []
        self._engine = engine

    def run(self, prompts: list[list[int]], new_tokens: int, clients: int) -> list[Timing]:
        left = prompts[::-1]
        live: dict[str, list[float]] = {}  # When each request was sent, and when each of its tokens came.
        timings = []
        while left or live:
            while left and len(live) < clients:
                live[id := uuid.uuid4().hex] = [time.perf_counter()]
                request = Request(left.pop(), SamplingParams(max_tokens=new_tokens, ignore_eos=True), [])
                self._engine.submit(id, self._engine.admit(request))
            for update in self._engine.poll():
                live[update.id].append(time.perf_counter())
                if update.finish_reason:
                    sent, *times = live.pop(update.id)
                    timings.append(Timing(times[0] - sent, times[-1] - sent, len(times)))
        return timings
