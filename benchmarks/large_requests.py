"""Measures how long small requests wait while a server handles one very large request, or a flood of requests.

The model is tiny, so that the waits are the server's own. The small requests come from a process of their own.
"""

import argparse
import asyncio
import http.client
import json
import multiprocessing
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
import servers
import tritonclient.grpc.aio as triton
from large_request_cases import GATEWAY, TRITON, Fields
from tritonclient.utils import np_to_triton_dtype

CONTEXT = 65_536
CAPACITY = 128
FLOOD_CLIENTS = 4 * CAPACITY
FLOOD_SECONDS = 5
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}assistant:"
)
# A request with a grammar takes another way through the tokenizer than one without.
SMALL: dict[str, tuple[str, Fields | None]] = {
    "completion": ("/v1/completions", {"prompt": "Light", "max_tokens": 1}),
    "guided": ("/v1/completions", {"prompt": "Light", "max_tokens": 1, "guided_regex": "[ab]"}),
    "health": ("/health", None),
}
_FLOOD_FIELDS = {"max_tokens": 300, "ignore_eos": True}


@dataclass
class Waits:
    longest: float = 0.0
    statuses: Counter[int] = field(default_factory=Counter)

    def add(self, status: int, began: float) -> None:
        self.longest = max(self.longest, time.monotonic() - began)
        self.statuses[status] += 1


def save_model(folder: Path) -> None:
    """Its window keeps a long prompt cheap."""
    import tokenizers
    import transformers

    backend = tokenizers.ByteLevelBPETokenizer()
    text = Path(__file__).with_name("opticks.txt").read_text()
    backend.train_from_iterator([text], 512, special_tokens=["<|end|>", f"<|{'long' * 32}|>"], show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend._tokenizer, eos_token="<|end|>")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    sizes: dict[str, Any] = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 512}
    sizes |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 32, "eos_token_id": 0}
    config = transformers.MistralConfig(max_position_embeddings=CONTEXT, sliding_window=32, **sizes)
    transformers.logging.disable_progress_bar()
    transformers.MistralForCausalLM(config).save_pretrained(folder)


def encode(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def call(url: str, path: str, body: bytes | None) -> tuple[int, bytes]:
    with closing(http.client.HTTPConnection(url.removeprefix("http://"), timeout=300)) as connection:
        connection.request("POST" if body else "GET", path, body)
        response = connection.getresponse()
        return response.status, response.read()


def probe(url: str, parent: Connection) -> None:
    """Sends each small request over and over between two messages from the parent, and then reports the waits."""

    def repeat(name: str) -> Waits:
        path, body = SMALL[name]
        waits = Waits()
        while not waits.statuses or not parent.poll(0.05):
            began = time.monotonic()
            waits.add(call(url, path, encode(body) if body else None)[0], began)
        return waits

    with ThreadPoolExecutor(len(SMALL)) as threads:
        while parent.recv():
            waits = dict(zip(SMALL, threads.map(repeat, SMALL), strict=True))
            parent.recv()
            parent.send(waits)


@contextmanager
def prober(url: str) -> Iterator[Connection]:
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=probe, args=(url, theirs), daemon=True)
    process.start()
    try:
        yield ours
    finally:
        process.terminate()
        process.join()


def measure(small: Connection, name: str, send: Callable[[], str]) -> float:
    """Prints a row of the table, and returns its longest wait."""
    small.send(True)
    began = time.monotonic()
    outcome = send()
    seconds = time.monotonic() - began
    small.send(True)
    waits: dict[str, Waits] = small.recv()
    cells = [f"{each.longest:.2f}{_other_statuses(each)}" for each in waits.values()]
    print(f"| {name} | {seconds:.1f} | {' | '.join(cells)} | {outcome} |", flush=True)
    return max(each.longest for each in waits.values())


def _other_statuses(waits: Waits) -> str:
    return "".join(f" ({count} got {status})" for status, count in waits.statuses.items() if status != 200)


def send_to_gateway(url: str, path: str, body: bytes) -> str:
    status, answer = call(url, path, body)
    if status == 200:
        return f"200, {len(answer) / 1e6:.1f} MB"
    error = json.loads(answer)["error"]
    return f"{status}: {(error if isinstance(error, str) else error['message'])[:70]}"


