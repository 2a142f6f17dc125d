"""The adapters that one rank serves. A change is staged while steps go on, and then switched to between two steps."""

from copy import copy
from dataclasses import dataclass, replace

from trireme import host
from trireme.checkpoint.adapter import Adapter
from trireme.checkpoint.bundle import Inventory, require_vocabulary
from trireme.checkpoint.headers import Stored
from trireme.checkpoint.reader import Reader
from trireme.config.errors import LoadError
from trireme.kernels.memory import release_freed_memory
from trireme.loader.adapters import AdapterChanges, AdapterWeights, JoinedKernels
from trireme.models.native import NativeModel
from trireme.models.transformer import Transformer
from trireme.preflight.memory import HOST_SHARE, gigabytes
from trireme.runtime.messages import Launch, ServedAdapter
from trireme.runtime.same_files import AdapterError, require_same_adapter, require_same_model

_GPU_GIGABYTES = 1.0  # The default of --max-adapter-memory.


@dataclass(frozen=True)
class _Staged:
    weights: dict[str, AdapterWeights]  # By id, as `slots` is.
    slots: dict[str, int]
    kernels: JoinedKernels


class RankAdapters:
    def __init__(self, launch: Launch, model: NativeModel, inventory: Inventory) -> None:
        """Loads the launch's adapters. It comes before the cache is sized, so their memory is not checked."""
        self._launch = launch
        self._model = model
        self._inventory = inventory
        self._on_gpu = model.kernels.device.type == "cuda"
        limit = launch.options.max_adapter_memory or (_GPU_GIGABYTES if self._on_gpu else None)
        self._limit = int(limit * 1e9) if limit else None
        self._weights: dict[str, AdapterWeights] = {}
        self._staged: _Staged | None = None
        self.slots = {"": 0}  # By id.
        self.changing_tower: set[str] = set()  # The ids of those that cannot take images.
        for adapter in launch.adapters:
            try:
                self._weights[adapter.id] = self._load(adapter, self._plan(adapter))
            except (LoadError, OSError) as error:
                raise AdapterError(adapter, str(error)) from None
        self.stage(launch.adapters)
        self._install()

    @property
    def reserved_bytes(self) -> int:
        """What a GPU must keep free for changes. While one is staged, the adapters are there twice."""
        if not (self._limit and self._launch.options.allow_adapter_updates):
            return 0
        return 2 * max(self._limit, self._held_bytes) - self._held_bytes

    def stage(self, adapters: list[ServedAdapter]) -> None:
        """Runs in a thread of its own. Whatever it raises, the model is as it was."""
        try:
            weights = {each.id: self._weights.get(each.id) or self._add(each) for each in adapters}
            by_slot = {each.slot: weights[each.id] for each in adapters}
            kernels = JoinedKernels(self._model.planner, by_slot, self._model.kernels)
            self._staged = _Staged(weights, {"": 0} | {each.id: each.slot for each in adapters}, kernels)
        finally:
            release_freed_memory()

    def discard(self) -> None:
        self._staged = None

    def switch(self) -> None:
        """Frees the adapters that were left out."""
        self._install()
        self._model.record()

    def _install(self) -> None:
        staged, self._staged = self._staged, None
        assert staged, "nothing is staged"
        staged.kernels.install()
        self._weights = staged.weights
        self.slots = staged.slots

    @property
    def _held_bytes(self) -> int:
        return sum(weights.nbytes for weights in self._weights.values())

    def _add(self, adapter: ServedAdapter) -> AdapterWeights:
        """Biases, DoRA and adapted embeddings read the base's files again, so those must be unchanged too."""
        require_same_model(self._launch)
        changes = self._plan(adapter)
        self._require_room(adapter, changes.nbytes(self._model.kernels.dtype.itemsize))
        weights = self._load(adapter, changes)
        require_same_model(self._launch)
        return weights

    def _plan(self, served: ServedAdapter) -> AdapterChanges:
        """Checks it from its headers, as `trireme check` does."""
        spec = self._model.spec
        group = self._model.group
        adapter = Adapter(served.files.source, spec.renames, alone=False)
        require_vocabulary(served.name, adapter, spec.vocab_size)
        base = copy(self._inventory.weights)
        base.notes = []  # Each planning would add to the original's.
        inventory = replace(self._inventory, weights=base, adapters=[None, adapter])
        planner = Transformer(spec, inventory, group.rank, group.size).planner
        adapter.account_for_unused(spec.harmless, spec.towers)
        if spec.vision and _has_effect(adapter.unused_in(spec.vision.modules)):
            self.changing_tower.add(served.id)
        return AdapterChanges.between(self._model.planner, planner)

    def _load(self, adapter: ServedAdapter, changes: AdapterChanges) -> AdapterWeights:
        weights = AdapterWeights.load(changes, self._model.kernels)
        require_same_adapter(adapter)
        return weights

    def _require_room(self, adapter: ServedAdapter, needed: int) -> None:
        takes = f"The adapter {adapter.name!r} takes {gigabytes(needed)} on a shard"
        if self._limit and self._held_bytes + needed > self._limit:
            raise LoadError(
                f"{takes}, others hold {gigabytes(self._held_bytes)}, and --max-adapter-memory is "
                f"{gigabytes(self._limit)}. Unload another adapter, or restart the server with a higher limit."
            )
        spare = int(host.available_memory() * HOST_SHARE / self._launch.local_ranks)  # The cache may yet grow.
        if needed > spare:
            raise LoadError(f"{takes}, and the host can spare {gigabytes(spare)}. Unload another adapter first.")


def _has_effect(tensors: list[Stored]) -> bool:
    """Training on text alone often targets the tower's modules too, and leaves their lora_B at zero."""
    reader = Reader()
    return any(reader.view(tensor).any() for tensor in tensors if ".lora_A." not in tensor.name)
