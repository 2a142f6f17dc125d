"""TGI's environment variables that belong to none of its flags."""

import logging

import pytest
import typer

from tests.support.server import ROOT
from trireme.cli.flags import with_model_flags
from trireme.cli.launcher import with_launcher_flags
from trireme.cli.tgi_variables import IGNORED, SAGEMAKER
from trireme.config.options import DEFAULT_MODEL

HOSTED = {"HF_MODEL_REVISION": "v2", "HF_MODEL_QUANTIZE": "eetq", "HF_MODEL_TRUST_REMOTE_CODE": "true"}
HOSTED |= {"SM_NUM_GPUS": "4"}
UNSET = {"revision": None, "quantize": None, "trust_remote_code": False, "num_shard": None}


def parse(monkeypatch, variables, *arguments):
    """The model's options, as `trireme serve` gets them."""
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    parsed, app = [], typer.Typer()

    @app.command()
    @with_launcher_flags
    @with_model_flags
    def serve(options, launcher):
        launcher.apply()
        parsed.append(vars(options))

    app(list(arguments), standalone_mode=False)
    return parsed[0]


@pytest.mark.parametrize(
    ("variables", "arguments", "expected"),
    [
        ({"PREFIX_CACHING": "0"}, [], {"prefix_cache_tokens": 0}),
        ({"USE_PREFIX_CACHING": "False"}, [], {"prefix_cache_tokens": 0}),
        ({"PREFIX_CACHING": "True", "USE_PREFIX_CACHING": "0"}, [], {"prefix_cache_tokens": None}),
        ({"PREFIX_CACHING": "false"}, ["--prefix-cache-tokens=64"], {"prefix_cache_tokens": 64}),
        (
            HOSTED | {"HF_MODEL_ID": "org/model"},
            [],
            {"model_id": "org/model", "revision": "v2", "quantize": "eetq", "trust_remote_code": True, "num_shard": 4},
        ),
        ({"HF_MODEL_ID": "org/model", "SM_NUM_GPUS": "0"}, [], UNSET),
        (HOSTED | {"HF_MODEL_ID": "org/model", "MODEL_ID": "org/other"}, [], UNSET | {"model_id": "org/other"}),
        (HOSTED, [], UNSET | {"model_id": DEFAULT_MODEL}),
    ],
)
def test_those_that_are_honoured(monkeypatch, variables, arguments, expected):
    options = parse(monkeypatch, variables, *arguments)
    assert {name: options[name] for name in expected} == expected


def test_the_others_are_noted_without_their_values_and_all_are_in_the_guide(monkeypatch, caplog):
    variables = dict.fromkeys([*IGNORED, "NGROK_AUTHTOKEN"], "secret")
    with caplog.at_level(logging.INFO, "trireme"):
        parse(monkeypatch, variables | {"KV_CACHE_DTYPE": "auto"})
    assert [name for name in variables if name not in caplog.text] == [] and "secret" not in caplog.text
    page = (ROOT / "docs/from-tgi.md").read_text()
    assert [name for name in (*IGNORED, *SAGEMAKER) if f"`{name}`" not in page] == []
