"""Turns the URLs of a request's images into their files. The `tokenizer` model decodes the pictures."""

from collections.abc import Sequence
from functools import partial

from trireme.config import limits
from trireme.config.errors import RequestError
from trireme.config.images import is_data_url, parse_images
from trireme.gateway.errors import GatewayError
from trireme.gateway.http import reading
from trireme.gateway.service import Service

_DATA_URL = "a data URL, such as data:image/png;base64,iVBOR…"


async def load_images(service: Service, urls: Sequence[str]) -> tuple[bytes, ...]:
    """In the order of `urls`. All else about them is checked before any is fetched."""
    if not urls:
        return ()
    if refusal := (await service.ensemble.cached_status()).limits.image_refusal:
        raise GatewayError("validation", refusal)
    sent = [url if is_data_url(url) else b"" for url in urls]  # An empty file keeps the numbers of the others.
    try:
        files = await reading(sum(map(len, sent)), partial(parse_images, sent))
    except RequestError as error:
        raise GatewayError("validation", str(error)) from None
    remote = {number: url for number, url in enumerate(urls, 1) if not is_data_url(url)}
    fetched = await _fetch(service, remote, room=limits.ALL_IMAGES_BYTES - sum(map(len, files))) if remote else {}
    return tuple(fetched.get(number, file) for number, file in enumerate(files, 1))


async def _fetch(service: Service, urls: dict[int, str], room: int) -> dict[int, bytes]:
    for number, url in urls.items():
        if not url[:64].lstrip().lower().startswith(("http://", "https://")):
            cause = f"Image {number} is neither a data URL nor an http(s) URL, and the server's files are never read."
            raise GatewayError("validation", f"{cause} Send {_DATA_URL}.")
    if not service.fetcher:
        cause = f"Image {min(urls)} is an http(s) URL, and this server fetches none."
        fix = f"Send {_DATA_URL}, or start the server with --allowed-media-domains HOST."
        raise GatewayError("validation", f"{cause} {fix}")
    return await service.fetcher.fetch(urls, room)
