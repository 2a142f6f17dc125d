"""Measures the response path, from the engine's outbox to a client, over a model that does nothing.

Triton and the gateway are real. The engine is null_engine.py, which says one word in each step of a set length.
"""

import argparse
import asyncio
import json
import re
import sysconfig
import tempfile
import time
import venv
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import aiohttp
import psutil
import servers
from tritonclient.grpc.aio import InferenceServerClient

from trireme.client import input_tensor
from trireme.config.options import ModelOptions
from trireme.preflight.check import fetch

HERE = Path(__file__).resolve().parent
OWN_HOPS = ("engine", "llm", "detokenizer", "gateway")  # The processes that run Trireme's code.
HOPS = (*OWN_HOPS, "tritonserver")
# Each token is a space and a word in lower case. Nothing else in a response looks so.
WORD = re.compile(rb" [a-z]")


@dataclass(frozen=True)
class Workload:
    name: str
    streams: int
    step_seconds: float
    tokens: int  # In each stream.


WARM_UP = Workload("warm-up", 16, 0.02, 20)
WORKLOADS = (
    Workload("alone", 16, 0.05, 160),  # Steps so slow that each token has a response of its own.
    Workload("light", 16, 0.02, 300),  # As in W2.
    Workload("saturated", 256, 0.008, 1000),  # The model offers 32,000 tokens a second.
)


@dataclass(frozen=True)
class Result:
    tokens_per_second: float
    tokens_per_response: float
    # The longest time between the first and the last token that shared a response, in seconds.
    longest_wait: float
    delays: list[float]  # From a token's step to its client, in seconds.
    cpu_per_response: dict[str, float]  # In seconds, for each hop.

    @property
    def own_cpu(self) -> float:
        return sum(self.cpu_per_response[hop] for hop in OWN_HOPS)


@dataclass(frozen=True)
class Side:
    """A running server of one checkout."""

    served: servers.Served
    folder: Path  # Shared with its engine.
    words: list[int]

    def measure(self, workload: Workload, route: str) -> Result:
        script = {"tokens": self.words, "step_seconds": workload.step_seconds}
        (self.folder / "script.json").write_text(json.dumps(script))
        (self.folder / "times.jsonl").write_text("")
        cpu_before = self._cpu_microseconds()
        began = time.monotonic()
        arrivals = asyncio.run(self._run_clients(workload, route))
        seconds = time.monotonic() - began
        cpu = self._cpu_microseconds() - cpu_before

        made_at = dict(map(json.loads, (self.folder / "times.jsonl").read_text().splitlines()))
        waits: list[float] = []
        delays: list[float] = []
        for stream, responses in enumerate(arrivals):
            if sum(count for _, count in responses) != workload.tokens:
                raise SystemExit(f"Stream {stream} did not get its {workload.tokens} tokens.")
            times = iter(made_at[stream])
            for arrived_at, count in responses:
                shared = [next(times) for _ in range(count)]
                waits.append(shared[-1] - shared[0])
                delays += [arrived_at - made for made in shared]
        return Result(
            tokens_per_second=len(delays) / seconds,
            tokens_per_response=len(delays) / len(waits),
            longest_wait=max(waits),
            delays=sorted(delays),
            cpu_per_response={hop: cpu[hop] / 1e6 / len(waits) for hop in HOPS},
        )

    async def _run_clients(self, workload: Workload, route: str) -> list[list[tuple[float, int]]]:
        """For each stream: when each of its responses came, and how many tokens it had."""
        async with (
            aiohttp.ClientSession(self.served.gateway, connector=aiohttp.TCPConnector(limit=0)) as session,
            InferenceServerClient(self.served.address) as triton,
        ):

            async def client(stream: int) -> list[tuple[float, int]]:
                if route == "grpc":
                    responses = grpc_responses(triton, stream, workload.tokens)
                else:
                    responses = gateway_responses(session, route, stream, workload.tokens)
                return [(time.monotonic(), count) async for data in responses if (count := len(WORD.findall(data)))]

            return await asyncio.gather(*map(client, range(workload.streams)))

    def _cpu_microseconds(self) -> Counter[str]:
        """So far, for each hop."""
        root = psutil.Process(self.served.process.pid)
        used = Counter[str]()
        for process in (root, *root.children(recursive=True)):
            times = process.cpu_times()
            used[hop_of(process)] += round(1e6 * (times.user + times.system))
        return used


def hop_of(process: psutil.Process) -> str:
    command = " ".join(process.cmdline())
    if model := re.search(r"/(\w+)/1/model\.py", command):
        return model[1]
    if "--rank" in command:
        return "engine"
    return "tritonserver" if "--model-repository" in command else "gateway"


