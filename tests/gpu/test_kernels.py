"""Each GPU kernel against the reference, on ragged shapes."""

import sys
from importlib.util import find_spec

import pytest
import torch

from tests.support import fake_flash_attn
from tests.support.attention import (
    attend,
    attend_past_freed_blocks,
    attend_with_whole_norms_and_shared_kv,
    features,
    feed,
    random_qkv,
)
from tests.support.codes import KINDS, random_codes
from tests.support.gpu import DEVICE, DTYPES, INTERPRETED, assert_close
from trireme.kernels.cuda import attention, rows
from trireme.kernels.cuda.kernels import CudaKernels
from trireme.kernels.operations import AdaptedLinear, AttentionSettings, Heads, Linear, LoraDelta, Norm, PagedAttention
from trireme.kernels.packed import Packed
from trireme.kernels.reference.kernels import ReferenceKernels
from trireme.kernels.reference.linear import ACTIVATIONS

pytestmark = pytest.mark.cuda_kernels
EXACT = ReferenceKernels(DEVICE, torch.float32)
FEATURES = features(Heads(1, 1, 1))


@pytest.fixture(params=DTYPES, ids=str)
def kernels(request):
    torch.manual_seed(0)
    return CudaKernels(DEVICE, request.param, "triton")


def random(kernels, *shape):
    return torch.randn(*shape).to(DEVICE, kernels.dtype)


def assert_attends(kernels, heads, steps, pairs, **settings):
    sequences = random_qkv(heads, [sum(counts) for counts in zip(*steps, strict=True)])
    sequences = [qkv.to(kernels.dtype).float() for qkv in sequences]
    expected = attend(EXACT, heads, sequences, steps, pairs, **settings)
    actual = attend(kernels, heads, sequences, steps, pairs, kernels.dtype, **settings)
    assert_close(torch.cat(actual), torch.cat(expected), kernels.dtype)


@pytest.mark.parametrize("feature", FEATURES)
def test_attention_s_features(kernels, feature):
    """In mixed steps, and in decode steps long enough to be split."""
    heads = Heads(2, 1, 24)
    assert_attends(kernels, heads, [(1, 130, 0), (1, 1, 1), (1, 33, 31), (0, 1, 0)], 8, **features(heads)[feature])


