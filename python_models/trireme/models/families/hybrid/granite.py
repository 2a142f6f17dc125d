"""Granite 4: Mamba-2 in most layers, and a shared expert that may have routed ones beside it."""

from dataclasses import replace

from trireme.checkpoint.config import Config
from trireme.layers.interfaces import MixerSpec
from trireme.layers.mlp import MLPSpec
from trireme.models.families import parts
from trireme.models.families.dense import granite
from trireme.models.families.hybrid import hybrid_parts
from trireme.models.families.moe.granite import RENAMES, mixture
from trireme.models.families.registry import family
from trireme.models.transformer import TransformerSpec


@family("granitemoehybrid")
def granitemoehybrid(config: Config) -> TransformerSpec:
    attention = granite.attention(config)
    if config.nullable("position_embedding_type", str) != "rope":
        attention = replace(attention, rope=None)
    kinds: dict[str, MixerSpec] = {"linear_attention": hybrid_parts.bamba_mixer(config), "full_attention": attention}
    mixers = hybrid_parts.by_layer_type(config, kinds, ["linear_attention"] * parts.layer_count(config))

    shared_size = config.size("shared_intermediate_size")
    if config.get("num_local_experts", int, 0):
        moe = mixture(config, shared_size)
        return replace(
            granite.decoder(config, [granite.block(config, mixer, moe) for mixer in mixers]), renames=RENAMES
        )
    mlp = MLPSpec(
        size=shared_size,
        activation=parts.activation(config),
        input_names=("shared_mlp.input_linear",),
        output_name="shared_mlp.output_linear",
    )
    return granite.decoder(config, [granite.block(config, mixer, mlp) for mixer in mixers])
