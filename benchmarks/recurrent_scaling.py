"""Measures a token's time and a request's memory in each kind of recurrent layer, at one context and at ten times that.

Each model is random, and has six layers of one kind at a published model's sizes. Attention is there for comparison.
Every measurement has a fresh engine without a prefix cache. Times are medians, and the contexts take turns.
"""

import statistics
import tempfile
import time
from dataclasses import astuple, dataclass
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
CHUNK, NEW_TOKENS, LAYERS, REPEATS = 256, 128, 6, 5
_QWEN = MODELS["qwen3_5_text"]
_GRANITE = {"hidden_size": 768, "num_attention_heads": 12, "mamba_n_heads": 48, "mamba_d_state": 128}
KINDS: dict[str, tuple[str, dict[str, Any]]] = {
    "Delta rule": ("qwen3_5_text", _QWEN | {"layer_types": ["linear_attention"] * LAYERS}),
    "Mamba-2": ("granitemoehybrid", _GRANITE | {"num_local_experts": 0, "shared_intermediate_size": 2048}),
    "Short convolution": ("lfm2", {"hidden_size": 1024, "intermediate_size": 6656, "layer_types": ["conv"] * LAYERS}),
    "Attention": ("qwen3_5_text", _QWEN | {"layer_types": ["full_attention"] * LAYERS}),
}


@dataclass(frozen=True)
class Figures:
    prefill_ms: float  # For a token of the prompt's last chunk.
    decode_ms: float
    memory_mb: float  # What the request added to the resident memory.


def save(model_type: str, settings: dict[str, Any], folder: Path) -> None:
    common = {"vocab_size": 1024, "num_hidden_layers": LAYERS, "max_position_embeddings": 16384}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **settings | common)
    transformers.AutoModelForCausalLM.from_config(config, dtype="bfloat16").save_pretrained(folder)
    save_tokenizer(folder, config.vocab_size)


def measure(folder: Path, context: int) -> Figures:
    launch = Launch.of(fetch(ModelOptions(str(folder), prefix_cache_tokens=0, max_batch_prefill_tokens=CHUNK)), 1)
    rank = start_rank(launch, 0)
    engine = make_engine(launch, rank, rank.runner.run)

    def step_times(length: int, new_tokens: int) -> list[float]:
        prompt = torch.randint(1024, (length,)).tolist()
        engine.submit(Submit("", Request(prompt, SamplingParams(max_tokens=new_tokens, ignore_eos=True), [])))
        times = []
        while not engine.idle:
            began = time.perf_counter()
            engine.step()
            times.append(time.perf_counter() - began)
        return times

    step_times(CHUNK, 2)  # Allocates the activations.
    rank.model.allocate_cache(rank.blocks, rank.limits.max_total_tokens)  # An untouched one.
    before = psutil.Process().memory_info().rss
    times = step_times(context, 1 + NEW_TOKENS)
    grown = psutil.Process().memory_info().rss - before
    return Figures(1e3 * times[-NEW_TOKENS - 1] / CHUNK, 1e3 * statistics.median(times[-NEW_TOKENS:]), grown / 1e6)


def main() -> None:
    transformers.logging.disable_progress_bar()
    print("layers             context  prefill ms  decode ms  memory MB")
    for kind, (model_type, settings) in KINDS.items():
        with tempfile.TemporaryDirectory() as name:
            save(model_type, settings, Path(name))
            rounds = [[measure(Path(name), context) for context in CONTEXTS] for _ in range(REPEATS)]
        for context, runs in zip(CONTEXTS, zip(*rounds, strict=True), strict=True):
            prefill, decode, memory = map(statistics.median, zip(*map(astuple, runs), strict=True))
            print(f"{kind:18} {context:7} {prefill:11.3f} {decode:10.2f} {memory:10.1f}", flush=True)


if __name__ == "__main__":
    main()
