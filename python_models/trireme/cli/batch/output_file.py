"""Writes a batch's output file, which is also all that a resumed run needs to know.

Each result's id holds the number and a digest of its input line. Results are only ever appended, so a kill can harm
no more than the last.
"""

import codecs
import fcntl
import os
import re
import time
from collections.abc import Mapping
from io import BufferedReader
from pathlib import Path
from typing import NoReturn, Self

import msgspec

from trireme.cli.batch.input_file import Line
from trireme.config.errors import EngineError, LoadError

_ID = re.compile(r"batch_req_(\d{1,18})_([0-9a-f]{16})")
_RESULT_START = b'{"id":"batch_req_'
_SYNC_SECONDS = 1  # About the most work that a power cut loses.


class Response(msgspec.Struct):
    status_code: int
    request_id: str
    body: msgspec.Raw


class Error(msgspec.Struct):
    code: str
    message: str
    line: int


class Result(msgspec.Struct):
    """A line of the output, in OpenAI's form."""

    id: str
    custom_id: str | None
    response: Response | None  # None if the line was never sent.
    error: Error | None

    @classmethod
    def of(cls, line: Line, custom_id: str | None, response: Response | None, error: Error | None) -> Self:
        return cls(f"batch_req_{line.number}_{line.digest}", custom_id, response, error)


class _Answer(msgspec.Struct):
    model: str = ""


class OutputFile:
    def __init__(self, path: Path, digests: Mapping[int, str]) -> None:
        """Locks the file and reads an earlier run's results. `digests` has each input line's, by its number."""
        self.path = path
        self.done: set[int] = set()  # The numbers of the input lines that have a result.
        self.errors = 0
        self.first_error: Error | None = None
        self.earlier_ids: dict[str, int] = {}  # The line of each custom_id that the earlier run has answered.
        self.earlier_models: set[str] = set()  # Those that wrote the earlier run's answers.
        self._synced_at = time.monotonic()
        try:
            if path.exists() and not path.is_file():
                raise LoadError(f"--output-file {path} is not a regular file. A run resumes from it, so name one.")
            self._file = path.open("a+b", buffering=0)
        except OSError as error:
            raise LoadError(f"Cannot write --output-file {path} ({error.strerror}). Choose another.") from None
        try:
            self._lock()
            self._resume(digests)
        except BaseException:
            self._file.close()
            raise

    def write(self, number: int, result: Result) -> None:
        self._append(msgspec.json.encode(result) + b"\n")
        self._count(number, result)

    def close(self) -> None:
        with self._file:
            os.fsync(self._file.fileno())

    def _lock(self) -> None:
        """The kernel lifts the lock when this process ends, however it ends."""
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            fix = "Wait for it, or choose another --output-file."
            raise LoadError(f"Another run is writing {self.path}. {fix}") from None
        except OSError as error:
            raise LoadError(f"Cannot lock {self.path} ({error.strerror}). Write to a local disk.") from None

    def _resume(self, digests: Mapping[int, str]) -> None:
        """Changes the file only once all of it has proved to belong to this input."""
        self._file.seek(0)
        reader = BufferedReader(self._file)
        text = b"\n"
        try:
            for place, text in enumerate(reader, 1):
                if _is_torn(text):
                    self._file.truncate(reader.tell() - len(text))
                    return
                if stripped := text.removeprefix(codecs.BOM_UTF8).strip():
                    self._adopt(place, stripped, digests)
        finally:
            reader.detach()
        if not text.endswith(b"\n"):
            self._append(b"\n")

    def _adopt(self, place: int, text: bytes, digests: Mapping[int, str]) -> None:
        try:
            result = msgspec.json.decode(text, type=Result)
            if result.response and not result.error:
                self.earlier_models.add(msgspec.json.decode(result.response.body, type=_Answer).model)
        except (ValueError, msgspec.DecodeError, RecursionError):
            result = None
        if not result or not (id := _ID.fullmatch(result.id)):
            self._refuse(place, "is not a result of trireme batch")
        number = int(id[1])
        if digests.get(number) != id[2]:
            self._refuse(place, f"belongs to another input: line {number} of this one is not what it answers")
        if number in self.done:
            self._refuse(place, f"is a second result for line {number} of the input")
        if result.custom_id:
            self.earlier_ids[result.custom_id] = number
        self._count(number, result)

    def _refuse(self, place: int, cause: str) -> NoReturn:
        raise LoadError(f"Line {place} of {self.path} {cause}. Choose another --output-file, or delete that line.")

    def _count(self, number: int, result: Result) -> None:
        self.done.add(number)
        if result.error:
            self.errors += 1
            if not self.first_error or result.error.line < self.first_error.line:
                self.first_error = result.error

    def _append(self, data: bytes) -> None:
        try:
            while data:
                data = data[self._file.write(data) :]
            if time.monotonic() - self._synced_at > _SYNC_SECONDS:
                os.fsync(self._file.fileno())
                self._synced_at = time.monotonic()
        except OSError as error:
            raise EngineError(f"Cannot write {self.path} ({error.strerror}). Make room for it.") from None


def _is_torn(text: bytes) -> bool:
    """Whether it is a last line that a kill cut short. After a power cut, its end may be zeros."""
    if text.endswith(b"\n") or not _RESULT_START.startswith(text.rstrip(b"\0")[: len(_RESULT_START)]):
        return False
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return True
    return False
