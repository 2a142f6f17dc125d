"""Families that score their experts with a sigmoid and choose them with a bias, as DeepSeek-V3 does."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from trireme.checkpoint.config import Config
from trireme.layers.attention import Attention, AttentionSpec, OutputGate
from trireme.layers.moe import MoESpec
from trireme.loader.planner import Planner
from trireme.models.families import parts
from trireme.models.families.dense import exaone
from trireme.models.families.moe import glm, mixtures
from trireme.models.families.registry import family
from trireme.models.transformer import TransformerSpec

_CHOICE_BIAS = ".mlp.gate.e_score_correction_bias"
_UNGROUPED = {"n_group": 1, "topk_group": 1}


@family("dots1")
def dots1(config: Config) -> TransformerSpec:
    """The layers from max_window_layers on slide."""
    attention = _normed_attention(config)
    numbers = range(parts.layer_count(config))
    sliding = [number >= config.get("max_window_layers", int) for number in numbers]
    windows = parts.layer_windows(config, config.nullable("sliding_window", int), sliding)
    sparse = [number >= config.get("first_k_dense_replace", int, 0) for number in numbers]
    attentions = [replace(attention, window=window) for window in windows]
    return _decoder(config, attentions, mixtures.grouped_mixture(config), sparse)


@family("solar_open")
def solar_open(config: Config) -> TransformerSpec:
    count = parts.layer_count(config)
    attention = replace(parts.attention(config), qkv_bias=config.get("attention_bias", bool))
    return _decoder(config, [attention] * count, mixtures.grouped_mixture(config), [True] * count)


@family("exaone_moe")
def exaone_moe(config: Config) -> TransformerSpec:
    moe = mixtures.grouped_mixture(config.overridden(n_shared_experts=config.get("num_shared_experts", int)))
    sparse = mixtures.sparse_layers(config, dense_by_default=config.get("first_k_dense_replace", int, 0))
    spec = _decoder(config, exaone.attentions(config), moe, sparse)
    return replace(spec, renames={r"\.mlp\.e_score_correction_bias": _CHOICE_BIAS}, harmless=mixtures.MTP_MODULES)


@family("hy_v3")
def hy_v3(config: Config) -> TransformerSpec:
    routing = _UNGROUPED | {"norm_topk_prob": True, "routed_scaling_factor": config.get("router_scaling_factor", float)}
    moe = mixtures.grouped_mixture(config.overridden(**routing))
    bias = config.get("mlp_bias", bool)
    shared_size = moe.experts.size * config.get("num_shared_experts", int)
    moe = replace(moe, shared=mixtures.shared_expert(moe.experts, shared_size, "shared_experts", bias=bias))
    sparse = mixtures.sparse_layers(config, dense_by_default=1)
    spec = _decoder(config, [_normed_attention(config)] * len(sparse), moe, sparse, mlp_bias=bias)
    renames = {
        r"\.mlp\.router\.gate\.": ".mlp.gate.",
        r"\.mlp\.(expert_bias|e_score_correction_bias)": _CHOICE_BIAS,
        r"\.mlp\.shared_mlp\.": ".mlp.shared_experts.",
    }
    return replace(spec, renames=renames, harmless=mixtures.unused_layers(config))


@family("minicpm5_moe")
def minicpm5_moe(config: Config) -> TransformerSpec:
    if not config.get("use_gated_attention", bool, True):
        problem = "use_gated_attention is false, which is not supported. Use a checkpoint with gated attention."
        raise config.error(problem, "use_gated_attention")
    attention = replace(parts.attention(config, bias=config.get("attention_bias", bool)), gate=OutputGate())
    sparse = mixtures.sparse_layers(config, dense_by_default=config.get("first_k_dense_replace", int, 1))
    spec = _decoder(config, [attention] * len(sparse), mixtures.grouped_mixture(config), sparse)
    return replace(spec, renames={r"\.q_gate_proj\b": ".q_proj"})


@family("kolibri1")
def kolibri1(config: Config) -> TransformerSpec:
    """Its bias is added to the router's logits. It also norms each branch's output."""
    norm = parts.rms_norm(config)
    moe = mixtures.grouped_mixture(config.overridden(**_UNGROUPED, routed_scaling_factor=1.0))
    moe = replace(
        moe,
        router=replace(moe.router, rule=replace(moe.router.rule, bias_on_logits=True)),
        shared=mixtures.shared_expert(
            moe.experts, config.get("shared_expert_intermediate_size", int), "shared_experts"
        ),
    )
    blocks = [
        parts.sandwich(parts.block(attention, moe, norm), norm, "post_self_attn_layernorm", "post_mlp_layernorm")
        for attention in exaone.attentions(config.overridden(sliding_window_pattern=5))
    ]
    renames = {
        r"\.moe\.router\.expert_bias": _CHOICE_BIAS,
        r"\.post_attn_norm\.": ".post_self_attn_layernorm.",
        r"\.post_ffn_norm\.": ".post_mlp_layernorm.",
    }
    return replace(parts.decoder(config, blocks, norm), renames=renames)


@family("param2moe")
@family("sarvam_moe")
def renamed_glm4_moe(config: Config) -> TransformerSpec:
    """GLM-4.5, published under other names and with its Q, K and V fused."""
    spec = glm.glm4_moe(config)
    blocks = tuple(replace(block, mixer=_FusedIfStoredSo(**vars(block.mixer))) for block in spec.blocks)
    renames = {
        r"^word_embeddings\b": "embed_tokens",
        r"\.attention\.": ".self_attn.",
        r"\.self_attn\.dense\b": ".self_attn.o_proj",
        r"\.query_layernorm\.": ".q_norm.",
        r"\.key_layernorm\.": ".k_norm.",
        r"\.mlp\.gate\.expert_bias": _CHOICE_BIAS,
    }
    return replace(spec, blocks=blocks, renames=renames)


@dataclass(frozen=True, kw_only=True)
class _FusedIfStoredSo(AttentionSpec):
    """transformers splits the fused module as it loads, and can save either form."""

    def build(self, planner: Planner, hidden_size: int) -> Attention:
        fused = "self_attn.query_key_value"
        is_fused = planner.first_stored((fused, self.qkv_names[0]), ".weight") == fused
        return Attention(replace(self, qkv_names=(fused,)) if is_fused else self, planner, hidden_size)


def _normed_attention(config: Config) -> AttentionSpec:
    attention = parts.attention(config, bias=config.get("attention_bias", bool))
    return replace(attention, qk_norms=parts.qk_norms(parts.rms_norm(config)))


def _decoder(
    config: Config, attentions: Sequence[AttentionSpec], moe: MoESpec, sparse: Sequence[bool], mlp_bias: bool = False
) -> TransformerSpec:
    norm = parts.rms_norm(config)
    blocks = [
        parts.block(attention, moe if is_sparse else parts.gated_mlp(config, bias=mlp_bias), norm)
        for attention, is_sparse in zip(attentions, sparse, strict=True)
    ]
    return parts.decoder(config, blocks, norm)
