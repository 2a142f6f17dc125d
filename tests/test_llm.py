import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import transformers

from tests.support import agent, tiny
from tests.support.server import wait_for
from trireme import LLM, EngineError, LoadError, RequestError, SamplingParams


def ranks():
    return [child for child in psutil.Process().children() if "--rank" in child.cmdline()]


def test_text_ids_and_chats_in_one_batch(llama):
    tokenizer, chat = tiny.byte_level_tokenizer(), [{"role": "user", "content": "Row!"}]
    prompts = [tokenizer.encode("The fox"), tokenizer.apply_chat_template(chat)["input_ids"]]
    with LLM(llama.folder) as llm:
        with pytest.raises(RequestError, match="Did you mean temperature"):
            llm.generate(["The fox"], temperatur=1)
        with pytest.raises(RequestError, match="Each prompt must be"):
            llm.generate(prompts[0])
        from_text, from_chat, from_ids = llm.generate(["The fox", chat, prompts[0]], max_tokens=12)
        assert len(ranks()) == 1
    assert not ranks()
    assert from_text == from_ids
    for prompt, output in zip(prompts, (from_text, from_chat), strict=True):
        tokens, logprobs = tiny.greedy(llama.model, prompt, 12)
        assert (output.token_ids, output.finish_reason) == (tokens, "eos_token" if tiny.EOS in tokens else "length")
        assert output.text == tokenizer.decode(tokens, skip_special_tokens=True)
        assert output.logprobs == pytest.approx(logprobs, abs=1e-4)
    with pytest.raises(EngineError, match="closed"):
        llm.generate(["The fox"])


def test_a_rank_s_refusal_is_raised_and_leaves_no_process(llama, tmp_path):
    broken = tiny.Checkpoint(shutil.copytree(llama.folder, tmp_path / "copy"), None)
    broken.edit(num_hidden_layers=3)
    with pytest.raises(LoadError, match=r"no tensor layers\.2\.input_layernorm\.weight"):
        LLM(broken.folder, num_shard=2)
    assert not ranks()


def test_the_caller_s_process_never_imports_torch(llama):
    program = "import sys, trireme; trireme.LLM(sys.argv[1]).generate('a', max_tokens=2); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program, llama.folder], text=True) == "False\n"


def user(text):
    return [{"role": "user", "content": text}]


def joined(pieces, index, name):
    values = [getattr(piece, name) for piece in pieces if piece.index == index]
    return "".join(values) if isinstance(values[0], str) else [item for value in values for item in value]


class TestOneEngine:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, llama):
        with LLM(llama.folder) as llm:
            yield llm

    def test_chats_with_parameters_for_each_give_transformers_tokens(self, llm, llama):
        tokenizer, chats = tiny.byte_level_tokenizer(), [user("Row!"), user("The fox"), user("你好")]
        params = [SamplingParams(max_tokens=3), {}, {"max_tokens": 9, "return_log_probs": False}]
        outputs = llm.chat(chats, params, max_tokens=6)
        for index, (chat, output, length) in enumerate(zip(chats, outputs, (3, 6, 9), strict=True)):
            prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
            tokens, logprobs = tiny.greedy(llama.model, prompt, length)
            assert (output.index, output.prompt_token_ids, output.token_ids) == (index, prompt, tokens)
            assert output.logprobs == pytest.approx(logprobs if index < 2 else [], abs=1e-4)
        assert llm.chat(chats[0], sampling_params=params[0]) == outputs[:1]

    def test_each_prompt_samples_as_it_would_alone(self, llm):
        params = [SamplingParams(temperature=1, seed=1), SamplingParams(temperature=2, seed=2, stop=["e"]), {}]
        together = llm.generate(["The fox"] * 3, params, max_tokens=40)
        assert together == [llm.generate("The fox", max_tokens=40, **each)[0] for each in params]
        assert len({output.text for output in together}) == 3 and together[1].stop_string == "e"

    @pytest.mark.parametrize("method", ["chat", "stream_chat"])
    def test_mistakes_are_refused_at_the_call(self, llm, method):
        call = getattr(llm, method)
        for messages in ("Row!", ["Row!"], [[1, 2]], user("Row!")[0], [[]], None):
            with pytest.raises(RequestError, match="must be a conversation"):
                call(messages)
        with pytest.raises(RequestError, match="1 prompts and 2 sampling_params"):
            call(user("Row!"), [{}, {}])
        with pytest.raises(RequestError, match="sampling_params must be"):
            call(user("Row!"), 16)
        with pytest.raises(RequestError, match=r"(?s)top_p must be.*index 1"):
            call([user("Row!")] * 2, [{}, {"top_p": 2}])
        with pytest.raises(RequestError, match="Did you mean temperature"):
            SamplingParams(temperatur=1)

    def test_streams_add_up_to_transformers_answers_even_if_the_engine_dies(self, llm, llama):
        tokenizer, prompts, lengths = tiny.byte_level_tokenizer(), ["The fox", "你好"], (60, 20)
        stream = llm.stream(prompts, [{"max_tokens": length} for length in lengths])
        pieces = [next(stream)]
        os.kill(ranks()[0].pid, 9)
        pieces += stream
        for index, prompt in enumerate(prompts):
            tokens, logprobs = tiny.greedy(llama.model, tokenizer.encode(prompt), lengths[index])
            assert joined(pieces, index, "token_ids") == tokens
            assert joined(pieces, index, "text") == tokenizer.decode(tokens, skip_special_tokens=True)
            assert joined(pieces, index, "logprobs") == pytest.approx(logprobs, abs=1e-4)
            *earlier, last = [piece.finish_reason for piece in pieces if piece.index == index]
            assert earlier and not any(earlier) and last

    def test_threads_and_open_streams_share_the_engine(self, llm):
        def ask(seed):
            return llm.generate("The fox", temperature=1, seed=seed, max_tokens=20)[0].token_ids

        expected = list(map(ask, range(8)))
        stream = llm.stream("The fox", temperature=1, seed=0, max_tokens=20)
        first = next(stream)
        with ThreadPoolExecutor(8) as threads:
            assert list(threads.map(ask, range(8))) == expected
        assert ask(1) == expected[1]
        assert joined([first, *stream], 0, "token_ids") == expected[0]


