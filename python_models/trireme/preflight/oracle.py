"""Loads a checkpoint in transformers, for `trireme verify` and `trireme bench` to compare with."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from trireme.checkpoint.files import clean_view
from trireme.checkpoint.gguf.describe import GgufModel
from trireme.checkpoint.names import in_towers
from trireme.checkpoint.quantized.formats import Quantization
from trireme.config.errors import LoadError
from trireme.models.fallback.spec import FallbackSpec
from trireme.preflight.setup import Setup


def load_oracle(setup: Setup, dtype: str, *, exact: bool = True) -> Any:
    """With `exact`, attention and experts are transformers' eager ones.

    Its faster attentions drop Gemma 2's soft cap, and its faster experts fail on widths that are not round.
    """
    import torch
    import transformers
    from transformers.utils.quantization_config import Mxfp4Config

    base = setup.bundle.base
    folder = base.folder
    place = base.name if base.gguf else folder
    spec = setup.spec
    auto: Any = transformers.AutoModelForSeq2SeqLM if setup.limits.encoder else transformers.AutoModelForCausalLM
    if spec.towers:
        auto = transformers.AutoModelForMultimodalLM
    settings: dict[str, Any] = {"experts_implementation": "eager"} if exact else {}
    has_attention = isinstance(spec, FallbackSpec) or spec.cache_layout.holds_tokens
    if exact and has_attention:
        settings["attn_implementation"] = "eager"
    if gguf := base.gguf:  # transformers dequantizes it, and names and reorders its tensors by itself.
        settings |= {"gguf_file": _gguf_file(gguf), "config": transformers.AutoConfig.from_pretrained(folder)}
    elif Quantization.read(folder, None).method == "mxfp4":  # Otherwise it wants to fetch kernels from the Hub.
        settings["quantization_config"] = Mxfp4Config(dequantize=True)
    try:
        if config := spec.transformers_config:
            values = {key: value for key, value in config.values.items() if key != "auto_map"}
            settings["config"] = transformers.AutoConfig.for_model(**values)
        trusted = setup.options.trust_remote_code and isinstance(spec, FallbackSpec)
        with clean_view(folder) as view:
            model, report = auto.from_pretrained(
                view, dtype=getattr(torch, dtype), trust_remote_code=trusted, output_loading_info=True, **settings
            )
    except Exception as error:  # Whatever transformers raises, the comparison cannot be made.
        cause = " ".join(str(error).split())[:300]
        raise LoadError(f"transformers cannot load {place} ({cause}), so there is nothing to compare with.") from None
    if missing := sorted(name for name in report["missing_keys"] if not in_towers(name, spec.towers)):
        raise LoadError(
            f"transformers does not find {missing[0]} in {place} and would make it up, so there is nothing to "
            "compare with. Trireme can still serve it: see `trireme check`."
        )
    if setup.bundle.adapter:
        model = _adapted(model, setup.bundle.adapter.folder, spec.vocab_size)
    return model.to("cuda" if setup.gpus() and torch.cuda.is_available() else "cpu")


def _gguf_file(model: GgufModel) -> str:
    if len(model.paths) > 1:
        raise LoadError(
            f"transformers cannot load {model.paths[0]}, a split GGUF file, so there is nothing to compare with. "
            "Trireme can still serve it. To compare, join the files with llama-gguf-split --merge."
        )
    if not (find_spec("gguf") and find_spec("accelerate")):
        raise LoadError(
            "Comparing a GGUF file needs more packages, though serving it does not. Run: pip install gguf accelerate"
        )
    return str(model.paths[0])


def _adapted(model: Any, folder: Path, vocab_size: int) -> Any:
    try:
        from peft import PeftModel
    except ImportError:
        raise LoadError("Comparing an adapter needs PEFT, though serving it does not. Run: pip install peft") from None
    if len(model.get_input_embeddings().weight) != vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    return PeftModel.from_pretrained(model, folder)
