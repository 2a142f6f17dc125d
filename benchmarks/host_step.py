"""Times what the host does in one step of a GPU's engine. It needs no GPU.

The engine is the real one: scheduler, cache manager, model runner and device sampler, on the GPU's back end, with
overlapped steps. 256 sequences sample with top-p and all three penalties from a vocabulary of 128,256. One has a
prompt of 100,000 tokens, and the others of 100 to 1024. Whenever one ends, a new one arrives.

Two things are left out, which on a GPU are launches that return at once: replaying a CUDA graph, and the sampler's
Triton-language kernels. In their place the sampled ids are random. Every other torch operation runs on the CPU, and
counts in full, though on a GPU the host would only launch it. Pinned copies are not made.
"""

import argparse
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from itertools import count, cycle
from pathlib import Path
from typing import Any
from unittest.mock import patch

os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")  # Both are read on import.

import torch
import transformers
from tiny_models import save_tokenizer
from triton.runtime.interpreter import InterpretedFunction

from trireme.config.options import ModelOptions
from trireme.config.request import Request, SamplingParams
from trireme.engine.core import Engine
from trireme.engine.cuda_graphs import MemoryPool
from trireme.engine.messages import Submit
from trireme.models.native import NativeModel
from trireme.preflight.check import fetch
from trireme.runtime.messages import Launch
from trireme.runtime.startup import make_engine, quiet_garbage_collector, start_rank

VOCABULARY = 128_256
SEQUENCES = 256
LONG_PROMPT = 100_000
SHORTEST, LONGEST = 100, 1024  # Of the other prompts, and of their answers.
SAMPLING: dict[str, Any] = {"temperature": 0.8, "top_p": 0.9, "ignore_eos": True}
SAMPLING |= {"repetition_penalty": 1.1, "presence_penalty": 0.2, "frequency_penalty": 0.2}


class AbsentDevice:
    """Stands in for the launches, and counts them."""

    def __init__(self) -> None:
        self.launches = 0
        self._ids = cycle(torch.randint(VOCABULARY, (101, SEQUENCES)).numpy())
        self._logits = torch.zeros(SEQUENCES, VOCABULARY)

    def replay(self) -> None:
        self.launches += 1

    def launch(self, kernel: InterpretedFunction, *arguments: Any) -> None:
        self.launches += 1
        if kernel.fn.__name__ == "_sample":
            ids, highest = arguments[2].numpy(), arguments[3].numpy()
            ids[:] = next(self._ids)[: len(ids)]
            highest[:] = 0

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        self.launches += 2  # The last norm and the head, which follow a mixed step's graph.
        return self._logits[: len(hidden)]


def start_engine(folder: Path) -> Engine:
    """The model has one small layer, as a graph's replay costs the host the same for any number."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.AutoConfig.for_model("llama", vocab_size=VOCABULARY, max_position_embeddings=131_072, **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    save_tokenizer(folder, VOCABULARY)
    flags = {"kernels": "cuda", "attention": "triton", "max_batch_total_tokens": 600_000}
    flags |= {"max_concurrent_requests": SEQUENCES, "max_batch_prefill_tokens": 1024, "prefix_cache_tokens": 600_000}
    launch = Launch.of(fetch(ModelOptions.parse({"model_id": folder, **flags})), 1)
    rank = start_rank(launch, 0)
    return make_engine(launch, rank, rank.runner.run)


def measure(engine: Engine, device: AbsentDevice, steps: int) -> dict[str, list[tuple[float, int]]]:
    """The milliseconds and the launches left out of each step, by its kind."""
    generator = random.Random(0)
    numbers = count()

    def submit(prompt: int, answer: int) -> None:
        number = next(numbers)
        params = SamplingParams(max_tokens=answer, seed=number, **SAMPLING)
        engine.submit(Submit(str(number), Request(generator.choices(range(VOCABULARY), k=prompt), params, [])))

    def is_prefilling() -> bool:
        scheduler = engine.scheduler
        return bool(scheduler.waiting) or any(sequence.uncomputed > 1 for sequence in scheduler.running.values())

    def step() -> tuple[float, int]:
        launches, start = device.launches, time.thread_time()
        updates = engine.step()
        figures = 1e3 * (time.thread_time() - start), device.launches - launches
        for update in updates:
            assert update.token, update.error
            if update.finish_reason:
                submit(generator.randint(SHORTEST, LONGEST), generator.randint(SHORTEST, LONGEST))
        return figures

    submit(LONG_PROMPT, 30_000)
    for _ in range(SEQUENCES - 1):
        submit(generator.randint(SHORTEST, LONGEST), generator.randint(SHORTEST, LONGEST))
    while not engine.scheduler.running or engine.scheduler.running["0"].generated < 2 or is_prefilling():
        step()
    quiet_garbage_collector()  # As an engine's process does.
    kinds: dict[str, list[tuple[float, int]]] = {"Decode steps": [], "Steps with a new prompt": []}
    for _ in range(steps):
        kind = "Steps with a new prompt" if is_prefilling() else "Decode steps"
        kinds[kind].append(step())
    assert engine.scheduler.running["0"].generated > steps, "the long sequence missed a step"
    return kinds | {"All steps": [figures for kind in kinds.values() for figures in kind]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    steps = parser.parse_args().steps
    transformers.logging.disable_progress_bar()
    device = AbsentDevice()

    def capture(pool: MemoryPool, step: Callable[[], object]) -> Callable[[], None]:
        return device.replay

    with (
        tempfile.TemporaryDirectory(prefix="trireme-") as folder,
        patch.object(MemoryPool, "capture", capture),
        patch.object(InterpretedFunction, "run", lambda kernel, *arguments, **_: device.launch(kernel, *arguments)),
        patch.object(NativeModel, "logits", lambda _, hidden: device.logits(hidden)),
    ):
        engine = start_engine(Path(folder))
        torch.set_num_threads(1)  # So that this thread's clock sees all the work.
        with torch.inference_mode():  # As in an engine's process.
            kinds = measure(engine, device, steps)
    print("| | Steps | Least, ms | Median, ms | Mean, ms | 99th percentile, ms | Launches left out |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    for kind, figures in kinds.items():
        times = sorted(milliseconds for milliseconds, _ in figures)
        launches = max(launches for _, launches in figures)
        summary = times[0], statistics.median(times), statistics.mean(times), times[len(times) * 99 // 100]
        print(f"| {kind} | {len(times)} | {' | '.join(f'{value:.2f}' for value in summary)} | {launches} |")


if __name__ == "__main__":
    main()
