"""The convolution and the scans of recurrent layers, in plain torch."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from trireme.kernels import recurrent as ops
from trireme.kernels.interface import Batch, Kernels
from trireme.kernels.reference.linear import ACTIVATIONS

L2_NORM_EPS = 1e-6

# Takes the state before a token and that token's row. Gives the state after it, and its result.
Recurrence = Callable[[Tensor, int], tuple[Tensor, Tensor]]


class CausalConv:
    def __init__(self, operation: ops.CausalConv, kernels: Kernels) -> None:
        self.filter = operation.filter.to(kernels.device).contiguous()
        self.bias = operation.bias.to(kernels.device).contiguous()
        self.activation = operation.activation
        self.dilation = operation.dilation
        self.states = operation.states.unflatten(1, (operation.history, len(self.filter)))

    def __call__(self, x: Tensor, batch: Batch, /) -> Tensor:
        def recurrence(past: Tensor, token: int) -> tuple[Tensor, Tensor]:
            window = torch.cat([past, x[token, None].float()])
            return window[1:], (window[:: self.dilation] * self.filter.T).sum(0)

        return ACTIVATIONS[self.activation](_scan(recurrence, self.states, batch) + self.bias).to(x.dtype)


class SelectiveScan:
    def __init__(self, operation: ops.SelectiveScan, kernels: Kernels) -> None:
        self.a = operation.a.to(kernels.device).contiguous()
        self.d = operation.d.to(kernels.device).contiguous()
        self.states = operation.states.unflatten(1, self.a.shape)  # [blocks, channels, state size]

    def __call__(self, x: Tensor, step: Tensor, selection: Tensor, gate: Tensor, batch: Batch, /) -> Tensor:
        inputs = x.float()
        dt = F.softplus(step.float())
        b, c = selection[:, -2 * self.a.shape[1] :].float().chunk(2, dim=1)

        def recurrence(state: Tensor, token: int) -> tuple[Tensor, Tensor]:
            state = state * (dt[token, :, None] * self.a).exp() + torch.outer(dt[token] * inputs[token], b[token])
            return state, state @ c[token]

        return ((_scan(recurrence, self.states, batch) + inputs * self.d) * gate).to(x.dtype)


class Mamba2Scan:
    def __init__(self, operation: ops.Mamba2Scan, kernels: Kernels) -> None:
        self.heads = heads = operation.heads
        self.a = operation.a.to(kernels.device).contiguous()
        self.d = operation.d.to(kernels.device).contiguous()
        self.step_bias = operation.step_bias.to(kernels.device).contiguous()
        self.step_limits = operation.step_limits
        self.states = operation.states.unflatten(1, (heads.count, heads.key_dim, heads.value_dim))

    def __call__(self, x_b_c: Tensor, step: Tensor, gate: Tensor | None, batch: Batch, /) -> Tensor:
        heads = self.heads
        x, b, c = x_b_c.float().split([heads.value_width, heads.key_width, heads.key_width], dim=1)
        x = x.unflatten(1, (heads.count, 1, heads.value_dim))
        b = _for_each_head(b, heads)
        c = _for_each_head(c, heads)
        dt = F.softplus(step.float() + self.step_bias).clamp(*self.step_limits)[..., None, None]

        def recurrence(state: Tensor, token: int) -> tuple[Tensor, Tensor]:
            state = state * (dt[token] * self.a[:, None, None]).exp() + b[token].mT * (dt[token] * x[token])
            return state, c[token] @ state

        y: Tensor = (_scan(recurrence, self.states, batch) + x * self.d[:, None, None]).flatten(1)
        return (y if gate is None else y * gate).to(x_b_c.dtype)


class DeltaRule:
    def __init__(self, operation: ops.DeltaRule, kernels: Kernels) -> None:
        self.heads = heads = operation.heads
        self.rates = operation.rates.to(kernels.device).contiguous()
        self.step_bias = operation.step_bias.to(kernels.device).contiguous()
        self.beta_scale = operation.beta_scale
        self.log_decay_floor = operation.log_decay_floor
        self.states = operation.states.unflatten(1, (heads.count, heads.key_dim, heads.value_dim))

    def __call__(self, qkv: Tensor, beta: Tensor, step: Tensor, batch: Batch, /) -> Tensor:
        heads = self.heads
        q, k, v = qkv.float().split([heads.key_width, heads.key_width, heads.value_width], dim=1)
        q = _l2_normalized(_for_each_head(q, heads)) * heads.key_dim**-0.5
        k = _l2_normalized(_for_each_head(k, heads))
        v = v.unflatten(1, (heads.count, 1, heads.value_dim))
        strength = self.beta_scale * beta.float().sigmoid()[..., None, None]
        decay = self._log_decay(step).exp()[..., None]

        def recurrence(state: Tensor, token: int) -> tuple[Tensor, Tensor]:
            state = state * decay[token]
            state = state + k[token].mT * (strength[token] * (v[token] - k[token] @ state))
            return state, q[token] @ state

        return _scan(recurrence, self.states, batch).flatten(1).to(qkv.dtype)

    def _log_decay(self, step: Tensor) -> Tensor:
        """[tokens, heads, 1 or key_dim]"""
        biased: Tensor = (step.float() + self.step_bias).unflatten(1, (self.heads.count, -1))
        if self.log_decay_floor:
            return self.log_decay_floor * (self.rates[:, None] * biased).sigmoid()
        return -self.rates[:, None] * F.softplus(biased)


def _scan(recurrence: Recurrence, states: Tensor, batch: Batch) -> Tensor:
    """Every token's result, stacked."""
    starts = batch.query_starts.tolist()
    slots = batch.slots.tolist()
    blocks = batch.block_tables[:, 0].tolist()
    results = []
    for start, end, length, block in zip(starts, starts[1:], batch.lengths.tolist(), blocks, strict=False):
        is_new = length == end - start
        state = torch.zeros_like(states[block]) if is_new else states[block]
        for token in range(start, end):
            state, result = recurrence(state, token)
            results.append(result)
            if slots[token] >= 0:
                states[slots[token]] = state
    return torch.stack(results)


def _for_each_head(keys: Tensor, heads: ops.StateHeads) -> Tensor:
    """Gives each head its group's queries or keys, as [tokens, heads, 1, key_dim]."""
    return keys.reshape(-1, heads.groups, 1, heads.key_dim).repeat_interleave(heads.count // heads.groups, dim=1)


def _l2_normalized(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + L2_NORM_EPS).rsqrt()
