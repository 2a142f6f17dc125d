"""Brings one rank up: device, kernels, weights and cache."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from trireme import host
from trireme.checkpoint.config import eos_token_ids
from trireme.checkpoint.weights import Weights
from trireme.engine.blocks import BlockPool
from trireme.engine.core import Engine
from trireme.engine.messages import Chunk, Launch
from trireme.engine.runner import Result, Runner
from trireme.engine.sampler import Sampler
from trireme.engine.scheduler import Scheduler
from trireme.errors import LoadError
from trireme.kernels.choose import choose_kernels
from trireme.kernels.reference import ReferenceKernels
from trireme.layers.group import Group
from trireme.models.decoder import Decoder
from trireme.models.families import read_spec
from trireme.models.loader import load_decoder
from trireme.request import Limits
from trireme.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_HOST_SHARE = 0.5  # Of the available memory, for the cache.
_GPU_RESERVE = 0.1  # Of a GPU's memory, for activations and NCCL.
_TOKEN_BUDGETS = {"cpu": 256, "cuda": 4096}


@dataclass(frozen=True)
class Rank:
    model: Decoder
    runner: Runner
    blocks: int
    limits: Limits


def start_rank(launch: Launch, rank: int) -> Rank:
    options, folder = launch.options, Path(launch.folder)
    spec, weights = read_spec(folder), Weights(folder)
    device = _device(launch, rank)
    dtype = weights.dtype() if options.dtype == "auto" else options.dtype
    if device.type == "cuda" and options.dtype == "auto" and dtype == "float32":
        dtype = "bfloat16" if torch.cuda.get_device_capability(device) >= (8, 0) else "float16"
    threads = max(host.available_cores() // launch.ranks, 1)
    torch.set_num_threads(threads)
    group = Group.join(rank, launch.ranks, launch.rendezvous, device)
    kernels = choose_kernels(options.kernels, device, getattr(torch, dtype), spec.head_dim, threads)
    log.info(
        "Loading %s: %s, %s, %d shard%s",
        options.model_id,
        spec.family,
        dtype,
        group.size,
        "s" * (group.size > 1),
    )
    log.info("Kernels: %s", kernels.description)
    model = load_decoder(spec, weights, kernels, group, _progress())
    if not isinstance(kernels, ReferenceKernels):
        torch.set_num_threads(1)  # Or torch's idle threads would spin against the kernels' own.
    return fit_cache(model, launch)


def fit_cache(model: Decoder, launch: Launch) -> Rank:
    options, limits, size, group = launch.options, launch.limits, model.kernels.block_size, model.group
    device = model.kernels.device
    group.least(0, device)  # Memory is measured once every rank has its weights.
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
        room = default = int(free - total * (1 - options.cuda_memory_fraction + _GPU_RESERVE))
    else:
        room = host.available_memory() // group.size
        default = int(room * _HOST_SHARE)
    asked = options.max_batch_total_tokens
    fits = group.least(max(room if asked else default, 0) // model.block_bytes(), device)
    useful = options.max_concurrent_requests * -(-limits.max_total_tokens // size)
    blocks = min(-(-asked // size) if asked else fits, useful)
    if not 0 < blocks <= fits:
        fix = "Lower --max-batch-total-tokens" if fits else "Use a smaller --dtype or more shards"
        raise LoadError(f"Beside the weights there is memory for a KV cache of {fits * size} tokens. {fix}.")
    if blocks * size < limits.max_total_tokens:
        limits = Limits(min(limits.max_input_tokens, blocks * size - 1), blocks * size, limits.vocab_size)
        log.warning(
            "Memory is short: a request may have %d tokens, not %d.",
            blocks * size,
            launch.limits.max_total_tokens,
        )
    elif limits.max_total_tokens > model.spec.context:
        log.warning(
            "--max-total-tokens is past the model's context of %d; answers will degrade there.",
            model.spec.context,
        )
    log.info("KV cache: %d tokens, %.2f GB a shard when full", blocks * size, blocks * model.block_bytes() / 1e9)
    return Rank(model, Runner(model, blocks), blocks, limits)


def make_engine(launch: Launch, rank: Rank, run: Callable[[list[Chunk]], Result]) -> Engine:
    """`run` computes a step on all ranks."""
    options, kernels, vocab_size = launch.options, rank.model.kernels, rank.limits.vocab_size
    tokenizer = Tokenizer(Path(launch.tokenizer))
    named = eos_token_ids(Path(launch.folder)) | {tokenizer.eos_token_id}
    eos_ids = frozenset(id for id in named if id is not None and 0 <= id < vocab_size)
    budget = options.max_batch_prefill_tokens or _TOKEN_BUDGETS[kernels.device.type]
    scheduler = Scheduler(BlockPool(rank.blocks, kernels.block_size), budget, options.max_concurrent_requests)
    return Engine(scheduler, run, Sampler(eos_ids, tokenizer.undecodable_ids(vocab_size), kernels.device), tokenizer)


def _device(launch: Launch, rank: int) -> torch.device:
    if launch.options.kernels not in ("auto", "reference"):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        if host.visible_gpus():
            log.warning("SLOW PATH: there is a GPU, but this torch cannot use it. Install a CUDA build of torch.")
        return torch.device("cpu")
    if launch.ranks > (gpus := torch.cuda.device_count()):
        raise LoadError(f"--num-shard is {launch.ranks}, but only {gpus} GPUs are visible. Use at most {gpus}.")
    torch.cuda.set_device(rank)
    return torch.device("cuda", rank)


def _progress() -> Callable[[float], None]:
    """Logs the share of the weights that is loaded, every two seconds and at the end."""
    shown = time.monotonic()

    def show(share: float) -> None:
        nonlocal shown
        if share == 1 or time.monotonic() - shown > 2:
            shown = time.monotonic()
            log.info("Loading weights: %.0f%%", 100 * share)

    return show
