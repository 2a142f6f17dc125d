"""What can be said of a decoder that is not native, from its config. transformers runs it, so it is asked."""

from dataclasses import dataclass, replace
from pathlib import Path

from trireme.checkpoint.ask_transformers import cached_answer
from trireme.checkpoint.config import Config
from trireme.kvcache.specs import CacheSpec, PagedKV
from trireme.models.spec import ModelSpec

USE_ANOTHER = "Use a model of a supported architecture."


@dataclass(frozen=True, kw_only=True)
class FallbackSpec(ModelSpec):
    """transformers finds the weights, and what it misses or leaves unused is refused while loading."""

    estimated_cache: tuple[PagedKV, ...]  # Only running the model tells the true one. It may be empty.
    foreign_setting: str = ""  # If the family is native: the setting that its blocks cannot express.

    @property
    def cache_specs(self) -> list[CacheSpec]:
        return list(self.estimated_cache)

    @property
    def max_shards(self) -> int:
        return 1

    @property
    def shard_limit(self) -> str:
        return f"shard, as transformers runs it{_because_of(self.foreign_setting)}"

    def name_in_errors(self, folder: Path) -> str:
        return _name_in_errors(self.family, folder, self.foreign_setting)


def ask_transformers(config: Config, trust_remote_code: bool, foreign_setting: str = "") -> FallbackSpec:
    family = config.get("model_type", str)
    folder = config.path.parent
    path = cached_answer(
        "trireme.models.fallback.describe",
        [config.path, *(sorted(folder.glob("*.py")) if trust_remote_code else ())],
        [family, str(trust_remote_code)],
        doing=f"Asking transformers about {family}",
        failure=f"Cannot serve {_name_in_errors(family, folder, foreign_setting)}: {{}}",
    )
    return replace(read_description(family, Config.read(path)), foreign_setting=foreign_setting)


def read_description(family: str, description: Config) -> FallbackSpec:
    """Reads the file that describe.py wrote."""
    context = description.size("context")
    return FallbackSpec(
        family=family,
        vocab_size=description.size("vocab_size"),
        context=context,
        firm_context=f"transformers' {family} is served for up to {context} tokens",
        estimated_cache=tuple(PagedKV(*layer) for layer in description.get("layers", list[list[int]])),
    )


def _name_in_errors(family: str, folder: Path, foreign_setting: str) -> str:
    left_to_transformers = f", left to transformers{_because_of(foreign_setting)}" if foreign_setting else ""
    return f"the {family} model in {folder}{left_to_transformers}"


def _because_of(foreign_setting: str) -> str:
    return f" because of {foreign_setting}" if foreign_setting else ""
