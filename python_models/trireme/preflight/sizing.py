"""How much memory is left for the cache."""

import torch

from trireme import host
from trireme.config.request import Limits, Request, SamplingParams
from trireme.engine.runner import Runner
from trireme.models.model import Model
from trireme.sampling.sampler import Sampler
from trireme.scheduler.chunk import Chunk
from trireme.scheduler.sequence import Sequence

_SPARE_GPU_BYTES = 768 << 20  # For the graphs themselves, kernels that load later, and the allocator's waste.
_COSTLIEST = SamplingParams(temperature=1, top_p=0.9, typical_p=0.9, return_log_probs=True)


def host_room(model: Model, share: float) -> int:
    model.group.least(0, model.kernels.device)  # Memory is measured once every rank has its weights.
    return int(host.available_memory() * share)


def gpu_room(model: Model, sampler: Sampler, limits: Limits, budget: int, most_running: int, share: float) -> int:
    """Runs the largest step that the limits allow, and sees what it takes."""
    device, chunks = model.kernels.device, largest_step(model, limits, budget, most_running)
    sequences = [Sequence("", Request([0], _COSTLIEST, []), model.spec.state) for _ in chunks]
    runner = Runner(model, 1, limits.max_total_tokens)
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    result = runner.run(chunks)
    forward = torch.cuda.max_memory_allocated(device) - before
    sampler.draw(result, sequences).read()
    whole = torch.cuda.max_memory_allocated(device) - before
    del result
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    # Graphs keep their activations apart from those of eager steps.
    return int(free - total * (1 - share) - whole - forward - _SPARE_GPU_BYTES)


def largest_step(model: Model, limits: Limits, budget: int, most_running: int) -> list[Chunk]:
    """As many sequences as can run, with as many tokens as they can bring, as late in their contexts as can be.

    All use block 0, as only the sizes matter.
    """
    state, longest, count = model.spec.state, limits.max_total_tokens, min(most_running, budget)
    blocks = [0] * state.most_blocks(longest, model.kernels.block_size)
    # An encoder takes its prompt whole, even past the budget.
    chunks, left = [], budget + limits.max_input_tokens * limits.encoder
    for later in reversed(range(count)):
        tokens = min(longest, left - later)
        left -= tokens
        if limits.encoder and tokens > 1:
            chunks.append(Chunk([0] * tokens, 0, tokens - 1, blocks, samples=1))
        else:
            targets = [0] * (tokens - 1)
            chunks.append(Chunk([0] * tokens, longest - tokens, 1, blocks, samples=1, targets=targets))
    return chunks
