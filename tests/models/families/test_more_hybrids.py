"""Further families with recurrent layers, against transformers. test_hybrids.py has the first of each kind of layer."""

import json

import pytest
import torch

from tests.support import tiny
from tests.support.adapters import adapt
from tests.support.engine import LocalEngine
from tests.support.native import assert_agrees, assert_keeps_every_promise
from tests.support.wrappers import rewritten, wrapper
from trireme import LoadError

THREE_LAYERS = {"num_hidden_layers": 3}
MIDDLE_ATTENDS = THREE_LAYERS | {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 37, "routed_scaling_factor": 1.7}
KIMI = {"num_key_value_heads": 6, "kv_lora_rank": 19, "qk_nope_head_dim": 10, "qk_rope_head_dim": 8, "v_head_dim": 13}
KIMI |= THREE_LAYERS | EXPERTS | {"n_group": 3, "topk_group": 2}
LING_LIMITS = {"expert_swiglu_limit_list": [0, 0, 0.6], "share_expert_swiglu_limit_list": [0, 0.9, 0.4]}
LING_LIMITS |= {"first_k_dense_replace": 1}
LFM3_LAYERS = ["conv", "full_attention", "sliding_attention"]
FALCON_H1 = {
    "mamba_d_ssm": 88,
    "embedding_multiplier": 3.0,
    "lm_head_multiplier": 0.6,
    "key_multiplier": 0.5,
    "attention_in_multiplier": 1.3,
    "attention_out_multiplier": 0.7,
    "ssm_in_multiplier": 0.8,
    "ssm_out_multiplier": 0.4,
    "ssm_multipliers": [0.35, 0.6, 0.9, 1.2, 1.5],
    "mlp_multipliers": [0.45, 0.75],
}
ZAMBA2 = {"num_hidden_layers": 5, "layers_block_type": ["mamba", "hybrid", "hybrid", "mamba", "hybrid"]}
# Wider, a random one magnifies float32's rounding beyond the tolerance, in transformers too.
ZAMBA2 |= {"hidden_size": 24, "intermediate_size": 39}
ZAMBA2 |= {"num_key_value_heads": 6, "mamba_d_state": 7, "mamba_ngroups": 2, "adapter_rank": 5, "chunk_size": 16}
MINIMAX = {
    "block_size": 16,
    "full_attn_alpha_factor": 1.4,
    "full_attn_beta_factor": 0.7,
    "linear_attn_alpha_factor": 1.2,
    "linear_attn_beta_factor": 0.5,
    "mlp_alpha_factor": 1.7,
    "mlp_beta_factor": 0.3,
}
FAMILIES = {
    "mamba2": {"num_heads": 8, "head_dim": 18, "n_groups": 2, "state_size": 7, "chunk_size": 16},
    "falcon_mamba": {"mixer_rms_eps": 0.3},
    "falcon_h1": tiny.MAMBA2 | FALCON_H1,
    "bamba": tiny.MAMBA2 | THREE_LAYERS | {"attn_layer_indices": [1]},
    "jamba": THREE_LAYERS
    | {"attn_layer_period": 3, "attn_layer_offset": 1, "num_experts": 5, "expert_layer_offset": 0},
    "lfm2_moe": THREE_LAYERS | EXPERTS | {"layer_types": ["conv", "full_attention", "conv"], "num_dense_layers": 1},
    "lfm3": THREE_LAYERS | {"layer_types": LFM3_LAYERS, "head_dim": 20, "sliding_window": 9},
    "olmo_hybrid": tiny.DELTA_NET | MIDDLE_ATTENDS,
    "lara_mini": tiny.DELTA_NET | tiny.QWEN_EXPERTS | {"num_hidden_layers": 4, "sliding_window": 9},
    "kimi_linear": KIMI | MIDDLE_ATTENDS | {"linear_num_heads": 5, "linear_head_dim": 11},
    "bailing_hybrid": KIMI | {"head_dim": 11, "layer_group_size": 2, "kda_lower_bound": -2.0} | LING_LIMITS,
    "zamba2": ZAMBA2 | {"num_mem_blocks": 2, "use_shared_attention_adapter": True, "use_mem_rope": True},
    "minimax": tiny.EXPERTS | MIDDLE_ATTENDS | MINIMAX,
}
NEW_KINDS_OF_BLOCK = ("falcon_h1", "jamba", "bailing_hybrid", "zamba2", "minimax")
NO_ROPE = {"rope_type": "default", "rope_theta": None}
VARIANTS = [
    ("mamba2", {"use_bias": True, "use_conv_bias": False, "n_groups": 1, "tie_word_embeddings": True}),
    ("falcon_h1", {"mamba_rms_norm": True, "mamba_norm_before_gate": False, "mamba_n_groups": 1}),
    ("falcon_h1", {"mamba_rms_norm": True, "mamba_d_ssm": None, "attention_bias": True, "head_dim": 20}),
    ("bamba", {"attention_bias": True, "mlp_bias": True, "mamba_proj_bias": True}),
    ("jamba", {"num_experts": 1, "num_experts_per_tok": 1, "mamba_proj_bias": True, "mamba_dt_rank": 3}),
    ("lfm2_moe", {"use_expert_bias": False, "norm_topk_prob": False}),
    ("lfm3", {"use_sandwich_norm": False, "use_attention_gate": False, "attention_bias": True}),
    ("olmo_hybrid", {"rope_parameters": NO_ROPE, "linear_allow_neg_eigval": False}),
    ("bailing_hybrid", {"kda_safe_gate": False, "q_lora_rank": 22}),
    ("zamba2", {"num_mem_blocks": 1, "use_shared_attention_adapter": False, "use_mem_rope": False}),
    ("zamba2", {"add_bias_linear": True, "intermediate_size": None, "use_long_context": True}),
]


