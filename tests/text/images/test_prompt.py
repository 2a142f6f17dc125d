"""Where a prompt's images go, and which tokens they get."""

import json
import shutil

import pytest

from tests.support.tiny import Checkpoint
from tests.support.vision import IMAGE, data_url, fields, png, png_of_size, user
from trireme.config.errors import RequestError, exceeds_context
from trireme.config.options import ModelOptions
from trireme.config.request import SamplingParams
from trireme.preflight.setup import prepare

FIRST, SECOND = png(16, 16), png(24, 16, 1)  # 4 tokens and 6.
FRAMED = "<begin><image><end>"


def written(tokens):
    return f"<begin>{'<image>' * tokens}<end>"


@pytest.fixture(scope="module")
def setup(vlm):
    return prepare(ModelOptions(str(vlm.folder)))


@pytest.fixture(scope="module")
def tokenize(setup):
    tokenizer = setup.tokenizer()

    def run(**values):
        return tokenizer.tokenize(SamplingParams.parse(values), setup.limits)

    run.text = lambda **values: tokenizer.decode(run(**values).prompt)
    return run


def test_each_way_to_send_a_chat_s_images_gives_the_same_request(tokenize):
    expected = tokenize(**fields([user(None, None, "Hi")], [FIRST, SECOND]))
    assert [(image.data, image.tokens, image.columns) for image in expected.images] == [(FIRST, 4, 2), (SECOND, 6, 3)]
    assert all(set(expected.prompt[image.start : image.stop]) == {IMAGE} for image in expected.images)
    url = data_url(FIRST)
    for part in (
        {"type": "image_url", "image_url": {"url": url, "detail": "high"}},
        {"type": "image_url", "image_url": url},
        {"type": "image", "url": url},
        {"type": "image", "image": url},
    ):
        chat = [{"role": "user", "content": [part, *user(None, "Hi")["content"]]}]
        assert tokenize(**fields(chat, [SECOND])) == expected
    assert tokenize(**fields([{"role": "user", "content": "Hi"}], [url, SECOND])) == expected


def test_plain_text_has_marks_or_placeholders_or_else_begins_with_its_images(tokenize):
    expected = f"<x>a{written(4)}b{written(6)}"
    assert tokenize.text(text_input="a![]()b![]()", images=[FIRST, SECOND]) == expected
    assert tokenize.text(text_input=f"a{FRAMED}b![]()", images=[FIRST, SECOND]) == expected
    assert tokenize.text(text_input="a", images=[FIRST]) == f"<x>{written(4)}a"
    assert tokenize.text(text_input="a![]()") == "<x>a![]()"


def test_a_message_that_spells_the_placeholder_stays_text(tokenize):
    chat = [{"role": "system", "content": "<image>"}, user("What is <image> or ![]()?", None)]
    request = tokenize(**fields(chat, [FIRST]))
    assert request.prompt.count(IMAGE) == 4
    assert "What is <image> or ![]()?<begin>" in tokenize.text(**fields(chat, [FIRST]))


@pytest.mark.parametrize(
    "content",
    [
        "{{ m.content }}",
        "{{ '' + m.content }}",
        "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
        "{{ p.text if p.type == 'text' else '<begin><image><end>' if m.role == 'user' }}{% endfor %}{% endif %}",
    ],
)
def test_a_template_that_knows_no_images_or_only_the_user_s_loses_none(vlm, setup, content):
    template = "{% for m in messages %}{{ m.role }}:" + content + "|{% endfor %}"
    own = prepare(ModelOptions(str(vlm.folder), chat_template=template))
    own.__dict__["image_layouts"] = setup.image_layouts
    tokenizer = own.tokenizer()
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    chat = [user("a", None), {"role": "assistant", "tool_calls": [call]}, user("b", None, "c") | {"role": "tool"}]
    text = tokenizer.decode(tokenizer.tokenize(SamplingParams.parse(fields(chat, [FIRST, SECOND])), own.limits).prompt)
    assert text.startswith(f"<x>user:a{written(4)}|") and text.endswith(f"b{written(6)}c|")


