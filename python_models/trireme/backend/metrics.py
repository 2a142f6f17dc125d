"""The engine's Prometheus metrics, which Triton serves on its metrics port.

During a reload, the old `llm` and the new one run side by side. Triton gives both the same series, but frees it when
either deletes its own metric. The other then writes to freed memory. So no metric is ever deleted, and each `llm`
only adds its share to a series.
"""

import ctypes
from typing import Any

import triton_python_backend_utils as pb_utils

_WAIT_BUCKETS = [0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60]
_TOKEN_TIME_BUCKETS = [0.001, 0.0025, 0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5]
_GAUGE_STEPS = 2**30  # Sums of whole multiples of one over this are exact, so a gauge comes back to exactly 0.


class Metrics:
    """Each update is a round trip to tritonserver. So callers batch theirs, and an unchanged value is not sent."""

    def __init__(self, model: str) -> None:
        self._labels = {"model": model}
        self._published: dict[Any, float] = {}
        self.up = self._add("GAUGE", "engine_up", "Engines whose every shard is ready")
        self.running = self._add("GAUGE", "requests_running", "Requests that hold cache and get tokens")
        self.waiting = self._add("GAUGE", "requests_waiting", "Requests queued or preempted")
        self.cache_usage = self._add("GAUGE", "cache_usage_ratio", "Share of the KV cache held by live requests")
        self.snapshots = self._add("GAUGE", "state_snapshots", "Recurrent states kept in the prefix cache")
        self.tokens = self._add("COUNTER", "generated_tokens_total", "Tokens generated")
        self.restarts = self._add("COUNTER", "engine_restarts_total", "Restarts after a shard died")
        self.queue_time = self._add("HISTOGRAM", "queue_time_seconds", "Wait for a first step", _WAIT_BUCKETS)
        self.first_token = self._add(
            "HISTOGRAM", "time_to_first_token_seconds", "Wait for a first token", _WAIT_BUCKETS
        )
        self.per_token = self._add(
            "HISTOGRAM", "time_per_output_token_seconds", "A request's mean gap between tokens", _TOKEN_TIME_BUCKETS
        )

    def publish(self, metric: Any, value: float) -> None:
        """Sets this model's share of a gauge or a counter."""
        value = round(value * _GAUGE_STEPS) / _GAUGE_STEPS
        if change := value - self._published.get(metric, 0):
            metric.increment(change)
            self._published[metric] = value

    def clear_gauges(self) -> None:
        for gauge in (self.up, self.running, self.waiting, self.cache_usage, self.snapshots):
            self.publish(gauge, 0)

    def _add(self, kind: str, name: str, description: str, buckets: list[float] | None = None) -> Any:
        family = pb_utils.MetricFamily(f"trireme_{name}", description, getattr(pb_utils.MetricFamily, kind))
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(family))  # It keeps its metrics, even as the interpreter exits.
        return family.Metric(labels=self._labels, buckets=buckets)
