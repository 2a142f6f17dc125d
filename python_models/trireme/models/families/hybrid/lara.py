"""Lara Mini: the gated delta rule, sliding attention with a rope and full attention without one, all with experts."""

from dataclasses import replace

from trireme.checkpoint.config import Config
from trireme.layers.interfaces import MixerSpec
from trireme.models.families import parts
from trireme.models.families.hybrid import hybrid_parts, qwen
from trireme.models.families.moe import mixtures
from trireme.models.families.registry import family
from trireme.models.transformer import TransformerSpec

_PATTERN = ("linear_attention", "sliding_attention", "linear_attention", "full_attention", "sliding_attention")


@family("lara_mini")
def lara_mini(config: Config) -> TransformerSpec:
    norm = parts.rms_norm(config)
    attention = replace(parts.attention(config, bias=config.get("attention_bias", bool)), qk_norms=parts.qk_norms(norm))
    kinds: dict[str, MixerSpec] = {
        "linear_attention": replace(qwen.delta_net(config), fused_name="in_proj"),
        "sliding_attention": replace(attention, window=config.size("sliding_window")),
        "full_attention": replace(attention, rope=None),
    }
    by_default = [_PATTERN[number % len(_PATTERN)] for number in range(parts.layer_count(config))]
    routed = mixtures.softmax_mixture(config, renormalize=config.get("norm_topk_prob", bool))
    shared_size = config.get("shared_expert_intermediate_size", int)
    moe = replace(routed, shared=mixtures.shared_expert(routed.experts, shared_size, "shared_expert"))
    blocks = [parts.block(mixer, moe, norm) for mixer in hybrid_parts.by_layer_type(config, kinds, by_default)]
    return replace(parts.decoder(config, blocks, norm), renames={r"\.out_norm\.": ".norm."})
