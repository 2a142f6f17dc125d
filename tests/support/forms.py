"""Checkpoints in the forms that people really have. Each function saves one; its `.model` is the oracle."""

import json
import shutil

import torch
import transformers

from tests.support import tiny

REMOTE = {"auto_map": {"AutoConfig": "configuration_RW.RWConfig", "AutoModelForCausalLM": "modelling_RW.RWForCausalLM"}}
T5_COPIES = ("shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight", "lm_head.weight")
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.1, 1.2], "long_factor": [2.0, 3.0, 4.0]}


def family(name, **settings):
    return lambda folder: tiny.model(folder, name, **settings)


def resaved(name, settings=None, **how):
    return lambda folder: tiny.model(folder, name, **settings or {}).resave(**how)


def t5_with_only(kept):
    return resaved("t5", drop=set(T5_COPIES) - {kept})


def flan(folder, **config):
    checkpoint = tiny.model(folder, "t5", feed_forward_proj="gated-gelu", tie_word_embeddings=False)
    checkpoint.model.lm_head.weight = torch.nn.Parameter(torch.randn_like(checkpoint.model.shared.weight) * 0.2)
    checkpoint.resave(drop=T5_COPIES[1:3])
    old = {"tie_word_embeddings": False, "drop": ["scale_decoder_outputs", "dense_act_fn", "is_gated_act"]}
    return checkpoint.edit(**config or old)


def t5_from_fsdp(folder):
    garbage = {name: torch.randn(7) for name in T5_COPIES[1:3]}
    return flan(folder).resave(lambda tensors: tensors | garbage, form="pytorch_model.bin")


def old_bloom(folder):
    checkpoint = tiny.model(folder, "bloom").resave(drop=["lm_head.weight"], prefix=("transformer.", ""))
    return checkpoint.edit(drop=["hidden_size", "n_head"], n_embed=72, num_attention_heads=6)


def legacy_falcon(folder, model_type, keys, **settings):
    """With code that must not run."""
    checkpoint = tiny.model(folder, "falcon", **settings)
    config = checkpoint.model.config
    sizes = {"hidden_size": config.hidden_size, "n_head": config.num_attention_heads, "n_layer": 2}
    flags = {name: getattr(config, name) for name in ("alibi", "bias", "parallel_attn", "vocab_size")}
    (folder / "config.json").write_text(json.dumps({"model_type": model_type, **REMOTE, **sizes, **flags, **keys}))
    for file in ("configuration_RW.py", "modelling_RW.py"):
        (folder / file).write_text("raise SystemExit('the checkpoint ran code')")
    return checkpoint.resave(form="pytorch_model.bin.index.json")


def falcon_40b(folder):
    sizes = {"hidden_size": 512, "num_attention_heads": 128, "num_kv_heads": 8}
    return shrink(legacy_falcon(folder, "RefinedWeb", {"n_head_kv": 8}, new_decoder_architecture=True, **sizes))


def shrink(checkpoint):
    """Wide matrices need smaller entries, or rounding is amplified past any tolerance."""
    for parameter in checkpoint.model.parameters():
        parameter.data *= 0.3 if parameter.dim() == 2 else 1
    return checkpoint.resave(form="pytorch_model.bin.index.json")


def original_mamba(folder):
    checkpoint = tiny.model(folder, "mamba", vocab_size=336)
    checkpoint.model.generation_config.suppress_tokens = list(range(tiny.VOCABULARY, 336))  # The padding.
    checkpoint.resave(
        lambda all: {k.replace("embeddings", "embedding"): v for k, v in all.items()}, form="pytorch_model.bin"
    )
    config = {"d_model": 72, "n_layer": 2, "vocab_size": tiny.VOCABULARY, "ssm_cfg": {}, "rms_norm": True}
    config |= {"residual_in_fp32": True, "fused_add_norm": True, "pad_vocab_size_multiple": 8}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").unlink()
    return checkpoint


def old_neox(folder):
    rope = {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5}
    checkpoint = tiny.model(folder, "gpt_neox", rope_parameters=rope)
    buffers = {
        f"gpt_neox.layers.0.attention.{name}": torch.ones(1) for name in ("bias", "masked_bias", "rotary_emb.inv_freq")
    }
    checkpoint.resave(lambda all: {k.replace("lm_head", "embed_out"): v for k, v in all.items()} | buffers)
    return checkpoint.edit(drop=["rope_parameters"], rotary_emb_base=500, rotary_pct=0.5)


def old_gemma3(folder):
    ropes = {"full_attention": {"rope_type": "linear", "factor": 4.0, "rope_theta": 900.0}}
    ropes["sliding_attention"] = {"rope_type": "default", "rope_theta": 50.0}
    checkpoint = tiny.model(folder, "gemma3_text", rope_parameters=ropes)
    old = {"rope_theta": 900, "rope_local_base_freq": 50, "rope_scaling": {"rope_type": "linear", "factor": 4.0}}
    return checkpoint.edit(drop=["rope_parameters", "layer_types"], sliding_window_pattern=2, **old)


def multimodal_gemma3(folder):
    text = tiny.model(folder, "gemma3_text").model.config.to_dict()
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision |= {"image_size": 8, "patch_size": 4}
    return tiny.save(folder, transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4))


