"""Families whose attention has sinks, chunks, scaled queries or norms across heads, against transformers."""

import pytest

from tests.support import tiny
from tests.support.native import assert_agrees, assert_keeps_every_promise

YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32}
GPT_OSS = {"swiglu_limit": 1.5, "rope_parameters": YARN | {"truncate": False, "rope_theta": 500.0}}
NAMED = {"gpt_oss": GPT_OSS, "minimax_m2": {}, "mimo_v2_flash": {"attention_bias": True}}
WINDOW = {"sliding_window": 9, "head_dim": 20}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 37}
GRANITE = {"sliding_window": 9, "attention_multiplier": 0.2, "residual_multiplier": 0.6, "logits_scaling": 2.0}
LAGUNA = WINDOW | EXPERTS | {"layer_types": ["full_attention", "sliding_attention"], "moe_routed_scaling_factor": 1.7}
LAGUNA |= {"shared_expert_intermediate_size": 45}
OTHERS = [
    ("afmoe", WINDOW | EXPERTS | {"global_attn_every_n_layers": 2, "route_scale": 1.7, "mup_enabled": True}),
    ("flint", WINDOW | EXPERTS | {"num_hidden_layers": 4, "shared_expert_intermediate_size": 45}),
    ("granite_swa", GRANITE | {"num_hidden_layers": 3, "layer_rope_theta": [0, 100.0, 5000.0]}),
    ("granitemoe_swa", GRANITE | {"num_local_experts": 5, "shared_intermediate_size": 45}),
    ("laguna", LAGUNA | {"num_attention_heads_per_layer": [6, 9]}),
    ("laguna", LAGUNA | {"gating": "per-element"}),
]


def in_old_spelling(checkpoint, drop=(), **values):
    """As transformers 4 wrote the rope, and so as most published configs have it."""
    rope = dict(checkpoint.model.config.rope_parameters)
    values |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": None if rope["rope_type"] == "default" else rope}
    return checkpoint.edit(drop=["rope_parameters", *drop], **values)


@pytest.mark.parametrize("family", NAMED)
def test_every_promise(tmp_path, monkeypatch, family):
    assert_keeps_every_promise(tiny.model(tmp_path, family, **NAMED[family]), monkeypatch)


@pytest.mark.parametrize(("family", "settings"), OTHERS)
def test_the_others(tmp_path, family, settings):
    assert_agrees(tiny.model(tmp_path, family, **settings), shards=(2,) if family == "laguna" else ())


def test_mimo_s_published_window_leaves_out_the_query_s_own_key(tmp_path):
    checkpoint = tiny.model(tmp_path, "mimo_v2_flash")
    checkpoint.edit(drop=["layer_types", "mlp_layer_types", "rope_parameters"], sliding_window=8, sliding_window_size=8)
    assert_agrees(checkpoint, shards=())


def test_gpt_oss_as_published_with_experts_as_wide_as_the_model(tmp_path):
    checkpoint = tiny.model(tmp_path, "gpt_oss", **GPT_OSS, intermediate_size=72)
    assert_agrees(in_old_spelling(checkpoint, drop=["layer_types", "swiglu_alpha"]), shards=())


def test_minimax_m2_as_published_gives_its_rope_as_rotary_dim(tmp_path):
    checkpoint = tiny.model(tmp_path, "minimax_m2")
    assert_agrees(in_old_spelling(checkpoint, drop=["partial_rotary_factor"], rotary_dim=8), shards=())


def test_llama4_text_as_scout_was_published(tmp_path):
    """Its rope has no ramp between the scaled pairs and the others."""
    rope = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 1.0, "rope_theta": 500.0}
    settings = {"num_experts_per_tok": 1, "interleave_moe_layer_step": 1, "rope_parameters": rope}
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
    checkpoint = tiny.model(tmp_path, "llama4_text", **off, no_rope_layers=[0, 1], moe_layers=[0])
    assert_agrees(checkpoint.resave(apart), shards=())
