"""GPT-J."""

from dataclasses import replace

from trireme.checkpoint.config import Config
from trireme.layers.attention import AttentionSpec
from trireme.layers.block import BlockSpec
from trireme.layers.embedding import EmbeddingSpec
from trireme.layers.rope_config import Rope
from trireme.models.families import gpt_parts, parts
from trireme.models.families.registry import family
from trireme.models.transformer import TransformerSpec

_THETA = 10000.0


@family("gptj")
def gptj(config: Config) -> TransformerSpec:
    return _decoder(config, _attention(config, ("attn.q_proj", "attn.k_proj", "attn.v_proj")))


def _attention(config: Config, qkv_names: tuple[str, ...]) -> AttentionSpec:
    size = gpt_parts.sizes(config)
    dim = config.size("rotary_dim")
    if dim % 2 or dim > size.head_dim:
        problem = f"a rotary embedding cannot turn {dim} of a head's {size.head_dim} dimensions. Fix the sizes."
        raise config.error(problem, "rotary_dim")
    context = config.size(gpt_parts.POSITIONS)
    rope = Rope("default", dim, _THETA, context, context, interleaved=True)
    return replace(gpt_parts.attention(size, qkv_names, "attn.out_proj", bias=False), rope=rope)


def _decoder(config: Config, attention: AttentionSpec) -> TransformerSpec:
    size = gpt_parts.sizes(config)
    activation = parts.activation(config, "activation_function")
    mlp = gpt_parts.mlp(config.size("n_inner", 4 * size.hidden), activation, names=("mlp.fc_in", "mlp.fc_out"))
    block = BlockSpec(style="parallel", mixer_norm=gpt_parts.norm(config, "ln_1"), mixer=attention, mlp=mlp)
    context = config.size(gpt_parts.POSITIONS)
    final_norm = gpt_parts.norm(config, "ln_f")
    spec = gpt_parts.decoder(config, EmbeddingSpec(names=("wte",)), "h.{}.", [block] * size.layers, final_norm, context)
    return replace(spec, head=replace(spec.head, bias=True))
