"""Images through every door, with the official clients, against transformers' tokens."""

import base64
import json
import os
from contextlib import closing

import anthropic
import openai
import pytest
import text_generation
from huggingface_hub import InferenceClient
from PIL import Image
from playwright.sync_api import expect

from tests.support.file_host import FileHost
from tests.support.server import TRIREME, Server, run, wait_for
from tests.support.vision import data_url, encoded, png, user
from trireme.client import Client
from trireme.config.request import SamplingParams

TOKENS = 8
FIRST, SECOND, THIRD = png(seed=1), png(30, 60, seed=2), png(24, 24, seed=3)
PLACEHOLDER = "<begin><image><end>"
CHAT = [user("Is", None, "like", None), {"role": "assistant", "content": "No"}, user(None, "And this?")]
# A call and its result, as they are written for a template that knows no tools.
TOOL_CHAT = [
    user(None, "Look"),
    {"role": "assistant", "content": '{"name": "look", "arguments": {}}'},
    user("The function returned: Seen", None),
    user(None),
]


class Answer:
    """transformers'."""

    def __init__(self, vlm, prompt, images):
        self.prompt_ids = vlm.inputs(prompt, images)["input_ids"][0].tolist()
        self.ids = vlm.greedy(prompt, images, TOKENS)[0]
        self.text = vlm.processor.tokenizer.decode(self.ids, skip_special_tokens=True)


@pytest.fixture(scope="module")
def expected(vlm):
    return Answer(vlm, CHAT, [FIRST, SECOND, THIRD])


@pytest.fixture(scope="module")
def after_tool(vlm):
    return Answer(vlm, TOOL_CHAT, [FIRST, SECOND, THIRD])


@pytest.fixture(scope="module")
def host():
    with FileHost.running() as host:
        yield host


@pytest.fixture(scope="module")
def fetching(vlm_server):
    """A second gateway of the same model, with the flags that the first lacks."""
    flags = ["--triton", f"127.0.0.1:{vlm_server.grpc_port}", "--max-log-len", 5000, "--payload-limit", 100_000]
    environment = os.environ | {"ALLOWED_MEDIA_DOMAINS": "images.test,127.0.0.1"}
    with Server.start([TRIREME, "gateway", *flags], "Ready:", env=environment) as server:
        yield server


def client(server):
    return openai.OpenAI(base_url=server.url + "/v1", api_key="-", max_retries=0)


def text(words, type="text"):
    return {"type": type, "text": words}


def image_url(url):
    return {"type": "image_url", "image_url": {"url": url, "detail": "low"}}


def chat_of(*parts):
    return {"messages": [{"role": "user", "content": list(parts)}], "max_tokens": 1}


def openai_chat(third=None):
    bare = {"type": "image_url", "image_url": data_url(SECOND)}
    return [
        {"role": "user", "content": [text("Is"), image_url(data_url(FIRST)), text("like"), bare]},
        CHAT[1],
        {"role": "user", "content": [image_url(third or data_url(THIRD)), text("And this?")]},
    ]


def test_a_chat(vlm_server, expected):
    fields = {"model": "tgi", "messages": openai_chat(), "max_tokens": TOKENS, "temperature": 0}
    create = client(vlm_server).chat.completions.create
    whole = create(**fields, n=2, extra_body={"return_token_ids": True})
    assert [choice.token_ids for choice in whole.choices] == [expected.ids] * 2
    assert whole.prompt_token_ids == expected.prompt_ids
    assert "".join(chunk.choices[0].delta.content for chunk in create(**fields, stream=True)) == expected.text
    assert InferenceClient(vlm_server.url).chat_completion(**fields).choices[0].message.content == expected.text
    assert vlm_server.call("/invocations", fields)[1]["choices"][0]["message"]["content"] == expected.text


