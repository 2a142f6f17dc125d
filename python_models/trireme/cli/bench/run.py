"""Runs workloads on targets in turn, so that a machine's drift falls on all alike."""

import logging
import threading
import time
from dataclasses import dataclass, field
from statistics import median

import numpy as np

from trireme.cli.bench.memory import resident_bytes
from trireme.cli.bench.targets import Target
from trireme.cli.bench.workloads import Timing, Workload
from trireme.config.errors import EngineError

log = logging.getLogger(__name__)

_SAMPLING_SECONDS = 3  # Reading a process's memory takes milliseconds from it.


@dataclass(frozen=True)
class Figures:
    """Speed is the median of the runs. Latencies are over all runs' requests."""

    workload: str
    target: str
    tokens_per_second: float  # Output tokens over the whole wall time, prefill included.
    first_token_ms: float
    first_token_p99_ms: float
    per_token_ms: float | None  # A request's mean gap between tokens.
    per_token_p99_ms: float | None
    peak_bytes: int | None  # Of a server on this machine.


@dataclass
class _Runs:
    rates: list[float] = field(default_factory=list)
    timings: list[Timing] = field(default_factory=list)
    memory: list[int] = field(default_factory=list)


def measure(workload: Workload, targets: list[Target], ids: list[int], repeats: int) -> list[Figures]:
    runs = {target.name: _Runs() for target in targets}
    for target in targets:
        target.run([ids[:16]] * workload.clients, 4, workload.clients)  # Warms up.
    for repeat in range(1, repeats + 1):
        prompts = workload.prompts(ids, seed=time.time_ns())
        for target in targets:
            _run(workload, target, prompts, own := runs[target.name])
            log.info("%s, run %d, %s: %.1f tokens/s", workload.name, repeat, target.name, own.rates[-1])
    return [_figures(workload, name, own) for name, own in runs.items()]


def _figures(workload: Workload, target: str, runs: _Runs) -> Figures:
    def spread(seconds: list[float]) -> tuple[float, float]:
        return 1e3 * median(seconds), 1e3 * float(np.percentile(seconds, 99))

    gaps = [
        (timing.last_token - timing.first_token) / (timing.tokens - 1) for timing in runs.timings if timing.tokens > 1
    ]
    first, gap = spread([timing.first_token for timing in runs.timings]), spread(gaps) if gaps else (None, None)
    return Figures(workload.name, target, median(runs.rates), *first, gap[0], gap[1], max(runs.memory) or None)


def _run(workload: Workload, target: Target, prompts: list[list[int]], runs: _Runs) -> None:
    def watch() -> None:
        while not ended.wait(_SAMPLING_SECONDS):
            runs.memory.append(resident_bytes(target.processes))

    ended = threading.Event()
    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    try:
        timings = target.run(prompts, workload.new_tokens, workload.clients)
    finally:
        ended.set()
    runs.rates.append(len(timings) * workload.new_tokens / (time.perf_counter() - start))
    runs.memory.append(resident_bytes(target.processes))
    runs.timings += timings
    for timing in timings:
        if timing.tokens != workload.new_tokens:
            raise EngineError(f"{target.name} gave {timing.tokens} tokens where {workload.new_tokens} were asked.")
