"""Adapters that come and go in a real tritonserver, and files that are replaced under it. One server runs them all."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import tritonclient.grpc
from safetensors.torch import load_file, save_file
from tritonclient.utils import InferenceServerException

from tests.checkpoint.test_source import serve_hub
from tests.support import tiny
from tests.support.adapters import adapt
from tests.support.server import Faults, Server

KEY = {"Authorization": "Bearer secret"}
[PROMPT] = tiny.prompts(70)
LENGTH = 100


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("live")


@pytest.fixture(scope="module")
def faults(home):
    return Faults(home)


@pytest.fixture(scope="module")
def expected(llama, home):
    """PEFT's tokens for the adapters in these folders, and the base's."""
    models = {name: adapt(llama, home / name, seed=seed).model for seed, name in enumerate(("old", "new"))}
    models[""] = llama.model
    return {name: tiny.greedy(model, PROMPT, LENGTH, eos_token_id=None)[0] for name, model in models.items()}


@pytest.fixture(scope="module")
def server(llama, home, faults, expected):
    flags = ["--model-id", shutil.copytree(llama.folder, home / "base"), "--num-shard", 2, "--dtype", "float32"]
    with serve_hub(home) as hub:
        hub.folder = home / "new"
        environment = hub.environment | faults.environment
        with Server.serve(*flags, "--allow-adapter-updates", "--api-key", "secret", env=environment) as server:
            yield server


def load(server, name, path):
    return server.call("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(path)}, **KEY)


def unload(server, name):
    return server.call("/v1/unload_lora_adapter", {"lora_name": name}, **KEY)


def listed(server):
    return [model["id"] for model in server.call("/v1/models", **KEY)[1]["data"]][1:]


def begun(server, adapter):
    stream = server.stream(input_ids=PROMPT, adapter_id=adapter, max_tokens=LENGTH, ignore_eos=True, stream=True)
    stream.next()
    return stream


def tokens(stream):
    return stream.finish().joined("output_ids")


def cached_tokens(server, model):
    _, answer = server.call("/v1/completions", {"model": model, "prompt": PROMPT, "max_tokens": 1}, **KEY)
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]


def through_triton(server, **fields):
    inputs = [tritonclient.grpc.InferInput(name, [1], "BYTES") for name in fields]
    for tensor, value in zip(inputs, fields.values(), strict=True):
        tensor.set_data_from_numpy(np.array([str(value).encode()], np.object_))
    with tritonclient.grpc.InferenceServerClient(f"127.0.0.1:{server.grpc_port}") as client:
        return [name.decode() for name in client.infer("ensemble_adapters", inputs).as_numpy("lora_names")]


def test_the_routes_load_and_unload_behind_the_key(server, home, expected):
    body = {"lora_name": "sql", "lora_path": str(home / "old")}
    assert [server.call(f"/v1/{route}_lora_adapter", body)[0] for route in ("load", "unload")] == [401, 401]
    assert (listed(server), load(server, "sql", home / "old")[0], listed(server)) == ([], 200, ["sql"])
    assert tokens(begun(server, "sql")) == expected["old"]
    assert cached_tokens(server, "sql") == 64
    assert load(server, "sql", home / "new")[0] == 400
    assert (unload(server, "sql")[0], listed(server), unload(server, "sql")[0]) == (200, [], 404)
    assert server.call("/v1/completions", {"model": "sql", "prompt": PROMPT}, **KEY)[0] == 404

    assert load(server, "sql", "org/model")[0] == 200  # The Hub has the new one.
    assert cached_tokens(server, "sql") == 0
    assert tokens(begun(server, "sql")) == expected["new"]
    assert unload(server, "sql")[0] == 200


def test_triton_s_clients_load_and_unload(server, home, expected):
    assert through_triton(server, action="load", lora_name="chat", lora_path=home / "new") == ["chat"]
    assert (tokens(begun(server, "chat")), listed(server)) == (expected["new"], ["chat"])
    with pytest.raises(InferenceServerException, match=r"INVALID_ARGUMENT.*already an adapter 'chat'"):
        through_triton(server, action="load", lora_name="chat", lora_path=home / "old")
    assert through_triton(server, action="unload", lora_name="chat") == []
    for fields, words in (
        ({"action": "unload"}, "no adapter"),
        ({"action": "load"}, "lora_path"),
        ({"action": "x"}, ""),
    ):
        with pytest.raises(InferenceServerException, match=f"INVALID_ARGUMENT.*{words}"):
            through_triton(server, lora_name="chat", **fields)


def test_bad_adapters_are_refused_under_a_stream(server, home, faults, expected):
    cut = shutil.copytree(home / "old", home / "cut")
    os.truncate(cut / "adapter_model.safetensors", 3000)
    garbled = shutil.copytree(home / "old", home / "garbled")
    (garbled / "adapter_config.json").write_text("{")
    forged = shutil.copytree(home / "old", home / "forged") / "adapter_model.safetensors"
    save_file(load_file(forged) | {"x\n[trireme] ERROR \x1b[31mforged": torch.zeros(1)}, forged)
    bad = [(name, home / "old", "lora_name") for name in ("", "x" * 129, "a,b", "a\nb", " a")]
    bad += [("a", path, "lora_path") for path in ("", "/a\0b")]
    bad += [("a", home / "absent", "has no folder"), ("a", home / "base", "no adapter_config.json")]
    bad += [("a", cut, "truncated"), ("a", garbled, "adapter_config.json"), ("a", "org/unknown", "org/unknown")]
    bad += [("a", adapt(tiny.gpt2(home / "gpt2"), home / "other").folder, "trained on this base")]
    bad += [("a", forged.parent, "forged")]
    bad += [(f"refused-by-{rank}", home / "old", "on this rank alone") for rank in (0, 1)]
    with faults("slow"):
        stream = begun(server, "")
        for name, path, words in bad:
            status, body = load(server, name, path)
            assert (status, words in str(body)) == (400, True), body
    assert (tokens(stream), listed(server), server.metric("engine_restarts_total")) == (expected[""], [], 0)
    assert (server.process.poll(), "\nError:" in server.log, "\x1b" in server.log) == (None, False, False)


def test_of_simultaneous_loads_each_name_gets_one(server, home):
    with ThreadPoolExecutor(6) as pool:
        statuses = list(pool.map(lambda name: load(server, name, home / "old")[0], "aabbcc"))
        assert (sorted(statuses), sorted(listed(server))) == ([200] * 3 + [400] * 3, ["a", "b", "c"])
        assert list(pool.map(lambda name: unload(server, name)[0], "abc")) == [200] * 3


def test_requests_outlive_their_adapter_s_name_and_one_that_kills_the_engine(server, home, faults, expected):
    assert load(server, "sql", home / "old")[0] == 200
    with faults("hold"):
        streams = {"": begun(server, ""), "old": begun(server, "sql")}
        assert unload(server, "sql")[0] == 200
        with pytest.raises(InferenceServerException, match="'sql' is unknown"):
            begun(server, "sql")
        assert load(server, "sql", home / "new")[0] == 200
        streams["new"] = begun(server, "sql")
        status, body = load(server, "fatal", home / "old")
        assert (status, "died 2 times while it loaded the adapter 'fatal'" in str(body)) == (503, True)
    assert {name: tokens(stream) for name, stream in streams.items()} == expected
    assert (server.log.count("3 requests go on"), listed(server)) == (2, ["sql"])
    assert unload(server, "sql")[0] == 200


def test_an_adapter_that_was_replaced_on_disk_fails_only_its_own_requests(server, home, faults, expected):
    folder = shutil.copytree(home / "old", home / "replaced")
    assert (load(server, "replaced", folder)[0], load(server, "kept", home / "new")[0]) == (200, 200)
    with faults("hold"):
        replaced, kept, plain = (begun(server, name) for name in ("replaced", "kept", ""))
        shutil.copytree(home / "new", folder, dirs_exist_ok=True)
        server.ranks()[1].kill()
    with pytest.raises(
        InferenceServerException, match=r"replaced/adapter_model\.safetensors has changed.*Load it again"
    ):
        replaced.finish()
    assert replaced.joined("output_ids") == expected["old"][: len(replaced.joined("output_ids"))]
    assert (tokens(kept), tokens(plain), listed(server)) == (expected["new"], expected[""], ["kept"])
    assert "The adapter 'replaced' is dropped" in server.log
    with pytest.raises(InferenceServerException, match="has changed"):
        begun(server, "replaced")
    assert load(server, "replaced", folder)[0] == 200
    assert tokens(begun(server, "replaced")) == expected["new"]


def test_a_model_that_was_replaced_on_disk_is_never_adopted(server, llama, home, faults, expected):
    """It ends the server, so it comes last."""
    with faults("hold"):
        stream = begun(server, "")
        save_file({name: 2 * each for name, each in llama.model.state_dict().items()}, home / "base/model.safetensors")
        server.ranks()[0].kill()
    with pytest.raises(InferenceServerException, match=r"model\.safetensors has changed\. Restart the server"):
        stream.finish()
    assert stream.joined("output_ids") == expected[""][: len(stream.joined("output_ids"))]
    assert (server.process.wait(60), "model.safetensors has changed" in server.log) == (1, True)
