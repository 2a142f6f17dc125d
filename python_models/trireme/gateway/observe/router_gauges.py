"""The gauges by which Kubernetes' Gateway API Inference Extension and llm-d choose a replica.

They have vLLM's names, which both read unless they are configured otherwise.
"""

import time
from collections.abc import Iterator, Mapping

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from trireme.config.callers import Status
from trireme.gateway.catalog import Names, Served

_UNBOUNDED_ADAPTERS = 1000  # Any of those that are loaded may share a batch, and `max_lora` has to be a number.


class RouterGauges(Collector):
    def __init__(self, statuses: Mapping[str, Status]) -> None:
        """`statuses` are by ensemble."""
        names = Names(statuses)
        self._statuses = {names.listed(Served(ensemble)): status for ensemble, status in statuses.items()}

    def collect(self) -> Iterator[GaugeMetricFamily]:
        running = _gauge("num_requests_running", "Requests that hold cache and get tokens")
        waiting = _gauge("num_requests_waiting", "Requests queued or preempted")
        usage = _gauge("kv_cache_usage_perc", "Share of the KV cache held by live requests, from 0 to 1")
        cache = _gauge("cache_config_info", "The KV cache's size, in the labels", "block_size", "num_gpu_blocks")
        adapters = _gauge(
            "lora_requests_info",
            "The adapters in use, in the labels. The value is the time",
            *("max_lora", "running_lora_adapters", "waiting_lora_adapters"),
        )
        for model, status in self._statuses.items():
            limits = status.limits
            running.add_metric([model], status.running)
            waiting.add_metric([model], status.waiting)
            usage.add_metric([model], status.cache_usage)
            cache.add_metric([model, str(limits.block_size), str(limits.cache_blocks)], 1)
            most = _UNBOUNDED_ADAPTERS if status.allows_adapter_updates else len(limits.adapters)
            in_use = ",".join(status.running_adapters), ",".join(status.waiting_adapters)
            adapters.add_metric([model, str(most), *in_use], time.time())
        yield from (running, waiting, usage, cache, adapters)


def _gauge(name: str, description: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"vllm:{name}", description, labels=["model_name", *labels])
