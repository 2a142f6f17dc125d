"""Random quantized matrices of each kind."""

import torch

from trireme.checkpoint.quantized.codes import Codes

KINDS = {
    "8 bits": (8, False, torch.float16),
    "8 bits with zeros": (8, True, torch.bfloat16),
    "4 bits": (4, False, torch.float32),
    "4 bits with zeros": (4, True, torch.float16),
    "a book": (4, None, torch.float32),
}


def random_codes(kind, outputs, inputs, scattered):
    torch.manual_seed(0)
    (bits, zeros, dtype), shape = KINDS[kind], (outputs, inputs // 64 + 1)
    groups = (torch.randperm(inputs) if scattered else torch.arange(inputs)) // 64
    values = torch.randint(2**bits, (outputs, inputs), dtype=torch.uint8)
    points = torch.randint(2**bits, shape).to(dtype) if zeros else None
    book = torch.randn(16) if zeros is None else None
    return Codes(bits, values, groups, (torch.rand(shape) / 2**bits).to(dtype), points, book)
