"""Measures a token's time and a request's memory in each kind of recurrent layer, at one context and at ten times that.

Each model is random, and has six layers of one kind at a published model's sizes. Attention is there for comparison.
Each context has an engine of its own, without a prefix cache. They take turns step by step, and times are medians.
"""

import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers
from large_models import MODELS
from tiny_models import save_tokenizer

from trireme.config.options import ModelOptions
from trireme.config.request import Request, SamplingParams
from trireme.engine.messages import Submit
from trireme.preflight.check import fetch
from trireme.runtime.messages import Launch
from trireme.runtime.startup import make_engine, start_rank

CONTEXTS = (1024, 10240)
LAYERS = 6
CHUNK = 32
TIMED_CHUNKS = 16  # The prompt's last.
NEW_TOKENS = 256
_QWEN = MODELS["qwen3_5_text"]
_GRANITE = {"hidden_size": 768, "num_attention_heads": 12, "mamba_n_heads": 48, "mamba_d_state": 128}
KINDS: dict[str, tuple[str, dict[str, Any]]] = {
    "Delta rule": ("qwen3_5_text", _QWEN | {"layer_types": ["linear_attention"] * LAYERS}),
    "Mamba-2": ("granitemoehybrid", _GRANITE | {"num_local_experts": 0, "shared_intermediate_size": 2048}),
    "Short convolution": ("lfm2", {"hidden_size": 1024, "intermediate_size": 6656, "layer_types": ["conv"] * LAYERS}),
    "Attention": ("qwen3_5_text", _QWEN | {"layer_types": ["full_attention"] * LAYERS}),
}


def save(model_type: str, settings: dict[str, Any], folder: Path) -> None:
    common = {"vocab_size": 1024, "num_hidden_layers": LAYERS, "max_position_embeddings": 16384}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **settings | common)
    transformers.AutoModelForCausalLM.from_config(config, dtype="bfloat16").save_pretrained(folder)
    save_tokenizer(folder, config.vocab_size)


class Run:
    """One request, computed up to the chunks that are timed."""

    def __init__(self, folder: Path, context: int) -> None:
        options = ModelOptions(str(folder), prefix_cache_tokens=0, max_batch_prefill_tokens=CHUNK)
        launch = Launch.of(fetch(options), 1)
        rank = start_rank(launch, 0)
        self._engine = make_engine(launch, rank, rank.runner.run)
        self._submit(CHUNK, 2)  # Allocates the activations.
        while not self._engine.idle:
            self._engine.step()
        rank.model.allocate_cache(rank.blocks, rank.limits.max_total_tokens)  # An untouched one.
        self.grown_bytes = 0  # What the request's steps have added to the resident memory.
        self._submit(context, 1 + NEW_TOKENS)
        for _ in range(context // CHUNK - TIMED_CHUNKS):
            self.step()

    def step(self) -> float:
        """Returns its milliseconds."""
        resident = psutil.Process().memory_info().rss
        began = time.perf_counter()
        self._engine.step()
        took = time.perf_counter() - began
        self.grown_bytes += psutil.Process().memory_info().rss - resident
        return 1e3 * took

    def _submit(self, length: int, new_tokens: int) -> None:
        prompt = torch.randint(1024, (length,)).tolist()
        self._engine.submit(Submit("", Request(prompt, SamplingParams(max_tokens=new_tokens, ignore_eos=True), [])))


def median_steps(runs: Sequence[Run], steps: int) -> list[float]:
    turns = [[run.step() for run in runs] for _ in range(steps)]
    return [statistics.median(times) for times in zip(*turns, strict=True)]


def main() -> None:
    transformers.logging.disable_progress_bar()
    print("layers             context  prefill ms  decode ms  memory MB")
    for kind, (model_type, settings) in KINDS.items():
        with tempfile.TemporaryDirectory() as name:
            save(model_type, settings, Path(name))
            runs = [Run(Path(name), context) for context in CONTEXTS]
        chunks = median_steps(runs, TIMED_CHUNKS)
        tokens = median_steps(runs, NEW_TOKENS)
        for context, run, chunk, token in zip(CONTEXTS, runs, chunks, tokens, strict=True):
            print(
                f"{kind:18} {context:7} {chunk / CHUNK:11.3f} {token:10.2f} {run.grown_bytes / 1e6:10.1f}", flush=True
            )


if __name__ == "__main__":
    main()
