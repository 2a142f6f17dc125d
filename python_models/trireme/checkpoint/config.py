"""A checkpoint's JSON settings, read with their types checked."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import msgspec

from trireme.errors import LoadError

_REQUIRED: Any = object()


def read_json(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())
    except OSError as error:
        raise LoadError(f"Cannot read {path}: {error.strerror}. Is this a Hugging Face checkpoint?") from None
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
        """The value of the first of these keys that is set. A number in quotes counts as a number."""
        keys = (keys,) if isinstance(keys, str) else keys
        for key in keys:
            if (value := self.values.get(key)) is not None:
                try:
                    return msgspec.convert(value, kind, strict=False)
                except msgspec.ValidationError as error:
                    raise self.error(f"{key} cannot be {value!r}: {error}. Fix that value.") from None
        if default is _REQUIRED:
            raise self.error(f"{keys[0]} is missing. Add it.")
        return default

    def size(self, keys: str | tuple[str, ...], default: Any = _REQUIRED) -> int:
        size: int = self.get(keys, int, default)
        if size < 1:
            raise self.error(f"{keys if isinstance(keys, str) else keys[0]} cannot be {size}. Fix that value.")
        return size

    def positive(self, key: str, default: Any = _REQUIRED) -> float:
        number: float = self.get(key, float, default)
        if not 0 < number < math.inf:
            raise self.error(f"{key} cannot be {number}. Fix that value.")
        return number

    def error(self, problem: str) -> LoadError:
        return LoadError(f"Cannot use {self.path}: {problem}")


def eos_token_ids(folder: Path) -> set[int]:
    """Those of both configs. Chat fine-tunes often name their end-of-turn token in only one."""
    ids: set[int] = set()
    for path in (folder / "config.json", folder / "generation_config.json"):
        if path.exists():
            value = Config.read(path).get("eos_token_id", int | list[int], [])
            ids.update(value if isinstance(value, list) else [value])
    return ids
