import random

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from trireme.config.request import Request, SamplingParams
from trireme.kernels.reference.kernels import ReferenceKernels
from trireme.kernels.reference.sampling import filtered
from trireme.sampling.batch_settings import settings_of
from trireme.sampling.context import SamplingContext
from trireme.sampling.device_sampler import DeviceSampler
from trireme.sampling.host_sampler import HostSampler, candidates, stable_order
from trireme.sampling.sampler import ModelOutput

WARPERS = {
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
    "typical_p": transformers.TypicalLogitsWarper,
}
SHARE = st.floats(0.01, 0.99)
SAMPLERS = {
    "host": lambda undecodable=(): HostSampler(set(), list(undecodable)),
    "device": lambda undecodable=(): DeviceSampler(
        set(), list(undecodable), ReferenceKernels(torch.device("cpu"), torch.float32)
    ),
}


@pytest.fixture(params=SAMPLERS, scope="module")
def sample(request):
    def sample(logits, generated=(), prompt=(0,), undecodable=(), **fields):
        """Between two neighbours with other settings."""
        others = {"temperature": 2, "top_k": 1, "typical_p": 0.5, "top_logprobs": 1, "presence_penalty": 9}
        requests = [
            Request(list(prompt), SamplingParams.parse(own), []) for own in (others, fields, {"return_log_probs": True})
        ]
        sampler = SAMPLERS[request.param](undecodable)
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
    rows = [settings_of(SamplingParams.parse(own)) for own in (settings, {"temperature": 1})]
    both = filtered((logits - logits.max()).repeat(2, 1), torch.tensor(rows, dtype=torch.float64))
    assert torch.equal(both[0].isfinite(), expected[0].isfinite()) and both[1].isfinite().all()
    torch.testing.assert_close(both[0].softmax(0), expected[0].softmax(0))


@pytest.mark.parametrize("varied", ["seed", "position"])
@pytest.mark.parametrize("kind", SAMPLERS)
def test_draws_follow_the_distribution(kind, varied):
    logits, draws = [2.0, 1.0, 0.0, -1.0, 1.5], 3000
    cases = [(n, 0) if varied == "seed" else (7, n) for n in range(draws)]
    contexts = [
        SamplingContext(Request([0], SamplingParams(temperature=1.5, seed=seed), []), [0] * (1 + position), position)
        for seed, position in cases
    ]
    tokens, _ = SAMPLERS[kind]().sample(ModelOutput(torch.tensor([logits] * draws)), contexts).read()
    counts = torch.tensor([token.id for token in tokens]).bincount()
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


@pytest.mark.parametrize("kind", SAMPLERS)
@pytest.mark.parametrize("seed", range(5))
def test_penalties_follow_sequences_that_come_go_pause_and_have_drafts(kind, seed):
    """Against transformers' repetition penalty and OpenAI's formula, on each row's whole history."""
    chance, sampler, live, size = random.Random(seed), SAMPLERS[kind](), [], 30
    torch.manual_seed(seed)

    def some_tokens(most):
        return chance.choices(range(size), k=chance.randint(1, most))

    for _ in range(40):
        live = [context for context in live if chance.random() > 0.1]
        for _ in range(chance.randint(not live, 2)):
            fields = {"repetition_penalty": 1.5, "presence_penalty": 0.3, "frequency_penalty": -0.2}
            params = SamplingParams(**{name: value for name, value in fields.items() if chance.random() < 0.6})
            prompt, resumed = some_tokens(9), some_tokens(3)[1:]
            live.append(SamplingContext(Request(prompt, params, []), prompt + resumed, len(resumed)))
        stepping = chance.sample(live, max(len(live) - chance.randint(0, 1), 1))
        contexts = []
        for context in stepping:
            drafts = some_tokens(3)[1:]
            contexts += [context] + [
                SamplingContext(context.request, context.history, context.generated + count, drafts=drafts[:count])
                for count in range(1, len(drafts) + 1)
            ]
        logits = torch.randn(len(contexts), size)
        expected = logits.clone()
        for row, context in zip(expected, contexts, strict=True):
            params, tokens = context.request.params, torch.tensor(context.history + context.drafts)
            penalty = transformers.RepetitionPenaltyLogitsProcessor(float(params.repetition_penalty))
            counts = tokens[len(context.request.prompt) :].bincount(minlength=size)
            row[:] = penalty(tokens[None], row[None])[0]
            row -= counts * params.frequency_penalty + (counts > 0) * params.presence_penalty
        tokens, _ = sampler.sample(ModelOutput(logits), contexts).read()
        torch.testing.assert_close(logits, expected)
        assert [token.id for token in tokens] == expected.argmax(1).tolist()
        for context in stepping:
            accepted = some_tokens(2)
            context.history += accepted
            context.generated += len(accepted)


@pytest.mark.parametrize("descending", [False, True])
def test_the_radix_sort_gives_torch_s_order(descending):
    values = torch.randn(5000, generator=torch.Generator().manual_seed(0)).mul(9).exp()
    values = torch.cat([values, torch.tensor([0, torch.inf, 1e-45, 0]), values[:900]])
    assert torch.equal(stable_order(values, descending), values.argsort(descending=descending, stable=True))


@pytest.mark.parametrize("kind", SAMPLERS)
def test_a_banned_sequence_is_never_completed(kind):
    """Against transformers' processor, also after draft tokens and with a history shorter than a sequence."""
    chance, size = random.Random(0), 3
    for _ in range(100):
        banned = [chance.choices(range(size), k=chance.randint(2, 5)) for _ in range(4)]
        history, drafts = chance.choices(range(size), k=chance.randint(1, 6)), chance.choices(range(size), k=1)
        request = Request(history, SamplingParams(), banned)
        contexts = [SamplingContext(request, history, 0), SamplingContext(request, history, 1, drafts=drafts)]
        logits = torch.zeros(2, size)
        SAMPLERS[kind]().sample(ModelOutput(logits), contexts).read()
        for row, tokens in zip(logits, (history, history + drafts), strict=True):
            # It skips a sequence that the next token would make exactly as long as the history. So that is padded.
            expected = transformers.NoBadWordsLogitsProcessor(banned)(
                torch.tensor([[size, *tokens]]), torch.zeros(1, size)
            )
            assert torch.equal(row, expected[0])


def test_log_probabilities_are_the_model_s_own(sample):
    logits = [1.0, 5.0, 2.0, 0.0]
    expected = torch.tensor(logits).log_softmax(0).tolist()
    token = sample(logits, undecodable=[1], temperature=0.01, presence_penalty=1, top_logprobs=2, seed=0)
    assert (token.id, token.logprob, token.top) == (2, expected[2], [(1, expected[1]), (2, expected[2])])


@pytest.mark.parametrize("logits", [[1.0, torch.nan], [1.0, torch.inf], [-torch.inf] * 2])
def test_an_overflow_gives_no_token(sample, logits):
    assert sample(logits) is None
