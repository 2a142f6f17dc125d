"""Reads the parts of a model from the config keys that Llama and most later families use.

Each function returns a frozen dataclass. A family changes what differs with `dataclasses.replace`.
"""

from collections.abc import Sequence
from dataclasses import replace

from trireme.checkpoint.config import Config
from trireme.kernels.operations import Activation
from trireme.layers.attention import AttentionSpec
from trireme.layers.block import BlockSpec
from trireme.layers.embedding import EmbeddingSpec, HeadSpec
from trireme.layers.interfaces import FeedForwardSpec, MixerSpec
from trireme.layers.mlp import MLPSpec
from trireme.layers.norm import NormSpec
from trireme.layers.rope_config import read_rope, ropes_by_layer_type
from trireme.models.families.registry import NotNative
from trireme.models.transformer import TransformerSpec

# transformers' names for the activations that the kernels have.
ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "relu2": "relu2",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_accurate": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def layer_count(config: Config) -> int:
    return config.size("num_hidden_layers")


def rms_norm(config: Config) -> NormSpec:
    """Without a name: `block` and `decoder` give it one."""
    return NormSpec("", config.get("rms_norm_eps", float))


def activation(config: Config, key: str = "hidden_act") -> Activation:
    name = config.get(key, str)
    if name not in ACTIVATIONS:
        raise NotNative(f"{key} {name}")
    return ACTIVATIONS[name]


