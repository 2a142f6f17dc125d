"""Compiles the GPU kernels without a GPU, just as their callers launch them: python -m ... CAPABILITY DTYPE."""

import json
import sys
from dataclasses import replace

import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.support import experts, qwen4, recurrent
from tests.support.attention import batches, features, qkv_width
from tests.support.codes import random_codes
from tests.support.latent import Layer
from trireme.kernels.cuda import rows
from trireme.kernels.cuda.kernels import CudaKernels
from trireme.kernels.operations import (
    AdaptedLinear,
    AttentionSettings,
    GroupedNorm,
    HeadNorms,
    Heads,
    Linear,
    LoraDelta,
    Norm,
    PagedAttention,
)
from trireme.kernels.packed import Packed
from trireme.kernels.sampling import Penalize, Sample, Setting


class Driver:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)


def launch_all(kernels):
    def empty(*shape):
        return torch.empty(shape, dtype=kernels.dtype)

    [(mixed, _), (decoding, _)] = batches(kernels, [301, 2], [(300, 1), (1, 1)], pairs=16)
    [_, (crowded, _)] = batches(kernels, [301] + [2] * 39, [[300] + [1] * 39, [1] * 40], pairs=16)
    [(with_images, _)] = batches(kernels, [300, 1], [(300, 1)], pairs=16, run=90)
    large, odd = Heads(32, 8, 128), Heads(7, 1, 200)
    some = features(odd)
    for heads, batch, settings in (
        (large, mixed, {}),
        (large, crowded, {}),
        (large, with_images, some["window"]),
        (large, decoding, features(large)["alibi"]),
        (Heads(8, 1, 512, narrow_values=384), mixed, {}),  # Gemma 4's heads are the widest.
        (odd, mixed, some["window"] | some["softcap"] | some["norms"] | some["relative"]),
        (odd, decoding, some["chunks"] | some["sinks"] | some["layer norms, interleaved"]),
    ):
        [cache] = kernels.allocate_kv_cache(heads.kv, heads.dim, layers=1, blocks=20)
        attention = kernels.prepare(PagedAttention(AttentionSettings(heads, 1.0, **settings), cache))
        attention(empty(len(batch.slots), qkv_width(heads)), batch)
    late_norms = HeadNorms(odd.query, 0.1, after_rope=True)
    reader = kernels.prepare(PagedAttention(AttentionSettings(odd, 1.0, writes_cache=False, norms=late_norms), cache))
    rows.rotate_and_cache(empty(2, odd.query * odd.dim), reader, decoding, torch.empty(2, 2))
    deepseek = Layer(heads=16, latent=512, nope=128, rope=64, top_k=2048, index_heads=64, index_size=128)
    steps = batches(kernels, [301, 2], [(300, 1), (1, 1)], pairs=32)
    for layer, (batch, _) in zip((replace(deepseek, top_k=0), deepseek), steps, strict=True):
        layer.prepare(kernels, blocks=20)(empty(len(batch.slots), sum(layer.widths)), batch)
    [(long, _)] = batches(kernels, [2100], [(2100,)], pairs=qwen4.FULL_SIZE.pairs)
    qwen4.FULL_SIZE.prepare(kernels, blocks=2)(empty(2100, sum(qwen4.FULL_SIZE.widths)), long)
    qwen4.run_streams(kernels, streams=4, size=2048)
    for quantized in (False, True):
        qwen4.run_ngrams(kernels, quantized, width=128)
    x = empty(70, 4096)
    rows.add_and_norm(x, x, kernels.prepare(Norm(x[0], x[0], 1e-5, True)), x)
    for activation in ("silu", "gelu", "gelu_tanh", "relu", "relu2", "sigmoid", "softplus"):
        rows.activate(x, activation, activation == "silu")
    for kind, count in (("e4m3", 1), ("4 bits with zeros", 1), ("Q5_K", 1), ("MXFP4", 70)):
        kernels.prepare(Linear(Packed.of(random_codes(kind, 64, 4096, False))))(x[:count])
    for kind in ("groups", "all, renormalized", "a margin"):
        kernels.prepare(experts.route(kind))(empty(2, experts.WIDTH))
    for kind, tokens in (("clamped", 2), ("quantized", 100)):
        routing = experts.routing(tokens)
        experts.experts(kernels, kind, kernels.dtype)(empty(tokens, experts.WIDTH), routing)
    for case in recurrent.FULL_SIZE:
        case.prepare(kernels, blocks=2)(empty(301, sum(case.widths)), mixed)
    delta = LoraDelta(x[0], empty(20, 4096), empty(4096, 20), x[0])
    with kernels.using_adapters(torch.empty(70, dtype=torch.int32)):
        kernels.prepare(AdaptedLinear([empty(4096, 4096)], [LoraDelta(), delta]))(x)
    logits, settings = torch.empty(2, 128256), torch.empty(2, len(Setting), dtype=torch.float64)
    kernels.prepare(Penalize())(logits, settings, logits.int(), torch.empty(2, 3, dtype=torch.int64))
    kernels.prepare(Sample())(logits, settings)
    kernels.prepare(GroupedNorm(x[0], 128, 1e-6))(x, x)
    kernels.prepare(GroupedNorm(x[0], 4096, 1e-6))(x, None, torch.empty(70, 1))


def main():
    compiled, run = [], triton.JITFunction.run

    def only_compile(self, *arguments, warmup, **settings):
        kernel = run(self, *arguments, warmup=True, **settings)
        compiled.append({"name": kernel.name, "cubin": len(kernel.asm["cubin"]), "shared": kernel.metadata.shared})

    triton.runtime.driver.set_active(Driver())
    triton.JITFunction.run = only_compile
    launch_all(CudaKernels(torch.device("cpu"), getattr(torch, sys.argv[2]), "triton"))
    print(json.dumps(compiled))


if __name__ == "__main__":
    main()
