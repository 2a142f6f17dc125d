"""Mixtures of experts, in plain torch."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from trireme.kernels import experts as ops
from trireme.kernels.interface import Kernels
from trireme.kernels.reference.rows import at_least_float32, own_copy


class Route:
    def __init__(self, operation: ops.Route, kernels: Kernels) -> None:
        def own(tensor: Tensor | None) -> Tensor | None:
            return None if tensor is None else own_copy(tensor, self.weight.dtype, kernels.device)

        self.rule = operation.rule
        self.weight = own_copy(operation.weight, at_least_float32(kernels.dtype), kernels.device)
        self.bias = own(operation.bias)
        self.choice_bias = own(operation.choice_bias)
        self.expert_scales = own(operation.expert_scales)
        self.by_logits = operation.by_logits

    def __call__(self, x: Tensor, /) -> Tensor:
        return self._choose(F.linear(x.to(self.weight.dtype), self.weight, self.bias))

    def _choose(self, logits: Tensor) -> Tensor:
        rule = self.rule
        scores = logits.softmax(1) if rule.scoring == "softmax" else logits.sigmoid()
        merits = logits if self.by_logits else scores
        if self.choice_bias is not None:
            merits = merits + self.choice_bias
        if rule.groups > 1:
            grouped = merits.unflatten(1, (rule.groups, -1))
            worth = grouped.topk(rule.best_of_group).values.sum(2)
            is_open = torch.zeros_like(worth, dtype=torch.bool).scatter_(1, _best(worth, rule.top_groups), True)
            merits = grouped.where(is_open[:, :, None], -math.inf).flatten(1)
        chosen = _best(merits, rule.top_k)
        weights = scores.gather(1, chosen) if rule.margin is None else _shares_among_rivals(logits, chosen, rule.margin)
        if rule.renormalize:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        if self.expert_scales is not None:
            weights = weights * self.expert_scales[chosen]
        return torch.cat([chosen.to(weights.dtype), weights * rule.scale], dim=1)


def _best(merits: Tensor, count: int) -> Tensor:
    return merits.argsort(dim=1, descending=True, stable=True)[:, :count]


def _shares_among_rivals(logits: Tensor, chosen: Tensor, margin: float) -> Tensor:
    shares = []
    for expert in chosen.split(1, dim=1):
        best = logits.gather(1, expert)
        is_far = best - logits > margin * logits.abs().maximum(best)
        shares.append(logits.masked_fill(is_far, -math.inf).softmax(1).gather(1, expert))
        logits = logits.scatter(1, expert, -math.inf)
    return torch.cat(shares, dim=1)


class Experts:
    def __init__(self, operation: ops.Experts, kernels: Kernels) -> None:
        self.operation = operation

    def __call__(self, x: Tensor, routing: Tensor, residual: Tensor | None = None, /) -> Tensor:
        operation = self.operation
        chosen, weights = routing.chunk(2, dim=1)
        total = torch.zeros_like(x, dtype=routing.dtype)
        for number, (gate_up, down) in enumerate(zip(operation.gate_up, operation.down, strict=True), operation.first):
            rows, slots = torch.where(chosen == number)
            if len(rows):
                weight = weights[rows, slots, None]
                hidden = gate_up(x[rows] * weight if operation.scales_input else x[rows])
                y = down(clamped_gate(hidden, operation.clamped) if operation.clamped else hidden)
                total[rows] += y if operation.scales_input else y * weight
        return total.to(x.dtype) if residual is None else total.to(x.dtype) + residual


class ClampedProduct:
    def __init__(self, operation: ops.ClampedProduct, kernels: Kernels) -> None:
        self._clamped = operation.clamped

    def __call__(self, gate_up: Tensor, residual: Tensor | None = None, /) -> Tensor:
        return clamped_gate(gate_up, self._clamped)


def clamped_gate(gate_up: Tensor, clamped: ops.ClampedGate) -> Tensor:
    if clamped.after_silu:
        gate, up = gate_up.chunk(2, dim=1)
        return up.clamp(-clamped.limit, clamped.limit) * F.silu(gate).clamp(max=clamped.limit)
    gate, up = gate_up.clamp(max=clamped.limit).chunk(2, dim=1)
    return (up.clamp(min=-clamped.limit) + 1) * gate * torch.sigmoid(clamped.alpha * gate)
