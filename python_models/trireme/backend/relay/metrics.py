"""The engine's Prometheus metrics, which Triton serves on its metrics port.

During a reload, the old `llm` and the new one run side by side. Triton gives both the same series, but frees it when
either deletes its own metric. The other then writes to freed memory. So no metric is ever deleted, and each `llm`
only adds its share to a series.
"""

import ctypes
import time
from collections import Counter
from typing import Any, NamedTuple

import triton_python_backend_utils as pb_utils

from trireme.backend.relay.stream import Stream
from trireme.engine.messages import Load

_WAIT_BUCKETS = [0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60]
_TOKEN_TIME_BUCKETS = [0.001, 0.0025, 0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5]
_GAUGE_STEPS = 2**30  # Sums of whole multiples of one over this are exact, so a gauge comes back to exactly 0.
_MOST_ADAPTERS = 1000  # With series of their own. A series is never deleted, so any further ones share a name.
_OTHER_ADAPTERS = "(others)"


class _AdapterSeries(NamedTuple):
    requests: Any
    tokens: Any


class Metrics:
    """Each update is a round trip to tritonserver. So callers batch theirs, and an unchanged value is not sent."""

    def __init__(self, model: str) -> None:
        self._labels = {"model": model}
        self._published: dict[Any, float] = {}
        self._counts: Counter[Any] = Counter()  # What each counter has gained since it was last published.
        self._last_load = Load()
        self._by_adapter: dict[str, _AdapterSeries] = {}
        self._adapter_requests = _family("COUNTER", "adapter_requests_total", "Requests begun, by adapter")
        self._adapter_tokens = _family("COUNTER", "adapter_generated_tokens_total", "Tokens generated, by adapter")
        self.up = self._add("GAUGE", "engine_up", "Engines whose every shard is ready")
        self.running = self._add("GAUGE", "requests_running", "Requests that hold cache and get tokens")
        self.waiting = self._add("GAUGE", "requests_waiting", "Requests queued or preempted")
        self.cache_usage = self._add("GAUGE", "cache_usage_ratio", "Share of the KV cache held by live requests")
        self.snapshots = self._add("GAUGE", "state_snapshots", "Recurrent states kept in the prefix cache")
        self._tokens = self._add("COUNTER", "generated_tokens_total", "Tokens generated")
        self._prompt = self._add("COUNTER", "prompt_tokens_total", "Tokens of prompts")
        self._cached = self._add("COUNTER", "cached_prompt_tokens_total", "Those that came from the prefix cache")
        self._drafts = self._add("COUNTER", "draft_tokens_total", "Draft tokens that were verified")
        self._accepted = self._add("COUNTER", "accepted_draft_tokens_total", "Those that were right")
        self._images = self._add("COUNTER", "encoded_images_total", "Images that went through the vision tower")
        self.restarts = self._add("COUNTER", "engine_restarts_total", "Restarts after a shard died")
        self._queue_time = self._add("HISTOGRAM", "queue_time_seconds", "Wait for a first step", _WAIT_BUCKETS)
        self._first_token = self._add(
            "HISTOGRAM", "time_to_first_token_seconds", "Wait for a first token", _WAIT_BUCKETS
        )
        self._per_token = self._add(
            "HISTOGRAM", "time_per_output_token_seconds", "A request's mean gap between tokens", _TOKEN_TIME_BUCKETS
        )

    def count_token(self, adapter: str) -> None:
        self._counts[self._tokens] += 1
        if adapter:
            self._counts[self._series_of(adapter).tokens] += 1

    def count_first_token(self, stream: Stream) -> None:
        self._counts[self._prompt] += len(stream.start.request.prompt)
        self._counts[self._cached] += stream.cached_tokens
        if stream.adapter:
            self._counts[self._series_of(stream.adapter).requests] += 1
        self._queue_time.observe(stream.queue_seconds)
        self._first_token.observe(stream.first_token_at - stream.arrived_at)

    def count_finished(self, stream: Stream) -> None:
        if stream.generated_tokens > 1:
            self._per_token.observe((time.monotonic() - stream.first_token_at) / (stream.generated_tokens - 1))

    def count_engine_work(self, load: Load) -> None:
        """An engine's counts begin at 0 again when it restarts."""
        last = self._last_load
        if load.draft_tokens < last.draft_tokens or load.encoded_images < last.encoded_images:
            last = Load()
        self._counts[self._images] += load.encoded_images - last.encoded_images
        self._counts[self._drafts] += load.draft_tokens - last.draft_tokens
        self._counts[self._accepted] += max(load.accepted_draft_tokens - last.accepted_draft_tokens, 0)
        self._last_load = load

    def publish_counts(self) -> None:
        for counter, count in self._counts.items():
            if count:
                counter.increment(count)
        self._counts.clear()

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
        return _family(kind, name, description).Metric(labels=self._labels, buckets=buckets)

    def _series_of(self, adapter: str) -> _AdapterSeries:
        if adapter not in self._by_adapter and len(self._by_adapter) >= _MOST_ADAPTERS:
            adapter = _OTHER_ADAPTERS
        if adapter not in self._by_adapter:
            labels = self._labels | {"adapter": adapter}
            requests, tokens = self._adapter_requests.Metric(labels=labels), self._adapter_tokens.Metric(labels=labels)
            self._by_adapter[adapter] = _AdapterSeries(requests, tokens)
        return self._by_adapter[adapter]


def _family(kind: str, name: str, description: str) -> Any:
    family = pb_utils.MetricFamily(f"trireme_{name}", description, getattr(pb_utils.MetricFamily, kind))
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(family))  # It keeps its metrics, even as the interpreter exits.
    return family
