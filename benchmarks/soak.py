"""Overloads a server with mixed, cancelled and malformed requests while shards are killed, and checks each outcome.

Ten clients compete for each place, half over gRPC and half through the gateway. One that is refused as overload tries
again, so that every request is really served. Answers are compared with those of the undisturbed server.

Meanwhile adapters are unloaded, and their names loaded again with other weights. A request for one must get the answer
of the weights that had the name when it was accepted.
"""

import argparse
import asyncio
import json
import os
import random
import re
import signal
import tempfile
import time
from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
import psutil
import servers
import tritonclient.grpc.aio as triton
from safetensors.numpy import save_file
from tritonclient.utils import np_to_triton_dtype

from trireme.checkpoint.source import Source
from trireme.cli.bench.memory import resident_bytes

CAPACITY, CLIENTS = 8, 80
FAMILIES = ("llama", "qwen3_moe", "qwen3_5_text")  # A dense model, a mixture of experts and a hybrid.
NAMES = ("first", "second")  # Of adapters.
RANKS = (2, 4, 8)  # One for each of the versions that a name takes in turn.
_ADAPTED = re.compile(r"(.*\.(q_proj|v_proj|o_proj|in_proj_qkv|out_proj|c_attn|mlp\.up_proj))\.weight")
MALFORMED: list[tuple[dict[str, Any], str]] = [
    ({"temperature": float("nan")}, "temperature"),
    ({"input_ids": [5, 10**8]}, "holds token"),
    ({"max_tokens": 10**6}, "max_total_tokens"),
    ({"top_p": 1.5}, "top_p"),
    ({"stop_words": [b"\xff"]}, "UTF-8|JSON"),
    ({"input_ids": [5] * 5000}, "max_input_tokens"),
]
_DTYPES = {int: np.int32, float: np.float32, bool: np.bool_, str: object, bytes: object}


class Failure(Exception):
    pass


@dataclass(frozen=True)
class Case:
    fields: dict[str, Any]
    expected: list[str]  # The base's answer, or that of each version of its adapter.


class History:
    """The versions that an adapter's name has had. None is while it is unloaded."""

    def __init__(self, version: int | None) -> None:
        self.versions = [version]  # A change is listed before it is asked for.
        self.settled = 0  # The index of the last change that the server has confirmed.


