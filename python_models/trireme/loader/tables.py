"""Loads a table of hashed n-grams. It may be most of a model, so it goes to its place a few rows at a time."""

from dataclasses import replace

import torch
from torch import Tensor

from trireme.checkpoint.quantized.codes import Codes, ceil_div
from trireme.checkpoint.reader import Reader
from trireme.config.errors import LoadError
from trireme.kernels.interface import Kernels
from trireme.kernels.memory import lazy_zeros
from trireme.kernels.ngrams import NGramEmbedding, Table
from trireme.loader.matrices import MatrixMaker, bands
from trireme.loader.plan import NGramPlan, Part


def load_ngrams(plan: NGramPlan, reader: Reader, kernels: Kernels) -> NGramEmbedding:
    multipliers = reader.view(plan.multipliers).clone()
    sizes = reader.view(plan.sizes).clone()
    offsets = reader.view(plan.offsets).clone()
    if ((sizes < 1) | (offsets < 0) | (offsets > plan.all_rows - sizes)).any():
        raise LoadError(
            f"{plan.offsets.name} and {plan.sizes.name} in {plan.sizes.file} do not fit their table of "
            f"{plan.all_rows} rows. Copy or convert the checkpoint again."
        )
    table = _load_table(plan.parts, reader, kernels)
    return NGramEmbedding(table, plan.first_row, multipliers, sizes, offsets, plan.separator)


def _load_table(parts: tuple[Part, ...], reader: Reader, kernels: Kernels) -> Table:
    def maker() -> MatrixMaker:
        """A new one for each band, so that the pages which were read do not stay mapped."""
        return MatrixMaker(reader.view, kernels)

    pieces = [band for part in parts for band in bands(part)]
    heights = [len(piece.rows) for piece in pieces]
    width = len(parts[0].inputs)
    scheme = parts[0].scheme
    values = lazy_zeros((sum(heights), width), torch.uint8 if scheme else kernels.dtype, kernels.device)
    if not scheme:
        for piece, own_values in zip(pieces, values.split(heights), strict=True):
            own_values.copy_(maker().read([piece]))
        return Table(values)

    scales = lazy_zeros((sum(heights), ceil_div(width, scheme.group)), torch.float32, kernels.device)
    for piece, own_values, own_scales in zip(pieces, values.split(heights), scales.split(heights), strict=True):
        codes = maker().codes(piece)
        own_values.copy_(codes.values)
        own_scales.copy_(codes.scales.float())
    return Table(values, _levels(codes).to(kernels.device), scales, scheme.group)


def _levels(codes: Codes) -> Tensor:
    """What each of the 256 codes means at a scale of one."""
    every_code = torch.arange(256, dtype=torch.uint8)[None]
    one_group = torch.zeros(256, dtype=torch.int64)
    return replace(codes, values=every_code, groups=one_group, scales=torch.ones(1, 1)).dequantized()[0]
