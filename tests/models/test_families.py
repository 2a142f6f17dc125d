"""Tiny checkpoints of every supported setting, against transformers in float32."""

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support import tiny
from tests.support.engine import LocalEngine
from trireme import LLM

LONG = {"short_factor": [1 + i / 9 for i in range(8)], "long_factor": [2.0 + i for i in range(8)]}
ROPES = {
    "default": {},
    "linear": {"factor": 3.0},
    "dynamic": {"factor": 4.0},
    "yarn": {"factor": 4.0, "original_max_position_embeddings": 32},
    "yarn tuned": {"factor": 2.0, "beta_fast": 6, "beta_slow": 2, "mscale": 2, "mscale_all_dim": 1, "truncate": False},
    "yarn given": {"factor": 4.0, "original_max_position_embeddings": 32, "attention_factor": 0.8},
    "longrope": {**LONG, "original_max_position_embeddings": 32},
    "llama3": {"factor": 8.0, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 32},
    "proportional": {"factor": 2.0, "partial_rotary_factor": 0.5},
}


def assert_agrees(model, outputs, prompts):
    for prompt, output in zip(prompts, outputs, strict=True):
        # A copy, because dynamic rope remembers the longest sequence that it has seen.
        tokens, logprobs = tiny.greedy(copy.deepcopy(model), prompt, 20, eos_token_id=None)
        assert output.token_ids == tokens
        assert output.logprobs == pytest.approx(logprobs, abs=2e-4)


def assert_served(checkpoint, **flags):
    prompts = tiny.prompts(1, 25, 70)  # The second grows past 32 tokens, and the third starts past them.
    engine = LocalEngine(checkpoint.folder, max_batch_prefill_tokens=24, **flags)
    assert_agrees(checkpoint.model, engine.generate(prompts, max_tokens=20, ignore_eos=True), prompts)


@pytest.mark.parametrize("spelling", ["rope_parameters", "rope_type", "type"])
@pytest.mark.parametrize("name", ROPES)
def test_rope(tmp_path, name, spelling):
    kind, settings = name.split()[0], ROPES[name]
    rope = {"rope_type": kind, "rope_theta": 500.0, **settings}
    checkpoint = tiny.llama(tmp_path, rope_parameters=rope, max_position_embeddings=32 if kind == "dynamic" else 128)
    if spelling != "rope_parameters":
        scaling = {spelling: kind, **settings} if settings else None
        checkpoint.edit(drop=["rope_parameters"], rope_theta=500, rope_scaling=scaling)
        checkpoint.model = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_served(checkpoint)


@pytest.mark.parametrize("kernels", ["auto", "reference"])
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        (tiny.llama, {}),
        (tiny.llama, {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu", "rms_norm_eps": 0.1}),
        (tiny.llama, {"tie_word_embeddings": True, "head_dim": 26, "num_key_value_heads": 1}),
        (tiny.llama, {"saving": {"max_shard_size": "100KB"}}),
        (tiny.gpt2, {}),
        (tiny.gpt2, {"n_inner": 77, "activation_function": "relu", "tie_word_embeddings": False}),
        (tiny.gpt2, {"scale_attn_by_inverse_layer_idx": True, "layer_norm_epsilon": 0.1}),
        (tiny.gpt2, {"scale_attn_weights": False}),
    ],
)
def test_settings(tmp_path, family, settings, kernels):
    assert_served(family(tmp_path, **settings), kernels=kernels)


@pytest.mark.parametrize(
    ("family", "settings", "shards", "kernels"),
    [
        (tiny.llama, {"attention_bias": True, "mlp_bias": True}, 3, "auto"),  # Splits a KV group.
        (tiny.llama, {"num_key_value_heads": 3, "tie_word_embeddings": True}, 2, "reference"),
        (tiny.gpt2, {}, 2, "auto"),
    ],
)
def test_uneven_shards(tmp_path, family, settings, shards, kernels):
    checkpoint, prompts = family(tmp_path, **settings), tiny.prompts(1, 25, 70)
    with LLM(tmp_path, num_shard=shards, kernels=kernels, max_batch_prefill_tokens=24) as llm:
        outputs = llm.generate(prompts, max_tokens=20, ignore_eos=True, return_prompt_log_probs=True)
        alone = llm.generate(prompts[1:2], max_tokens=20, ignore_eos=True, return_prompt_log_probs=True)
    assert_agrees(checkpoint.model, outputs, prompts)
    scored = [token["logprob"] for token in outputs[2].token_details["prompt"][1:]]
    torch.testing.assert_close(torch.tensor(scored), tiny.scores(checkpoint.model, prompts[2]), rtol=0, atol=2e-4)
    assert kernels == "reference" or alone == outputs[1:2]
