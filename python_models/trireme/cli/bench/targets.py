"""What a workload runs on: a server over gRPC, or transformers in this process."""

import asyncio
import os
import time
from typing import Protocol

from trireme.cli.bench.memory import processes_behind
from trireme.cli.bench.workloads import Timing
from trireme.config.errors import EngineError, RequestError
from trireme.config.options import DEFAULT_NAME
from trireme.config.request import SamplingParams
from trireme.gateway.errors import GatewayError
from trireme.gateway.triton import EnsembleClient
from trireme.preflight.oracle import load_oracle
from trireme.preflight.setup import Setup


class Target(Protocol):
    name: str
    processes: list[int]  # The ids of the processes whose memory is measured.

    def run(self, prompts: list[list[int]], new_tokens: int, clients: int) -> list[Timing]:
        """Generates greedily and ignores EOS, with `clients` requests in flight at a time."""


def ordinary_ids(setup: Setup) -> list[int]:
    """The tokens that decode to whole characters. Some servers refuse a prompt with any others."""
    tokenizer = setup.tokenizer()
    texts = {id: tokenizer.decode([id], skip_special_tokens=True) for id in range(setup.spec.vocab_size)}
    return [id for id, text in texts.items() if text and "\ufffd" not in text]


class ServerTarget:
    """All clients share one thread. With a thread for each, the benchmark would take cores from the server."""

    def __init__(self, address: str, name: str = "trireme", ensemble: str = DEFAULT_NAME) -> None:
        self.name, self._address, self._ensemble = name, address, ensemble
        hostname, _, port = address.rpartition(":")
        self.processes = processes_behind(int(port)) if hostname in ("127.0.0.1", "localhost") else []

    def run(self, prompts: list[list[int]], new_tokens: int, clients: int) -> list[Timing]:
        try:
            return asyncio.run(self._run(prompts, new_tokens, clients))
        except GatewayError as error:
            raise (RequestError if error.kind == "validation" else EngineError)(error.message) from None

    async def _run(self, prompts: list[list[int]], new_tokens: int, clients: int) -> list[Timing]:
        async def request(prompt: list[int]) -> Timing:
            params = SamplingParams(input_ids=tuple(prompt), max_tokens=new_tokens, ignore_eos=True, stream=True)
            async with places:
                sent = time.perf_counter()
                news = [(time.perf_counter() - sent, each.new_tokens) async for each in ensemble.generate(params)]
            return Timing(news[0][0], news[-1][0], sum(count for _, count in news))

        ensemble, places = EnsembleClient(self._address, self._ensemble), asyncio.Semaphore(clients)
        try:
            return await asyncio.gather(*map(request, prompts))
        finally:
            await ensemble.close()


class TransformersTarget:
    """transformers' `generate`, on static batches of `clients` prompts. It is its best case, as none needs padding."""

    def __init__(self, setup: Setup, dtype: str) -> None:
        self.name = f"transformers {dtype}"
        self.processes = [os.getpid()]
        self._model = load_oracle(setup, dtype, exact=False)
        self._model.generation_config.eos_token_id = None

    def run(self, prompts: list[list[int]], new_tokens: int, clients: int) -> list[Timing]:
        import torch

        timings = []
        for start in range(0, len(prompts), clients):
            ids = torch.tensor(prompts[start : start + clients], device=self._model.device)
            clock = _Clock()
            self._model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=new_tokens,
                do_sample=False,
                streamer=clock,
            )
            timings += [Timing(clock.times[1], clock.times[-1], len(clock.times) - 1)] * len(ids)
        return timings


class _Clock:
    """A streamer that notes when `generate` calls it: first with the prompt, then with each step's tokens."""

    def __init__(self) -> None:
        self._start = time.perf_counter()
        self.times: list[float] = []

    def put(self, _: object) -> None:
        self.times.append(time.perf_counter() - self._start)

    def end(self) -> None:
        pass
