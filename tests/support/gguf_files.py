"""Writes a tiny checkpoint as llama.cpp's converter and quantizer would, with the gguf library's names and types."""

import json
import re

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from gguf import TokenType
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tests.support import tiny

# Where a block has its float16 scales, for the types that the gguf library cannot quantize to, and a fitting scale.
HALVES = {
    "Q2_K": ((80, 82), 5e-3),
    "Q3_K": ((108,), 3e-3),
    "Q4_K": ((0, 2), 3e-4),
    "Q5_K": ((0, 2), 2e-4),
    "Q6_K": ((208,), 1e-4),
    "IQ4_NL": ((0,), 2e-3),
    "IQ4_XS": ((0,), 1e-4),
}
EXPERT_COUNTS = ("n_routed_experts", "num_local_experts", "num_experts")
INTERLEAVED = ("llama", "mistral3", "smollm3")


def quantized(weights, kind, seed=0):
    """The bytes of these weights. For a type in HALVES they are random blocks of the same shape."""
    if kind not in HALVES:
        return gguf.quantize(weights, Type[kind])
    generator = np.random.default_rng(seed)
    size, nbytes = gguf.GGML_QUANT_SIZES[Type[kind]]
    blocks = generator.integers(256, size=(weights.size // size, nbytes), dtype=np.uint8)
    places, scale = HALVES[kind]
    for place in places:
        halves = generator.normal(scale=scale, size=(len(blocks), 1)).astype(np.float16)
        blocks[:, place : place + 2] = halves.view(np.uint8)
    return blocks.reshape(*weights.shape[:-1], -1)


def write(path, architecture, metadata, tensors=(), **splitting):
    """`tensors` has (name, array, type). Returns the first file."""
    writer = gguf.GGUFWriter(path, architecture, **splitting)
    for key, value in metadata.items():
        if value is not None:
            kind = gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key.format(arch=architecture), value, kind)
    for name, array, kind in tensors:
        writer.add_tensor(name, array, raw_dtype=Type[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def byte_level_metadata(tokenizer, pre="gpt-2"):
    """Of a tokenizer of transformers'."""
    pipeline = json.loads(tokenizer.backend_tokenizer.to_str())
    added = {token["id"]: token["special"] for token in pipeline["added_tokens"]}
    kinds = {True: TokenType.CONTROL, False: TokenType.USER_DEFINED, None: TokenType.NORMAL}
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": tokenizer.convert_ids_to_tokens(range(len(tokenizer))),
        "tokenizer.ggml.token_type": [int(kinds[added.get(id)]) for id in range(len(tokenizer))],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in pipeline["model"]["merges"]],
        "tokenizer.ggml.bos_token_id": tokenizer.bos_token_id,
        "tokenizer.ggml.eos_token_id": tokenizer.eos_token_id,
        "tokenizer.chat_template": tokenizer.chat_template,
    }


def convert(model, path, architecture="llama", types="F32", metadata=(), change=list, **splitting):
    """Writes the model, and gives it the weights that the file has. Returns the first file.

    `types` is the type of every matrix, or gives one for a tensor's name. `change` edits the list of tensors.
    """
    config = model.config
    number = next(number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    tensors = _rope_factors(model)
    for seed, (name, weight) in enumerate(_parameters(model)):
        if scale := re.fullmatch(r"model\.layers\.(\d+)\.router\.(\w*scale)", name):
            name = f"blk.{scale[1]}.{'ffn_gate_inp' if scale[2] == 'scale' else 'ffn_down_exps'}.scale"
        else:
            name = names.get_name(name, try_suffixes=(".weight", ".bias"))
        order = _row_order(name, len(weight), config) if architecture in INTERLEAVED else slice(None)
        values = weight[order].contiguous().numpy()
        if weight.dim() == 1 or "ffn_gate_inp" in name or name.endswith(".bias"):
            tensors.append((name, values + (architecture in ("gemma", "gemma2", "gemma3") and "norm" in name), "F32"))
            continue
        kind = types(name) if callable(types) else types
        stored = quantized(values, kind, seed)
        weight[order] = torch.tensor(gguf.dequantize(stored, Type[kind]))
        tensors.append((name, stored, kind))
    metadata = _metadata(config) | byte_level_metadata(tiny.byte_level_tokenizer()) | dict(metadata)
    return write(path, architecture, metadata, change(tensors), **splitting)


def _parameters(model):
    """Views of them all, cut and turned as the file has them, under names that the gguf library knows."""
    config = model.config
    is_gpt_oss = config.model_type == "gpt_oss"
    for name, weight in model.state_dict().items():
        if name == "lm_head.weight" and config.tie_word_embeddings:
            continue
        if config.model_type in ("gpt_oss", "llama4_text") and re.search(r"experts\.\w+_proj$", name):
            weight = weight.mT
        name = re.sub(r"(experts\.\w+_proj|sinks|layer_scalar)$", r"\1.weight", name)
        name = re.sub(r"(_proj|e_score_correction)_bias$", r"\1.bias", name)
        if config.model_type == "minimax_m2":
            name = name.replace("mlp.e_score", "block_sparse_moe.e_score")
        if "experts.gate_up_proj" in name and config.model_type != "gemma4_text":
            gate, up = (weight[:, 0::2], weight[:, 1::2]) if is_gpt_oss else weight.chunk(2, dim=1)
            yield name.replace("gate_up", "gate"), gate
            yield name.replace("gate_up", "up"), up
        elif "kv_b_proj" in name:
            by_head = weight.unflatten(0, (config.num_attention_heads, -1))
            yield name.replace("kv_b", "k_b"), by_head[:, : config.qk_nope_head_dim].mT
            yield name.replace("kv_b", "v_b"), by_head[:, config.qk_nope_head_dim :]
        else:
            yield name, weight[0] if "shared_expert_gate" in name else weight


def _row_order(name, rows, config):
    """llama.cpp rotates adjacent rows of a head, where transformers rotates row i with row i + size / 2."""
    if not re.search(r"attn_[qk]\.", name):
        return slice(None)
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return [head + pair + half for head in range(0, rows, size) for pair in range(size // 2) for half in (0, size // 2)]


def _rope_factors(model):
    rope = model.config.rope_parameters
    if rope.get("rope_type") == "longrope":
        return [(f"rope_factors_{key}.weight", np.float32(rope[f"{key}_factor"]), "F32") for key in ("long", "short")]
    if (full := rope.get("full_attention", {})).get("rope_type") == "proportional":
        pairs = model.model.layers[-1].self_attn.head_dim // 2
        turns = np.arange(pairs) < pairs * full["partial_rotary_factor"]
        return [("rope_freqs.weight", np.float32(np.where(turns, 1, 1e30)), "F32")]
    if rope.get("rope_type") != "llama3":
        return []
    scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](model.config)
    plain = rope["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled))
    return [("rope_freqs.weight", (plain / scaled).numpy(), "F32")]


def _metadata(config):
    values = config.to_dict()
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    head_dim = values.get("head_dim") or config.hidden_size // config.num_attention_heads
    kind = rope["rope_type"]
    keys = gguf.Keys
    return {
        keys.LLM.BLOCK_COUNT: config.num_hidden_layers,
        keys.LLM.CONTEXT_LENGTH: config.max_position_embeddings,
        keys.LLM.EMBEDDING_LENGTH: config.hidden_size,
        keys.LLM.FEED_FORWARD_LENGTH: values.get("intermediate_size_mlp", config.intermediate_size),
        keys.LLM.INTERLEAVE_MOE_LAYER_STEP: values.get("interleave_moe_layer_step"),
        keys.LLM.EXPERT_COUNT: next(filter(None, map(values.get, EXPERT_COUNTS)), None),
        keys.LLM.EXPERT_USED_COUNT: values.get("num_experts_per_tok") or values.get("top_k_experts"),
        keys.LLM.EXPERT_FEED_FORWARD_LENGTH: values.get("moe_intermediate_size", config.intermediate_size),
        keys.LLM.EXPERT_SHARED_FEED_FORWARD_LENGTH: values.get("shared_expert_intermediate_size"),
        keys.LLM.EXPERT_SHARED_COUNT: values.get("n_shared_experts"),
        keys.LLM.LEADING_DENSE_BLOCK_COUNT: values.get("first_k_dense_replace"),
        keys.LLM.EXPERT_WEIGHTS_SCALE: values.get("routed_scaling_factor"),
        keys.LLM.EXPERT_WEIGHTS_NORM: values.get("norm_topk_prob"),
        keys.LLM.EXPERT_GROUP_COUNT: values.get("n_group"),
        keys.LLM.EXPERT_GROUP_USED_COUNT: values.get("topk_group"),
        keys.LLM.ATTN_LOGIT_SOFTCAPPING: values.get("attn_logit_softcapping"),
        keys.LLM.FINAL_LOGIT_SOFTCAPPING: values.get("final_logit_softcapping"),
        keys.Attention.HEAD_COUNT: config.num_attention_heads,
        keys.Attention.HEAD_COUNT_KV: values["num_key_value_heads"],
        keys.Attention.KEY_LENGTH: values.get("head_dim"),
        keys.Attention.LAYERNORM_RMS_EPS: config.rms_norm_eps,
        keys.Attention.SLIDING_WINDOW: values.get("sliding_window"),
        keys.Rope.DIMENSION_COUNT: int(head_dim * rope.get("partial_rotary_factor", 1)),
        keys.Rope.FREQ_BASE: float(rope["rope_theta"]),
        keys.Rope.SCALING_TYPE: kind if kind in ("linear", "yarn") else None,
        keys.Rope.SCALING_FACTOR: rope["factor"] if kind in ("linear", "yarn") else None,
        keys.Rope.SCALING_ORIG_CTX_LEN: rope.get("original_max_position_embeddings") if kind != "llama3" else None,
        keys.Rope.SCALING_ATTN_FACTOR: ROPE_INIT_FUNCTIONS[kind](config)[1] if kind == "longrope" else None,
        keys.Rope.SCALING_YARN_LOG_MUL: rope.get("mscale_all_dim"),
        keys.Attention.TEMPERATURE_SCALE: rope.get("llama_4_scaling_beta"),
    } | (_latent_metadata(config) if "kv_lora_rank" in values else {})


def _latent_metadata(config):
    """The file describes the cache: one head, as wide as the latent."""
    keys = gguf.Keys
    return {
        keys.Attention.HEAD_COUNT_KV: 1,
        keys.Attention.Q_LORA_RANK: config.q_lora_rank,
        keys.Attention.KV_LORA_RANK: config.kv_lora_rank,
        keys.Attention.KEY_LENGTH: config.kv_lora_rank + config.qk_rope_head_dim,
        keys.Attention.VALUE_LENGTH: config.kv_lora_rank,
        keys.Attention.KEY_LENGTH_MLA: config.qk_nope_head_dim + config.qk_rope_head_dim,
        keys.Attention.VALUE_LENGTH_MLA: config.v_head_dim,
        keys.Rope.DIMENSION_COUNT: config.qk_rope_head_dim,
        keys.Rope.SCALING_YARN_LOG_MUL: 0.1 * config.rope_parameters.get("mscale_all_dim", 0) or None,
    }