def test_the_routes_that_only_tokenize(vlm_server, expected):
    body = {"messages": openai_chat()}
    assert vlm_server.call("/tokenize", body)[1]["tokens"] == expected.prompt_ids
    assert vlm_server.call("/v1/chat/completions/render", body)[1]["token_ids"] == expected.prompt_ids
    tokens = vlm_server.call("/chat_tokenize", body)[1]["tokenize_response"]
    assert [token["id"] for token in tokens] == expected.prompt_ids


def test_responses(fetching, host, after_tool):
    def image(url):
        return {"type": "input_image", "image_url": url, "detail": "auto"}

    items = [
        {"role": "user", "content": [image(data_url(FIRST)), text("Look", "input_text")]},
        {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": [text("Seen"), image(host.add(SECOND))]},
        {"role": "user", "content": [image(data_url(THIRD))]},
    ]
    response = client(fetching).responses.create(model="tgi", input=items, max_output_tokens=TOKENS, temperature=0)
    assert response.output_text == after_tool.text
    assert fetching.call("/v1/responses/render", {"input": items})[1]["token_ids"] == after_tool.prompt_ids


def block(file):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(file).decode()}
    return {"type": "image", "source": source}


def test_anthropic_s_messages(vlm, fetching, host, after_tool):
    linked = {"type": "image", "source": {"type": "url", "url": host.add(SECOND)}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [text("Seen"), linked]}
    messages = [
        {"role": "user", "content": [block(FIRST), text("Look")]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]},
        {"role": "user", "content": [block(THIRD), result]},  # The result goes first, and so does its image.
    ]
    claude = anthropic.Anthropic(base_url=fetching.url, api_key="-", max_retries=0).messages
    with claude.stream(model="tgi", messages=messages, max_tokens=TOKENS, extra_body={"temperature": 0}) as stream:
        assert stream.get_final_text() == after_tool.text
    assert claude.count_tokens(model="tgi", messages=messages).input_tokens == len(after_tool.prompt_ids)

    drawn = [{"role": "assistant", "content": [text("See"), block(FIRST)]}, {"role": "user", "content": "Hm"}]
    ids = vlm.inputs([user("See", None) | {"role": "assistant"}, user("Hm")], [FIRST])["input_ids"][0]
    assert claude.count_tokens(model="tgi", messages=drawn).input_tokens == len(ids)


def test_tgi_s_markdown(vlm, fetching, host):
    inputs = f"![]({data_url(FIRST)}) and ![]({host.add(SECOND)})![a](b) ![]("
    expected = Answer(vlm, f"{PLACEHOLDER} and {PLACEHOLDER}![a](b) ![](", [FIRST, SECOND])
    tgi = text_generation.Client(fetching.url, timeout=120)
    whole = tgi.generate(inputs, max_new_tokens=TOKENS, decoder_input_details=True)
    assert [token.id for token in whole.details.tokens] == expected.ids
    assert [token.id for token in whole.details.prefill] == expected.prompt_ids
    events = list(tgi.generate_stream(inputs, max_new_tokens=TOKENS, return_full_text=True))
    assert events[-1].generated_text == inputs + whole.generated_text
    assert [token["id"] for token in fetching.call("/tokenize", {"inputs": inputs})[1]] == expected.prompt_ids
    assert fetching.call("/info")[1]["model_pipeline_tag"] == "image-text-to-text"


def test_a_text_model_keeps_markdown_as_text_and_its_payload_limit(agent):
    inputs = f"![]({data_url(FIRST)[:60]})![]()"
    assert "".join(token["text"] for token in agent.call("/tokenize", {"inputs": inputs})[1]) == inputs
    assert agent.call("/v1/chat/completions", chat_of(image_url(data_url(bytes(1_500_000)))))[0] == 413


