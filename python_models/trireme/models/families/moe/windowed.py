"""Mixtures of experts that mix sliding and full attention, and give it sinks or an output gate."""

from collections.abc import Sequence
from dataclasses import replace

from trireme.checkpoint.config import Config
from trireme.kernels.experts import RoutingRule
from trireme.layers.attention import AttentionSpec, OutputGate
from trireme.layers.embedding import EmbeddingSpec
from trireme.layers.moe import MoESpec, RouterSpec
from trireme.models.families import parts
from trireme.models.families.moe import mixtures
from trireme.models.families.registry import family, not_native_if_set
from trireme.models.transformer import TransformerSpec

_SINKS = "self_attn.sinks"


@family("afmoe")
def afmoe(config: Config) -> TransformerSpec:
    """Arcee's Trinity. It norms each branch's input and its output."""
    norm = parts.rms_norm(config)
    attention = replace(_normed_attention(config), gate=OutputGate("self_attn.gate_proj"))
    windows = parts.windows_with_last_full(config, pattern=config.size("global_attn_every_n_layers"))
    rule = _sigmoid_rule(config, renormalize=True, scale=config.get("route_scale", float))
    router = RouterSpec(rule=rule, names=("router.gate",), choice_bias_names=("expert_bias",))
    shared_size = config.size("moe_intermediate_size") * config.get("num_shared_experts", int)
    moe = _mixture(config, router, shared_size, "shared_experts")

    blocks = []
    for number, mixer in enumerate(_rotating_if_sliding(attention, windows)):
        mlp = parts.gated_mlp(config) if number < config.get("num_dense_layers", int) else moe
        block = replace(parts.block(mixer, mlp, norm), mlp_norm=replace(norm, name="pre_mlp_layernorm"))
        blocks.append(parts.sandwich(block, norm, "post_attention_layernorm", "post_mlp_layernorm"))
    spec = parts.decoder(config, blocks, norm)
    scale = spec.hidden_size**0.5 if config.get("mup_enabled", bool, False) else 1.0
    return replace(spec, embedding=EmbeddingSpec(scale=scale))


@family("flint")
def flint(config: Config) -> TransformerSpec:
    numbers = range(parts.layer_count(config))
    sliding = [not (number < 2 or number % 4 == 1 or number == numbers[-1]) for number in numbers]
    windows = parts.layer_windows(config, config.size("sliding_window"), sliding)
    attentions = _rotating_if_sliding(replace(_normed_attention(config), sinks=_SINKS), windows)
    router = RouterSpec(rule=_sigmoid_rule(config, renormalize=config.get("norm_topk_prob", bool)))
    moe = _mixture(config, router, config.get("shared_expert_intermediate_size", int), "shared_expert")
    dense_layers = config.get("mlp_only_layers", list[int], [0, 1])
    step = config.size("decoder_sparse_step")
    sparse = [number not in dense_layers and (number + 1) % step == 0 for number in numbers]
    return replace(_decoder(config, attentions, moe, sparse), renames={r"\.softmax_offset\b": ".sinks"})


@family("laguna")
def laguna(config: Config) -> TransformerSpec:
    """Its layers may differ in their number of query heads."""
    not_native_if_set(config, "moe_router_logit_softcapping")
    config.refuse("moe_apply_router_weight_on_input")
    per_head = config.get("gating", bool | str) in (True, "per-head")
    gate = OutputGate("self_attn.g_proj", per_head=per_head, activation="softplus")
    norms = parts.qk_norms(parts.rms_norm(config))
    by_type = parts.attentions_by_layer_type(config, bias=config.get("attention_bias", bool), partial_rope=True)
    attentions = [
        replace(attention, heads=heads, qk_norms=norms, gate=gate)
        for attention, heads in zip(by_type, _heads_by_layer(config, by_type[0]), strict=True)
    ]
    rule = _sigmoid_rule(config, renormalize=True, scale=config.get("moe_routed_scaling_factor", float))
    router = RouterSpec(
        rule=rule, choice_bias_names=("experts.e_score_correction_bias", "gate.e_score_correction_bias")
    )
    moe = _mixture(config, router, config.get("shared_expert_intermediate_size", int), "shared_experts")
    spec = _decoder(config, attentions, moe, mixtures.sparse_layers(config, dense_by_default=1))
    return replace(spec, renames={r"\.mlp\.shared_expert\.": ".mlp.shared_experts."})


