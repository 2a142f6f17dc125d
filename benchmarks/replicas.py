"""Runs two replicas behind vLLM's router. Compares the prefix hit rate of its policies, then restarts one under load.

The load is that of agents: each has a long prompt of its own, and sends its whole conversation again at every turn.
The clients never retry. Half of their requests are streamed.
"""

import argparse
import asyncio
import json
import random
import sys
import tempfile
import time
import urllib.request
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import aiohttp
import corpus
import servers
from prometheus_client.parser import text_string_to_metric_families

from trireme.config.options import DEFAULT_MODEL

POLICIES = ("round_robin", "cache_aware")
ROUTER_FLAGS = (  # docs/replicas.md gives the reasons.
    "--cb-failure-threshold=1",
    "--cb-timeout-duration-secs=1",
    "--retry-initial-backoff-ms=200",
    "--health-check-interval-secs=1",
    "--worker-startup-check-interval=1",
)
# The router needs the /render route to see the prefix of a request that has tools.
_TOOLS = [{"type": "function", "function": {"name": "search", "parameters": {"type": "object"}}}]
_WORDS = corpus.text().split()
_PATIENCE_SECONDS = 120


class Replica:
    """A `trireme serve` that keeps its ports when it is restarted."""

    def __init__(self, flags: Sequence[str]) -> None:
        self._port, *others = servers.free_ports(4)
        self.url = f"http://127.0.0.1:{self._port}"
        self._command = [str(Path(sys.executable).with_name("trireme")), "serve", *flags, f"--port={self._port}"]
        self._command += [
            f"--{name}-port={port}" for name, port in zip(("http", "grpc", "metrics"), others, strict=True)
        ]
        self._running = ExitStack()

    def start(self) -> None:
        self._running.enter_context(servers.running(self._command, self._port, lambda log: "Ready:" in log))

    def stop(self) -> None:
        """Sends SIGTERM, and waits until it has drained and exited."""
        self._running.close()

    def metrics(self) -> dict[str, float]:
        with urllib.request.urlopen(f"{self.url}/metrics", timeout=30) as response:
            families = text_string_to_metric_families(response.read().decode())
        return {sample.name: sample.value for family in families for sample in family.samples}


def router(venv: Path, policy: str, replicas: Sequence[Replica]) -> AbstractContextManager[servers.Running]:
    [metrics_port] = servers.free_ports(1)
    command = [str(venv / "bin/vllm-router"), f"--policy={policy}", *ROUTER_FLAGS]
    command += ["--prometheus-host=127.0.0.1", f"--prometheus-port={metrics_port}"]
    return servers.peer([*command, "--worker-urls", *(replica.url for replica in replicas)])


@dataclass(frozen=True)
class Workload:
    agents: int
    turns: int
    prompt_words: int
    turn_words: int  # What a tool returned.
    answer_tokens: int


class Failure(Exception):
    pass


class Agents:
    """Clients of one router, and how their requests ended."""

    def __init__(self, session: aiohttp.ClientSession, workload: Workload) -> None:
        self._session = session
        self._workload = workload
        self.answered: Counter[str] = Counter()
        self.failures: list[str] = []
        self.longest_seconds = 0.0
        self.is_stopping = False

    async def converse(self, seed: str) -> None:
        """No two seeds give a common prefix."""
        generator = random.Random(seed)

        def message(role: str, words: int) -> dict[str, str]:
            return {"role": role, "content": " ".join(generator.choices(_WORDS, k=words))}

        messages = [message("system", self._workload.prompt_words)]
        for _ in range(self._workload.turns):
            if self.is_stopping:
                return
            # A tool's time. Agents in lockstep would each meet the same replica at every turn of a round robin.
            await asyncio.sleep(generator.uniform(0, 0.1))
            messages.append(message("user", self._workload.turn_words))
            answer = await self._ask(messages, stream=generator.random() < 0.5)
            messages.append({"role": "assistant", "content": answer})

    async def keep_conversing(self, seed: str) -> None:
        for number in count():
            if self.is_stopping:
                return
            await self.converse(f"{seed} {number}")

    async def _ask(self, messages: list[dict[str, str]], stream: bool) -> str:
        body: dict[str, Any] = {"messages": messages, "max_tokens": self._workload.answer_tokens}
        body |= {"temperature": 0, "ignore_eos": True, "tools": _TOOLS, "tool_choice": "none"}
        if stream:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        began = time.monotonic()
        try:
            async with self._session.post("/v1/chat/completions", json=body) as response:
                text = await response.text()
            if response.status != 200:
                raise Failure(f"{response.status} {text}")
            answer, tokens = _read_stream(text) if stream else _read_whole(text)
            if tokens != self._workload.answer_tokens:
                raise Failure(f"An answer has {tokens} tokens.")
        except (Failure, aiohttp.ClientError, TimeoutError) as error:
            self.failures.append(repr(error))
            return ""
        self.answered["streamed" if stream else "whole"] += 1
        self.longest_seconds = max(self.longest_seconds, time.monotonic() - began)
        return answer


def _read_whole(text: str) -> tuple[str, int]:
    body = json.loads(text)
    return body["choices"][0]["message"]["content"] or "", body["usage"]["completion_tokens"]


