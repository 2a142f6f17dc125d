import pytest

from tests.support.forms import FORMS
from trireme import LLM, LoadError
from trireme.config.options import ModelOptions
from trireme.preflight import verify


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


def test_it_says_so_if_transformers_cannot_load_the_checkpoint(tmp_path):
    with pytest.raises(LoadError, match="nothing to compare with"):
        compare(FORMS["module and _orig_mod"](tmp_path).folder)