def tensors(fields: Fields) -> list[triton.InferInput]:
    inputs = []
    for name, value in fields.items():
        if isinstance(value, bool):
            array = np.array([[value]])
        elif isinstance(value, int | tuple):
            array = np.array(value, np.int32).reshape(1, -1)
        else:
            array = np.array([[value.encode() if isinstance(value, str) else encode(value)]], object)
        inputs.append(triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)))
        inputs[-1].set_data_from_numpy(array)
    return inputs


async def infer(client: triton.InferenceServerClient, inputs: list[triton.InferInput]) -> str:
    """The error, or an empty string."""

    async def requests() -> Any:
        yield {"model_name": "ensemble", "inputs": inputs}

    stream = client.stream_infer(requests())
    try:
        return "".join([error.message() async for _, error in stream if error])
    finally:
        stream.cancel()


def send_to_triton(address: str, inputs: list[triton.InferInput]) -> str:
    async def send() -> str:
        async with triton.InferenceServerClient(address) as client:
            return (await infer(client, inputs)).rpartition("', ")[2][:70] or "answered"

    return asyncio.run(send())


def flood(server: servers.Served, through_gateway: bool) -> str:
    """Each client sends its next request as soon as it has an answer or a refusal, until the time is up."""
    refusals = Waits()
    failures = Counter[int]()
    inputs = tensors({"text_input": "Light", **_FLOOD_FIELDS})
    deadline = time.monotonic() + FLOOD_SECONDS

    async def attempt(session: aiohttp.ClientSession, client: triton.InferenceServerClient) -> int:
        if through_gateway:
            async with session.post("/v1/completions", json={"prompt": "Light", **_FLOOD_FIELDS}) as response:
                await response.read()
                return response.status
        error = await infer(client, inputs)
        return 429 if "max_concurrent_requests" in error else 500 if error else 200

    async def repeat(session: aiohttp.ClientSession, client: triton.InferenceServerClient) -> None:
        while (began := time.monotonic()) < deadline:
            if (status := await attempt(session, client)) == 429:
                refusals.add(status, began)
            elif status != 200:
                failures[status] += 1

    async def run() -> None:
        async with (
            aiohttp.ClientSession(server.gateway, connector=aiohttp.TCPConnector(limit=0)) as session,
            triton.InferenceServerClient(server.address) as client,
        ):
            await asyncio.gather(*(repeat(session, client) for _ in range(FLOOD_CLIENTS)))

    asyncio.run(run())
    return f"{refusals.statuses[429]} refused, the slowest in {refusals.longest:.2f} s; {failures.total()} failed"


def cases(server: servers.Served, word: str) -> Iterator[tuple[str, Callable[[], str]]]:
    """Those with `word` in their name. Each request is built before it is measured."""
    for name, make_body in GATEWAY.items():
        if word in (name := f"Gateway: {name}"):
            path, body = make_body()
            yield name, partial(send_to_gateway, server.gateway, path, encode(body))
    for name, make_fields in TRITON.items():
        if word in (name := f"Triton: {name}"):
            yield name, partial(send_to_triton, server.address, tensors(make_fields() | {"max_tokens": 1}))
    for port in ("Gateway", "Triton"):
        if word in (name := f"{port}: a flood of {FLOOD_CLIENTS} clients"):
            yield name, partial(flood, server, port == "Gateway")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="Runs only the cases that have this text in their name")
    word = parser.parse_args().only
    with tempfile.TemporaryDirectory() as folder:
        save_model(Path(folder))
        flags = [f"--model-id={folder}", f"--max-total-tokens={CONTEXT}", f"--max-concurrent-requests={CAPACITY}"]
        with servers.trireme(*flags) as server, prober(server.gateway) as small:
            print("The longest wait of each small request, in seconds. Each got 200 unless its cell says otherwise.\n")
            print(f"| Beside | It took | {' | '.join(SMALL)} | Its outcome |\n|{' --- |' * (len(SMALL) + 3)}")
            measure(small, "Nothing: the first requests", lambda: "")
            waits = {name: measure(small, name, send) for name, send in cases(server, word)}
    worst = max(waits, key=waits.__getitem__)
    print(f"\nThe longest wait was {waits[worst]:.2f} s, beside {worst}.")


if __name__ == "__main__":
    main()
