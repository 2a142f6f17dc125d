"""A key that a config leaves out means what it means to transformers."""

from dataclasses import replace

import pytest
import transformers

from trireme.checkpoint.config import Config
from trireme.models.families.registry import FAMILIES, with_defaults

# Where transformers' defaults alone make no model that could run.
NEEDED = {"deepseek_v2": {"num_experts_per_tok": 6}, "glm4_moe": {"head_dim": 128}}
NEEDED["dots1"] = {"n_routed_experts": 8, "num_experts_per_tok": 2}
NEEDED["cohere_compass_text"] = {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 5e4}}}
NEEDED["qwen4_exp_text"] = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 256}
NEEDED["qwen4_exp_text"] |= {"indexer_budget": 2048, "indexer_compress_ratio": 4}
NEEDED["qwen4_exp"] = {"text_config": NEEDED["qwen4_exp_text"]}
NEEDED["glm4v_moe_text"] = NEEDED["glm4_moe"]
NEEDED |= {wrapper: {"text_config": NEEDED[f"{wrapper}_text"]} for wrapper in ("glm4v_moe", "cohere_compass")}


@pytest.mark.parametrize("model_type", sorted({family.model_type for family in FAMILIES.values()}))
def test_a_config_of_only_a_model_type_reads_as_transformers_writes_it_out(tmp_path, model_type):
    needed = NEEDED.get(model_type, {})
    transformers.AutoConfig.for_model(model_type, **needed).to_json_file(tmp_path / "config.json", use_diff=False)
    whole = with_defaults(Config.read(tmp_path / "config.json"), model_type)
    bare = replace(whole, values={"model_type": model_type} | needed)
    assert FAMILIES[model_type].read(bare) == FAMILIES[model_type].read(whole)


@pytest.mark.parametrize("values", [{}, {"n_embd": 24}, {"hidden_size": 36}, {"n_embd": 24, "hidden_size": 36}])
def test_a_key_with_two_names_reads_under_both(tmp_path, values):
    config = with_defaults(Config(values, tmp_path), "gpt2")
    assert config.size("n_embd") == config.size("hidden_size") == transformers.GPT2Config(**values).n_embd
