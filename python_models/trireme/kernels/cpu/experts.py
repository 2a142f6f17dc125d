"""Turns the operations of a mixture of experts into the operands of their structs in csrc/."""

from __future__ import annotations

from copy import copy
from typing import TYPE_CHECKING

import torch

from trireme.kernels import experts as ops
from trireme.kernels.cpu.bindings import _own, linear
from trireme.kernels.cpu.native import CpuKernel, float32_copy
from trireme.kernels.cpu.panels import Packer
from trireme.kernels.interface import Implementations
from trireme.kernels.operations import Linear

if TYPE_CHECKING:
    from trireme.kernels.cpu.kernels import CpuKernels


def route(operation: ops.Route, cpu: CpuKernels) -> CpuKernel:
    rule = operation.rule
    wide = copy(cpu)
    wide.packer = Packer(cpu._variant, torch.float32)
    return cpu.native(
        "Route",
        operation.output_width,
        projection=linear(Linear(operation.weight, operation.bias), wide),
        choice_bias=float32_copy(operation.choice_bias),
        expert_scales=float32_copy(operation.expert_scales),
        top_k=rule.top_k,
        softmax=rule.scoring == "softmax",
        renormalize=rule.renormalize,
        scale=float(rule.scale),
        groups=rule.groups,
        top_groups=rule.top_groups,
        best_of_group=rule.best_of_group,
        bias_on_logits=rule.bias_on_logits,
    )


def experts(operation: ops.Experts, cpu: CpuKernels) -> CpuKernel:
    clamped = operation.clamped or ops.ClampedGate(limit=0.0, alpha=0.0)
    return cpu.native(
        "Experts",
        operation.output_width,
        gate_up=_own(operation.gate_up),
        down=_own(operation.down),
        first=operation.first,
        count=len(operation.down),
        scales_input=operation.scales_input,
        limit=float(clamped.limit),
        alpha=float(clamped.alpha),
    )


IMPLEMENTATIONS: Implementations = {ops.Experts: experts, ops.Route: route}
