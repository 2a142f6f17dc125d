"""The kernels of recurrent layers, each as a function of one tensor that has all its inputs side by side."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from tests.support.attention import batches
from trireme.kernels import recurrent as ops
from trireme.kernels.recurrent import StateHeads


@dataclass(frozen=True)
class Case:
    operation: Callable  # Makes it from its states.
    floats: int  # Of a state.
    widths: list  # Of its inputs. 0 is an absent one.

    def prepare(self, kernels, blocks):
        """For one layer of several, whose states an earlier request left as NaN."""
        torch.manual_seed(3)
        states = torch.full((blocks, 2, self.floats + 1), torch.nan, device=kernels.device)[:, 1, 1:]
        kernel = kernels.prepare(self.operation(states))
        return lambda rows, batch: kernel(
            *(part.contiguous() if part.shape[1] else None for part in rows.split(self.widths, 1)), batch
        )


def convolution(channels, taps, activation="silu", dilation=1):
    def operation(states):
        return ops.CausalConv(torch.randn(channels, taps), torch.randn(channels), states, activation, dilation)

    return Case(operation, (taps - 1) * dilation * channels, [channels])


def mamba(channels, size):
    def operation(states):
        return ops.SelectiveScan(-torch.rand(channels, size), torch.randn(channels), states)

    return Case(operation, channels * size, [channels, channels, 3 + 2 * size, channels])


def mamba2(heads, gated=True, **settings):
    def operation(states):
        a, d, bias = -torch.rand(heads.count), torch.randn(heads.count), 3 * torch.randn(heads.count)
        return ops.Mamba2Scan(heads, a, d, bias, states, **settings)

    widths = [heads.value_width + 2 * heads.key_width, heads.count, heads.value_width * gated]
    return Case(operation, heads.value_width * heads.key_dim, widths)


def delta_rule(heads, by_row=False, **settings):
    steps = heads.count * (heads.key_dim if by_row else 1)

    def operation(states):
        return ops.DeltaRule(heads, torch.rand(heads.count), 3 * torch.randn(steps), states, **settings)

    widths = [2 * heads.key_width + heads.value_width, heads.count, steps]
    return Case(operation, heads.value_width * heads.key_dim, widths)


CASES = {
    "convolution": convolution(70, 4),
    "convolution of one tap": convolution(5, 1, "gelu"),
    "dilated convolution": convolution(9, 3, "none", dilation=3),
    "mamba": mamba(150, 16),
    "small mamba": mamba(5, 3),
    "mamba-2": mamba2(StateHeads(4, 2, 7, 45)),
    "mamba-2 with limits": mamba2(StateHeads(2, 1, 16, 5), gated=False, step_limits=(0.3, 1.0)),
    "delta rule": delta_rule(StateHeads(4, 2, 20, 45), beta_scale=2.0),
    "delta rule by row": delta_rule(StateHeads(1, 1, 130, 40), by_row=True),
    "delta rule with a floor": delta_rule(StateHeads(2, 2, 5, 3), by_row=True, log_decay_floor=-5.0),
}
# Those of Qwen3.5, Qwen4, Mamba, Granite 4 and Kimi.
FULL_SIZE = [
    convolution(8192, 4),
    convolution(8192, 4, "none", dilation=3),
    mamba(4096, 16),
    mamba2(StateHeads(48, 1, 128, 64)),
    delta_rule(StateHeads(32, 16, 128, 128)),
    delta_rule(StateHeads(32, 32, 128, 128), by_row=True, log_decay_floor=-5.0),
]


def inputs_of(case, steps):
    torch.manual_seed(4)
    return [torch.randn(sum(counts), sum(case.widths)) for counts in zip(*steps, strict=True)]


def run(kernels, case, sequences, steps, drafts=0, dtype=torch.float32):
    """Each step gives every sequence's number of new tokens. Returns all results, sequence by sequence.

    With `drafts`, a step goes on for so many wrong tokens, and saves each of their states to a block of its own.
    Every other step saves the state that counts to another block than it read.
    """
    per_sequence = 2 + drafts
    kernel = case.prepare(kernels, per_sequence * len(sequences))
    blocks = [per_sequence * number for number in range(len(sequences))]
    outputs = [[] for _ in sequences]
    for step, (batch, spans) in enumerate(batches(kernels, [*map(len, sequences)], steps)):
        rows, slots, sources = [], [], [[blocks[number]] for number in spans]
        for number, span in spans.items():
            first = per_sequence * number
            blocks[number] = first + (blocks[number] - first + step) % 2 if drafts else first
            rows += [sequences[number][span], torch.full((drafts, sum(case.widths)), 7.0)]
            slots += [-1] * (len(span) - 1) + [blocks[number], *range(first + 2, first + per_sequence)]
        batch = replace(
            batch,
            slots=torch.tensor(slots, device=kernels.device),
            block_tables=torch.tensor(sources, dtype=torch.int32, device=kernels.device),
            query_starts=batch.query_starts + drafts * torch.arange(len(spans) + 1).to(batch.query_starts),
            lengths=batch.lengths + drafts,
        )
        results = kernel(torch.cat(rows).to(kernels.device, dtype), batch).split([*map(len, rows)])
        for number, result in zip(spans, results[::2], strict=True):
            outputs[number].append(result.float().cpu())
    return torch.cat([result for own in outputs for result in own])
