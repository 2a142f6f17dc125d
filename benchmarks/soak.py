"""Overloads a server with mixed, cancelled and malformed requests while shards are killed, and checks each outcome.

Ten clients compete for each place, half over gRPC and half through the gateway. One that is refused as overload tries
again, so that every request is really served. Answers are compared with those of the undisturbed server.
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
from contextlib import ExitStack, aclosing
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
import psutil
import servers
import tritonclient.grpc.aio as triton
from tritonclient.utils import np_to_triton_dtype

from trireme.cli.bench.memory import resident_bytes

CAPACITY, CLIENTS = 8, 80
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


class Soak:
    def __init__(self, server: servers.Served, session: aiohttp.ClientSession) -> None:
        self._server, self._session = server, session
        self._grpc = triton.InferenceServerClient(server.address)
        self.outcomes: Counter[str] = Counter()
        self.refusals = self.done = 0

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
        names = {"input_ids": "prompt", "stop_words": "stop"}
        body = json.dumps({names.get(key, key): value for key, value in fields.items()}, default=lambda _: "\udc00")
        async with self._session.post(f"{self._server.gateway}/v1/completions", data=body) as response:
            async for line in response.content:
                if (data := line.removeprefix(b"data: ")).startswith(b"{"):
                    if "error" in (event := json.loads(data)):
                        raise Failure(event["error"]["message"])
                    yield event["choices"][0]["text"]

    async def answer(self, fields: dict[str, Any], http: bool, patience: float | None = None) -> str | None:
        """None if the client's patience ran out first."""
        while True:
            try:
                async with (
                    asyncio.timeout(patience),
                    aclosing((self.over_http if http else self.over_grpc)(fields)) as texts,
                ):
                    return "".join([text async for text in texts])
            except TimeoutError:
                return None
            except Failure as failure:
                if "max_concurrent_requests" not in str(failure):
                    raise
                self.refusals += 1
                await asyncio.sleep(random.uniform(0.2, 1.2))

    async def one(self, number: int, pool: list[tuple[dict[str, Any], str]]) -> str:
        chance = random.Random(number)
        (fields, expected), fate, http = chance.choice(pool), chance.random(), chance.random() < 0.5
        fields, words = fields | {"stream": chance.random() < 0.7}, None
        if fate < 0.05:
            change, words = chance.choice(MALFORMED)
            fields |= change
        patience = chance.uniform(0.005, 0.3) if fate > 0.8 else None
        if patience:  # It would go on for long, so a cancel that is lost shows.
            fields = fields | {"max_tokens": 400, "ignore_eos": True, "stop_words": ["never this"]}
        try:
            async with asyncio.timeout(600):
                text = await self.answer(fields, http, patience)
        except TimeoutError:
            return "WRONG: no end"
        except Failure as failure:
            return "malformed, and told why" if words and re.search(words, str(failure)) else f"WRONG: {failure}"
        if patience:
            return "cancelled" if text is None else "answered before its cancel"
        return "answered as when undisturbed" if text == expected and not words else "WRONG: another answer"

    async def send(self, numbers: range, pool: list[tuple[dict[str, Any], str]]) -> None:
        async def client() -> None:
            for number in left:
                outcome = await self.one(number, pool)
                self.outcomes[outcome] += 1
                self.done += 1

        left = iter(numbers)
        await asyncio.gather(*(client() for _ in range(CLIENTS)))

    async def kill(self, moments: list[int]) -> None:
        for count, moment in enumerate(moments):
            while self.done < moment or await self.metric("engine_restarts_total") < count:
                await asyncio.sleep(0.1)
            ranks = [process for process in self.processes() if "--rank" in process.cmdline()]
            os.kill(ranks[count % len(ranks)].pid, signal.SIGKILL)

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


async def run(server: servers.Served, requests: int, kills: int) -> bool:
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout()
    ) as session:
        soak, chance = Soak(server, session), random.Random(0)
        distinct = [a_request(chance) for _ in range(min(requests // 10, 300))]
        pool = [(fields, await soak.answer(fields, http=False) or "") for fields in distinct]
        began, warm = time.monotonic(), requests // 5
        await soak.send(range(warm), pool)
        idle, before = await soak.settle(), resident_bytes([process.pid for process in soak.processes()])
        # The last two fifths run on one engine, so that a leak there shows too.
        moments = [warm + 2 * warm * (count + 1) // kills for count in range(kills)]
        await asyncio.gather(soak.send(range(warm, requests), pool), soak.kill(moments))
        idle &= await soak.settle()
        after, restarts = resident_bytes([p.pid for p in soak.processes()]), await soak.metric("engine_restarts_total")
    print(f"{requests} requests in {time.monotonic() - began:.0f} s, {soak.refusals} refusals as overload")
    for outcome, count in soak.outcomes.most_common():
        print(f"{count:7} {outcome}")
    print(f"{restarts:.0f} restarts. Cache use {'returned' if idle else 'DID NOT RETURN'} to zero.")
    print(f"Memory: {before / 1e6:.0f} MB after a fifth, {after / 1e6:.0f} MB at the end ({after / before - 1:+.1%})")
    return idle and restarts == kills and not any(outcome.startswith("WRONG") for outcome in soak.outcomes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--kills", type=int, default=8)
    parser.add_argument("--num-shard", type=int, default=2)
    parser.add_argument("--model-id", help="Default: a tiny random Llama, so that the server is all that takes time.")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        if not (model := arguments.model_id):
            from tiny_models import save_tokenizer, tiny_model

            tiny_model("llama").save_pretrained(model := stack.enter_context(tempfile.TemporaryDirectory()))
            save_tokenizer(Path(model))
        flags = [f"--model-id={model}", f"--num-shard={arguments.num_shard}", f"--max-concurrent-requests={CAPACITY}"]
        # The cache is too small for a full batch, so there is preemption too.
        server = stack.enter_context(servers.trireme(*flags, "--max-total-tokens=512", "--max-batch-total-tokens=640"))
        raise SystemExit(not asyncio.run(run(server, arguments.requests, arguments.kills)))


if __name__ == "__main__":
    main()
