"""The gateway's Prometheus metrics. They have TGI's names, so that its dashboards keep working."""

from collections.abc import Collection

from prometheus_client import CollectorRegistry, Gauge, Histogram, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

from trireme.config.callers import Status
from trireme.gateway.errors import Kind
from trireme.gateway.events import End

_SECONDS = [0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300]
_TOKENS: list[float] = [2**power for power in range(18)]


class Metrics:
    """Counts generations. An HTTP request with several prompts or samples is several of them."""

    def __init__(self, of_all_processes: bool) -> None:
        self._registry = CollectorRegistry()
        registry: CollectorRegistry | None = self._registry
        if of_all_processes:
            MultiProcessCollector(self._registry)  # type: ignore[no-untyped-call]
            registry = None

        def count(name: str, description: str, *labels: str) -> Gauge:
            """It only rises, but a Counter would have _total added to its name."""
            return Gauge(f"tgi_request_{name}", description, labels, registry=registry, multiprocess_mode="sum")

        def level(name: str, description: str) -> Gauge:
            return Gauge(name, description, registry=registry, multiprocess_mode="mostrecent")

        def histogram(name: str, description: str, buckets: list[float]) -> Histogram:
            return Histogram(f"tgi_request_{name}", description, buckets=buckets, registry=registry)

        self._started = count("count", "Generations asked for")
        self._finished = count("success", "Generations finished")
        self._failed = count("failure", "Generations refused or failed", "err")
        for kind in ("validation", "overloaded", "unavailable", "generation"):
            self._failed.labels(kind)  # rate() would miss the failures that a series begins with.
        self._waiting = level("tgi_queue_size", "Requests waiting")
        self._running = level("tgi_batch_current_size", "Requests running")
        self._total = histogram("duration", "A request's whole time", _SECONDS)
        self._validation = histogram("validation_duration", "Its time in the tokenizer", _SECONDS)
        self._queue = histogram("queue_duration", "Its wait for a first step", _SECONDS)
        self._inference = histogram("inference_duration", "The rest of its time", _SECONDS)
        self._per_token = histogram("mean_time_per_token_duration", "That time, for each token", _SECONDS)
        self._prompt_tokens = histogram("input_length", "Tokens in its prompt", _TOKENS)
        self._generated_tokens = histogram("generated_tokens", "Tokens in its answer", _TOKENS)

    def record_started(self, count: int) -> None:
        self._started.inc(count)

    def record_failed(self, kind: Kind, count: int) -> None:
        self._failed.labels(kind).inc(count)

    def record_finished(self, end: End) -> None:
        self._finished.inc()
        self._total.observe(end.durations.total)
        self._validation.observe(end.durations.validation)
        self._queue.observe(end.durations.queue)
        self._inference.observe(end.durations.inference)
        self._per_token.observe(end.durations.inference / end.generated_tokens)
        self._prompt_tokens.observe(end.prompt_tokens)
        self._generated_tokens.observe(end.generated_tokens)

    def render(self, statuses: Collection[Status]) -> bytes:
        """Prometheus' text format. `statuses` are those of the ensembles that answer."""
        self._waiting.set(sum(status.waiting for status in statuses))
        self._running.set(sum(status.running for status in statuses))
        return generate_latest(self._registry)
