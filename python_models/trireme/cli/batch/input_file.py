"""Reads a batch's input file, a line at a time."""

import codecs
import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from trireme.config.errors import LoadError

URLS = ("/v1/chat/completions", "/v1/completions", "/v1/responses")
_EXAMPLE = '{"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": {"prompt": "Hi"}}'


@dataclass(frozen=True)
class Line:
    """A line that is not blank."""

    number: int  # From 1, as an editor counts.
    text: bytes  # Without a BOM, and without white space at its ends.

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.text).hexdigest()[:16]


@dataclass(frozen=True)
class LineRequest:
    line: Line
    custom_id: str
    url: str
    body: bytes  # As it was written, so that the gateway alone judges it.
    choices: int  # How many of the server's --max-concurrent-requests it takes.


@dataclass(frozen=True)
class BadLine:
    line: Line
    custom_id: str | None
    code: str
    message: str


class _Envelope(msgspec.Struct):
    custom_id: Any = None
    method: Any = "POST"
    url: Any = None
    body: msgspec.Raw = msgspec.Raw()


class _Body(msgspec.Struct):
    """The fields that decide whether and when a body is sent."""

    stream: Any = None
    n: Any = None
    best_of: Any = None
    prompt: Any = None


def read_lines(path: Path) -> Iterator[Line]:
    try:
        if path.exists() and not path.is_file():
            raise LoadError(f"--input-file {path} is not a regular file. It is read twice, so save it to one.")
        with path.open("rb") as file:
            if file.peek().startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                raise LoadError(f"--input-file {path} is in UTF-16. Save it as UTF-8.")
            for number, text in enumerate(file, 1):
                # Files that were joined have a BOM in the middle.
                if text := text.removeprefix(codecs.BOM_UTF8).strip():
                    yield Line(number, text)
    except OSError as error:
        raise LoadError(f"Cannot read --input-file {path} ({error.strerror}). Give a local file.") from None


def read_requests(path: Path, taken: Mapping[str, int]) -> Iterator[LineRequest | BadLine]:
    """`taken` has the line's number for each custom_id that has a result already."""
    first_lines = dict(taken)
    for line in read_lines(path):
        yield _parse(line, first_lines)


def _parse(line: Line, first_lines: dict[str, int]) -> LineRequest | BadLine:
    """`first_lines` has the number of the line that owns each custom_id so far, and gains this line's."""
    try:
        envelope = msgspec.json.decode(line.text.decode(), type=_Envelope)
    except UnicodeDecodeError as error:
        return BadLine(line, None, "invalid_utf8", f"Byte {error.start + 1} is not UTF-8. Save the file as UTF-8.")
    except (msgspec.DecodeError, RecursionError) as error:
        return BadLine(line, None, "invalid_json_line", f"{error}. Write one JSON object a line: {_EXAMPLE}")
    custom_id = envelope.custom_id
    if not isinstance(custom_id, str) or not custom_id:
        return BadLine(line, None, "missing_custom_id", "custom_id is missing or no string. Give each line its own.")
    if (first := first_lines.setdefault(custom_id, line.number)) != line.number:
        # The error does not take the custom_id, or it would hide the first line's answer from a reader.
        message = f"Line {first} already has the custom_id {custom_id[:100]!r}. Give each line its own."
        return BadLine(line, None, "duplicate_custom_id", message)
    if envelope.method not in ("POST", "post"):
        return BadLine(line, custom_id, "invalid_method", "method must be POST.")
    if envelope.url not in URLS:
        message = f"url cannot be {envelope.url!r:.100}. Use one of: {', '.join(URLS)}."
        return BadLine(line, custom_id, "invalid_url", message)
    try:
        body = msgspec.json.decode(envelope.body or b"null", type=_Body)
    except (msgspec.DecodeError, RecursionError) as error:
        return BadLine(line, custom_id, "invalid_body", f"body must be the request, as a JSON object. {error}.")
    if body.stream not in (None, False):
        return BadLine(line, custom_id, "invalid_body", "A batch cannot stream. Leave stream out, or set it to false.")
    return LineRequest(line, custom_id, envelope.url, bytes(envelope.body), _choices(body))


def _choices(body: _Body) -> int:
    samples = body.best_of or body.n
    has_several_prompts = isinstance(body.prompt, list) and body.prompt and not isinstance(body.prompt[0], int)
    prompts = len(body.prompt) if has_several_prompts else 1
    return prompts * (max(samples, 1) if isinstance(samples, int) else 1)