def test_a_chat_with_images_gets_the_processor_s_template(vlm, setup, tmp_path):
    folder = shutil.copytree(vlm.folder, tmp_path / "copy")
    template = (folder / "chat_template.jinja").read_text()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "Look: " + template}))
    own = prepare(ModelOptions(str(folder)))
    own.__dict__["image_layouts"] = setup.image_layouts
    tokenizer = own.tokenizer()
    chats = fields([user("a", None)], [FIRST]), fields([user("a")], [])
    texts = [tokenizer.decode(tokenizer.tokenize(SamplingParams.parse(chat), own.limits).prompt) for chat in chats]
    assert texts == [f"<x>Look: user:a{written(4)}<eos>assistant:", "user:a<eos>assistant:"]


def test_truncation_drops_whole_images(tokenize):
    whole = tokenize(text_input="![]()![]()a", images=[FIRST, SECOND])
    kept = []
    for length in range(1, len(whole.prompt) + 1):
        request = tokenize(text_input="![]()![]()a", images=[FIRST, SECOND], truncate=length)
        assert len(request.prompt) <= length and request.prompt[-1] == whole.prompt[-1]
        places = [place for image in request.images for place in range(image.start, image.stop)]
        assert places == [place for place, id in enumerate(request.prompt) if id == IMAGE]
        kept.append(tuple(image.data for image in request.images))
    assert list(dict.fromkeys(kept)) == [(), (SECOND,), (FIRST, SECOND)]


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"text_input": "![]()![]()", "images": [FIRST]}, "2 places for images, and the request has 1"),
        ({"input_ids": [IMAGE], "images": [FIRST]}, "cannot go with input_ids"),
        (fields([user(None, None)], [FIRST]), "2 image parts without a URL, and images has 1"),
        (fields([user(None)], []), "1 image parts without a URL, and images has 0"),
        (fields([user(None, None)], [FIRST, SECOND[:80]]), "Image 2 is damaged"),
        (fields([user(*[None] * 5)], [png_of_size(8000, 8000)] * 5), "pixels in all"),
        (fields([{"role": "user", "content": [{"type": "image", "path": "/etc/hostname"}]}], []), "Paths are not"),
        (fields([{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}], []), "must be like"),
        (fields([{"role": "user", "content": [{"type": "input_audio"}]}], []), "It has audio"),
        (fields([{"role": "user", "content": [{"type": "video_url"}]}], []), "It has video"),
    ],
    ids=range(10),
)
def test_mistakes_are_refused(tokenize, values, words):
    with pytest.raises(RequestError, match=words):
        tokenize(**values)


def test_images_that_do_not_fit_exceed_the_context(tokenize):
    with pytest.raises(RequestError, match="first 16 images take 1024 tokens") as refusal:
        tokenize(text_input="a", images=[png(64, 64)] * 20)
    assert exceeds_context(str(refusal.value))


def test_the_process_for_layouts_is_started_again(setup, tokenize):
    setup.image_layouts.start()
    setup.image_layouts._child._process.kill()
    assert tokenize(text_input="a", images=[png(8, 56)]).images[0].tokens == 7


def test_a_processor_that_cannot_be_loaded_is_the_cause_and_a_dropped_name_is_none(vlm, tmp_path):
    checkpoint = Checkpoint(shutil.copytree(vlm.folder, tmp_path / "copy"), vlm.model)

    def tokens_with(name):
        checkpoint.edit("preprocessor_config.json", image_processor_type=name)
        own = prepare(ModelOptions(str(checkpoint.folder)))
        params = SamplingParams(text_input="a", images=(FIRST,))
        return own.tokenizer().tokenize(params, own.limits).images[0].tokens

    assert tokens_with("Qwen2_5_VLImageProcessor") == 4
    with pytest.raises(RequestError, match=r"takes no images, as .* Copy preprocessor_config\.json"):
        tokens_with("NoSuchImageProcessor")


def test_a_text_model_refuses_images(llama):
    setup = prepare(ModelOptions(str(llama.folder)))
    inline = json.dumps([{"role": "user", "content": [{"type": "image_url", "image_url": data_url(FIRST)}]}])
    for values in ({"text_input": "a", "images": [FIRST]}, {"messages": inline}):
        with pytest.raises(RequestError, match="takes only text"):
            setup.tokenizer().tokenize(SamplingParams.parse(values), setup.limits)
