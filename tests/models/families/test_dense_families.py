"""The dense families give transformers' tokens. Each case has settings under which its differences from Llama show."""

import json

import pytest
import transformers

from tests.support import tiny
from tests.support.adapters import adapt
from tests.support.engine import FIELDS, PROMPTS, LocalEngine, assert_agree, expected_of
from tests.support.native import assert_agrees, assert_same_bits
from trireme import LoadError
from trireme.checkpoint.config import Config
from trireme.models.fallback.model import FallbackModel
from trireme.models.families.registry import FAMILIES, with_defaults

BIASES = {"attention_bias": True, "mlp_bias": True}
WINDOW = {"sliding_window": 9, "num_hidden_layers": 4}
MULTIPLIERS = {"embedding_multiplier": 3.0, "logits_scaling": 2.0, "residual_multiplier": 0.4}
MULTIPLIERS |= {"attention_multiplier": 0.15}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
GPTJ = {"hidden_size": 96, "num_attention_heads": 8, "rotary_dim": 8}
BY_TYPE = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
MROPE = {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [2, 2, 2]}
MODERNBERT = {"num_key_value_heads": 6, "local_attention": 18, "classifier_activation": "silu"}

CASES = {
    "arcee": BIASES,
    "biogpt": {},
    "codegen": GPTJ,
    "cohere": {"attention_bias": True, "use_qk_norm": True, "logit_scale": 0.5},
    "cohere2": WINDOW | {"logit_scale": 0.5},
    "cohere_compass_text": BY_TYPE | {"rope_parameters": {"sliding_attention": MROPE, "full_attention": None}},
    "ctrl": {"dff": 99},
    "cwm": WINDOW | {"head_dim": 20, "mlp_bias": True},
    "ernie4_5": {"head_dim": 20, "use_bias": True},
    "exaone": BIASES,
    "exaone4": WINDOW,
    "glm": {"head_dim": 20},
    "glm4": {"head_dim": 20},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "num_layers": 2, "window_size": 9},
    "gpt_neox_japanese": {"rotary_pct": 0.5, "rotary_emb_base": 500, "intermediate_multiple_size": 3},
    "gptj": GPTJ,
    "granite": BIASES | MULTIPLIERS,
    "helium": BIASES | {"head_dim": 12},
    "hunyuan_v1_dense": {"head_dim": 20, "rope_parameters": {"rope_type": "dynamic", "alpha": 50.0, "factor": 1.0}},
    "hyperclovax": MULTIPLIERS,
    "internlm3": {"head_dim": 20, "qkv_bias": True, "bias": True},
    "iquestcoder": {"head_dim": 20},
    "jais2": {},
    "ministral": {"head_dim": 20, "sliding_window": 9, "layer_types": ["full_attention", "sliding_attention"]},
    "modernbert-decoder": MODERNBERT | BIASES | {"norm_bias": True, "classifier_bias": True},
    "mpt": {"attn_config": {"clip_qkv": 2.0, "softmax_scale": 0.2}},
    "nanochat": {"final_logit_softcapping": 4.0},
    "nemotron": BIASES,
    "olmo": {"clip_qkv": 2.0},
    "olmo2": {"attention_bias": True},
    "olmo3": WINDOW | {"rope_scaling": YARN},
    "openai-gpt": {},
    "persimmon": {},
    "phi": {"qk_layernorm": True},
    "seed_oss": {"head_dim": 20},
    "stablelm": {"hidden_size": 96, "use_qkv_bias": True},
    "stablelm parallel": {"hidden_size": 96, "use_parallel_residual": True, "qk_layernorm": True},
    "starcoder2": {"sliding_window": 9},
    "vaultgemma": tiny.SIZES["gemma2"] | {"final_logit_softcapping": 4.0},
    "xglm": {"ffn_dim": 99},
}
SPLIT_IN_A_NEW_WAY = {"codegen", "cohere", "granite", "olmo2", "phi", "stablelm parallel"}


def save(folder, case, **settings):
    return tiny.model(folder, case.split()[0], **CASES[case] | settings)