def test_no_base64_is_logged(fetching):
    url = data_url(FIRST)
    fetching.call("/v1/chat/completions", chat_of(image_url(url), text("first-line")))
    fetching.call("/generate", {"inputs": f"![]({url}) second-line", "parameters": {"max_new_tokens": 1}})
    fetching.call("/v1/completions", {"prompt": f"{url[:200]} third-line", "max_tokens": 1})
    wait_for(lambda: all(f"{which}-line" in fetching.log for which in ("first", "second", "third")))
    assert "iVBOR" in url and "iVBOR" not in fetching.log


def test_urls_are_fetched_only_from_listed_hosts(vlm_server, fetching, host, expected):
    def ask(server, url):
        fields = {"model": "tgi", "messages": openai_chat(url), "max_tokens": TOKENS, "temperature": 0}
        return client(server).chat.completions.create(**fields).choices[0].message.content

    assert ask(fetching, host.redirect(host.add(THIRD))) == expected.text
    with pytest.raises(openai.BadRequestError, match="Image 3 is ") as caught:
        ask(fetching, host.add(b"a private page"))
    assert "private" not in caught.value.message
    host.requests.clear()
    for server, url in ((vlm_server, host.add(THIRD)), (fetching, host.add(THIRD, name="localhost"))):
        with pytest.raises(openai.BadRequestError, match=r"Image 3 .* --allowed-media-domains"):
            ask(server, url)
    assert not host.requests


def test_files_are_never_read(fetching, tmp_path):
    (path := tmp_path / "a.png").write_bytes(FIRST)
    for url in (str(path), path.as_uri(), f"file://127.0.0.1{path}", ""):
        status, body = fetching.call("/v1/chat/completions", chat_of(image_url(url)))
        assert (status, "files are never read" in str(body)) == (400, True), body


