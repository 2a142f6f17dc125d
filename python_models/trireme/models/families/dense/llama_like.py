"""Families that are Llama but for a few settings, such as a bias, a window or the kind of MLP."""

from dataclasses import replace

from trireme.checkpoint.config import Config
from trireme.layers.embedding import EmbeddingSpec
from trireme.models.families import parts
from trireme.models.families.llama import llama, mistral
from trireme.models.families.registry import family
from trireme.models.transformer import TransformerSpec

family("internlm3")(llama)
family("ministral")(mistral)


@family("iquestcoder")
def iquestcoder(config: Config) -> TransformerSpec:
    config.refuse("clip_qkv", "use_sliding_window")  # As transformers does.
    return llama(config)


@family("arcee")
def arcee(config: Config) -> TransformerSpec:
    norm = parts.rms_norm(config)
    attention = parts.attention(config, bias=config.get("attention_bias", bool))
    mlp = parts.plain_mlp(config, bias=config.get("mlp_bias", bool))
    return parts.decoder(config, [parts.block(attention, mlp, norm)] * parts.layer_count(config), norm)


@family("cwm")
def cwm(config: Config) -> TransformerSpec:
    norm = parts.rms_norm(config)
    attention = parts.attention(config)
    mlp = parts.gated_mlp(config, bias=config.get("mlp_bias", bool))
    windows = parts.windows_with_first_full(config, pattern=4)
    blocks = [parts.block(replace(attention, window=window), mlp, norm) for window in windows]
    return parts.decoder(config, blocks, norm)


@family("seed_oss")
def seed_oss(config: Config) -> TransformerSpec:
    norm = parts.rms_norm(config)
    attention = replace(
        parts.attention(config),
        qkv_bias=config.get("attention_bias", bool),
        output_bias=config.get("attention_out_bias", bool),
    )
    mlp = parts.gated_mlp(config, bias=config.get("mlp_bias", bool))
    return parts.decoder(config, [parts.block(attention, mlp, norm)] * parts.layer_count(config), norm)


@family("vaultgemma")
def vaultgemma(config: Config) -> TransformerSpec:
    """Gemma 2, without the norms on its branches' outputs."""
    norm = replace(parts.rms_norm(config), offset=1.0)
    attention = replace(
        parts.attention(config, bias=config.get("attention_bias", bool)),
        scale=config.positive("query_pre_attn_scalar") ** -0.5,
        softcap=config.nullable("attn_logit_softcapping", float) or 0.0,
    )
    mlp = parts.gated_mlp(config, activation_key="hidden_activation")
    block = replace(parts.block(attention, mlp, norm), mlp_norm=replace(norm, name="pre_feedforward_layernorm"))
    windows = parts.windows_with_last_full(config, pattern=2)
    spec = parts.decoder(config, [replace(block, mixer=replace(attention, window=window)) for window in windows], norm)
    head = replace(spec.head, softcap=config.nullable("final_logit_softcapping", float) or 0.0)
    return replace(spec, embedding=EmbeddingSpec(scale=spec.hidden_size**0.5), head=head)


@family("helium")
def helium(config: Config) -> TransformerSpec:
    norm = parts.rms_norm(config)
    attention = replace(parts.interleaved(parts.attention(config)), qkv_bias=config.get("attention_bias", bool))
    mlp = parts.gated_mlp(config, bias=config.get("mlp_bias", bool))
    return parts.decoder(config, [parts.block(attention, mlp, norm)] * parts.layer_count(config), norm)


@family("nanochat")
def nanochat(config: Config) -> TransformerSpec:
    """Its norms have no weights, and its rope turns the other way."""
    norm = replace(parts.rms_norm(config), learnt=False)
    attention = parts.attention(config, bias=config.get("attention_bias", bool))
    assert attention.rope
    rope = replace(attention.rope, backwards=True)
    attention = replace(attention, rope=rope, qk_norms=parts.qk_norms(norm), qk_norms_after_rope=True)
    mlp = parts.plain_mlp(config, names=("mlp.fc1", "mlp.fc2"))
    spec = parts.decoder(config, [parts.block(attention, mlp, norm)] * parts.layer_count(config), norm)
    head = replace(spec.head, softcap=config.nullable("final_logit_softcapping", float) or 0.0)
    return replace(spec, embedding=EmbeddingSpec(norm=norm), head=head)
