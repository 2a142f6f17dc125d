"""The images that only the LLM class takes: paths and Pillow's images.

A string is never read as a path, as a chat may come from someone else.
"""

import os
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from trireme.config.errors import RequestError
from trireme.config.images import Pixels
from trireme.text.messages import Message

_BARE_PART = {"type": "image"}


def as_files(images: Any) -> list[Any]:
    """Takes one image or a list. What is neither a path nor Pillow's stays as it is."""
    return [*map(_as_file, images if isinstance(images, list | tuple) else [images])]


def take_objects(chat: Sequence[Any], given: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Moves the images that JSON cannot hold from a chat's parts to their places among the `given` ones."""
    rest = iter(given)
    images: list[Any] = []
    chat = [_without_objects(message, rest, images) if _has_parts(message) else message for message in chat]
    return chat, [*images, *rest]


def _has_parts(message: Any) -> bool:
    return isinstance(message, dict) and isinstance(message.get("content"), list)


def _without_objects(message: Message, given: Iterator[Any], images: list[Any]) -> Message:
    parts = []
    for part in message["content"]:
        if part == _BARE_PART:
            images += islice(given, 1)
        elif isinstance(part, dict) and not isinstance(part.get("image", ""), str | None):
            images.append(_as_file(part["image"]))
            part = _BARE_PART
        parts.append(part)
    return message | {"content": parts}


def _as_file(image: Any) -> Any:
    if isinstance(image, os.PathLike):
        try:
            return Path(image).read_bytes()
        except OSError as error:
            raise RequestError(f"Cannot read the image {image}: {error.strerror}.") from None
    if hasattr(image, "getexif"):
        from trireme.text.images.files import as_png  # Pillow is an extra.

        return Pixels(as_png(image))
    return image
