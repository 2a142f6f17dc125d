"""Every form of checkpoint, against the transformers model that it was saved from, in float32."""

import pytest

from tests.support import tiny
from tests.support.engine import FIELDS, PROMPTS, LocalEngine, assert_agree, expected_of
from tests.support.forms import FORMS, falcon_40b
from trireme import LLM


def files(folder):
    return {path: path.lstat().st_mtime_ns for path in folder.rglob("*")}


@pytest.mark.parametrize("form", FORMS)
def test_one_and_two_shards(tmp_path, form):
    checkpoint = FORMS[form](tmp_path)
    expected, before = expected_of(checkpoint.model), files(tmp_path)
    for kernels in ("reference", "auto"):
        engine = LocalEngine(checkpoint.folder, kernels=kernels, max_batch_prefill_tokens=24)
        outputs = engine.generate(PROMPTS, **FIELDS)
        assert_agree(outputs, expected)
    tight = LocalEngine(checkpoint.folder, max_batch_prefill_tokens=7, max_batch_total_tokens=96)
    assert tight.generate(PROMPTS, **FIELDS) == outputs, "chunks or preemption changed the bits"
    sharded = LocalEngine(checkpoint.folder, num_shard=2, max_batch_prefill_tokens=24)
    assert_agree(sharded.generate(PROMPTS, **FIELDS), expected)
    assert files(tmp_path) == before


@pytest.mark.parametrize("form", ["hub cache", "flan", "original mamba"])
def test_two_shards_in_processes(tmp_path, form):
    checkpoint = FORMS[form](tmp_path)
    with LLM(checkpoint.folder, num_shard=2, max_batch_prefill_tokens=24) as llm:
        assert_agree(llm.generate(PROMPTS, **FIELDS), expected_of(checkpoint.model))


def test_falcon_40b_on_eight_shards(tmp_path):
    expected = expected_of(falcon_40b(tmp_path).model)
    with LLM(tmp_path, num_shard=8) as llm:
        assert_agree(llm.generate(PROMPTS, **FIELDS), expected)


def test_t5_penalises_only_its_own_tokens_and_survives_preemption(tmp_path):
    checkpoint, prompts = FORMS["flan"](tmp_path), tiny.prompts(30, 31, 5)
    engine = LocalEngine(tmp_path, max_batch_total_tokens=128)
    outputs = engine.generate(prompts, max_tokens=70, ignore_eos=True, repetition_penalty=1.5)
    assert sum(start == 0 for step in engine.steps for start, _ in step) > len(prompts), "nothing was preempted"
    assert_agree(
        outputs, [tiny.greedy(checkpoint.model, p, 70, eos_token_id=None, repetition_penalty=1.5) for p in prompts]
    )


@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_t5_in_float16_keeps_what_overflows_in_float32(tmp_path, kernels):
    checkpoint = FORMS["flan"](tmp_path)
    for name, parameter in checkpoint.model.named_parameters():
        parameter.data *= 2e4 if name.endswith(("wo.weight", ".o.weight")) else 1
    checkpoint.resave(drop=["encoder.embed_tokens.weight", "decoder.embed_tokens.weight"])
    [output] = LocalEngine(tmp_path, dtype="float16", kernels=kernels).generate(PROMPTS[:1], max_tokens=4)
    tokens, logprobs = tiny.greedy(checkpoint.model, PROMPTS[0], 4)
    assert (output.token_ids, output.logprobs) == (tokens, pytest.approx(logprobs, abs=0.1))