async def gateway_responses(session: aiohttp.ClientSession, route: str, seed: int, tokens: int) -> AsyncIterator[bytes]:
    prompt = {"messages": [{"role": "user", "content": "Go on."}]} if route == "chat" else {"prompt": "Go on."}
    path = "/v1/chat/completions" if route == "chat" else "/v1/completions"
    body = prompt | {"max_tokens": tokens, "seed": seed, "stream": True}
    async with session.post(path, json=body, raise_for_status=True) as response:
        async for line in response.content:
            yield line


async def grpc_responses(triton: InferenceServerClient, seed: int, tokens: int) -> AsyncIterator[bytes]:
    async def request() -> AsyncIterator[dict[str, object]]:
        fields = {"text_input": "Go on.", "max_tokens": tokens, "seed": seed, "stream": True}
        yield {"model_name": "ensemble", "inputs": [input_tensor(name, value) for name, value in fields.items()]}

    async for result, error in triton.stream_infer(request()):
        if error:
            raise error
        yield result.as_numpy("text_output").item()


def one_token_words() -> list[int]:
    """The ids of those words in opticks.txt that the default model's tokenizer has as one token."""
    tokenizer = fetch(ModelOptions()).tokenizer()
    words = re.findall(r" [a-z]+\b", (HERE / "opticks.txt").read_text())
    return [ids[0] for word in words if len(ids := tokenizer.encode(word, add_special_tokens=False)) == 1]


def make_environment(home: Path, checkout: Path) -> None:
    """A virtual environment with the checkout's code, this environment's libraries, and the null engine."""
    venv.create(home, symlinks=True)
    lines = [str(checkout / "python_models"), sysconfig.get_path("purelib"), str(HERE)]
    if "uvloop" not in (checkout / "pyproject.toml").read_text():  # uvicorn would use it, just as it is there.
        lines.append("import sys; sys.modules['uvloop'] = None")
    lines.append("import null_engine; null_engine.take_over()")
    next(home.glob("lib/*/site-packages")).joinpath("benchmark.pth").write_text("\n".join(lines))
    command = home / "bin/trireme"
    command.write_text(f"#!{home}/bin/python\nfrom trireme.cli.main import main\nmain()\n")
    command.chmod(0o700)


@contextmanager
def serving(checkout: Path, flags: list[str], words: list[int]) -> Iterator[Side]:
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder, ".venv")
        make_environment(home, checkout)
        with servers.trireme("--max-concurrent-requests=256", *flags, checkout=Path(folder)) as served:
            yield Side(served, home, words)


def row(side: str, workload: Workload, result: Result) -> list[str]:
    delays = result.delays
    return [
        side,
        workload.name,
        f"{result.tokens_per_second:,.0f}",
        f"{result.tokens_per_response:.1f}",
        f"{1e3 * result.longest_wait:.0f}",
        f"{1e3 * median(delays):.0f}, {1e3 * delays[len(delays) * 99 // 100]:.0f}, {1e3 * delays[-1]:.0f}",
        *(f"{1e6 * result.cpu_per_response[hop]:.0f}" for hop in HOPS),
        f"{1e6 * result.own_cpu:.0f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to this checkout's `trireme serve`.")
    parser.add_argument("--other", type=Path, help="Another checkout to compare with. It needs no .venv of its own.")
    parser.add_argument("--route", choices=("chat", "completions", "grpc"), default="chat")
    parser.add_argument("--only", nargs="+", choices=[workload.name for workload in WORKLOADS])
    arguments, flags = parser.parse_known_args()
    workloads = [workload for workload in WORKLOADS if not arguments.only or workload.name in arguments.only]
    words = one_token_words()

    heading = ["Side", "Workload", "Tokens/s", "Tokens a response", "Longest wait, ms", "Delay, ms: median, p99, most"]
    heading += [*(f"{hop}, µs" for hop in HOPS), "Our processes, µs"]
    print(
        "CPU time is for each response.\n", "| " + " | ".join(heading) + " |", "| --- " * len(heading) + "|", sep="\n"
    )
    results: dict[tuple[str, Workload], Result] = {}
    with ExitStack() as stack:
        running = {"this": stack.enter_context(serving(HERE.parent, flags, words))}
        if arguments.other:
            running["other"] = stack.enter_context(serving(arguments.other.resolve(), [], words))
        for side in running.values():
            side.measure(WARM_UP, arguments.route)
        for workload in workloads:  # The sides take turns, so that a drift in the machine's speed meets both.
            for name, side in running.items():
                results[name, workload] = side.measure(workload, arguments.route)
                print("| " + " | ".join(row(name, workload, results[name, workload])) + " |", flush=True)
    for workload in workloads if arguments.other else ():
        ratio = results["this", workload].own_cpu / results["other", workload].own_cpu
        print(f"\n{workload.name}: our processes spend {ratio:.2f} of the other side's CPU on a response.")


if __name__ == "__main__":
    main()