class Soak:
    def __init__(self, server: servers.Served, session: aiohttp.ClientSession) -> None:
        self._server, self._session = server, session
        self._grpc = triton.InferenceServerClient(server.address)
        self.outcomes: Counter[str] = Counter()
        self.refusals = self.done = self.loads = 0
        self._histories = {"": History(0)} | {name: History(None) for name in NAMES}

    async def over_grpc(self, fields: dict[str, Any]) -> AsyncGenerator[str, None]:
        async def requests() -> AsyncGenerator[dict[str, Any], None]:
            inputs = []
            for name, value in fields.items():
                values = value if isinstance(value, list) else [value]
                array = np.array([values], np.uint64 if name == "seed" else _DTYPES[type(values[0])])
                inputs.append(triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)))
                inputs[-1].set_data_from_numpy(array)
            yield {"model_name": "ensemble", "inputs": inputs}

        responses, failure = self._grpc.stream_infer(requests()), "The stream ended early."
        try:
            async for result, error in responses:
                if error:  # The stream is read to its end, or each refusal would add a cancel.
                    failure = error.message()
                    continue
                failure = "" if result.as_numpy("finish_reason").item() else failure
                yield result.as_numpy("text_output").item().decode()
        finally:
            responses.cancel()
        if failure:
            raise Failure(failure)

    async def over_http(self, fields: dict[str, Any]) -> AsyncGenerator[str, None]:
        names = {"input_ids": "prompt", "stop_words": "stop", "adapter_id": "model"}
        body = json.dumps({names.get(key, key): value for key, value in fields.items()}, default=lambda _: "\udc00")
        async with self._session.post(f"{self._server.gateway}/v1/completions", data=body) as response:
            async for line in response.content:
                if (data := line.removeprefix(b"data: ")).startswith(b"{"):
                    if "error" in (event := json.loads(data)):
                        raise Failure(event["error"]["message"])
                    yield event["choices"][0]["text"]

    async def answer(self, fields: dict[str, Any], http: bool, patience: float | None = None) -> tuple[str, set[int]]:
        """The text, and the versions that it may be from. Raises TimeoutError if the client's patience runs out."""
        history = self._histories.get(fields.get("adapter_id", ""), History(0))
        while True:
            since = history.settled
            possible: list[int | None] = []
            text = ""
            try:
                async with (
                    asyncio.timeout(patience),
                    aclosing((self.over_http if http else self.over_grpc)(fields)) as pieces,
                ):
                    async for piece in pieces:
                        possible = possible or history.versions[since:]
                        text += piece
                return text, {version for version in possible if version is not None}
            except Failure as failure:
                was_unloaded = not possible and None in history.versions[since:]
                if "max_concurrent_requests" in str(failure):
                    self.refusals += 1
                elif not (was_unloaded and re.search("is unknown|There is no model", str(failure))):
                    raise
                await asyncio.sleep(random.uniform(0.2, 1.2))

    async def one(self, number: int, pool: list[Case]) -> str:
        chance = random.Random(number)
        case, fate, http = chance.choice(pool), chance.random(), chance.random() < 0.5
        fields, words = case.fields | {"stream": chance.random() < 0.7}, None
        if fate < 0.05:
            change, words = chance.choice(MALFORMED)
            fields |= change
        patience = chance.uniform(0.005, 0.3) if fate > 0.8 else None
        if patience:  # It would go on for long, so a cancel that is lost shows.
            fields = fields | {"max_tokens": 400, "ignore_eos": True, "stop_words": ["never this"]}
        try:
            async with asyncio.timeout(600) as deadline:
                text, versions = await self.answer(fields, http, patience)
        except TimeoutError:
            return "WRONG: no end" if deadline.expired() else "cancelled"
        except Failure as failure:
            return "malformed, and told why" if words and re.search(words, str(failure)) else f"WRONG: {failure}"
        if patience:
            return "answered before its cancel"
        if words or text not in [case.expected[version] for version in versions]:
            return "WRONG: another answer"
        return "answered as when undisturbed" + ", by an adapter" * ("adapter_id" in fields)

    async def send(self, numbers: range, pool: list[Case]) -> None:
        async def client() -> None:
            for number in left:
                outcome = await self.one(number, pool)
                self.outcomes[outcome] += 1
                self.done += 1

        left = iter(numbers)
        await asyncio.gather(*(client() for _ in range(CLIENTS)))

    async def change_adapter(self, name: str, folder: Path | None) -> None:
        route = "load_lora_adapter" if folder else "unload_lora_adapter"
        body = {"lora_name": name} | ({"lora_path": str(folder)} if folder else {})
        async with self._session.post(f"{self._server.gateway}/v1/{route}", json=body) as response:
            if response.status != 200:
                raise Failure(await response.text())

    async def give_version(self, name: str, version: int | None, folders: list[Path]) -> None:
        history = self._histories[name]
        history.versions.append(version)
        await self.change_adapter(name, None if version is None else folders[version])
        history.settled += 1

    async def replace_adapters(self, folders: list[Path], until: int) -> None:
        """The names take turns. A name's requests are still running when it gets its next version."""
        for name, version in zip(cycle(NAMES), cycle(range(len(folders)))):
            await asyncio.sleep(0.3)
            if self.done >= until:
                return
            await self.give_version(name, None, folders)
            await self.give_version(name, version, folders)
            self.loads += 1

    async def undisturbed(self, requests: list[dict[str, Any]], folders: list[Path]) -> list[Case]:
        """A third of the requests are for adapters. Each version answers here under a name that no other has had."""
        adapted = [Case(fields | {"adapter_id": name}, []) for fields, name in zip(requests[::3], cycle(NAMES))]
        for folder in folders:
            await self.change_adapter(folder.name, folder)
            for case in adapted:
                case.expected.append((await self.answer(case.fields | {"adapter_id": folder.name}, http=False))[0])
            await self.change_adapter(folder.name, None)
        if not any(len(set(case.expected)) == len(folders) for case in adapted):
            raise SystemExit("The adapters answer alike on this model, so a mix-up would not show.")
        plain = [fields for number, fields in enumerate(requests) if number % 3]
        return adapted + [Case(fields, [(await self.answer(fields, http=False))[0]]) for fields in plain]

    async def kill(self, moments: list[int]) -> None:
        for number, moment in enumerate(moments):
            while self.done < moment or await self.metric("engine_restarts_total") < number:
                await asyncio.sleep(0.1)
            ranks = [process for process in self.processes() if "--rank" in process.cmdline()]
            os.kill(ranks[number % len(ranks)].pid, signal.SIGKILL)

    async def settle(self) -> bool:
        """Whether nothing is left running or holding cache."""
        for _ in range(600):
            gauges = ("requests_running", "requests_waiting", "cache_usage_ratio")
            if await self.metric("engine_up") and not any([await self.metric(name) for name in gauges]):
                return True
            await asyncio.sleep(0.1)
        return False

    async def metric(self, name: str) -> float:
        async with self._session.get(f"{self._server.gateway}/metrics") as response:
            return float(re.findall(rf"^trireme_{name}{{.*}} (\S+)", await response.text(), re.MULTILINE)[0])

    def processes(self) -> list[Any]:
        first = psutil.Process(self._server.process.pid)
        return [first, *first.children(recursive=True)]


