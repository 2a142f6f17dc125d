"""Asks transformers what each family's config means by a key that is absent. It runs in a child process."""

import dataclasses
import sys
from pathlib import Path

from trireme.checkpoint.ask_transformers import answer


def defaults(_: Path, *model_types: str) -> dict[str, dict[str, object]]:
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]  # transformers starts seconds sooner without it.
    from transformers import CONFIG_MAPPING

    result: dict[str, dict[str, object]] = {}
    for model_type in filter(CONFIG_MAPPING.__contains__, model_types):
        config_class = CONFIG_MAPPING[model_type]
        # The declared defaults, and not an instance's values: those include what is derived from other defaults.
        values = {field.name: field.default for field in dataclasses.fields(config_class)}
        rope = getattr(config_class(), "rope_parameters", None) or {}
        values |= {key: rope.get(key) for key in ("rope_theta", "partial_rotary_factor")}  # They have no field.
        result[model_type] = {
            key: value for key, value in values.items() if isinstance(value, int | float | str | list)
        }
    return result


if __name__ == "__main__":
    answer(defaults)
