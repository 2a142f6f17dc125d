"""What flags and adapters do to a mixture of experts, and what is refused."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from tests.support import tiny
from tests.support.adapters import adapt
from tests.support.engine import FIELDS, PROMPTS, LocalEngine, assert_agree, expected_of
from tests.support.native import assert_agrees, assert_same_bits
from tests.support.quantized import projections
from trireme import LoadError
from trireme.checkpoint.headers import Stored
from trireme.checkpoint.quantized.rounding import quantize
from trireme.checkpoint.quantized.settings import INT4, INT8
from trireme.checkpoint.weights import Weights
from trireme.config.options import ModelOptions
from trireme.preflight.check import check
from trireme.preflight.setup import prepare

GLM = {"n_routed_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 37, "head_dim": 20}
ATTENTION_AND_DENSE = ["q_proj", "o_proj", "0.mlp.gate_proj", "0.mlp.down_proj", "shared_experts.up_proj"]


@pytest.fixture
def glm(tmp_path):
    """A dense layer, and then routed and shared experts."""
    return tiny.model(tmp_path / "base", "glm4_moe", **GLM)


def report(folder, **flags):
    return check(prepare(ModelOptions.parse({"model_id": folder, **flags})))


def test_sharding_by_expert(glm, monkeypatch):
    assert_agrees(glm, shards=(2, 3), enable_expert_parallel=True)
    assert_same_bits(glm.folder, monkeypatch, num_shard=2, enable_expert_parallel=True)
    expert = 3 * 72 * 4  # Bytes for each feature of its inner width.
    by_tensor, by_expert = (report(glm.folder, num_shard=2, enable_expert_parallel=flag) for flag in (False, True))
    assert by_expert.memory.weights - by_tensor.memory.weights == (4 * 37 - 7 * 19) * expert


def test_sharding_by_expert_adds_each_bias_once(tmp_path):
    checkpoint = tiny.model(tmp_path, "gpt_oss", num_local_experts=5, num_experts_per_tok=2, head_dim=12)
    assert_agrees(checkpoint, enable_expert_parallel=True)


def test_shards_that_are_cut_between_runs(tmp_path):
    assert_agrees(tiny.model(tmp_path, "mixtral", num_local_experts=3, intermediate_size=9 * 32))


@pytest.mark.parametrize("scheme", [INT8, INT4], ids=["int8", "int4"])
def test_quantizing_while_loading_covers_the_experts_and_spares_the_router(glm, scheme):
    experts = glm.model.model.layers[1].mlp.experts
    weights = [(weight, scheme) for _, _, weight in projections(glm.model)]
    gates, ups = experts.gate_up_proj.data.chunk(2, dim=1)
    weights += [(weight, scheme) for weight in (*gates, *ups, *experts.down_proj.data)]
    weights += [(table.weight.data, INT8) for table in (glm.model.model.embed_tokens, glm.model.lm_head)]
    for weight, own in weights:
        weight.copy_(quantize(weight, range(len(weight)), range(weight.shape[1]), own).dequantized())
    assert_agrees(glm, quantize=scheme.name)


def test_adapters_on_attention_and_dense_layers(glm, tmp_path):
    adapter = adapt(glm, tmp_path / "adapter", target_modules=ATTENTION_AND_DENSE)
    expected = expected_of(adapter.model)
    assert_agree(LocalEngine(adapter.folder).generate(PROMPTS, **FIELDS), expected)
    engine = LocalEngine(glm.folder, lora_adapters=f"one={adapter.folder}", num_shard=2)
    outputs = engine.generate(PROMPTS * 2, [{"adapter_id": "one"}] * 3 + [{}] * 3, **FIELDS)
    assert_agree(outputs, expected + expected_of(glm.model))


@pytest.mark.parametrize("flag", ["model_id", "lora_adapters"])
def test_an_adapter_on_experts_is_refused_by_name(glm, tmp_path, flag):
    targets = {"target_modules": ["q_proj"], "target_parameters": ["mlp.experts.down_proj"]}
    adapter = adapt(glm, tmp_path / "adapter", **targets)
    with pytest.raises(LoadError, match=r"adapts mlp\.experts\.down_proj, .*merge_and_unload"):
        report(glm.folder, **{flag: str(adapter.folder)})

    # As PEFT saved it while each expert was a module.
    module = "base_model.model.model.layers.1.mlp.experts.0.down_proj"
    factors = {f"{module}.lora_A.weight": torch.ones(4, 37), f"{module}.lora_B.weight": torch.ones(72, 4)}
    save_file(factors, adapter.folder / "adapter_model.safetensors")
    adapter.edit("adapter_config.json", target_parameters=None, target_modules=["experts.0.down_proj"])
    with pytest.raises(LoadError, match=r"adapts .*mlp\.experts\.0\.down_proj, .*merge_and_unload"):
        report(glm.folder, **{flag: str(adapter.folder)})


def without(name):
    return lambda checkpoint: checkpoint.resave(drop=[f"model.layers.1.mlp.{name}"])


def with_one_expert_less(tensors):
    return {name: tensor[1:] if name.endswith("experts.down_proj") else tensor for name, tensor in tensors.items()}


def with_integer_experts(tensors):
    return {name: tensor.to(torch.int8) if tensor.dim() == 3 else tensor for name, tensor in tensors.items()}


BROKEN = {
    "more experts": (lambda glm: glm.edit(n_routed_experts=8), r"mlp.gate.weight .* \[7, 72\], but .* \[8, 72\]"),
    "wider experts": (lambda glm: glm.edit(moe_intermediate_size=38), r"experts.0.gate_proj.weight .* \[37, 72\]"),
    "no choice bias": (without("gate.e_score_correction_bias"), "no tensor layers.1.mlp.gate.e_score_correction_bias"),
    "half a stack": (without("experts.gate_up_proj"), "no tensor layers.1.mlp.experts.gate_up_proj"),
    "a short stack": (lambda glm: glm.resave(with_one_expert_less), r"experts.down_proj .* \[6, 72, 37\]"),
    "an unknown format": (lambda glm: glm.resave(with_integer_experts), "experts.gate_up_proj .*I8"),
    "too many chosen": (lambda glm: glm.edit(num_experts_per_tok=8), "cannot choose 8 of 7 experts"),
    "uneven groups": (lambda glm: glm.edit(n_group=2), "7 experts do not make 2 groups"),
}


@pytest.mark.parametrize("case", BROKEN)
def test_a_broken_checkpoint_is_refused(glm, case):
    spoil, message = BROKEN[case]
    with pytest.raises(LoadError, match=message):
        report(spoil(glm).folder)


def test_more_shards_than_experts(tmp_path):
    tiny.model(tmp_path, "mixtral", num_local_experts=2)
    assert report(tmp_path, num_shard=3).memory.fits
    with pytest.raises(LoadError, match=r"3 shards cannot share 2 experts\. Drop --enable-expert-parallel"):
        report(tmp_path, num_shard=3, enable_expert_parallel=True)


def test_more_shards_than_an_expert_is_wide(tmp_path):
    with pytest.raises(LoadError, match=r"3 shards cannot share experts that are 2 wide\. Lower --num-shard"):
        report(tiny.model(tmp_path, "mixtral", intermediate_size=2).folder, num_shard=3)


def test_a_missing_expert_is_compared_with_its_own_layer_s_names_and_a_missing_layer_with_few():
    names = [f"layers.{layer}.experts.{expert}.up.weight" for layer in range(20) for expert in range(300)]
    weights = Weights("model", [Stored(Path(), name, (1,), "F32") for name in (*names, "layers.19.norm.weight")])
    with pytest.raises(LoadError, match=r"names are: (layers\.19\.experts\.\d+\.up\.weight(, |\. )){3}"):
        weights.find("layers.19.experts.300.up.weight", (1,))
    with pytest.raises(LoadError, match=r"names are: layers\.19\.norm\.weight"):
        weights.find("layers.20.norm.weight", (1,))
