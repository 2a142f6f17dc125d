"""Says whether and how a checkpoint would load, from its configs and headers alone. No torch here."""

from dataclasses import dataclass

from trireme import host
from trireme.checkpoint.config import eos_token_ids
from trireme.checkpoint.weights import Weights
from trireme.engine.setup import Setup, prepare
from trireme.errors import LoadError
from trireme.models.families.fallback import FallbackSpec
from trireme.models.plan import Planner, distinct_leaves, leaf_bytes
from trireme.options import ModelOptions

HOST_SHARE = 0.5  # Of the memory that the weights leave, for the cache.
GPU_RESERVE = 0.1  # Of a GPU's memory, for activations and NCCL.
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
    spec, shards, weights, gpus = setup.spec, setup.shards(), setup.weights(), setup.gpus()
    if 0 < gpus < shards:
        raise LoadError(f"--num-shard is {shards}, but only {gpus} GPUs are visible. Use at most {gpus}.")
    eos_token_ids(setup.source.folder)
    dtype = memory = None
    notes = ["tensors and memory are checked after the download: the Hub does not give these files' headers"]
    if weights:
        if spec.plan(Planner(weights)):
            weights.account_for_unused(spec.harmless)
        else:
            weights.notes[:] = ["tensors and logits are checked while loading, by transformers"]
        notes = list(dict.fromkeys(weights.notes))
        dtype = resolve_dtype(setup.options, weights, gpus > 0)
        memory = _memory(setup, weights, dtype, shards, gpus)
    served_by = "transformers" if isinstance(spec, FallbackSpec) else "trireme"
    limits = setup.limits.max_input_tokens, setup.limits.max_total_tokens
    return Report(setup.options.model_id, spec.family, served_by, shards, *limits, dtype, memory, notes)


def fetch(options: ModelOptions, *, refresh: bool = False) -> Setup:
    """Gets a checkpoint ready to load. What can be refused is refused before the weights are downloaded."""
    setup = prepare(options, refresh=refresh, with_weights=True)
    report = check(setup)
    report.raise_if_unfit()
    setup.tokenizer()
    setup.source.download_weights()
    if report.memory is None:
        check(setup).raise_if_unfit()
    return setup


def resolve_dtype(options: ModelOptions, weights: Weights, on_gpu: bool) -> str:
    if options.dtype != "auto":
        return options.dtype
    return "bfloat16" if on_gpu and weights.dtype() == "float32" else weights.dtype()


def gigabytes(size: int) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e7 else f"{size / 1e6:.2f} MB"


def _memory(setup: Setup, weights: Weights, dtype: str, shards: int, gpus: int) -> Memory:
    spec, options = setup.spec, setup.options
    gpu_room = min(map(host.free_gpu_memory, range(min(gpus, shards))), default=0) * (
        options.cuda_memory_fraction - GPU_RESERVE
    )
    host_room = host.available_memory()

    def needs(dtype: str, shards: int, tokens: int) -> tuple[int, int]:
        """The last rank gets the larger part of every uneven share."""
        itemsize, rank = _ITEMSIZES[dtype], shards - 1
        leaves = distinct_leaves(spec.plan(Planner(weights, rank, shards)))
        held = sum(leaf_bytes(leaf, itemsize) for leaf in leaves) if leaves else weights.elements() * itemsize
        return held, spec.cache_bytes(rank, shards, itemsize) * (1 if spec.state.recurrent else tokens)

    def room(shards: int) -> int:
        return int(gpu_room) if gpus else host_room // shards

    def fits(dtype: str, shards: int) -> bool:
        held, cache = needs(dtype, shards, min(setup.limits.max_total_tokens, _SHORTEST_CONTEXT))
        return held + cache / (1 if gpus else HOST_SHARE) <= room(shards)

    fix, fitting = "", fits(dtype, shards)
    if not fitting:
        # On a CPU all shards draw on the same memory, so more of them never help.
        counts = range(shards, min(spec.max_shards, _MOST_SHARDS) + 1) if gpus else (shards, 1)
        dtypes = (dtype, "bfloat16") if dtype == "float32" else (dtype,)
        found = next(((each, count) for count in counts for each in dtypes if fits(each, count)), None)
        fix = "No --num-shard or --dtype fits: use a machine with more memory, or a smaller model."
        if found:
            flags = [f"--num-shard {found[1]}"] * (found[1] != shards) + [f"--dtype {found[0]}"] * (found[0] != dtype)
            fix = f"It fits with {' '.join(flags)}{f', on {found[1]} such GPUs' if found[1] > gpus > 0 else ''}."
    return Memory(
        "GPU" if gpus else "CPU", *needs(dtype, shards, setup.limits.max_total_tokens), room(shards), fitting, fix
    )
