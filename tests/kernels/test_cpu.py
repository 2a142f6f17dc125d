"""Every instruction-set variant that this machine can run, against the reference."""

import re
from pathlib import Path

import pytest
import torch

from tests.support.attention import (
    attend,
    attend_past_freed_blocks,
    attend_with_whole_norms_and_shared_kv,
    features,
    feed,
    random_qkv,
)
from trireme.kernels.cpu.kernels import VARIANTS, CpuKernels
from trireme.kernels.experts import ClampedGate, ClampedProduct
from trireme.kernels.operations import AttentionSettings, Embedding, Heads, Linear, Multiply, Norm, PagedAttention
from trireme.kernels.reference.kernels import ReferenceKernels
from trireme.kernels.reference.linear import ACTIVATIONS

CPU = torch.device("cpu")
EXACT = ReferenceKernels(CPU, torch.float64)


@pytest.fixture(params=VARIANTS)
def variant(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture(params=["float32", "bfloat16", "float16"])
def kernels(request, variant):
    return CpuKernels(variant, getattr(torch, request.param), threads=3)


def representable(kernels, *shape):
    """Values that the dtype holds exactly, so that only the arithmetic is compared."""
    return torch.randn(*shape).to(kernels.dtype).float()


def test_every_variant_that_the_processor_has_is_offered_fastest_first():
    flags = set(re.split(r"\s+", Path("/proc/cpuinfo").read_text()))
    needs = {"avx512_bf16": {"avx512_bf16"}, "avx512": {"avx512f", "avx512bw"}, "avx2": {"avx2"}, "portable": set()}
    assert list(VARIANTS) == [name for name, needed in needs.items() if needed <= flags]


@pytest.mark.parametrize(
    ("inputs", "outputs"), [(1, 1), (17, 5), (64, 32), (139, 97), (576, 200), (8200, 40), (8, 4200)]
)
def test_linear(kernels, inputs, outputs):
    weight, bias = representable(kernels, outputs, inputs), representable(kernels, outputs)
    matrix, exact = kernels.prepare(Linear(weight, bias)), EXACT.prepare(Linear(weight, bias))
    for rows in [*range(1, 15), 25, 131]:
        x, residual = representable(kernels, rows, inputs), torch.randn(rows, outputs)
        expected = exact(x.double(), residual.double()).float()
        torch.testing.assert_close(matrix(x, residual), expected, rtol=1e-5, atol=2e-5 * inputs**0.5)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(kernels, activation, gated):
    weight, bias = representable(kernels, 74, 3), representable(kernels, 74)
    x = representable(kernels, 40, 3) * 2.0 ** torch.arange(-4, 6).repeat(4)[:, None]
    actual = kernels.prepare(Linear(weight, bias, activation, gated))(x)
    expected = EXACT.prepare(Linear(weight, bias, activation, gated))(x.double())
    torch.testing.assert_close(actual, expected.float(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("feature", ["window", "encoder"])
def test_the_reference_takes_long_prompts_in_tiles(monkeypatch, feature):
    heads = Heads(4, 2, 8)
    arguments = EXACT, heads, random_qkv(heads, [90]), [(20,), (70,)], 4
    whole = attend(*arguments, **features(heads)[feature])
    monkeypatch.setattr("trireme.kernels.reference.attention._SCORES", 3000)
    torch.testing.assert_close(attend(*arguments, **features(heads)[feature]), whole)


@pytest.mark.parametrize("columns", [None, range(1), range(2, 5), range(1, 58)])
def test_multiply(variant, columns):
    x, factors, residual = torch.randn(20, 57), torch.randn(20, 60), torch.randn(20, 57)
    expected = 0.5 * x * (factors[:, columns].repeat_interleave(57 // len(columns), 1) if columns else 1) + residual
    for kernels in (CpuKernels(variant, torch.float32, threads=2), EXACT):
        actual = kernels.prepare(Multiply(0.5, columns))(x, factors if columns else None, residual)
        torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("after_silu", [False, True])
def test_clamped_product(kernels, after_silu):
    operation, gate_up = ClampedProduct(ClampedGate(0.7, 1.702, after_silu), 37), torch.randn(19, 74)
    torch.testing.assert_close(kernels.prepare(operation)(gate_up), EXACT.prepare(operation)(gate_up))


def test_embedding_rows_come_back_exactly(kernels):
    weight, ids = representable(kernels, 101, 37), torch.tensor([0, 100, 31, 32, 31])
    assert torch.equal(kernels.prepare(Embedding([kernels.prepare(Linear(weight))]))(ids), weight[ids])


@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize("size", [3, 64, 579])
def test_norm(kernels, size, centered):
    weight, bias = representable(kernels, size), representable(kernels, size) if centered else None
    x = torch.randn(19, size) * 5 + 3
    expected = EXACT.prepare(Norm(weight, bias, 1e-2, centered))(x.double()).float()
    torch.testing.assert_close(kernels.prepare(Norm(weight, bias, 1e-2, centered))(x), expected)


@pytest.mark.parametrize(
    ("heads", "pairs"),
    [
        (Heads(9, 3, 64), 32),
        (Heads(2, 2, 10), 0),
        (Heads(17, 1, 24), 5),
        (Heads(4, 2, 80), 40),
        (Heads(1, 1, 256), 128),
    ],
)
@pytest.mark.parametrize("feature", features(Heads(1, 1, 1)))
def test_attention(kernels, heads, pairs, feature):
    settings = features(heads)[feature]
    steps = [(1, 130, 0), (1, 170, 31), (1, 1, 1), (0, 1, 0), (40, 1, 97)]
    sequences = random_qkv(heads, [sum(counts) for counts in zip(*steps, strict=True)])
    expected = attend(ReferenceKernels(CPU, torch.float32), heads, sequences, steps, pairs, **settings)
    # Only the cached keys and values are rounded.
    tolerance = max(1e-5, 3 * torch.finfo(kernels.dtype).eps)
    for actual, wanted in zip(attend(kernels, heads, sequences, steps, pairs, **settings), expected, strict=True):
        torch.testing.assert_close(actual, wanted, rtol=0, atol=tolerance)


def test_values_narrower_than_keys(kernels):
    test_attention(kernels, Heads(4, 2, 40, narrow_values=18), 6, "sinks")


def test_whole_norms_and_shared_kv(variant):
    actual = attend_with_whole_norms_and_shared_kv(CpuKernels(variant, torch.float32, threads=2))
    torch.testing.assert_close(actual, attend_with_whole_norms_and_shared_kv(EXACT))


def test_cached_values_are_rounded_as_torch_rounds(kernels):
    """A sequence's first token attends only to itself, so its output is its cached value."""
    values = torch.randn(60, 64) * 2.0 ** torch.arange(-30, 30)[:, None]
    values[0, :4] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1 + 3 * 2**-11])  # Ties.
    sequences = [torch.cat([torch.zeros(128), value])[None] for value in values]
    outputs = attend(kernels, Heads(1, 1, 64), sequences, [[1] * 60], pairs=0)
    assert torch.equal(torch.cat(outputs), values.to(kernels.dtype).float())


def test_a_product_s_bits_do_not_depend_on_the_batch_or_threads(kernels, variant):
    weight, x = torch.randn(150, 203), torch.randn(70, 203)
    matrix = kernels.prepare(Linear(weight, torch.randn(150), "silu", gated=True))
    together = matrix(x)
    CpuKernels(variant, kernels.dtype, threads=1)
    for rows in range(1, 15):
        assert torch.equal(torch.cat([matrix(part) for part in x.split(rows)]), together)


@pytest.mark.parametrize("feature", ["plain", "window", "wide window", "relative", "sinks", "chunks"])
def test_attention_s_bits_do_not_depend_on_chunks_neighbours_or_threads(kernels, variant, feature):
    heads = Heads(6, 2, 40)
    sequences, settings = random_qkv(heads, [300, 60]), features(heads)[feature]
    [whole] = attend(kernels, heads, sequences[:1], [[300]], 20, **settings)
    assert torch.equal(attend(kernels, heads, sequences[:1], [[1]] * 300, 20, **settings)[0], whole)
    CpuKernels(variant, kernels.dtype, threads=1)
    assert torch.equal(attend(kernels, heads, sequences, [[7, 2], [23, 4]] * 10, 20, **settings)[0], whole)


def test_threads_that_share_a_long_sequence_s_keys_in_a_mixed_step_give_the_same_bits(kernels, variant):
    heads = Heads(3, 1, 16)
    sequences = random_qkv(heads, [3002, 10, 2])
    steps = [[3000, 0, 0], [1, 5, 1], [1, 5, 1]]
    shared = attend(kernels, heads, sequences, steps, 8)
    CpuKernels(variant, kernels.dtype, threads=1)
    assert all(map(torch.equal, attend(kernels, heads, sequences, steps, 8), shared))


def test_stale_nans_past_a_sequence_s_end_are_never_read(kernels):
    heads, steps = Heads(4, 2, 40), [[3], [1], [1], [28], [1], [97]]
    sequences = random_qkv(heads, [131])
    [cache] = kernels.allocate_kv_cache(heads.kv, heads.dim, layers=1, blocks=5)
    attention = kernels.prepare(PagedAttention(AttentionSettings(heads, heads.dim**-0.5), cache.fill_(torch.nan)))
    assert torch.equal(feed(kernels, attention, sequences, steps)[0], attend(kernels, heads, sequences, steps, 0)[0])


@pytest.mark.parametrize("window", [1, 6, 37, 150])
def test_blocks_before_a_window_are_never_read(kernels, window):
    heads, chunks = Heads(6, 2, 24), [70, 1, 1, 57, 130, 1, 40]
    [sequence] = random_qkv(heads, [sum(chunks)])
    for own in (kernels, ReferenceKernels(CPU, torch.float32)):
        [expected] = attend(own, heads, [sequence], [[count] for count in chunks], 0, window=window)
        assert torch.equal(attend_past_freed_blocks(own, heads, sequence, chunks, window), expected)


def test_one_sequence_s_nan_does_not_reach_another(kernels):
    heads = Heads(2, 1, 16)
    sequences = random_qkv(heads, [40, 40])
    clean = attend(kernels, heads, sequences, [[40, 40]], pairs=8)
    sequences[0][:] = torch.nan
    spoiled, beside = attend(kernels, heads, sequences, [[40, 40]], pairs=8)
    assert spoiled.isnan().all()
    assert torch.equal(beside, clean[1])
