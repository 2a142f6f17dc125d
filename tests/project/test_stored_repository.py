"""A model repository that an earlier release generated is still served, unchanged.

repository_5c96d4a/ is what that commit's `trireme build --model-id trireme-tests/tiny-llama` wrote. Never edit or
regenerate it. The id is on no Hub: the test puts a tiny model under it into an offline cache.
"""

import os
import shutil
from pathlib import Path

import numpy as np
import tritonclient.http

from tests.support import tiny
from tests.support.server import Server, tensors

REPOSITORY = Path(__file__).with_name("repository_5c96d4a")
COMMIT = "a" * 40


def test_a_repository_from_5c96d4a_gives_transformers_tokens(llama, tmp_path):
    cached = tmp_path / "models--trireme-tests--tiny-llama"
    shutil.copytree(llama.folder, cached / "snapshots" / COMMIT)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(COMMIT)
    environment = os.environ | {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}

    tokenizer, text = tiny.byte_level_tokenizer(), "The quick brown fox"
    tokens, logprobs = tiny.greedy(llama.model, tokenizer.encode(text), 20, eos_token_id=None)
    fields = {"text_input": text, "max_tokens": 20, "ignore_eos": True, "return_log_probs": True}
    with Server.repository(REPOSITORY, env=environment) as server:
        streamed = server.stream(**fields, stream=True).finish()
        with tritonclient.http.InferenceServerClient(f"127.0.0.1:{server.http_port}") as client:
            unary = client.infer("ensemble_unary", tensors(tritonclient.http, fields))

    assert (streamed.joined("output_ids"), streamed.finish_reason) == (tokens, "length")
    assert streamed.text == tokenizer.decode(tokens, skip_special_tokens=True)
    assert unary.as_numpy("output_ids").tolist() == [tokens]
    assert unary.as_numpy("text_output")[0, 0].decode() == streamed.text
    np.testing.assert_allclose(unary.as_numpy("output_log_probs")[0], logprobs, atol=5e-4)
