"""The relatives of Mixtral and GLM-4.5 give transformers' tokens, under settings that show how each differs."""

import json

import pytest
import torch
import transformers

from tests.support import tiny
from tests.support.engine import LocalEngine
from tests.support.native import assert_agrees, assert_keeps_every_promise
from trireme import LoadError
from trireme.checkpoint.config import Config
from trireme.models.families.registry import FAMILIES, NotNative, with_defaults

EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 45}
NARROW = EXPERTS | {"moe_intermediate_size": 37, "head_dim": 20}
GROUPED = {"num_experts_per_tok": 3, "moe_intermediate_size": 37, "head_dim": 20, "routed_scaling_factor": 1.7}
GROUPED |= {"n_group": 3, "topk_group": 2}
ROUTED = GROUPED | {"n_routed_experts": 9, "n_shared_experts": 2}
GRANITE = {"num_local_experts": 5, "embedding_multiplier": 3.0, "logits_scaling": 2.0, "residual_multiplier": 0.4}
GRANITE |= {"attention_multiplier": 0.15, "attention_bias": True, "intermediate_size": 45}
WINDOWS = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
YARN = {"rope_type": "yarn", "rope_theta": 900.0, "factor": 4.0, "original_max_position_embeddings": 64}
ROPES = {"full_attention": YARN, "sliding_attention": {"rope_type": "default", "rope_theta": 70.0}}
COHERE = EXPERTS | {"head_dim": 20, "sliding_window": 9, "logit_scale": 0.5, "num_shared_experts": 2}
COHERE |= {"num_hidden_layers": 3, "sliding_window_pattern": 2, "first_k_dense_replace": 1, "rope_theta": 70.0}
DBRX = {"attn_config": {"kv_n_heads": 3, "clip_qkv": 2.0, "rope_theta": 70.0}, "rope_theta": 70.0, "d_model": 72}
DBRX |= {"ffn_config": {"ffn_hidden_size": 37, "moe_num_experts": 5, "moe_top_k": 2}}
ERNIE = {"moe_num_experts": 5, "moe_k": 2, "moe_intermediate_size": 37, "use_bias": True}
PHIMOE = {"num_local_experts": 7, "intermediate_size": 45, "router_jitter_noise": 0.2}
LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.5, 2.0, 2.5, 3.0, 3.5], "long_factor": [4.0] * 6}
LONGROPE |= {"short_mscale": 1.2, "long_mscale": 1.2, "original_max_position_embeddings": 32}

CASES = {
    "aria_text": {"moe_num_experts": 5, "intermediate_size": 36, "hidden_act": "gelu", "mlp_bias": True},
    "cohere2_moe": COHERE | {"prefix_dense_intermediate_size": 51},
    "cohere2_moe sigmoid": COHERE
    | {"expert_selection_fn": "sigmoid", "norm_topk_prob": False, "shared_expert_combination_strategy": "sum"}
    | {"rms_norm_eps": 0.1, "prefix_dense_sliding_window_pattern": 2, "first_k_dense_replace": 2},
    "dbrx": DBRX,
    "dots1": ROUTED | {"first_k_dense_replace": 1, "sliding_window": 9, "max_window_layers": 1, "attention_bias": True},
    "ernie4_5_moe": ERNIE | {"num_hidden_layers": 4, "moe_layer_interval": 2, "moe_layer_end_index": 2},
    "exaone_moe": GROUPED
    | {"num_experts": 9, "num_shared_experts": 2, "sliding_window": 9, "sliding_window_pattern": 2},
    "flex_olmo": EXPERTS | {"norm_topk_prob": True},
    "granitemoe": GRANITE,
    "granitemoeshared": GRANITE | {"shared_intermediate_size": 51},
    "hunyuan_v1_moe": {"num_experts": 5, "moe_topk": [2, 3], "head_dim": 20, "intermediate_size": 45}
    | {"rope_parameters": {"rope_type": "dynamic", "alpha": 50.0, "factor": 1.0}},
    "hy_v3": NARROW | {"num_shared_experts": 2, "attention_bias": True, "mlp_bias": True},
    "kolibri1": NARROW | WINDOWS | {"shared_expert_intermediate_size": 51},
    "mellum": NARROW | WINDOWS | {"rope_parameters": ROPES, "mlp_layer_types": ["sparse", "dense"]},
    "minicpm5_moe": ROUTED | {"attention_bias": True},
    "olmoe": EXPERTS | {"clip_qkv": 1.5, "attention_bias": True},
    "param2moe": ROUTED | {"use_qk_norm": False},
    "phimoe": PHIMOE | {"attention_bias": True, "lm_head_bias": True, "sliding_window": 9, "rope_scaling": LONGROPE},
    "sarvam_moe": ROUTED | {"use_qkv_bias": True},
    "solar_open": ROUTED | {"attention_bias": True},
}
SPLIT_IN_A_NEW_WAY = {"cohere2_moe", "dbrx", "ernie4_5_moe"}
RENAMED_IN_MEMORY = ["aria_text", "ernie4_5_moe", "exaone_moe", "granitemoeshared", "hy_v3", "kolibri1"]
RENAMED_IN_MEMORY += ["minicpm5_moe", "phimoe", "sarvam_moe"]