NEMOTRON = {"n_group": 3, "topk_group": 2, "routed_scaling_factor": 1.7}
LFM3_TOWER = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "layer_types": ["full_attention"]}
WRAPPERS = {
    "lfm2_vl": {},
    "lfm3_vl": FAMILIES["lfm3"] | {"own": {"vision_config": LFM3_TOWER}},
    "minicpmv4_6": {},
    "minicpmv4_7": {},
    "minicpm_ocr": {},
    "nemotron_h_omni": NEMOTRON,
    "nemo_speechlm": NEMOTRON,
}


def model(folder, family, **settings):
    return tiny.model(folder, family, **FAMILIES[family] | settings)


@pytest.mark.parametrize("family", FAMILIES)
def test_as_transformers_saves_it(tmp_path, monkeypatch, family):
    if family in NEW_KINDS_OF_BLOCK:
        assert_keeps_every_promise(model(tmp_path, family), monkeypatch)
    else:
        assert_agrees(model(tmp_path, family))


@pytest.mark.parametrize(("family", "settings"), VARIANTS)
def test_other_settings(tmp_path, family, settings):
    assert_agrees(model(tmp_path, family, **settings))


@pytest.mark.parametrize(
    "family", ["lfm3", "olmo_hybrid", "lara_mini", "kimi_linear", "bailing_hybrid", "zamba2", "minimax"]
)
def test_the_names_that_transformers_has_in_memory(tmp_path, family):
    assert_agrees(model(tmp_path, family).resave(), shards=())


@pytest.mark.parametrize("family", WRAPPERS)
def test_a_multimodal_model_given_only_text(tmp_path, family):
    assert_agrees(wrapper(tmp_path, family, **WRAPPERS[family]))


def test_lfm2_vl_s_older_key_for_a_tied_head(tmp_path):
    assert_agrees(wrapper(tmp_path, "lfm2_vl").edit(tie_word_embeddings=False, tie_embedding=True), shards=())


def test_nemotron_h_omni_s_config_as_published(tmp_path):
    checkpoint = wrapper(tmp_path, "nemotron_h_omni", **NEMOTRON)
    text_config = json.loads((tmp_path / "config.json").read_text())["text_config"]
    assert_agrees(checkpoint.edit(drop=["text_config"], llm_config=text_config), shards=())


def test_olmo_hybrid_s_convolutions_as_published(tmp_path):
    """V's is wider than Q's and K's."""

    def cut_anew(tensors):
        for layer in (0, 2):
            names = [f"model.layers.{layer}.linear_attn.{letter}_conv1d.weight" for letter in "qkv"]
            pieces = torch.cat([tensors[name] for name in names]).split([20, 20, 78])
            tensors |= {name: piece.clone() for name, piece in zip(names, pieces, strict=True)}
        return tensors

    assert_agrees(rewritten(model(tmp_path, "olmo_hybrid"), cut_anew))


def test_minimax_without_its_tables_of_decays(tmp_path):
    checkpoint = model(tmp_path, "minimax")
    buffers = [name for name, _ in checkpoint.model.named_buffers()]
    assert_agrees(checkpoint.resave(drop=buffers))


@pytest.mark.parametrize(
    ("family", "settings"), [("zamba2", {"time_step_min": 0.5}), ("minimax", {"sliding_window": 9})]
)
def test_a_setting_that_transformers_gets_right_only_in_its_forward_pass(tmp_path, family, settings):
    checkpoint = model(tmp_path, family, **settings)
    [prompt] = tiny.prompts(30)
    [output] = LocalEngine(tmp_path).generate([prompt], max_tokens=1, return_prompt_log_probs=True)
    assert output.prompt_logprobs == pytest.approx(tiny.scores(checkpoint.model, prompt).tolist(), abs=5e-4)


