"""Measures one side on random weights of one shape, for gpu_check.py: DEVICE SHAPE SIDE RESULT.json.

Requests are greedy, and ignore EOS. Tokens a second are output tokens over the whole wall time.
"""

import json
import math
import os
import random
import struct
import sys
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

# Read on import. Without it, transformers' attention is planned again at every length, which would flatter us.
os.environ.setdefault("TORCH_CUDNN_SDPA_DEPRIORITIZED", "1")

import torch
import transformers
from tiny_models import save_tokenizer

from trireme.checkpoint.headers import Stored
from trireme.checkpoint.reader import Reader
from trireme.config.options import ModelOptions
from trireme.config.request import Request, SamplingParams
from trireme.engine.messages import Submit
from trireme.preflight.check import fetch
from trireme.runtime.messages import Launch
from trireme.runtime.startup import make_engine, start_rank

DEVICE, SHAPE, SIDE, RESULT = sys.argv[1:]
SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "head_dim")
FAMILY, VALUES, KV_HEADS, TIED = {
    "Qwen3-0.6B": ("qwen3", (151936, 1024, 3072, 28, 16, 128), 8, True),
    "Llama-3-8B": ("llama", (128256, 4096, 14336, 32, 32, 128), 8, False),
    "toy": ("qwen3", (256, 32, 32, 1, 2, 16), 1, True),
}[SHAPE]
REQUESTS, SHORTEST, LONGEST, ALONE = (3, 2, 5, 3) if SHAPE == "toy" else (256, 100, 1024, 256)
DTYPE = "bfloat16" if DEVICE == "cuda" else "float16"
TRANSFORMERS_BATCH, TRANSFORMERS_SECONDS = 64, 20  # It begins no further batch after this long.
Work = list[tuple[list[int], int]]


def now() -> float:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def bandwidth() -> float:
    """Bytes a second: the best of reading, and of copying, which counts both ways."""
    source = torch.rand((1 << 29) if DEVICE == "cuda" else 1024, device=DEVICE)
    target, best = torch.empty_like(source), 0.0
    for passes in (1, 2) * 3:
        start = now()
        for _ in range(10):
            source.sum() if passes == 1 else target.copy_(source)
        best = max(best, 10 * passes * source.nbytes / (now() - start))
    return best


def save_hollow(config: Any, folder: Path) -> int:
    """A checkpoint whose weights are holes in the file. Returns the bytes of them that a decode step reads."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    header, end = {}, 0
    for name, parameter in model.named_parameters():
        start, end = end, end + 2 * math.prod(parameter.shape)
        header[name] = {"dtype": "BF16", "shape": list(parameter.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text)
    os.truncate(folder / "model.safetensors", 8 + len(text) + end)
    save_tokenizer(folder, config.vocab_size)
    return end - (0 if TIED else 2 * int(config.vocab_size * config.hidden_size))


def random_weight(_: Reader, stored: Stored) -> torch.Tensor:
    return torch.randn(stored.shape, device=DEVICE) * 0.02 + (len(stored.shape) == 1)


def trireme(config: Any, folder: Path, work: Work) -> dict[str, float]:
    limit, weight_bytes = bandwidth(), save_hollow(config, folder)
    flags = {"kernels": "cuda", "dtype": DTYPE, "num_shard": 1, "max_concurrent_requests": REQUESTS}
    launch = Launch.of(fetch(ModelOptions.parse({"model_id": folder, "prefix_cache_tokens": 0, **flags})))
    with patch.object(Reader, "view", random_weight):
        rank = start_rank(launch, 0)
    engine = make_engine(launch, rank, rank.runner.run)

    def run(work: Work) -> list[float]:
        """When each token came."""
        times, start = list[float](), now()
        for number, (prompt, count) in enumerate(work):
            request = Request(prompt, SamplingParams(max_tokens=count, ignore_eos=True), [])
            engine.submit(Submit(str(number), request.admit(rank.limits)))
        while not engine.idle:
            times += [time.perf_counter() - start for update in engine.step() if update.token]
        assert len(times) == sum(count for _, count in work), "a request failed"
        return times

    run([(prompt, 2) for prompt, _ in work[:8]])  # Compiles the kernels for prompts.
    alone, together = run([(work[0][0][:SHORTEST], ALONE)]), run(work)
    speed = (ALONE - 1) / (alone[-1] - alone[0])
    cache_bytes = rank.model.cache_layout.bytes_for_one(SHORTEST + ALONE // 2, chunk=1, rank=0, ranks=1, itemsize=2)
    figures = {"bandwidth": limit, "one_client": speed, "bytes_per_second": speed * (weight_bytes + cache_bytes)}
    return figures | {"requests": len(work), "throughput": len(together) / together[-1]}


def on_transformers(config: Any, folder: Path, work: Work) -> dict[str, float]:
    """`generate` on padded batches. Only the tokens that were asked for count."""
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, DTYPE)).eval()

    def run(batch: Work) -> None:
        width = max(len(prompt) for prompt, _ in batch)
        ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt, _ in batch], device=DEVICE)
        count = max(count for _, count in batch)
        model.generate(ids, attention_mask=ids > 0, max_new_tokens=count, do_sample=False, eos_token_id=None)

    run([(prompt, 2) for prompt, _ in work[:8]])
    done, start = 0, now()
    while done < len(work) and now() - start < TRANSFORMERS_SECONDS:
        run(batch := work[done : done + TRANSFORMERS_BATCH])
        done += len(batch)
    return {"requests": done, "throughput": sum(count for _, count in work[:done]) / (now() - start)}


def on_vllm(config: Any, folder: Path, work: Work) -> dict[str, float]:
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    import vllm

    llm = vllm.LLM(str(folder), load_format="dummy", dtype=DTYPE, skip_tokenizer_init=True, enable_prefix_caching=False)

    def run(work: Work) -> float:
        settings = [
            vllm.SamplingParams(temperature=0, max_tokens=n, ignore_eos=True, detokenize=False) for _, n in work
        ]
        start = time.perf_counter()
        outputs = llm.generate([{"prompt_token_ids": prompt} for prompt, _ in work], settings, use_tqdm=False)
        return sum(len(output.outputs[0].token_ids) for output in outputs) / (time.perf_counter() - start)

    run([(prompt, 2) for prompt, _ in work[:8]])
    return {"requests": len(work), "throughput": run(work)}


def main() -> None:
    others = {"num_key_value_heads": KV_HEADS, "tie_word_embeddings": TIED, "max_position_embeddings": 2 * LONGEST}
    config = transformers.AutoConfig.for_model(FAMILY, **dict(zip(SIZES, VALUES, strict=True)), **others)
    config.architectures, folder = [f"{FAMILY.capitalize()}ForCausalLM"], Path(RESULT).parent
    config.save_pretrained(folder)
    generator = random.Random(0)
    lengths = [(generator.randint(SHORTEST, LONGEST), generator.randint(SHORTEST, LONGEST)) for _ in range(REQUESTS)]
    work = [([generator.randrange(1, config.vocab_size) for _ in range(prompt)], count) for prompt, count in lengths]
    side = {"trireme": trireme, "transformers": on_transformers, "vllm": on_vllm}[SIDE]
    Path(RESULT).write_text(json.dumps(side(config, folder, work)))


if __name__ == "__main__":
    main()
