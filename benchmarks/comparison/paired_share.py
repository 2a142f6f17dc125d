"""Sets each run of one client's decoding against the memory's speed just before and just after it.

On a shared host that speed can halve within a minute, so a limit that is measured once says little about any one run.
"""

import time
from statistics import mean, median

import machine_limits

from comparison.model_work import ModelWork
from trireme.cli.bench.targets import Target
from trireme.cli.bench.workloads import Workload

_SETTLE_SECONDS = 0.1  # For threads that spin after their work.


def paired_read_share(workload: Workload, target: Target, work: ModelWork, ids: list[int], repeats: int) -> str:
    size = work.bytes_per_token(workload)
    of_best, of_median = [], []
    before = _read_rate(size)
    for _ in range(repeats):
        [timing] = target.run(workload.prompts(ids, seed=time.time_ns())[:1], workload.new_tokens, clients=1)
        reached = size * (timing.tokens - 1) / (timing.last_token - timing.first_token)
        after = _read_rate(size)
        of_best.append(reached / mean([before.limit, after.limit]))
        of_median.append(reached / mean([before.median, after.median]))
        before = after
    return (
        f"{target.name} reads {median(of_best):.0%} of the best try beside each run, "
        f"and {median(of_median):.0%} of the median try"
    )


def _read_rate(size: int) -> machine_limits.Rate:
    time.sleep(_SETTLE_SECONDS)
    rate = machine_limits.bytes_per_second(min(size, 1 << 28))
    time.sleep(_SETTLE_SECONDS)
    return rate
