"""A full cache, too many requests and a dead shard."""

import pytest
import tritonclient.http
from tritonclient.utils import InferenceServerException

from tests.support import tiny
from tests.support.server import Server, Stream, tensors, wait_for

LONG = {"input_ids": [5, 6, 7], "max_tokens": 60000, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tiny.llama(tmp_path_factory.mktemp("long"), max_position_embeddings=65536).folder
    with Server.serve("--model-id", folder, "--num-shard", 2, "--max-concurrent-requests", 4) as server:
        yield server


def test_a_full_cache_preempts_without_changing_answers(llama):
    prompts = tiny.prompts(20, 40, 3, 60, 31, 9)
    with Server.serve("--model-id", llama.folder, "--max-batch-total-tokens", 256) as server:
        streams = [server.stream(input_ids=prompt, max_tokens=150, ignore_eos=True, stream=True) for prompt in prompts]
        for prompt, stream in zip(prompts, streams, strict=True):
            assert stream.finish().joined("output_ids") == tiny.greedy(llama.model, prompt, 150, eos_token_id=None)[0]


def test_overload_is_unavailable(server):
    streams = [server.stream(**LONG) for _ in range(4)]
    wait_for(lambda: server.metric("requests_running") == 4)
    assert "max_concurrent_requests of 4" in server.post("ensemble/generate", {"text_input": "Hi"})[1]["error"]
    with tritonclient.http.InferenceServerClient(f"127.0.0.1:{server.http_port}") as client:
        with pytest.raises(InferenceServerException, match="max_concurrent_requests of 4") as caught:
            client.infer("ensemble_unary", tensors(tritonclient.http, {"text_input": "Hi"}))
        assert caught.value.status() == "503"
    with pytest.raises(InferenceServerException, match="UNAVAILABLE"):
        Stream(server.grpc_port, {"text_input": "Hi"}, headers={"triton_grpc_error": "true"}).finish()
    for stream in streams:
        stream.cancel()
    wait_for(lambda: server.metric("requests_running") == 0)
    assert server.generate(text_input="Hi", max_tokens=2, ignore_eos=True)["num_output_tokens"] == 2


@pytest.mark.parametrize("rank", [0, 1])
def test_a_stream_outlives_a_killed_shard(server, rank):
    request = LONG | {"max_tokens": 400, "temperature": 1.0, "seed": 3, "stream": True}
    restarts, victim = server.metric("engine_restarts_total"), server.ranks()[rank]
    stream = server.stream(**request)
    stream.next()
    victim.kill()
    assert stream.finish().text == server.stream(**request).finish().text
    assert server.metric("engine_restarts_total") == restarts + 1
    assert f"Shard {rank} was ended by signal 9" in server.log
