"""In bfloat16 every variant is at least as near to float32 as transformers is."""

from functools import cache

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import tiny
from tests.support.engine import LocalEngine
from trireme.kernels.cpu.kernels import VARIANTS

TEXT = (
    "A trireme was a warship of the ancient Mediterranean, driven by three banks of oars. It carried about 170 "
    "rowers, a few marines and a bronze ram at the waterline. Because the hull was light and soaked up water, "
    "crews hauled it ashore at night, and fleets seldom strayed far from a friendly coast.\n\ndef speed(oars):\n"
)


@pytest.fixture(scope="module", params=[tiny.SMOLLM2, tiny.GPT2])
def oracle(request):
    exact, narrow = (AutoModelForCausalLM.from_pretrained(request.param, dtype=d) for d in ("float32", "bfloat16"))
    prompt = AutoTokenizer.from_pretrained(request.param)(TEXT).input_ids
    # The variants mostly choose the same tokens, and transformers is slow in bfloat16.
    return request.param, prompt, cache(lambda ids: [tiny.scores(model, ids) for model in (exact, narrow)])


@pytest.mark.parametrize("variant", VARIANTS)
def test_log_probabilities(oracle, variant):
    model_id, prompt, scores = oracle
    engine = LocalEngine(model_id, dtype="bfloat16", kernels=variant)
    [output] = engine.generate([prompt], max_tokens=16, ignore_eos=True, return_prompt_log_probs=True)
    truth, theirs = scores((*prompt, *output.token_ids))
    our_error = (torch.tensor(output.prompt_logprobs + output.logprobs) - truth).abs()
    their_error = (theirs - truth).abs()
    print("mean and largest errors:", [(f"{e.mean():.3f}", f"{e.max():.3f}") for e in (our_error, their_error)])
    assert our_error.mean() <= their_error.mean()
    assert our_error.max() <= their_error.max()
