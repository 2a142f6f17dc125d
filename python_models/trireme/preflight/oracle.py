"""Loads a checkpoint in transformers, for `trireme verify` and `trireme bench` to compare with."""

from pathlib import Path
from typing import Any

from trireme.checkpoint.config import read_json
from trireme.checkpoint.files import clean_view
from trireme.config.errors import LoadError
from trireme.models.decoder_spec import DecoderSpec
from trireme.models.families.fallback import FallbackSpec
from trireme.models.families.mamba import MambaSpec
from trireme.preflight.setup import Setup


def load_oracle(setup: Setup, dtype: str, *, exact: bool = True) -> Any:
    """With `exact`, attention is transformers' eager one: its faster ones drop Gemma 2's soft cap."""
    import torch
    import transformers

    folder, spec = setup.bundle.base.folder, setup.spec
    auto: Any = transformers.AutoModelForSeq2SeqLM if setup.limits.encoder else transformers.AutoModelForCausalLM
    settings: dict[str, Any] = {"attn_implementation": "eager"} if exact else {}
    if isinstance(spec, MambaSpec):
        settings = {}
    try:
        if config := _modern_config(setup):
            settings["config"] = transformers.AutoConfig.for_model(**config)
        trusted = setup.options.trust_remote_code and isinstance(spec, FallbackSpec)
        with clean_view(folder) as view:
            model, report = auto.from_pretrained(
                view, dtype=getattr(torch, dtype), trust_remote_code=trusted, output_loading_info=True, **settings
            )
    except Exception as error:  # Whatever transformers raises, the comparison cannot be made.
        cause = " ".join(str(error).split())[:300]
        raise LoadError(f"transformers cannot load {folder} ({cause}), so there is nothing to compare with.") from None
    if missing := sorted(report["missing_keys"]):
        raise LoadError(
            f"transformers does not find {missing[0]} in {folder} and would make it up, so there is nothing to "
            "compare with. Trireme can still serve it: see `trireme check`."
        )
    if setup.bundle.adapter:
        model = _adapted(model, setup.bundle.adapter.folder, spec.vocab_size)
    return model.to("cuda" if setup.gpus() and torch.cuda.is_available() else "cpu")


def _adapted(model: Any, folder: Path, vocab_size: int) -> Any:
    try:
        from peft import PeftModel
    except ImportError:
        raise LoadError("Comparing an adapter needs PEFT, though serving it does not. Run: pip install peft") from None
    if len(model.get_input_embeddings().weight) != vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    return PeftModel.from_pretrained(model, folder)


def _modern_config(setup: Setup) -> dict[str, Any] | None:
    """For the legacy configs that transformers would misread or refuse."""
    spec, values = setup.spec, read_json(setup.bundle.base.folder / "config.json")
    if isinstance(spec, MambaSpec) and "model_type" not in values:
        return {
            "model_type": "mamba",
            "vocab_size": spec.vocab_size,
            "hidden_size": spec.hidden_size,
            "num_hidden_layers": spec.layers,
            "state_size": spec.states,
            "conv_kernel": spec.taps,
            "expand": spec.channels // spec.hidden_size,
            "time_step_rank": spec.step_rank,
            "use_bias": spec.bias,
            "use_conv_bias": spec.filter_bias,
            "tie_word_embeddings": spec.tied,
        }
    if isinstance(spec, DecoderSpec) and spec.family == "falcon" and "n_head" in values:
        sizes = {"num_attention_heads": spec.heads, "num_hidden_layers": len(spec.layers)}
        grouped = {"new_decoder_architecture": True, "num_kv_heads": spec.kv_heads}
        values |= {"model_type": "falcon", **sizes, **(grouped if spec.names.mlp_norm == "ln_mlp" else {})}
        return {key: value for key, value in values.items() if key != "auto_map"}
    return None