def _read_stream(text: str) -> tuple[str, int]:
    events = [line.removeprefix("data: ") for line in text.split("\n") if line.startswith("data: ")]
    chunks = [json.loads(event) for event in events if event != "[DONE]"]
    if events[-1:] != ["[DONE]"] or any("error" in chunk for chunk in chunks):
        raise Failure(f"A stream ends with {events[-2:]}")
    pieces = [choice["delta"].get("content") or "" for chunk in chunks for choice in chunk["choices"]]
    return "".join(pieces), chunks[-1]["usage"]["completion_tokens"]


async def hit_rate(address: str, replicas: Sequence[Replica], workload: Workload, seed: str) -> dict[str, Any]:
    """Each agent has one conversation, which neither replica has seen."""
    before = [replica.metrics() for replica in replicas]
    async with aiohttp.ClientSession(f"http://{address}") as session:
        agents = Agents(session, workload)
        await asyncio.gather(*(agents.converse(f"{seed} {agent}") for agent in range(workload.agents)))
    after = [replica.metrics() for replica in replicas]

    def gains(name: str) -> list[int]:
        return [int(new[name] - old[name]) for old, new in zip(before, after, strict=True)]

    prompt, cached = sum(gains("trireme_prompt_tokens_total")), sum(gains("trireme_cached_prompt_tokens_total"))
    return {
        "hit_rate": round(cached / prompt, 3),
        "prompt_tokens": prompt,
        "computed_tokens": prompt - cached,
        "requests_by_replica": gains("tgi_request_success"),
        "failures": agents.failures,
    }


def _wait_until(replica: Replica, metric: str, least: int) -> int:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while (value := int(replica.metrics()[metric])) < least:
        if time.monotonic() > deadline:
            raise SystemExit(f"{metric} of {replica.url} did not reach {least} in {_PATIENCE_SECONDS} s.")
        time.sleep(0.02)
    return value


def _restart(replica: Replica, workload: Workload) -> int:
    """Stops it while it is answering, and waits until the router uses it again. Returns how many it was answering."""
    running = _wait_until(replica, "vllm:num_requests_running", max(workload.agents // 4, 1))
    replica.stop()
    replica.start()
    _wait_until(replica, "tgi_request_success", workload.agents)
    return running


async def restarts(address: str, replicas: Sequence[Replica], workload: Workload, times: int) -> dict[str, Any]:
    """The replicas take turns, as in a rolling update."""
    async with aiohttp.ClientSession(f"http://{address}") as session:
        agents = Agents(session, workload)
        load = asyncio.gather(*(agents.keep_conversing(f"restart {agent}") for agent in range(workload.agents)))
        try:
            running = [await asyncio.to_thread(_restart, replicas[number % 2], workload) for number in range(times)]
        finally:
            agents.is_stopping = True
            await load
    return {
        "running_at_each_stop": running,
        **agents.answered,
        "longest_seconds": round(agents.longest_seconds, 1),
        "failures": agents.failures,
    }


@contextmanager
def two_replicas(flags: Sequence[str]) -> Iterator[list[Replica]]:
    replicas = [Replica(flags), Replica(flags)]
    with ExitStack() as stack:
        for replica in replicas:
            stack.callback(replica.stop)
            replica.start()
        yield replicas


def save_tiny_model(folder: str) -> None:
    """A random Llama with a real tokenizer and chat template. A hit rate does not depend on the weights."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    tokenizer.save_pretrained(folder)
    sizes: dict[str, Any] = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "vocab_size": len(tokenizer), "max_position_embeddings": 8192}
    transformers.set_seed(0)
    transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**sizes)).save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other flags go to `trireme serve`.", allow_abbrev=False
    )
    parser.add_argument("venv", type=Path, help="A virtual environment that has vllm-router.")
    parser.add_argument("--model-id", help="Default: a tiny random Llama.")
    parser.add_argument("--agents", type=int, default=16)
    parser.add_argument("--turns", type=int, default=6)
    parser.add_argument("--prompt-words", type=int, default=600)
    parser.add_argument("--turn-words", type=int, default=40)
    parser.add_argument("--answer-tokens", type=int, default=32)
    parser.add_argument("--policies", nargs="*", default=POLICIES)
    parser.add_argument("--restarts", type=int, default=2)
    options, flags = parser.parse_known_args()
    if options.agents < 2:
        parser.error("One agent would leave a replica idle. Set --agents to 2 or more.")
    workload = Workload(options.agents, options.turns, options.prompt_words, options.turn_words, options.answer_tokens)
    results = {}
    with ExitStack() as stack:
        if not (model := options.model_id):
            save_tiny_model(model := stack.enter_context(tempfile.TemporaryDirectory()))
        replicas = stack.enter_context(two_replicas([f"--model-id={model}", *flags]))
        for policy in options.policies:
            with router(options.venv, policy, replicas) as running:
                results[policy] = asyncio.run(hit_rate(running.address, replicas, workload, seed=policy))
        with router(options.venv, "cache_aware", replicas) as running:
            results["restarts"] = asyncio.run(restarts(running.address, replicas, workload, options.restarts))
    print(json.dumps(results, indent=2))
    sys.exit(any(result["failures"] for result in results.values()))


if __name__ == "__main__":
    main()
