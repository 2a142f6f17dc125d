"""The text model of Llama 4."""

from dataclasses import replace

from trireme.checkpoint.config import Config
from trireme.kernels.experts import RoutingRule
from trireme.kernels.operations import QueryScaling
from trireme.layers.attention import AttentionSpec
from trireme.layers.mlp import MLPSpec
from trireme.layers.moe import MoESpec, RouterSpec
from trireme.models.families import parts
from trireme.models.families.moe import mixtures
from trireme.models.families.registry import family
from trireme.models.transformer import TransformerSpec


@family("llama4_text")
def llama4_text(config: Config) -> TransformerSpec:
    norm = parts.rms_norm(config)
    step = config.size("interleave_moe_layer_step")
    moe_layers = config.get("moe_layers", list[int], range(step - 1, parts.layer_count(config), step))
    moe = _mixture(config)
    mlp = MLPSpec(
        size=config.size("intermediate_size_mlp"),
        activation=parts.activation(config),
        input_names=("feed_forward.gate_proj", "feed_forward.up_proj"),
        output_name="feed_forward.down_proj",
    )
    blocks = [
        parts.block(attention, moe if number in moe_layers else mlp, norm)
        for number, attention in enumerate(_attentions(config))
    ]
    return parts.decoder(config, blocks, norm)


def _attentions(config: Config) -> list[AttentionSpec]:
    """Layers with a rope attend within chunks. The others attend to everything, more sharply as it grows."""
    with_rope = parts.interleaved(parts.attention(config, bias=config.get("attention_bias", bool)))
    without_rope = replace(with_rope, rope=None)
    if config.get("use_qk_norm", bool):
        norms = parts.qk_norms(replace(parts.rms_norm(config), learnt=False))
        with_rope = replace(with_rope, qk_norms=norms, qk_norms_after_rope=True)
    if config.get("attn_temperature_tuning", bool | int):  # The first release says 4.
        scaling = QueryScaling(config.get("attn_scale", float), config.size("floor_scale"), offset=1)
        without_rope = replace(without_rope, query_scaling=scaling)
    has_rope = _layers_with_rope(config)
    return [
        replace(with_rope if rotates else without_rope, window=chunk, chunked=chunk > 0)
        for rotates, chunk in zip(has_rope, _chunk_sizes(config, has_rope), strict=True)
    ]


def _layers_with_rope(config: Config) -> list[bool]:
    """Despite its name, no_rope_layers has 1 for a layer with a rope."""
    count = parts.layer_count(config)
    interval = config.size("no_rope_layer_interval")
    given = config.get("no_rope_layers", list[bool], None)
    if given and len(given) < count:
        raise config.error(f"no_rope_layers must have 0 or 1 for each of {count} layers.", "no_rope_layers")
    return given[:count] if given else [(number + 1) % interval > 0 for number in range(count)]


def _chunk_sizes(config: Config, has_rope: list[bool]) -> list[int]:
    """For each layer, or 0 for full attention."""
    size = config.nullable("attention_chunk_size", int) or 0
    by_default = ["chunked_attention" if rotates else "full_attention" for rotates in has_rope]
    kinds = config.get("layer_types", list[str], by_default)
    if len(kinds) != len(has_rope) or not set(kinds) <= {"chunked_attention", "full_attention"}:
        problem = f"layer_types must say chunked_attention or full_attention for each of {len(has_rope)} layers."
        raise config.error(problem, "layer_types")
    return [size if kind == "chunked_attention" else 0 for kind in kinds]


def _mixture(config: Config) -> MoESpec:
    router = RouterSpec(
        rule=RoutingRule(top_k=config.size("num_experts_per_tok"), scoring="sigmoid"), names=("router",)
    )
    experts = replace(mixtures.experts(config, "intermediate_size"), scales_input=True)
    shared = mixtures.shared_expert(experts, experts.size, "shared_expert")
    return mixtures.checked(config, MoESpec(router=router, experts=experts, shared=shared, prefixes=("feed_forward.",)))
