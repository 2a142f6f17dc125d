"""Decoders with LayerNorm and a plain MLP."""

from dataclasses import replace
from typing import Any, Literal

from trireme.checkpoint.config import Config
from trireme.layers.rope_config import read_rope
from trireme.models.decoder_spec import DecoderSpec, LayerSpec, Names
from trireme.models.spec import ACTIVATIONS

# The first releases of these families spelt their sizes in many ways.
_HIDDEN = ("n_embed", "hidden_size", "n_embd")
_HEADS = ("num_attention_heads", "n_head")
_LAYERS = ("num_hidden_layers", "n_layer")
_POSITIONS = ("max_position_embeddings", "n_positions")

_GPT2 = Names(
    embedding="wte",
    positions="wpe",
    final_norm="ln_f",
    layer="h.{}.",
    attention_norm="ln_1",
    qkv=("attn.c_attn",),
    attention_output="attn.c_proj",
    mlp_norm="ln_2",
    mlp_input=("mlp.c_fc",),
    mlp_output="mlp.c_proj",
)
_BLOOM = Names(
    embedding="word_embeddings",
    final_norm="ln_f",
    layer="h.{}.",
    attention_norm="input_layernorm",
    qkv=("self_attention.query_key_value",),
    attention_output="self_attention.dense",
    mlp_norm="post_attention_layernorm",
    mlp_input=("mlp.dense_h_to_4h",),
    mlp_output="mlp.dense_4h_to_h",
)


