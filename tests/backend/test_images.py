"""Images through a real tritonserver."""

import io
import os
import resource
from importlib.metadata import distribution

import openai
import pytest
import transformers
from PIL import Image
from tritonclient.utils import InferenceServerException

from tests.support import vision
from tests.support.server import Faults, Server
from tests.support.vision import data_url, encoded, fields, png, png_of_size, user

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
CASE = [user("Here", None, "and here", None, "Compare them.")], [png(), png(30, 70, 1)]
FIELDS = {"max_tokens": 60, "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return Faults(tmp_path_factory.mktemp("faults"))


@pytest.fixture(scope="module")
def server(vlm, faults):
    flags = ["--num-shard", 2, "--max-batch-prefill-tokens", 16]
    with Server.serve("--model-id", vlm.folder, *flags, env=os.environ | faults.environment) as server:
        yield server


def test_files_and_data_urls_over_grpc_and_http(vlm, server):
    expected, _ = vlm.greedy(*CASE, 60)
    assert server.stream(**fields(*CASE), **FIELDS).finish().joined("output_ids") == expected
    as_urls = fields(CASE[0], map(data_url, CASE[1])) | FIELDS | {"stream": False}
    assert server.generate(**as_urls)["output_ids"] == expected
    assert server.post("ensemble_unary/generate", as_urls)[1]["output_ids"] == expected
    assert server.metric("encoded_images_total") == 2


def test_a_stream_with_images_survives_a_killed_shard(vlm, server, faults):
    with faults("hold"):
        stream = server.stream(**fields(*CASE), **FIELDS)
        stream.next()
        server.ranks()[1].kill()
    assert stream.finish().joined("output_ids") == vlm.greedy(*CASE, 60)[0]
    assert server.metric("engine_restarts_total") == 1


def test_requests_that_wait_for_a_layout_hold_up_neither_long_texts_nor_refusals(vlm, server):
    [layouts] = [process for process in server.descendants() if "trireme.models.vision.processor" in process.cmdline()]
    layouts.suspend()
    try:
        waiting = [server.stream(text_input="Hi", images=[png(21 + n, 33)], max_tokens=1) for n in range(3)]
        assert server.generate(text_input="row " * 5000, truncate=9, max_tokens=1)["finish_reason"]
        assert (
            server.call("/generate", {"inputs": "row " * 5000, "parameters": {"truncate": 9, "max_new_tokens": 1}})[0]
            == 200
        )
        status, body = server.call("/generate", {"inputs": f"![]({data_url(png()[:200])})"})
        assert status == 422 and "cut short" in body["error"]
    finally:
        layouts.resume()
    assert all(stream.finish().finish_reason for stream in waiting)


def test_bad_pictures_are_refused_under_a_cap_on_memory_and_harm_no_other_request(vlm, server, faults):
    [tokenizer] = [process for process in server.descendants() if "/tokenizer/" in " ".join(process.cmdline())]
    cap = tokenizer.memory_info().data + (100 << 20)
    tokenizer.rlimit(resource.RLIMIT_DATA, (cap, cap))
    bad = {
        "damaged or cut short": encoded(vision.picture(900, 700), "JPEG")[:9000],
        "not a PNG, JPEG, WebP or GIF": b"%PDF-1.7 and so on",
        "too many pixels": png_of_size(40_000, 25_000),
    }
    with faults("slow"):
        stream = server.stream(**fields(*CASE), **FIELDS)
        for words, data in bad.items():
            with pytest.raises(InferenceServerException, match=f"Image 1 .*{words}"):
                server.stream(text_input="Hi", images=[data]).finish()
            status, body = server.post("ensemble/generate", {"text_input": "Hi", "images": [data_url(data)]})
            assert status == 400 and words in body["error"]
    assert stream.finish().joined("output_ids") == vlm.greedy(*CASE, 60)[0]


def test_smolvlm_answers_about_a_photograph_with_transformers_tokens():
    cat = Image.open(distribution("scikit-image").locate_file("skimage/data/chelsea.png"))
    eyes = encoded(cat.crop((0, 70, 451, 180)), "JPEG")  # A strip has only five tiles.
    chat = [user(None, "What animal is this?")]
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM)
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    inputs = processor(text=text, images=[Image.open(io.BytesIO(eyes))], return_tensors="pt")
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype="float32")
    tokens, logprobs = vision.greedy(model, inputs, 12)
    answer = processor.decode(tokens, skip_special_tokens=True)
    assert "cat" in answer.lower()

    with Server.serve("--model-id", SMOLVLM, "--dtype", "float32") as server:
        stream = server.stream(**fields(chat, [eyes]), max_tokens=12, return_log_probs=True).finish()
        assert stream.joined("output_ids") == tokens
        assert stream.joined("output_log_probs") == pytest.approx(logprobs, abs=2e-3)
        chat[0]["content"][0] = {"type": "image_url", "image_url": {"url": data_url(eyes, "image/jpeg")}}
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
        reply = client.chat.completions.create(model=SMOLVLM, messages=chat, max_tokens=12, temperature=0)
    assert reply.choices[0].message.content.strip() == answer.strip()
    assert reply.usage.prompt_tokens == inputs.input_ids.shape[1]
