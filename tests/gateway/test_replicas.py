"""Two replicas behind vLLM's router."""

import json
import re
import subprocess
import sys

from tests.support import tiny
from tests.support.server import ROOT


def test_conversations_keep_their_replica_and_a_restart_fails_no_request(tmp_path):
    model = tiny.llama(tmp_path, max_position_embeddings=4096)
    flags = ["--model-id", model.folder, "--prefix-cache-tokens=16384", "--policies=cache_aware", "--restarts=1"]
    flags += ["--agents=6", "--turns=4", "--prompt-words=150", "--turn-words=2", "--answer-tokens=32"]
    command = [sys.executable, ROOT / "benchmarks/replicas.py", sys.prefix, *flags]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    routed, restarted = json.loads(result.stdout).values()
    assert routed["hit_rate"] > 0.66  # Only the first of four turns may miss. Round robin gives about 0.5.
    assert (restarted["failures"], restarted["whole"] > 0, restarted["streamed"] > 0) == ([], True, True)


def test_the_docs_give_the_router_s_flags_as_they_are_tested(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from replicas import ROUTER_FLAGS

    assert set(ROUTER_FLAGS) <= set(re.findall(r"--\S+", (ROOT / "docs/replicas.md").read_text()))