@pytest.mark.parametrize("heads", [Heads(6, 2, 64), Heads(2, 2, 128), Heads(71, 1, 10), Heads(2, 1, 256)], ids=str)
def test_attention_s_shapes(kernels, heads):
    steps = [(3, 1, 2), (1, 1, 1), (2, 1, 0)] if INTERPRETED else [(1, 255, 0), (1, 1, 1), (1, 300, 31), (0, 1, 0)]
    assert_attends(kernels, heads, steps, heads.dim // 2)


@pytest.mark.parametrize(("heads", "dtype"), [(Heads(4, 2, 16), DTYPES[0]), (Heads(18, 1, 16), DTYPES[1])], ids=str)
def test_a_long_sequence_among_short_ones_gets_its_keys_split(monkeypatch, heads, dtype):
    """In a decode step too full to split every sequence's, with draft tokens, and with a chunk of several tiles."""
    monkeypatch.setattr(attention, "_BUSY_PROGRAMS", 8)
    monkeypatch.setattr(attention, "_KEYS_PER_SPLIT", 8)
    monkeypatch.setattr(attention, "_PLANNED_SEQUENCES", 2)
    merges, merge = [], attention._merge_planned

    class Watched:
        def __getitem__(self, grid):
            return lambda *values, **sizes: (
                merges.append((grid[0], values[3].tolist())) or merge[grid](*values, **sizes)
            )

    monkeypatch.setattr(attention, "_merge_planned", Watched())
    kernels = CudaKernels(DEVICE, dtype, "triton")
    assert_attends(kernels, heads, [(2, 70, 1, 3), (1, 1, 1, 1), (1, 3, 0, 2), (0, 5, 1, 0)], 4)
    assert len(merges) == 4 and all(starts[-1] <= extras for extras, starts in merges)
    assert [starts[-1] > 0 for _, starts in merges[1:]] == [True] * 3, "nothing was split"
    assert merges[1][1][1] == 0 and merges[1][1][2] == merges[1][1][-1], "a short sequence was split"


@pytest.mark.parametrize("full", [False, True])
def test_each_row_gets_its_own_adapter_s_delta_and_no_other_is_read(kernels, full):
    """With ranks that differ, and with DoRA's gains and with biases if `full`. The unused adapter is all NaN."""
    inputs, outputs = 300, 150

    def delta(rank, is_full=False, scale=0.2):
        bias, gain = (random(kernels, outputs) if is_full else None for _ in range(2))
        return LoraDelta(bias, random(kernels, rank, inputs) * scale, random(kernels, outputs, rank) * scale, gain)

    deltas = [LoraDelta(), delta(3), delta(4, scale=torch.nan), delta(20, full)]
    operation, x = AdaptedLinear([random(kernels, outputs, inputs) / 10], deltas), random(kernels, 21, inputs)
    adapters = [0] * 3 + [1] * 4 + [3] * 11 + [0, 1, 0]
    sums = x.float() @ operation.pieces[0].float().T
    expected = sums.clone()
    for row, own in enumerate(deltas[adapter] for adapter in adapters):
        if own.gain is not None:
            expected[row] = sums[row] * own.gain + own.bias
        if own.down is not None:
            expected[row] += own.up.float() @ own.down.float() @ x[row].float()
    linear = kernels.prepare(operation)
    with kernels.using_adapters(torch.tensor(adapters, dtype=torch.int32, device=DEVICE)):
        assert_close(linear(x), expected, kernels.dtype)
    assert_close(linear(x), sums, kernels.dtype)


def test_values_narrower_than_keys(kernels):
    assert_attends(kernels, Heads(4, 2, 24, narrow_values=10), [(130, 2), (1, 1)], 4)


def test_attention_over_what_another_layer_cached_beside_stale_nans(kernels):
    heads, results = Heads(3, 3, 10), []
    keys, queries = ([random(kernels, n, width * 30) for n in (40, 3)] for width in (2, 1))
    for own in (EXACT, kernels):
        [cache] = own.allocate_kv_cache(heads.kv, heads.dim, layers=1, blocks=4)
        cache.fill_(torch.nan)
        writer = own.prepare(PagedAttention(AttentionSettings(Heads(0, 3, 10), 1.0), cache))
        reader = own.prepare(PagedAttention(AttentionSettings(heads, 0.5, writes_cache=False, causal=False), cache))
        for layer, inputs in ((writer, keys), (reader, queries)):
            outputs = feed(own, layer, inputs, [(40, 3)], 0, own.dtype)
        results.append(torch.cat(outputs))
    assert_close(results[1], results[0], kernels.dtype)


def test_whole_norms_and_shared_kv(kernels):
    actual = attend_with_whole_norms_and_shared_kv(kernels, kernels.dtype)
    assert_close(actual, attend_with_whole_norms_and_shared_kv(EXACT), kernels.dtype)


def test_blocks_before_a_window_are_never_read(kernels):
    heads, chunks = Heads(2, 1, 16), [40, 1, 30, 1]
    [sequence] = random_qkv(heads, [sum(chunks)])
    [expected] = attend(EXACT, heads, [sequence.to(kernels.dtype)], [[count] for count in chunks], 0, window=6)
    assert_close(attend_past_freed_blocks(kernels, heads, sequence, chunks, 6, kernels.dtype), expected, kernels.dtype)


@pytest.mark.parametrize("feature", ["plain", "window", "softcap", "alibi", "unmasked"])
def test_flash_attn(monkeypatch, feature):
    if INTERPRETED:
        monkeypatch.setitem(sys.modules, "flash_attn", fake_flash_attn)
    elif not find_spec("flash_attn"):
        pytest.skip("flash-attn is not installed")
    heads, kernels = Heads(4, 2, 24), CudaKernels(DEVICE, torch.float16, "flash-attn")
    assert_attends(kernels, heads, [(1, 255, 0), (1, 1, 1), (1, 30, 31), (0, 1, 0)], 12, **features(heads)[feature])


@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize("size", [3, 579])
def test_residual_and_norm(kernels, size, centered):
    settings = torch.randn(size), torch.randn(size) if centered else None, 1e-3, centered
    x, before, after = (random(kernels, 5, size) + 1 for _ in range(3))
    norm, exact = kernels.prepare(Norm(*settings)), EXACT.prepare(Norm(*settings))
    assert_close(norm(x), exact(x.float()), kernels.dtype)
    sums, y = rows.add_and_norm(x, before, norm, after)
    assert_close(sums, x.float() + before, kernels.dtype)
    assert_close(y, exact(x.float() + before, after.float()), kernels.dtype)


@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("activation", list(ACTIVATIONS)[::-1])
def test_activations(kernels, activation, gated):
    settings, x = (random(kernels, 2102, 3), random(kernels, 2102), activation, gated), random(kernels, 3, 3)
    expected = EXACT.prepare(Linear(*settings))(x)
    assert_close(kernels.prepare(Linear(*settings))(x), expected, kernels.dtype)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("count", "outputs", "inputs", "scattered"), [(1, 37, 2100, False), (70, 70, 139, True)])
def test_packed_products(kernels, kind, count, outputs, inputs, scattered):
    codes, x = random_codes(kind, outputs, inputs, scattered), random(kernels, count, inputs)
    expected = x.float().cpu() @ codes.dequantized().T
    assert_close(kernels.prepare(Linear(Packed.of(codes)))(x), expected, kernels.dtype)
