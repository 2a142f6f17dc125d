"""Says whether and how a checkpoint would load, from its configs and headers alone. No torch here."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import product

from trireme import host
from trireme.checkpoint.bundle import Inventory
from trireme.checkpoint.quantized.settings import INT4, INT8, Scheme
from trireme.checkpoint.weights import Weights
from trireme.config.errors import LoadError
from trireme.config.options import ModelOptions
from trireme.loader.plan import leaf_bytes, leaves
from trireme.models.families.fallback import FallbackSpec
from trireme.preflight.setup import Setup, prepare

HOST_SHARE = 0.5  # Of the memory that the weights leave, for the cache.
_GPU_RESERVE = 0.1  # Of a GPU's memory: a guess at what activations take, which the engine later measures.
_NCCL_BYTES = 48 << 20  # Of shared memory, for each rank.
_ITEMSIZES = {"float32": 4, "bfloat16": 2, "float16": 2}
_SHORTEST_CONTEXT = 256  # With cache for fewer tokens than this, a model does not count as fitting.
_MOST_SHARDS = 64


@dataclass(frozen=True)
class Memory:
    """Bytes, for the shard that needs the most."""

    device: str
    weights: int
    cache_for_one_request: int
    free: int
    fits: bool
    fix: str  # If it does not fit.


@dataclass(frozen=True)
class Report:
    model_id: str
    family: str
    served_by: str  # "trireme", or "transformers" for the fallback.
    shards: int
    max_input_tokens: int
    max_total_tokens: int
    dtype: str | None  # This and the memory are unknown without the headers.
    memory: Memory | None
    notes: list[str]

    def raise_if_unfit(self) -> None:
        if (memory := self.memory) and not memory.fits:
            raise LoadError(
                f"Too little memory for {self.model_id}: in {self.dtype} with --num-shard {self.shards}, "
                f"a shard's weights take {gigabytes(memory.weights)} and it has {gigabytes(memory.free)} free on the "
                f"{memory.device}, which must hold a cache too. {memory.fix}"
            )


def check(setup: Setup) -> Report:
    """Raises LoadError for every obstacle but memory, which is in the report."""
    spec, shards, inventory, gpus = setup.spec, setup.shards(), setup.inventory(), setup.gpus()
    here = shards // setup.options.nnodes
    if 0 < gpus < here:
        raise host.too_few_gpus(here, gpus)
    if gpus and here > 1 and os.environ.get("NCCL_SHM_DISABLE") != "1":
        host.require_shared_memory(here * _NCCL_BYTES, f"NCCL on {here} GPUs")
    setup.bundle.eos_token_ids()
    dtype = memory = None
    notes = ["tensors and memory are checked after the download: the Hub does not give these files' headers"]
    if inventory:
        notes = [*_account(setup, inventory), *inventory.describe()]
        dtype = resolve_dtype(setup.options, inventory.weights, gpus > 0)
        memory = _memory(setup, inventory, dtype, shards, gpus)
    notes = [*setup.bundle.notes, *notes, *(f"adapter_id {n} is {s.name}" for n, s in setup.bundle.named.items())]
    served_by = "transformers" if isinstance(spec, FallbackSpec) else "trireme"
    limits = setup.limits.max_input_tokens, setup.limits.max_total_tokens
    return Report(setup.options.model_id, spec.family, served_by, shards, *limits, dtype, memory, notes)


def fetch(options: ModelOptions, *, refresh: bool = False) -> Setup:
    """Gets a checkpoint ready to load. What can be refused is refused before the weights are downloaded."""
    setup = prepare(options, refresh=refresh, with_weights=True)
    report = check(setup)
    report.raise_if_unfit()
    setup.tokenizer()
    setup.bundle.base.download_weights()
    if report.memory is None:
        check(setup).raise_if_unfit()
    return setup


def resolve_dtype(options: ModelOptions, weights: Weights, on_gpu: bool) -> str:
    if options.dtype != "auto":
        return options.dtype
    return "bfloat16" if on_gpu and weights.dtype() == "float32" else weights.dtype()


def gigabytes(size: int) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e7 else f"{size / 1e6:.2f} MB"


def _account(setup: Setup, inventory: Inventory) -> list[str]:
    """Finds every tensor that is needed, and refuses any that is not. Returns what it took to match them."""
    spec, weights = setup.spec, inventory.weights
    if not isinstance(spec, FallbackSpec):
        spec.plan_rank(inventory)
        for adapter in filter(None, inventory.adapters):
            adapter.account_for_unused(spec.harmless)
        weights.account_for_unused(spec.harmless)
        return list(dict.fromkeys(weights.notes))
    cannot = f"transformers runs {spec.family} models for Trireme, and so they cannot"
    if weights.formats():
        raise LoadError(f"{cannot} be {min(weights.formats())}. Use the unquantized one, with --quantize int8 or int4.")
    if setup.bundle.named:
        raise LoadError(f"{cannot} take --lora-adapters. Serve one adapter, as --model-id.")
    if (own := inventory.adapters[0]) and (expert := own.module_like(r".*\.experts\..*")):
        raise LoadError(f"{cannot} adapt {expert}, an expert. Merge the adapter with PEFT's merge_and_unload().")
    return ["tensors and logits are checked while loading, by transformers"]


def _memory(setup: Setup, inventory: Inventory, dtype: str, shards: int, gpus: int) -> Memory:
    spec, options = setup.spec, setup.options
    gpu_room = min(map(host.free_gpu_memory, range(min(gpus, shards // options.nnodes))), default=0) * (
        options.cuda_memory_fraction - _GPU_RESERVE
    )
    host_room = host.available_memory()

    def needs(dtype: str, shards: int, scheme: Scheme | None, tokens: int) -> tuple[int, int]:
        """The last rank gets the larger part of every uneven share."""
        itemsize, rank = _ITEMSIZES[dtype], shards - 1
        planned = set(leaves(spec.plan_rank(replace(inventory, scheme=scheme), rank, shards)))
        held = sum(leaf_bytes(leaf, itemsize) for leaf in planned) or inventory.weights.elements() * itemsize
        return held, spec.cache_bytes(rank, shards, itemsize) * (1 if spec.state.recurrent else tokens)

    def room(shards: int) -> int:
        return int(gpu_room) if gpus else host_room * options.nnodes // shards

    def fits(dtype: str, shards: int, scheme: Scheme | None) -> bool:
        held, cache = needs(dtype, shards, scheme, min(setup.limits.max_total_tokens, _SHORTEST_CONTEXT))
        return held + cache / (1 if gpus else HOST_SHARE) <= room(shards)

    def flags(counts: Iterable[int], schemes: Iterable[Scheme | None]) -> str:
        """The first of these choices that fits."""
        dtypes = (dtype, "bfloat16") if dtype == "float32" else (dtype,)
        for scheme, count, each in product(schemes, counts, dtypes):
            if count % options.nnodes == 0 and fits(each, count, scheme):
                words = [f"--num-shard {count}"] * (count != shards) + [f"--dtype {each}"] * (each != dtype)
                words += [f"--quantize {scheme.name}"] if scheme and scheme != inventory.scheme else []
                return " ".join(words) + (f", on {count} such GPUs" if count > gpus > 0 else "")
        return ""

    fix, fitting = "", fits(dtype, shards, inventory.scheme)
    if not fitting:
        # On a CPU all shards draw on the same memory, so more of them never help.
        counts = range(shards, min(spec.max_shards, _MOST_SHARDS) + 1) if gpus else (shards, options.nnodes)
        ways = [flags(counts, [inventory.scheme])]
        if not inventory.weights.formats():
            here = range(shards, min(gpus, spec.max_shards) + 1) if gpus else counts
            ways.append(flags(here, (INT8, INT4)) or ("" if ways[0] else flags(counts, [INT4])))
        fix = "No --num-shard, --dtype or --quantize fits: use a machine with more memory, or a smaller model."
        if any(ways):
            fix = f"It fits with {', or with '.join(filter(None, ways))}."
    held, cache = needs(dtype, shards, inventory.scheme, setup.limits.max_total_tokens)
    return Memory("GPU" if gpus else "CPU", held, cache, room(shards), fitting, fix)
