"""Measures Trireme beside llama.cpp, vLLM and its own engine, with every server up and all taking turns.

A side is `trireme`, `engine` (without Triton) or `llama.cpp`, perhaps with `:int8` or `:int4`; or `vllm`, perhaps
with `:float32`. `trireme-shards` has two shards, and `trireme-gateway` is called through OpenAI's route.
`trireme-other` and `trireme-other-gateway` are served from the checkout in --other, which compares two commits.
In place of a workload, `perplexity` scores real text.
"""

import argparse
import json
import logging
import math
import os
import re
import subprocess
import tempfile
import time
import urllib.request
import uuid
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from dataclasses import asdict
from pathlib import Path

import corpus
import machine_limits
import servers
from rich.console import Console

from trireme.cli.bench.command import table
from trireme.cli.bench.openai import OpenAITarget
from trireme.cli.bench.plot import plot
from trireme.cli.bench.run import measure
from trireme.cli.bench.targets import ServerTarget, Target, ordinary_ids
from trireme.cli.bench.workloads import WORKLOADS, Timing
from trireme.client import Client
from trireme.config.options import DEFAULT_MODEL, ModelOptions
from trireme.config.request import Request, SamplingParams
from trireme.host import available_cores
from trireme.preflight.check import fetch
from trireme.runtime.supervisor import Supervisor

GGUF_TYPES = {"": "BF16", "int8": "Q8_0", "int4": "Q4_0"}


class EngineTarget:
    """The engine's processes, with no Triton before them."""

    def __init__(self, name: str, engine: Supervisor) -> None:
        self.name = name
        self.processes: list[int] = []
        self._engine = engine

    def run(self, prompts: list[list[int]], new_tokens: int, clients: int) -> list[Timing]:
        left = prompts[::-1]
        live: dict[str, list[float]] = {}  # When each request was sent, and when each of its tokens came.
        timings = []
        while left or live:
            while left and len(live) < clients:
                live[id := uuid.uuid4().hex] = [time.perf_counter()]
                request = Request(left.pop(), SamplingParams(max_tokens=new_tokens, ignore_eos=True), [])
                self._engine.submit(id, self._engine.admit(request))
            for update in self._engine.poll():
                live[update.id].append(time.perf_counter())
                if update.finish_reason:
                    sent, *times = live.pop(update.id)
                    timings.append(Timing(times[0] - sent, times[-1] - sent, len(times)))
        return timings


def peer(command: list[str], **environment: str) -> AbstractContextManager[servers.Running]:
    [port] = servers.free_ports(1)

    def ready(_: str) -> bool:
        time.sleep(0.2)
        with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5):
            return True
        return False

    return servers.running(
        [*command, "--host", "127.0.0.1", "--port", str(port)], port, ready, os.environ | environment
    )


def quantized(tree: Path, gguf: Path, kind: str, folder: str) -> str:
    if kind == "BF16":
        return str(gguf)
    command = [str(tree / "build/bin/llama-quantize"), str(gguf), f"{folder}/{kind}.gguf", kind]
    subprocess.run(command, check=True, capture_output=True)
    return command[2]


def llama_cpp(tree: Path, gguf: Path, kind: str, folder: str) -> AbstractContextManager[servers.Running]:
    flags = f"-t {available_cores()} -fa on -np 16 -c 20480 -ub 1024 --cache-ram 0".split()
    return peer([str(tree / "build/bin/llama-server"), "-m", quantized(tree, gguf, kind, folder), *flags])


def vllm(venv: Path, model: Path, dtype: str, cache_gib: int) -> AbstractContextManager[servers.Running]:
    command = [str(venv / "bin/python"), "-m", "vllm.entrypoints.openai.api_server", "--model", str(model)]
    return peer(
        [*command, "--dtype", dtype, "--max-model-len", "2048", "--max-num-seqs", "16"],
        PATH=f"{venv}/bin:{os.environ['PATH']}",
        LD_PRELOAD=f"libtcmalloc_minimal.so.4:{venv}/lib/libiomp5.so",
        VLLM_CPU_KVCACHE_SPACE=str(cache_gib),
        VLLM_CPU_OMP_THREADS_BIND=f"0-{available_cores() - 1}",
        VLLM_HOST_IP="127.0.0.1",
        VLLM_NO_USAGE_STATS="1",
    )


