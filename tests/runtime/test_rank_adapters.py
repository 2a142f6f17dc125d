"""Adapters that come and go in a running engine, against PEFT."""

import gc
import json
import os
import shutil
import weakref

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import quantized, tiny
from tests.support.adapters import adapt
from tests.support.engine import FIELDS, PROMPTS, LocalEngine, assert_agree, expected_of
from tests.support.fallback import use_fallback
from tests.support.forms import FORMS
from tests.support.live_engine import LiveEngine
from trireme.checkpoint import fingerprint
from trireme.checkpoint.fingerprint import Fingerprint
from trireme.checkpoint.source import Source
from trireme.config.errors import LoadError
from trireme.kernels.cpu.panels import Packer

SAVED = {"use_dora": True, "target_modules": ["embed_tokens", "q_proj"], "modules_to_save": ["norm", "up_proj"]}
ATTENTION = {"target_modules": ["q_proj", "o_proj"]}


def nf4(folder):
    base = quantized.smaller(quantized.llama(folder))
    quantized.bitsandbytes(base, save=False, load_in_4bit=True, bnb_4bit_quant_type="nf4")
    return base


def hybrid_mixture(folder):
    return tiny.model(folder, "qwen3_next")


# The base, flags, and the settings of two adapters.
CASES = {
    "llama": (tiny.llama, {"num_shard": 2}, {}, SAVED),
    "reference": (tiny.llama, {"kernels": "reference"}, {}, SAVED),
    "gpt2": (tiny.gpt2, {}, {"lora_bias": True}, {"bias": "all"}),
    "t5": (FORMS["flan"], {}, {}, {"r": 2}),
    "quantized": (nf4, {"quantize": "bitsandbytes-nf4"}, {}, {"use_dora": True}),
    "hybrid mixture": (hybrid_mixture, {"num_shard": 2}, {"target_modules": ["in_proj_qkvz", "out_proj"]}, ATTENTION),
}


@pytest.fixture(scope="module")
def adapter(llama, tmp_path_factory):
    return adapt(llama, tmp_path_factory.mktemp("adapter"))


@pytest.mark.parametrize("case", CASES)
def test_adapters_come_and_go_and_change_no_other_s_bits(tmp_path, case):
    make, flags, *settings = CASES[case]
    base = make(tmp_path / "base")
    one, two = (adapt(base, tmp_path / str(seed), seed=seed, **own) for seed, own in enumerate(settings))
    engine = LiveEngine(base.folder, dtype="float32", prefix_cache_tokens=0, **flags)

    def answers(*names):
        outputs = engine.generate(PROMPTS * len(names), [{"adapter_id": n} for n in names for _ in PROMPTS], **FIELDS)
        return [outputs[start : start + len(PROMPTS)] for start in range(0, len(outputs), len(PROMPTS))]

    [plain] = answers("")
    assert_agree(plain, expected_of(base.model))
    engine.serve(one=one.folder)
    first, plain_beside_one = answers("one", "")
    assert_agree(first, expected_of(one.model))
    engine.serve(one=one.folder, two=two.folder)
    second, first_beside_two, plain_beside_two = answers("two", "one", "")
    assert_agree(second, expected_of(two.model))
    engine.serve(two=two.folder)  # Its slot is now the second of two, after an empty one.
    [second_alone] = answers("two")
    engine.serve()
    assert answers("") == [plain]
    if case != "reference":  # Only the CPU kernels promise the same bits in any batch.
        assert (plain_beside_one, plain_beside_two, first_beside_two, second_alone) == (plain, plain, first, second)


def test_a_load_packs_nothing_but_the_adapter(llama, adapter, monkeypatch):
    engine, shapes, pack = LiveEngine(llama.folder), [], Packer.pack
    monkeypatch.setattr(Packer, "pack", lambda self, *more: shapes.append(more[0].shape) or pack(self, *more))
    engine.serve(one=adapter.folder)
    assert {min(shape) for shape in shapes} == {4, 8, 12}  # Its rank, for one, two or three fused projections.
    shapes.clear()
    engine.serve(one=adapter.folder, two=adapter.folder)
    assert len(shapes) == 2 * 4 * llama.model.config.num_hidden_layers


def test_unloading_frees_at_once_and_cycles_leak_nothing(llama, adapter):
    engine = LiveEngine(llama.folder, lora_adapters={"first": adapter.folder})
    process = psutil.Process()

    def cycles(count):
        for _ in range(count):
            engine.serve(one=adapter.folder)
            engine.generate(PROMPTS[:1], adapter_id="one", max_tokens=1)
            engine.serve()
        engine.steps.clear()
        gc.collect()
        return len(gc.get_objects()), process.num_fds(), process.memory_info().vms

    gc.disable()  # An engine's collector never looks at what its start has made.
    try:
        deltas = [weakref.ref(delta) for delta in engine.rank.adapters._weights["first"].deltas.values()]
        engine.serve()
        assert deltas and not any(delta() for delta in deltas)
    finally:
        gc.enable()
    objects, files, mapped = cycles(2)
    later_objects, later_files, later_mapped = cycles(10)
    assert later_objects - objects < 10 and later_files <= files and later_mapped - mapped < 64 << 20