@family("mimo_v2_flash")
def mimo_v2_flash(config: Config) -> TransformerSpec:
    """Its values are narrower than its keys. Sliding layers have sinks, and twice as many KV heads."""
    if config.nullable("sliding_window_size", int) is not None:  # It leaves out the query's own key.
        config = config.overridden(sliding_window=config.size("sliding_window_size") + 1)
    sliding = [number > 0 and (number + 1) % 6 > 0 for number in range(parts.layer_count(config))]
    by_type = parts.attentions_by_layer_type(
        config.overridden(partial_rotary_factor=0.334), sliding_by_default=sliding, partial_rope=True
    )
    moe = mixtures.grouped_mixture(config.overridden(n_shared_experts=0))
    sparse = mixtures.sparse_layers(config, dense_by_default=1)
    spec = _decoder(config, [_mimo_attention(config, attention) for attention in by_type], moe, sparse)
    return replace(spec, harmless=mixtures.unused_layers(config), renames={r"\.attention_sink_bias\b": ".sinks"})


def _mimo_attention(config: Config, attention: AttentionSpec) -> AttentionSpec:
    value_dim = config.size("v_head_dim")
    if value_dim > attention.head_dim:
        raise config.error("v_head_dim is above head_dim, which is not supported. Fix the sizes.", "v_head_dim")
    if attention.window:
        attention = replace(attention, kv_heads=2 * attention.kv_heads, sinks=_SINKS)
        parts.check_kv_heads(config, attention.heads, attention.kv_heads)
    return replace(
        attention,
        value_dim=value_dim,
        value_scale=config.get("attention_value_scale", float, 1.0),
        qkv_bias=config.get("attention_bias", bool),
    )


def _heads_by_layer(config: Config, attention: AttentionSpec) -> list[int]:
    key, count = "num_attention_heads_per_layer", parts.layer_count(config)
    by_layer: list[int] = config.get(key, list[int], [attention.heads] * count)
    if len(by_layer) != count or min(by_layer) < 1:
        raise config.error(f"{key} must have a number above zero for each of {count} layers.", key)
    for heads in by_layer:
        parts.check_kv_heads(config, heads, attention.kv_heads)
    return by_layer


def _normed_attention(config: Config) -> AttentionSpec:
    attention = parts.attention(config, bias=config.get("attention_bias", bool))
    return replace(attention, qk_norms=parts.qk_norms(parts.rms_norm(config)))


def _rotating_if_sliding(attention: AttentionSpec, windows: Sequence[int]) -> list[AttentionSpec]:
    return [replace(attention, window=window, rope=attention.rope if window else None) for window in windows]


def _sigmoid_rule(config: Config, *, renormalize: bool, scale: float = 1.0) -> RoutingRule:
    return RoutingRule(
        top_k=config.size("num_experts_per_tok"), scoring="sigmoid", renormalize=renormalize, scale=scale
    )


def _mixture(config: Config, router: RouterSpec, shared_size: int, shared_module: str) -> MoESpec:
    experts = mixtures.experts(config)
    shared = mixtures.shared_expert(experts, shared_size, shared_module)
    return mixtures.checked(config, MoESpec(router=router, experts=experts, shared=shared))


def _decoder(
    config: Config, attentions: Sequence[AttentionSpec], moe: MoESpec, sparse: Sequence[bool]
) -> TransformerSpec:
    norm = parts.rms_norm(config)
    blocks = [
        parts.block(attention, moe if is_sparse else parts.gated_mlp(config), norm)
        for attention, is_sparse in zip(attentions, sparse, strict=True)
    ]
    return parts.decoder(config, blocks, norm)
