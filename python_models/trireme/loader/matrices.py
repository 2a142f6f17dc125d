"""Makes a planned matrix: slices it, quantizes or unpacks it, and merges its adapter or sets it beside it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from trireme.checkpoint.headers import Stored
from trireme.checkpoint.quantized.codes import Codes
from trireme.checkpoint.quantized.formats import Quantized
from trireme.checkpoint.quantized.rounding import quantize
from trireme.checkpoint.quantized.unpack import unpack
from trireme.kernels.interface import Change, Kernels, Prepared
from trireme.kernels.packed import Packed
from trireme.loader.plan import MatrixPlan, Part

_SLICE_ELEMENTS = 1 << 19  # Weights are converted so many at a time, which keeps the copies in the processor's cache.


class MatrixMaker:
    """For one matrix, as it keeps that matrix's files mapped."""

    def __init__(self, view: Callable[[Stored], Tensor], kernels: Kernels) -> None:
        self._view = cache(view)
        self._kernels = kernels

    def make(self, plans: Sequence[MatrixPlan]) -> Prepared:
        """Takes a plan for each adapter. They differ only in their LoRAs and biases."""
        plan = plans[0]
        apart = [replace(part, lora=None) for part in plan.parts] if plans[1:] else plan.parts
        pieces = self._pieces(apart, plan.spare_inputs)
        changes = [self._change(each, merged=not plans[1:]) for each in plans]
        if not pieces[1:] and not changes[1:] and changes[0].up is None:
            return self._kernels.prepare_matrix(pieces[0], changes[0].bias, plan.activation, plan.gated, plan.large)
        return self._kernels.prepare_composite(pieces, changes, plan.activation, plan.gated, plan.large)

    def read(self, parts: Sequence[Part]) -> Tensor:
        """Floating-point parts, stacked, with their LoRAs merged."""
        pieces = [self._divided(self._merged(part) if part.lora else self._dense(part), part) for part in parts]
        return torch.cat(pieces) if pieces[1:] else pieces[0]

    def bias(self, plan: MatrixPlan) -> Tensor | None:
        bias = self.read(plan.bias).float() if plan.bias else None
        if not plan.adds_bias or not any(part.lora and part.lora.bias for part in plan.parts):
            return bias
        added = torch.cat([self._lora_bias(part) for part in plan.parts])
        return added if bias is None else bias + added

    def _lora_bias(self, part: Part) -> Tensor:
        if part.lora and part.lora.bias:
            return self._view(part.lora.bias)[_slice(part.rows)].float() * part.lora.scale
        return torch.zeros(len(part.rows))

    def _pieces(self, parts: Sequence[Part], spare_inputs: int) -> list[Tensor | Packed]:
        """One, unless the parts are quantized in different ways."""
        if not any(part.scheme for part in parts):
            weight = self.read(parts)
            return [F.pad(weight, (0, spare_inputs)) if spare_inputs else weight]
        stacks: list[Tensor | list[Packed]] = []
        for part in parts:
            if not part.scheme:
                stacks.append(F.pad(self.read([part]), (0, spare_inputs)))
                continue
            factors = self._divided(torch.ones(len(part.inputs)), part) if part.divisors else None
            packed = [replace(Packed.of(self._codes(some), spare_inputs), factors=factors) for some in _slices(part)]
            if stacks and isinstance(last := stacks[-1], list) and last[0].alike(packed[0]):
                last += packed
            else:
                stacks.append(packed)
        return [Packed.stack(stack) if isinstance(stack, list) else stack for stack in stacks]

    def _divided(self, weight: Tensor, part: Part) -> Tensor:
        return weight / self._view(part.divisors)[_slice(part.inputs)].float() if part.divisors else weight

    def _whole(self, part: Part) -> Tensor:
        return self._view(part.stored).T if part.transposed else self._view(part.stored)

    def _codes(self, part: Part) -> Codes:
        assert part.scheme
        if isinstance(part.stored, Quantized):
            return unpack(part.stored, part.rows, self._view).columns(part.inputs)
        return quantize(self._whole(part), part.rows, part.inputs, part.scheme)

    def _dense(self, part: Part) -> Tensor:
        """What the base computes with."""
        if isinstance(part.stored, Quantized):
            return unpack(part.stored, part.rows, self._view).columns(part.inputs).dequantized()
        if part.scheme:
            return self._codes(part).dequantized()
        rows = self._whole(part)[_slice(part.rows)]
        return rows if part.columns is None else rows[:, _slice(part.columns)]

    def _factors(self, part: Part) -> tuple[Tensor, Tensor]:
        """The part's LoRA adds the first times the second."""
        lora = part.lora
        assert lora
        a, b = self._view(lora.a), self._view(lora.b)
        up, down = (a.T, b.T) if lora.embedding else (b, a)
        return up[_slice(part.rows)].float() * lora.scale, down[:, _slice(part.inputs)].float()

    def _sum(self, part: Part) -> Tensor:
        return torch.addmm(self._dense(part).float(), *self._factors(part))

    def _gain(self, part: Part) -> Tensor:
        """DoRA's factors, as [rows, 1], or [1, inputs] for an embedding. A length runs over all ranks' shares."""
        assert part.lora
        if not part.lora.magnitude:
            return torch.ones(len(part.rows), 1)
        magnitude = self._view(part.lora.magnitude).float()
        if part.lora.embedding:
            every_row = replace(part, rows=range(part.stored.shape[0]))
            squares = torch.stack([self._sum(some).square().sum(0) for some in _slices(every_row)]).sum(0)
            return (magnitude / squares.sqrt()).expand(len(part.rows), -1)
        lengths = torch.cat([self._sum(some).norm(dim=1) for some in _slices(replace(part, columns=None))])
        return (magnitude[_slice(part.rows)] / lengths)[:, None]

    def _merged(self, part: Part) -> Tensor:
        merged, gain = torch.empty(len(part.rows), len(part.inputs), dtype=self._kernels.dtype), self._gain(part)
        for some in _slices(part):
            own = slice(some.rows.start - part.rows.start, some.rows.stop - part.rows.start)
            merged[own] = self._sum(some) * gain[own]
        return merged

    def _change(self, plan: MatrixPlan, merged: bool) -> Change:
        """If `merged`, the floating-point parts already have their LoRAs."""
        outputs = sum(len(part.rows) for part in plan.parts)
        bias, gain = self.bias(plan), torch.ones(outputs)
        downs, ups, start = {}, {}, 0
        for part in plan.parts:
            own, start = slice(start, start + len(part.rows)), start + len(part.rows)
            if (lora := part.lora) and (part.scheme or not merged):
                gain[own] = self._gain(part)[:, 0]
                up, down = self._factors(part)
                downs[lora] = self._divided(down, part)
                if lora not in ups:
                    ups[lora] = torch.zeros(outputs, up.shape[1])
                ups[lora][own] = up * gain[own, None]
        if not ups:
            return Change(bias)
        down = F.pad(torch.cat(list(downs.values())), (0, plan.spare_inputs))
        return Change(bias, down, torch.cat(list(ups.values()), dim=1), None if bool((gain == 1).all()) else gain)


def _slice(numbers: range) -> slice:
    return slice(numbers.start, numbers.stop)


def _slices(part: Part) -> Iterator[Part]:
    count = max(_SLICE_ELEMENTS // len(part.inputs), 1)
    return (replace(part, rows=part.rows[start : start + count]) for start in range(0, len(part.rows), count))