def test_reasoning_and_calls_whole_and_streamed_and_streams_that_are_left(tmp_path):
    tools = [{"type": "function", "function": function} for function in agent.FUNCTIONS]
    tokenizer = transformers.AutoTokenizer.from_pretrained(agent.save(tmp_path))
    with LLM(tmp_path) as llm:
        chat = user("@voyage")
        [called] = llm.chat(chat, tools=tools)
        [call] = called.tool_calls
        assert (called.reasoning, called.text, call["function"]["name"]) == ("The tide first.", "", "tide")
        assert json.loads(call["function"]["arguments"]) == {"port": "Delos", "days": 3}
        pieces = list(llm.stream_chat(chat, tools=tools))
        assert (joined(pieces, 0, "reasoning"), joined(pieces, 0, "text")) == ("The tide first.", "")
        fragments = [each["function"]["arguments"] for each in joined(pieces, 0, "tool_calls")]
        assert "".join(fragments) == call["function"]["arguments"]

        chat += [{"role": "assistant", "tool_calls": [call]}]
        chat += [{"role": "tool", "tool_call_id": call["id"], "content": "@noon"}]
        [answer] = llm.chat(chat, tools=tools, chat_template_kwargs={"enable_thinking": False})
        assert (answer.reasoning, answer.text, answer.tool_calls) == ("", "Sail at noon.", [])
        prompt = tokenizer.apply_chat_template(chat, tools=tools, enable_thinking=False, add_generation_prompt=True)
        assert answer.prompt_token_ids == prompt["input_ids"]

        # Had they gone on, each of these would have taken thousands of steps.
        supervisor = llm._engine._supervisor
        for _ in llm.stream(["a", "b"], ignore_eos=True):
            assert supervisor.load.running
            break
        llm.generate("c", max_tokens=2)
        assert not supervisor._live
        wait_for(lambda: not supervisor.load.running, seconds=5)

        left_open = llm.stream("a", ignore_eos=True)
        next(left_open)
    assert not ranks()
    with pytest.raises(EngineError, match="closed"):
        list(left_open)


def test_images_as_bytes_paths_and_pillow_s(vlm, tmp_path, monkeypatch):
    from tests.support.vision import data_url, picture, png, user

    files = [png(), png(20, 30, 1)]
    expected, _ = vlm.greedy([user(None, None, "Hi")], files, 5)
    (path := tmp_path / "first.png").write_bytes(files[0])

    def chat(first, second):
        parts = [{"type": "image"} | ({} if each is None else {"image": each}) for each in (first, second)]
        return [{"role": "user", "content": [*parts, {"type": "text", "text": "Hi"}]}]

    cases = [
        (chat(None, None), files),
        (chat(path, picture(20, 30, 1)), []),
        (chat(files[0], None), picture(20, 30, 1)),
        (chat(None, data_url(files[1])), [path]),
        ([{"role": "user", "content": "Hi"}], [path, data_url(files[1])]),
    ]
    with LLM(vlm.folder) as llm:
        each = [{"images": images} for _, images in cases]
        outputs = llm.chat([messages for messages, _ in cases], each, max_tokens=5, ignore_eos=True)
        assert [output.token_ids for output in outputs] == [expected] * len(cases)
        for image, words in ((str(path), "Paths are not read"), (tmp_path / "none.png", "No such file")):
            with pytest.raises(RequestError, match=words):
                llm.chat(chat(image, files[1]))
        monkeypatch.setattr("trireme.config.limits.ALL_IMAGES_BYTES", 10)
        assert llm.generate("Hi", images=picture(), max_tokens=1)[0].token_ids
        with pytest.raises(RequestError, match="bytes in all"):
            llm.generate("Hi", images=path)
