"""Sizes the cache, once the weights are loaded, to the memory that they leave."""

import logging
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from trireme import host
from trireme.config.errors import LoadError
from trireme.config.options import ModelOptions
from trireme.config.request import Limits, Request, SamplingParams
from trireme.engine.runner import ModelRunner
from trireme.kvcache.layout import Demand
from trireme.kvcache.specs import PagedKV, RecurrentState, blocks_for
from trireme.models.cache import cache_bytes
from trireme.models.model import Model
from trireme.preflight.memory import HOST_SHARE, gigabytes
from trireme.preflight.setup import max_requests, retained_tokens, snapshot_budget, speculation, token_budget
from trireme.sampling.context import SamplingContext
from trireme.sampling.device_sampler import DeviceSampler
from trireme.sampling.sampler import Sampler
from trireme.scheduler.chunk import Chunk

log = logging.getLogger(__name__)

_SPARE_GPU_BYTES = 768 << 20  # For the graphs themselves, kernels that load later, and the allocator's waste.
_COSTLIEST = SamplingParams(temperature=1, top_p=0.9, typical_p=0.9, repetition_penalty=1.1, return_log_probs=True)


@dataclass(frozen=True)
class CacheSize:
    blocks: list[int]  # In each of the layout's pools.
    limits: Limits  # Lower than those asked for, if the cache cannot hold one request of full length.


