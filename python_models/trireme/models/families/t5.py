"""T5 and flan-T5. They were trained in bfloat16, and their residual stream outgrows float16."""

from dataclasses import replace

from trireme.checkpoint.config import Config
from trireme.checkpoint.quantized.settings import FP4, NF4
from trireme.layers.attention import AttentionSpec, RelativeBias
from trireme.layers.block import BlockSpec
from trireme.layers.cross_attention import CrossAttentionSpec
from trireme.layers.embedding import EmbeddingSpec, HeadSpec
from trireme.layers.mlp import MLPSpec
from trireme.layers.norm import NormSpec
from trireme.models.families.parts import ACTIVATIONS, numbered
from trireme.models.families.registry import family
from trireme.models.transformer import EncoderSpec, TransformerSpec

_CONTEXT = 2048  # Relative positions set no limit of their own.
_EMBEDDING = EmbeddingSpec(names=("shared", "encoder.embed_tokens", "decoder.embed_tokens"))
# By feed_forward_proj: the activation, and whether it gates. "gated-gelu" means the approximation.
_FEED_FORWARDS = {name: (activation, False) for name, activation in ACTIVATIONS.items()}
_FEED_FORWARDS |= {f"gated-{name}": (activation, True) for name, activation in ACTIVATIONS.items()}
_FEED_FORWARDS["gated-gelu"] = ("gelu_tanh", True)


@family("t5")
def t5(config: Config) -> TransformerSpec:
    hidden_size = config.size("d_model")
    vocab_size = config.size("vocab_size")
    # transformers 5 writes true here for every T5, and keeps the old meaning in scale_decoder_outputs.
    tied = config.get("tie_word_embeddings", bool, True)
    return TransformerSpec(
        family="t5",
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        context=_CONTEXT,
        encoder=_encoder(config, vocab_size),
        embedding=replace(_EMBEDDING, own_name="decoder.embed_tokens"),
        blocks=_decoder_blocks(config),
        head=HeadSpec(
            tied=tied,
            norm=_norm(config, "decoder.final_layer_norm"),
            scale=hidden_size**-0.5 if config.get("scale_decoder_outputs", bool, tied) else 1.0,
        ),
        harmless={r"decoder\.block\.0\.layer\.1\.EncDecAttention\.relative_attention_bias\.weight": "never used by T5"},
    )


def _encoder(config: Config, vocab_size: int) -> EncoderSpec:
    start = config.get(("decoder_start_token_id", "pad_token_id"), int)
    if not 0 <= start < vocab_size:
        raise config.error(f"the decoder's start token {start} is not in the vocabulary. Fix that value.")
    block = BlockSpec(
        mixer_norm=_norm(config, "0.layer_norm"),
        mixer=_self_attention(config, "encoder"),
        mlp_norm=_norm(config, "1.layer_norm"),
        mlp=_mlp(config, "1.DenseReluDense"),
    )
    return EncoderSpec(
        embedding=replace(_EMBEDDING, own_name="encoder.embed_tokens"),
        blocks=numbered([block] * config.size("num_layers"), "encoder.block.{}.layer."),
        final_norm=_norm(config, "encoder.final_layer_norm"),
        decoder_start=start,
    )


def _decoder_blocks(config: Config) -> tuple[BlockSpec, ...]:
    """A layer has two mixers, so it is two blocks: self-attention, and then cross-attention with the MLP."""
    cross_attention = CrossAttentionSpec(
        heads=config.size("num_heads"),
        head_dim=config.size("d_kv"),
        scale=1.0,
        qkv_names=("1.EncDecAttention.q", "1.EncDecAttention.k", "1.EncDecAttention.v"),
        output_name="1.EncDecAttention.o",
        overflows_float16=True,
    )
    first = BlockSpec(mixer_norm=_norm(config, "0.layer_norm"), mixer=_self_attention(config, "decoder"))
    second = BlockSpec(
        mixer_norm=_norm(config, "1.layer_norm"),
        mixer=cross_attention,
        mlp_norm=_norm(config, "2.layer_norm"),
        mlp=_mlp(config, "2.DenseReluDense"),
    )
    layers = range(config.size("num_decoder_layers", config.size("num_layers")))
    return tuple(replace(block, prefix=f"decoder.block.{n}.layer.") for n in layers for block in (first, second))


def _self_attention(config: Config, half: str) -> AttentionSpec:
    return AttentionSpec(
        heads=config.size("num_heads"),
        kv_heads=config.size("num_heads"),
        head_dim=config.size("d_kv"),
        scale=1.0,
        causal=half == "decoder",
        relative_bias=RelativeBias(
            name=f"{half}.block.0.layer.0.SelfAttention.relative_attention_bias.weight",
            buckets=config.size("relative_attention_num_buckets"),
            max_distance=config.size("relative_attention_max_distance"),
        ),
        qkv_names=("0.SelfAttention.q", "0.SelfAttention.k", "0.SelfAttention.v"),
        output_name="0.SelfAttention.o",
        overflows_float16=True,
    )


def _mlp(config: Config, module: str) -> MLPSpec:
    activation, gated = config.choice("feed_forward_proj", _FEED_FORWARDS)
    if "dense_act_fn" in config.values:
        activation = config.choice("dense_act_fn", ACTIVATIONS)
    gated = config.get("is_gated_act", bool, gated)
    return MLPSpec(
        size=config.size("d_ff"),
        activation=activation,
        gated=gated,
        input_names=(f"{module}.wi_0", f"{module}.wi_1") if gated else (f"{module}.wi",),
        output_name=f"{module}.wo",
        overflows_float16=True,
        output_spared_by=(NF4, FP4),  # As in transformers.
    )


def _norm(config: Config, name: str) -> NormSpec:
    return NormSpec(name, config.get("layer_norm_epsilon", float))
