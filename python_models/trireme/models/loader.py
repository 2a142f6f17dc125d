"""Follows a rank's plan: reads its slice of each weight, and hands it to the kernels."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trireme.checkpoint.reader import Reader
from trireme.checkpoint.weights import Weights
from trireme.kernels.interface import Kernels
from trireme.layers.group import Group
from trireme.models.decoder import Decoder
from trireme.models.decoder_spec import DecoderSpec
from trireme.models.families.mamba import MambaSpec
from trireme.models.families.t5 import T5Spec
from trireme.models.mamba import Mamba
from trireme.models.model import Model
from trireme.models.plan import Leaf, MatrixPlan, NormPlan, Part, Planner, distinct_leaves, leaf_bytes, map_leaves
from trireme.models.spec import Spec
from trireme.models.t5 import T5

_MODELS: dict[type[Spec], Callable[..., Model]] = {DecoderSpec: Decoder, T5Spec: T5, MambaSpec: Mamba}


def load_model(
    spec: Spec, weights: Weights, kernels: Kernels, group: Group, progress: Callable[[float], None]
) -> Model:
    plan, reader = spec.plan(Planner(weights, group.rank, group.size)), Reader()
    sizes = {leaf: leaf_bytes(leaf, kernels.dtype.itemsize) for leaf in distinct_leaves(plan)}
    loaded, done, total = {}, 0, sum(sizes.values())
    # The vocabulary's tables come first, so that the largest passing copies never sit on top of all the rest.
    for leaf, size in sizes.items():
        loaded[leaf] = _load(leaf, reader, kernels)
        done += size
        progress(done / total)
    return _MODELS[type(spec)](kernels, group, spec, map_leaves(plan, loaded.__getitem__))


def _load(leaf: Leaf, reader: Reader, kernels: Kernels) -> Any:
    if isinstance(leaf, MatrixPlan):
        weight, bias = _read(leaf.parts, reader), _read(leaf.bias, reader) if leaf.bias else None
        if leaf.spare_inputs:
            weight = F.pad(weight, (0, leaf.spare_inputs))
        return kernels.prepare_matrix(weight, bias, leaf.activation, leaf.gated, leaf.large)
    if isinstance(leaf, NormPlan):
        weight = _read([leaf.weight], reader).float() + leaf.offset if leaf.weight else torch.ones(leaf.size)
        return kernels.prepare_norm(weight, _read([leaf.bias], reader) if leaf.bias else None, leaf.eps, leaf.centered)
    return _read([leaf], reader).to(torch.float32, copy=True)


def _read(parts: Sequence[Part], reader: Reader) -> Tensor:
    views = {stored: reader.view(stored) for stored in dict.fromkeys(part.stored for part in parts)}
    pieces = []
    for part in parts:
        piece = (views[part.stored].T if part.transposed else views[part.stored])[part.rows.start : part.rows.stop]
        pieces.append(piece if part.columns is None else piece[:, part.columns.start : part.columns.stop])
    return torch.cat(pieces) if len(pieces) > 1 else pieces[0]
