"""Brings one rank up: its device, kernels, weights and cache. Rank 0 also gets the engine."""

import gc
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch.distributed import Store

from trireme import host
from trireme.checkpoint.bundle import Inventory
from trireme.config.options import ModelOptions
from trireme.config.request import Limits
from trireme.distributed.group import Group
from trireme.engine.core import Engine, RunModel
from trireme.engine.cuda_graphs import batch_sizes, token_counts
from trireme.engine.images.encoder import ImageEncoder
from trireme.engine.runner import PADDING_START, ModelRunner
from trireme.kernels.choose import choose_kernels
from trireme.kernels.reference.kernels import ReferenceKernels
from trireme.kvcache.manager import KVCacheManager
from trireme.models.fallback.spec import FallbackSpec
from trireme.models.families import read_spec
from trireme.models.model import Model
from trireme.models.native import NativeModel, load_model
from trireme.models.transformer import TransformerSpec
from trireme.models.vision.start import TOWER_GPU_BYTES, start_tower
from trireme.preflight.check import resolve_dtype
from trireme.preflight.setup import max_running, retained_tokens, snapshot_budget, speculation, token_budget
from trireme.preflight.sizing import size_cache
from trireme.preflight.vision import inventory_of
from trireme.runtime.devices import take_device
from trireme.runtime.messages import Launch
from trireme.runtime.rank_adapters import RankAdapters
from trireme.runtime.same_files import require_same_model
from trireme.sampling.device_sampler import DeviceSampler
from trireme.sampling.host_sampler import HostSampler
from trireme.scheduler.scheduler import Scheduler, Speculation
from trireme.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from trireme.models.vision.tower import Tower

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rank:
    model: Model
    runner: ModelRunner
    blocks: list[int]  # In each of the cache's pools.
    limits: Limits
    adapters: RankAdapters | None  # If requests may choose any.
    tower: "Tower | None"  # On rank 0, if images are served.

    def switch_adapters(self) -> None:
        """Serves those that are staged. All ranks do it between the same two steps."""
        assert self.adapters
        self.runner.adapters_changed()
        self.adapters.switch()

    def tell_of_adapters(self, engine: Engine) -> None:
        if self.adapters:
            engine.adapter_slots = self.adapters.slots
            if engine.encoder:
                engine.encoder.refused_adapters = self.adapters.changing_tower


def start_rank(launch: Launch, rank: int, store: Store | None = None) -> Rank:
    """`store` is the rendezvous of several hosts."""
    options = launch.options
    model, inventory = _load(launch, rank, store)
    adapters = None
    if options.requests_choose_adapters:
        assert isinstance(model, NativeModel), "the fallback was refused before the launch"
        adapters = RankAdapters(launch, model, inventory)
    tower, image_refusal = None, launch.limits.image_refusal
    if rank == 0 and not image_refusal:
        tower, image_refusal = start_tower(launch.bundle, model, inventory)
    require_same_model(launch)  # They may have been replaced while they were read.
    asked = replace(launch.limits, adapters=tuple(adapter.id for adapter in launch.adapters))
    reserved = (adapters.reserved_bytes if adapters else 0) + (TOWER_GPU_BYTES if tower else 0)
    size = size_cache(model, options, asked, launch.local_ranks, reserved)
    max_length = size.limits.max_total_tokens
    on_gpu = model.kernels.device.type != "cpu"
    sequences = max_running(options, on_gpu)
    sizes: list[int] = []
    counts: list[int] = []
    # transformers' models and plain torch attention read values on the host, which a graph cannot.
    if model.kernels.queued and not isinstance(model.spec, FallbackSpec) and options.attention != "reference":
        sizes = batch_sizes(options.cuda_graphs, min(sequences, *size.blocks))
        counts = token_counts(
            options.cuda_graphs, max(min(token_budget(options, on_gpu), max_length - PADDING_START), 0)
        )
        log.info("Decode steps are replayed at batch sizes: %s", ", ".join(map(str, sizes)) or "none")
        log.info("Other steps are replayed at token counts: %s", ", ".join(map(str, counts)) or "none")
    runner = ModelRunner(model, size.blocks, max_length, sequences, sizes, counts, bool(size.limits.adapters))
    limits = replace(size.limits, block_size=model.kernels.block_size, cache_blocks=max(size.blocks, default=0))
    return Rank(model, runner, size.blocks, replace(limits, image_refusal=image_refusal), adapters, tower)


