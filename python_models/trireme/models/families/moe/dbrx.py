"""DBRX, whose config has one object for its attention and one for its experts."""

from dataclasses import replace

from trireme.checkpoint.config import Config
from trireme.layers.block import BlockSpec
from trireme.layers.embedding import EmbeddingSpec
from trireme.layers.moe import MoESpec
from trireme.layers.norm import layer_norm
from trireme.models.families import parts
from trireme.models.families.moe import mixtures
from trireme.models.families.registry import NotNative, family
from trireme.models.transformer import TransformerSpec

_NORM_EPS = 1e-5  # torch's default. The config has no key for it.


@family("dbrx")
def dbrx(config: Config) -> TransformerSpec:
    settings = _inner(config, "attn_config")
    # The published config has its rope_theta only in attn_config, where transformers overlooks it.
    overlooked = "rope_theta" in settings.values and not {"rope_theta", "rope_parameters"} & config.values.keys()
    if overlooked:
        config = config.overridden(rope_theta=settings.positive("rope_theta"))
    attention = replace(
        parts.attention(config.overridden(num_key_value_heads=settings.size("kv_n_heads"))),
        clip_qkv=settings.nullable("clip_qkv", float) or 0.0,
        qkv_names=("norm_attn_norm.attn.Wqkv",),
        output_name="norm_attn_norm.attn.out_proj",
    )
    norm = layer_norm("", _NORM_EPS, bias=False)
    block = BlockSpec(
        mixer_norm=replace(norm, name="norm_attn_norm.norm_1"),
        mixer=attention,
        mlp_norm=replace(norm, name="norm_attn_norm.norm_2"),
        mlp=_mixture(_inner(config, "ffn_config")),
    )
    spec = parts.decoder(config, [block] * parts.layer_count(config), norm)
    return replace(
        spec,
        embedding=EmbeddingSpec(names=("wte",)),
        blocks=parts.numbered(spec.blocks, "blocks.{}."),
        head=replace(spec.head, norm=replace(norm, name="norm_f")),
        transformers_config=config if overlooked else None,
    )


def _mixture(settings: Config) -> MoESpec:
    order = settings.nullable("moe_normalize_expert_weights", float)  # Of the norm that the weights are divided by.
    if order not in (None, 1):
        raise NotNative(f"moe_normalize_expert_weights {order}")
    usual_keys = settings.overridden(
        num_experts=settings.size("moe_num_experts"),
        num_experts_per_tok=settings.size("moe_top_k"),
        hidden_act=settings.get("ffn_act_fn", dict, {}).get("name", "silu"),
    )
    moe = mixtures.softmax_mixture(usual_keys, renormalize=order == 1, size_key="ffn_hidden_size")
    return replace(moe, prefixes=("ffn.",), router=replace(moe.router, names=("router.layer",)))


def _inner(config: Config, key: str) -> Config:
    return Config(config.get(key, dict, {}), config.path, config.defaults[key])
