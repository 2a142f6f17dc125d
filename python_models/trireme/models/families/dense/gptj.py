"""GPT-J, and CodeGen, which fuses its Q, K and V."""

from dataclasses import replace

from trireme.checkpoint.config import Config
from trireme.layers.attention import AttentionSpec
from trireme.layers.block import BlockSpec
from trireme.layers.embedding import EmbeddingSpec
from trireme.layers.rope_config import Rope
from trireme.models.families import gpt_parts, parts
from trireme.models.families.registry import family
from trireme.models.transformer import TransformerSpec

_CODEGEN_GROUPS = 4  # Of heads. It was trained on so many shards.
_THETA = 10000.0


@family("gptj")
def gptj(config: Config) -> TransformerSpec:
    return _decoder(config, _attention(config, ("attn.q_proj", "attn.k_proj", "attn.v_proj")))


@family("codegen")
def codegen(config: Config) -> TransformerSpec:
    """Each group of heads has its queries, then its values, then its keys."""
    attention = _attention(config, ("attn.qkv_proj",))
    group, rest = divmod(attention.heads, _CODEGEN_GROUPS)
    if rest:
        raise config.error(f"{attention.heads} heads do not make {_CODEGEN_GROUPS} equal groups. Fix n_head.", "n_head")
    queries = [head + 2 * group * (head // group) for head in range(attention.heads)]
    keys = [place + 2 * group for place in queries]
    values = [place + group for place in queries]
    spec = _decoder(config, replace(attention, fused_order=(*queries, *keys, *values)))
    return replace(spec, harmless={r".*\.attn\.causal_mask": "a buffer that is computed, not learnt"})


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
