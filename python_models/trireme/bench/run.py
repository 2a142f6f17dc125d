"""Runs workloads on targets in turn, so that a machine's drift falls on all alike."""

import logging
import time
from dataclasses import dataclass
from statistics import median

from trireme.bench.targets import Target
from trireme.bench.workloads import Workload
from trireme.errors import EngineError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Figures:
    """Medians: over a run's requests, and then over the runs."""

    workload: str
    target: str
    tokens_per_second: float  # Output tokens over the whole wall time, prefill included.
    first_token_ms: float
    per_token_ms: float | None


def measure(workload: Workload, targets: list[Target], ids: list[int], repeats: int) -> list[Figures]:
    runs: dict[str, list[tuple[float, float, float]]] = {target.name: [] for target in targets}
    for target in targets:
        target.run([ids[:16]] * workload.clients, 4, workload.clients)  # Warms up.
    for repeat in range(repeats):
        prompts = workload.prompts(ids, seed=time.time_ns())
        for target in targets:
            runs[target.name].append(_run(workload, target, prompts))
            log.info(
                "%s, run %d, %s: %.1f tokens/s",
                workload.name,
                repeat + 1,
                target.name,
                runs[target.name][-1][0],
            )
    figures = []
    for name, results in runs.items():
        rate, first, gap = (median(column) for column in zip(*results, strict=True))
        figures.append(Figures(workload.name, name, rate, first * 1e3, gap * 1e3 if workload.new_tokens > 1 else None))
    return figures


def _run(workload: Workload, target: Target, prompts: list[list[int]]) -> tuple[float, float, float]:
    start = time.perf_counter()
    timings = target.run(prompts, workload.new_tokens, workload.clients)
    seconds = time.perf_counter() - start
    for timing in timings:
        if timing.tokens != workload.new_tokens:
            raise EngineError(f"{target.name} gave {timing.tokens} tokens where {workload.new_tokens} were asked.")
    return (
        len(timings) * workload.new_tokens / seconds,
        median(timing.first_token for timing in timings),
        median(timing.last_token - timing.first_token for timing in timings) / max(workload.new_tokens - 1, 1),
    )
