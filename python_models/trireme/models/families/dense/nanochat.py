"""nanochat, whose norms have no weights."""

from dataclasses import replace

from trireme.checkpoint.config import Config
from trireme.layers.embedding import EmbeddingSpec
from trireme.models.families import parts
from trireme.models.families.registry import family
from trireme.models.transformer import TransformerSpec


@family("nanochat")
def nanochat(config: Config) -> TransformerSpec:
    norm = replace(parts.rms_norm(config), learnt=False)
    attention = parts.attention(config, bias=config.get("attention_bias", bool))
    assert attention.rope
    rope = replace(attention.rope, backwards=True)
    attention = replace(attention, rope=rope, qk_norms=parts.qk_norms(norm), qk_norms_after_rope=True)
    mlp = parts.plain_mlp(config, names=("mlp.fc1", "mlp.fc2"))
    spec = parts.decoder(config, [parts.block(attention, mlp, norm)] * parts.layer_count(config), norm)
    head = replace(spec.head, softcap=config.nullable("final_logit_softcapping", float) or 0.0)
    return replace(spec, embedding=EmbeddingSpec(norm=norm), head=head)
