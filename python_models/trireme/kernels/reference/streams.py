"""Several residual streams, in plain torch."""

from torch import Tensor

from trireme.kernels import streams as ops
from trireme.kernels.interface import Kernels
from trireme.kernels.reference.rows import at_least_float32


class SumStreams:
    def __init__(self, operation: ops.SumStreams, kernels: Kernels) -> None:
        self.operation = operation

    def __call__(self, x: Tensor, weights: Tensor, /) -> Tensor:
        return (x * weights).reshape(len(x), self.operation.streams, -1).sum(1)


class SpreadOverStreams:
    def __init__(self, operation: ops.SpreadOverStreams, kernels: Kernels) -> None:
        self.operation = operation

    def __call__(self, x: Tensor, weights: Tensor | None = None, residual: Tensor | None = None, /) -> Tensor:
        if weights is None:
            weights = x.new_ones(len(x), self.operation.streams)
        y = (self.operation.scale * weights[:, :, None] * x[:, None]).flatten(1)
        return y if residual is None else y + residual


class StreamGates:
    def __init__(self, operation: ops.StreamGates, kernels: Kernels) -> None:
        self.operation = operation
        self._wide = at_least_float32(kernels.dtype)

    def __call__(self, queries: Tensor, keys: Tensor, /) -> Tensor:
        gates = self.operation
        products = (queries.to(self._wide) * keys).reshape(len(keys), gates.streams, gates.size)
        scores = products.sum(2).div(gates.size**0.5)
        return (scores.sign() * scores.abs().clamp(min=gates.floor).sqrt()).sigmoid().to(queries.dtype)
