"""Gives a prompt's images their tokens: checks the files, expands the placeholders, and finds the tokens again."""

import hashlib
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby

from trireme.config import limits
from trireme.config.errors import RequestError
from trireme.config.images import IMAGE_MARK, PromptImage, Run, parse_images
from trireme.text.control_tokens import Prompt
from trireme.text.images.layout import ImageLayout, ImageMarks

_REMEMBERED_SIZES = 4096
_LARGE_PIXELS = 1 << 24


@dataclass(frozen=True)
class ImageTokens:
    """The ids that a model's config gives. See VisionSpec."""

    image: int
    placeholder: int
    frame: tuple[int, int] | None


@dataclass(frozen=True)
class LaidOutImage:
    data: bytes
    text: str  # What its placeholder becomes.
    tokens: int  # How many of those take the tower's rows.
    columns: int


class ImagePrompts:
    """Threads may share it."""

    def __init__(
        self, tokens: ImageTokens, spell: Callable[[int], str | None], layout_of: Callable[[int, int], ImageLayout]
    ) -> None:
        """`spell` gives an added token's text, and `layout_of` takes an image's width and height."""
        self._tokens = tokens
        self._spell = spell
        self._layout_of = layout_of
        self._sizes: dict[bytes, tuple[int, int]] = {}  # By digest, as a chat sends its images again with each turn.
        # They bound the memory. A decoder takes up to 16 bytes for each pixel.
        self._small_decoders = threading.Semaphore(4)
        self._large_decoders = threading.Semaphore(1)

    @cached_property
    def marks(self) -> ImageMarks:
        placeholder = self._text_of(self._tokens.placeholder)
        before, after = map(self._text_of, self._tokens.frame or ("", ""))
        return ImageMarks(placeholder, before + placeholder + after)

    def placed_in(self, text: str, count: int) -> str:
        """A plain prompt with a placeholder for each of so many images. If it names no places, they go first."""
        text = text.replace(IMAGE_MARK, self.marks.framed)
        return text if self.marks.placeholder in text else self.marks.framed * count + text

    def lay_out(
        self, given: Sequence[bytes], urls: Sequence[str | None], most_tokens: int | None
    ) -> list[LaidOutImage]:
        """Takes the request's `images`, and a chat's `image_urls`. The cheapest checks come first.

        `most_tokens` is max_input_tokens, if a longer prompt would be refused.
        """
        from trireme.text.images.files import count_pixels  # Pillow is an extra.

        if urls and urls.count(None) != len(given):
            raise RequestError(
                f"messages has {urls.count(None)} image parts without a URL, and images has {len(given)}. "
                "Send one for each."
            )
        rest = iter(given)
        sources = [next(rest) if url is None else url for url in urls] or given
        files = {f"Image {number}": data for number, data in enumerate(parse_images(sources), 1)}
        pixels = {name: count_pixels(data, name) for name, data in files.items()}
        if (total := sum(pixels.values())) > limits.ALL_IMAGES_PIXELS:
            raise RequestError(
                f"A request's images may have {limits.ALL_IMAGES_PIXELS} pixels in all, not {total}. Scale them down."
            )
        sizes = [self._size(data, name, pixels[name]) for name, data in files.items()]
        images: list[LaidOutImage] = []
        for data, size in zip(files.values(), sizes, strict=True):
            images.append(self._laid_out(data, *size))
            if most_tokens is not None and (tokens := sum(image.tokens for image in images)) > most_tokens:
                raise RequestError(
                    f"The prompt's first {len(images)} images take {tokens} tokens, and max_input_tokens is "
                    f"{most_tokens}. Send fewer or smaller ones."
                )
        return images

    def expand(self, prompt: Prompt, images: Sequence[LaidOutImage]) -> Prompt:
        """Where a message only spells the placeholder, the prompt has a break in it, and it stays text."""
        placeholder = self.marks.placeholder
        first, *texts = prompt.marked().split(placeholder)
        if len(texts) != len(images):
            raise RequestError(
                f"The prompt has {len(texts)} places for images, and the request has {len(images)} images. "
                f"Write {IMAGE_MARK} or {placeholder} once for each."
            )
        expanded = first + "".join(image.text + text for image, text in zip(images, texts, strict=True))
        token = self._text_of(self._tokens.image)
        if expanded.count(token) != sum(image.tokens for image in images):
            raise RequestError(f"The prompt's own text has {token}, which only an image may write. Leave it out.")
        return replace(Prompt.unmarked(expanded), continued=prompt.continued)

    def locate(self, ids: list[int], images: Sequence[LaidOutImage]) -> tuple[list[int], tuple[PromptImage, ...]]:
        """Finds the images' tokens. `ids` may have been truncated, and an image that lost any loses them all."""
        places = [place for place, id in enumerate(ids) if id == self._tokens.image]
        whole = list(images)
        while sum(image.tokens for image in whole) > len(places):
            del whole[0]
        if remains := len(places) - sum(image.tokens for image in whole):
            return self.locate(ids[: places[0]] + ids[places[remains - 1] + 1 :], whole)
        located = []
        for image in whole:
            own, places = places[: image.tokens], places[image.tokens :]
            located.append(PromptImage(image.data, _runs(own), image.columns))
        return ids, tuple(located)

    def _size(self, data: bytes, name: str, pixels: int) -> tuple[int, int]:
        from trireme.text.images.files import verified_size

        digest = hashlib.sha256(data).digest()
        if size := self._sizes.get(digest):
            return size
        with self._large_decoders if pixels > _LARGE_PIXELS else self._small_decoders:
            size = verified_size(data, name)
        if len(self._sizes) >= _REMEMBERED_SIZES:
            self._sizes.clear()
        self._sizes[digest] = size
        return size

    def _laid_out(self, data: bytes, width: int, height: int) -> LaidOutImage:
        layout = self._layout_of(width, height)
        tokens = layout.pieces.count(self._tokens.image)
        return LaidOutImage(data, "".join(map(self._text_of, layout.pieces)), tokens, layout.columns)

    def _text_of(self, piece: int | str) -> str:
        if (text := piece if isinstance(piece, str) else self._spell(piece)) is None:
            raise RequestError(
                f"The model's config writes images with token {piece}, which is not among its tokenizer's added "
                "tokens. Serve it with the tokenizer that it was trained with."
            )
        return text


def _runs(places: list[int]) -> tuple[Run, ...]:
    groups = ([place for _, place in run] for _, run in groupby(enumerate(places), lambda pair: pair[1] - pair[0]))
    return tuple(Run(group[0], group[-1] + 1) for group in groups)
