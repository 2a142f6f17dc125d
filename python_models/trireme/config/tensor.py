"""How a request's field is declared as a tensor, and the validation of a value against that."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from trireme.config import limits as size_limits
from trireme.config.errors import RequestError
from trireme.config.images import parse_images


@dataclass(frozen=True)
class _Datatype:
    python_types: tuple[type, ...]
    description: str
    largest: float = 0


_DATATYPES = {
    "STRING": _Datatype((str, bytes), "a string"),
    "BOOL": _Datatype((bool,), "true or false"),
    "INT32": _Datatype((int,), "an integer", 2**31 - 1),
    "UINT64": _Datatype((int,), "an integer", 2**64 - 1),
    "FP32": _Datatype((int, float), "a number", float(np.finfo(np.float32).max)),
}


@dataclass(frozen=True)
class Tensor:
    """How a field is declared to Triton as a tensor, and the values that it may take."""

    datatype: str  # Triton's name for it, without TYPE_.
    doc: str
    many: bool = False  # A list of values, not one.
    alias: str = ""  # Another name for the field.
    low: float | None = None  # An inclusive lower bound.
    above: float | None = None  # An exclusive lower bound.
    high: float | None = None  # An inclusive upper bound.
    choices: tuple[str, ...] = ()
    only_false: bool = False  # A BOOL that asks for something that Trireme lacks.
    most_bytes: int = size_limits.PROMPT_BYTES
    holds_images: bool = False  # Its strings are files, not text.

    def bounds(self) -> str:
        """The allowed values in words, for errors and the docs."""
        if self.only_false:
            return "false"
        if self.choices:
            return ", ".join(filter(None, self.choices))
        if self.low is not None and self.low == self.high:
            return f"{self.low}"
        limits = {"at least": self.low, "above": self.above, "at most": self.high}
        return " and ".join(f"{words} {limit}" for words, limit in limits.items() if limit is not None)


def parse_value(name: str, tensor: Tensor, value: Any) -> Any:
    """Raises RequestError, which calls the field `name`."""
    return (_parse_many if tensor.many else _parse_one)(name, tensor, value)


def _parse_many(name: str, tensor: Tensor, values: Any) -> tuple[Any, ...]:
    if not isinstance(values, list | tuple | np.ndarray):
        values = [values]
    if tensor.holds_images:
        return parse_images(values)
    if tensor.datatype == "STRING":
        return _parse_words(name, tensor, values)
    most = size_limits.PROMPT_IDS if name == "input_ids" else size_limits.WORDS
    if len(values) > most:
        raise RequestError(f"{name} may hold {most} ids, not {len(values)}.")
    if set(map(type, values)) == {int}:  # A long prompt need not be checked id by id.
        for extreme in (min(values), max(values)):
            _parse_one(name, tensor, extreme)
        return tuple(values)
    return tuple(_parse_one(name, tensor, value) for value in values)


def _parse_words(name: str, tensor: Tensor, values: Collection[Any]) -> tuple[str, ...]:
    """Drops empty strings, which TensorRT-LLM's clients send to mean none."""
    if len(values) > size_limits.WORDS:
        raise RequestError(f"{name} may hold {size_limits.WORDS} strings, not {len(values)}.")
    words = tuple(filter(None, (_parse_one(name, tensor, value) for value in values)))
    if (longest := max(map(len, words), default=0)) > size_limits.WORD_LENGTH:
        raise RequestError(f"A string in {name} may have {size_limits.WORD_LENGTH} characters, not {longest}.")
    return words


def _parse_text(name: str, tensor: Tensor, value: str | bytes) -> str:
    try:
        data = value.encode() if isinstance(value, str) else value
        if len(data) > tensor.most_bytes:
            raise RequestError(f"{name} may have {tensor.most_bytes} bytes, not {len(data)}. Shorten it.")
        text = data.decode()
    except UnicodeError as error:
        raise RequestError(f"{name} is not valid UTF-8: {error}.") from None
    if tensor.choices and text not in tensor.choices:
        raise RequestError(f"{name} must be one of {tensor.bounds()}, not {text[:50]!r}.")
    return text


def _parse_one(name: str, tensor: Tensor, value: Any) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    datatype = _DATATYPES[tensor.datatype]
    # Python's bool is an int, but true is no value for a number.
    if not isinstance(value, datatype.python_types) or isinstance(value, bool) != (tensor.datatype == "BOOL"):
        raise RequestError(f"{name} must be {datatype.description}, not {type(value).__name__}.")
    if isinstance(value, bool):
        if value and tensor.only_false:
            raise RequestError(f"{name} is not supported, and must be false. {tensor.doc}")
        return value
    if isinstance(value, str | bytes):
        return _parse_text(name, tensor, value)
    assert isinstance(value, int | float)
    if not -datatype.largest - 1 <= value <= datatype.largest:
        raise RequestError(f"{name} must be a finite {tensor.datatype}, not {value}.")
    shown = f"{value:.7g}" if isinstance(value, float) else value
    if tensor.datatype == "FP32":
        value = float(np.float32(value))  # So that the LLM class samples exactly as Triton does.
    if (
        (tensor.low is not None and value < tensor.low)
        or (tensor.above is not None and value <= tensor.above)
        or (tensor.high is not None and value > tensor.high)
    ):
        raise RequestError(f"{name} must be {tensor.bounds()}, not {shown}.")
    return value
