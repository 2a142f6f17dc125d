"""SK Telecom's A.X-K1 and A.X-K2."""

from dataclasses import replace

from trireme.checkpoint.config import Config
from trireme.layers.block import BlockSpec
from trireme.layers.latent.axk import GatedNormBlockSpec, NormedExpertsBlockSpec
from trireme.models.families import parts
from trireme.models.families.latent import latent_parts
from trireme.models.families.moe import mixtures
from trireme.models.families.registry import family
from trireme.models.transformer import TransformerSpec


@family("axk1")
def axk1(config: Config) -> TransformerSpec:
    attention = latent_parts.attention(config, interleaved=latent_parts.rope_interleave(config))
    dense = parts.block(attention, parts.gated_mlp(config), parts.rms_norm(config))
    sparse = NormedExpertsBlockSpec(
        mixer_norm=dense.mixer_norm, mixer=attention, mlp_norm=dense.mlp_norm, mlp=mixtures.grouped_mixture(config)
    )
    spec = latent_parts.decoder(config, [sparse if has_experts else dense for has_experts in _sparse_layers(config)])
    unused = {r"layers\.\d+\.post_mlp_layernorm\.weight": "the experts' norm in a layer that has none"}
    return replace(spec, harmless=spec.harmless | unused, renames={r"\.mlp\.post_mlp_": ".post_mlp_"})


@family("axk2")
def axk2(config: Config) -> TransformerSpec:
    norm = parts.rms_norm(config)
    attention = latent_parts.indexed_attention(config, interleaved_indexer=False)
    attention = replace(attention, query_rank=config.size("q_lora_rank"), gated=True)

    def block(has_experts: bool) -> BlockSpec:
        return GatedNormBlockSpec(
            mixer_norm=replace(norm, name="input_layernorm.norm"),
            mixer=attention,
            mlp_norm=replace(norm, name="post_attention_layernorm.norm" if has_experts else "post_attention_layernorm"),
            mlp=mixtures.grouped_mixture(config) if has_experts else parts.gated_mlp(config),
            gate_rank=config.size("gated_norm_rank"),
            gates_mlp_norm=has_experts,
        )

    spec = latent_parts.decoder(config, [block(has_experts) for has_experts in _sparse_layers(config)])
    # From transformers' names in memory, which adapters have, to those on disk.
    renames = {r"\.q_gate_proj\b": ".q_b_proj", r"\.mlp\.fc1\b": ".W_down", r"\.mlp\.fc2\b": ".W_up"}
    return replace(spec, renames=renames)


def _sparse_layers(config: Config) -> list[bool]:
    sparse = mixtures.sparse_layers(config, config.get("first_k_dense_replace", int, 1))
    period = 1 if config.nullable("mlp_layer_types", list[str]) else config.size("moe_layer_freq", 1)
    return [has_experts and number % period == 0 for number, has_experts in enumerate(sparse)]
