"""Each family maps its config.json to a Spec. Defaults are those of transformers' config classes."""

from collections.abc import Callable
from dataclasses import replace

from trireme.checkpoint.bundle import Bundle
from trireme.checkpoint.config import Config
from trireme.checkpoint.files import require
from trireme.models.families import fallback, gpt_like, llama_like, mamba, t5
from trireme.models.spec import Spec

FAMILIES: dict[str, Callable[[Config], Spec]] = {
    "bloom": gpt_like.bloom,
    "falcon": gpt_like.falcon,
    "RefinedWeb": gpt_like.falcon,
    "RefinedWebModel": gpt_like.falcon,
    "gpt2": gpt_like.gpt2,
    "gpt_bigcode": gpt_like.gpt_bigcode,
    "gpt_neox": gpt_like.gpt_neox,
    "opt": gpt_like.opt,
    "llama": llama_like.llama,
    "mistral": llama_like.mistral,
    "qwen2": llama_like.qwen2,
    "qwen3": llama_like.qwen3,
    "phi3": llama_like.phi3,
    "gemma": llama_like.gemma,
    "gemma2": llama_like.gemma2,
    "gemma3": llama_like.gemma3,
    "gemma3_text": llama_like.gemma3_text,
    "t5": t5.t5,
    "mamba": mamba.mamba,
}


def read_spec(bundle: Bundle, trust_remote_code: bool = False) -> Spec:
    spec = _base_spec(Config.read(require(bundle.base.folder / "config.json")), trust_remote_code)
    size = bundle.vocab_size(spec.vocab_size)
    return spec if size == spec.vocab_size else replace(spec, vocab_size=size, stored_vocab_size=spec.vocab_size)


def _base_spec(config: Config, trust_remote_code: bool) -> Spec:
    if "ssm_cfg" in config.values and "model_type" not in config.values:
        return mamba.original_mamba(config)
    family = config.get("model_type", str)
    return FAMILIES[family](config) if family in FAMILIES else fallback.fallback(config, trust_remote_code)
