import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import tiny
from trireme.checkpoint.files import tokenizer_files
from trireme.text.stream import Decoder, StopFilter
from trireme.text.tokenizer import Tokenizer, converted

TEXT = st.lists(st.sampled_from([*"ab the.\n é你好世界船🚀🌊\ufffd", " the", "ll", "こんにちは"]), max_size=30).map(
    "".join
)


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    pairs = {}
    for name, make in (("bytes", tiny.byte_level_tokenizer), ("sentencepiece", tiny.sentencepiece_tokenizer)):
        folder, theirs = tmp_path_factory.mktemp(name), make()
        theirs.save_pretrained(folder)
        pairs[name] = Tokenizer(converted(tokenizer_files(folder), "llama")), theirs
    return pairs


def pieces(tokenizer, prompt, ids, skip=True):
    decoder = Decoder(tokenizer, prompt, skip)
    return [*map(decoder.push, ids), decoder.flush()]


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
@given(text=TEXT, cut=st.integers(0, 40))
def test_prompt_and_pieces_make_the_whole_text(tokenizers, kind, text, cut):
    ours, theirs = tokenizers[kind]
    ids = theirs.encode(text)
    assert ours.encode(text, add_special_tokens=True) == ids
    whole, start = (theirs.decode(part, skip_special_tokens=True) for part in (ids, ids[:cut]))
    if "\ufffd" in start:  # The prompt ends inside a character.
        cut, start = 0, ""
    assert start + "".join(pieces(ours, ids[:cut], ids[cut:])) == whole


@given(st.lists(st.integers(0, tiny.VOCABULARY - 1), max_size=80), st.booleans())
def test_any_ids_decode_as_transformers_decodes_them(tokenizers, ids, skip):
    ours, theirs = tokenizers["bytes"]
    assert "".join(pieces(ours, [], ids, skip)) == theirs.decode(ids, skip_special_tokens=skip)


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
def test_endless_invalid_bytes_are_not_held_back(tokenizers, kind):
    ours, theirs = tokenizers[kind]
    lead = theirs.convert_tokens_to_ids("ð" if kind == "bytes" else "<0xF0>")  # An emoji's first byte.
    streamed = pieces(ours, [], [lead] * 100)
    assert "".join(streamed) == "\ufffd" * 100
    assert len(streamed[-1]) <= 8


@given(st.lists(st.text("ab🚀", max_size=4)), st.lists(st.text("ab🚀", min_size=1, max_size=5), max_size=3))
def test_text_ends_before_the_first_stop_and_nothing_is_held_needlessly(chunks, stops):
    stop_filter, seen, passed = StopFilter(stops), "", ""
    for chunk in chunks:
        seen += chunk
        passed += stop_filter.push(chunk)
        if found := [seen.index(stop) for stop in stops if stop in seen]:
            assert stop_filter.stopped
            assert passed + stop_filter.push("a") + stop_filter.flush() == seen[: min(found)]
            return
        held = seen.removeprefix(passed)
        assert not stop_filter.stopped
        assert not held or any(stop.startswith(held) for stop in stops)
    assert passed + stop_filter.flush() == seen