def a_request(chance: random.Random) -> dict[str, Any]:
    shared = list(range(10, 10 + chance.choice([0, 0, 70])))
    prompt = shared + [chance.randrange(2, 250) for _ in range(chance.choice([1, 5, 20, 40]))]
    fields = {"input_ids": prompt, "max_tokens": chance.choice([1, 8, 24, 64]), "seed": chance.randrange(10**6)}
    extras: list[dict[str, Any]] = [{}, {"top_p": 0.9}, {"stop_words": ["7 ", "e"]}]
    return fields | chance.choice(extras) | {"temperature": chance.choice([0.0, 0.9])}


def save_adapter(model: str, folder: Path, rank: int) -> Path:
    """A random LoRA on the model's attention, recurrent layers and dense MLPs, in PEFT's format."""
    generator = np.random.default_rng(rank)
    base = Source.find(model)
    base.download_weights()
    tensors = {}
    targets = set()
    for stored in base.headers() or ():
        if match := _ADAPTED.fullmatch(stored.name):
            outputs, inputs = stored.shape[::-1] if match[2] == "c_attn" else stored.shape  # GPT-2's is transposed.
            targets.add(match[2])
            for role, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
                values = generator.normal(scale=max(shape) ** -0.5, size=shape)
                tensors[f"base_model.model.{match[1]}.lora_{role}.weight"] = values.astype(np.float32)
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 4 * rank, "target_modules": sorted(targets)}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


async def run(server: servers.Served, adapters: list[Path], requests: int, kills: int) -> bool:
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout()
    ) as session:
        soak, chance = Soak(server, session), random.Random(0)
        distinct = [a_request(chance) for _ in range(min(requests // 10, 300))]
        pool = await soak.undisturbed(distinct, adapters)
        for name in NAMES:
            await soak.give_version(name, len(adapters) - 1, adapters)
        began, warm = time.monotonic(), requests // 5
        await asyncio.gather(soak.send(range(warm), pool), soak.replace_adapters(adapters, warm))
        idle, before = await soak.settle(), resident_bytes([process.pid for process in soak.processes()])
        # The last two fifths run on one engine, so that a leak there shows too.
        moments = [warm + 2 * warm * (number + 1) // kills for number in range(kills)]
        changes = soak.replace_adapters(adapters, requests)
        await asyncio.gather(soak.send(range(warm, requests), pool), soak.kill(moments), changes)
        idle &= await soak.settle()
        after, restarts = resident_bytes([p.pid for p in soak.processes()]), await soak.metric("engine_restarts_total")
    print(f"{requests} requests in {time.monotonic() - began:.0f} s, {soak.refusals} refusals as overload")
    for outcome, count in soak.outcomes.most_common():
        print(f"{count:7} {outcome}")
    print(f"{soak.loads} adapters were unloaded, and loaded again with other weights.")
    print(f"{restarts:.0f} restarts. Cache use {'returned' if idle else 'DID NOT RETURN'} to zero.")
    print(f"Memory: {before / 1e6:.0f} MB after a fifth, {after / 1e6:.0f} MB at the end ({after / before - 1:+.1%})")
    return idle and restarts == kills and not any(outcome.startswith("WRONG") for outcome in soak.outcomes)


def soak_model(model: str, scratch: Path, requests: int, kills: int, shards: int) -> bool:
    adapters = [save_adapter(model, scratch / f"rank-{rank}", rank) for rank in RANKS]
    flags = [f"--model-id={model}", f"--num-shard={shards}", f"--max-concurrent-requests={CAPACITY}"]
    # The cache is too small for a full batch, so there is preemption too.
    flags += ["--max-total-tokens=512", "--max-batch-total-tokens=640", "--allow-adapter-updates"]
    with servers.trireme(*flags) as server:
        return asyncio.run(run(server, adapters, requests, kills))


def save_tiny_model(family: str, folder: Path) -> str:
    from tiny_models import save_tokenizer, tiny_model  # It imports transformers, which takes seconds.

    tiny_model(family).save_pretrained(folder)
    save_tokenizer(folder)
    return str(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000, help="For all models together.")
    parser.add_argument("--kills", type=int, default=3, help="For each model.")
    parser.add_argument("--num-shard", type=int, default=2)
    parser.add_argument("--model-id", help="Default: three tiny random ones, so that only the server takes time.")
    arguments = parser.parse_args()
    models = [arguments.model_id] if arguments.model_id else FAMILIES
    passed = True
    for number, name in enumerate(models):
        print(f"\n{name}", flush=True)
        requests = len(range(number, arguments.requests, len(models)))
        with tempfile.TemporaryDirectory() as scratch:
            model = arguments.model_id or save_tiny_model(name, Path(scratch, "model"))
            passed &= soak_model(model, Path(scratch), requests, arguments.kills, arguments.num_shard)
    raise SystemExit(not passed)


if __name__ == "__main__":
    main()
