import pytest

from tests.support import quantized, tiny
from tests.support.forms import FORMS
from trireme import LLM, LoadError
from trireme.config.options import ModelOptions
from trireme.preflight import verify
from trireme.preflight.check import fetch


def compare(folder, **flags):
    return verify.compare(LLM, ModelOptions.parse({"model_id": folder, **flags}), verify.PROMPTS[:2], 6)[1]


@pytest.mark.parametrize("form", ["flan", "falcon 40B", "falcon-rw", "original mamba", "gemma2"])
def test_every_token_agrees(tmp_path, form):
    for result in compare(FORMS[form](tmp_path).folder):
        assert result.passed
        assert result.agreeing == result.tokens > 0
        assert result.error < 5e-4


def test_a_difference_is_caught(llama, monkeypatch):
    load = verify.load_oracle

    def spoiled(*arguments):
        model = load(*arguments)
        model.model.layers[0].input_layernorm.weight.data *= 1.05
        return model

    monkeypatch.setattr(verify, "load_oracle", spoiled)
    assert not any(result.passed for result in compare(llama.folder))


def test_the_oracle_of_mxfp4_weights_needs_no_kernels(tmp_path):
    sizes = {"hidden_size": 96, "intermediate_size": 32, "num_local_experts": 2, "num_experts_per_tok": 1}
    checkpoint = quantized.mxfp4(tiny.model(tmp_path, "gpt_oss", **sizes))
    oracle = verify.load_oracle(fetch(ModelOptions.parse({"model_id": tmp_path})), "float32")
    name = "model.layers.0.mlp.experts.down_proj"
    assert oracle.get_parameter(name).cpu().equal(checkpoint.model.get_parameter(name))


def test_it_says_so_if_transformers_cannot_load_the_checkpoint(tmp_path):
    with pytest.raises(LoadError, match="nothing to compare with"):
        compare(FORMS["module and _orig_mod"](tmp_path).folder)
