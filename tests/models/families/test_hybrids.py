"""Families that mix attention with the delta rule, Mamba-2 or a short convolution, against transformers."""

import pytest
import torch

from tests.support import tiny
from tests.support.engine import LocalEngine
from tests.support.native import assert_agrees, assert_keeps_every_promise
from tests.support.wrappers import in_layout, rewritten, wrapper
from trireme import LoadError

GRANITE = {"embedding_multiplier": 3.0, "logits_scaling": 2.0, "residual_multiplier": 0.4, "attention_multiplier": 0.15}
NEMOTRON = {"n_group": 3, "topk_group": 2, "routed_scaling_factor": 1.7}
FAMILIES = {
    "qwen3_next": {"mlp_only_layers": [1], "norm_topk_prob": False},
    "lfm2": {},
    "granitemoehybrid": GRANITE,
    "nemotron_h": NEMOTRON,
}
VARIANTS = {
    "qwen3_5_text": {"attention_bias": True, "linear_conv_kernel_dim": 2, "tie_word_embeddings": True},
    "qwen3_next": {"linear_num_key_heads": 3, "decoder_sparse_step": 2, "hidden_act": "gelu"},
    "lfm2": {"conv_bias": True, "conv_L_cache": 5, "block_auto_adjust_ff_dim": False, "tie_word_embeddings": False},
    "granitemoehybrid": GRANITE
    | {"num_local_experts": 0, "num_experts_per_tok": 0, "position_embedding_type": "rope", "mamba_n_groups": 1}
    | {"mamba_proj_bias": True, "mamba_conv_bias": False},
    "nemotron_h": NEMOTRON | {"moe_latent_size": 19, "mlp_bias": True, "use_bias": True, "n_groups": 3},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_hybrid_keeps_every_promise(tmp_path, monkeypatch, family):
    assert_keeps_every_promise(tiny.model(tmp_path, family, **FAMILIES[family]), monkeypatch)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_qwen3_5_as_published_with_its_tower_its_drafting_layer_and_stacked_experts(tmp_path, monkeypatch, family):
    checkpoint = wrapper(tmp_path, family)
    checkpoint.resave(lambda tensors: tensors | {"mtp.fc.weight": torch.zeros(72, 144)})
    assert "model.language_model.layers.0.linear_attn.A_log" in checkpoint.model.state_dict()
    assert_keeps_every_promise(checkpoint, monkeypatch)


def test_qwen3_5_moe_as_transformers_saves_it(tmp_path):
    assert_agrees(in_layout(wrapper(tmp_path, "qwen3_5_moe"), "model.language_model"))


@pytest.mark.parametrize("family", VARIANTS)
def test_other_settings(tmp_path, family):
    assert_agrees(tiny.model(tmp_path, family, **VARIANTS[family]))


def test_nemotron_h_as_published(tmp_path):
    checkpoint = tiny.model(tmp_path, "nemotron_h", **NEMOTRON)
    checkpoint.edit(drop=["layers_block_type"], hybrid_override_pattern="M-*EME-", time_step_limit=[0.0, float("inf")])
    rewritten(checkpoint, lambda tensors: {name.replace("embedding.", "embeddings."): t for name, t in tensors.items()})
    assert_agrees(checkpoint, shards=())


@pytest.mark.parametrize(
    ("family", "older"),
    [
        (
            "qwen3_next",
            {"drop": ["layer_types", "partial_rotary_factor", "rope_parameters"], "full_attention_interval": 2},
        ),
        ("lfm2", {"drop": ["layer_types", "intermediate_size"], "block_ff_dim": 99, "tie_embedding": True}),
        ("granitemoehybrid", {"layer_types": ["mamba", "attention", "mamba"], "mamba_d_head": "auto"}),
    ],
)
def test_older_spellings(tmp_path, family, older):
    assert_agrees(tiny.model(tmp_path, family).edit(**older), shards=())


def test_the_time_step_s_limits_hold_as_in_transformers_forward_pass(tmp_path):
    checkpoint = tiny.model(tmp_path, "granitemoehybrid", time_step_limit=(0.5, 0.9))
    [prompt] = tiny.prompts(30)
    [output] = LocalEngine(tmp_path).generate([prompt], max_tokens=1, return_prompt_log_probs=True)
    assert output.prompt_logprobs == pytest.approx(tiny.scores(checkpoint.model, prompt).tolist(), abs=5e-4)


@pytest.mark.parametrize(
    ("family", "wrong", "message"),
    [
        ("qwen3_next", {"linear_num_key_heads": 4}, "6 recurrent heads cannot share 4 groups"),
        ("lfm2", {"layer_types": ["conv", "conv"]}, "must say full_attention or conv for each of 3 layers"),
        ("granitemoehybrid", {"mamba_d_head": 5}, "8 Mamba heads of 5 do not make"),
        ("granitemoehybrid", {"time_step_limit": [1]}, "Give the least step and the most"),
        ("nemotron_h", {"layers_block_type": None, "hybrid_override_pattern": "M?"}, r"one of M \* - E for each layer"),
        ("nemotron_h", {"layers_block_type": ["mlp", "mamba"]}, "the first layer is mlp"),
    ],
)
def test_a_wrong_config_is_refused_with_its_cause(tmp_path, family, wrong, message):
    with pytest.raises(LoadError, match=message):
        LocalEngine(tiny.model(tmp_path, family).edit(**wrong).folder)
