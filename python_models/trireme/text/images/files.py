"""Reads image files with Pillow, as people send them: any mode, with transparency, or turned by a phone."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from PIL import ExifTags, Image, UnidentifiedImageError

from trireme.config import limits
from trireme.config.errors import RequestError

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")  # No other decoder ever sees a client's bytes.
# By EXIF's orientation. ImageOps.exif_transpose also rewrites the other tags, and fails on many cameras' own.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)


class Size(NamedTuple):
    width: int
    height: int


def count_pixels(data: bytes, name: str) -> int:
    """Reads only the header. Like the functions below, it raises RequestError, which calls the image `name`."""
    with _opened(data, name) as image:
        return image.width * image.height


def verified_size(data: bytes, name: str) -> Size:
    """The size of what `decode` gives. It reads the whole file, to refuse a damaged one."""
    with _opened(data, name) as image:
        width, height = image.size
        image.draft(None, (1, 1))  # A JPEG is then decoded at an eighth of its size.
        image.load()
        return Size(height, width) if _orientation(image) in _SIDEWAYS else Size(width, height)


def decode(data: bytes, name: str) -> Image.Image:
    """The image in RGB, upright, and on white where it is transparent. Of an animation, the first frame."""
    with _opened(data, name) as image:
        image.load()
        return _upright_rgb(image)


def as_png(image: Image.Image) -> bytes:
    """A file that `decode` reads as it would have read this image's own."""
    file = io.BytesIO()
    _upright_rgb(image).save(file, "PNG", compress_level=1)
    return file.getvalue()


def _upright_rgb(image: Image.Image) -> Image.Image:
    turn = _TURNS.get(_orientation(image))
    colours = _in_rgb(image)
    return colours if turn is None else colours.transpose(turn)


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "I;16":  # convert() would clip 16-bit grey at 255, and leave it nearly all white.
        return image.point(lambda value: value / 257 + 0.5).convert("RGB")
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    return image.convert("RGB")


def _orientation(image: Image.Image) -> int:
    with suppress(Exception):  # Viewers too show an image whose EXIF is broken as it is stored.
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    return 1


@contextmanager
def _opened(data: bytes, name: str) -> Iterator[Image.Image]:
    too_large = f"and may have {limits.IMAGE_PIXELS}. Scale it down."
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            if image.width * image.height > limits.IMAGE_PIXELS:
                raise RequestError(f"{name} has {image.width} x {image.height} pixels, {too_large}")
            if max(image.size) > limits.IMAGE_ASPECT_RATIO * min(image.size):
                raise RequestError(
                    f"{name} has {image.width} x {image.height} pixels, and one side may be "
                    f"{limits.IMAGE_ASPECT_RATIO} times the other. Cut it into parts."
                )
            yield image
    except RequestError:
        raise
    except Image.DecompressionBombError:
        raise RequestError(f"{name} has too many pixels, {too_large}") from None
    except UnidentifiedImageError:
        raise RequestError(f"{name} is not a PNG, JPEG, WebP or GIF file. Convert it to one of these.") from None
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise RequestError(f"{name} is damaged or cut short ({str(error)[:100]}). Send the whole file.") from None
