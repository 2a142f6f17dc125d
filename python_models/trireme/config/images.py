"""A request's images: the limits on their files, data URLs, and their places in a tokenized prompt."""

import base64
import binascii
import hashlib
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import unquote_to_bytes

from trireme.config import limits
from trireme.config.errors import RequestError

# Stands for the next image in `text_input`, whichever token the model has for that. It is Markdown's, with no URL.
IMAGE_MARK = "![]()"
TEXT_ONLY = "This model takes only text. Leave the images out, or serve a vision model."
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


class Pixels(bytes):
    """A file that the LLM class made of an image in memory. It never enters Triton, so only its pixels are limited."""


class Run(NamedTuple):
    """Consecutive tokens of a prompt whose embeddings come from an image."""

    start: int
    stop: int


@dataclass(frozen=True)
class PromptImage:
    """An image in a tokenized prompt. It stays encoded until the engine needs it."""

    data: bytes
    runs: tuple[Run, ...]  # They take the tower's rows in order. Between them may be tokens that mark tiles or lines.
    columns: int = 1  # Tokens in each line of the image, for a rope with several axes.

    @cached_property
    def digest(self) -> bytes:
        """Names its features, wherever it stands in a prompt."""
        return hashlib.sha256(self.data).digest() + self.tokens.to_bytes(8)

    @cached_property
    def tokens(self) -> int:
        return sum(run.stop - run.start for run in self.runs)

    @property
    def start(self) -> int:
        return self.runs[0].start

    @property
    def stop(self) -> int:
        return self.runs[-1].stop


def parse_images(values: Collection[Any]) -> tuple[bytes, ...]:
    """Takes files' bytes and data URLs, and checks their number and their sizes."""
    if len(values) > limits.IMAGES:
        raise RequestError(f"A request may have {limits.IMAGES} images, not {len(values)}. Send fewer.")
    images = tuple(_file_of(value, number) for number, value in enumerate(values, 1))
    if (size := sum(len(image) for image in images if not isinstance(image, Pixels))) > limits.ALL_IMAGES_BYTES:
        raise RequestError(
            f"A request's images may have {limits.ALL_IMAGES_BYTES} bytes in all, not {size}. Send fewer or smaller."
        )
    return images


def is_data_url(url: str | bytes) -> bool:
    return url[:64].lstrip()[:5].lower() in ("data:", b"data:")


def _file_of(value: Any, number: int) -> bytes:
    if isinstance(value, Pixels):
        return value
    if not isinstance(value, str | bytes):
        raise RequestError(f"Image {number} must be a file's bytes or a data URL, not {type(value).__name__}.")
    if is_data_url(value):
        value = _from_data_url(value.encode(errors="replace") if isinstance(value, str) else value, number)
    elif isinstance(value, str) or value.startswith((b"http://", b"https://", b"file:", b"/")):
        raise RequestError(
            f"Image {number} is neither a file's bytes nor a data URL, such as data:image/png;base64,iVBOR…. "
            "Paths are not read, and only the gateway fetches URLs."
        )
    if len(value) > limits.IMAGE_BYTES:
        raise RequestError(f"Image {number} has {len(value)} bytes, and may have {limits.IMAGE_BYTES}. Scale it down.")
    return bytes(value)


def _from_data_url(url: bytes, number: int) -> bytes:
    """Its media type is not believed, as clients often label every image as JPEG."""
    header, _, content = url.partition(b",")
    kind = header.strip().lower().removeprefix(b"data:").partition(b"/")[0]
    if kind in (b"audio", b"video"):
        raise RequestError(f"Image {number} is {kind.decode()}, which is not served. Send text and images.")
    if not header.rstrip().lower().endswith(b";base64"):
        raise RequestError(f"Image {number} is a data URL without ;base64 before its comma. Encode it in Base64.")
    if content.count(b"%") <= limits.JSON_VALUES:  # Each escape takes a turn of a loop in Python.
        content = unquote_to_bytes(content)
    digits = content.translate(_URL_SAFE, delete=b" \t\r\n=")
    try:
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except binascii.Error as error:
        raise RequestError(f"Image {number} is not valid Base64 ({error}). Encode the file again.") from None
