"""Parses a GGUF file's header: its metadata, and its table of tensors.

The gguf library's reader needs the whole file on disk, and takes many seconds over a large vocabulary. That of
transformers imports torch.
"""

import math
import struct
from dataclasses import dataclass
from typing import IO, Any

from trireme.checkpoint.config import Config
from trireme.checkpoint.gguf.types import BLOCK_TYPES, FLOAT_BYTES, TYPE_NAMES, row_bytes
from trireme.config.errors import LoadError

MAGIC = b"GGUF"  # Every file begins with it.
_STRING, _ARRAY = 8, 9
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}  # For struct.
_LONGEST_READ = 1 << 28  # A damaged length is not taken at its word.


class Metadata(Config):
    """A GGUF file's key-value pairs."""

    def error(self, problem: str, key: str = "") -> LoadError:
        return LoadError(f"Cannot use {self.path}: {problem}")


@dataclass(frozen=True)
class Entry:
    """A tensor in the table."""

    name: str
    shape: tuple[int, ...]  # In torch's order, which is the reverse of the file's.
    dtype: str
    offset: int  # From the start of the file.

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * row_bytes(self.dtype, self.shape[-1])


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    entries: list[Entry]


def parse_header(file: IO[bytes], place: str) -> Header:
    """Refuses a tensor of a type that cannot be read. `place` names the file, for errors."""
    try:
        header = _Parser(file).header(place)
    except (EOFError, KeyError, TypeError, ZeroDivisionError, RecursionError):
        raise LoadError(f"{place} is truncated or damaged, within its header. Download or copy it again.") from None
    for entry in header.entries:
        if entry.dtype not in FLOAT_BYTES and entry.dtype not in BLOCK_TYPES:
            raise LoadError(
                f"{entry.name} in {place} is of type {entry.dtype}, which is not supported. Use another of the model's "
                f"GGUF files, such as Q4_K_M or Q8_0. These types are read: {', '.join([*FLOAT_BYTES, *BLOCK_TYPES])}."
            )
        block = BLOCK_TYPES.get(entry.dtype)
        if not entry.shape or 0 in entry.shape or (block and entry.shape[-1] % block.size):
            raise LoadError(
                f"{entry.name} in {place} cannot be {entry.dtype} with shape {list(entry.shape)}. "
                "Download or convert the file again."
            )
    return header


class _Parser:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def header(self, place: str) -> Header:
        if self._read(len(MAGIC)) != MAGIC:
            raise LoadError(f"{place} is not a GGUF file: it does not begin with GGUF. Download or copy it again.")
        if (version := self._number("I")) not in (2, 3):
            kind = f"of version {version}" if version < 1 << 16 else "big-endian"
            raise LoadError(f"{place} is {kind}. Convert the model again, with a recent llama.cpp.")
        tensor_count, key_count = self._numbers("Q", 2)
        metadata = {self._string(): self._value(self._number("I")) for _ in range(key_count)}
        table = [self._table_row() for _ in range(tensor_count)]
        end = self._file.tell()
        data_start = end + -end % metadata.get("general.alignment", 32)
        entries = [Entry(name, shape, dtype, data_start + offset) for name, shape, dtype, offset in table]
        return Header(metadata, entries)

    def _table_row(self) -> tuple[str, tuple[int, ...], str, int]:
        name = self._string()
        shape = tuple(reversed(self._numbers("Q", self._number("I"))))
        number = self._number("I")
        return name, shape, TYPE_NAMES.get(number, f"number {number}"), self._number("Q")

    def _value(self, kind: int) -> Any:
        if kind == _STRING:
            return self._string()
        if kind != _ARRAY:
            return self._number(_NUMBERS[kind])
        kind, count = self._number("I"), self._number("Q")
        if kind in _NUMBERS:
            return self._numbers(_NUMBERS[kind], count)
        return [self._value(kind) for _ in range(count)]

    def _string(self) -> str:
        return self._read(int.from_bytes(self._read(8), "little")).decode(errors="replace")

    def _number(self, code: str) -> Any:
        return self._numbers(code, 1)[0]

    def _numbers(self, code: str, count: int) -> list[Any]:
        data = self._read(count * struct.calcsize(f"<{code}"))
        return list(struct.unpack(f"<{count}{code}", data))

    def _read(self, size: int) -> bytes:
        if size > _LONGEST_READ or len(data := self._file.read(size)) < size:
            raise EOFError
        return data
