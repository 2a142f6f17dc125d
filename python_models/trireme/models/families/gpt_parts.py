"""Reads the parts of the families from before Llama, which have LayerNorm, biases and an MLP without a gate.

Their first releases spelt their sizes in many ways.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from trireme.checkpoint.config import Config
from trireme.kernels.operations import Activation
from trireme.layers.attention import AttentionSpec
from trireme.layers.block import BlockSpec
from trireme.layers.embedding import EmbeddingSpec, HeadSpec
from trireme.layers.mlp import MLPSpec
from trireme.layers.norm import NormSpec, layer_norm
from trireme.models.families.parts import numbered
from trireme.models.transformer import TransformerSpec

POSITIONS = ("max_position_embeddings", "n_positions")


@dataclass(frozen=True)
class Sizes:
    hidden: int
    heads: int
    layers: int

    @property
    def head_dim(self) -> int:
        return self.hidden // self.heads


def sizes(config: Config) -> Sizes:
    hidden = config.size(("n_embed", "hidden_size", "n_embd"))
    heads = config.size(("num_attention_heads", "n_head"))
    if hidden % heads:
        raise config.error(f"a hidden size of {hidden} does not divide into {heads} heads. Fix the sizes.")
    config.refuse("add_cross_attention")
    return Sizes(hidden, heads, config.size(("num_hidden_layers", "n_layer")))


def norm(config: Config, name: str) -> NormSpec:
    return layer_norm(name, config.get(("layer_norm_epsilon", "layer_norm_eps"), float))


def attention(size: Sizes, qkv_names: tuple[str, ...], output_name: str, bias: bool = True) -> AttentionSpec:
    """Multi-head attention, with no position encoding of its own."""
    return AttentionSpec(
        heads=size.heads,
        kv_heads=size.heads,
        head_dim=size.head_dim,
        qkv_names=qkv_names,
        output_name=output_name,
        qkv_bias=bias,
        output_bias=bias,
    )


def mlp(
    size: int,
    activation: Activation,
    bias: bool = True,
    names: tuple[str, str] = ("mlp.dense_h_to_4h", "mlp.dense_4h_to_h"),  # Megatron's.
) -> MLPSpec:
    return MLPSpec(
        size=size, activation=activation, gated=False, bias=bias, input_names=names[:1], output_name=names[1]
    )


def decoder(
    config: Config,
    embedding: EmbeddingSpec,
    prefix: str,
    blocks: Sequence[BlockSpec],
    final_norm: NormSpec | None,
    context: int,
) -> TransformerSpec:
    """`prefix` has {} for a block's number."""
    return TransformerSpec(
        family=config.get("model_type", str),
        vocab_size=config.size("vocab_size"),
        hidden_size=sizes(config).hidden,
        context=context,
        firm_context=f"the model's position table has room for {context} tokens" if embedding.positions else "",
        embedding=embedding,
        blocks=numbered(blocks, prefix),
        head=HeadSpec(tied=config.get("tie_word_embeddings", bool), norm=final_norm),
    )
