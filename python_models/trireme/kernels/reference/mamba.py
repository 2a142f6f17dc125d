"""Mamba's convolution and selective scan, in plain torch."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from trireme.kernels import operations as ops
from trireme.kernels.interface import Batch, Kernels


class CausalConv:
    def __init__(self, operation: ops.CausalConv, kernels: Kernels) -> None:
        channels, taps = operation.filter.shape
        self.filter = operation.filter.to(kernels.device).contiguous()
        self.bias = operation.bias.to(kernels.device).contiguous()
        self.states = operation.states.unflatten(1, (taps - 1, channels))  # Each sequence's last inputs.

    def __call__(self, x: Tensor, batch: Batch, /) -> Tensor:
        outputs = []
        for rows, past in _sequences(batch, self.states):
            inputs = torch.cat([past, x[rows].float()])
            past.copy_(inputs[len(inputs) - len(past) :])
            windows = inputs.unfold(0, self.filter.shape[1], 1)  # [tokens, channels, taps]
            outputs.append((windows * self.filter).sum(-1) + self.bias)
        return F.silu(torch.cat(outputs)).to(x.dtype)


class SelectiveScan:
    def __init__(self, operation: ops.SelectiveScan, kernels: Kernels) -> None:
        self.a = operation.a.to(kernels.device).contiguous()
        self.d = operation.d.to(kernels.device).contiguous()
        self.states = operation.states.unflatten(1, self.a.shape)  # [blocks, channels, state size]

    def __call__(self, x: Tensor, step: Tensor, selection: Tensor, gate: Tensor, batch: Batch, /) -> Tensor:
        inputs = x.float()
        dt = F.softplus(step.float())
        b, c = selection[:, -2 * self.a.shape[1] :].float().chunk(2, dim=1)
        y = inputs * self.d
        for rows, state in _sequences(batch, self.states):
            for token in range(rows.start, rows.stop):
                state.mul_((dt[token, :, None] * self.a).exp()).addr_(dt[token] * inputs[token], b[token])
                y[token] += state @ c[token]
        return (y * gate).to(x.dtype)


def _sequences(batch: Batch, states: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Each sequence's rows and its state, which is cleared if the sequence is new."""
    starts = batch.query_starts.tolist()
    blocks = batch.block_tables[:, 0].tolist()
    for start, end, length, block in zip(starts, starts[1:], batch.lengths.tolist(), blocks, strict=False):
        is_new = length == end - start
        yield slice(start, end), states[block].zero_() if is_new else states[block]
