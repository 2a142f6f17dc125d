"""Estimates whether a checkpoint fits into memory, and finds the flags with which it would. No torch here."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from itertools import product

from trireme import host
from trireme.checkpoint.bundle import Inventory
from trireme.checkpoint.quantized.settings import INT4, INT8, Scheme
from trireme.models.transformer import Transformer, TransformerSpec
from trireme.preflight.setup import Setup, snapshot_budget, token_budget

HOST_SHARE = 0.5  # Of the host's memory that the weights leave: how much the cache may take.
_GPU_RESERVE = 0.1  # Of a GPU's memory: an estimate of what activations take, which the engine later measures.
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
    snapshots: int = 0  # The most recurrent states that the prefix cache keeps, as far as memory allows.
    cache_for_one_snapshot: int = 0
    tower: int = 0  # The part of the first shard's weights that is the vision tower.


@dataclass(frozen=True)
class _Choice:
    """The flags that decide how much memory a shard needs."""

    dtype: str
    shards: int
    scheme: Scheme | None


def gigabytes(size: int) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e7 else f"{size / 1e6:.2f} MB"


def estimate_memory(setup: Setup, inventory: Inventory, dtype: str, shards: int, gpus: int) -> Memory:
    estimator = _Estimator(setup, inventory, gpus, shards)
    chosen = _Choice(dtype, shards, inventory.scheme)
    # Where heads do not split evenly, any rank may be the largest.
    needs = [
        (estimator.weights(chosen, rank), estimator.cache(chosen, rank, setup.limits.max_total_tokens))
        for rank in range(shards)
    ]
    weights, cache = max(needs, key=sum)
    fits = estimator.fits(chosen)
    fix = "" if fits else estimator.fix(chosen)
    layout = setup.spec.cache_layout
    snapshots = snapshot_budget(setup.options, gpus > 0) if layout.holds_states else 0
    snapshot = max(layout.state_bytes(rank, shards) for rank in range(shards))
    tower = inventory.tower.nbytes(_ITEMSIZES[dtype]) if inventory.tower else 0
    if tower and not fits and _Estimator(setup, replace(inventory, tower=None), gpus, shards).fits(chosen):
        fix = f"Without its vision tower it fits: add --language-model-only. For images too: {fix}"
    room = estimator.room(shards)
    return Memory("GPU" if gpus else "CPU", weights, cache, room, fits, fix, snapshots, snapshot, tower)


class _Estimator:
    def __init__(self, setup: Setup, inventory: Inventory, gpus: int, shards: int) -> None:
        self._setup = setup
        self._inventory = inventory
        self._gpus = gpus
        self._hosts = setup.options.nnodes
        gpus_in_use = range(min(gpus, shards // self._hosts))
        usable_share = setup.options.cuda_memory_fraction - _GPU_RESERVE
        self._gpu_room = int(min(map(host.free_gpu_memory, gpus_in_use), default=0) * usable_share)
        self._host_room = host.available_memory()
        self.weights = cache(self._weights)

    def room(self, shards: int) -> int:
        """Free bytes for each shard."""
        return self._gpu_room if self._gpus else self._host_room * self._hosts // shards

    def cache(self, choice: _Choice, rank: int, length: int) -> int:
        """Bytes for one request of this length."""
        chunk = token_budget(self._setup.options, on_gpu=self._gpus > 0)
        layout = self._setup.spec.cache_layout
        return layout.bytes_for_one(length, chunk, rank, choice.shards, _ITEMSIZES[choice.dtype])

    def fits(self, choice: _Choice) -> bool:
        length = min(self._setup.limits.max_total_tokens, _SHORTEST_CONTEXT)
        cache_share = 1 if self._gpus else HOST_SHARE
        return all(
            self.weights(choice, rank) + self.cache(choice, rank, length) / cache_share <= self.room(choice.shards)
            for rank in range(choice.shards)
        )

    def fix(self, chosen: _Choice) -> str:
        """Suggests a way that keeps the quantization as it is, and one that quantizes."""
        max_shards = self._setup.spec.max_shards
        if self._gpus:
            any_count: Iterable[int] = range(chosen.shards, min(max_shards, _MOST_SHARDS) + 1)
            counts_here: Iterable[int] = range(chosen.shards, min(self._gpus, max_shards) + 1)
        else:  # All shards on a CPU draw on the same memory, so more of them never help.
            any_count = counts_here = (chosen.shards, self._hosts)
        ways = [self._first_that_fits(chosen, any_count, [chosen.scheme])]
        if not self._inventory.weights.formats():
            ways.append(self._first_that_fits(chosen, counts_here, [INT8, INT4]))
            if not any(ways):
                ways.append(self._first_that_fits(chosen, any_count, [INT4]))
        if not any(ways):
            return "No --num-shard, --dtype or --quantize fits: use a machine with more memory, or a smaller model."
        return f"It fits with {', or with '.join(filter(None, ways))}."

    def _first_that_fits(self, chosen: _Choice, counts: Iterable[int], schemes: Iterable[Scheme | None]) -> str:
        """The flags to change, or nothing if no combination fits."""
        dtypes = (chosen.dtype, "bfloat16") if chosen.dtype == "float32" else (chosen.dtype,)
        for scheme, shards, dtype in product(schemes, counts, dtypes):
            if shards % self._hosts or not self.fits(_Choice(dtype, shards, scheme)):
                continue
            flags = [f"--num-shard {shards}"] if shards != chosen.shards else []
            flags += [f"--dtype {dtype}"] if dtype != chosen.dtype else []
            flags += [f"--quantize {scheme.name}"] if scheme and scheme != chosen.scheme else []
            return " ".join(flags) + (f", on {shards} such GPUs" if shards > self._gpus > 0 else "")
        return ""

    def _weights(self, choice: _Choice, rank: int) -> int:
        spec = self._setup.spec
        itemsize = _ITEMSIZES[choice.dtype]
        if not isinstance(spec, TransformerSpec):
            return self._inventory.weights.elements() * itemsize
        modules = Transformer(spec, replace(self._inventory, scheme=choice.scheme), rank, choice.shards)
        tower = self._inventory.tower.nbytes(itemsize) if self._inventory.tower and rank == 0 else 0
        return tower + sum(plan.nbytes(itemsize) for plan in modules.planner.plans())
