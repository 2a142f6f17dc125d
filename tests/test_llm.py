import shutil
import subprocess
import sys

import psutil
import pytest

from tests.support import tiny
from trireme import LLM, EngineError, LoadError, RequestError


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
