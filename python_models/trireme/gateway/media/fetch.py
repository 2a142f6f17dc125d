"""Fetches images from the hosts that --allowed-media-domains lists.

A URL is parsed once, and the host that is checked is the very one that is connected to.
"""

import asyncio
from collections.abc import Collection, Mapping
from contextlib import aclosing

import httpx2

from trireme.config import limits
from trireme.gateway.errors import GatewayError

SECONDS = 10.0  # For all of a request's images.
REDIRECTS = 3  # For each.
_AT_ONCE = 8  # Connections for one request.
_HEADERS = {"user-agent": "trireme", "accept": "image/*", "accept-encoding": "identity"}
# Some hosts compress although they are asked not to. Several layers could take long to yield a single byte.
_ENCODINGS = ("", "identity", "gzip", "deflate")


class Fetcher:
    def __init__(self, hosts: Collection[str]) -> None:
        """`hosts` are in lower case and in ASCII."""
        self._hosts = frozenset(hosts)
        # Not a client, which would keep one request's cookies for the next, and log each URL.
        self._transport = httpx2.AsyncHTTPTransport()

    async def close(self) -> None:
        await self._transport.aclose()

    async def fetch(self, urls: Mapping[int, str], room: int) -> dict[int, bytes]:
        """The files, by their images' numbers. Together they may have `room` bytes."""
        downloads = _Downloads(self._transport, self._hosts, room)
        checked = {number: downloads.checked(number, url) for number, url in urls.items()}
        try:
            async with asyncio.timeout(SECONDS), asyncio.TaskGroup() as group:
                tasks = {number: group.create_task(downloads.get(number, url)) for number, url in checked.items()}
        except TimeoutError:
            cause = f"The images were not fetched within {SECONDS:g} s."
            raise GatewayError("validation", f"{cause} Try again, or send them as data URLs.") from None
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return {number: task.result() for number, task in tasks.items()}


class _Downloads:
    """Those of one request. Its errors never quote what a host has sent, which the client may have no right to see."""

    def __init__(self, transport: httpx2.AsyncHTTPTransport, hosts: frozenset[str], room: int) -> None:
        self._transport = transport
        self._hosts = hosts
        self._room = room
        self._turns = asyncio.Semaphore(_AT_ONCE)

    def checked(self, number: int, text: str) -> httpx2.URL:
        try:
            url = httpx2.URL(text.strip())
        except (httpx2.InvalidURL, ValueError):
            raise _refusal(number, "has a URL that is not valid", "Correct it") from None
        if url.userinfo:
            raise _refusal(number, "has a user name or a password in its URL", "Leave them out")
        if not self._is_allowed(url):
            cause = f"is at {url.netloc.decode()[:100]!r}, which --allowed-media-domains does not allow"
            raise _refusal(number, cause, "Add its host there")
        return url

    async def get(self, number: int, url: httpx2.URL) -> bytes:
        try:
            async with self._turns:
                return await self._follow(number, url)
        except httpx2.ConnectError as error:
            raise _refusal(number, f"could not be fetched, as connecting failed ({error})") from None
        except httpx2.HTTPError as error:
            raise _refusal(number, f"could not be fetched ({type(error).__name__})") from None

    def _is_allowed(self, url: httpx2.URL) -> bool:
        has_valid_port = url.port is None or 0 < url.port < 1 << 16
        is_listed = url.raw_host.decode().lower() in self._hosts
        return url.scheme in ("http", "https") and is_listed and has_valid_port and not url.userinfo

    async def _follow(self, number: int, url: httpx2.URL) -> bytes:
        for _ in range(1 + REDIRECTS):
            response = await self._transport.handle_async_request(httpx2.Request("GET", url, headers=_HEADERS))
            async with aclosing(response):
                if not response.has_redirect_location:
                    return await self._read(number, response)
            url = self._redirected(number, url, response.headers["location"])
        raise _refusal(number, f"is redirected more than {REDIRECTS} times", "Give its final URL")

    def _redirected(self, number: int, url: httpx2.URL, location: str) -> httpx2.URL:
        try:
            target = url.join(location)
        except (httpx2.InvalidURL, ValueError):
            raise _refusal(number, "is redirected to a URL that is not valid") from None
        if not self._is_allowed(target):
            cause = "is redirected to a URL that --allowed-media-domains does not allow"
            raise _refusal(number, cause, "Add that URL's host there")
        return target

    async def _read(self, number: int, response: httpx2.Response) -> bytes:
        if response.status_code != 200:
            raise _refusal(number, f"could not be fetched, as its host answered with status {response.status_code}")
        if response.headers.get("content-encoding", "").lower() not in _ENCODINGS:
            raise _refusal(number, "came in a Content-Encoding other than gzip or deflate", "Serve the plain file")
        file = bytearray()
        async with aclosing(response.aiter_bytes()) as pieces:  # They are decompressed, a mebibyte at most in each.
            async for piece in pieces:
                file += piece
                self._room -= len(piece)
                if max(len(file), response.num_bytes_downloaded) > limits.IMAGE_BYTES:
                    message = f"Image {number} may have {limits.IMAGE_BYTES} bytes, and has more. Scale it down."
                    raise GatewayError("validation", message)
                if self._room < 0:
                    cause = f"A request's images may have {limits.ALL_IMAGES_BYTES} bytes in all, and these have more."
                    raise GatewayError("validation", f"{cause} Send fewer or smaller.")
        return bytes(file)


def _refusal(number: int, cause: str, fix: str = "Check its URL") -> GatewayError:
    return GatewayError("validation", f"Image {number} {cause}. {fix}, or send the image as a data URL.")
