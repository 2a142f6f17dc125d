"""Each family maps its config.json to a Spec. Defaults are those of transformers' config classes."""

from collections.abc import Callable
from pathlib import Path

from trireme.checkpoint.config import Config
from trireme.layers.rope_config import read_rope
from trireme.models.spec import Names, Spec

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_accurate": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def read_spec(folder: Path) -> Spec:
    config = Config.read(folder / "config.json")
    family = config.get("model_type", str)
    if family not in FAMILIES:
        raise config.error(f"model_type {family} is not supported. Use one of: {', '.join(FAMILIES)}.")
    if config.get("quantization_config", dict, None):
        raise config.error("quantized weights (quantization_config) are not supported. Use unquantized ones.")
    spec = FAMILIES[family](config)
    if spec.heads % spec.kv_heads:
        raise config.error(f"{spec.heads} heads cannot share {spec.kv_heads} KV heads evenly. Fix the counts.")
    return spec


def _llama(config: Config) -> Spec:
    hidden, heads = config.size("hidden_size", 4096), config.size("num_attention_heads", 32)
    head_dim, layers = config.size("head_dim", hidden // heads), config.size("num_hidden_layers", 32)
    rope = read_rope(config, head_dim, config.size("max_position_embeddings", 2048))
    return Spec(
        family="llama",
        names=Names(
            embedding="embed_tokens",
            layer="layers.{}.",
            attention_norm="input_layernorm",
            qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
            attention_output="self_attn.o_proj",
            mlp_norm="post_attention_layernorm",
            mlp_input=("mlp.gate_proj", "mlp.up_proj"),
            mlp_output="mlp.down_proj",
            final_norm="norm",
        ),
        vocab_size=config.size("vocab_size", 32000),
        hidden_size=hidden,
        mlp_size=config.size("intermediate_size", 11008),
        layers=layers,
        heads=heads,
        kv_heads=config.size("num_key_value_heads", heads),
        head_dim=head_dim,
        context=rope.context,
        activation=_activation(config, "hidden_act", "silu"),
        norm_eps=config.get("rms_norm_eps", float, 1e-6),
        layer_norm=False,
        attention_bias=config.get("attention_bias", bool, False),
        mlp_bias=config.get("mlp_bias", bool, False),
        tied=config.get("tie_word_embeddings", bool, False),
        attention_scales=(head_dim**-0.5,) * layers,
        rope=rope,
    )


def _gpt2(config: Config) -> Spec:
    hidden, heads = (
        config.size(("hidden_size", "n_embd"), 768),
        config.size(("num_attention_heads", "n_head"), 12),
    )
    layers = config.size(("num_hidden_layers", "n_layer"), 12)
    scale = (hidden // heads) ** -0.5 if config.get("scale_attn_weights", bool, True) else 1.0
    by_layer = config.get("scale_attn_by_inverse_layer_idx", bool, False)
    return Spec(
        family="gpt2",
        names=Names(
            embedding="wte",
            positions="wpe",
            layer="h.{}.",
            attention_norm="ln_1",
            qkv=("attn.c_attn",),
            attention_output="attn.c_proj",
            mlp_norm="ln_2",
            mlp_input=("mlp.c_fc",),
            mlp_output="mlp.c_proj",
            final_norm="ln_f",
            transposed=True,
        ),
        vocab_size=config.size("vocab_size", 50257),
        hidden_size=hidden,
        mlp_size=config.size("n_inner", 4 * hidden),
        layers=layers,
        heads=heads,
        kv_heads=heads,
        head_dim=hidden // heads,
        context=config.size(("max_position_embeddings", "n_positions"), 1024),
        activation=_activation(config, "activation_function", "gelu_new"),
        norm_eps=config.get("layer_norm_epsilon", float, 1e-5),
        layer_norm=True,
        attention_bias=True,
        mlp_bias=True,
        tied=config.get("tie_word_embeddings", bool, True),
        attention_scales=tuple(scale / (layer + 1) if by_layer else scale for layer in range(layers)),
    )


def _activation(config: Config, key: str, default: str) -> str:
    name = config.get(key, str, default)
    if name not in _ACTIVATIONS:
        raise config.error(f"{key} {name} is not supported. These are: {', '.join(_ACTIVATIONS)}.")
    return _ACTIVATIONS[name]


FAMILIES: dict[str, Callable[[Config], Spec]] = {"gpt2": _gpt2, "llama": _llama}
