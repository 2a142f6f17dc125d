"""MiniMax-Text-01 and MiniMax-M1: lightning attention in most layers, and Mixtral's experts in all."""

from dataclasses import replace

from trireme.checkpoint.config import Config
from trireme.layers.norm import NormSpec
from trireme.layers.recurrent.lightning import LightningAttentionSpec
from trireme.layers.recurrent.minimax import Factors, WeightedBlockSpec
from trireme.models.families import parts
from trireme.models.families.hybrid import hybrid_parts
from trireme.models.families.moe import mixtral, mixtures
from trireme.models.families.registry import family
from trireme.models.transformer import TransformerSpec

_LIGHTNING_NORM_EPS = 1e-6  # Whatever the config says of the other norms.
_DECAY_TABLES = {r".*\.(query|key|diagonal)_decay": "a buffer that is computed, not learnt"}


@family("minimax")
def minimax(config: Config) -> TransformerSpec:
    norm = parts.rms_norm(config)
    attention = parts.attention(config)
    attention = replace(attention, window=config.nullable("sliding_window", int) or 0)
    moe = mixtures.softmax_mixture(config, renormalize=True, size_key="intermediate_size")
    by_default = ["linear_attention" if number % 2 else "full_attention" for number in range(parts.layer_count(config))]
    is_linear = hybrid_parts.by_layer_type(config, {"linear_attention": True, "full_attention": False}, by_default)
    blocks = [
        WeightedBlockSpec(
            mixer_norm=replace(norm, name="input_layernorm"),
            mixer=_lightning(config, attention.heads, attention.head_dim, number) if linear else attention,
            mixer_factors=_factors(config, "linear_attn" if linear else "full_attn"),
            mlp_norm=replace(norm, name="post_attention_layernorm"),
            mlp=replace(moe, prefixes=mixtral.PREFIXES),
            mlp_factors=_factors(config, "mlp"),
        )
        for number, linear in enumerate(is_linear)
    ]
    return replace(parts.decoder(config, blocks, norm), harmless=_DECAY_TABLES)


def _factors(config: Config, branch: str) -> Factors:
    return Factors(config.get(f"{branch}_alpha_factor", float), config.get(f"{branch}_beta_factor", float))


def _lightning(config: Config, heads: int, head_dim: int, layer: int) -> LightningAttentionSpec:
    """The rates are ALiBi's slopes in the first layer, and fall to nearly nothing in the last."""
    by_depth = 1 - layer / (parts.layer_count(config) - 1 + 1e-5) + 1e-5
    return LightningAttentionSpec(
        heads=heads,
        head_dim=head_dim,
        rates=tuple(by_depth * 2 ** (-8 * (head + 1) / heads) for head in range(heads)),
        activation=parts.activation(config),
        norm=NormSpec("norm", _LIGHTNING_NORM_EPS),
    )
