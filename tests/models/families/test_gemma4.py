"""Gemma 4's text model. test_wrappers.py tests its promises, inside the multimodal one."""

import pytest
import torch
import transformers

from tests.support import tiny
from tests.support.adapters import adapt
from tests.support.engine import FIELDS, PROMPTS, LocalEngine, assert_agree, expected_of
from tests.support.native import assert_agrees
from trireme import LoadError
from trireme.checkpoint.bundle import Bundle
from trireme.checkpoint.source import Source
from trireme.config.options import ModelOptions
from trireme.models.families import read_spec
from trireme.preflight.check import check
from trireme.preflight.setup import prepare


def report(folder, **flags):
    return check(prepare(ModelOptions.parse({"model_id": folder, **flags})))


def test_as_the_small_ones_were_published(tmp_path):
    """Their config has global_head_dim, and their layers that share a cache still have keys' and values' weights."""
    checkpoint = tiny.model(tmp_path, "gemma4_text", attention_k_eq_v=False)
    spare = {f"model.layers.3.self_attn.{name}.weight": torch.ones(36, 72) for name in ("k_proj", "v_proj", "k_norm")}
    checkpoint.resave(lambda tensors: tensors | spare)
    checkpoint.edit(drop=["per_layer_config"], global_head_dim=24, num_global_key_value_heads=1)
    assert_agrees(checkpoint, shards=())


def test_as_the_large_ones_were_published(tmp_path):
    settings = tiny.GEMMA4_EXPERTS | {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0}
    checkpoint = tiny.model(tmp_path, "gemma4_text", **settings | {"num_hidden_layers": 2, "layer_types": None})
    checkpoint.edit(drop=["per_layer_config", "layer_types"], global_head_dim=24, num_global_key_value_heads=1)
    assert_agrees(checkpoint, shards=())
    checkpoint.resave(lambda tensors: {name.replace(".experts.", ".moe.experts."): tensors[name] for name in tensors})
    assert report(tmp_path).memory.fits  # As some quantizers name the experts.


@pytest.mark.parametrize("family", ["gemma3_text", "gemma4_text", "olmo3"])
def test_a_flat_rope_s_keys_beside_those_of_each_layer_type_change_nothing(tmp_path, family):
    """Some releases of transformers save them."""
    config = transformers.AutoConfig.for_model(family, **tiny.settings_of(family))
    config.rope_parameters["sliding_attention"]["rope_theta"] = 77.0
    config.save_pretrained(tmp_path)
    expected = read_spec(Bundle(Source(tmp_path)))
    ropes = config.rope_parameters | {"rope_theta": None, "rope_type": "default"}
    tiny.Checkpoint(tmp_path, None).edit(rope_parameters=ropes)
    assert read_spec(Bundle(Source(tmp_path))) == expected


def test_an_adapter_beside_the_base(tmp_path):
    base = tiny.model(tmp_path / "base", "gemma4_text")
    adapter = adapt(base, tmp_path / "adapter")
    engine = LocalEngine(base.folder, lora_adapters=f"own={adapter.folder}", num_shard=2)
    each = [{"adapter_id": "own"}, {}, {"adapter_id": "own"}]
    adapted, plain = expected_of(adapter.model), expected_of(base.model)
    assert_agree(engine.generate(PROMPTS, each, **FIELDS), [adapted[0], plain[1], adapted[2]])


def test_check_counts_no_cache_for_layers_that_share_one(tmp_path):
    checkpoint = tiny.model(tmp_path, "gemma4_text", sliding_window=256)
    memory = report(tmp_path, max_total_tokens=256).memory
    sliding, full = 3 * 12, 1 * 24  # KV heads times their size.
    assert memory.cache_for_one_request == 256 * 2 * (2 * sliding + full) * 4
    stored = sum(tensor.nbytes for name, tensor in checkpoint.model.state_dict().items() if "lm_head" not in name)
    assert memory.weights == pytest.approx(stored, rel=0.01)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention is set"),
        ({"num_kv_shared_layers": 4}, "Lower num_kv_shared_layers"),
        ({"vocab_size_per_layer_input": 300}, "some tokens have no per-layer embedding"),
        ({"per_layer_config": {"full_attention": {"head_dim": 24}}}, "must be layers' numbers"),
        ({"rope_parameters": {"sliding_attention": {"rope_theta": 100}}}, "no entry for full_attention"),
    ],
)
def test_refusals(tmp_path, settings, message):
    (tmp_path / "config.json").write_text("{}")
    tiny.Checkpoint(tmp_path, None).edit(model_type="gemma4_text", **tiny.settings_of("gemma4_text") | settings)
    with pytest.raises(LoadError, match=message):
        report(tmp_path)
