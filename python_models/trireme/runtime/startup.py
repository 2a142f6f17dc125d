"""Brings one rank up: device, kernels, weights and cache."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch.distributed import Store

from trireme import host
from trireme.config.errors import LoadError
from trireme.config.options import ModelOptions
from trireme.config.request import Limits
from trireme.distributed.group import Group
from trireme.engine.core import Engine, Run
from trireme.engine.cuda_graphs import batch_sizes
from trireme.engine.runner import Runner
from trireme.kernels.choose import choose_kernels
from trireme.kernels.reference.kernels import ReferenceKernels
from trireme.kvcache.block_pool import BlockPool
from trireme.loader.load import load_model
from trireme.models.families import read_spec
from trireme.models.families.fallback import FallbackSpec
from trireme.models.model import Model
from trireme.preflight.check import HOST_SHARE, gigabytes, resolve_dtype
from trireme.preflight.sizing import gpu_room, host_room
from trireme.runtime.devices import take_device
from trireme.runtime.messages import Launch
from trireme.sampling.device_sampler import DeviceSampler
from trireme.sampling.sampler import Sampler
from trireme.scheduler.scheduler import Scheduler, Speculation
from trireme.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_RETAINED_TOKENS = 4096
_FREE_ROWS, _FREE_GPU_ROWS = 12, 128


@dataclass(frozen=True)
class Rank:
    model: Model
    runner: Runner
    blocks: int
    limits: Limits


def start_rank(launch: Launch, rank: int, store: Store | None = None) -> Rank:
    """`store` is the rendezvous of several hosts."""
    options, bundle = launch.options, launch.bundle
    spec, inventory = read_spec(bundle, options.trust_remote_code), bundle.inventory(options.quantize)
    assert inventory, "the weights were downloaded before the launch"
    device = take_device(options, rank % launch.local_ranks, launch.local_ranks)
    dtype = resolve_dtype(options, inventory.weights, device.type == "cuda")
    if device.type == "cuda" and options.dtype == "auto" and torch.cuda.get_device_capability(device) < (8, 0):
        dtype = "float16"
    threads = max(host.available_cores() // launch.local_ranks, 1)
    torch.set_num_threads(threads)
    group = Group.join(rank, launch.ranks, store or launch.rendezvous, launch.shared_memory, device)
    # Only one of torch and the kernels gets threads, or the idle ones would spin against the busy ones.
    on_torch = isinstance(spec, FallbackSpec) and not inventory.scheme
    kernels = choose_kernels(options, device, getattr(torch, dtype), 1 if on_torch else threads)
    log.info("Loading %s: %s, %s, %d shard%s", options.model_id, spec.family, dtype, group.size, "s" * (group.size > 1))
    log.info("Kernels: %s", kernels.description)
    model: Model
    if isinstance(spec, FallbackSpec):
        from trireme.models.fallback.model import Fallback

        model = Fallback(spec, bundle.base.folder, inventory, kernels, options.trust_remote_code)
    else:
        model = load_model(spec, inventory, kernels, group, _progress())
    for note in (*bundle.notes, *inventory.describe()):
        log.info("Note: %s", note)
    if not on_torch and not isinstance(kernels, ReferenceKernels):
        torch.set_num_threads(1)
    return fit_cache(model, launch)


def fit_cache(model: Model, launch: Launch) -> Rank:
    options, limits, size, state = launch.options, launch.limits, model.kernels.block_size, model.spec.state
    asked = None if state.recurrent else options.max_batch_total_tokens
    room = _room(model, launch, 1 if asked else HOST_SHARE)
    fits = model.group.least(max(room, 0) // model.block_bytes(), model.kernels.device)
    for_one = state.most_blocks(limits.max_total_tokens, size)
    blocks = min(state.most_blocks(asked, size) if asked else fits, options.max_concurrent_requests * for_one)
    if not state.most_blocks(1, size) <= blocks <= fits:
        fix = "Lower --max-batch-total-tokens" if asked else "Use --quantize, a smaller --dtype or more shards"
        if model.kernels.device.type == "cuda":
            fix += ", lower --max-batch-prefill-tokens, or raise --cuda-memory-fraction"
        raise LoadError(f"Beside the weights there is memory for a KV cache of {fits * size} tokens. {fix}.")
    if blocks < for_one:
        total = (blocks - state.most_blocks(0, size)) * size
        log.warning("Memory is short: a request may have %d tokens, not %d.", total, limits.max_total_tokens)
        limits = replace(limits, max_input_tokens=min(limits.max_input_tokens, total - 1), max_total_tokens=total)
    elif limits.max_total_tokens > model.spec.context:
        log.warning(
            "--max-total-tokens is past the model's context of %d; answers may degrade there.", model.spec.context
        )
    held = f"{blocks} sequences" if state.recurrent else f"{blocks * size} tokens"
    log.info("Cache: %s, %s a shard when full", held, gigabytes(blocks * model.block_bytes()))
    sizes = []
    # transformers' models and plain torch attention read values on the host, which a graph cannot.
    if model.kernels.queued and not isinstance(model.spec, FallbackSpec) and options.attention != "reference":
        sizes = batch_sizes(options.cuda_graphs, min(options.max_concurrent_requests, blocks))
        log.info("Decode steps are replayed at batch sizes: %s", ", ".join(map(str, sizes)) or "none")
    return Rank(model, Runner(model, blocks, limits.max_total_tokens, sizes, bool(limits.adapters)), blocks, limits)


def make_engine(launch: Launch, rank: Rank, run: Run) -> Engine:
    """`run` computes a step on all ranks."""
    options, kernels, vocab_size = launch.options, rank.model.kernels, rank.limits.vocab_size
    tokenizer = Tokenizer(launch.tokenizer, continues_prompts=not rank.limits.encoder)
    named = launch.bundle.eos_token_ids() | {tokenizer.eos_token_id, *rank.model.spec.eos_token_ids}
    eos_ids = frozenset(id for id in named if id is not None and 0 <= id < vocab_size)
    scheduler = _scheduler(options, rank)
    on_device = kernels.queued or kernels.device.type != "cpu"
    sampler = (DeviceSampler if on_device else Sampler)(eos_ids, tokenizer.undecodable_ids(vocab_size), kernels.device)
    overlaps = kernels.queued and not options.speculate  # A guess needs the last token on the host.
    return Engine(scheduler, run, sampler, tokenizer, rank.model.spec.state, rank.limits, overlaps)


def _scheduler(options: ModelOptions, rank: Rank) -> Scheduler:
    device, size, state = rank.model.kernels.device, rank.model.kernels.block_size, rank.model.spec.state
    on_host, kept = device.type == "cpu", options.prefix_cache_tokens
    # On the host, what the cache has not touched is left to other programs.
    retained = (_RETAINED_TOKENS // size if on_host else rank.blocks) if kept is None else kept // size
    if options.speculate and not state.reversible:
        log.warning("--speculate has no effect: this model's state cannot be rolled back.")
    rows = max(_FREE_ROWS if on_host else _FREE_GPU_ROWS, options.speculate + 1)
    speculation = Speculation(options.speculate if state.reversible else 0, rows)
    pool = BlockPool(rank.blocks, size, retained)
    return Scheduler(pool, _budget(options, device), options.max_concurrent_requests, kept != 0, speculation)


def _budget(options: ModelOptions, device: torch.device) -> int:
    return options.max_batch_prefill_tokens or (256 if device.type == "cpu" else 4096)


def _room(model: Model, launch: Launch, host_share: float) -> int:
    options, device = launch.options, model.kernels.device
    if device.type != "cuda":
        return host_room(model, host_share / launch.local_ranks)
    sizes = _budget(options, device), options.max_concurrent_requests
    return gpu_room(model, DeviceSampler(set(), [], device), launch.limits, *sizes, options.cuda_memory_fraction)


def _progress() -> Callable[[float], None]:
    """Logs the share of the weights that is loaded, every two seconds and at the end."""
    shown = time.monotonic()

    def show(share: float) -> None:
        nonlocal shown
        if share == 1 or time.monotonic() - shown > 2:
            shown = time.monotonic()
            log.info("Loading weights: %.0f%%", 100 * share)

    return show
