"""A full cache, too many requests, a client that does not read, and requests that are large."""

import json
import socket
import subprocess
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException

from tests.support import tiny
from tests.support.server import TRIREME, Server, tensors, wait_for
from trireme.client import Client
from trireme.config.errors import RequestError
from trireme.config.request import SamplingParams

LONG = {"input_ids": [5, 6, 7], "max_tokens": 60000, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tiny.llama(tmp_path_factory.mktemp("long"), max_position_embeddings=65536).folder
    with Server.serve("--model-id", folder, "--max-concurrent-requests", 4) as server:
        yield server


def test_overload_is_unavailable(server):
    streams = [server.stream(**LONG) for _ in range(4)]
    wait_for(lambda: server.metric("requests_running") == 4)
    assert "max_concurrent_requests of 4" in server.post("ensemble/generate", {"text_input": "Hi"})[1]["error"]
    with tritonclient.http.InferenceServerClient(f"127.0.0.1:{server.http_port}") as client:
        with pytest.raises(InferenceServerException, match="max_concurrent_requests of 4") as caught:
            client.infer("ensemble_unary", tensors(tritonclient.http, {"text_input": "Hi"}))
        assert caught.value.status() == "503"
    with tritonclient.grpc.InferenceServerClient(f"127.0.0.1:{server.grpc_port}") as client:
        with pytest.raises(InferenceServerException, match="max_concurrent_requests of 4") as caught:
            client.infer("ensemble_unary", tensors(tritonclient.grpc, {"text_input": "Hi"}))
        assert caught.value.status() == "StatusCode.UNAVAILABLE"
    for path in ("/generate", "/generate_stream", "/v1/completions"):
        status, body = server.call(path, {"inputs": "Hi", "prompt": "Hi"})
        assert (status, body["error_type"]) == (429, "overloaded")
    assert server.call("/health")[0] == 200
    status, body = server.call("/v1/completions", {"prompt": "Hi", "n": 5})
    assert (status, "--max-concurrent-requests is 4" in body["error"]["message"]) == (400, True), "it could never pass"
    for stream in streams:
        stream.cancel()
    wait_for(lambda: server.metric("requests_running") == 0)
    assert server.generate(text_input="Hi", max_tokens=2, ignore_eos=True)["num_output_tokens"] == 2


def test_a_gateway_that_fills_the_server_refuses_more_without_asking_triton(server):
    body = json.dumps({"prompt": [5], "max_tokens": 60000, "ignore_eos": True, "stream": True}).encode()
    with ExitStack() as stack:
        triton = stack.enter_context(tritonclient.grpc.InferenceServerClient(f"127.0.0.1:{server.grpc_port}"))

        def asked():
            return triton.get_inference_statistics("tokenizer").model_stats[0].execution_count

        for _ in range(4):
            stack.enter_context(urllib.request.urlopen(server.url + "/v1/completions", body, timeout=120))
        before = asked()
        assert {server.call("/v1/completions", {"prompt": "Hi"})[0] for _ in range(100)} == {429}
        assert asked() - before < 50, "only a status query now and then"
        assert server.call("/health")[0] == 200
    wait_for(lambda: server.metric("requests_running") == 0)


def test_refusals_of_our_own_client_do_not_crash_triton(server):
    for _ in range(200):
        with closing(Client(f"127.0.0.1:{server.grpc_port}")) as client:
            with pytest.raises(RequestError, match=r"^[^<]*max_total_tokens is 65536"):
                list(client.generate(SamplingParams(text_input="Hi", max_tokens=70000)))
            [output] = client.generate(SamplingParams(text_input="Hi", max_tokens=2, ignore_eos=True))
            assert len(output.token_ids) == 2


@pytest.mark.parametrize("gateway", [False, True])
def test_a_client_that_stops_reading_holds_up_nothing(server, gateway):
    """Its answer is some megabytes, more than the sockets hold."""
    fields = {"max_tokens": 3000, "ignore_eos": True, "stream": True}
    path, port, body = (
        ("/v1/chat/completions", server.port, {"messages": [{"role": "user"}], "logprobs": True, "top_logprobs": 20})
        if gateway
        else ("/v2/models/ensemble/generate_stream", server.http_port, {"text_input": "Hi", "top_logprobs": 20})
    )
    before, data = server.metric("generated_tokens_total"), json.dumps(body | fields)
    with socket.socket() as deaf:
        deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
        deaf.connect(("127.0.0.1", port))
        deaf.sendall(f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(data)}\r\n\r\n{data}".encode())
        wait_for(lambda: server.metric("generated_tokens_total") == before + 3000)
        assert len(server.events(text_input="Hi", max_tokens=3, ignore_eos=True, stream=True)) > 1
        assert server.call("/generate", {"inputs": "Hi", "parameters": {"max_new_tokens": 3}})[0] == 200


def test_small_requests_pass_a_large_one_in_the_tokenizer(server):
    spinning = json.dumps([{"role": "user", "content": "row " * 350}] * 10000)
    with ThreadPoolExecutor() as threads:
        large = threads.submit(server.post, "ensemble/generate", {"messages": spinning, "truncate": 9, "max_tokens": 1})
        passed = 0
        while not large.done():
            passed += server.generate(text_input="Hi", max_tokens=1)["num_output_tokens"]
    assert (large.result()[0], large.result()[1]["num_input_tokens"], passed > 1) == (200, 9, True)


def test_a_response_too_large_for_shared_memory_fails_only_its_request(tmp_path):
    if subprocess.run(["unshare", "--mount", "true"]).returncode:
        pytest.skip("a small /dev/shm needs root")
    folder = tiny.llama(tmp_path, max_position_embeddings=65536).folder
    small = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=17m none /dev/shm && exec "$@"', "sh"]
    with Server.start([*small, TRIREME, "serve", "--model-id", folder], "Ready:") as server:
        other = server.stream(**LONG, stream=True)
        fields = {"max_tokens": 1, "top_logprobs": 20, "return_prompt_log_probs": True}
        with pytest.raises(InferenceServerException, match="--shm-size"):
            server.stream(input_ids=[5] * 14000, **fields).finish()
        other.next()
        assert server.metric("requests_running") == 1 and server.call("/health")[0] == 200
        other.cancel()


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"text_input": "é" * (8 << 20) + "a", "truncate": 5}, "text_input may have 16777216 bytes, not 16777217"),
        ({"messages": json.dumps([{"role": "user"}] * 10001)}, "may hold 10000 messages, not 10001"),
        ({"messages": '[{"role": "user", "x": ' + "[" * 63 + "]" * 63 + "}]"}, "may be nested 64 deep"),
        ({"text_input": "Hi", "stop_words": ["a"] * 257}, "may hold 256 strings"),
        ({"text_input": "Hi", "stop_words": "a" * 1025}, "may have 1024 characters"),
        ({"input_ids": [5, -1]}, "input_ids must be at least 0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_limits(server, fields, words):
    with pytest.raises(InferenceServerException, match=words):
        server.stream(**fields).finish()


@pytest.mark.parametrize("model", ["ensemble_unary", "tokenizer"])
@pytest.mark.parametrize("shape", [[0, 1], [2, 1], [1], [1, 0], [1, 2], [1, 1, 1]])
def test_a_wrong_shape_fails_only_its_request(server, model, shape):
    text = tritonclient.grpc.InferInput("text_input", shape, "BYTES").set_data_from_numpy(np.full(shape, "a", object))
    with (
        tritonclient.grpc.InferenceServerClient(f"127.0.0.1:{server.grpc_port}") as client,
        pytest.raises(InferenceServerException, match="shape") as caught,
    ):
        client.infer(model, [text])
    assert caught.value.status() == "StatusCode.INVALID_ARGUMENT"
    assert server.generate(text_input="Hi", max_tokens=1)["num_output_tokens"] == 1
