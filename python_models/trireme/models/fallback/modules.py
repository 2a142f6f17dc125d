"""Merges an adapter into a model that transformers has loaded, and moves its matrices onto quantized kernels."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trireme.checkpoint.bundle import Inventory
from trireme.checkpoint.headers import Stored
from trireme.checkpoint.names import bare
from trireme.checkpoint.reader import Reader
from trireme.checkpoint.weights import Weights
from trireme.kernels import operations as ops
from trireme.kernels.interface import Kernels
from trireme.loader.finder import PartFinder, Vocabulary
from trireme.loader.matrices import MatrixMaker
from trireme.loader.plan import MatrixPlan, Part

_IN_MEMORY = Path("the base")  # Stands for the file of a parameter that transformers has loaded.


class _OnKernels(nn.Module):
    def __init__(self, kernels: Kernels) -> None:
        super().__init__()
        self._activations = kernels.activations
        # Models ask a module's weight for its dtype and its device.
        self.weight = torch.empty(0, dtype=kernels.dtype, device=kernels.device)


class KernelLinear(_OnKernels):
    def __init__(self, kernels: Kernels, matrix: ops.RowKernel) -> None:
        super().__init__(kernels)
        self._product = matrix

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2).to(self._activations).contiguous()
        return self._product(rows).view(*x.shape[:-1], -1).to(x.dtype)


class KernelEmbedding(_OnKernels):
    def __init__(self, kernels: Kernels, matrix: ops.RowKernel) -> None:
        super().__init__(kernels)
        self._look_up = kernels.prepare(ops.Embedding([matrix]))

    def forward(self, ids: Tensor) -> Tensor:
        return self._look_up(ids.flatten()).view(*ids.shape, -1).to(self.weight.dtype)


# By exact class: a subclass has a forward of its own, such as an embedding's scale.
_REPLACEMENTS: dict[type[nn.Module], type[KernelLinear | KernelEmbedding]] = {
    nn.Linear: KernelLinear,
    nn.Embedding: KernelEmbedding,
}


@torch.no_grad()
def refit(model: Any, inventory: Inventory, kernels: Kernels) -> None:
    """The model's parameters stand in for a checkpoint, as transformers may have renamed or joined the stored ones."""
    tensors = {name: parameter.detach().cpu() for name, parameter in model.named_parameters()}
    stand_ins = [Stored(_IN_MEMORY, name, tuple(tensor.shape), "F32") for name, tensor in tensors.items()]
    find = PartFinder(Weights(str(_IN_MEMORY), stand_ins), inventory.adapters[0], inventory.scheme)
    reader = Reader()

    def view(stored: Stored) -> Tensor:
        return tensors[stored.name] if stored.file == _IN_MEMORY else reader.view(stored)

    def parameter(tensor: Tensor) -> nn.Parameter:
        return nn.Parameter(tensor.to(kernels.device, kernels.dtype, copy=True), requires_grad=False)

    plans = _plans(model, find)
    matrices: dict[MatrixPlan, ops.RowKernel] = {}  # So that a tied head and embedding are made once.
    for name, plan in plans.items():
        module = model.get_submodule(name)
        maker = MatrixMaker(view, kernels)
        [part] = plan.parts
        if part.scheme and type(module) in _REPLACEMENTS:
            if plan not in matrices:
                matrices[plan] = maker.make(plan)
            model.set_submodule(name, _REPLACEMENTS[type(module)](kernels, matrices[plan]))
            continue
        if part.lora or part.stored.file != _IN_MEMORY:
            module.weight = parameter(maker.read([replace(part, scheme=None)]))
        if (bias := maker.bias(plan)) is not None:
            module.bias = parameter(bias)

    # The adapter may have saved its own copy of any other parameter, such as a norm's.
    planned = {f"{name}.{kind}" for name in plans for kind in ("weight", "bias")}
    for name in tensors.keys() - planned:
        stored = find.tensor(bare(name), *tensors[name].shape or (1,)).stored
        if stored.file != _IN_MEMORY:
            model.get_parameter(name).copy_(reader.view(stored))
    if find.adapter:
        find.adapter.account_for_unused()


def _plans(model: Any, find: PartFinder) -> dict[str, MatrixPlan]:
    """For the embedding and each linear layer, by the module's name."""
    names = {module: name for name, module in model.named_modules()}
    table = model.get_input_embeddings()
    head = model.get_output_embeddings()
    size, width = table.weight.shape
    vocabulary = Vocabulary((bare(names[table]),), (bare(names[head]),), size, width, head.weight is table.weight)
    plans = {names[table]: MatrixPlan((find.embedding(vocabulary),))}

    head_weight = find.head(vocabulary)
    head_bias: tuple[Part, ...] = ()
    if head.bias is not None:
        name = f"{bare(names[head])}.bias"
        stored = find.weights.find(name, (size,))
        saved = find.adapter.saved([name], (len(head_weight.rows),)) if find.adapter else None
        head_bias = (Part(saved or stored, head_weight.rows),)
    plans[names[head]] = MatrixPlan((head_weight,), head_bias)

    for module, name in names.items():
        if isinstance(module, nn.Linear) and name not in plans:
            weight = find.projection(bare(name), module.out_features, module.in_features)
            bias = () if module.bias is None else (find.tensor(f"{bare(name)}.bias", module.out_features),)
            plans[name] = MatrixPlan((weight,), bias)
    return plans
