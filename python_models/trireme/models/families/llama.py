"""Decoders with Llama's names, RMSNorm, a gated MLP and a rotary embedding."""

from dataclasses import replace
from typing import Any

from trireme.checkpoint.config import Config
from trireme.layers.rope_config import read_rope
from trireme.models.decoder_spec import DecoderSpec, LayerSpec, Names
from trireme.models.spec import ACTIVATIONS, State

_NAMES = Names(
    embedding="embed_tokens",
    final_norm="norm",
    layer="layers.{}.",
    attention_norm="input_layernorm",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    attention_output="self_attn.o_proj",
    mlp_norm="post_attention_layernorm",
    mlp_input=("mlp.gate_proj", "mlp.up_proj"),
    mlp_output="mlp.down_proj",
)
_QK_NORMS = ("self_attn.q_norm", "self_attn.k_norm")
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")


def _base(config: Config, sizes: tuple[int, ...], *, partial_rope: bool = False, **defaults: Any) -> DecoderSpec:
    """`sizes` and `defaults` stand in for absent keys."""
    config = Config({**dict(zip(_SIZES, sizes, strict=True)), **defaults, **config.values}, config.path)
    vocab_size, hidden, mlp_size, layers, heads = map(config.size, _SIZES)
    head_dim, kv_heads = config.size("head_dim", hidden // heads), config.size("num_key_value_heads", heads)
    if heads % kv_heads:
        raise config.error(f"{heads} heads cannot share {kv_heads} KV heads evenly. Fix the counts.")
    config.refuse("use_bidirectional_attention")
    rope = read_rope(config, head_dim, config.size("max_position_embeddings"), partial=partial_rope)
    return DecoderSpec(
        family=config.get("model_type", str),
        names=_NAMES,
        vocab_size=vocab_size,
        hidden_size=hidden,
        mlp_size=mlp_size,
        heads=heads,
        max_shards=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        layers=(LayerSpec(head_dim**-0.5),) * layers,
        context=rope.context,
        ropes=(rope,),
        tied=config.get("tie_word_embeddings", bool, False),
        activation=config.choice("hidden_act", ACTIVATIONS, "silu"),
        gated=True,
        norm_eps=config.get("rms_norm_eps", float, 1e-6),
    )


def _with_attention_bias(spec: DecoderSpec, config: Config) -> DecoderSpec:
    bias = config.get("attention_bias", bool, False)
    return replace(spec, qkv_bias=bias, output_bias=bias)


def _with_window(spec: DecoderSpec, window: int | None, sliding: list[bool] | None = None) -> DecoderSpec:
    """On every layer, unless `sliding` says which."""
    pairs = zip(spec.layers, sliding or [True] * len(spec.layers), strict=True)
    return replace(spec, layers=tuple(replace(layer, window=(window or 0) * slides) for layer, slides in pairs))


def _sliding_layers(config: Config, default: list[bool]) -> list[bool]:
    kinds = config.get("layer_types", list[str], None)
    if kinds is None:
        return default
    if len(kinds) != len(default) or not set(kinds) <= {"sliding_attention", "full_attention"}:
        problem = f"layer_types must say sliding_attention or full_attention for each of {len(default)} layers."
        raise config.error(problem, "layer_types")
    return [kind == "sliding_attention" for kind in kinds]


def llama(config: Config) -> DecoderSpec:
    spec = _base(config, (32000, 4096, 11008, 32, 32), max_position_embeddings=2048)
    return replace(_with_attention_bias(spec, config), mlp_bias=config.get("mlp_bias", bool, False))


def mistral(config: Config) -> DecoderSpec:
    spec = _base(config, (32000, 4096, 14336, 32, 32), num_key_value_heads=8, max_position_embeddings=131072)
    sliding = _sliding_layers(config, [True] * len(spec.layers))  # With these, transformers makes it a Ministral.
    return _with_window(spec, config.nullable("sliding_window", int, 4096), sliding)


def _qwen(config: Config, **defaults: Any) -> DecoderSpec:
    spec = _base(
        config, (151936, 4096, 22016, 32, 32), num_key_value_heads=32, max_position_embeddings=32768, **defaults
    )
    window = config.nullable("sliding_window", int, 4096) if config.get("use_sliding_window", bool, False) else None
    first = config.get("max_window_layers", int, 28)
    return _with_window(spec, window, _sliding_layers(config, [n >= first for n in range(len(spec.layers))]))


def qwen2(config: Config) -> DecoderSpec:
    return replace(_qwen(config), qkv_bias=True)


def qwen3(config: Config) -> DecoderSpec:
    return replace(_with_attention_bias(_qwen(config, head_dim=128), config), names=replace(_NAMES, qk_norms=_QK_NORMS))


def phi3(config: Config) -> DecoderSpec:
    scaling = config.get(("rope_scaling", "rope_parameters"), dict, {})
    if scaling.get("rope_type", scaling.get("type")) in ("su", "yarn"):  # Earlier names for longrope.
        config = Config(config.values | {"rope_scaling": scaling | {"rope_type": "longrope"}}, config.path)
    defaults: dict[str, Any] = {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096}
    spec = _base(config, (32064, 3072, 8192, 32, 32), partial_rope=True, rms_norm_eps=1e-5, **defaults)
    [rope] = spec.ropes
    return replace(
        _with_window(spec, config.get("sliding_window", int, None)),
        names=replace(_NAMES, qkv=("self_attn.qkv_proj",), mlp_input=("mlp.gate_up_proj",)),
        # Where longrope switches its factors, transformers' Phi-3 drops its cache and starts over.
        state=State(recompute_after=rope.trained_context if rope.kind == "longrope" else 0),
    )


def _gemma(config: Config, sizes: tuple[int, ...], **defaults: Any) -> DecoderSpec:
    spec = _base(config, sizes, head_dim=256, tie_word_embeddings=True, **defaults)
    return replace(_with_attention_bias(spec, config), norm_offset=1.0, embedding_scale=spec.hidden_size**0.5)


def gemma(config: Config) -> DecoderSpec:
    spec = _gemma(config, (256000, 3072, 24576, 28, 16), num_key_value_heads=16, max_position_embeddings=8192)
    # The first releases say gelu, and were trained with its approximation.
    return replace(spec, activation=config.choice("hidden_act", ACTIVATIONS | {"gelu": "gelu_tanh"}, "gelu"))


def _later_gemma(config: Config, vocab_size: int, positions: int, pattern: int) -> DecoderSpec:
    spec = _gemma(config, (vocab_size, 2304, 9216, 26, 8), num_key_value_heads=4, max_position_embeddings=positions)
    sliding = _sliding_layers(config, [(n + 1) % pattern > 0 for n in range(len(spec.layers))])
    layer = LayerSpec(config.positive("query_pre_attn_scalar", 256) ** -0.5)
    norms = ("post_attention_layernorm", "post_feedforward_layernorm")
    return replace(
        _with_window(
            replace(spec, layers=(layer,) * len(sliding)), config.nullable("sliding_window", int, 4096), sliding
        ),
        names=replace(_NAMES, mlp_norm="pre_feedforward_layernorm", output_norms=norms),
        activation=config.choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh"),
    )


def gemma2(config: Config) -> DecoderSpec:
    return replace(
        _later_gemma(config, 256000, 8192, pattern=2),
        attention_softcap=config.nullable("attn_logit_softcapping", float, 50.0) or 0.0,
        logit_softcap=config.nullable("final_logit_softcapping", float, 30.0) or 0.0,
    )


def gemma3_text(config: Config) -> DecoderSpec:
    """Its sliding layers have a rope of their own."""
    nested = config.get("rope_parameters", dict[str, dict[str, Any] | None], {})
    full = {"rope_theta": config.positive("rope_theta", 1e6), **(nested.get("full_attention") or {})}
    local = {"rope_theta": config.positive("rope_local_base_freq", 1e4), **(nested.get("sliding_attention") or {})}
    config, sliding = (
        Config(config.values | {"rope_scaling": rope}, config.path)
        for rope in (full | config.get("rope_scaling", dict, {}), local)
    )
    spec = _later_gemma(config, 262208, 131072, config.size("sliding_window_pattern", 6))
    return replace(
        spec,
        names=replace(spec.names, qk_norms=_QK_NORMS),
        ropes=(*spec.ropes, read_rope(sliding, spec.head_dim, config.size("max_position_embeddings", 131072))),
        layers=tuple(replace(layer, rope=int(layer.window > 0)) for layer in spec.layers),
        logit_softcap=config.get("final_logit_softcapping", float, 0.0),
    )


def gemma3(config: Config) -> DecoderSpec:
    """The text model inside the multimodal one, whose head transformers does not cap."""
    tied = config.get("tie_word_embeddings", bool, True)
    text = config.get("text_config", dict, {}) | {"model_type": "gemma3", "tie_word_embeddings": tied}
    harmless = {r"(vision_tower|multi_modal_projector)\..*": "for images, which are not served"}
    return replace(gemma3_text(Config(text, config.path)), logit_softcap=0.0, harmless=harmless)