def input_of(part):
    return {"input": [{"role": "user", "content": [part]}]}


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/v1/chat/completions", chat_of(block(FIRST)), "messages.0.content.0: The type 'image'"),
        ("/v1/chat/completions", chat_of(text("a"), {"type": "input_audio"}), "content.1: The type 'input_audio'"),
        ("/v1/chat/completions", chat_of({"type": "video_url"}), "'video_url' is not supported"),
        ("/v1/chat/completions", chat_of({"type": "file"}), "'file' is not supported"),
        ("/v1/chat/completions", chat_of({"type": "image_url", "image_url": {}}), "It has no URL"),
        ("/v1/chat/completions", chat_of(image_url("data:video/mp4;base64,AAAA")), "Image 1 is video"),
        ("/v1/chat/completions", chat_of(image_url("data:image/png;base64,*")), "not valid Base64"),
        ("/v1/chat/completions", chat_of(*[image_url("data:;base64,AAAA")] * 101), "100 images"),
        ("/v1/chat/completions", chat_of(image_url(data_url(FIRST)), image_url(data_url(b"text"))), "Image 2 is "),
        ("/v1/responses", input_of({"type": "input_image", "image_url": data_url(FIRST[:200])}), "Image 1 "),
        ("/v1/responses", input_of({"type": "input_image", "file_id": "file-1"}), "file_id: This field is not"),
        ("/v1/responses", input_of({"type": "input_image"}), "needs image_url"),
        ("/v1/responses", input_of({"type": "input_file"}), "'input_file' is not supported"),
        ("/v1/messages", chat_of(block(b"text")), "Image 1 is "),
        ("/v1/messages", chat_of({"type": "image", "source": {"type": "file"}}), "'file' is not supported"),
        ("/v1/messages", chat_of({"type": "document"}), "'document' is not supported"),
        ("/", {"inputs": f"![]({data_url(b'text')})"}, "Image 1 is "),
        ("/", {"inputs": "![]()" * 500}, "100 images"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_has_its_status_even_in_a_stream(vlm_server, path, body, words):
    for stream in (False, True):
        status, answer = vlm_server.call(path, body | {"stream": stream})
        assert (status, words in str(answer)) == (422 if path == "/" else 400, True), answer


def test_a_body_has_room_for_photos_and_for_nothing_else(vlm_server, fetching):
    photo = image_url(data_url(encoded(Image.effect_noise((2000, 2000), 60).convert("RGB"), compress_level=0)))
    assert len(json.dumps(photo)) > 16_000_000

    def ask(body, server=vlm_server):
        status, answer = server.call("/v1/chat/completions", body)
        return status, answer["error"]["message"] if status != 200 else ""

    assert ask(chat_of(photo, photo)) == (200, "")
    status, message = ask(chat_of(photo) | {"n": 3})
    assert (status, "Ask for at most 2 " in message) == (400, True), message
    status, message = ask(chat_of(image_url(data_url(FIRST))) | {"stop_token_ids": [0] * 700_000})
    assert (status, "2000000 bytes besides its images" in message) == (413, True), message
    assert ask(chat_of(image_url(data_url(bytes(75_000)))), fetching)[0] == 413, "it has --payload-limit"


def test_the_client_keeps_a_file_s_bytes(vlm_server, expected):
    images = (FIRST + bytes(3), SECOND, THIRD)  # NumPy's own strings would lose zeros at their end.
    params = SamplingParams(messages=json.dumps(CHAT), images=images, max_tokens=TOKENS)
    with closing(Client(f"127.0.0.1:{vlm_server.grpc_port}")) as grpc:
        assert [id for output in grpc.generate(params) for id in output.token_ids] == expected.ids


def test_trireme_generate(vlm, vlm_server, tmp_path):
    (tmp_path / "a").write_bytes(FIRST)
    (tmp_path / "b").write_bytes(SECOND)

    def generate(*arguments):
        flags = ["--image", "a", "--image", "b", "--max-tokens", TOKENS, "--grpc-port", vlm_server.grpc_port]
        return run("generate", *arguments, *flags, cwd=tmp_path)

    def printed(prompt):
        return Answer(vlm, prompt, [FIRST, SECOND]).text.replace("\r", "\n") + "\n"

    assert generate("--chat", "Which?").stdout == printed([user(None, None, "Which?")])
    assert generate("Two").stdout == printed(f"{PLACEHOLDER * 2}Two")
    missing = generate("Hi", "--image", "c")
    assert (missing.returncode, "Cannot read --image c" in missing.stderr) == (2, True), missing.stderr


_PASTE = """async (prompt, digits) => {
  const clipboardData = new DataTransfer();
  const bytes = Uint8Array.from(atob(digits), character => character.charCodeAt(0));
  clipboardData.items.add(new File([bytes], "pasted.png", {type: "image/png"}));
  prompt.dispatchEvent(new ClipboardEvent("paste", {clipboardData, cancelable: true}));
}"""


def test_the_playground_attaches_and_pastes(vlm, vlm_server, browser):
    page = browser.new_page()
    page.goto(vlm_server.url + "/playground")
    with page.expect_file_chooser() as chooser:
        page.click("#attach")
    chooser.value.set_files([{"name": "a.png", "mimeType": "image/png", "buffer": file} for file in (THIRD, FIRST)])
    page.locator("#attached button").first.click()
    page.locator("#prompt").evaluate(_PASTE, base64.b64encode(SECOND).decode())
    expect(page.locator("#attached img")).to_have_count(2)
    page.fill("#temperature", "0")
    page.fill("#tokens", str(TOKENS))
    page.fill("#prompt", "<img src=x>")
    page.click("#send")
    expect(page.locator("#speed")).to_contain_text(f"{TOKENS} tokens", timeout=120_000)
    expect(page.locator("#send")).to_have_text("Send")
    expected = Answer(vlm, [user(None, None, "<img src=x>")], [FIRST, SECOND])
    assert page.locator(".assistant").text_content() == expected.text
    assert page.locator("img").evaluate_all("images => images.map(image => image.naturalWidth)") == [50, 30]
    expect(page.locator(".user")).to_have_text("<img src=x>")
    page.select_option("#mode", "completion")
    expect(page.locator("#attach")).to_be_disabled()
