"""Measures what quantizing the default model saves and costs: memory, W1's speed, KL divergence and perplexity."""

import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from multiprocessing import get_context
from pathlib import Path

import corpus
import gguf
import servers
import torch
from corpus import WINDOW
from torch import Tensor

from trireme.cli.bench.run import measure
from trireme.cli.bench.targets import ServerTarget, Target
from trireme.cli.bench.workloads import WORKLOADS
from trireme.config.options import ModelOptions
from trireme.distributed.group import Group
from trireme.kernels.choose import choose_kernels
from trireme.models.inputs import prepare_inputs
from trireme.models.model import Model
from trireme.models.native import load_model
from trireme.models.transformer import TransformerSpec
from trireme.preflight.check import fetch
from trireme.preflight.oracle import load_oracle
from trireme.preflight.setup import Setup
from trireme.scheduler.chunk import Chunk

SCHEMES = (None, "int8", "int4", "bitsandbytes-nf4")
Logits = Callable[[list[int]], Tensor]


def load(scheme: str | None) -> Model:
    setup = fetch(ModelOptions(quantize=scheme))
    inventory, kernels = setup.inventory(), choose_kernels(setup.options, torch.device("cpu"), torch.bfloat16, 2)
    assert inventory and isinstance(setup.spec, TransformerSpec)
    return load_model(setup.spec, inventory, kernels, Group(), lambda share: None)


def weight_bytes(scheme: str | None) -> int:
    """The resident memory that a second copy of the model adds to a process."""

    def resident() -> int:
        return int(re.findall(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024

    models, before = [load(scheme)], resident()
    models.append(load(scheme))
    return resident() - before


def ours(scheme: str | None) -> Logits:
    model = load(scheme)
    blocks = list(range(WINDOW // model.kernels.block_size))
    model.allocate_cache([len(blocks)], WINDOW)

    def logits(ids: list[int]) -> Tensor:
        inputs = prepare_inputs([Chunk(ids, 0, 0, [blocks])], model.cache_layout, model.kernels)
        return model.logits(model.forward(inputs, None))

    return logits


def theirs(setup: Setup, kind: str | None = None) -> Logits:
    """transformers in float32, perhaps on weights that went through one of llama.cpp's schemes.

    As in llama-quantize, the tied embedding has Q8_0.
    """
    model = load_oracle(setup, "float32")
    for name, weight in model.named_parameters():
        if kind and weight.dim() == 2:
            own = gguf.GGMLQuantizationType["Q8_0" if "embed" in name else kind]
            weight.data = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.detach().numpy(), own), own))
    return lambda ids: model(torch.tensor([ids])).logits[0]


@torch.inference_mode()
def quality(logits: Logits, exact: list[Tensor], windows: list[list[int]]) -> str:
    divergence = loss = 0.0
    for ids, true in zip(windows, exact, strict=True):
        logprobs = logits(ids)[:-1].log_softmax(-1)
        divergence += float((true.exp() * (true - logprobs)).sum(1).mean()) / len(windows)
        loss -= float(logprobs[range(WINDOW - 1), ids[1:]].mean()) / len(windows)
    return f"KL {divergence:.4f}  perplexity {torch.tensor(loss).exp():.3f}"


def main() -> None:
    setup = fetch(ModelOptions())
    windows = corpus.windows(setup)
    print(f"{len(windows)} windows of {WINDOW} tokens")
    reference = theirs(setup)
    with torch.inference_mode():
        exact = [reference(ids)[:-1].log_softmax(-1) for ids in windows]
    for kind in (None, "Q8_0", "Q4_0"):
        print(f"{kind or 'float32':18}{quality(theirs(setup, kind), exact, windows)}", flush=True)
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        sizes = list(pool.map(weight_bytes, SCHEMES))
    for scheme, size in zip(SCHEMES, sizes, strict=True):
        memory = f"weights {size / 1e6:.0f} MB ({size / sizes[0]:.3f}x)"
        print(f"{scheme or 'bfloat16':18}{quality(ours(scheme), exact, windows)}  {memory}", flush=True)
    with ExitStack() as stack:
        targets: list[Target] = []
        for scheme in SCHEMES:
            server = stack.enter_context(servers.trireme(*([f"--quantize={scheme}"] if scheme else [])))
            targets.append(ServerTarget(server.address, scheme or "bfloat16"))
        figures = measure(WORKLOADS["W1"], targets, list(range(setup.spec.vocab_size)), repeats=5)
    for row in figures:
        speed = row.tokens_per_second
        print(f"{row.target:18}W1 {speed:.1f} tokens/s ({speed / figures[0].tokens_per_second:.2f}x)")


if __name__ == "__main__":
    main()
