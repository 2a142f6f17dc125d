"""What can be said of any other decoder from its config. transformers runs it, so transformers is asked."""

from dataclasses import dataclass
from typing import Any

from trireme.checkpoint.ask_transformers import cached_answer
from trireme.checkpoint.config import Config, read_json
from trireme.loader.planner import Planner
from trireme.models.spec import Spec


@dataclass(frozen=True, kw_only=True)
class FallbackSpec(Spec):
    cached_values: int  # For each token; an estimate, as only running the model tells.

    def plan(self, planner: Planner) -> None:
        """transformers finds the weights, and what it misses or leaves is refused while loading."""

    def cache_bytes(self, rank: int, ranks: int, itemsize: int) -> int:
        return self.cached_values * itemsize


def fallback(config: Config, trust_remote_code: bool) -> FallbackSpec:
    family, folder = config.get("model_type", str), config.path.parent
    inputs = [config.path, *(sorted(folder.glob("*.py")) if trust_remote_code else ())]
    path = cached_answer(
        "trireme.models.fallback.describe",
        inputs,
        [family, str(trust_remote_code)],
        doing=f"Asking transformers about {family}",
        failure=f"Cannot serve the {family} model in {folder}: {{}}",
    )
    return fallback_spec(family, read_json(path))


def fallback_spec(family: str, description: dict[str, Any]) -> FallbackSpec:
    return FallbackSpec(
        family=family,
        max_shards=1,
        shard_limit="shard, as transformers runs it",
        firm_context=f"transformers' {family} is served for up to {description['context']} tokens",
        **description,
    )
