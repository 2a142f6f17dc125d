"""A gateway's client that leaves while Triton reloads or unloads the model, and the metrics afterwards."""

import json
import os
import urllib.request

import pytest
from tritonclient.grpc import InferenceServerClient

from tests.support import tiny
from tests.support.server import TRIREME, Faults, Server, alive, run, wait_for


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    folder = tiny.llama(tmp_path_factory.mktemp("long"), max_position_embeddings=65536).folder
    repository, faults = tmp_path_factory.mktemp("repository"), Faults(tmp_path_factory.mktemp("faults"))
    assert run("build", "--model-id", folder, "--output", repository).returncode == 0
    with (
        faults("slow"),
        Server.repository(repository, "--model-control-mode=explicit", env=os.environ | faults.environment) as server,
        Server.start([TRIREME, "gateway", "--triton", f"127.0.0.1:{server.grpc_port}"], "Ready:") as gateway,
    ):
        yield server, gateway, repository


@pytest.mark.parametrize("reloads", [True, False])
def test_its_request_does_not_keep_the_old_engine(servers, reloads):
    server, gateway, repository = servers
    body = json.dumps({"prompt": [5], "max_tokens": 60000, "ignore_eos": True, "stream": True}).encode()
    with InferenceServerClient(f"127.0.0.1:{server.grpc_port}") as triton:
        triton.load_model("ensemble")
        wait_for(lambda: len(server.ranks()) == 1)  # That was a reload, if the model was loaded already.
        [engine] = server.ranks()
        with urllib.request.urlopen(gateway.url + "/v1/completions", body, timeout=120):
            if reloads:
                (repository / "llm/1/model.py").touch()
                triton.load_model("ensemble")
                assert len(server.ranks()) == 2
            else:
                triton.unload_model("ensemble", unload_dependents=True)
                wait_for(lambda: gateway.call("/health")[0] == 503)
            assert alive(engine)
        wait_for(lambda: not alive(engine))
    wait_for(lambda: server.metric("engine_up") == reloads)
    assert server.metric("requests_running") == server.metric("cache_usage_ratio") == 0
    if reloads:  # The old model has gone, and has left the series that it shared to the new one.
        before = server.metric("generated_tokens_total")
        assert gateway.call("/v1/completions", {"prompt": [5], "max_tokens": 3, "ignore_eos": True})[0] == 200
        assert server.metric("generated_tokens_total") == before + 3
