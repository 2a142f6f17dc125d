import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from trireme.config.request import Request, SamplingParams
from trireme.sampling.context import SamplingContext
from trireme.sampling.device_sampler import DeviceSampler, filtered
from trireme.sampling.sampler import ModelOutput, Sampler, candidates

WARPERS = {
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
    "typical_p": transformers.TypicalLogitsWarper,
}
SHARE = st.floats(0.01, 0.99)


@pytest.fixture(params=[Sampler, DeviceSampler], scope="module")
def sample(request):
    def sample(logits, generated=(), prompt=(0,), undecodable=(), **fields):
        """Between two neighbours with other settings."""
        others = {"temperature": 2, "top_k": 1, "typical_p": 0.5, "top_logprobs": 1, "presence_penalty": 9}
        requests = [
            Request(list(prompt), SamplingParams.parse(own), []) for own in (others, fields, {"return_log_probs": True})
        ]
        sampler = request.param(set(), list(undecodable), torch.device("cpu"))
        contexts = [SamplingContext(own, [*own.prompt, *generated], len(generated)) for own in requests]
        tokens, scores = sampler.sample(ModelOutput(torch.tensor([logits] * 3), torch.ones(2)), contexts).read()
        assert scores == [1, 1]
        return tokens[1]

    return sample


@given(
    st.integers(0, 1000),
    st.fixed_dictionaries(
        {"temperature": st.floats(0.3, 2.0)},
        optional={"top_k": st.integers(1, 600), "top_p": SHARE, "min_p": SHARE, "typical_p": SHARE},
    ),
)
def test_filters_keep_what_transformers_keeps(seed, settings):
    logits = 3 * torch.randn(500, generator=torch.Generator().manual_seed(seed))
    expected = logits[None]
    for name, warper in WARPERS.items():
        expected = warper(settings[name])(None, expected) if name in settings else expected
    ids, scores = candidates(logits - logits.max(), SamplingParams.parse(settings))
    assert sorted(ids.tolist()) == expected[0].isfinite().nonzero()[:, 0].tolist()
    torch.testing.assert_close(scores.softmax(0), expected[0].softmax(0)[ids])
    both = filtered(
        (logits - logits.max()).repeat(2, 1), [SamplingParams.parse(settings), SamplingParams(temperature=1)]
    )
    assert torch.equal(both[0].isfinite(), expected[0].isfinite()) and both[1].isfinite().all()
    torch.testing.assert_close(both[0].softmax(0), expected[0].softmax(0))


@pytest.mark.parametrize("varied", ["seed", "position"])
def test_draws_follow_the_distribution(sample, varied):
    logits, draws = [2.0, 1.0, 0.0, -1.0, 1.5], 3000
    cases = [{"seed": n} if varied == "seed" else {"seed": 7, "generated": [0] * n} for n in range(draws)]
    counts = torch.tensor([sample(logits, temperature=1.5, **case).id for case in cases]).bincount()
    expected = (torch.tensor(logits) / 1.5).softmax(0) * draws
    assert ((counts - expected) ** 2 / expected).sum() < 18.5  # Chi-squared, four degrees, p = 0.001.


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, 1),
        ({"presence_penalty": 0.4}, 1),
        ({"presence_penalty": 0.6}, 0),  # The prompt's token is spared.
        ({"frequency_penalty": 0.2}, 1),
        ({"frequency_penalty": 0.3}, 0),
        ({"presence_penalty": -3e38, "frequency_penalty": -3e38}, 1),
        ({"repetition_penalty": 1.6}, 2),
    ],
)
def test_penalties(sample, fields, expected):
    assert sample([2.5, 3.0, 2.0], generated=[1, 1], **fields).id == expected


@given(
    st.fixed_dictionaries(
        {"seed": st.sampled_from([0, 2**64 - 1])},
        optional={
            **dict.fromkeys(("temperature", "repetition_penalty"), st.sampled_from([1e-45, 1, 3e38])),
            **dict.fromkeys(("presence_penalty", "frequency_penalty"), st.sampled_from([-3e38, 3e38])),
            **dict.fromkeys(("top_p", "typical_p", "min_p"), st.sampled_from([1e-45, 0.5, 1])),
            "top_k": st.sampled_from([1, 3, 2**31 - 1]),
        },
    )
)
def test_extreme_settings_still_give_an_allowed_token(sample, fields):
    assert sample([9.0, -1.0, 2.0, 0.0], generated=[1, 2, 2], undecodable=[0], **fields).id in (1, 2, 3)


def test_log_probabilities_are_the_model_s_own(sample):
    logits = [1.0, 5.0, 2.0, 0.0]
    expected = torch.tensor(logits).log_softmax(0).tolist()
    token = sample(logits, undecodable=[1], temperature=0.01, presence_penalty=1, top_logprobs=2, seed=0)
    assert (token.id, token.logprob, token.top) == (2, expected[2], [(1, expected[1]), (2, expected[2])])


@pytest.mark.parametrize("logits", [[1.0, torch.nan], [1.0, torch.inf], [-torch.inf] * 2])
def test_an_overflow_gives_no_token(sample, logits):
    assert sample(logits) is None
