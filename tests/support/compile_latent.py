"""Launches the GPU kernels of latent attention for compile_kernels.py, with DeepSeek-V3.2's sizes."""

import torch

from tests.support.attention import batches
from tests.support.latent import Layer


def launch_latent(kernels):
    layer = Layer(heads=16, latent=512, nope=128, rope=64, top_k=2048, index_heads=64, index_size=128)
    _, (decoding, _) = batches(kernels, [301, 2], [(300, 1), (1, 1)], pairs=32)
    layer.prepare(kernels, blocks=20)(torch.zeros(2, sum(layer.widths), dtype=kernels.dtype), decoding)
