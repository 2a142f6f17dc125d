"""Asks transformers what each family's config means by a key that is absent. It runs in a child process."""

import dataclasses
import sys
from pathlib import Path
from typing import Any

from trireme.checkpoint.ask_transformers import answer

_UNUSUAL_THETA = 1234.5
_SECTIONS = ("attn_config", "ffn_config")  # Objects within a config that have defaults of their own.


def defaults(_: Path, *model_types: str) -> dict[str, dict[str, object]]:
    """For each family: its defaults, and the aliases of its keys."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]  # transformers starts seconds sooner without it.
    from transformers import CONFIG_MAPPING

    result: dict[str, dict[str, object]] = {}
    for model_type in filter(CONFIG_MAPPING.__contains__, model_types):
        config_class = CONFIG_MAPPING[model_type]
        values = _field_defaults(config_class) | _rope_defaults(config_class) | _text_defaults(config_class)
        values |= _vision_defaults(config_class)
        values |= {key: _field_defaults(inner) for key, inner in config_class.sub_configs.items() if key in _SECTIONS}
        result[model_type] = {"defaults": _plain(values), "aliases": config_class.attribute_map}
    return result


def _field_defaults(config_class: Any) -> dict[str, object]:
    """The declared defaults, and not an instance's values: those include what is derived from other defaults."""
    return _plain({field.name: _declared(field) for field in dataclasses.fields(config_class)})


def _plain(values: dict[str, object]) -> dict[str, object]:
    return {key: value for key, value in values.items() if isinstance(value, (int, float, str, list, tuple, dict))}


def _declared(field: dataclasses.Field[Any]) -> object:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def _rope_defaults(config_class: Any) -> dict[str, object]:
    """These have no field. rope_parameters has a default only if the family scales its rope unless told otherwise."""
    rope = getattr(config_class(), "rope_parameters", None) or {}
    values = {key: rope.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    values["default_theta"] = getattr(config_class, "default_theta", None)  # For a rope of each kind of layer.
    values["ropes_by_layer_type"] = rope if "full_attention" in rope else None
    if rope.get("rope_type", "default") == "default":
        return values
    if config_class(rope_theta=_UNUSUAL_THETA).rope_parameters["rope_theta"] == _UNUSUAL_THETA:
        # A config's own rope_theta counts, so the default's must not hide it.
        return values | {"rope_parameters": {key: value for key, value in rope.items() if key != "rope_theta"}}
    return values | {"rope_parameters": rope, "rope_theta": config_class.default_theta}


def _text_defaults(config_class: Any) -> dict[str, object]:
    """For a multimodal model: its default text_config, and whether it ignores the model_type in another."""
    if not (text := config_class.sub_configs_defaults.get("text_config")):
        return {}
    return {
        "text_config": text.init_kwargs | {"model_type": text.model_type},
        "text_model_is_fixed": text.config_class.__name__ != "AutoConfig",
    }


def _vision_defaults(config_class: Any) -> dict[str, object]:
    """For a model with a vision tower: its default vision_config, and what any vision_config's absent keys mean."""
    if not (tower := getattr(config_class(), "vision_config", None)):
        return {}
    return {"vision_config": _plain(tower.to_dict()), "vision_class": _field_defaults(type(tower))}


if __name__ == "__main__":
    answer(defaults)
