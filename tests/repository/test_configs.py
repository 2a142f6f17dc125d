import subprocess
import sys

import pytest

from tests.support import tiny
from tests.support.server import ROOT, Server, run
from trireme import LoadError
from trireme.options import ModelOptions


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


def test_a_repository_built_from_a_relative_path_serves_from_elsewhere(tmp_path):
    checkpoint = tiny.gpt2(tmp_path / "model")
    assert (
        run("build", "--model-id", "model/", "--output", "built", "--max-input-length", 9, cwd=tmp_path).returncode == 0
    )
    with Server.repository(tmp_path / "built", cwd="/") as server:
        answer = server.generate(input_ids=[5, 6], ignore_eos=True)["output_ids"]
        assert answer == tiny.greedy(checkpoint.model, [5, 6], 126, eos_token_id=None)[0]
        assert "max_input_tokens is 9" in server.post("ensemble/generate", {"input_ids": [5] * 10})[1]["error"]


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
