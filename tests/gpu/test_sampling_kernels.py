"""The GPU's sampler against the reference, which tests/sampling compares with transformers."""

import random

import pytest
import torch

from tests.support.gpu import DEVICE
from trireme.config.request import SamplingParams
from trireme.kernels.cuda.kernels import CudaKernels
from trireme.kernels.reference.kernels import ReferenceKernels
from trireme.kernels.reference.sampling import filtered
from trireme.kernels.sampling import Penalize, Sample, Setting
from trireme.sampling.batch_settings import settings_of

pytestmark = pytest.mark.cuda_kernels
OURS, EXACT = CudaKernels(DEVICE, torch.float32, "triton"), ReferenceKernels(DEVICE, torch.float32)
SIZE = 1500  # More than one tile, and not whole ones.
FILTERS = {
    "greedy": {"temperature": 0},
    "none": {},
    "top-k": {"top_k": 20},
    "top-p": {"top_p": 0.9},
    "min-p": {"min_p": 0.05},
    "typical-p": {"typical_p": 0.6},
    "all": {"top_k": 300, "top_p": 0.95, "min_p": 0.001, "typical_p": 0.8},
}


def settings(each, uniforms=0.5):
    table = torch.tensor([settings_of(SamplingParams.parse(own)) for own in each], dtype=torch.float64)
    table[:, Setting.UNIFORM] = torch.tensor(uniforms, dtype=torch.float64)
    return table.to(DEVICE)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("name", FILTERS)
def test_draws(name, tied):
    """The lowest and the highest draw find the first and the last token kept. 16-bit logits have many ties."""
    torch.manual_seed(0)
    logits = 2 * torch.randn(4, SIZE)
    logits = (logits.bfloat16().float() if tied else logits).to(DEVICE)
    logits[:, ::7] = -torch.inf
    table = settings([{"temperature": 1.3} | FILTERS[name]] * 4, [1e-12, 0.3, 0.8, 1 - 1e-12])
    for ours, theirs in zip(*(own.prepare(Sample())(logits, table) for own in (OURS, EXACT)), strict=True):
        assert torch.equal(ours, theirs)


@pytest.mark.parametrize("name", ["top-k", "top-p", "min-p"])
def test_a_filter_ends_at_exactly_the_reference_s_token(name):
    """The logits fall, so the highest draw is the last token kept."""
    torch.manual_seed(1)
    logits = (3 * torch.randn(3, SIZE)).sort(descending=True).values.to(DEVICE)
    table = settings([{"temperature": temperature} | FILTERS[name] for temperature in (0.5, 1, 2)], 1 - 1e-12)
    kept = filtered(logits - logits[:, :1], table).isfinite().sum(1)
    assert torch.equal(OURS.prepare(Sample())(logits, table)[0], kept - 1)


def test_extreme_settings_give_an_allowed_token_and_an_overflow_is_seen():
    chance, extremes = random.Random(0), {"temperature": [1e-45, 1, 3e38], "top_k": [0, 1, 2**31 - 1]}
    extremes |= dict.fromkeys(("top_p", "typical_p", "min_p"), (1e-45, 0.5, 1))
    each = [{name: chance.choice(values) for name, values in extremes.items()} for _ in range(16)]
    rows = [[-torch.inf, -1, 2, 0], [-torch.inf, -3e38, 3e38, 0]] * 6
    rows += [[1, torch.nan, 0, 0], [1, torch.inf, 0, 0], [-torch.inf] * 4, [torch.nan] * 4]
    ids, highest = OURS.prepare(Sample())(torch.tensor(rows, device=DEVICE), settings(each))
    assert set(ids[:12].tolist()) <= {1, 2, 3} and set(ids[12:].tolist()) <= {0, 1, 2, 3}
    assert highest.isfinite().tolist() == [True] * 12 + [False] * 4


@pytest.mark.parametrize("with_drafts", [False, True])
def test_penalties(with_drafts):
    torch.manual_seed(2)
    each = [{"repetition_penalty": 1.4}, {}, {"presence_penalty": 0.5, "frequency_penalty": -0.3}]
    each += [{"repetition_penalty": 3e38, "presence_penalty": -3e38, "frequency_penalty": -3e38}]
    table = settings(each)
    table[:, Setting.COUNTS_ROW] = torch.tensor([2, -1, 0, 2])
    counts = (torch.randint(6, (3, SIZE)) * (torch.rand(3, SIZE) < 0.3)).to(DEVICE, torch.int32)
    drafts = torch.tensor([[-1, -1], [4, 5], [1400, 1400], [0, -1]], device=DEVICE) if with_drafts else None
    before = torch.randn(4, SIZE, device=DEVICE)
    ours, theirs = before.clone(), before.clone()
    OURS.prepare(Penalize())(ours, table, counts, drafts)
    EXACT.prepare(Penalize())(theirs, table, counts, drafts)
    torch.testing.assert_close(ours, theirs)
    assert (ours != before).any(1).tolist() == [True, False, True, True]
