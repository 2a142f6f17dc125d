"""Follows a rank's plan: reads its slice of each weight, and hands it to the kernels."""

from collections.abc import Callable
from typing import Any

import torch

from trireme.checkpoint.bundle import Inventory
from trireme.checkpoint.reader import Reader
from trireme.config.errors import LoadError
from trireme.distributed.group import Group
from trireme.kernels.interface import Kernels
from trireme.kernels.memory import give_back
from trireme.loader.matrices import MatrixMaker
from trireme.loader.plan import Leaf, NormPlan, Part, SharedPlan, leaf_bytes, leaves, map_leaves
from trireme.models.decoder import Decoder
from trireme.models.decoder_spec import DecoderSpec
from trireme.models.families.mamba import MambaSpec
from trireme.models.families.t5 import T5Spec
from trireme.models.mamba import Mamba
from trireme.models.model import Model
from trireme.models.spec import Spec
from trireme.models.t5 import T5

_MODELS: dict[type[Spec], Callable[..., Model]] = {DecoderSpec: Decoder, T5Spec: T5, MambaSpec: Mamba}


def load_model(
    spec: Spec, inventory: Inventory, kernels: Kernels, group: Group, progress: Callable[[float], None]
) -> Model:
    plan, reader = spec.plan_rank(inventory, group.rank, group.size), Reader()
    for bias in inventory.weights.spare_biases().values():
        if reader.view(bias).any():
            raise LoadError(
                f"{bias.name} in {bias.file} is not zero, but config.json has no such bias. Fix the config."
            )
    sizes = {leaf: leaf_bytes(leaf, kernels.dtype.itemsize) for leaf in leaves(plan)}
    loaded, done, total = {}, 0, sum(sizes.values())
    # The vocabulary's tables come first, so that the largest passing copies never sit on top of all the rest.
    for leaf, size in sizes.items():
        loaded[leaf] = _load(leaf, MatrixMaker(reader.view, kernels), kernels)
        done += size
        progress(done / total)
    give_back()
    return _MODELS[type(spec)](kernels, group, spec, map_leaves(plan, loaded.__getitem__))


def _load(leaf: Leaf, maker: MatrixMaker, kernels: Kernels) -> Any:
    if isinstance(leaf, Part):
        return maker.read([leaf]).to(torch.float32, copy=True)
    if isinstance(leaf, NormPlan):
        weight = maker.read([leaf.weight]).float() + leaf.offset if leaf.weight else torch.ones(leaf.size)
        return kernels.prepare_norm(weight, maker.read([leaf.bias]) if leaf.bias else None, leaf.eps, leaf.centered)
    return maker.make(leaf.plans if isinstance(leaf, SharedPlan) else [leaf])
