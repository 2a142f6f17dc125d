"""Fetching images, and their room in a body. 127.0.0.1 is the listed host, and localhost is not listed."""

import asyncio
import gzip
import json
import socket
import time
import tracemalloc

import pytest

from tests.support.file_host import FileHost
from trireme.cli.gateway_flags import GatewayFlags
from trireme.config import limits
from trireme.config.errors import LoadError
from trireme.gateway.errors import GatewayError
from trireme.gateway.media import fetch
from trireme.gateway.media.body_size import is_small_besides_images
from trireme.gateway.settings import RequestLog

SECRET = b"a private page\r\n\r\n"


@pytest.fixture
def host():
    with FileHost.running() as host:
        yield host


def fetched(*urls, hosts=("127.0.0.1",), room=limits.ALL_IMAGES_BYTES):
    async def run():
        fetcher = fetch.Fetcher(hosts)
        try:
            return list((await fetcher.fetch(dict(enumerate(urls, 1)), room)).values())
        finally:
            await fetcher.close()

    return asyncio.run(run())


def refusal(*urls, **options):
    with pytest.raises(GatewayError) as caught:
        fetched(*urls, **options)
    assert caught.value.kind == "validation"
    return caught.value.message


def test_files_come_in_their_order_through_redirects_and_without_cookies(host):
    plain = host.add(b"plain")
    moved = host.redirect("/0", **{"Set-Cookie": "a=b"})
    packed = host.add(gzip.compress(b"packed"), headers={"Content-Encoding": "gzip"})
    urls = [host.add(b"slow", pause=0.02), host.redirect(host.redirect(moved)), packed, plain]
    assert fetched(*urls) == [b"slow", b"plain", b"packed", b"plain"]
    assert not any("Cookie" in headers for headers in host.requests)
    assert fetched(host.add(b"a", name="LocalHost").replace("http", "HTTP"), hosts=["localhost"]) == [b"a"]


@pytest.mark.parametrize(
    ("authority", "words"),
    [
        ("localhost:{}", "--allowed-media-domains"),
        ("127.0.0.1.:{}", "--allowed-media-domains"),
        ("127.1:{}", "--allowed-media-domains"),
        ("localhost:{}#127.0.0.1", "--allowed-media-domains"),
        ("127.0.0.1@localhost:{}", "user name"),
        ("127.0.0.1\\@localhost:{}", "user name"),
        ("localhost\\@127.0.0.1:{}", "user name"),
        ("127.0.0.1:{}x", "not valid"),
        ("127.0.0.1\n:{}", "not valid"),
        ("127.0.0.1:99{}", "does not allow"),
    ],
)
def test_one_url_off_the_list_means_that_none_is_fetched(host, authority, words):
    message = refusal(host.add(b"a"), f"http://{authority.format(host.server_port)}/0")
    assert message.startswith("Image 2 ") and words in message, message
    assert not host.requests


def test_a_redirect_stays_on_the_list(host, tmp_path):
    elsewhere = host.add(SECRET, name="localhost")
    for location in (elsewhere, elsewhere.removeprefix("http:"), tmp_path.as_uri(), f"file://127.0.0.1{tmp_path}"):
        assert "--allowed-media-domains" in refusal(host.redirect(location))
    assert "not valid" in refusal(host.redirect("http://127.0.0.1:x/"))
    assert len(host.requests) == 5
    assert "more than 3 times" in refusal(host.redirect(f"/{len(host.pages)}"))


def test_bytes_are_counted_as_they_come_and_after_decompression(host):
    assert "Scale it down" in refusal(host.add(bytes(limits.IMAGE_BYTES + 1)))
    assert "in all" in refusal(host.add(bytes(600)), host.add(bytes(600)), room=1000)
    bomb = host.add(gzip.compress(bytes(10 << 20)) * 100, headers={"Content-Encoding": "gzip"})
    tracemalloc.start()
    try:
        assert "Scale it down" in refusal(bomb)
        assert tracemalloc.get_traced_memory()[1] < 2 * limits.IMAGE_BYTES
    finally:
        tracemalloc.stop()
    assert "Content-Encoding" in refusal(host.add(b"a", headers={"Content-Encoding": "gzip, gzip"}))


def test_a_host_that_trickles_runs_out_of_time(host, monkeypatch):
    monkeypatch.setattr(fetch, "SECONDS", 0.2)
    began = time.monotonic()
    assert "within 0.2 s" in refusal(host.add(bytes(1000), pause=0.01))
    assert time.monotonic() - began < 5


def test_a_failure_names_its_cause_and_not_what_the_host_sent(host):
    cases = {
        host.add(SECRET, status=403): "status 403",
        host.add(SECRET, status=None): "RemoteProtocolError",
        host.add(SECRET, headers={"Content-Length": "1000"}): "RemoteProtocolError",
        host.add(SECRET, headers={"Content-Encoding": "gzip"}): "DecodingError",
    }
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        cases[f"http://127.0.0.1:{closed.getsockname()[1]}/"] = "connecting failed"
        for url, words in cases.items():
            message = refusal(url)
            assert words in message and "private" not in message, message


def test_the_flag_takes_hosts_and_nothing_else():
    def hosts(*values):
        flags = GatewayFlags(allowed_media_domains=list(values))
        return flags.settings("", [], None, RequestLog(False, 0)).allowed_media_domains

    assert hosts("A.test, b.test", "[::1]", "127.0.0.1") == ["a.test", "b.test", "::1", "127.0.0.1"]
    for wrong in ("*", "*.a.test", ".a.test", "https://a.test", "a.test:80", "a.test/images"):
        with pytest.raises(LoadError, match="no scheme, port, path or wildcard"):
            hosts(wrong)


def test_only_base64_gets_the_room_for_images():
    digits = "A" * 3_000_000
    url = f"data:image/png;base64,{digits}"

    def fits(body):
        return is_small_besides_images(json.dumps(body).encode())

    assert fits({"a": url, "b": {"data": digits}, "c": f"![]({url}) and ![]({url})", "d": "text " * 300_000})
    assert not fits({"a": digits})
    assert not fits({"a": url, "b": [0] * 700_000})
    assert not fits({"a": [0] * 400_000, "b": url, "c": [0] * 400_000, "d": url})
    assert not fits({"a": [";base64,"] * 300_000})
