"""A checkpoint's JSON settings, read with their types checked."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, TypeVar

from trireme.config.coerce import coerce
from trireme.config.errors import LoadError

_REQUIRED: Any = object()
_Choice = TypeVar("_Choice")


def read_json(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())
    except OSError as error:
        raise LoadError(f"Cannot read {path}: {error.strerror}. Copy or download the whole checkpoint.") from None
    except (ValueError, RecursionError) as error:
        raise LoadError(f"{path} is not valid JSON: {error}. Fix the file or download it again.") from None
    if not isinstance(values, dict):
        raise LoadError(f"{path} must hold a JSON object. Fix the file or download it again.")
    return values


@dataclass(frozen=True)
class Config:
    """One JSON object of settings. A bad or missing value raises LoadError with the file, the line and the fix."""

    values: dict[str, Any]
    path: Path
    defaults: Mapping[str, Any] = field(default_factory=dict)  # Those of transformers' config class.

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls(read_json(path), path)

    def overridden(self, **values: object) -> Self:
        return replace(self, values=self.values | values)

    def get(self, keys: str | tuple[str, ...], kind: Any, default: Any = _REQUIRED) -> Any:
        """The value of the first of these keys that is set, as a `kind`. A number in quotes is a number.

        An absent key has transformers' default. `default` is for a key that has none there, or that is null: it is
        what transformers would derive, such as as many KV heads as there are heads.
        """
        keys = (keys,) if isinstance(keys, str) else keys
        for key in keys:
            if (value := self.values.get(key)) is not None:
                try:
                    return coerce(value.strip() if isinstance(value, str) else value, kind)
                except ValueError as error:
                    raise self.error(f"{key} cannot be {value!r}: {error}. Fix that value.", key) from None
        if default is _REQUIRED or not any(key in self.values for key in keys):
            default = next((self.defaults[key] for key in keys if key in self.defaults), default)
        if default is _REQUIRED:
            raise self.error(f"{keys[0]} is missing. Add it.")
        return default

    def nullable(self, key: str, kind: Any) -> Any:
        """For a setting that null turns off. It is then None, and it has transformers' default only if absent."""
        return self.get(key, kind, None)

    def size(self, keys: str | tuple[str, ...], default: Any = _REQUIRED) -> int:
        """An integer above zero."""
        return int(self._above_zero(keys, int, default))

    def positive(self, key: str, default: Any = _REQUIRED) -> float:
        return self._above_zero(key, float, default)

    def choice(self, key: str, choices: Mapping[str, _Choice], default: str = _REQUIRED) -> _Choice:
        """What `choices` has for the key's value."""
        name = self.get(key, str, default)
        if name not in choices:
            raise self.error(f"{key} {name} is not supported. These are: {', '.join(choices)}.", key)
        return choices[name]

    def refuse(self, *keys: str) -> None:
        """Raises LoadError if one of these is set. For settings that change the output, and that we lack."""
        for key in keys:
            if self.values.get(key) not in (None, False, "false"):
                raise self.error(f"{key} is set, and is not supported. Use a checkpoint without it.", key)

    def error(self, problem: str, key: str = "") -> LoadError:
        """Names the file, and the key's line if it is on only one."""
        lines = enumerate(self.path.read_text(errors="replace").splitlines(), 1) if key else ()
        found = [number for number, line in lines if re.search(rf'"{re.escape(key)}"\s*:', line)]
        return LoadError(f"Cannot use {self.path}{f', line {found[0]}' if len(found) == 1 else ''}: {problem}")

    def _above_zero(self, keys: str | tuple[str, ...], kind: Any, default: Any) -> float:
        number: float = self.get(keys, kind, default)
        if not 0 < number < math.inf:
            key = keys if isinstance(keys, str) else next((key for key in keys if key in self.values), keys[0])
            raise self.error(f"{key} cannot be {number}. Fix that value.", key)
        return number


def eos_token_ids(folder: Path) -> set[int]:
    """Those of both configs. Chat fine-tunes often name their end-of-turn token in only one."""
    paths = (folder / "config.json", folder / "generation_config.json")
    configs = [Config.read(path) for path in paths if path.exists() or path.is_symlink()]
    # A multimodal model's text_config often has only its class's default, so it counts only if the others are silent.
    text_configs = [Config(config.get("text_config", dict, {}), config.path) for config in configs]
    return _eos_token_ids(configs) or _eos_token_ids(text_configs)


def _eos_token_ids(configs: list[Config]) -> set[int]:
    values = [config.get("eos_token_id", int | list[int], []) for config in configs]
    return {token for value in values for token in (value if isinstance(value, list) else [value])}
