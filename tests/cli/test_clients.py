"""The commands and scripts that call a running server."""

import csv
import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from xml.etree import ElementTree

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
    subprocess.run([sys.executable, ROOT / "benchmarks/run_perf_analyzer.py", *flags], check=True, timeout=300)
    rows = list(csv.DictReader((tmp_path / "sweep.csv").read_text().splitlines()))
    assert sorted(row["Concurrency"] for row in rows) == ["4", "8"]
    assert all(float(row["Inferences/Second"]) > 0 for row in rows)


class Peer(BaseHTTPRequestHandler):
    """OpenAI's completions route. The server's `shortfall` is how many tokens it withholds."""

    def do_GET(self):
        self.reply(json.dumps({"data": [{"id": "tiny"}]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        assert (self.path, body["model"], body["ignore_eos"]) == ("/v1/completions", "tiny", True)
        self.server.prompts.append(body["prompt"])
        usage = {"prompt_tokens": len(body["prompt"]), "completion_tokens": body["max_tokens"] - self.server.shortfall}
        events = [{"choices": [{"text": "a"}]}] * body["max_tokens"] + [{"choices": [], "usage": usage}]
        self.reply("".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n")

    def reply(self, text):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


def test_bench_runs_every_workload_on_every_side(tmp_path):
    tiny.llama(tmp_path, max_position_embeddings=7128)
    with Server.serve("--model-id", tmp_path) as server, ThreadingHTTPServer(("127.0.0.1", 0), Peer) as peer:
        peer.prompts, peer.shortfall = [], 0
        peer.socket.listen(64)
        threading.Thread(target=peer.serve_forever, daemon=True).start()
        flags = [
            "--grpc-port",
            server.grpc_port,
            "--repeats",
            1,
            "--peer",
            f"other=http://127.0.0.1:{peer.server_port}",
        ]
        result = run("bench", *flags, "--json", tmp_path / "bench.json", "--plot", tmp_path / "bench.svg")
        assert result.returncode == 0, result.stderr
        warm_up = 4 * (1 + 16 + 1 + 8 + 1)
        assert server.metric("generated_tokens_total") == warm_up + 2 * 128 + 32 * 128 + 2 * 1 + 16 * 32 + 128
        assert len({tuple(prompt[:1024]) for prompt in peer.prompts if len(prompt) == 1056}) == 1
        assert len(peer.prompts[-1]) == 7000
        peer.shortfall = 1
        cheated = run("bench", *flags, "--workloads", "W1", "--baseline", "none")
        assert (cheated.returncode, "other gave 127 tokens where 128" in cheated.stderr) == (1, True)
        peer.shutdown()
    rows = json.loads((tmp_path / "bench.json").read_text())["results"]
    targets = ("trireme", "other", "transformers bfloat16")
    assert [(row["workload"], row["target"]) for row in rows] == [(f"W{n}", name) for n in "12345" for name in targets]
    assert all(row["first_token_p99_ms"] >= row["first_token_ms"] > 0 and row["peak_bytes"] for row in rows)
    assert "W4 shared prefix" in result.stdout
    assert len(ElementTree.parse(tmp_path / "bench.svg").findall("{*}rect")) == 1 + len(rows)
