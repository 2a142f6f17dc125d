"""Granite's mixtures of experts, with and without a shared expert."""

from dataclasses import replace

from trireme.checkpoint.config import Config
from trireme.layers.moe import MoESpec
from trireme.models.families import parts
from trireme.models.families.dense import granite
from trireme.models.families.moe import mixtures
from trireme.models.families.registry import family
from trireme.models.transformer import TransformerSpec

RENAMES = {r"\.shared_mlp\.": ".block_sparse_moe.shared_mlp."}  # It is stored beside the mixture, not within it.


@family("granitemoe")
def granitemoe(config: Config) -> TransformerSpec:
    return _decoder(config, mixture(config, shared_size=0))


@family("granitemoeshared")
def granitemoeshared(config: Config) -> TransformerSpec:
    return _decoder(config, mixture(config, config.get("shared_intermediate_size", int)))


@family("granitemoe_swa")
def granitemoe_swa(config: Config) -> TransformerSpec:
    moe = mixture(config, config.get("shared_intermediate_size", int))
    blocks = [granite.block(config, attention, moe) for attention in granite.windowed_attentions(config)]
    return replace(granite.decoder(config, blocks), renames=RENAMES)


def mixture(config: Config, shared_size: int) -> MoESpec:
    moe = mixtures.softmax_mixture(config, renormalize=True, size_key="intermediate_size")
    if shared := mixtures.shared_expert(moe.experts, shared_size, "shared_mlp"):
        shared = replace(shared, input_names=("shared_mlp.input_linear",), output_name="shared_mlp.output_linear")
    router = replace(moe.router, names=("router.layer", "router"))
    return replace(moe, prefixes=("block_sparse_moe.",), router=router, shared=shared)


def _decoder(config: Config, moe: MoESpec) -> TransformerSpec:
    block = granite.block(config, granite.attention(config), moe)
    return replace(granite.decoder(config, [block] * parts.layer_count(config)), renames=RENAMES)
