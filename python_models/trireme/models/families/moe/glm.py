"""GLM-4.5 and its successors."""

from dataclasses import replace

from trireme.checkpoint.config import Config
from trireme.models.families import parts
from trireme.models.families.moe import mixtures
from trireme.models.families.registry import family
from trireme.models.transformer import TransformerSpec


@family("glm4_moe")
def glm4_moe(config: Config) -> TransformerSpec:
    norm = parts.rms_norm(config)
    attention = replace(parts.attention(config, partial_rope=True), qkv_bias=config.get("attention_bias", bool))
    if config.get("use_qk_norm", bool):
        attention = replace(attention, qk_norms=parts.qk_norms(norm))
    moe = mixtures.grouped_mixture(config)
    dense_layers = config.get("first_k_dense_replace", int)
    blocks = [
        parts.block(attention, parts.gated_mlp(config) if number < dense_layers else moe, norm)
        for number in range(parts.layer_count(config))
    ]
    return replace(parts.decoder(config, blocks, norm), harmless=mixtures.unused_layers(config))