def start(side: str, arguments: argparse.Namespace, stack: ExitStack) -> Target:
    program, _, scheme = side.partition(":")
    options = ModelOptions(arguments.model_id, quantize=scheme or None)
    began = time.perf_counter()
    if program == "engine":
        return EngineTarget(side, stack.enter_context(closing(Supervisor(fetch(options)))))
    if program.startswith("trireme"):
        flags = [f"--model-id={options.model_id}", f"--quantize={scheme}", *["--num-shard=2"] * ("shards" in program)]
        checkout = arguments.other if program.startswith("trireme-other") else None
        served = stack.enter_context(servers.trireme(*flags, checkout=checkout))
        target: Target = OpenAITarget(side, served.gateway) if "gateway" in side else ServerTarget(served.address, side)
        target.run([[1, 2, 3]], 1, 1)
        print(f"{side}: {time.perf_counter() - began:.1f} s from start to first token", flush=True)
        return target
    if program == "llama.cpp":
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        side = f"llama.cpp {GGUF_TYPES[scheme]}"
        server = llama_cpp(arguments.llama_cpp, arguments.gguf, GGUF_TYPES[scheme], folder)
    else:
        model = fetch(ModelOptions(options.model_id)).bundle.base.folder
        server = vllm(arguments.vllm, model, scheme or "bfloat16", arguments.vllm_cache)
    return OpenAITarget(side, f"http://{stack.enter_context(server).address}")


def perplexity(side: str, arguments: argparse.Namespace) -> float:
    """As llama-perplexity has it: over the second half of each window."""
    program, _, scheme = side.partition(":")
    if program == "llama.cpp":
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "text").write_text(corpus.text())
            model = quantized(arguments.llama_cpp, arguments.gguf, GGUF_TYPES[scheme], folder)
            command = [f"{arguments.llama_cpp}/build/bin/llama-perplexity", "-m", model, "-f", f"{folder}/text"]
            flags = f"-c {corpus.WINDOW} -t {available_cores()} -fa on".split()
            output = subprocess.check_output([*command, *flags], stderr=subprocess.STDOUT, text=True)
        return float(re.findall(r"Final estimate: PPL = ([\d.]+)", output)[0])
    scores = []
    with servers.trireme(f"--model-id={arguments.model_id}", f"--quantize={scheme}") as server:
        client = Client(server.address)
        for ids in corpus.windows(fetch(ModelOptions(arguments.model_id))):
            [scored] = client.generate(SamplingParams(input_ids=tuple(ids), max_tokens=1, return_prompt_log_probs=True))
            scores += [token.logprob or 0.0 for token in (scored.details.prompt or [])[corpus.WINDOW // 2 + 1 :]]
    return math.exp(-sum(scores) / len(scores))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", help="WORKLOAD=SIDE,SIDE…")
    parser.add_argument("--model-id", default=DEFAULT_MODEL)
    parser.add_argument("--llama-cpp", type=Path, help="Its source tree, with a build in build/")
    parser.add_argument("--gguf", type=Path, help="The same model, converted to BF16")
    parser.add_argument("--vllm", type=Path, help="A virtual environment that has it")
    parser.add_argument("--vllm-cache", type=int, default=1, help="In GiB. It must hold all of a workload's clients")
    parser.add_argument("--other", type=Path, help="Another checkout of Trireme, in which scripts/setup has run")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--output", type=Path, help="Where to write .json and .svg files")
    arguments = parser.parse_args()
    logging.getLogger("trireme.cli.bench").addHandler(logging.StreamHandler())
    logging.getLogger("trireme.cli.bench").setLevel(logging.INFO)
    runs = {name: sides.split(",") for name, sides in (run.split("=") for run in arguments.runs)}
    if not arguments.other and any("trireme-other" in side for sides in runs.values() for side in sides):
        parser.error("the side trireme-other needs --other")
    for side in runs.pop("perplexity", []):
        print(f"{side}: perplexity {perplexity(side, arguments):.2f}", flush=True)
    ids = ordinary_ids(fetch(ModelOptions(arguments.model_id)))
    figures = []
    with ExitStack() as stack:
        sides = dict.fromkeys(side for own in runs.values() for side in own)
        # vLLM compiles for minutes, so it goes first.
        targets = {side: start(side, arguments, stack) for side in sorted(sides, key=lambda side: "vllm" not in side)}
        for name, own in runs.items():
            figures += measure(WORKLOADS[name], [targets[side] for side in own], ids, arguments.repeats)
            reads, products = machine_limits.bytes_per_second(1 << 28), machine_limits.operations_per_second()
            print(f"Limits after {name}: {reads / 1e9:.1f} GB/s, {products / 1e9:.0f} GFLOP/s", flush=True)
    Console(width=140).print(table(arguments.model_id, figures))
    if arguments.output:
        arguments.output.with_suffix(".json").write_text(json.dumps([*map(asdict, figures)], indent=1))
        arguments.output.with_suffix(".svg").write_text(plot(arguments.model_id, figures))


if __name__ == "__main__":
    main()