def _load(launch: Launch, rank: int, store: Store | None) -> tuple[Model, Inventory]:
    options = launch.options
    bundle = replace(launch.bundle, named={})  # The launch says which of those are still served.
    spec = read_spec(bundle, options.trust_remote_code)
    inventory = inventory_of(bundle, options, spec, launch.limits)
    assert inventory, "the weights were downloaded before the launch"

    device = take_device(options, rank % launch.local_ranks, launch.local_ranks)
    dtype = resolve_dtype(options, inventory.weights, device.type == "cuda")
    if device.type == "cuda" and options.dtype == "auto" and torch.cuda.get_device_capability(device) < (8, 0):
        dtype = "float16"
    threads = max(host.available_cores() // launch.local_ranks, 1)
    torch.set_num_threads(threads)
    group = Group.join(rank, launch.ranks, store or launch.rendezvous, launch.shared_memory, device)
    # Only one of torch and the kernels gets threads, or the idle ones would spin against the busy ones.
    torch_multiplies = isinstance(spec, FallbackSpec) and not inventory.scheme
    kernels = choose_kernels(options, device, getattr(torch, dtype), 1 if torch_multiplies else threads)
    log.info("Loading %s: %s, %s, %d shard%s", options.model_id, spec.family, dtype, group.size, "s" * (group.size > 1))
    log.info("Kernels: %s", kernels.description)

    model: Model
    if isinstance(spec, TransformerSpec):
        model = load_model(spec, inventory, kernels, group, _progress(), options.requests_choose_adapters)
    else:
        from trireme.models.fallback.model import FallbackModel  # It imports transformers, which takes seconds.

        assert isinstance(spec, FallbackSpec)
        model = FallbackModel(spec, launch.bundle.base.folder, inventory, kernels, options.trust_remote_code)
    for note in (*launch.bundle.notes, *inventory.describe()):
        log.info("Note: %s", note)
    if not torch_multiplies and not isinstance(kernels, ReferenceKernels):
        torch.set_num_threads(1)
    return model, inventory


def make_engine(launch: Launch, rank: Rank, run_model: RunModel) -> Engine:
    kernels = rank.model.kernels
    spec = rank.model.spec
    vocab_size = rank.limits.vocab_size
    options = launch.options
    tokenizer = Tokenizer(
        launch.tokenizer,
        not rank.limits.encoder,
        launch.chat_template,
        options.tool_call_parser,
        options.reasoning_parser,
    )
    for note in tokenizer.formats.notes():
        log.info("Note: %s", note)
    named_eos_ids = launch.bundle.eos_token_ids() | {tokenizer.eos_token_id, *spec.eos_token_ids}
    eos_ids = frozenset(id for id in named_eos_ids if id is not None and 0 <= id < vocab_size)
    undecodable = tokenizer.undecodable_ids(vocab_size)
    on_device = kernels.queued or kernels.device.type != "cpu"
    sampler = DeviceSampler(eos_ids, undecodable, kernels) if on_device else HostSampler(eos_ids, undecodable)
    overlaps = kernels.queued and not options.speculate  # Proposing drafts needs the last token on the host.
    scheduler = _make_scheduler(options, rank)
    encoder = None
    if rank.tower:
        assert isinstance(spec, TransformerSpec) and spec.vision
        # A block usually has 12 times hidden_size² weights. The margin is for small experts and quantized ones.
        token_cost = 8 * len(spec.blocks) * spec.hidden_size**2
        encoder = ImageEncoder(rank.tower, spec.vision, scheduler, token_cost)
    engine = Engine(scheduler, run_model, sampler, tokenizer, spec.sequence_rules, rank.limits, overlaps, encoder)
    rank.tell_of_adapters(engine)
    return engine


def quiet_garbage_collector() -> None:
    """For a process that is about to run steps."""
    gc.freeze()  # Or a full collection would walk all of torch in the middle of a step.
    gc.set_threshold(50_000)  # A step's own objects, thousands in a large batch, must not start a collection.


def _make_scheduler(options: ModelOptions, rank: Rank) -> Scheduler:
    layout = rank.model.cache_layout
    block_size = rank.model.kernels.block_size
    on_gpu = rank.model.kernels.device.type != "cpu"

    kept = retained_tokens(options, on_gpu)
    retained = max(rank.blocks) if kept is None else kept // block_size
    snapshots = snapshot_budget(options, on_gpu)
    cache = KVCacheManager(layout, rank.blocks, block_size, None if kept == 0 else retained, snapshots)

    drafts = speculation(options, on_gpu)
    if drafts.tokens and not rank.model.spec.sequence_rules.reversible:
        log.warning("--speculate has no effect: this model's state cannot be rolled back.")
        drafts = Speculation()
    return Scheduler(cache, token_budget(options, on_gpu), max_running(options, on_gpu), drafts)


def _progress() -> Callable[[float], None]:
    """Logs the share of the weights that is loaded, every two seconds and at the end."""
    shown = time.monotonic()

    def show(share: float) -> None:
        nonlocal shown
        if share == 1 or time.monotonic() - shown > 2:
            shown = time.monotonic()
            log.info("Loading weights: %.0f%%", 100 * share)

    return show
