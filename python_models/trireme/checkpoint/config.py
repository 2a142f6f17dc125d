"""A checkpoint's JSON settings, read with their types checked."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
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
    except ValueError as error:
        raise LoadError(f"{path} is not valid JSON: {error}. Fix the file or download it again.") from None
    if not isinstance(values, dict):
        raise LoadError(f"{path} must hold a JSON object. Fix the file or download it again.")
    return values


@dataclass(frozen=True)
class Config:
    values: dict[str, Any]
    path: Path

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls(read_json(path), path)

    def get(self, keys: str | tuple[str, ...], kind: Any, default: Any = _REQUIRED) -> Any:
        """The value of the first of these keys that is set and not null. A number in quotes is a number."""
        keys = (keys,) if isinstance(keys, str) else keys
        for key in keys:
            if (value := self.values.get(key)) is not None:
                try:
                    return coerce(value.strip() if isinstance(value, str) else value, kind)
                except ValueError as error:
                    raise self.error(f"{key} cannot be {value!r}: {error}. Fix that value.", key) from None
        if default is _REQUIRED:
            raise self.error(f"{keys[0]} is missing. Add it.")
        return default

    def nullable(self, key: str, kind: Any, default: Any) -> Any:
        """For a setting that null turns off, and that has another default when absent."""
        return self.get(key, kind, None if key in self.values else default)

    def size(self, keys: str | tuple[str, ...], default: Any = _REQUIRED) -> int:
        return int(self._above_zero(keys, int, default))

    def positive(self, key: str, default: Any = _REQUIRED) -> float:
        return self._above_zero(key, float, default)

    def choice(self, key: str, choices: Mapping[str, _Choice], default: str) -> _Choice:
        name = self.get(key, str, default)
        if name not in choices:
            raise self.error(f"{key} {name} is not supported. These are: {', '.join(choices)}.", key)
        return choices[name]

    def refuse(self, *keys: str) -> None:
        """For settings that would change the output, and that we do not implement."""
        for key in keys:
            if self.values.get(key) not in (None, False, "false"):
                raise self.error(f"{key} is set, and is not supported. Use a checkpoint without it.", key)

    def error(self, problem: str, key: str = "") -> LoadError:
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
    ids: set[int] = set()
    for path in (folder / "config.json", folder / "generation_config.json"):
        if path.exists() or path.is_symlink():
            value = Config.read(path).get("eos_token_id", int | list[int], [])
            ids.update(value if isinstance(value, list) else [value])
    return ids
