"""Olmo Hybrid: OLMo 2's blocks of attention, among pre-norm blocks with the gated delta rule."""

from dataclasses import replace

from trireme.checkpoint.config import Config
from trireme.layers.attention import AttentionSpec
from trireme.layers.norm import NormSpec
from trireme.layers.recurrent.delta_net import DeltaNetSpec
from trireme.models.families import parts
from trireme.models.families.dense import olmo
from trireme.models.families.hybrid import hybrid_parts
from trireme.models.families.registry import family
from trireme.models.transformer import TransformerSpec

_HEAD_NORM_EPS = 1e-5  # Whatever the config says of the other norms.
_RENAMES = {
    r"\.attention_layer_norm\.": ".input_layernorm.",
    r"\.feedforward_layer_norm\.": ".post_attention_layernorm.",
}


@family("olmo_hybrid")
def olmo_hybrid(config: Config) -> TransformerSpec:
    norm = parts.rms_norm(config)
    mlp = parts.gated_mlp(config)
    kinds = {
        "linear_attention": parts.block(_delta_net(config), mlp, norm),
        "full_attention": parts.output_norm_block(_attention(config), mlp, norm),
    }
    count = parts.layer_count(config)
    period = min(count, 4)
    by_default = ["linear_attention" if (number + 1) % period else "full_attention" for number in range(count)]
    return replace(parts.decoder(config, hybrid_parts.by_layer_type(config, kinds, by_default), norm), renames=_RENAMES)


def _attention(config: Config) -> AttentionSpec:
    """A rope_theta of null means no rope. An absent one has its default."""
    attention = olmo.attention(config)
    given = config.values | (config.get("rope_scaling", dict, None) or config.get("rope_parameters", dict, {}))
    return replace(attention, rope=None) if "rope_theta" in given and given["rope_theta"] is None else attention


def _delta_net(config: Config) -> DeltaNetSpec:
    attention_heads = config.size("num_attention_heads")
    key_heads = config.size("linear_num_key_heads", attention_heads)
    value_heads = config.size("linear_num_value_heads", attention_heads)
    hybrid_parts.check_groups(config, value_heads, key_heads, "linear_num_key_heads")
    key_dim = config.size("linear_key_head_dim", 3 * config.size("hidden_size") // (4 * key_heads))
    return DeltaNetSpec(
        key_heads=key_heads,
        value_heads=value_heads,
        key_dim=key_dim,
        value_dim=config.size("linear_value_head_dim", 2 * key_dim),
        conv_taps=config.size("linear_conv_kernel_dim"),
        norm=NormSpec("o_norm", _HEAD_NORM_EPS),
        activation=parts.activation(config),
        beta_scale=2.0 if config.get("linear_allow_neg_eigval", bool) else 1.0,
        qkv_names=("q_proj", "k_proj", "v_proj"),
        gate_name="g_proj",
        beta_name="b_proj",
        step_name="a_proj",
        output_name="o_proj",
    )
