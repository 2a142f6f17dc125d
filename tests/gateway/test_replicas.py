"""Two replicas behind vLLM's router."""

import json
import re
import subprocess
import sys

from tests.support import tiny
from tests.support.server import ROOT


def test_a_restart_behind_the_router_fails_no_request(tmp_path):
    """A light load is the harder one: few failures tell the router that a replica has gone."""
    model = tiny.llama(tmp_path, max_position_embeddings=4096)
    flags = ["--model-id", model.folder, "--policies", "--restarts=1"]  # No hit rates, which depend on timing.
    flags += ["--agents=2", "--prompt-words=50", "--turn-words=5", "--answer-tokens=100"]
    command = [sys.executable, ROOT / "benchmarks/replicas.py", sys.prefix, *flags]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    outcome = json.loads(result.stdout)["restarts"]
    assert (outcome["failures"], outcome["whole"] > 0, outcome["streamed"] > 0) == ([], True, True)


def test_the_docs_give_the_router_s_flags_as_they_are_tested(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from replicas import ROUTER_FLAGS

    assert set(ROUTER_FLAGS) <= set(re.findall(r"--\S+", (ROOT / "docs/replicas.md").read_text()))
