"""How an image is written in a prompt."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ImageLayout:
    """What takes the place of an image's placeholder. It depends only on the image's size."""

    pieces: list[int | str]  # Tokens that the config gives by their ids, and text.
    columns: int = 1  # See PromptImage.


@dataclass(frozen=True)
class ImageMarks:
    """How a prompt says where an image is, before that is laid out."""

    placeholder: str
    framed: str  # The same, with any tokens that the chat template writes around it.
