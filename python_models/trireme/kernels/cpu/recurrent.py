"""Turns the operations of recurrent layers into the operands of their C++ structs."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor

from trireme.kernels import _native
from trireme.kernels import recurrent as ops
from trireme.kernels.cpu.native import CpuKernel, Operand, float32_copy

if TYPE_CHECKING:
    from trireme.kernels.cpu.kernels import CpuKernels


def causal_conv(operation: ops.CausalConv, cpu: CpuKernels) -> CpuKernel:
    channels, taps = operation.filter.shape
    return cpu.native(
        "CausalConv",
        operation.output_width,
        filter=float32_copy(operation.filter.T),
        bias=float32_copy(operation.bias),
        channels=channels,
        taps=taps,
        dilation=operation.dilation,
        activation=_native.Activation[operation.activation],
        **_states(operation.states),
    )


def selective_scan(operation: ops.SelectiveScan, cpu: CpuKernels) -> CpuKernel:
    channels, state_size = operation.a.shape
    return cpu.native(
        "SelectiveScan",
        operation.output_width,
        a=float32_copy(operation.a.T),
        d=float32_copy(operation.d),
        channels=channels,
        state_size=state_size,
        **_states(operation.states),
    )


def mamba2_scan(operation: ops.Mamba2Scan, cpu: CpuKernels) -> CpuKernel:
    least_step, most_step = operation.step_limits
    return cpu.native(
        "Mamba2Scan",
        operation.output_width,
        a=float32_copy(operation.a),
        d=float32_copy(operation.d),
        step_bias=float32_copy(operation.step_bias),
        least_step=float(least_step),
        most_step=float(most_step),
        **_heads(operation.heads),
        **_states(operation.states),
    )


def delta_rule(operation: ops.DeltaRule, cpu: CpuKernels) -> CpuKernel:
    return cpu.native(
        "DeltaRule",
        operation.output_width,
        rates=float32_copy(operation.rates),
        step_bias=float32_copy(operation.step_bias),
        decays_by_row=len(operation.step_bias) > operation.heads.count,
        beta_scale=float(operation.beta_scale),
        log_decay_floor=float(operation.log_decay_floor),
        **_heads(operation.heads),
        **_states(operation.states),
    )


def _heads(heads: ops.StateHeads) -> dict[str, Operand]:
    return {"heads": heads.count, "groups": heads.groups, "key_dim": heads.key_dim, "value_dim": heads.value_dim}


def _states(states: Tensor) -> dict[str, Operand]:
    return {"states": states, "block_stride": states.stride(0)}
