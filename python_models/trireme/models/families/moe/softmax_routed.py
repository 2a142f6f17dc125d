"""Families that choose their experts under a softmax, as Mixtral does."""

from dataclasses import replace

from trireme.checkpoint.config import Config
from trireme.layers.moe import MoESpec
from trireme.models.families import parts
from trireme.models.families.dense import ernie, hunyuan, olmo
from trireme.models.families.moe import mixtures
from trireme.models.families.registry import NotNative, family
from trireme.models.transformer import TransformerSpec


@family("olmoe")
def olmoe(config: Config) -> TransformerSpec:
    norm = parts.rms_norm(config)
    attention = replace(olmo.attention(config), clip_qkv=config.nullable("clip_qkv", float) or 0.0)
    block = parts.block(attention, _olmo_mixture(config), norm)
    return parts.decoder(config, [block] * parts.layer_count(config), norm)


@family("flex_olmo")
def flex_olmo(config: Config) -> TransformerSpec:
    norm = parts.rms_norm(config)
    block = parts.output_norm_block(olmo.attention(config), _olmo_mixture(config), norm)
    return parts.decoder(config, [block] * parts.layer_count(config), norm)


@family("mellum")
def mellum(config: Config) -> TransformerSpec:
    norm = parts.rms_norm(config)
    attentions = parts.attentions_by_layer_type(config, bias=config.get("attention_bias", bool))
    moe = mixtures.softmax_mixture(config, renormalize=config.get("norm_topk_prob", bool))
    blocks = [
        parts.block(replace(attention, qk_norms=parts.qk_norms(norm)), moe if sparse else parts.gated_mlp(config), norm)
        for attention, sparse in zip(attentions, mixtures.sparse_layers(config, dense_by_default=0), strict=True)
    ]
    return replace(parts.decoder(config, blocks, norm), harmless=mixtures.MTP_MODULES)


@family("aria_text")
def aria_text(config: Config) -> TransformerSpec:
    """hidden_act and mlp_bias are only for its shared expert."""
    norm = parts.rms_norm(config)
    counts = {"num_experts": config.size("moe_num_experts"), "num_experts_per_tok": config.size("moe_topk")}
    moe = mixtures.softmax_mixture(config.overridden(**counts), renormalize=True, size_key="intermediate_size")
    shared_size = moe.experts.size * config.get("moe_num_shared_experts", int)
    moe = replace(
        moe,
        router=replace(moe.router, names=("router",)),
        experts=replace(moe.experts, activation="silu"),
        shared=mixtures.shared_expert(moe.experts, shared_size, "shared_experts", bias=config.get("mlp_bias", bool)),
    )
    block = parts.block(parts.attention(config, bias=config.get("attention_bias", bool)), moe, norm)
    renames = {r"\.experts\.fc1\.weight": ".experts.gate_up_proj", r"\.experts\.fc2\.weight": ".experts.down_proj"}
    return replace(parts.decoder(config, [block] * parts.layer_count(config), norm), renames=renames)


@family("ernie4_5_moe")
def ernie4_5_moe(config: Config) -> TransformerSpec:
    """use_bias is for all but the routed experts."""
    if config.get("moe_norm_min", float) > config.defaults["moe_norm_min"]:  # A floor under the sum of the scores.
        raise NotNative("moe_norm_min")
    norm = parts.rms_norm(config)
    bias = config.get("use_bias", bool)
    moe = mixtures.softmax_mixture(config, renormalize=True)
    choice_bias_names = ("moe_statics.e_score_correction_bias", "gate.moe_statics.e_score_correction_bias")
    shared_size = moe.experts.size * config.get("moe_num_shared_experts", int)
    moe = replace(
        moe,
        router=replace(moe.router, choice_bias_names=choice_bias_names),
        shared=mixtures.shared_expert(moe.experts, shared_size, "shared_experts", bias=bias),
    )
    attention = ernie.attention(config)
    dense = parts.gated_mlp(config, bias=bias)
    blocks = [parts.block(attention, moe if sparse else dense, norm) for sparse in _ernie_sparse_layers(config)]
    spec = parts.decoder(config, blocks, norm)
    return replace(spec, head=replace(spec.head, bias=bias), harmless=mixtures.MTP_MODULES)


@family("hunyuan_v1_moe")
def hunyuan_v1_moe(config: Config) -> TransformerSpec:
    norm = parts.rms_norm(config)
    attention = hunyuan.attention(config)
    counts = zip(_for_each_layer(config, "num_experts"), _for_each_layer(config, "moe_topk"), strict=True)
    blocks = [parts.block(attention, _hunyuan_mixture(config, count, top_k), norm) for count, top_k in counts]
    return parts.decoder(config, blocks, norm)


def _olmo_mixture(config: Config) -> MoESpec:
    renormalize = config.get("norm_topk_prob", bool)
    return mixtures.softmax_mixture(config, renormalize=renormalize, size_key="intermediate_size")


def _ernie_sparse_layers(config: Config) -> list[bool]:
    count = parts.layer_count(config)
    first = config.get("moe_layer_start_index", int)
    last = config.get("moe_layer_end_index", int)
    last = count - 1 if last == -1 else last
    interval = config.size("moe_layer_interval")
    return [first <= number <= last and (number + 1) % interval == 0 for number in range(count)]


def _hunyuan_mixture(config: Config, count: int, top_k: int) -> MoESpec:
    layer = config.overridden(num_local_experts=count, num_experts_per_tok=top_k)
    moe = mixtures.softmax_mixture(layer, renormalize=True, size_key="intermediate_size")
    shared = mixtures.shared_expert(moe.experts, moe.experts.size, "shared_mlp")
    return replace(moe, router=replace(moe.router, names=("gate.wg",)), shared=shared)


def _for_each_layer(config: Config, key: str) -> list[int]:
    """Of a setting that is one number, or a list of them."""
    count = parts.layer_count(config)
    value = config.get(key, int | list[int])
    numbers: list[int] = value[:count] if isinstance(value, list) else [value] * count
    if len(numbers) < count:
        raise config.error(f"{key} must be one number, or have one for each of {count} layers.", key)
    return numbers
