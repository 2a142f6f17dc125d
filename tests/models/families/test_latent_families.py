"""Families with latent attention, against transformers."""

import json

import pytest

from tests.support import quantized, tiny
from tests.support.adapters import adapt
from tests.support.engine import FIELDS, PROMPTS, LocalEngine, assert_agree, expected_of
from tests.support.native import assert_agrees, assert_keeps_every_promise
from tests.support.wrappers import rewritten, wrapper
from trireme import LoadError
from trireme.checkpoint.quantized.rounding import quantize
from trireme.checkpoint.quantized.settings import INT4, INT8
from trireme.config.options import ModelOptions
from trireme.preflight.check import check
from trireme.preflight.setup import prepare

ATTENTION = {"num_key_value_heads": 6, "q_lora_rank": 22, "kv_lora_rank": 19}
ATTENTION |= {"qk_nope_head_dim": 10, "qk_rope_head_dim": 8, "v_head_dim": 13}
MOE = ATTENTION | {"n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 37}
GROUPED = MOE | {"n_group": 3, "topk_group": 2, "first_k_dense_replace": 1}
# With few heads, many keys would score exactly 0, and transformers breaks such ties in no fixed way.
INDEXED = GROUPED | {"index_topk": 9, "index_n_heads": 24, "index_head_dim": 12}
V2 = GROUPED | {"kv_lora_rank": 18}  # transformers views its rope keys as complex numbers, which need an even offset.
YARN = {"factor": 8.0, "original_max_position_embeddings": 32, "mscale": 0.8, "mscale_all_dim": 1.3}

LONG_FACTORS = {"short_factor": [1.0, 1.5, 2.0, 3.0], "long_factor": [1.0, 1.5, 2.0, 3.0]}
LONGROPE = {"rope_parameters": {"rope_type": "longrope", "original_max_position_embeddings": 256} | LONG_FACTORS}


def yarn(**more):
    return {"rope_parameters": {"rope_type": "yarn", "rope_theta": 500.0} | YARN | more}


def as_published(checkpoint, rope_type="yarn", drop=(), **keys):
    """The older spellings, a pointer to remote code that is not there, and a layer that drafts tokens."""

    def add_draft_layer(tensors):
        last = {name: tensor for name, tensor in tensors.items() if ".layers.1." in name}
        draft = {name.replace(".layers.1.", ".layers.2."): tensor for name, tensor in last.items()}
        return tensors | draft | {"model.layers.2.shared_head.head.weight": tensors["lm_head.weight"]}

    return checkpoint.resave(add_draft_layer).edit(
        drop=["rope_parameters", "rope_interleave", "head_dim", "qk_head_dim", "mlp_layer_types", "layer_types", *drop],
        auto_map={"AutoConfig": "configuration_deepseek.Config", "AutoModelForCausalLM": "modeling_deepseek.Model"},
        rope_theta=500,
        rope_scaling={"type": rope_type} | YARN,
        num_nextn_predict_layers=1,
        **keys,
    )


NAMED = {
    "deepseek_v3": ("deepseek_v3", GROUPED | yarn()),
    "one query projection": ("deepseek_v3", GROUPED | {"q_lora_rank": None, "rope_interleave": False}),
    "deepseek_v32": ("deepseek_v32", INDEXED | yarn() | {"attention_bias": True}),
    "a shared indexer": ("glm_moe_dsa", INDEXED | {"num_hidden_layers": 4, "index_topk_pattern": "FSFS"}),
}
OTHERS = [
    ("deepseek_v2", V2 | yarn() | {"topk_method": "group_limited_greedy", "routed_scaling_factor": 3.0}),
    ("deepseek_v2", V2 | {"q_lora_rank": None, "mlp_bias": True, "norm_topk_prob": True}),
    ("glm4_moe_lite", MOE | {"mlp_layer_types": ["sparse", "dense"], "rope_interleave": False}),
    ("youtu", ATTENTION),
    ("minicpm3", ATTENTION | {"v_head_dim": None, "scale_emb": 3, "dim_model_base": 50, "mlp_bias": True} | LONGROPE),
    ("axk1", MOE | {"n_group": 3, "topk_group": 2}),
    ("axk2", INDEXED | {"n_group": None, "topk_group": None, "gated_norm_rank": 5}),
    (
        "longcat_flash",
        MOE | {"num_hidden_layers": 4, "head_dim": 8, "zero_expert_num": 3, "routed_scaling_factor": 4.0},
    ),
]


@pytest.mark.parametrize("name", NAMED)
def test_every_promise(tmp_path, monkeypatch, name):
    family, settings = NAMED[name]
    assert_keeps_every_promise(tiny.model(tmp_path, family, **settings), monkeypatch)


@pytest.mark.parametrize(("family", "settings"), OTHERS)
def test_other_families(tmp_path, family, settings):
    checkpoint = tiny.model(tmp_path, family, **settings)
    expected = assert_agrees(checkpoint)
    # As transformers names the tensors in memory, and on the reference kernels.
    reference = LocalEngine(checkpoint.resave().folder, kernels="reference")
    assert_agree(reference.generate(PROMPTS, **FIELDS), expected)


def test_mistral_small_4_in_its_wrapper(tmp_path):
    assert_agrees(wrapper(tmp_path, "mistral3", "mistral4", **GROUPED | yarn(llama_4_scaling_beta=0.4)))


def test_kimi_k25_as_it_is_saved_and_as_it_is_published(tmp_path):
    checkpoint = wrapper(tmp_path, "kimi_k25", own={"tie_word_embeddings": False}, **GROUPED | yarn())
    assert_agrees(checkpoint, shards=())
    rewritten(checkpoint, lambda saved: {name.replace("model.blocks", "model.layers"): saved[name] for name in saved})
    text = json.loads((tmp_path / "config.json").read_text())["text_config"]
    assert_agrees(checkpoint.edit(text_config=text | {"model_type": "kimi_k2"}))


@pytest.mark.parametrize(
    ("family", "settings", "keys"),
    [
        ("deepseek_v3", GROUPED, {"model_type": "kimi_k2", "scoring_func": "sigmoid", "topk_method": "noaux_tc"}),
        ("deepseek_v32", INDEXED, {}),
        (
            "sarvam_mla",
            GROUPED,
            {"rope_type": "deepseek_yarn", "num_experts": 6, "drop": ["n_routed_experts"]},
        ),
    ],
)
def test_configs_as_they_are_published(tmp_path, family, settings, keys):
    assert_agrees(as_published(tiny.model(tmp_path, family, **settings | yarn()), **keys), shards=())


def report(folder, **flags):
    return check(prepare(ModelOptions.parse({"model_id": folder, **flags})))


@pytest.mark.parametrize("shards", [1, 3])
def test_check_counts_the_whole_latent_on_each_shard(tmp_path, shards):
    tiny.model(tmp_path, "glm_moe_dsa", **INDEXED, index_topk_pattern="FS")
    flags = {"num_shard": shards, "dtype": "bfloat16", "max_total_tokens": 128}
    latent, rope_key, index_key = 19, 8, 12
    assert report(tmp_path, **flags).memory.cache_for_one_request == 128 * (2 * (latent + rope_key) + index_key) * 2


def test_check_counts_each_weight_once(tmp_path):
    model = tiny.model(tmp_path, "deepseek_v32", **INDEXED).model
    assert report(tmp_path).memory.weights == pytest.approx(4 * model.num_parameters(), rel=0.001)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"indexer_types": ["shared", "full"]}, "first layer has no earlier indexer"),
        ({"indexer_types": None, "index_topk_pattern": "FX"}, "index_topk_pattern must say full or shared"),
        ({"mlp_layer_types": ["dense"]}, "mlp_layer_types must say dense or sparse for each of 2 layers"),
        ({"index_head_dim": 6}, "cannot turn 8 of the indexer's 6 dimensions"),
        ({"v_head_dim": 12}, r"kv_b_proj.weight in .* has shape \[138, 19\], but config.json calls for \[132, 19\]"),
    ],
)
def test_broken_configs_are_refused(tmp_path, keys, message):
    tiny.model(tmp_path, "glm_moe_dsa", **INDEXED).edit(**keys)
    with pytest.raises(LoadError, match=message):
        report(tmp_path)


