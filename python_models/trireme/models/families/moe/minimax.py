"""MiniMax-M2."""

from dataclasses import replace

from trireme.checkpoint.config import Config
from trireme.kernels.experts import RoutingRule
from trireme.layers.moe import MoESpec, RouterSpec
from trireme.models.families import parts
from trireme.models.families.moe import mixtral, mixtures
from trireme.models.families.registry import family
from trireme.models.transformer import TransformerSpec


@family("minimax_m2")
def minimax_m2(config: Config) -> TransformerSpec:
    """One norm spans all its query heads, and another all its key heads."""
    if config.nullable("rotary_dim", int) and config.values.get("partial_rotary_factor") is None:
        config = config.overridden(partial_rotary_factor=config.size("rotary_dim") / config.size("head_dim"))
    norm = parts.rms_norm(config)
    attention = parts.attention(config, partial_rope=True)
    attention = replace(attention, qk_norms=parts.qk_norms(norm), qk_norm_style="whole")
    rule = RoutingRule(top_k=config.size("num_experts_per_tok"), scoring="sigmoid", renormalize=True)
    router = RouterSpec(rule=rule, choice_bias_names=("e_score_correction_bias",))
    moe = MoESpec(router=router, experts=mixtures.experts(config, "intermediate_size"), prefixes=mixtral.PREFIXES)
    block = parts.block(attention, mixtures.checked(config, moe), norm)
    return parts.decoder(config, [block] * parts.layer_count(config), norm)
