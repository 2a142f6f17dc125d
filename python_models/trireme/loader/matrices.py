"""Makes a planned matrix: slices it, quantizes or unpacks it, and merges its LoRA or sets that beside it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from trireme.checkpoint.headers import Stored
from trireme.checkpoint.quantized.codes import Codes, as_slice
from trireme.checkpoint.quantized.formats import Quantized
from trireme.checkpoint.quantized.rounding import quantize
from trireme.checkpoint.quantized.unpack import unpack
from trireme.kernels import operations as ops
from trireme.kernels.interface import Kernels
from trireme.kernels.packed import Packed
from trireme.loader.plan import MatrixPlan, Part

_BAND_ELEMENTS = 1 << 19  # Weights are converted so many at a time, which keeps the copies in the processor's cache.


class MatrixMaker:
    """Use one for each matrix, as it keeps that matrix's files mapped."""

    def __init__(self, view: Callable[[Stored], Tensor], kernels: Kernels) -> None:
        self._view = cache(view)
        self._kernels = kernels

    def make(self, plan: MatrixPlan, adaptable: bool = False) -> ops.RowKernel:
        """If `adaptable`, it can be the base of a WithDeltas, so no bias or activation is fused into its product."""
        pieces = self._pieces(plan.parts, plan.spare_inputs)
        delta = self.delta(plan, merged=True)
        settings = plan.activation, plan.gated, plan.overflows_float16
        is_bare = delta.bias is None and plan.activation == "none" and not plan.gated
        if len(pieces) == 1 and delta.up is None and (is_bare or not adaptable):
            return self._kernels.prepare(ops.Linear(pieces[0], delta.bias, *settings))
        return self._kernels.prepare(ops.AdaptedLinear(pieces, [delta], *settings))

    def read(self, parts: Sequence[Part]) -> Tensor:
        """The parts in floating point, stacked, with their LoRAs merged."""
        pieces = [self._divided(self._merged(part) if part.lora else self._dense(part), part) for part in parts]
        return torch.cat(pieces) if len(pieces) > 1 else pieces[0]

    def bias(self, plan: MatrixPlan) -> Tensor | None:
        """The base's bias plus the LoRA's."""
        bias = self.read(plan.bias).float() if plan.bias else None
        if plan.adds_bias and any(part.lora and part.lora.bias for part in plan.parts):
            added = torch.cat([self._lora_bias(part) for part in plan.parts])
            bias = added if bias is None else bias + added
        return None if bias is None else bias * plan.bias_scale

    def _lora_bias(self, part: Part) -> Tensor:
        if part.lora and part.lora.bias:
            return self._view(part.lora.bias)[as_slice(part.rows)].float() * part.lora.scale
        return torch.zeros(len(part.rows))

    def _pieces(self, parts: Sequence[Part], spare_inputs: int) -> list[Tensor | Packed]:
        """The whole weight as one piece, unless its parts are quantized in different ways."""
        if not any(part.scheme for part in parts):
            weight = self.read(parts)
            return [F.pad(weight, (0, spare_inputs)) if spare_inputs else weight]
        stacks: list[Tensor | list[Packed]] = []
        for part in parts:
            if not part.scheme:
                stacks.append(F.pad(self.read([part]), (0, spare_inputs)))
                continue
            factors = self._divided(torch.ones(len(part.inputs)), part) if part.divisors else None
            packed = [replace(Packed.of(self.codes(band), spare_inputs), factors=factors) for band in bands(part)]
            if stacks and isinstance(last := stacks[-1], list) and last[0].alike(packed[0]):
                last += packed
            else:
                stacks.append(packed)
        return [Packed.stack(stack) if isinstance(stack, list) else stack for stack in stacks]

    def _divided(self, weight: Tensor, part: Part) -> Tensor:
        return weight / self._view(part.divisors)[as_slice(part.inputs)].float() if part.divisors else weight

    def _whole(self, part: Part) -> Tensor:
        whole = self._view(part.stored) if part.index is None else self._view(part.stored)[part.index]
        return whole.T if part.transposed else whole

    def codes(self, part: Part) -> Codes:
        if isinstance(part.stored, Quantized):
            return unpack(part.stored, part.rows, self._view).columns(part.inputs)
        assert part.scheme
        return quantize(self._whole(part), part.rows, part.inputs, part.scheme)

    def _dense(self, part: Part) -> Tensor:
        """The values that the base computes with: after quantization, and without the LoRA."""
        if part.scheme or isinstance(part.stored, Quantized):
            return self.codes(part).dequantized()
        rows = self._whole(part)[as_slice(part.rows)]
        return rows if part.columns is None else rows[:, as_slice(part.columns)]

    def _lora_factors(self, part: Part) -> tuple[Tensor, Tensor]:
        """`up` and `down`. The LoRA adds up @ down to the part."""
        lora = part.lora
        assert lora
        a, b = self._view(lora.a), self._view(lora.b)
        up, down = (a.T, b.T) if lora.embedding else (b, a)
        return up[as_slice(part.rows)].float() * lora.scale, down[:, as_slice(part.inputs)].float()

    def _with_lora(self, part: Part) -> Tensor:
        return torch.addmm(self._dense(part).float(), *self._lora_factors(part))

    def _dora_gain(self, part: Part) -> Tensor:
        """DoRA's magnitude over the adapted weight's norm, as [rows, 1], or [rows, inputs] for an embedding.

        A norm runs over the whole weight, and not only over this rank's share.
        """
        assert part.lora
        if not part.lora.magnitude:
            return torch.ones(len(part.rows), 1)
        magnitude = self._view(part.lora.magnitude).float()
        if part.lora.embedding:
            every_row = replace(part, rows=range(part.stored.shape[0]))
            squares = torch.stack([self._with_lora(band).square().sum(0) for band in bands(every_row)]).sum(0)
            return (magnitude / squares.sqrt()).expand(len(part.rows), -1)
        norms = torch.cat([self._with_lora(band).norm(dim=1) for band in bands(replace(part, columns=None))])
        return (magnitude[as_slice(part.rows)] / norms)[:, None]

    def _merged(self, part: Part) -> Tensor:
        merged = torch.empty(len(part.rows), len(part.inputs), dtype=self._kernels.dtype)
        gain = self._dora_gain(part)
        start = 0
        for band in bands(part):
            rows = slice(start, start + len(band.rows))
            merged[rows] = self._with_lora(band) * gain[rows]
            start = rows.stop
        return merged

    def delta(self, plan: MatrixPlan, merged: bool) -> ops.LoraDelta:
        """The bias and the unmerged LoRAs. If `merged`, the floating-point parts already have theirs."""
        outputs = sum(len(part.rows) for part in plan.parts)
        gain = torch.ones(outputs)
        downs, ups = {}, {}  # By LoRA, as several parts may be cut from one stored matrix.
        start = 0
        for part in plan.parts:
            rows = slice(start, start + len(part.rows))
            start = rows.stop
            if (lora := part.lora) and (part.scheme or not merged):
                gain[rows] = self._dora_gain(part)[:, 0]
                up, down = self._lora_factors(part)
                downs[lora] = self._divided(down, part)
                if lora not in ups:
                    ups[lora] = torch.zeros(outputs, up.shape[1])
                ups[lora][rows] = up * gain[rows, None]
        if not ups:
            return ops.LoraDelta(self.bias(plan))
        down = F.pad(torch.cat(list(downs.values())), (0, plan.spare_inputs))
        up = torch.cat(list(ups.values()), dim=1)
        return ops.LoraDelta(self.bias(plan), down, up, None if bool((gain == 1).all()) else gain)


def bands(part: Part) -> Iterator[Part]:
    """The part, a few rows at a time."""
    count = max(_BAND_ELEMENTS // len(part.inputs), 1)
    return (replace(part, rows=part.rows[start : start + count]) for start in range(0, len(part.rows), count))
