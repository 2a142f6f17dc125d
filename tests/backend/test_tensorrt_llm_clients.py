"""What TensorRT-LLM's example clients send to `ensemble`, and how they read its responses."""

import numpy as np
import pytest
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

from tests.support.server import tensors

REQUEST = {"text_input": "Once upon a time", "max_tokens": 8}
NEUTRAL = {
    "beam_width": 1,
    "num_return_sequences": 1,
    "length_penalty": 1.0,
    "return_context_logits": False,
    "return_generation_logits": False,
    "return_perf_metrics": False,
}


def test_neutral_inputs_change_nothing(smollm2):
    assert smollm2.stream(**REQUEST, **NEUTRAL).finish().text == smollm2.stream(**REQUEST).finish().text


@pytest.mark.parametrize(("name", "value"), [("num_return_sequences", 2), ("return_context_logits", True)])
def test_other_values_are_refused_by_name(smollm2, name, value):
    with pytest.raises(InferenceServerException, match=f"{name} .*must be"):
        smollm2.stream(**REQUEST, **{name: value}).finish()


def test_cum_log_probs(smollm2):
    whole = smollm2.generate(**REQUEST, return_log_probs=True)
    assert whole["cum_log_probs"] == pytest.approx(sum(whole["output_log_probs"]), rel=1e-5)
    stream = smollm2.stream(**REQUEST, return_log_probs=True, stream=True).finish()
    ends = np.cumsum(stream.joined("num_output_tokens")) - 1
    assert stream.joined("cum_log_probs") == pytest.approx(np.cumsum(whole["output_log_probs"])[ends], rel=1e-5)


def test_flat_text_output(triton, llama):
    """The example client opens a stream, closes it, and then decodes text_output[0]."""
    results = []
    outputs = map(tritonclient.grpc.InferRequestedOutput, ("text_output", "cum_log_probs", "output_log_probs"))
    inputs = tensors(tritonclient.grpc, REQUEST | {"stream": True, "beam_width": 1, "return_log_probs": True})
    with (
        triton.serve(llama.folder, flat_text_output=True) as server,
        tritonclient.grpc.InferenceServerClient(f"127.0.0.1:{server.grpc_port}") as client,
    ):
        client.start_stream(lambda result, error: results.append(error or result))
        client.async_stream_infer("ensemble", inputs, outputs=list(outputs))
        client.stop_stream()
        expected = server.generate(**REQUEST)["text_output"]
    assert "".join(result.as_numpy("text_output")[0].decode() for result in results) == expected != ""
