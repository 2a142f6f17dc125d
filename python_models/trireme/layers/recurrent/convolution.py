"""The depthwise causal convolution that recurrent mixers begin with."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from trireme.kernels.operations import Activation
from trireme.kernels.recurrent import CausalConv
from trireme.layers.interfaces import CacheBinding
from trireme.layers.linear import Projection
from trireme.loader.planner import Planner, joined

if TYPE_CHECKING:
    from torch import Tensor

    from trireme.kernels.interface import Batch


class Convolution:
    def __init__(
        self,
        planner: Planner,
        channels: Sequence[Projection],  # This rank's, in the order of its input, and the Conv1d that each is in.
        taps: int,
        *,
        bias: bool = False,
        activation: Activation = "silu",
        dilation: int = 1,
        input_scales: Sequence[float] = (),  # One for each of `channels`.
    ) -> None:
        self._filters = [
            planner.tensor(f"{each.module}.weight", each.features, 1, taps, rows=each.own) for each in channels
        ]
        biased = channels if bias else ()
        self._biases = [planner.tensor(f"{each.module}.bias", each.features, rows=each.own) for each in biased]
        self._scales = [scale for each, scale in zip(channels, input_scales, strict=False) for _ in each.own]
        self._activation = activation
        self._dilation = dilation
        self._floats = (taps - 1) * dilation * sum(len(each.own) for each in channels)

    def bind(self, binding: CacheBinding) -> Tensor:
        """Keeps its last inputs at the end of the layer's state. Returns the rest, as [blocks, floats]."""
        filter = joined(self._filters)[:, 0]
        if self._scales:
            filter = filter * filter.new_tensor(self._scales)[:, None]
        bias = joined(self._biases) if self._biases else filter.new_zeros(len(filter))
        rest, own = binding.cache.tensor_split([binding.cache.shape[1] - self._floats], dim=1)
        self._convolve = binding.kernels.prepare(CausalConv(filter, bias, own, self._activation, self._dilation))
        return rest

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self._convolve(x, batch)

    __call__ = forward