def test_a_bad_adapter_is_refused_and_harms_nothing(llama, adapter, tmp_path):
    def changed(name, change=lambda tensors: tensors, **config):
        folder = shutil.copytree(adapter.folder, tmp_path / name)
        save_file(change(load_file(adapter.folder / "adapter_model.safetensors")), folder / "adapter_model.safetensors")
        values = json.loads((folder / "adapter_config.json").read_text())
        (folder / "adapter_config.json").write_text(json.dumps(values | config))
        return folder

    bad = {
        "has shape": changed("shapes", r=5),
        "reach no module": changed("base", lambda old: {name.replace("mlp", "ffn"): old[name] for name in old}),
        "NaN or infinite": changed("nan", lambda old: {name: old[name] * torch.nan for name in old}),
        "peft_type IA3": changed("kind", peft_type="IA3"),
        "vocabulary of 340": adapt(llama, tmp_path / "grown", vocabulary=340).folder,
        "--max-adapter-memory is 0.20 MB": adapt(llama, tmp_path / "large", r=64).folder,
    }
    engine = LiveEngine(llama.folder, max_adapter_memory=2e-4)
    engine.serve(good=adapter.folder)
    before = engine.generate(PROMPTS, adapter_id="good", **FIELDS)
    for words, folder in bad.items():
        with pytest.raises(LoadError, match=words) as refusal:
            engine.serve(good=adapter.folder, bad=folder)
        assert "--base-model" not in str(refusal.value)
    assert engine.generate(PROMPTS, adapter_id="good", **FIELDS) == before


def test_a_load_is_refused_when_the_host_is_short_of_memory(llama, adapter, monkeypatch):
    engine = LiveEngine(llama.folder)
    monkeypatch.setattr("trireme.host.available_memory", lambda: 1000)
    with pytest.raises(LoadError, match="the host can spare"):
        engine.serve(one=adapter.folder)


def test_no_adapter_is_loaded_on_a_base_whose_files_were_replaced(llama, adapter, tmp_path):
    folder = shutil.copytree(llama.folder, tmp_path / "base")
    engine = LiveEngine(folder)
    save_file({name: 2 * tensor for name, tensor in llama.model.state_dict().items()}, folder / "model.safetensors")
    with pytest.raises(LoadError, match=r"model\.safetensors has changed\. Restart the server"):
        engine.serve(one=adapter.folder)


def test_what_cannot_take_updates_is_refused_at_the_start(llama, adapter, tmp_path, monkeypatch):
    with pytest.raises(LoadError, match="is itself an adapter"):
        LocalEngine(adapter.folder, allow_adapter_updates=True)
    with pytest.raises(LoadError, match="does not work with --nnodes"):
        LocalEngine(llama.folder, allow_adapter_updates=True, nnodes=2)
    use_fallback(monkeypatch, "phi")
    with pytest.raises(LoadError, match="cannot take --allow-adapter-updates"):
        LocalEngine(tiny.model(tmp_path, "phi", hidden_size=96).folder, allow_adapter_updates=True)


@pytest.mark.parametrize("large", [False, True])
def test_a_fingerprint_notices_each_way_to_replace_a_checkpoint(tmp_path, monkeypatch, large):
    monkeypatch.setattr(fingerprint, "_WHOLE_BYTES", 100 if large else 1 << 20)
    weights = tmp_path / "pytorch_model.bin"
    weights.write_bytes(b"a" * 5000)
    before, times = Fingerprint.of(Source(tmp_path)), (weights.stat().st_atime_ns, weights.stat().st_mtime_ns)
    weights.chmod(0o600)
    (tmp_path / "README.md").touch()
    assert before.change() == ""
    os.utime(weights, (1, 1))
    assert before.change() == f"{weights} has changed" * large
    for data, change in ((b"b" * 5000, f"{weights} has changed"), (b"a" * 5000, "")):
        weights.write_bytes(data)
        os.utime(weights, ns=times)
        assert before.change() == change
    (tmp_path / "config.json").write_text("{}")
    assert before.change() == f"{tmp_path / 'config.json'} has appeared"
    (tmp_path / "model.safetensors").touch()  # It is preferred to the pickle.
    assert before.change()
    shutil.rmtree(tmp_path)
    assert before.change() == f"{weights} is gone"
