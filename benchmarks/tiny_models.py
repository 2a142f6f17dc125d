"""Small random checkpoints of any architecture that transformers has, for the survey and the benchmarks."""

import re
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

VOCABULARY = 256
_MOST_PARAMETERS = 40e6
# Whichever of these a config has are set to the value.
_SIZES: dict[Any, str] = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    64: "hidden_size d_model n_embd n_embed embedding_size word_embed_proj_dim emb_dim embed_dim "
    "out_hidden_size hidden_dim projection_dim image_token_embed_dim audio_hidden_size",
    48: "intermediate_size ffn_dim n_inner ffn_hidden_size decoder_ffn_dim encoder_ffn_dim d_ff dff "
    "dense_intermediate_size intermediate_size_mlp",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "base_channels latent_channels",
    16: "head_dim global_head_dim kv_lora_rank q_lora_rank hidden_size_per_layer_input kv_channels qk_head_dim",
    12: "v_head_dim",
    8: "sliding_window window_size attention_chunk_size index_topk qk_rope_head_dim qk_nope_head_dim rotary_dim",
    4: "num_attention_heads num_heads n_head n_heads decoder_attention_heads encoder_attention_heads "
    "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_experts num_local_experts "
    "n_routed_experts moe_num_experts zero_expert_num",
    2: "num_key_value_heads num_experts_per_tok moe_k moe_topk top_k_experts",
    1: "n_group topk_group first_k_dense_replace n_shared_experts",
    512: "max_position_embeddings n_positions max_seq_len",
}
# These are set even if they are None by default.
_NEEDED = {"head_dim", "num_key_value_heads", "moe_intermediate_size", "num_experts_per_tok", "num_experts"}
_NEEDED |= {"n_routed_experts", "n_shared_experts"}
_QWEN4 = {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_compress_ratio": 2}
_QWEN4 |= {"indexer_budget": 8}
_QWEN4_NGRAMS = {"ple_layer_ids": [2], "ngram_vocab_size_base": 50, "split_ngram_parts": 4, "eos_token_id": 1}
_MAMBA_HEADS = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8}
# What no rule below derives.
_PARTICULAR: dict[str, dict[str, Any]] = {
    "bailing_hybrid": {"num_expert_group": 1, "num_experts_per_token": 2, "linear_num_heads": 4, "linear_head_dim": 16},
    "bamba": _MAMBA_HEADS | {"attn_layer_indices": [3]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_theta": 1e4, "mrope_section": [4, 2, 2]}}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 2.0}},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "attention_layers": ["global", "local"] * 2},
    "granitemoehybrid": _MAMBA_HEADS | {"layer_types": ["linear_attention"] * 3 + ["full_attention"]},
    "jamba": {"attn_layer_offset": 3},
    "kimi_linear": {"num_experts_per_token": 2, "linear_num_heads": 4, "linear_head_dim": 16},
    "lfm2_moe": {"layer_types": ["conv"] * 3 + ["full_attention"]},
    "mamba2": {"head_dim": 32, "n_groups": 2},
    "mimo_v2_flash": {"head_dim": 24},  # It rotates a third.
    "mistral4": {"head_dim": 16},
    "qwen4_exp_text": _QWEN4 | _QWEN4_NGRAMS,
    "qwen4_moe_text": _QWEN4 | _QWEN4_NGRAMS,
    "qwen4_text": _QWEN4,
    "zamba2": {"attention_hidden_size": 128, "attention_head_dim": 32, "mamba_headdim": 16, "hybrid_layer_ids": [3]},
}
_SIZE_OF = {key: size for size, keys in _SIZES.items() for key in keys.split()}


def shrink(values: dict[str, Any]) -> dict[str, Any]:
    layers, small = values.get("num_hidden_layers"), {}
    for key, value in values.items():
        if key == "per_layer_config" and isinstance(value, dict):  # The odd kind of layer is the last below.
            value = {3: shrink(next(iter(value.values())))} if value else {}
        elif isinstance(value, dict) and key.endswith("_config"):
            value = _with_mrope_sections(shrink(value)) if key == "text_config" else shrink(value)
        elif key in _SIZE_OF and (type(value) is int or (value is None and key in _NEEDED)):
            value = _SIZE_OF[key]
        elif re.fullmatch(r"(image|video|audio)_token_(id|index)", key):
            value = VOCABULARY  # A random model must not write one: some wrappers embed it as another token.
        elif key.endswith(("_token_id", "_token_index")) and value is not None:
            value = 1
        elif isinstance(value, list) and len(value) == layers:  # A setting for each layer: keep every kind.
            kinds = [kind for number, kind in enumerate(value) if kind not in value[:number]]
            value = [value[0]] * (4 - len(kinds[:4])) + kinds[:4]
        small[key] = value
    if small.get("model_type") == "mimo_v2_flash":  # It rotates a third of a head, which must be even.
        small["head_dim"] = 24
    if "kv_lora_rank" in small:  # Latent attention has a key for each head, and rotates a part of it.
        small |= {"num_key_value_heads": 4, "head_dim": 8}
    small |= _PARTICULAR.get(small.get("model_type", ""), {})
    return small | ({"is_decoder": True} if "is_decoder" in small else {})


def _with_mrope_sections(text: dict[str, Any]) -> dict[str, Any]:
    """A rope of three axes shares out a head's pairs among them. Other ropes ignore the key."""
    rope = text.get("rope_parameters") or {}
    if "rope_theta" not in rope:
        return text
    pairs = int(_SIZE_OF["head_dim"] * rope.get("partial_rotary_factor", 1)) // 2
    return text | {"rope_parameters": rope | {"mrope_section": [pairs // 2, pairs // 4, pairs // 4]}}


def tiny_model(model_type: str) -> Any:
    default = transformers.AutoConfig.for_model(model_type)
    config = type(default).from_dict(shrink(default.to_dict()))
    is_causal_lm = model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    auto: Any = transformers.AutoModelForCausalLM if is_causal_lm else transformers.AutoModelForMultimodalLM
    with torch.device("meta"):
        size = auto.from_config(config).num_parameters()
    if size > _MOST_PARAMETERS:
        raise ValueError(f"it still has {size} parameters")
    torch.manual_seed(0)
    model = auto.from_config(config, attn_implementation="eager", experts_implementation="eager", dtype=torch.float32)
    with torch.no_grad():  # Norms and biases too, or a missing one would go unseen.
        for name, parameter in model.named_parameters():
            parameter.normal_(mean=float(parameter.dim() == 1 and name.endswith("weight")), std=0.15)
        saved = model.state_dict()
        for name, buffer in model.named_buffers():  # Those that are saved start neutral, as a router's bias does.
            is_derived = name.endswith(("slope_rate", "_decay"))  # MiniMax's must agree with each other.
            if name in saved and buffer.is_floating_point() and not is_derived:
                buffer.add_(torch.randn_like(buffer), alpha=0.15)
    return model.eval()


def save_tokenizer(folder: Path, size: int = VOCABULARY) -> None:
    words = Tokenizer(models.WordLevel({str(number): number for number in range(size)}, unk_token="0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
