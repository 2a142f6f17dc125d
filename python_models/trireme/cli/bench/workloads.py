"""The workloads, and what is measured on each."""

import logging
import random
from dataclasses import dataclass

from trireme.config.request import Limits

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Workload:
    name: str
    purpose: str
    clients: int
    requests: int
    prompt_tokens: int
    new_tokens: int
    shared_tokens: int = 0  # A prefix before each prompt, the same for all.

    def prompts(self, ids: list[int], seed: int) -> list[list[int]]:
        """Random tokens among `ids`, so that a prefix cache can reuse nothing from a run with another seed."""
        generator = random.Random(f"{self.name} {seed}")
        prefix = generator.choices(ids, k=self.shared_tokens)
        return [prefix + generator.choices(ids, k=self.prompt_tokens) for _ in range(self.requests)]

    @property
    def input_tokens(self) -> int:
        return self.shared_tokens + self.prompt_tokens

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.new_tokens


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("W1", "latency", clients=1, requests=2, prompt_tokens=128, new_tokens=128),
        Workload("W2", "throughput", clients=16, requests=32, prompt_tokens=128, new_tokens=128),
        Workload("W3", "first token", clients=1, requests=2, prompt_tokens=1024, new_tokens=1),
        Workload("W4", "shared prefix", clients=8, requests=16, prompt_tokens=32, new_tokens=32, shared_tokens=1024),
        Workload("W5", "long context", clients=1, requests=1, prompt_tokens=7000, new_tokens=128),
    )
}


def those_that_fit(workloads: list[Workload], limits: Limits) -> list[Workload]:
    """Leaves out, with a warning, each workload that the model's context is too short for."""
    fitting = []
    for workload in workloads:
        if workload.input_tokens <= limits.max_input_tokens and workload.total_tokens <= limits.max_total_tokens:
            fitting.append(workload)
            continue
        log.warning(
            "Skipping %s: it needs a prompt of %d tokens and %d in all, and the limits are %d and %d. "
            "Raise --max-input-tokens and --max-total-tokens, or serve a model with a longer context.",
            workload.name,
            workload.input_tokens,
            workload.total_tokens,
            limits.max_input_tokens,
            limits.max_total_tokens,
        )
    return fitting


@dataclass(frozen=True)
class Timing:
    """When a request's tokens arrived, in seconds after it was sent, and how many there were."""

    first_token: float
    last_token: float
    tokens: int