def _base(
    config: Config, names: Names, sizes: tuple[int, int, int, int], bias: bool = True, **given: Any
) -> DecoderSpec:
    """`sizes` are the defaults for the vocabulary, hidden size, heads and layers."""
    vocab_size, hidden, heads, layers = map(config.size, (("vocab_size",), _HIDDEN, _HEADS, _LAYERS), sizes)
    if hidden % heads:
        raise config.error(f"a hidden size of {hidden} does not divide into {heads} heads. Fix the sizes.")
    config.refuse("add_cross_attention")
    context = config.size(_POSITIONS, given.pop("context", 2048))
    values: dict[str, Any] = {
        "family": config.get("model_type", str),
        "mlp_size": config.size(given.pop("mlp_key", "n_inner"), given.pop("mlp_size", 4 * hidden)),
        "layers": (LayerSpec((hidden // heads) ** -0.5),) * layers,
        "firm_context": f"the model's position table has room for {context} tokens" if names.positions else "",
        "tied": config.get("tie_word_embeddings", bool, given.pop("tied", True)),
        "norm_eps": config.get(("layer_norm_epsilon", "layer_norm_eps"), float, 1e-5),
        **dict.fromkeys(("qkv_bias", "output_bias", "mlp_bias"), bias),
        **dict.fromkeys(("heads", "kv_heads", "max_shards"), heads),
    }
    shape: dict[str, Any] = {"vocab_size": vocab_size, "hidden_size": hidden, "head_dim": hidden // heads}
    return DecoderSpec(names=names, context=context, layer_norm=True, **shape | values | given)


def _gpt2_like(config: Config, activation: str, by_layer: bool) -> DecoderSpec:
    function = config.choice("activation_function", ACTIVATIONS, activation)
    spec = _base(config, _GPT2, (50257, 768, 12, 12), context=1024, activation=function)
    scale = spec.head_dim**-0.5 if config.get("scale_attn_weights", bool, True) else 1.0
    return replace(
        spec, layers=tuple(LayerSpec(scale / (n + 1) if by_layer else scale) for n in range(len(spec.layers)))
    )


def gpt2(config: Config) -> DecoderSpec:
    spec = _gpt2_like(config, "gelu_new", config.get("scale_attn_by_inverse_layer_idx", bool, False))
    return replace(spec, transposed=True, harmless={r"multiple_choice_head\..*": "a head for another task"})


def gpt_bigcode(config: Config) -> DecoderSpec:
    spec = _gpt2_like(config, "gelu_pytorch_tanh", by_layer=False)
    return replace(spec, grouped_qkv=True, kv_heads=1 if config.get("multi_query", bool, True) else spec.heads)


def bloom(config: Config) -> DecoderSpec:
    names = replace(_BLOOM, embedding_norm="word_embeddings_layernorm")
    spec = _base(config, names, (250880, 64, 8, 2), activation="gelu_tanh", grouped_qkv=True, alibi="bloom")
    normed = config.get("apply_residual_connection_post_layernorm", bool, False)
    return replace(spec, mlp_size=4 * spec.hidden_size, residual="normed" if normed else "pre")


def falcon(config: Config) -> DecoderSpec:
    """Also the RefinedWeb and RefinedWebModel configs, whose own code need not run."""
    # Those of the 40B's kind name their KV heads n_head_kv, even if someone has changed their model_type.
    legacy_40b = config.get("model_type", str) == "RefinedWeb" or "n_head_kv" in config.values
    grouped = config.get("new_decoder_architecture", bool, legacy_40b)
    parallel = config.nullable("parallel_attn", bool, True)
    if grouped and not parallel:
        raise config.error("new_decoder_architecture needs parallel_attn. Fix that value.", "parallel_attn")
    names = replace(_BLOOM, mlp_norm=None) if parallel else _BLOOM
    if grouped and config.get("num_ln_in_parallel_attn", int, 2) == 2:
        names = replace(names, attention_norm="ln_attn", mlp_norm="ln_mlp")
    spec = _base(
        config,
        names,
        (65024, 4544, 71, 32),
        bias=config.get("bias", bool, False),
        family="falcon",
        mlp_key="ffn_hidden_size",
        activation=config.choice("activation", ACTIVATIONS, "gelu"),
        residual="parallel" if parallel else "pre",
        grouped_qkv=True,
    )
    if grouped:
        spec = replace(spec, kv_heads=config.size(("num_kv_heads", "n_head_kv"), spec.heads))
    elif config.nullable("multi_query", bool, True):
        spec = replace(spec, kv_heads=1)
    if spec.heads % spec.kv_heads:
        raise config.error(f"{spec.heads} heads cannot share {spec.kv_heads} KV heads evenly. Fix the counts.")
    if config.get("alibi", bool, False):
        return replace(spec, alibi="falcon")
    rope = read_rope(config, spec.head_dim, spec.context)
    return replace(spec, ropes=(rope,), context=rope.context)


def gpt_neox(config: Config) -> DecoderSpec:
    names = replace(
        _BLOOM,
        embedding="embed_in",
        head=("embed_out", "lm_head"),
        final_norm="final_layer_norm",
        layer="layers.{}.",
        qkv=("attention.query_key_value",),
        attention_output="attention.dense",
    )
    spec = _base(
        config,
        names,
        (50432, 6144, 64, 44),
        bias=config.get("attention_bias", bool, True),
        mlp_bias=True,
        mlp_key="intermediate_size",
        mlp_size=24576,
        tied=False,
        activation=config.choice("hidden_act", ACTIVATIONS, "gelu"),
        residual="parallel" if config.get("use_parallel_residual", bool, True) else "pre",
        grouped_qkv=True,
    )
    old = {
        "rope_theta": config.positive("rotary_emb_base", 1e4),
        "partial_rotary_factor": config.positive("rotary_pct", 0.25),
    }
    rope = read_rope(Config(config.values | old, config.path), spec.head_dim, spec.context, partial=True)
    return replace(spec, ropes=(rope,), context=rope.context)


def opt(config: Config) -> DecoderSpec:
    residual: Literal["pre", "post"] = "pre" if config.get("do_layer_norm_before", bool, True) else "post"
    hidden = config.size("hidden_size", 768)
    width = config.size("word_embed_proj_dim", hidden)
    final_norm = residual == "pre" and not config.get("_remove_final_layer_norm", bool, False)
    names = Names(
        embedding="decoder.embed_tokens",
        positions="decoder.embed_positions",
        projections=("decoder.project_in", "decoder.project_out") if width != hidden else None,
        final_norm="decoder.final_layer_norm" if final_norm else None,
        layer="decoder.layers.{}.",
        attention_norm="self_attn_layer_norm",
        qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        attention_output="self_attn.out_proj",
        mlp_norm="final_layer_norm",
        mlp_input=("fc1",),
        mlp_output="fc2",
    )
    return _base(
        config,
        names,
        (50272, 768, 12, 12),
        bias=config.get("enable_bias", bool, True),
        mlp_key="ffn_dim",
        mlp_size=3072,
        activation=config.choice("activation_function", ACTIVATIONS, "relu"),
        residual=residual,
        norm_eps=1e-5,
        learnt_norms=config.get("layer_norm_elementwise_affine", bool, True),
        position_offset=2,
        embedding_size=width,
        harmless={r"decoder\.version": "a marker from fairseq"},
    )