ATTENTION_MODULES = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]
NO_EXPERTS = INDEXED | {"first_k_dense_replace": 2}


def test_adapters_on_every_projection_share_a_batch(tmp_path):
    base = tiny.model(tmp_path / "base", "deepseek_v3", **GROUPED)
    a = adapt(base, tmp_path / "a", target_modules=ATTENTION_MODULES)
    b = adapt(base, tmp_path / "b", target_modules=["kv_b_proj"], use_dora=True, seed=1)
    engine = LocalEngine(base.folder, num_shard=2, lora_adapters=f"a={a.folder},b={b.folder}")
    models = {"a": a.model, "b": b.model, "": base.model}
    each = [{"adapter_id": id} for _ in PROMPTS for id in models]
    together = engine.generate([prompt for prompt in PROMPTS for _ in models], each=each, **FIELDS)
    for number, model in enumerate(models.values()):
        assert_agree(together[number::3], expected_of(model))


def test_a_lora_s_bias_on_kv_b_proj_is_refused(tmp_path):
    base = tiny.model(tmp_path / "base", "deepseek_v3", **GROUPED)
    adapter = adapt(base, tmp_path / "adapter", target_modules=["kv_b_proj"], lora_bias=True)
    with pytest.raises(LoadError, match="kv_b_proj cannot take"):
        report(adapter.folder)


def test_kv_b_proj_stored_in_act_order_gptq(tmp_path):
    sizes = {"hidden_size": 96, "intermediate_size": 96, "q_lora_rank": 32, "kv_lora_rank": 64, "qk_rope_head_dim": 32}
    sizes |= {"qk_nope_head_dim": 16, "v_head_dim": 16}
    checkpoint = quantized.smaller(tiny.model(tmp_path, "deepseek_v3", **NO_EXPERTS | sizes))
    assert_agrees(quantized.gptq(checkpoint, group_size=32, desc_act=True))


def test_quantizing_while_loading_spares_kv_b_proj_and_the_indexer_s_head_weights(tmp_path):
    checkpoint = tiny.model(tmp_path, "deepseek_v32", **NO_EXPERTS)
    model = checkpoint.model
    weights = [
        (weight, INT4) for _, _, weight in quantized.projections(model, ("lm_head", "kv_b_proj", "weights_proj"))
    ]
    weights += [(table.weight.data, INT8) for table in (model.get_input_embeddings(), model.lm_head)]
    for weight, scheme in weights:
        weight.copy_(quantize(weight, range(len(weight)), range(weight.shape[1]), scheme).dequantized())
    assert_agrees(checkpoint, quantize="int4")


def test_block_fp8_as_deepseek_publishes_it(tmp_path):
    """Blocks straddle the heads of kv_b_proj and the shards' borders."""
    checkpoint = quantized.smaller(tiny.model(tmp_path, "deepseek_v32", **INDEXED))
    assert_agrees(quantized.by_expert(checkpoint, quantized.float8, block=[32, 32], scale_fmt="ue8m0"), shards=(3,))
