"""The commands and scripts that call a running server."""

import csv
import json
import subprocess
import sys

from tests.support import tiny
from tests.support.server import ROOT, Server, run


def test_generate(smollm2):
    port = ("--grpc-port", smollm2.grpc_port)
    expected = smollm2.generate(text_input="Once upon a time", max_tokens=12)["text_output"]
    assert run("generate", "Once upon a time", "--max-tokens", 12, *port).stdout == expected + "\n"
    assert "Paris" in run("generate", "--chat", "What is the capital of France?", *port).stdout
    refused = run("generate", "Hi", "--max-tokens", 9000, *port)
    assert (refused.returncode, "max_total_tokens is 8192" in refused.stderr) == (2, True)


def test_perf_analyzer_completes_a_sweep(smollm2, tmp_path):
    flags = ["-u", f"127.0.0.1:{smollm2.grpc_port}", "--concurrency-range", "4:8:4", "-f", tmp_path / "sweep.csv"]
    # Whether a machine is steady enough for its figures to settle is not under test.
    flags += ["--stability-percentage", "999", "--measurement-request-count", "8"]
    subprocess.run([sys.executable, ROOT / "scripts/run_perf_analyzer.py", *flags], check=True, timeout=300)
    rows = list(csv.DictReader((tmp_path / "sweep.csv").read_text().splitlines()))
    assert sorted(row["Concurrency"] for row in rows) == ["4", "8"]
    assert all(float(row["Inferences/Second"]) > 0 for row in rows)


def test_bench_runs_every_workload_on_both_sides(tmp_path):
    tiny.llama(tmp_path, max_position_embeddings=2048)
    with Server.serve("--model-id", tmp_path) as server:
        result = run("bench", "--grpc-port", server.grpc_port, "--repeats", 1, "--json", tmp_path / "bench.json")
        assert result.returncode == 0, result.stderr
        warm_up = 4 * (1 + 16 + 1 + 8)
        assert server.metric("generated_tokens_total") == warm_up + 2 * 128 + 32 * 128 + 2 * 1 + 16 * 32
    rows = json.loads((tmp_path / "bench.json").read_text())["results"]
    targets = ("trireme", "transformers bfloat16")
    assert [(row["workload"], row["target"]) for row in rows] == [(f"W{n}", name) for n in "1234" for name in targets]
    assert "W4 shared prefix" in result.stdout
