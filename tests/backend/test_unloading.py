"""Reloading and unloading in a Triton that others share: what keeps serving, and what is left behind."""

import json
import os
import shutil
import subprocess
import sys
import urllib.request

import pytest
from tritonclient.grpc import InferenceServerClient
from tritonclient.utils import InferenceServerException

from tests.support import tiny
from tests.support.server import ROOT, TRIREME, Faults, Server, alive, run, wait_for
from trireme.config.options import ModelOptions
from trireme.preflight.setup import prepare
from trireme.repository.configs import write_repository

REQUEST = {"input_ids": [5, 6], "max_tokens": 4, "ignore_eos": True}


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    folder = tiny.llama(tmp_path_factory.mktemp("long"), max_position_embeddings=65536).folder
    repository, faults = tmp_path_factory.mktemp("repository"), Faults(tmp_path_factory.mktemp("faults"))
    assert run("build", "--model-id", folder, "--output", repository).returncode == 0
    # As it exits, Triton waits in vain for each reload that has failed.
    flags = ["--model-control-mode=explicit", "--exit-timeout-secs=2", "--disable-auto-complete-config"]
    with (
        faults("slow"),
        Server.repository(repository, *flags, env=os.environ | faults.environment) as server,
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


def build(repository, folder, **flags):
    write_repository(prepare(ModelOptions.parse({"model_id": folder, **flags})), repository)


@pytest.fixture
def loaded(servers, llama):
    """The server with `llama` loaded, a client that controls it, its repository, and the engine's process."""
    server, _, repository = servers
    build(repository, llama.folder)
    with InferenceServerClient(f"127.0.0.1:{server.grpc_port}") as triton:
        triton.load_model("ensemble")
        wait_for(lambda: len(server.ranks()) == 1)
        yield server, triton, repository, server.ranks()[0]


def test_nothing_is_reloaded_if_nothing_has_changed(loaded, llama):
    """Poll mode goes by the same times of files."""
    server, triton, repository, engine = loaded
    build(repository, llama.folder)
    triton.load_model("ensemble")
    assert server.ranks() == [engine]


@pytest.mark.parametrize("also", ["", 'parameters { key: "speculate" value { string_value: "1" } }'])
def test_a_second_instance_is_refused_and_the_first_goes_on(loaded, also):
    """Triton adds the instance to the running model, unless something else has changed too."""
    server, triton, repository, engine = loaded
    config = repository / "llm/config.pbtxt"
    text = config.read_text()
    changed = text.replace("count: 1", "count: 2")
    config.write_text(changed.replace('key: "speculate"', 'key: "max_log_len"') + also if also else changed)
    with pytest.raises(InferenceServerException, match=r"must have one instance.*--num-shard"):
        triton.load_model("llm")
    config.write_text(text)
    assert server.ranks() == [engine] and len(server.generate(**REQUEST)["output_ids"]) == 4


def test_a_failed_reload_leaves_the_old_model_but_never_mixes_vocabularies(loaded, llama, tmp_path):
    server, triton, repository, engine = loaded
    expected = server.generate(**REQUEST)

    def fail_to_load(folder):
        """Only `llm` finds that it cannot have its shards."""
        build(repository, folder, sharded=True)
        with pytest.raises(InferenceServerException, match="needs two or more GPUs"):
            triton.load_model("llm")
        triton.load_model("tokenizer")
        assert server.ranks() == [engine]

    fail_to_load(llama.folder)
    assert server.generate(**REQUEST)["text_output"] == expected["text_output"]
    other = tiny.Checkpoint(shutil.copytree(llama.folder, tmp_path / "other"), None)
    model = json.loads((other.folder / "tokenizer.json").read_text())["model"]
    model["vocab"] |= {"a": model["vocab"]["b"], "b": model["vocab"]["a"]}
    fail_to_load(other.edit("tokenizer.json", model=model).folder)
    assert "another tokenizer" in server.post("ensemble/generate", REQUEST)[1]["error"]

    build(repository, other.folder, max_total_tokens=6)
    triton.load_model("llm")
    assert "another tokenizer" in server.post("ensemble/generate", REQUEST)[1]["error"], (
        "the detokenizer is the old one"
    )
    triton.load_model("ensemble")
    assert server.generate(**REQUEST)["output_ids"] == expected["output_ids"]
    assert "max_total_tokens" in server.post("ensemble/generate", REQUEST | {"max_tokens": 5})[1]["error"]
    wait_for(lambda: not alive(engine) and len(server.descendants()) == 4)  # The three steps and the new engine.


def test_reloads_in_poll_mode_fail_no_request_and_leave_nothing(llama):
    command = [sys.executable, ROOT / "benchmarks/reloads.py", "--poll", "--reloads=2", "--model-id", llama.folder]
    result = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert (result.returncode, "After reload 2" in result.stdout) == (0, True), result
