"""The four workloads, and what is measured on each."""

import random
from dataclasses import dataclass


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
    def total_tokens(self) -> int:
        return self.shared_tokens + self.prompt_tokens + self.new_tokens


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("W1", "latency", clients=1, requests=2, prompt_tokens=128, new_tokens=128),
        Workload("W2", "throughput", clients=16, requests=32, prompt_tokens=128, new_tokens=128),
        Workload("W3", "first token", clients=1, requests=2, prompt_tokens=1024, new_tokens=1),
        Workload("W4", "shared prefix", clients=8, requests=16, prompt_tokens=32, new_tokens=32, shared_tokens=1024),
    )
}


@dataclass(frozen=True)
class Timing:
    """When a request's tokens arrived, in seconds after it was sent, and how many there were."""

    first_token: float
    last_token: float
    tokens: int
