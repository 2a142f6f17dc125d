import shutil
import subprocess
import sys
import time

import pytest
from tritonclient.grpc import InferenceServerClient

from tests.support import tiny
from tests.support.server import ROOT, TRIREME, Server, Stream, run, wait_for
from trireme import LoadError
from trireme.config.options import ModelOptions
from trireme.preflight.setup import prepare
from trireme.repository.configs import write_repository


def files(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {str(path.relative_to(folder)): path.read_text() for path in paths}


def test_the_committed_repository_is_the_generator_s(tmp_path):
    subprocess.run([sys.executable, ROOT / "scripts/generate_config.py", "--output", tmp_path], check=True)
    assert files(tmp_path) == files(ROOT / "model_repository"), "run scripts/generate_config.py"
    assert not any('"/' in text for text in files(tmp_path).values()), "it holds a machine's path"


def test_the_committed_repository_serves(smollm2):
    request = {"text_input": "Once upon a time", "max_tokens": 8}
    with Server.repository(ROOT / "model_repository") as server:
        assert server.generate(**request) == smollm2.generate(**request)


def test_one_triton_loads_and_unloads_two_named_repositories_behind_a_gateway(llama, tmp_path):
    """One was built from a relative path, and is served from elsewhere."""
    gpt2 = tiny.gpt2(tmp_path / "model")
    for name, flags in (("first", ["model/", "--max-input-length", 9]), ("second", [llama.folder])):
        assert run("build", "--model-id", *flags, "--output", name, "--name", name, cwd=tmp_path).returncode == 0
    arguments = ["--model-repository", tmp_path / "second", "--model-control-mode=explicit"]
    with (
        Server.repository(tmp_path / "first", *arguments, cwd="/") as server,
        InferenceServerClient(f"127.0.0.1:{server.grpc_port}") as triton,
        Server.start(
            [TRIREME, "gateway", "--triton", f"127.0.0.1:{server.grpc_port}", "--name", "second"], "Ready:"
        ) as gateway,
    ):

        def answers(model, checkpoint):
            body = server.post(f"{model}/generate", {"input_ids": [5, 6], "max_tokens": 20, "ignore_eos": True})[1]
            return body["output_ids"] == tiny.greedy(checkpoint.model, [5, 6], 20, eos_token_id=None)[0]

        assert [gateway.call(*call)[0] for call in (("/health",), ("/generate", {"inputs": "Hi"}))] == [503, 503]
        for model in ("first", "second", "second_unary"):
            triton.load_model(model)
        assert answers("first", gpt2) and answers("second", llama) and answers("second_unary", llama)
        assert "max_input_tokens is 9" in server.post("first/generate", {"input_ids": [5] * 10})[1]["error"]
        assert gateway.call("/info")[1]["model_id"] == str(llama.folder)
        live = Stream(server.grpc_port, {"input_ids": [5], "ignore_eos": True, "stream": True}, model="second")
        live.next()
        triton.unload_model("second", unload_dependents=True)
        assert len(live.finish().joined("output_ids")) == 511
        wait_for(lambda: len(server.ranks()) == 1)
        assert gateway.call("/health")[0] == 503 and answers("first", gpt2)
        assert server.metric("generated_tokens_total", "first_llm") == 40
        wait_for(lambda: server.metric("engine_up", "second_llm") == 0)  # That is set after its rank has ended.
        assert server.metric("engine_up", "first_llm") == 1
        triton.load_model("second")
        assert answers("second", llama) and gateway.call("/health")[0] == 200


def test_someone_else_s_model_is_not_overwritten(llama, tmp_path):
    (tmp_path / "tokenizer").mkdir()
    (tmp_path / "tokenizer/config.pbtxt").write_text("theirs")
    result = run("build", "--model-id", llama.folder, "--output", tmp_path)
    assert (result.returncode, "another model's" in result.stderr) == (2, True)
    assert files(tmp_path) == {"tokenizer/config.pbtxt": "theirs"}


def test_options_survive_the_repository_and_a_newer_format_is_refused():
    options = ModelOptions.parse({"revision": "123", "num_shard": 2, "sharded": True, "cuda_memory_fraction": 0.5})
    assert ModelOptions.from_parameters(options.to_parameters()) == options
    with pytest.raises(LoadError, match=r"format version 2.*Upgrade Trireme"):
        ModelOptions.from_parameters(options.to_parameters() | {"format_version": "2"})


def rebuild(repository, **flags):
    """The models in whose folders something got a new time."""

    def times():
        return {path: path.stat().st_ctime_ns for path in repository.rglob("*")}

    before = times()
    time.sleep(0.02)  # A file's times come from a coarse clock.
    write_repository(prepare(ModelOptions.parse(flags)), repository)
    return {path.relative_to(repository).parts[0] for path, moment in times().items() if before.get(path) != moment}


def test_a_build_touches_only_the_models_that_must_be_reloaded(llama, tmp_path):
    folder, repository = shutil.copytree(llama.folder, tmp_path / "model"), tmp_path / "repository"
    steps = {"ensemble", "tokenizer", "llm", "detokenizer"}
    assert rebuild(repository, model_id=folder) == steps | {"ensemble_unary"}
    (folder / "README.md").touch()
    assert rebuild(repository, model_id=folder) == set()
    (folder / "model.safetensors").touch()
    assert rebuild(repository, model_id=folder) == steps
    assert rebuild(repository, model_id=folder) == set()

    (repository / "llm/1/__pycache__").unlink()
    (repository / "llm/1/__pycache__/model.pyc").mkdir(parents=True)  # As in a repository of an older Trireme.
    with (repository / "llm/config.pbtxt").open() as being_read:
        old = (repository / "llm/config.pbtxt").read_text()
        assert rebuild(repository, model_id=folder, max_total_tokens=99) == steps
        assert being_read.read() == old != (repository / "llm/config.pbtxt").read_text()
    assert [path.name for path in (repository / "ensemble/1").iterdir()] == [".keep"]


def test_the_adapters_model_goes_with_its_flag_unless_it_is_someone_else_s(llama, tmp_path):
    adapters = tmp_path / "ensemble_adapters"
    assert adapters.name in rebuild(tmp_path, model_id=llama.folder, allow_adapter_updates=True)
    rebuild(tmp_path, model_id=llama.folder)
    assert not adapters.exists()
    shutil.copytree(tmp_path / "llm", adapters)
    (adapters / "config.pbtxt").write_text("theirs")
    assert rebuild(tmp_path, model_id=llama.folder) == set() and adapters.exists()
