"""Quantized checkpoints of mixtures of experts, against transformers running the same weights dequantized."""

import pytest
import torch

from tests.support import tiny
from tests.support.native import assert_agrees, assert_same_bits
from tests.support.quantized import (
    NVFP4,
    awq,
    by_expert,
    compressed,
    float8,
    float8_stacks,
    gptq,
    mxfp4,
    smaller,
    to_float8,
)
from tests.support.wrappers import rewritten

# Two and three shards cut the experts' groups and blocks in the middle.
SIZES = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "num_hidden_layers": 1}
QWEN = SIZES | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
STORED = {
    "gptq": (gptq, {"group_size": 32}),
    "gptq, with another act-order for the gate than for up": (gptq, {"group_size": 32, "desc_act": True}),
    "awq": (awq, {}),
    "compressed, with the routers": (compressed, {"num_bits": 4, "group_size": 32, "with_routers": True}),
    "nvfp4": (compressed, NVFP4),
    "fp8 in partial blocks": (float8, {"block": [48, 48]}),
}


@pytest.mark.parametrize("form", STORED)
def test_a_matrix_for_each_expert(tmp_path, form):
    write, settings = STORED[form]
    assert_agrees(by_expert(smaller(tiny.model(tmp_path, "qwen3_moe", **QWEN)), write, **settings), shards=(3,))


@pytest.mark.parametrize(("transposed", "size"), [(False, 32), (True, 32), (True, 64)])
def test_fp8_stacks_of_which_one_is_square(tmp_path, transposed, size):
    checkpoint = tiny.model(tmp_path, "qwen3_moe", **QWEN | {"moe_intermediate_size": size})
    assert_agrees(float8_stacks(checkpoint, [24, 40], transposed), shards=(2,) if size == 64 else ())


def test_llama4_with_fbgemm_s_scales_for_each_output(tmp_path):
    """They are a row for the gate and up projections, but a column for the down projection, which is square here."""

    def change(tensors):
        for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
            codes, scales, dequantized = to_float8(tensors[name], [tensors[name].shape[1], 1])
            tensors[name].copy_(dequantized)
            tensors |= {name: codes, f"{name}_scale": scales.mT.contiguous() if "down" in name else scales}
        return tensors

    checkpoint = tiny.model(tmp_path, "llama4_text", intermediate_size=72)
    assert_agrees(checkpoint.resave(change).edit(quantization_config={"quant_method": "fbgemm_fp8"}), shards=())


def test_llama4_with_modelopt_s_one_scale_for_a_stack(tmp_path):
    def change(tensors):
        for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
            scale = tensors[name].abs().max() / 448
            codes = (tensors[name] / scale).to(torch.float8_e4m3fn)
            tensors[name].copy_(codes.float() * scale)
            tensors |= {name: codes, f"{name}_weight_scale": scale, f"{name}_input_scale": torch.tensor(1.0)}
        return tensors

    assert_agrees(tiny.model(tmp_path, "llama4_text").resave(change), shards=())


def test_compressed_integers_in_stacks(tmp_path):
    def stacked(tensors):
        prefix = "model.layers.0.mlp.experts"
        for stack, projections in {"gate_up": ("gate", "up"), "down": ("down",)}.items():
            for member in ("packed", "scale", "shape"):
                names = [f"{prefix}.{n}.{each}_proj.weight_{member}" for n in range(3) for each in projections]
                joined = torch.cat([tensors.pop(name) for name in names])
                tensors[f"{prefix}.{stack}_proj_{member}"] = joined.unflatten(0, (3, -1))
        return tensors

    checkpoint = by_expert(smaller(tiny.model(tmp_path, "qwen3_moe", **QWEN)), compressed, num_bits=4, group_size=32)
    assert_agrees(rewritten(checkpoint, stacked), shards=(3,))


def test_deepseek_in_fp8_with_its_latent_projections(tmp_path):
    settings = {"num_key_value_heads": 6, "q_lora_rank": 22, "kv_lora_rank": 19, "first_k_dense_replace": 1}
    settings |= {"qk_nope_head_dim": 10, "qk_rope_head_dim": 8, "v_head_dim": 13, "moe_intermediate_size": 37}
    settings |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1}
    checkpoint = tiny.model(tmp_path, "deepseek_v3", **settings)
    assert_agrees(by_expert(checkpoint, float8, block=[32, 32], scale_fmt="ue8m0"), shards=())


def test_gpt_oss_in_mxfp4(tmp_path, monkeypatch):
    settings = SIZES | {"num_attention_heads": 6, "num_key_value_heads": 3, "intermediate_size": 64}
    checkpoint = mxfp4(tiny.model(tmp_path, "gpt_oss", **settings, num_local_experts=3, num_experts_per_tok=2))
    assert_agrees(checkpoint, shards=(2, 3))
    assert_same_bits(tmp_path, monkeypatch)
