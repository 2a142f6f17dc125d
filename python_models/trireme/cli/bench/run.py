"""Runs a workload on each target in turn, so that a drift in the machine's speed affects all alike."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from statistics import median

import numpy as np

from trireme.cli.bench.memory import cpu_seconds, resident_bytes
from trireme.cli.bench.targets import Target
from trireme.cli.bench.workloads import Timing, Workload
from trireme.config.errors import EngineError, RequestError

log = logging.getLogger(__name__)

_SAMPLING_SECONDS = 3  # Reading a process's memory use stalls it for milliseconds.
_IDLE_SECONDS = 0.1  # A server is idle once it has used under a quarter of a core for so long.
_IDLE_CHECKS = 30  # vLLM spins for a second.


@dataclass(frozen=True)
class Figures:
    """One target's results on one workload. Speed is the median of the runs; latencies are over all requests."""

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
    """The raw measurements of one target."""

    rates: list[float] = field(default_factory=list)
    timings: list[Timing] = field(default_factory=list)
    memory: list[int] = field(default_factory=list)


def measure(
    workload: Workload, targets: list[Target], ids: list[int], repeats: int, *, keep_going: bool = False
) -> list[Figures]:
    """Prompts are drawn from the token `ids`. In each repeat, all targets get the same ones.

    With `keep_going`, a target that fails is logged and has no figures, and the others go on.
    """
    runs = {target.name: _Runs() for target in targets}

    def take_turns(turn: Callable[[Target], object]) -> None:
        for target in [target for target in targets if target.name in runs]:
            try:
                turn(target)
            except (EngineError, RequestError) as error:
                if not keep_going:
                    raise
                log.error("%s is left out of %s: %s", target.name, workload.name, error)
                del runs[target.name]

    def warm_up(target: Target) -> None:
        target.run([ids[:16]] * workload.clients, 4, workload.clients)

    def timed_run(repeat: int, prompts: list[list[int]], target: Target) -> None:
        _wait_until_idle(targets)
        own = runs[target.name]
        _run(workload, target, prompts, own)
        log.info("%s, run %d, %s: %.1f tokens/s", workload.name, repeat, target.name, own.rates[-1])

    take_turns(warm_up)
    for repeat in range(1, repeats + 1):
        take_turns(partial(timed_run, repeat, workload.prompts(ids, seed=time.time_ns())))
    return [_figures(workload, name, own) for name, own in runs.items()]


def _wait_until_idle(targets: list[Target]) -> None:
    """Some servers spin for a while after their last request, which would slow the next target's run."""
    for _ in range(_IDLE_CHECKS):
        before = {target.name: cpu_seconds(target.processes) for target in targets}
        time.sleep(_IDLE_SECONDS)
        used = {target.name: cpu_seconds(target.processes) - before[target.name] for target in targets}
        busy = [name for name, seconds in used.items() if seconds > _IDLE_SECONDS / 4]
        if not busy:
            return
    log.warning("Busy between runs, which slows the others: %s.", ", ".join(busy))


def _figures(workload: Workload, target: str, runs: _Runs) -> Figures:
    first_tokens = [1e3 * timing.first_token for timing in runs.timings]
    gaps = [
        1e3 * (timing.last_token - timing.first_token) / (timing.tokens - 1)
        for timing in runs.timings
        if timing.tokens > 1
    ]
    return Figures(
        workload=workload.name,
        target=target,
        tokens_per_second=median(runs.rates),
        first_token_ms=median(first_tokens),
        first_token_p99_ms=float(np.percentile(first_tokens, 99)),
        per_token_ms=median(gaps) if gaps else None,
        per_token_p99_ms=float(np.percentile(gaps, 99)) if gaps else None,
        peak_bytes=max(runs.memory) or None,
    )


def _run(workload: Workload, target: Target, prompts: list[list[int]], runs: _Runs) -> None:
    def sample_memory() -> None:
        while not ended.wait(_SAMPLING_SECONDS):
            runs.memory.append(resident_bytes(target.processes))

    ended = threading.Event()
    threading.Thread(target=sample_memory, daemon=True).start()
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
