"""Two detokenizers and two gateway processes. The last test stops the server."""

import json
import os
import re
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import tiny
from tests.support.server import Faults, Server, alive, wait_for

CAPACITY = 12
PROMPTS = [[5 + number, 6, 7] for number in range(CAPACITY)]
ENDLESS = 60000


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tiny.llama(tmp_path_factory.mktemp("long"), max_position_embeddings=65536).folder
    faults = Faults(tmp_path_factory.mktemp("faults"))
    flags = ["--detokenizer-count", 2, "--api-server-count", 2, "--max-concurrent-requests", CAPACITY]
    with faults("slow"), Server.serve("--model-id", folder, *flags, env=os.environ | faults.environment) as server:
        yield server


def open_stream(server, prompt, max_tokens):
    """Returns once its first token has come. Each has a connection of its own, which either process may get."""
    body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True, "stream": True}
    data = json.dumps(body | {"return_token_ids": True}).encode()
    return urllib.request.urlopen(server.url + "/v1/completions", data, timeout=120)


def read(response):
    with response:
        choices = [json.loads(line[6:])["choices"][0] for line in response if line.startswith(b"data: {")]
    return "".join(each["text"] for each in choices), [id for each in choices for id in each["token_ids"]]


def processes(server, words):
    return [process for process in server.descendants() if words in " ".join(process.cmdline())]


def test_streams_keep_their_order_and_each_process_reports_the_metrics_of_all(server):
    assert len(processes(server, "/detokenizer/")) == len(processes(server, "trireme.gateway")) == 2
    fields = {"max_tokens": 40, "ignore_eos": True}
    whole = [stream.finish() for stream in [server.stream(input_ids=prompt, **fields) for prompt in PROMPTS]]
    expected = [(stream.text, stream.joined("output_ids")) for stream in whole]
    streams = [server.stream(input_ids=prompt, **fields, stream=True) for prompt in PROMPTS]
    assert [(stream.finish().text, stream.joined("output_ids")) for stream in streams] == expected
    with ThreadPoolExecutor(CAPACITY) as threads:
        assert list(threads.map(lambda prompt: read(open_stream(server, prompt, 40)), PROMPTS)) == expected
    for _ in range(6):
        metrics = server.call("/metrics")[1]
        for name in ("tgi_request_success", "tgi_request_duration_count"):
            assert re.findall(rf"^{name} (.*)", metrics, re.MULTILINE) == [f"{CAPACITY}.0"]


def test_the_limit_is_for_all_processes_and_clients_that_leave_take_no_other_s_text(server):
    over_grpc = [server.stream(input_ids=[5], max_tokens=ENDLESS, ignore_eos=True, stream=True) for _ in range(4)]
    through_gateway = [open_stream(server, [5], ENDLESS) for _ in range(CAPACITY - 4)]
    wait_for(lambda: server.metric("requests_running") == CAPACITY)
    assert [server.call("/generate", {"inputs": "Hi"})[0] for _ in range(6)] == [429] * 6
    for stream in over_grpc:
        stream.cancel()
    wait_for(lambda: server.metric("requests_running") == CAPACITY - 4)

    staying = [open_stream(server, PROMPTS[0], 60) for _ in range(4)]
    for response in through_gateway:  # Their gRPC calls carry the others' bundles.
        response.close()
    answers = list(map(read, staying))
    assert (answers, len(answers[0][1])) == ([answers[0]] * 4, 60)
    wait_for(lambda: server.metric("requests_running") == 0)


def test_sigterm_lets_every_process_finish_its_streams(server):
    responses, descendants = [open_stream(server, prompt, 50) for prompt in PROMPTS[:8]], server.descendants()
    server.process.terminate()
    assert [len(read(response)[1]) for response in responses] == [50] * 8
    assert server.process.wait(60) == 0
    assert not any(map(alive, descendants))
    assert "Traceback" not in server.log
