"""The text models of Gemma 4."""

from dataclasses import replace
from typing import Any

from trireme.checkpoint.config import Config
from trireme.kernels.experts import RoutingRule
from trireme.layers.attention import AttentionSpec
from trireme.layers.embedding import EmbeddingSpec
from trireme.layers.gemma4 import Gemma4BlockSpec, PerLayerEmbeddingSpec
from trireme.layers.moe import MoESpec, RouterSpec
from trireme.layers.rope_config import ropes_by_layer_type
from trireme.loader.experts import ExpertsSpec
from trireme.models.families import parts
from trireme.models.families.moe import mixtures
from trireme.models.families.registry import NotNative, family
from trireme.models.transformer import TransformerSpec

_SIZES_BY_LAYER = {"head_dim", "num_key_value_heads"}


@family("gemma4_text")
def gemma4_text(config: Config) -> TransformerSpec:
    experts = _experts(config) if config.get("enable_moe_block", bool) else None
    return _decoder(config, experts, _per_layer_embedding(config))


@family("gemma4_unified_text")
def gemma4_unified_text(config: Config) -> TransformerSpec:
    return _decoder(config, None, None)


def _decoder(config: Config, experts: MoESpec | None, per_layer: PerLayerEmbeddingSpec | None) -> TransformerSpec:
    norm = parts.rms_norm(config)
    mlp = parts.gated_mlp(config, activation_key="hidden_activation")
    mlp_beside_shared_kv = replace(mlp, size=2 * mlp.size) if config.get("use_double_wide_mlp", bool) else mlp
    attentions = _share_kv(config, _attentions(config))
    blocks = [
        Gemma4BlockSpec(
            number=number,
            mixer_norm=replace(norm, name="input_layernorm"),
            mixer=attention,
            mlp_norm=replace(norm, name="pre_feedforward_layernorm"),
            mlp=mlp if attention.kv_layer is None else mlp_beside_shared_kv,
            output_norms=(
                replace(norm, name="post_attention_layernorm"),
                replace(norm, name="post_feedforward_layernorm"),
            ),
            eps=norm.eps,
            experts=experts,
            per_layer_embedding=per_layer,
        )
        for number, attention in enumerate(attentions)
    ]
    spec = parts.decoder(config, blocks, norm)
    sharing = "|".join(str(number) for number, attention in enumerate(attentions) if attention.kv_layer is not None)
    return replace(
        spec,
        embedding=EmbeddingSpec(scale=spec.hidden_size**0.5),
        per_layer_embedding=per_layer,
        head=replace(spec.head, softcap=config.nullable("final_logit_softcapping", float) or 0.0),
        harmless={rf"layers\.({sharing})\.self_attn\.[kv]_(proj|norm)\..*": "the layer reads an earlier one's cache"},
        renames={r"\.moe\.experts\.": ".experts."},  # Some quantizers save them under vLLM's name.
    )


def _attentions(config: Config) -> list[AttentionSpec]:
    """Sliding and full layers differ in their rope and in their heads. The last layer is always full."""
    if config.nullable("use_bidirectional_attention", str | bool) == "vision":  # Only among an image's tokens.
        config = config.overridden(use_bidirectional_attention=None)
    windows = [*parts.windows_with_last_full(config, pattern=6)[:-1], 0]
    ropes = ropes_by_layer_type(config, config.defaults["ropes_by_layer_type"])
    attentions = []
    for window, sizes in zip(windows, _sizes_by_layer(config, windows), strict=True):
        kind = "sliding_attention" if window else "full_attention"
        if ropes.get(kind) is None:
            raise config.error(f"rope_parameters has no entry for {kind}. Add it.", "rope_parameters")
        own = config.overridden(**sizes, rope_scaling=ropes[kind])
        attention = replace(
            parts.attention(own, bias=config.get("attention_bias", bool)),
            scale=1.0,
            window=window,
            qk_norms=parts.qk_norms(parts.rms_norm(config)),
            value_norm=True,
        )
        if config.get("attention_k_eq_v", bool) and not window:
            attention = replace(attention, qkv_names=("self_attn.q_proj", "self_attn.k_proj", "self_attn.k_proj"))
        attentions.append(attention)
    return attentions


def _sizes_by_layer(config: Config, windows: list[int]) -> list[dict[str, Any]]:
    """What each layer changes in the config. Older configs say it once, for all full layers."""
    if "per_layer_config" not in config.values:
        full = {"head_dim": config.size("global_head_dim", 512)}
        if config.get("attention_k_eq_v", bool) and config.nullable("num_global_key_value_heads", int):
            full["num_key_value_heads"] = config.size("num_global_key_value_heads")
        return [{} if window else full for window in windows]
    given = config.get("per_layer_config", dict[str, dict[str, Any]], {})
    if others := {key for sizes in given.values() for key in sizes} - _SIZES_BY_LAYER:
        raise NotNative(f"{min(others)} in per_layer_config")
    by_number = {int(number): sizes for number, sizes in given.items() if number.isdecimal()}
    if len(by_number) < len(given):
        raise config.error("the keys of per_layer_config must be layers' numbers. Fix them.", "per_layer_config")
    return [by_number.get(number, {}) for number in range(len(windows))]


def _share_kv(config: Config, attentions: list[AttentionSpec]) -> list[AttentionSpec]:
    """Each of the last num_kv_shared_layers reads the cache of the last layer of its kind before them."""
    key = "num_kv_shared_layers"
    owners = attentions[: max(len(attentions) - config.get(key, int), 0)]
    last_of_kind = {attention: number for number, attention in enumerate(owners)}
    sharers = attentions[len(owners) :]
    if not all(attention in last_of_kind for attention in sharers):
        raise config.error(f"a layer shares its keys and values with no earlier one of its kind. Lower {key}.", key)
    return owners + [replace(attention, kv_layer=last_of_kind[attention]) for attention in sharers]


def _experts(config: Config) -> MoESpec:
    router = RouterSpec(
        rule=RoutingRule(top_k=config.size("top_k_experts"), renormalize=True),
        names=("router.proj",),
        input_scales_name="router.scale",
        input_scale=config.size("hidden_size") ** -0.5,
        expert_scales_name="router.per_expert_scale",
    )
    experts = ExpertsSpec(
        count=config.size("num_experts"),
        size=config.size("moe_intermediate_size"),
        activation=parts.activation(config, "hidden_activation"),
    )
    return mixtures.checked(config, MoESpec(router=router, experts=experts, prefixes=("",)))


def _per_layer_embedding(config: Config) -> PerLayerEmbeddingSpec | None:
    if not config.nullable("hidden_size_per_layer_input", int):
        return None
    key = "vocab_size_per_layer_input"
    if config.size(key) < config.size("vocab_size"):
        raise config.error(f"{key} is below vocab_size, so some tokens have no per-layer embedding. Fix it.", key)
    return PerLayerEmbeddingSpec(
        layers=parts.layer_count(config),
        width=config.size("hidden_size_per_layer_input"),
        vocab_size=config.size(key),
        eps=config.get("rms_norm_eps", float),
        activation=parts.activation(config, "hidden_activation"),
    )
