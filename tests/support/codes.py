"""Random quantized matrices of each kind."""

from dataclasses import dataclass, field

import torch

from trireme.checkpoint.quantized.codes import Codes
from trireme.checkpoint.quantized.packing import E2M1


@dataclass
class Kind:
    bits: int
    scales: torch.dtype
    group: int = 64
    offsets: str = ""  # "zeros" or "minimums"
    super_groups: bool = False
    levels: dict = field(default_factory=dict)


KINDS = {
    "8 bits": Kind(8, torch.float16),
    "8 bits with zeros": Kind(8, torch.bfloat16, offsets="zeros"),
    "4 bits": Kind(4, torch.float32),
    "4 bits with zeros": Kind(4, torch.float16, offsets="zeros"),
    "8 bits in groups of one run": Kind(8, torch.float16, 32),
    "4 bits in groups of one run": Kind(4, torch.float16, 32, "zeros"),
    "a book": Kind(4, torch.float32, levels={"book": torch.randn(16, generator=torch.Generator().manual_seed(0))}),
    "4 bits in short groups": Kind(4, torch.float16, 16, "minimums"),
    "Q4_K": Kind(4, torch.int8, 32, "minimums", super_groups=True),
    "Q5_K": Kind(5, torch.int8, 32, "minimums", super_groups=True),
    "Q6_K": Kind(6, torch.int8, 16, super_groups=True),
    "e4m3": Kind(8, torch.float32, 128, levels={"float_type": torch.float8_e4m3fn}),
    "e5m2 in short groups": Kind(8, torch.bfloat16, 16, levels={"float_type": torch.float8_e5m2}),
    "MXFP4": Kind(4, torch.float8_e8m0fnu, 32, levels={"book": E2M1}),
    "NVFP4": Kind(4, torch.float8_e4m3fn, 16, super_groups=True, levels={"book": E2M1}),
}


def random_codes(name, outputs, inputs, scattered):
    torch.manual_seed(0)
    kind = KINDS[name]
    shape = (outputs, inputs // kind.group + 1)
    groups = (torch.randperm(inputs) if scattered else torch.arange(inputs)) // kind.group
    values = torch.randint(2**kind.bits, (outputs, inputs), dtype=torch.uint8)
    size = 1 / 2**kind.bits  # Of a weight's scale, so that weights are at most about 1.
    fields = dict(kind.levels)
    if float_type := fields.get("float_type"):
        values *= values.view(float_type).float().isfinite()
        size = 1 / torch.finfo(float_type).max

    def by_group(top):
        return (torch.rand(shape) * top).to(kind.scales)

    def by_super_group(top):  # Of float16's precision, as GGUF's are.
        return (torch.rand(outputs, shape[1] // 8 + 1) * top).half().float()

    if kind.super_groups:
        scales = (torch.randint(-63, 64, shape)).to(kind.scales)
        fields |= {"super_groups": torch.arange(shape[1]) // 8, "super_scales": by_super_group(size / 64)}
    else:
        scales = by_group(size)
    if kind.offsets == "zeros":
        fields["zeros"] = torch.randint(2**kind.bits, shape).to(kind.scales)
    elif kind.offsets and kind.super_groups:
        fields |= {"minimums": by_group(64), "super_minimums": by_super_group(1 / 64)}
    elif kind.offsets:
        fields["minimums"] = by_group(0.5)
    return Codes(kind.bits, values, groups, scales, **fields)
