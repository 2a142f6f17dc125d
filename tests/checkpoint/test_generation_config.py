import json
import shutil

import pytest

from trireme import LoadError
from trireme.config.options import ModelOptions
from trireme.preflight.setup import prepare


@pytest.fixture
def setup_with(llama, tmp_path):
    shutil.copytree(llama.folder, tmp_path, dirs_exist_ok=True)

    def setup_with(values, flag="auto"):
        (tmp_path / "generation_config.json").write_text(json.dumps(values))
        return prepare(ModelOptions.parse({"model_id": tmp_path, "generation_config": flag}))

    return setup_with


@pytest.mark.parametrize(
    ("values", "defaults"),
    [
        ({"do_sample": True, "temperature": 0.01, "top_k": 2}, {"temperature": 0.01, "top_k": 2}),
        ({"do_sample": False, "temperature": 0.6, "top_p": 0.9}, {"temperature": 0, "top_p": 0.9}),
        ({"do_sample": True, "top_k": -1, "top_p": None}, {"temperature": 1, "top_k": 0}),
        ({"temperature": "0.7", "repetition_penalty": 1.05}, {"temperature": 0.7, "repetition_penalty": 1.05}),
        ({"max_new_tokens": 5}, {}),
    ],
)
def test_sampling_defaults(setup_with, values, defaults):
    assert setup_with(values).sampling_defaults.given() == defaults


def test_without_the_flag_they_are_only_mentioned(setup_with):
    setup = setup_with({"temperature": 0.6}, flag=None)
    assert setup.sampling_defaults.given() == {}
    [note] = setup.bundle.notes
    assert "temperature 0.6; --generation-config auto" in note


def test_a_bad_value_matters_only_with_the_flag(setup_with):
    assert not setup_with({"top_p": 7}, flag=None).bundle.notes
    with pytest.raises(LoadError, match=r"generation_config.json, line 1: top_p must be above 0 and at most 1, not 7"):
        setup_with({"top_p": 7})
