"""Image files as people send them, and those that are refused."""

import base64
import io
import struct
import zlib
from urllib.parse import quote

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from tests.support.vision import data_url, encoded, picture, png, png_of_size
from trireme.config import limits
from trireme.config.errors import RequestError
from trireme.config.images import parse_images
from trireme.text.images.files import as_png, count_pixels, decode, verified_size

PICTURE = picture(64, 48)
GREY = PICTURE.convert("L")


def distance(image, other):
    assert (image.mode, image.size) == ("RGB", other.size)
    return np.abs(np.asarray(image, float) - np.asarray(other.convert("RGB"), float)).mean()


@pytest.mark.parametrize(
    ("data", "expected", "tolerance"),
    [
        (encoded(PICTURE), PICTURE, 0),
        (encoded(PICTURE, "WEBP", lossless=True), PICTURE, 0),
        (encoded(PICTURE, "JPEG", quality=95), PICTURE, 5),
        (encoded(PICTURE, "JPEG", quality=95, progressive=True), PICTURE, 5),
        (encoded(PICTURE, "MPO", quality=95, save_all=True, append_images=[picture(seed=1)]), PICTURE, 5),
        (encoded(PICTURE.convert("CMYK"), "JPEG", quality=95), PICTURE, 5),
        (encoded(PICTURE, "GIF", save_all=True, append_images=[picture(64, 48, 1)]), PICTURE, 8),
        (encoded(PICTURE.convert("RGBA")), PICTURE, 0),
        (encoded(GREY), GREY, 0),
        (encoded(GREY.convert("LA")), GREY, 0),
        (encoded(GREY.convert("1")), GREY.convert("1"), 0),
        (encoded(Image.fromarray(np.asarray(GREY, np.uint16) * 257)), GREY, 0),
        (encoded(PICTURE) + b"what a phone appends", PICTURE, 0),
    ],
    ids=range(13),
)
def test_each_format_and_mode_gives_the_picture(data, expected, tolerance):
    assert distance(decode(data, "It"), expected) <= tolerance
    assert verified_size(data, "It") == expected.size


@pytest.mark.parametrize("format", ["PNG", "WEBP", "GIF"])
def test_what_is_transparent_is_white(format):
    ink = Image.new("RGBA", (20, 10), (0, 0, 0, 0))
    ink.paste((0, 0, 0, 255), (0, 0, 10, 10))
    image = decode(encoded(ink, format, lossless=True), "It")
    assert (image.getpixel((2, 5)), image.getpixel((17, 5))) == ((0, 0, 0), (255, 255, 255))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(10))
def test_a_phone_s_rotation_is_applied(format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encoded(PICTURE, format, exif=exif)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert distance(decode(data, "It"), upright) == 0
    assert distance(decode(as_png(Image.open(io.BytesIO(data))), "It"), upright) == 0
    assert verified_size(data, "It") == upright.size


def test_broken_exif_is_ignored():
    assert distance(decode(encoded(PICTURE, exif=b"Exif\0\0nonsense"), "It"), PICTURE) == 0


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF"])
@pytest.mark.parametrize("share", [0.3, 0.9])
def test_a_truncated_file_is_refused(format, share):
    data = encoded(picture(300, 200), format)
    with pytest.raises(RequestError, match=r"^It is damaged or cut short .* Send the whole file"):
        verified_size(data[: int(len(data) * share)], "It")


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "not a PNG, JPEG, WebP or GIF"),
        (b"<svg xmlns='http://www.w3.org/2000/svg'/>", "not a PNG"),
        (encoded(PICTURE, "TIFF"), "not a PNG"),
        (png_of_size(40_000, 25_000), "too many pixels"),
        (png_of_size(9000, 9000), "9000 x 9000 pixels, and may have 67108864"),
        (png_of_size(1, 201), "one side may be 200 times the other"),
    ],
    ids=range(6),
)
def test_the_header_alone_refuses(data, words):
    with pytest.raises(RequestError, match=words):
        count_pixels(data, "It")


@given(st.sampled_from(["PNG", "JPEG", "WEBP", "GIF"]), st.lists(st.tuples(st.integers(0, 900), st.binary(max_size=3))))
def test_a_damaged_file_is_refused_or_is_decoded_at_the_size_that_was_verified(format, damage):
    data = bytearray(encoded(picture(20, 12), format))
    for place, noise in damage[:3]:
        data[place % len(data) : place % len(data) + 1] = noise
    try:
        if count_pixels(bytes(data), "It") > 10**6:
            return
        size = verified_size(bytes(data), "It")
    except RequestError:
        return
    assert decode(bytes(data), "It").size == size


def test_a_png_whose_text_would_expand_to_gigabytes_is_refused():
    body = b"zTXtk\0\0" + zlib.compress(bytes(1 << 26))
    chunk = struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))
    with pytest.raises(RequestError, match="damaged"):
        verified_size(png()[:33] + chunk + png()[33:], "It")


def test_data_urls_as_people_write_them():
    data = png() + b"\xff\xfe"
    digits = base64.b64encode(data).decode()
    urls = [
        data_url(data),
        data_url(data, "image/jpeg"),
        data_url(data, "image/png;charset=utf-8").encode(),
        f" DATA:;BASE64,{digits}\n",
        f"data:image/png;base64,{base64.encodebytes(data).decode()}",
        f"data:image/png;base64,{base64.urlsafe_b64encode(data).decode().rstrip('=')}",
        f"data:image/png;base64,{quote(digits, safe='')}",
    ]
    assert parse_images([data, *urls]) == (data,) * 8


@pytest.mark.parametrize(
    ("images", "words"),
    [
        (["/etc/hostname"], "Paths are not read"),
        ([b"file:///etc/hostname"], "Paths are not read"),
        ([png(), "https://example.com/a.png"], "Image 2 .* only the gateway fetches"),
        (["data:image/png,abc"], "without ;base64"),
        (["data:image/png;base64,b'iVBOR'"], "not valid Base64"),
        (["data:audio/wav;base64,AAAA"], "is audio"),
        (["data:video/mp4;base64,AAAA"], "is video"),
        ([7], "not int"),
        ([b"x"] * (limits.IMAGES + 1), "100 images, not 101"),
        ([bytes(limits.IMAGE_BYTES + 1)], "Scale it down"),
        ([bytes(limits.IMAGE_BYTES)] * 2, "bytes in all"),
    ],
    ids=range(11),
)
def test_what_is_no_file_or_too_much_is_refused(images, words):
    with pytest.raises(RequestError, match=words):
        parse_images(images)
