"""GLM-4.7-Flash and GLM-5."""

from dataclasses import replace

from trireme.checkpoint.config import Config
from trireme.models.families import parts
from trireme.models.families.latent import latent_parts
from trireme.models.families.moe import mixtures
from trireme.models.families.registry import family
from trireme.models.transformer import TransformerSpec


@family("glm4_moe_lite")
def glm4_moe_lite(config: Config) -> TransformerSpec:
    attention = latent_parts.attention(config, interleaved=latent_parts.rope_interleave(config))
    sparse = mixtures.sparse_layers(config, dense_by_default=1)
    blocks = latent_parts.blocks(config, attention, mixtures.grouped_mixture(config), sparse)
    return latent_parts.decoder(config, blocks)


@family("glm_moe_dsa")
def glm_moe_dsa(config: Config) -> TransformerSpec:
    attention = latent_parts.indexed_attention(config, interleaved_indexer=True)
    reusing = replace(attention, indexer=None, reuses_indexer=True)
    sparse = mixtures.sparse_layers(config, config.get("first_k_dense_replace", int))
    blocks = latent_parts.blocks(config, attention, mixtures.grouped_mixture(config), sparse)
    indexed = _indexed_layers(config)
    if not indexed[0]:
        raise config.error("the first layer has no earlier indexer to share. Give it its own.", "indexer_types")
    blocks = [block if own else replace(block, mixer=reusing) for block, own in zip(blocks, indexed, strict=True)]
    spec = latent_parts.decoder(config, blocks)
    sharing = "|".join(str(number) for number, own in enumerate(indexed) if not own)
    unused = {rf"layers\.({sharing})\.self_attn\.indexer\..*": "the indexer of a layer that shares an earlier one"}
    return replace(spec, harmless=spec.harmless | unused)


def _indexed_layers(config: Config) -> list[bool]:
    """For each layer, whether it has an indexer of its own. A config can say so in three ways."""
    key = "indexer_types" if config.nullable("indexer_types", list[str]) else "index_topk_pattern"
    count = parts.layer_count(config)
    if isinstance(letters := config.values.get(key), str):
        config = config.overridden(**{key: [{"F": "full", "S": "shared"}.get(letter, letter) for letter in letters]})
    if (kinds := config.nullable(key, list[str])) is not None:
        if len(kinds) < count or not set(kinds) <= {"full", "shared"}:
            raise config.error(f"{key} must say full or shared for each of {count} layers.", key)
        return [kind == "full" for kind in kinds[:count]]  # Any others are for layers that draft tokens.
    period = max(config.get("index_topk_freq", int, 1), 1)
    offset = config.get("index_skip_topk_offset", int, 2)
    return [max(number - offset + 1, 0) % period == 0 for number in range(count)]
