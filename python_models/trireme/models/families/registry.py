"""The table of native families, and the defaults of their configs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

from trireme.checkpoint.ask_transformers import cached_answer
from trireme.checkpoint.config import Config
from trireme.models.transformer import TransformerSpec

Reader = Callable[[Config], TransformerSpec]


@dataclass(frozen=True)
class Family:
    model_type: str  # transformers' name for it.
    read: Reader


FAMILIES: dict[str, Family] = {}  # By the model_type in config.json.


def family(model_type: str, *legacy_names: str) -> Callable[[Reader], Reader]:
    """Makes the decorated function the reader of every config.json with this model_type."""

    def register(read: Reader) -> Reader:
        FAMILIES.update(dict.fromkeys((model_type, *legacy_names), Family(model_type, read)))
        return read

    return register


def with_defaults(config: Config, model_type: str) -> Config:
    """The config, with the defaults of transformers' config class for the keys that it lacks."""
    return replace(config, defaults=_all_defaults().get(model_type, dict, {}))


@cache
def _all_defaults() -> Config:
    """For all families at once, as nearly all of the cost is in importing transformers."""
    path = cached_answer(
        "trireme.models.config_defaults",
        [],
        sorted({family.model_type for family in FAMILIES.values()}),
        doing="Asking transformers for its configs' defaults",
        failure="Cannot read the configs' defaults from transformers ({}). Reinstall it.",
    )
    return Config.read(path)
