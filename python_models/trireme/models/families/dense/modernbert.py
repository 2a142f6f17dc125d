"""ModernBERT as a decoder, which is what Ettin's decoders are."""

from dataclasses import replace
from typing import Any

from trireme.checkpoint.config import Config
from trireme.layers.attention import AttentionSpec
from trireme.layers.block import BlockSpec
from trireme.layers.embedding import EmbeddingSpec, HeadTransform
from trireme.layers.norm import layer_norm
from trireme.layers.rope_config import ropes_by_layer_type
from trireme.models.families import parts
from trireme.models.families.registry import family
from trireme.models.transformer import TransformerSpec


@family("modernbert-decoder")
def modernbert_decoder(config: Config) -> TransformerSpec:
    """The embedding's norm is also the first block's."""
    norm = layer_norm("", config.get("norm_eps", float), bias=config.get("norm_bias", bool))
    mlp = parts.gated_mlp(config, bias=config.get("mlp_bias", bool), activation_key="hidden_activation")
    blocks = [
        BlockSpec(
            mixer_norm=replace(norm, name="attn_norm") if number else None,
            mixer=replace(attention, qkv_names=("attn.q_proj", "attn.k_proj", "attn.v_proj"), output_name="attn.Wo"),
            mlp_norm=replace(norm, name="mlp_norm"),
            mlp=replace(mlp, input_names=("mlp.Wi",), output_name="mlp.Wo"),
        )
        for number, attention in enumerate(_attentions(config))
    ]
    transform = HeadTransform(
        name="lm_head.dense",
        activation=parts.activation(config, "classifier_activation"),
        bias=config.get("classifier_bias", bool),
        norm=replace(norm, name="lm_head.norm"),
    )
    spec = parts.decoder(config, blocks, norm)
    head = replace(spec.head, names=("decoder",), norm=replace(norm, name="final_norm"), transform=transform)
    return replace(
        spec,
        embedding=EmbeddingSpec(names=("embeddings.tok_embeddings",), norm=replace(norm, name="embeddings.norm")),
        head=replace(head, bias=config.get("decoder_bias", bool)),
    )


def _attentions(config: Config) -> list[AttentionSpec]:
    """local_attention counts both sides of a token, as in the encoder."""
    ropes = {"full_attention": _rope(config, "full_attention", "global")}
    ropes["sliding_attention"] = _rope(config, "sliding_attention", "local")
    window = max(config.get("sliding_window", int, config.get("local_attention", int, 0) // 2), 0)
    pattern = config.size("global_attn_every_n_layers", 3)
    return parts.attentions_by_layer_type(
        config.overridden(rope_parameters=ropes, sliding_window=window),
        bias=config.get("attention_bias", bool),
        sliding_by_default=[number % pattern > 0 for number in range(parts.layer_count(config))],
    )


def _rope(config: Config, layer_type: str, older_name: str) -> dict[str, Any]:
    """An older config has a theta for each type of layer, and one rope_scaling for both."""
    theta = config.positive(f"{older_name}_rope_theta", config.defaults["default_theta"][older_name])
    own = ropes_by_layer_type(config).get(layer_type) or {}
    return {"rope_theta": theta, **own, **config.get("rope_scaling", dict, {})}