def test_a_lora_on_zamba2_s_shared_block_is_refused(tmp_path):
    adapted = adapt(
        model(tmp_path / "base", "zamba2"), tmp_path / "adapter", target_modules=["down_proj"], layers_to_transform=[4]
    )
    with pytest.raises(LoadError, match="a block that layers share cannot take a LoRA"):
        LocalEngine(adapted.folder)


@pytest.mark.parametrize("module", ["in_proj", "gate_proj", "up_proj", "down_proj"])
def test_a_lora_s_bias_is_refused_where_falcon_h1_s_multipliers_would_miss_it(tmp_path, module):
    adapted = adapt(
        model(tmp_path / "base", "falcon_h1"), tmp_path / "adapter", target_modules=[module], lora_bias=True
    )
    with pytest.raises(LoadError, match=f"{module} a bias.*without lora_bias"):
        LocalEngine(adapted.folder)


def test_a_lora_s_bias_on_falcon_h1_s_attention_is_served(tmp_path):
    modules = ["q_proj", "k_proj", "v_proj", "o_proj"]
    assert_agrees(adapt(model(tmp_path / "base", "falcon_h1"), tmp_path / "a", target_modules=modules, lora_bias=True))


def test_kimi_linear_s_config_as_published(tmp_path):
    checkpoint = model(tmp_path, "kimi_linear", linear_conv_kernel_dim=3, norm_topk_prob=False)
    recurrent = {"num_heads": 5, "head_dim": 11, "short_conv_kernel_size": 3}
    derived = ["layer_types", "mlp_layer_types", "linear_num_heads", "linear_head_dim", "linear_conv_kernel_dim"]
    checkpoint.edit(
        drop=[*derived, "num_experts_per_tok", "norm_topk_prob", "n_group", "num_local_experts"],
        linear_attn_config=recurrent | {"full_attn_layers": [2], "kda_layers": [1, 3]},
        first_k_dense_replace=1,
        num_experts=6,
        num_experts_per_token=2,
        num_expert_group=3,
        moe_renormalize=False,
    )
    assert_agrees(checkpoint, shards=())


def test_bailing_hybrid_s_config_as_published(tmp_path):
    derived = ["layer_types", "mlp_layer_types", "linear_num_heads", "linear_head_dim", "linear_conv_kernel_dim"]
    assert_agrees(model(tmp_path, "bailing_hybrid").edit(drop=[*derived, "rope_parameters"], head_dim=11), shards=())


def test_mamba2_in_its_authors_format(tmp_path):
    checkpoint = model(tmp_path, "mamba2", vocab_size=336, n_groups=1, tie_word_embeddings=True)
    checkpoint.model.generation_config.suppress_tokens = list(range(tiny.VOCABULARY, 336))  # The padding.
    checkpoint.resave(
        lambda tensors: {name.replace("embeddings", "embedding"): tensor for name, tensor in tensors.items()},
        form="pytorch_model.bin",
    )
    config = {"d_model": 72, "d_intermediate": 0, "n_layer": 2, "vocab_size": tiny.VOCABULARY, "attn_layer_idx": []}
    config |= {
        "ssm_cfg": {"layer": "Mamba2", "d_state": 7, "headdim": 18, "rmsnorm": True},
        "pad_vocab_size_multiple": 16,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "generation_config.json").unlink()
    assert_agrees(checkpoint, shards=(), tokenizer=tmp_path)


@pytest.mark.parametrize(
    ("family", "wrong", "message"),
    [
        ("mamba2", {"n_groups": 3}, "8 recurrent heads cannot share 3 groups"),
        ("falcon_h1", {"mlp_bias": True}, "mlp_bias is set, and is not supported"),
        ("falcon_h1", {"ssm_multipliers": [1.0]}, "ssm_multipliers must have 5 numbers"),
        ("jamba", {"attn_layer_offset": 3}, "attn_layer_offset must be below attn_layer_period"),
        ("kimi_linear", {"mla_use_nope": False}, "a Kimi Linear with a rope is not supported"),
        ("bailing_hybrid", {"kda_lower_bound": 0}, "Make it negative"),
        ("bailing_hybrid", {"expert_swiglu_limit_list": [4]}, "a limit of 0 or more for each of 3 layers"),
        ("zamba2", {"tie_word_embeddings": False}, "the layers share no block"),
        ("zamba2", {"layers_block_type": ["hybrid"] * 5}, "the first layer is hybrid"),
    ],
)
def test_a_setting_is_refused_with_its_cause(tmp_path, family, wrong, message):
    with pytest.raises(LoadError, match=message):
        LocalEngine(model(tmp_path, family).edit(**wrong).folder)
