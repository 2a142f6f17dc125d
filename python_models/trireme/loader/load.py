"""Follows a rank's plans: reads its slice of each weight, and hands it to the kernels."""

from collections.abc import Callable

import torch
from torch import Tensor

from trireme.checkpoint.reader import Reader
from trireme.checkpoint.weights import Weights
from trireme.config.errors import LoadError
from trireme.distributed.group import Group
from trireme.kernels import operations as ops
from trireme.kernels.experts import Experts, ExpertsKernel
from trireme.kernels.interface import Kernels
from trireme.kernels.latent import HeadwiseLinear
from trireme.kernels.memory import release_freed_memory
from trireme.loader.experts import ExpertsPlan
from trireme.loader.matrices import MatrixMaker
from trireme.loader.plan import HeadwisePlan, KernelPlan, MatrixPlan, NGramPlan, NormPlan, Part
from trireme.loader.planner import PlannedEmbedding, PlannedExperts, PlannedTensor, Planner
from trireme.loader.tables import load_ngrams


def load_weights(
    planner: Planner,
    weights: Weights,
    kernels: Kernels,
    group: Group,
    progress: Callable[[float], None],
    adaptable: bool = False,
) -> None:
    """Gives each of the planner's handles its value. `progress` is told the share of the bytes that is loaded.

    The planner has one adapter at most, which is merged in. If `adaptable`, others can be added: see adapters.py.
    """
    reader = Reader()
    _refuse_unused_biases(weights, reader)
    sizes = {plan: plan.nbytes(kernels.dtype.itemsize) for plan in planner.plans()}
    total = sum(sizes.values())
    done = 0
    tensors: dict[Part, Tensor] = {}
    prepared: dict[KernelPlan, ops.RowKernel] = {}
    experts: dict[ExpertsPlan, ExpertsKernel] = {}
    for plan, size in sizes.items():
        if isinstance(plan, Part):
            tensors[plan] = MatrixMaker(reader.view, kernels).read([plan]).to(torch.float32, copy=True)
        elif isinstance(plan, ExpertsPlan):
            experts[plan] = _prepare_experts(plan, reader, kernels)
        else:
            prepared[plan] = prepare_kernel(plan, reader, kernels, adaptable)
        done += size
        progress(done / total)
    release_freed_memory()

    for handle in planner.handles:
        if isinstance(handle, PlannedTensor):
            handle.value = tensors[handle.part]
            continue
        if isinstance(handle, PlannedExperts):
            handle.kernel = experts[handle.plans[0]]
            continue
        [own] = handle.plans
        handle.base = prepared[own]
        if isinstance(handle, PlannedEmbedding):
            handle.kernel = kernels.prepare(ops.Embedding([handle.base]))
        else:
            handle.kernel = handle.base
    for operation in planner.operations:
        operation.kernel = kernels.prepare(operation.make(group))


def _refuse_unused_biases(weights: Weights, reader: Reader) -> None:
    """GPTQ's packers give every layer a bias. Only its values show whether it is safe to ignore."""
    for bias in weights.spare_biases().values():
        if reader.view(bias).any():
            raise LoadError(
                f"{bias.name} in {bias.file} is not zero, but config.json has no such bias. Fix the config."
            )


def _prepare_experts(plan: ExpertsPlan, reader: Reader, kernels: Kernels) -> ExpertsKernel:
    pairs = [
        [MatrixMaker(reader.view, kernels).make(matrix) for matrix in plan.matrices(number)]
        for number in plan.own_experts
    ]
    gate_up, down = zip(*pairs, strict=True)
    return kernels.prepare(Experts(gate_up, down, plan.own_experts.start, plan.spec.scales_input, plan.spec.clamped))


def prepare_kernel(plan: KernelPlan, reader: Reader, kernels: Kernels, adaptable: bool = False) -> ops.RowKernel:
    if isinstance(plan, NGramPlan):
        return kernels.prepare(load_ngrams(plan, reader, kernels))
    maker = MatrixMaker(reader.view, kernels)
    if isinstance(plan, HeadwisePlan):
        matrices = maker.read([plan.part]).unflatten(0, (plan.heads, -1))[:, plan.rows.start : plan.rows.stop]
        return kernels.prepare(HeadwiseLinear(matrices.mT if plan.transposed else matrices))
    if isinstance(plan, NormPlan):
        weight = maker.read([plan.weight]).float() + plan.offset if plan.weight else torch.ones(plan.size)
        bias = maker.read([plan.bias]) if plan.bias else None
        return kernels.prepare(ops.Norm(weight, bias, plan.eps, plan.centered))
    assert isinstance(plan, MatrixPlan), "a shared matrix is loaded as a base and its deltas"
    return maker.make(plan, adaptable)
