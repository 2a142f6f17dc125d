"""The table of native families, and the defaults of their configs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from trireme.checkpoint.ask_transformers import cached_answer
from trireme.checkpoint.config import Config
from trireme.config.errors import LoadError
from trireme.models.transformer import TransformerSpec

Reader = Callable[[Config], TransformerSpec]


class NotNative(LoadError):
    """A family raises it for a setting that the blocks cannot express. The transformers fallback is then tried.

    The message is only the setting, such as "hidden_act xielu" or "qk_layernorm".
    """


def not_native_if_set(config: Config, *keys: str) -> None:
    """Raises NotNative if one of these is anything but absent, null, false or zero."""
    for key in keys:
        if config.values.get(key, config.defaults.get(key)) not in (None, False, "false"):
            raise NotNative(key)


@dataclass(frozen=True)
class Family:
    model_type: str  # transformers' name for it.
    read: Reader


FAMILIES: dict[str, Family] = {}  # By the model_type in config.json.
EXCHANGEABLE_TOWERS = ("clip_vision_model", "siglip_vision_model", "pixtral")  # Their defaults are known too.


def family(model_type: str, *legacy_names: str) -> Callable[[Reader], Reader]:
    """Makes the decorated function the reader of every config.json with this model_type."""

    def register(read: Reader) -> Reader:
        FAMILIES.update(dict.fromkeys((model_type, *legacy_names), Family(model_type, read)))
        return read

    return register


def with_defaults(config: Config, model_type: str) -> Config:
    """The config, with the defaults of transformers' config class for the keys that it lacks.

    A key that the class knows under two names, in its attribute_map, can then be read under either.
    """
    declared = _all_defaults().get(model_type, dict, {"defaults": {}, "aliases": {}})
    values = _under_both_names(config.values, declared["aliases"])
    return replace(config, values=values, defaults=_under_both_names(declared["defaults"], declared["aliases"]))


def _under_both_names(values: dict[str, Any], aliases: dict[str, str]) -> dict[str, Any]:
    """If a config has both, the alias counts, as in transformers."""
    values = values | {key: values[alias] for alias, key in aliases.items() if alias in values}
    return values | {alias: values[key] for alias, key in aliases.items() if key in values}


@cache
def _all_defaults() -> Config:
    """For all families at once, as nearly all of the cost is in importing transformers."""
    path = cached_answer(
        "trireme.models.config_defaults",
        [],
        sorted({family.model_type for family in FAMILIES.values()}.union(EXCHANGEABLE_TOWERS)),
        doing="Asking transformers for its configs' defaults",
        failure="Cannot read the configs' defaults from transformers ({}). Reinstall it.",
    )
    return Config.read(path)
