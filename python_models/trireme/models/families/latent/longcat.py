"""Meituan's LongCat-Flash. Each of its layers is two blocks."""

from dataclasses import replace

from trireme.checkpoint.config import Config
from trireme.kernels.experts import RoutingRule
from trireme.layers.latent.attention import LatentAttentionSpec
from trireme.layers.latent.longcat import ShortcutEndSpec, ShortcutStartSpec
from trireme.layers.mlp import MLPSpec
from trireme.layers.moe import RouterSpec
from trireme.models.families import parts
from trireme.models.families.latent import latent_parts
from trireme.models.families.moe import mixtures
from trireme.models.families.registry import family, not_native_if_set
from trireme.models.transformer import TransformerSpec


@family("longcat_flash")
def longcat_flash(config: Config) -> TransformerSpec:
    not_native_if_set(config, "router_bias")
    norm = parts.rms_norm(config)
    experts = mixtures.experts(config)
    zero_experts = config.get("zero_expert_num", int, 0)
    rule = RoutingRule(top_k=config.size("moe_topk"), scale=config.get("routed_scaling_factor", float))
    if zero_experts < 0 or rule.top_k > experts.count + zero_experts:
        problem = f"a token cannot choose {rule.top_k} of {experts.count} and {zero_experts} experts. Fix the counts."
        raise config.error(problem, "moe_topk")
    start = ShortcutStartSpec(
        mixer_norm=replace(norm, name="input_layernorm.0"),
        mixer=_attention(config, "self_attn.0."),
        mlp_norm=replace(norm, name="post_attention_layernorm.0"),
        mlp=_mlp(config, "mlps.0."),
        router=RouterSpec(
            rule=rule, names=("router.classifier",), choice_bias_names=("router.e_score_correction_bias",)
        ),
        experts=experts,
        zero_experts=zero_experts,
    )
    end = ShortcutEndSpec(
        mixer_norm=replace(norm, name="input_layernorm.1"),
        mixer=_attention(config, "self_attn.1."),
        mlp_norm=replace(norm, name="post_attention_layernorm.1"),
        mlp=_mlp(config, "mlps.1."),
    )
    layers = config.size("num_hidden_layers", 2 * config.size("num_layers")) // 2
    blocks = tuple(replace(block, prefix=f"layers.{number}.") for number in range(layers) for block in (start, end))
    harmless = {r"mtp\..*": "a layer that drafts further tokens"}
    return replace(parts.decoder(config, blocks, norm), blocks=blocks, harmless=harmless)


def _attention(config: Config, prefix: str) -> LatentAttentionSpec:
    """Each latent is scaled up to the size that the hidden state has."""
    attention = latent_parts.attention(config, interleaved=True)
    hidden_size = config.size("hidden_size")
    query_scale = (hidden_size / config.size("q_lora_rank")) ** 0.5
    latent_scale = (hidden_size / attention.latent_size) ** 0.5
    return replace(attention, scale=attention.scale * query_scale, latent_scale=latent_scale, prefix=prefix)


def _mlp(config: Config, prefix: str) -> MLPSpec:
    inputs = (f"{prefix}gate_proj", f"{prefix}up_proj")
    return replace(parts.gated_mlp(config), input_names=inputs, output_name=f"{prefix}down_proj")