def save(folder, case):
    return tiny.model(folder, case.split()[0], **CASES[case])


def read(folder):
    config = Config.read(folder / "config.json")
    model_type = config.get("model_type", str)
    return FAMILIES[model_type].read(with_defaults(config, model_type))


@pytest.mark.parametrize("case", CASES)
def test_a_family_gives_transformers_tokens(tmp_path, case):
    assert_agrees(save(tmp_path, case), shards=(2,) if case in SPLIT_IN_A_NEW_WAY else ())


def test_sparsemixer_keeps_every_promise(tmp_path, monkeypatch):
    assert_keeps_every_promise(save(tmp_path, "phimoe"), monkeypatch)


@pytest.mark.parametrize("case", RENAMED_IN_MEMORY)
def test_a_state_dict_has_other_names_than_the_published_checkpoint(tmp_path, case):
    assert_agrees(save(tmp_path, case).resave(), shards=())


# What the published config.json has in place of the lists that transformers derives.
PUBLISHED = {
    "cohere2_moe": {"first_k_dense_replace": 1},
    "cohere2_moe sigmoid": {"first_k_dense_replace": 2},
    "dots1": {},
    "exaone_moe": {},
    "hy_v3": {},
    "minicpm5_moe": {"first_k_dense_replace": 2},
}


@pytest.mark.parametrize("case", PUBLISHED)
def test_a_config_without_lists_of_layers_reads_as_the_one_that_transformers_makes_of_it(tmp_path, case):
    save(tmp_path, case).edit(drop=["layer_types", "mlp_layer_types"], **PUBLISHED[case])
    published = read(tmp_path)
    transformers.AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path)
    assert {"layer_types", "mlp_layer_types"} & set(json.loads((tmp_path / "config.json").read_text()))
    assert published == read(tmp_path)


@pytest.mark.parametrize(
    ("case", "module"), [("ernie4_5_moe", "model.mtp_block.0"), ("exaone_moe", "mtp.fc"), ("hy_v3", "model.layers.2")]
)
def test_layers_that_draft_tokens_are_left_unused(tmp_path, case, module):
    checkpoint = save(tmp_path, case).resave(lambda tensors: tensors | {f"{module}.norm.weight": torch.ones(72)})
    assert_agrees(checkpoint, shards=())


def test_a_layer_too_many_is_refused_where_the_family_has_none_that_drafts(tmp_path):
    save(tmp_path, "solar_open").edit(num_hidden_layers=1)
    with pytest.raises(LoadError, match=r"does not use \(model.layers.1"):
        LocalEngine(tmp_path)


def test_dbrx_as_published_has_its_theta_only_in_attn_config(tmp_path):
    assert_agrees(save(tmp_path, "dbrx").edit(drop=["rope_parameters", "rope_theta"]), shards=())
    config = transformers.AutoConfig.for_model(**read(tmp_path).transformers_config.values)
    assert config.rope_parameters["rope_theta"] == 70


@pytest.mark.parametrize(
    ("model_type", "values", "error", "message"),
    [
        ("dbrx", {"ffn_config": {"moe_normalize_expert_weights": 2}}, NotNative, "moe_normalize_expert_weights 2"),
        ("ernie4_5_moe", {"moe_norm_min": 0.5}, NotNative, "moe_norm_min"),
        ("phimoe", {"head_dim": 12, "rope_scaling": LONGROPE | {"long_mscale": 2}}, NotNative, "long_mscale"),
        ("olmoe", {"hidden_act": "mish"}, NotNative, "hidden_act mish"),
        ("cohere2_moe", {"expert_selection_fn": "tanh"}, LoadError, "These are: softmax, sigmoid"),
        ("hunyuan_v1_moe", {"moe_topk": [1]}, LoadError, "one for each of 32 layers"),
        ("hy_v3", {"mlp_layer_types": ["sparse"]}, LoadError, "dense or sparse for each of 80 layers"),
        ("mellum", {"rope_parameters": {"rope_theta": 1e4}}, LoadError, "rope_parameters has no full_attention"),
        ("minicpm5_moe", {"use_gated_attention": False}, LoadError, "use_gated_attention is false"),
    ],
)
def test_a_setting_that_cannot_be_served_is_named(tmp_path, model_type, values, error, message):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, **values}))
    with pytest.raises(error, match=message):
        read(tmp_path)