def attention(config: Config, *, bias: bool = False, partial_rope: bool = False) -> AttentionSpec:
    """Causal grouped-query attention with a rotary embedding. `bias` is for all four projections.

    With `partial_rope`, the config's partial_rotary_factor says how much of each head is rotated.
    """
    heads = config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", heads)
    head_dim = config.size("head_dim", config.size("hidden_size") // heads)
    check_kv_heads(config, heads, kv_heads)
    config.refuse("use_bidirectional_attention")
    if not config.get("is_causal", bool, True):
        raise config.error(
            "is_causal is false, and only causal attention is supported. Use another checkpoint.", "is_causal"
        )
    rope = read_rope(config, head_dim, config.size("max_position_embeddings"), partial=partial_rope)
    return AttentionSpec(heads=heads, kv_heads=kv_heads, head_dim=head_dim, rope=rope, qkv_bias=bias, output_bias=bias)


def attentions_by_layer_type(
    config: Config, *, bias: bool = False, partial_rope: bool = False, sliding_by_default: Sequence[bool] = ()
) -> list[AttentionSpec]:
    """One for each layer, where rope_parameters has a rope, or a null for none, under each name in layer_types."""
    ropes = ropes_by_layer_type(config, config.defaults.get("ropes_by_layer_type", {}))
    sliding = sliding_layers(config, sliding_by_default or [False] * layer_count(config))

    def of_type(slides: bool) -> AttentionSpec:
        kind = "sliding_attention" if slides else "full_attention"
        if kind not in ropes:
            raise config.error(f"rope_parameters has no {kind}. Add it.", "rope_parameters")
        own = config.overridden(rope_scaling=None, rope_parameters=ropes[kind], original_max_position_embeddings=None)
        plain = attention(own, bias=bias, partial_rope=partial_rope)
        window = config.nullable("sliding_window", int) if slides else None
        return replace(plain, rope=None if ropes[kind] is None else plain.rope, window=window or 0)

    return [of_type(slides) for slides in sliding]


def interleaved(attention: AttentionSpec) -> AttentionSpec:
    """The same, with a rope that pairs neighbouring dimensions."""
    assert attention.rope
    return replace(attention, rope=replace(attention.rope, interleaved=True))


def qk_norms(
    norm: NormSpec, query: str = "self_attn.q_norm", key: str = "self_attn.k_norm"
) -> tuple[NormSpec, NormSpec]:
    return replace(norm, name=query), replace(norm, name=key)


def check_kv_heads(config: Config, heads: int, kv_heads: int) -> None:
    if heads % kv_heads:
        raise config.error(f"{heads} heads cannot share {kv_heads} KV heads evenly. Fix the counts.")


def gated_mlp(config: Config, *, bias: bool = False, activation_key: str = "hidden_act") -> MLPSpec:
    return MLPSpec(size=config.size("intermediate_size"), activation=activation(config, activation_key), bias=bias)


def plain_mlp(
    config: Config, *, bias: bool = False, names: tuple[str, str] = ("mlp.up_proj", "mlp.down_proj")
) -> MLPSpec:
    """An MLP without a gate."""
    return replace(gated_mlp(config, bias=bias), gated=False, input_names=names[:1], output_name=names[1])


def block(mixer: MixerSpec, mlp: FeedForwardSpec, norm: NormSpec) -> BlockSpec:
    """A pre-norm block with two such norms, under Llama's names."""
    return BlockSpec(
        mixer_norm=replace(norm, name="input_layernorm"),
        mixer=mixer,
        mlp_norm=replace(norm, name="post_attention_layernorm"),
        mlp=mlp,
    )


def sandwich(block: BlockSpec, norm: NormSpec, after_mixer: str, after_mlp: str) -> BlockSpec:
    """The block, with such norms of these names on the outputs of its two branches."""
    output_norms = replace(norm, name=after_mixer), replace(norm, name=after_mlp)
    return replace(block, style="sandwich", output_norms=output_norms)


def output_norm_block(mixer: MixerSpec, mlp: FeedForwardSpec, norm: NormSpec) -> BlockSpec:
    """x + norm(f(x)), under OLMo 2's names."""
    unnormed = BlockSpec(mixer_norm=None, mixer=mixer, mlp=mlp)
    return sandwich(unnormed, norm, "post_attention_layernorm", "post_feedforward_layernorm")


def parallel(block: BlockSpec) -> BlockSpec:
    """The block, with its MLP beside its mixer. Both read the first norm."""
    return replace(block, style="parallel", mlp_norm=None)


def sliding_layers(config: Config, by_default: Sequence[bool]) -> list[bool]:
    """Whether each layer has a sliding window, as the config's layer_types say if it has them."""
    if (kinds := config.get("layer_types", list[str], None)) is None:
        return list(by_default)
    if len(kinds) != len(by_default) or not set(kinds) <= {"sliding_attention", "full_attention"}:
        problem = f"layer_types must say sliding_attention or full_attention for each of {len(by_default)} layers."
        raise config.error(problem, "layer_types")
    return [kind == "sliding_attention" for kind in kinds]


def layer_windows(config: Config, window: int | None, sliding_by_default: Sequence[bool]) -> list[int]:
    """Each layer's sliding window, or 0 for full attention. The config's layer_types, if it has them, say which."""
    return [(window or 0) if slides else 0 for slides in sliding_layers(config, sliding_by_default)]


def windows_with_last_full(config: Config, pattern: int) -> list[int]:
    """As `layer_windows`, where by default the last of every `pattern` layers has full attention."""
    sliding = [(number + 1) % pattern > 0 for number in range(layer_count(config))]
    return layer_windows(config, config.nullable("sliding_window", int), sliding)


def windows_with_first_full(config: Config, pattern: int) -> list[int]:
    """As `layer_windows`, where by default the first of every `pattern` layers has full attention."""
    sliding = [number % pattern > 0 for number in range(layer_count(config))]
    return layer_windows(config, config.nullable("sliding_window", int), sliding)


def numbered(blocks: Sequence[BlockSpec], prefix: str) -> tuple[BlockSpec, ...]:
    """Gives each block its prefix. That has {} for the block's number."""
    return tuple(replace(block, prefix=prefix.format(number)) for number, block in enumerate(blocks))


def decoder(config: Config, blocks: Sequence[BlockSpec], norm: NormSpec) -> TransformerSpec:
    """A whole model of these blocks, with such a norm as its final one, under Llama's names."""
    rope_contexts = [block.mixer.rope.context for block in blocks if block.mixer.rope]
    return TransformerSpec(
        family=config.get("model_type", str),
        vocab_size=config.size("vocab_size"),
        hidden_size=config.size("hidden_size"),
        context=max(rope_contexts, default=config.size("max_position_embeddings")),
        embedding=EmbeddingSpec(),
        blocks=numbered(blocks, "layers.{}."),
        head=HeadSpec(tied=config.get("tie_word_embeddings", bool, False), norm=replace(norm, name="norm")),
    )
