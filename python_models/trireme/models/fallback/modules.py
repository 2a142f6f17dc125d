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
from trireme.kernels.interface import Kernels, Prepared
from trireme.loader.matrices import MatrixMaker
from trireme.loader.plan import MatrixPlan, Part
from trireme.loader.planner import Outputs, Planner

_IN_MEMORY = Path("the base")


class OnKernels(nn.Module):
    """In place of a Linear or an Embedding."""

    def __init__(self, kernels: Kernels, matrix: Prepared) -> None:
        super().__init__()
        self._kernels, self._matrix = kernels, matrix
        self.weight = torch.empty(0, dtype=kernels.dtype, device=kernels.device)  # Models ask it for these two.

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_floating_point():
            return self._kernels.embed(x.flatten(), self._matrix).view(*x.shape, -1).to(self.weight.dtype)
        rows = x.flatten(0, -2).to(self._kernels.activations).contiguous()
        return self._kernels.linear(rows, self._matrix).view(*x.shape[:-1], -1).to(x.dtype)


@torch.no_grad()
def refit(model: Any, inventory: Inventory, kernels: Kernels) -> None:
    """The model's parameters stand in for a checkpoint, as transformers may have renamed or joined the stored ones."""
    tensors = {name: parameter.detach().cpu() for name, parameter in model.named_parameters()}
    stand_ins = [Stored(_IN_MEMORY, name, tuple(tensor.shape), "F32") for name, tensor in tensors.items()]
    planner = Planner(Weights(str(_IN_MEMORY), stand_ins), adapter=inventory.adapters[0], scheme=inventory.scheme)
    reader, made = Reader(), dict[MatrixPlan, Prepared]()

    def view(stored: Stored) -> Tensor:
        return tensors[stored.name] if stored.file == _IN_MEMORY else reader.view(stored)

    def own(tensor: Tensor) -> nn.Parameter:
        return nn.Parameter(tensor.to(kernels.device, kernels.dtype, copy=True), requires_grad=False)

    plans, planned = _plans(model, planner), set()
    for name, plan in plans.items():
        module, maker, [part] = model.get_submodule(name), MatrixMaker(view, kernels), plan.parts
        planned |= {f"{name}.weight", f"{name}.bias"}
        # A subclass has a forward of its own, such as an embedding's scale.
        if part.scheme and type(module) in (nn.Linear, nn.Embedding):
            made[plan] = made[plan] if plan in made else maker.make([plan])
            model.set_submodule(name, OnKernels(kernels, made[plan]))
            continue
        if part.lora or part.stored.file != _IN_MEMORY:
            module.weight = own(maker.read([replace(part, scheme=None)]))
        if (bias := maker.bias(plan)) is not None:
            module.bias = own(bias)
    for name in tensors.keys() - planned:
        if (saved := planner.tensor(bare(name), *tensors[name].shape or (1,)).stored).file != _IN_MEMORY:
            model.get_parameter(name).copy_(reader.view(saved))
    if planner.adapter:
        planner.adapter.account_for_unused()


def _plans(model: Any, planner: Planner) -> dict[str, MatrixPlan]:
    names = {module: name for name, module in model.named_modules()}
    table, head, plans = model.get_input_embeddings(), model.get_output_embeddings(), {}
    (size, width), tied, name = table.weight.shape, head.weight is table.weight, bare(names[head])
    plans[names[table]], plan = planner.vocabulary([bare(names[table])], [name], size, width, tied)
    bias: tuple[Part, ...] = ()
    if head.bias is not None:
        rows, stored = plan.parts[0].rows, planner.weights.find(f"{name}.bias", (size,))
        saved = planner.adapter.saved([f"{name}.bias"], (len(rows),)) if planner.adapter else None
        bias = (Part(saved or stored, rows),)
    plans[names[head]] = replace(plan, bias=bias)
    for module, name in names.items():
        if isinstance(module, nn.Linear) and name not in plans:
            outputs = Outputs(bare(name), module.out_features, range(module.out_features))
            plans[name] = planner.outputs([outputs], module.in_features, module.bias is not None)
    return plans
