"""The guard's errors and a stream's failure, as the clients of the Responses and Messages APIs meet them."""

import asyncio
import socket
import threading
from contextlib import suppress

import anthropic
import openai
import pytest

from tests.support.agent import named_events
from tests.support.server import TRIREME, Server, wait_for
from trireme.gateway.errors import GatewayError
from trireme.gateway.triton import EnsembleClient

KEY = "key-3b9d"
ASK = {"model": "tgi", "messages": [{"role": "user", "content": "Go on."}], "max_tokens": 7000}
ENDLESS = {"type": "json_schema", "schema": {"type": "string", "minLength": 7000}}


class Link:
    """Relays connections to a port, until they are cut."""

    def __init__(self, port):
        self.listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = []
        threading.Thread(target=self._accept, args=[port], daemon=True).start()

    def _accept(self, port):
        with suppress(OSError):
            while True:
                pair = [self.listener.accept()[0], socket.create_connection(("127.0.0.1", port))]
                self._sockets += pair
                for ends in (pair, pair[::-1]):
                    threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, target):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                target.sendall(data)

    def cut(self):
        sockets, self._sockets = self._sockets, []
        for each in sockets:
            with each, suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)


@pytest.fixture(scope="module")
def link(agent):
    link = Link(agent.grpc_port)
    with link.listener:
        yield link
    link.cut()


@pytest.fixture(scope="module")
def running_gateway(link):
    flags = ["--triton", f"127.0.0.1:{link.listener.getsockname()[1]}", "--api-key", KEY, "--payload-limit", 5000]
    with Server.start([TRIREME, "gateway", *flags], "Ready:") as server:
        yield server


@pytest.fixture
def gateway(running_gateway):
    wait_for(lambda: running_gateway.call("/health")[0] == 200)
    return running_gateway


def claude(gateway, **keys):
    return anthropic.Anthropic(base_url=gateway.url, max_retries=0, timeout=60, **keys)


def test_either_header_may_hold_the_key(gateway):
    for keys in ({"api_key": KEY}, {"auth_token": KEY}, {"auth_token": "-", "default_headers": {"x-api-key": KEY}}):
        assert claude(gateway, **keys).messages.create(**ASK).stop_reason == "end_turn"
    assert gateway.call("/info", **{"x-api-key": KEY})[0] == 200
    assert gateway.call("/info", **{"x-api-key": "é"})[0] == 401


@pytest.mark.parametrize(
    ("key", "fields", "status", "type"),
    [
        (KEY + "x", {}, 401, "authentication_error"),
        (KEY, {"system": "x" * 5000}, 413, "request_too_large"),
        (KEY, {"model": "galley"}, 404, "not_found_error"),
    ],
)
def test_errors_have_anthropic_s_form(gateway, key, fields, status, type):
    client = claude(gateway, api_key=key)
    request = {"model": "tgi", "messages": ASK["messages"]} | fields
    for call in (
        lambda: client.messages.create(**request, max_tokens=9),
        lambda: client.messages.count_tokens(**request),
    ):
        with pytest.raises(anthropic.APIStatusError) as caught:
            call()
        body = caught.value.body
        assert (caught.value.status_code, body["type"], body["error"]["type"]) == (status, "error", type)


def test_unknown_routes_and_overload(gateway):
    status, body = gateway.call("/v1/messages/batches", {}, **{"x-api-key": KEY})
    assert (status, body["error"]["type"]) == (404, "not_found_error")
    overloaded = GatewayError("overloaded", "Try again later.")
    assert (overloaded.status("/v1/messages"), overloaded.status("/v1/responses")) == (529, 429)


def test_a_message_s_stream_ends_with_an_error_event(gateway, link):
    stream = claude(gateway, api_key=KEY).messages.create(**ASK, output_config={"format": ENDLESS}, stream=True)
    link.cut()
    with pytest.raises(anthropic.APIStatusError) as caught:
        list(stream)
    assert (caught.value.status_code, caught.value.body["error"]["type"]) == (200, "api_error")


def test_a_response_s_stream_ends_with_an_error_and_then_fails(gateway, link):
    client = openai.OpenAI(base_url=gateway.url + "/v1", api_key=KEY, max_retries=0)
    request = {"model": "tgi", "input": "Go on.", "text": {"format": ENDLESS | {"name": "long"}}, "stream": True}
    parsed, raw = client.responses.create(**request), client.responses.create(**request).response
    link.cut()
    with pytest.raises(openai.APIError, match="Triton"):
        list(parsed)
    *_, error, failed = events = named_events(raw.read().decode())
    assert [event["sequence_number"] for event in events] == [*range(len(events))]
    assert (error["type"], failed["type"]) == ("error", "response.failed")
    response = openai.types.responses.Response.model_validate(failed["response"])
    assert (response.status, response.error.message) == ("failed", error["message"])


def test_a_triton_with_an_earlier_trireme_is_named_as_the_cause():
    """The failure is in the words of 5c96d4a."""
    failure = "<INVALID_ARG>text_input is not valid UTF-8: 'utf-8' codec can't decode byte 0x81 in position 0"

    async def translated():
        client = EnsembleClient("127.0.0.1:0", "ensemble")
        await client.close()
        return client.translate_error(failure)

    error = asyncio.run(translated())
    assert (error.status("/generate"), "runs an earlier Trireme" in error.message) == (503, True)
