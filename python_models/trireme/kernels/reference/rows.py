"""The small operations that take each row by itself, in plain torch."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from trireme.kernels import operations as ops
from trireme.kernels.interface import Kernels

Variant = TypeVar("Variant")


def at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def own_copy(tensor: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Always a contiguous copy, as the tensor may be a view of a mapped file that someone could overwrite."""
    return torch.empty(tensor.shape, dtype=dtype, device=device).copy_(tensor)


def select_by_adapter(kernels: Kernels, variants: Sequence[Variant], compute: Callable[[Variant], Tensor]) -> Tensor:
    """Gives each row the result of its adapter's variant.

    Every row is computed in every way, so that the host need not know which rows are whose.
    """
    result = compute(variants[0])
    if kernels.row_adapters is None:
        return result
    for adapter, variant in enumerate(variants):
        if variant is not variants[0]:
            result = compute(variant).where((kernels.row_adapters == adapter)[:, None], result)
    return result


class Norm:
    def __init__(self, operation: ops.Norm, kernels: Kernels) -> None:
        dtype = at_least_float32(kernels.dtype)
        self.weight = own_copy(operation.weight, dtype, kernels.device)
        self.bias = None if operation.bias is None else own_copy(operation.bias, dtype, kernels.device)
        self.eps = operation.eps
        self.centered = operation.centered

    def __call__(self, x: Tensor, residual: Tensor | None = None, /) -> Tensor:
        wide = x.to(self.weight.dtype)
        if self.centered:
            y = F.layer_norm(wide, self.weight.shape, self.weight, None, self.eps)
        else:
            y = F.rms_norm(wide, self.weight.shape, self.weight, self.eps)
        y = (y if self.bias is None else y + self.bias).to(x.dtype)
        return y if residual is None else y + residual


class GroupedNorm:
    def __init__(self, operation: ops.GroupedNorm, kernels: Kernels) -> None:
        self.weight = own_copy(operation.weight, at_least_float32(kernels.dtype), kernels.device)
        self.group_size = operation.group_size
        self.eps = operation.eps
        self.first_group = operation.first_group

    def __call__(self, x: Tensor, gate: Tensor | None = None, mean_squares: Tensor | None = None, /) -> Tensor:
        groups = x.to(self.weight.dtype).unflatten(1, (-1, self.group_size))
        if mean_squares is None:
            own = groups.square().mean(-1)
        else:
            own = mean_squares.narrow(1, self.first_group, groups.shape[1])
        y: Tensor = (groups * (own + self.eps).rsqrt()[..., None]).flatten(1) * self.weight
        return (y if gate is None else y * gate).to(x.dtype)


class GroupMeanSquares:
    def __init__(self, operation: ops.GroupMeanSquares, kernels: Kernels) -> None:
        self._operation = operation

    def __call__(self, x: Tensor, residual: Tensor | None = None, /) -> Tensor:
        operation = self._operation
        own = x.float().square().sum(1, keepdim=True) / operation.group_size
        return F.pad(own, (operation.group, operation.groups - operation.group - 1))


class Multiply:
    def __init__(self, operation: ops.Multiply, kernels: Kernels) -> None:
        self._scale = operation.scale
        self._columns = operation.factor_columns

    def __call__(self, x: Tensor, factors: Tensor | None = None, residual: Tensor | None = None, /) -> Tensor:
        y = x if self._scale == 1 else x * self._scale
        if factors is not None:
            own = factors[:, self._columns.start : self._columns.stop] if self._columns else factors
            y = (y.unflatten(1, (own.shape[1], -1)) * own[:, :, None]).flatten(1)
        return y if residual is None else y + residual


class Concatenate:
    def __init__(self, operation: ops.Concatenate, kernels: Kernels) -> None:
        pass

    def __call__(self, left: Tensor, right: Tensor, /) -> Tensor:
        return torch.cat([left, right], dim=1)


class ZeroExperts:
    def __init__(self, operation: ops.ZeroExperts, kernels: Kernels) -> None:
        self._first = operation.first

    def __call__(self, x: Tensor, routing: Tensor, /) -> Tensor:
        chosen, weights = routing.chunk(2, dim=1)
        return (x * weights.where(chosen >= self._first, 0).sum(1, keepdim=True)).to(x.dtype)


class ByAdapter:
    def __init__(self, operation: ops.ByAdapter, kernels: Kernels) -> None:
        self._variants = operation.kernels
        self._kernels = kernels

    def __call__(self, x: Tensor, residual: Tensor | None = None, /) -> Tensor:
        return select_by_adapter(self._kernels, self._variants, lambda kernel: kernel(x, residual))


class AllReduce:
    def __init__(self, operation: ops.AllReduce, kernels: Kernels) -> None:
        self._ranks = operation.ranks

    def __call__(self, x: Tensor, residual: Tensor | None = None, /) -> Tensor:
        total = self._ranks.sum(x)
        return total if residual is None else total + residual