@pytest.mark.parametrize("case", CASES)
def test_a_family_gives_transformers_tokens(tmp_path, case):
    assert_agrees(save(tmp_path, case), shards=(2,) if case in SPLIT_IN_A_NEW_WAY else ())


# For each: settings, and then the same as the published config.json spells them.
NEW_KEYS = ["rope_parameters", "layer_types", "attention_layers"]
OLDER = {
    "cohere2": ({"sliding_window_pattern": 2}, {"sliding_window_pattern": 2}),
    "exaone4": ({"sliding_window_pattern": 2}, {}),
    "gpt_neo": ({}, {}),
    "hunyuan_v1_dense": ({}, {"rope_theta": 1e4, "rope_scaling": {"type": "dynamic", "alpha": 50.0, "factor": 1.0}}),
    "modernbert-decoder": ({}, {"global_rope_theta": 900.0, "local_rope_theta": 70.0, "global_attn_every_n_layers": 2}),
    "olmo3": ({}, {"rope_theta": 5e5, "rope_scaling": YARN}),
}


@pytest.mark.parametrize("case", OLDER)
def test_an_older_config_reads_as_the_one_that_transformers_makes_of_it(tmp_path, case):
    settings, older = OLDER[case]
    checkpoint = save(tmp_path, case, **settings)

    def read():
        return FAMILIES[case].read(with_defaults(Config.read(tmp_path / "config.json"), case))

    checkpoint.edit(drop=NEW_KEYS, **older)
    from_older = read()
    transformers.AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path)
    assert set(NEW_KEYS) & set(json.loads((tmp_path / "config.json").read_text()))
    assert from_older == read()


@pytest.mark.parametrize("case", ["hyperclovax", "xglm"])
def test_scaled_branches_and_sinusoids_have_the_same_bits_under_any_load(tmp_path, monkeypatch, case):
    assert_same_bits(save(tmp_path, case).folder, monkeypatch)


def test_an_adapter_has_transformers_names_and_its_base_the_published_ones(tmp_path):
    assert_agrees(adapt(save(tmp_path / "base", "exaone"), tmp_path / "adapter"), shards=())


def test_an_adapter_resizes_the_head_s_bias(tmp_path):
    adapter = adapt(tiny.model(tmp_path / "base", "phi"), tmp_path / "adapter", vocabulary=340, bias="all")
    assert_agrees(adapter)


def test_an_activation_that_the_kernels_lack_goes_to_the_fallback(tmp_path):
    checkpoint = save(tmp_path, "granite", hidden_act="mish")
    engine = LocalEngine(tmp_path)
    assert isinstance(engine.rank.model, FallbackModel)
    assert_agree(engine.generate(PROMPTS, **FIELDS), expected_of(checkpoint.model))
    with pytest.raises(LoadError, match="as transformers runs it because of hidden_act mish"):
        LocalEngine(tmp_path, num_shard=2)


@pytest.mark.parametrize(
    ("model_type", "values", "message"),
    [
        ("mpt", {"attn_config": {"alibi_bias_max": 16}}, "alibi_bias_max of 8"),
        ("mpt", {"attn_config": {"prefix_lm": True}}, "prefix_lm is set"),
        ("mpt", {"attn_config": {"sliding_window_size": 64}}, "sliding_window_size is not supported"),
        ("mpt", {"norm_type": "rmsnorm"}, "norm_type rmsnorm is not supported"),
        ("iquestcoder", {"clip_qkv": 8.0}, "clip_qkv is set"),
        ("codegen", {"n_head": 2}, "2 heads do not make 4 equal groups"),
        ("gptj", {"rotary_dim": 7}, "cannot turn 7"),
        ("gpt_neo", {"num_layers": 3}, "global or local for each of 3 layers"),
        ("granite", {"is_causal": False}, "is_causal is false"),
        ("xglm", {"pad_token_id": 5}, "pad_token_id below 2"),
    ],
)
def test_a_setting_that_cannot_be_served_is_refused_by_name(tmp_path, model_type, values, message):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, **values}))
    with pytest.raises(LoadError, match=message):
        FAMILIES[model_type].read(with_defaults(Config.read(tmp_path / "config.json"), model_type))
