"""DeepSeek-V2, V3 and V3.2, and the families that are V3 under another name."""

from dataclasses import replace

from trireme.checkpoint.config import Config
from trireme.kernels.experts import RoutingRule
from trireme.layers.moe import MoESpec, RouterSpec
from trireme.layers.rope_config import rope_settings
from trireme.models.families import parts
from trireme.models.families.latent import latent_parts
from trireme.models.families.moe import mixtures
from trireme.models.families.registry import family
from trireme.models.transformer import TransformerSpec


@family("deepseek_v2")
def deepseek_v2(config: Config) -> TransformerSpec:
    norm = parts.rms_norm(config)
    attention = latent_parts.attention(config, interleaved=True)
    mlp = parts.gated_mlp(config, bias=config.get("mlp_bias", bool))
    sparse = latent_parts.after_dense_layers(config)
    blocks = [parts.block(attention, _v2_mixture(config) if has_experts else mlp, norm) for has_experts in sparse]
    return latent_parts.decoder(config, blocks)


def _v2_mixture(config: Config) -> MoESpec:
    """Its weights are never renormalized: transformers does not read norm_topk_prob here."""
    rule = RoutingRule(top_k=config.size("num_experts_per_tok"), scale=config.get("routed_scaling_factor", float))
    if config.choice("topk_method", {"greedy": False, "group_limited_greedy": True}):
        rule = replace(rule, groups=config.size("n_group"), top_groups=config.size("topk_group"), best_of_group=1)
    routed = mixtures.experts(config)
    shared = mixtures.shared_expert(routed, routed.size * config.get("n_shared_experts", int, 0), "shared_experts")
    if shared:
        shared = replace(shared, bias=config.get("mlp_bias", bool))
    return mixtures.checked(config, MoESpec(router=RouterSpec(rule=rule), experts=routed, shared=shared))


def _v3(config: Config) -> TransformerSpec:
    attention = latent_parts.attention(config, interleaved=latent_parts.rope_interleave(config))
    sparse = latent_parts.after_dense_layers(config)
    blocks = latent_parts.blocks(config, attention, mixtures.grouped_mixture(config), sparse)
    return latent_parts.decoder(config, blocks)


@family("deepseek_v3", "kimi_k2")
def deepseek_v3(config: Config) -> TransformerSpec:
    spec = _v3(config)
    if spec.family == "kimi_k2":  # transformers knows Kimi K2 only under DeepSeek's name.
        return replace(spec, transformers_config=config.overridden(model_type="deepseek_v3"))
    return spec


@family("deepseek_v32")
def deepseek_v32(config: Config) -> TransformerSpec:
    attention = latent_parts.indexed_attention(config, interleaved_indexer=False)
    sparse = mixtures.sparse_layers(config, config.get("first_k_dense_replace", int))
    blocks = latent_parts.blocks(config, attention, mixtures.grouped_mixture(config), sparse)
    return latent_parts.decoder(config, blocks)


@family("sarvam_mla")
def sarvam_mla(config: Config) -> TransformerSpec:
    if rope_settings(config).get(("rope_type", "type"), str, "default") == "deepseek_yarn":
        config = latent_parts.with_rope_settings(config, rope_type="yarn")
    return _v3(config)