def size_cache(model: Model, options: ModelOptions, limits: Limits, local_ranks: int, reserved: int = 0) -> CacheSize:
    """All ranks call this together, and get the same result. So many bytes of a GPU are `reserved` for other uses."""
    layout = model.cache_layout
    block_size = model.kernels.block_size
    on_gpu = model.kernels.device.type != "cpu"
    budget = token_budget(options, on_gpu)
    demand = _demand(model, options, limits)
    asked = options.max_batch_total_tokens if layout.holds_tokens else None

    if model.kernels.device.type == "cuda":
        sampler = DeviceSampler(set(), [], model.kernels)
        room = gpu_room(model, sampler, limits, budget, demand.sequences, options.cuda_memory_fraction) - reserved
        usual_room = room
    else:
        free = host_room(model, 1 / local_ranks)
        usual_room = int(free * HOST_SHARE)
        room = free if asked else usual_room
    fillable = demand.sequences * (demand.length + 2 * block_size)
    if layout.holds_states:
        # States may take half of the usual room, and any more that keys and values cannot fill. But flags come first.
        promised = asked or (limits.max_total_tokens if options.max_total_tokens else 0)
        share = max(usual_room // 2, usual_room - _token_bytes(model, demand, asked or fillable))
        share = min(share, room - _token_bytes(model, demand, promised))
        demand = replace(demand, states=_states_that_fit(model, share, demand))
    # First comes room for one request of full length, which takes little of a window's pool. Then all pools grow.
    length = 0 if asked else _largest(model, room, demand.length, lambda n: layout.blocks(0, demand, block_size, n))
    fitting = _largest(model, room, fillable, lambda n: layout.blocks(n, demand, block_size, length))
    blocks = layout.blocks(asked or fitting, demand, block_size, length)
    if not fitting or blocks != layout.blocks(min(asked or fitting, fitting), demand, block_size, length):
        fix = "Lower --max-batch-total-tokens" if asked else "Use --quantize, a smaller --dtype or more shards"
        if model.kernels.device.type == "cuda":
            fix += ", lower --max-batch-prefill-tokens, or raise --cuda-memory-fraction"
            fix += ", or lower --max-adapter-memory" if options.allow_adapter_updates else ""
        raise LoadError(f"Beside the weights there is memory for a KV cache of {fitting} tokens. {fix}.")

    longest = layout.longest_sequence(blocks, block_size)
    if longest is not None and longest < limits.max_total_tokens:
        log.warning("Memory is short: a request may have %d tokens, not %d.", longest, limits.max_total_tokens)
        limits = replace(limits, max_input_tokens=min(limits.max_input_tokens, longest - 1), max_total_tokens=longest)
    elif limits.max_total_tokens > (context := model.spec.context):
        log.warning("--max-total-tokens is past the model's context of %d; answers may degrade there.", context)
    if layout.holds_states and demand.states < demand.sequences:
        log.warning(
            "Memory is short: recurrent states fit for %d requests at once, and others will wait. "
            "A lower --max-total-tokens or --max-batch-total-tokens leaves more for them.",
            demand.states,
        )
    _warn_of_slow_prefill(model, blocks, limits.max_total_tokens, budget)
    size = gigabytes(cache_bytes(layout, blocks, model.kernels, model.group))
    log.info("Cache: %s, %s a shard when full", _describe(model, blocks), size)
    return CacheSize(blocks, limits)


def _demand(model: Model, options: ModelOptions, limits: Limits) -> Demand:
    """Only rank 0 schedules, so its flags for the prefix cache and for speculation count on other hosts too."""
    device = model.kernels.device
    on_gpu = device.type != "cpu"
    sequences = max_requests(options, on_gpu)
    drafts = speculation(options, on_gpu)
    draft_states = min(drafts.rows, sequences * (drafts.tokens + 1)) if drafts.tokens else 0
    states = model.group.first(sequences + snapshot_budget(options, on_gpu) + draft_states, device)
    own_retained = retained_tokens(options, on_gpu)
    retained = model.group.first(-1 if own_retained is None else own_retained, device)
    vision = model.spec.vision
    budget = max(token_budget(options, on_gpu), vision.longest_run if vision and not limits.image_refusal else 0)
    return Demand(limits.max_total_tokens, sequences, budget, None if retained < 0 else retained, states)


def _token_bytes(model: Model, demand: Demand, tokens: int) -> int:
    """What the keys and values of so many tokens take."""
    blocks = model.cache_layout.blocks(tokens, replace(demand, states=0), model.kernels.block_size)
    return cache_bytes(model.cache_layout, blocks, model.kernels, model.group)


def _states_that_fit(model: Model, room: int, demand: Demand) -> int:
    fitting = room // max(model.cache_layout.state_bytes(model.group.rank, model.group.size), 1)
    return model.group.least(max(min(fitting, demand.states), 1), model.kernels.device)


def _largest(model: Model, room: int, most: int, blocks: Callable[[int], list[int]]) -> int:
    """The most tokens, in whole blocks, for which pools of `blocks(tokens)` fit into every rank's `room` bytes."""
    block_size = model.kernels.block_size

    def size(tokens: int) -> int:
        return cache_bytes(model.cache_layout, blocks(tokens), model.kernels, model.group)

    candidates = range(block_size, most + block_size, block_size)
    return model.group.least(bisect_right(candidates, room, key=size) * block_size, model.kernels.device)


def _warn_of_slow_prefill(model: Model, blocks: list[int], length: int, chunk: int) -> None:
    for pool, count in zip(model.cache_layout.pools, blocks, strict=True):
        wanted = pool.tokens_for_one(length, chunk)
        if isinstance(pool.spec, PagedKV) and count * model.kernels.block_size < wanted:
            log.warning(
                "The cache has little room beyond the sliding window, so long prompts will be computed slowly. "
                "Give it %d tokens, with --max-batch-total-tokens.",
                wanted,
            )
            return


def _describe(model: Model, blocks: list[int]) -> str:
    parts = []
    for pool, count in zip(model.cache_layout.pools, blocks, strict=True):
        if isinstance(pool.spec, RecurrentState):
            parts.append(f"{count} recurrent states")
        else:
            window = f" in layers with a window of {pool.spec.window}" if pool.spec.window else ""
            parts.append(f"{count * model.kernels.block_size} tokens{window}")
    return " and ".join(dict.fromkeys(parts))


def host_room(model: Model, share: float) -> int:
    """This share of the host's available memory, in bytes."""
    model.group.least(0, model.kernels.device)  # Waits until every rank has its weights.
    return int(host.available_memory() * share)


def gpu_room(model: Model, sampler: Sampler, limits: Limits, budget: int, most_running: int, share: float) -> int:
    """Bytes that are left for the cache. It runs the largest step that the limits allow, and sees what that takes."""
    device = model.kernels.device
    chunks = largest_step(model, limits, budget, most_running)
    contexts = [SamplingContext(Request([0], _COSTLIEST, []), [0], 0) for _ in chunks]
    runner = ModelRunner(model, [1] * len(model.cache_layout.pools), limits.max_total_tokens, len(chunks))
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    output = runner.run(chunks)
    forward_bytes = torch.cuda.max_memory_allocated(device) - before
    sampler.sample(output, contexts).read()
    step_bytes = torch.cuda.max_memory_allocated(device) - before
    del output
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    # CUDA graphs keep their activations apart from those of eager steps, so the forward pass counts twice.
    return int(free - total * (1 - share) - step_bytes - forward_bytes - _SPARE_GPU_BYTES)


def largest_step(model: Model, limits: Limits, budget: int, most_running: int) -> list[Chunk]:
    """As many sequences as can run, with as many tokens as they can bring. The first is at its context's end.

    All use block 0, as only the sizes matter. They take the adapters in turn, as a mix of them needs the most memory.
    """
    longest = limits.max_total_tokens
    left = budget + (limits.max_input_tokens if limits.encoder else 0)  # An encoder's input can overdraw the budget.
    chunks: list[Chunk] = []
    for later_sequences in reversed(range(min(most_running, budget))):
        tokens = min(longest, left - later_sequences)
        left -= tokens
        # Further whole contexts would need no more on the device, but gigabytes of block tables on the host.
        end = min(tokens + budget, longest) if chunks else longest
        tables = [[0] * blocks_for(end, model.kernels.block_size)] * len(model.cache_layout.groups)
        adapter = (len(chunks) + 1) % (len(limits.adapters) + 1)
        if limits.encoder and tokens > 1:
            chunks.append(Chunk([0] * tokens, 0, tokens - 1, tables, samples=1, adapter=adapter))
        else:
            targets = [0] * (tokens - 1)
            chunks.append(Chunk([0] * tokens, end - tokens, 1, tables, samples=1, targets=targets, adapter=adapter))
    return chunks
