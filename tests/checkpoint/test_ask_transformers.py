import subprocess
from unittest.mock import Mock

from tests.support import tiny
from trireme.checkpoint import ask_transformers
from trireme.checkpoint.config import Config
from trireme.checkpoint.files import tokenizer_files
from trireme.models.fallback import spec
from trireme.text.tokenizer import converted


def test_the_tests_forked_children_answer_as_real_ones_do(tmp_path, monkeypatch):
    folder = tiny.model(tmp_path / "model", "apertus").folder

    def answers(cache):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / cache))
        tokenizer = converted(tokenizer_files(folder), "apertus")
        return tokenizer.read_text(), spec.ask_transformers(Config.read(folder / "config.json"), False)

    real_run = Mock(wraps=subprocess.run)
    monkeypatch.setattr(subprocess, "run", real_run)
    forked = answers("forked")
    assert real_run.call_count == 0
    monkeypatch.setattr(ask_transformers, "subprocess", subprocess)
    assert answers("real") == forked
    assert real_run.call_count == 2