def stale_files_beside_an_index(folder):
    checkpoint = tiny.model(folder, "llama").resave(form="model.safetensors.index.json")
    for name in ("model.safetensors", "model-9.safetensors", "pytorch_model.bin"):
        (folder / name).write_bytes(b"stale")
    return checkpoint


def hub_cache(folder, snapshot=False):
    """A models--org--name folder, with its blobs, links and a second snapshot."""
    checkpoint, repo = tiny.model(folder / "made", "llama"), folder / "models--org--name"
    shutil.move(checkpoint.folder, repo / "blobs")
    for name in ("snapshots/aaa", "snapshots/bbb", "refs"):
        (repo / name).mkdir(parents=True)
    (repo / "refs/main").write_text("bbb")
    for blob in (repo / "blobs").iterdir():
        (repo / "snapshots/bbb" / blob.name).symlink_to(f"../../blobs/{blob.name}")
    return tiny.Checkpoint(f"{repo}/snapshots/bbb/" if snapshot else repo, checkpoint.model)


TIED = {"tie_word_embeddings": True}
SLIDING = {"use_sliding_window": True, "sliding_window": 9}
FORMS = {
    "only the embedding of a tied pair": resaved("llama", TIED, drop=["lm_head.weight"]),
    "only the head of a tied pair": resaved("bloom", drop=["transformer.word_embeddings.weight"]),
    "base class's names": resaved("opt", drop=["lm_head.weight"], prefix=("model.", "")),
    "module and _orig_mod": resaved("gpt2", prefix=("", "module._orig_mod.")),
    "base_model.model": resaved("llama", prefix=("", "base_model.model.")),
    "bin": resaved("llama", TIED, form="pytorch_model.bin"),
    "bin from before torch 1.6": resaved("gpt2", form="pytorch_model.bin", _use_new_zipfile_serialization=False),
    "stale files beside an index": stale_files_beside_an_index,
    "hub cache": hub_cache,
    "snapshot with a slash": lambda folder: hub_cache(folder, snapshot=True),
    **{f"t5 with only {name}": t5_with_only(name) for name in T5_COPIES},
    "t5 with few buckets": family("t5", relative_attention_num_buckets=8, relative_attention_max_distance=20),
    "flan": flan,
    "flan from transformers 5": lambda folder: flan(folder, tie_word_embeddings=True, scale_decoder_outputs=False),
    "t5 from FSDP": t5_from_fsdp,
    "bloom": family("bloom", num_attention_heads=4, apply_residual_connection_post_layernorm=True),
    "old bloom": old_bloom,
    "gpt_bigcode": family("gpt_bigcode"),
    "gpt_bigcode without multi_query": family("gpt_bigcode", multi_query=False),
    "falcon": family("falcon"),
    "falcon 11B": family(
        "falcon", new_decoder_architecture=True, num_kv_heads=3, num_ln_in_parallel_attn=1, ffn_hidden_size=99
    ),
    "falcon 7B": lambda f: shrink(
        legacy_falcon(f, "RefinedWebModel", {"multi_query": True}, hidden_size=284, num_attention_heads=71)
    ),
    "falcon 40B": falcon_40b,
    "falcon 40B relabelled": lambda folder: falcon_40b(folder).edit(model_type="falcon"),
    "falcon-rw": lambda f: legacy_falcon(
        f, "RefinedWebModel", {"multi_query": False}, multi_query=False, alibi=True, bias=True, parallel_attn=False
    ),
    "opt-350m": family("opt", word_embed_proj_dim=40, do_layer_norm_before=False),
    "bare opt": family("opt", enable_bias=False, layer_norm_elementwise_affine=False, _remove_final_layer_norm=True),
    "gpt_neox": family("gpt_neox", use_parallel_residual=False, attention_bias=False),
    "old gpt_neox": old_neox,
    "mistral": family("mistral", sliding_window=9),
    "mistral without a window": family("mistral", sliding_window=None),
    "qwen2": family("qwen2", use_sliding_window=True, sliding_window=9, max_window_layers=1),
    "qwen3": family("qwen3", **TIED),
    "phi3": family("phi3", sliding_window=9),
    "phi3 longrope": family(
        "phi3", rope_parameters=LONGROPE, partial_rotary_factor=0.5, original_max_position_embeddings=32
    ),
    "smollm3": family("smollm3", num_hidden_layers=4),  # The fourth is the first without RoPE.
    "smollm3 with listed layers": family("smollm3", no_rope_layers=[0, 1, 1], sliding_window=9),
    "smollm3 with biases": family("smollm3", attention_bias=True, mlp_bias=True, tie_word_embeddings=False),
    "smollm3 with layer_types": family("smollm3", layer_types=["sliding_attention", "full_attention"], **SLIDING),
    "smollm3 with only an interval": lambda f: tiny.model(f, "smollm3", no_rope_layer_interval=2, **SLIDING).edit(
        drop=["no_rope_layers", "layer_types"]
    ),
    "gemma": lambda folder: tiny.model(folder, "gemma").edit(hidden_act="gelu"),
    "gemma2": family("gemma2", final_logit_softcapping=5.0),
    "gemma3": family("gemma3_text"),
    "old gemma3": old_gemma3,
    "multimodal gemma3": multimodal_gemma3,
    "mamba": family(
        "mamba", use_bias=True, use_conv_bias=False, state_size=5, conv_kernel=3, tie_word_embeddings=False
    ),
    "original mamba": original_mamba,
}
