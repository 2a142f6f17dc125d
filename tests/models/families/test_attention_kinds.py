"""Families whose attention has sinks, chunks, scaled queries or norms across heads, against transformers."""

import pytest

from tests.support import families, tiny
from tests.support.native import assert_agrees, assert_keeps_every_promise

YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32}
GPT_OSS = {"num_local_experts": 5, "num_experts_per_tok": 2, "head_dim": 20, "sliding_window": 9, "swiglu_limit": 1.5}
GPT_OSS |= {"rope_parameters": YARN | {"truncate": False, "rope_theta": 500.0}}
# Two KV heads over three shards: one is held twice, and must count once in the keys' norm.
MINIMAX = {"num_local_experts": 5, "num_experts_per_tok": 2, "head_dim": 20, "num_key_value_heads": 2, "rotary_dim": 8}
NAMED = {"gpt_oss": GPT_OSS, "minimax_m2": MINIMAX}


def in_old_spelling(checkpoint, drop=(), **values):
    """As transformers 4 wrote the rope, and so as most published configs have it."""
    rope = dict(checkpoint.model.config.rope_parameters)
    values |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": None if rope["rope_type"] == "default" else rope}
    return checkpoint.edit(drop=["rope_parameters", *drop], **values)


@pytest.mark.parametrize("family", NAMED)
def test_every_promise(tmp_path, monkeypatch, family):
    assert_keeps_every_promise(tiny.model(tmp_path, family, **NAMED[family]), monkeypatch)


def test_gpt_oss_as_published_with_experts_as_wide_as_the_model(tmp_path):
    checkpoint = tiny.model(tmp_path, "gpt_oss", **GPT_OSS, intermediate_size=72)
    assert_agrees(in_old_spelling(checkpoint, drop=["layer_types", "swiglu_alpha"]), shards=())


def test_minimax_m2_as_published_gives_its_rope_as_rotary_dim(tmp_path):
    checkpoint = tiny.model(tmp_path, "minimax_m2", **MINIMAX)
    assert_agrees(in_old_spelling(checkpoint, drop=["partial_rotary_factor"], rotary_dim=8), shards=())


def test_llama4_text_as_scout_was_published(tmp_path):
    """Its rope has no ramp between the scaled pairs and the others."""
    rope = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 1.0, "rope_theta": 500.0}
    settings = families.LLAMA4 | {"num_experts_per_tok": 1, "interleave_moe_layer_step": 1, "rope_parameters": rope}
    checkpoint = tiny.model(tmp_path, "llama4_text", **settings)
    in_old_spelling(checkpoint, drop=["layer_types", "moe_layers"], no_rope_layers=[], attn_temperature_tuning=4)
    assert_agrees(checkpoint, shards=())


def test_llama4_text_with_each_expert_apart_and_its_options_off(tmp_path):
    """Quantized releases store the experts so."""

    def apart(tensors):
        for name in [name for name in tensors if name.endswith("experts.gate_up_proj")]:
            prefix = name.removesuffix("gate_up_proj")
            stacks = [*tensors.pop(name).chunk(2, dim=2), tensors.pop(f"{prefix}down_proj")]
            for role, stack in zip(("gate", "up", "down"), stacks, strict=True):
                tensors |= {f"{prefix}{n}.{role}_proj.weight": each.T.contiguous() for n, each in enumerate(stack)}
        return tensors

    off = {"use_qk_norm": False, "attn_temperature_tuning": False, "attention_chunk_size": None, "attention_bias": True}
    checkpoint = tiny.model(tmp_path, "llama4_text", **families.LLAMA4 | off, no_rope_layers=[0, 1], moe_layers=[0])
    assert_agrees(checkpoint.resave(apart), shards=())
