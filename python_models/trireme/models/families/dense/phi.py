"""Phi 1 and 2, and Phi-3, which Phi-4 also is."""

from dataclasses import replace

from trireme.checkpoint.config import Config
from trireme.layers.norm import layer_norm
from trireme.models.families import parts
from trireme.models.families.registry import family
from trireme.models.transformer import TransformerSpec


@family("phi")
def phi(config: Config) -> TransformerSpec:
    norm = layer_norm("", config.get("layer_norm_eps", float))
    attention = replace(parts.attention(config, bias=True, partial_rope=True), output_name="self_attn.dense")
    if config.get("qk_layernorm", bool):
        attention = replace(attention, qk_norms=parts.qk_norms(norm, "self_attn.q_layernorm", "self_attn.k_layernorm"))
    mlp = parts.plain_mlp(config, bias=True, names=("mlp.fc1", "mlp.fc2"))
    spec = parts.decoder(config, [parts.parallel(parts.block(attention, mlp, norm))] * parts.layer_count(config), norm)
    return replace(spec, head=replace(spec.head, norm=replace(norm, name="final_layernorm"), bias=True))


@family("phi3")
def phi3(config: Config) -> TransformerSpec:
    """Llama with fused projections, and often with longrope."""
    scaling = config.get(("rope_scaling", "rope_parameters"), dict, {})
    if scaling.get("rope_type", scaling.get("type")) in ("su", "yarn"):  # Earlier names for longrope.
        config = config.overridden(rope_scaling=scaling | {"rope_type": "longrope"})
    norm = parts.rms_norm(config)
    attention = replace(
        parts.attention(config, partial_rope=True),
        window=config.get("sliding_window", int, 0),
        qkv_names=("self_attn.qkv_proj",),
    )
    mlp = replace(parts.gated_mlp(config), input_names=("mlp.gate_up_proj",))
    spec = parts.decoder(config, [parts.block(attention, mlp, norm)] * parts.layer_count(config), norm)
    if attention.rope and attention.rope.kind == "longrope":
        # Where longrope switches its factors, transformers' Phi-3 drops its cache and starts over.
        return replace(spec, recompute_after=attention.rope.trained_context)
    return spec
