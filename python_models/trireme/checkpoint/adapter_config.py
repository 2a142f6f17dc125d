"""Reads a LoRA adapter's adapter_config.json, as any version of PEFT writes it."""

import re
from dataclasses import dataclass
from pathlib import Path

from trireme.checkpoint.config import Config
from trireme.checkpoint.files import ADAPTER_CONFIG, require
from trireme.checkpoint.names import bare

_MERGE = "Merge it into its base with PEFT's merge_and_unload(), and serve the result."
_SUPPORTED_KEYS = {
    *("peft_type", "base_model_name_or_path", "revision", "r", "lora_alpha", "use_rslora", "rank_pattern"),
    *("alpha_pattern", "use_dora", "lora_bias", "modules_to_save", "target_modules", "exclude_modules"),
    *("layers_to_transform", "init_lora_weights", "ensure_weight_tying"),
}
# These matter only in training, or their effect shows in the tensors.
_IGNORED_KEYS = {
    *("task_type", "auto_mapping", "peft_version", "inference_mode", "lora_dropout", "fan_in_fan_out", "bias"),
    *("layers_pattern", "merge_weights", "megatron_core", "qalora_group_size", "runtime_config", "eva_config"),
    *("loftq_config", "corda_config"),
}
# Other values of init_lora_weights, such as PiSSA, change the base's weights whenever PEFT loads the adapter.
_SUPPORTED_INITS = ("true", "false", "none", "gaussian", "eva", "orthogonal")


@dataclass(frozen=True)
class AdapterConfig(Config):
    """PEFT's LoraConfig. A `module` below is a name in transformers' model, such as model.layers.0.mlp.up_proj."""

    @classmethod
    def open(cls, folder: Path) -> "AdapterConfig":
        """Refuses every setting that is not known to be served correctly, so one from a newer PEFT too."""
        config = cls.read(require(folder / ADAPTER_CONFIG))
        if (kind := config.get("peft_type", str, "LORA")) != "LORA":
            raise config.error(f"peft_type {kind} is not supported, only LORA. {_MERGE}", "peft_type")
        init = config.values.get("init_lora_weights")
        if str(init).lower() not in _SUPPORTED_INITS:
            raise config.error(
                f"init_lora_weights {init} changes the base's weights, and is not supported. Save the adapter with "
                f"path_initial_model_for_weight_conversion, or: {_MERGE}",
                "init_lora_weights",
            )
        if parameters := config.get("target_parameters", list[str], []):
            raise config.error(
                f"target_parameters adapts {', '.join(sorted(parameters)[:3])}, and experts and their routers cannot "
                f"take a LoRA. Train it on the attention and dense layers alone, or: {_MERGE}",
                "target_parameters",
            )
        for key in sorted(config.values.keys() - _SUPPORTED_KEYS - _IGNORED_KEYS):
            if config.values[key] not in (None, False, [], {}):
                raise config.error(f"{key} is set, and is not supported. {_MERGE}", key)
        return config

    def rank(self, module: str) -> int:
        return int(self._by_pattern("rank_pattern", module, self.size("r", 8)))

    def scale(self, module: str) -> float:
        alpha = self._by_pattern("alpha_pattern", module, self.get("lora_alpha", float, 8))
        exponent = 0.5 if self.get("use_rslora", bool, False) else 1
        return float(alpha / self.rank(module) ** exponent)

    def targets(self, module: str) -> bool:
        """Whether PEFT would put a LoRA on it."""
        if self.get("ensure_weight_tying", bool, False) and module in ("lm_head", "embed_out"):
            return True
        layers = self.get("layers_to_transform", int | list[int], [])
        if isinstance(layers, int):
            layers = [layers]
        named = self.get("target_modules", str | list[str], "all-linear")
        if named != "all-linear" and not self._names("target_modules", module):
            return False
        numbers = map(int, re.findall(r"\.(\d+)\.", module))
        in_layers = not layers or module in named or any(number in layers for number in numbers)
        return in_layers and not self._names("exclude_modules", module)

    def requires(self, module: str) -> bool:
        """Whether it must have a LoRA, as far as can be told from its name without prefixes."""
        named = self.values.get("target_modules")
        saved = self.get("modules_to_save", list[str], [])
        if not isinstance(named, list) or self.values.get("exclude_modules") or any(name in module for name in saved):
            return False
        return self.targets(module) or module in map(bare, named)

    def copies(self, module: str) -> bool:
        """Whether PEFT trained a copy of it, which no longer shares the weights that it was tied to."""
        return module.endswith(tuple(self.get("modules_to_save", list[str], [])))

    def _names(self, key: str, module: str) -> bool:
        """Whether this setting, a regular expression or a list of name endings, selects the module."""
        given = self.get(key, str | list[str], [])
        if isinstance(given, str):
            return self._matches(key, given, module)
        return f".{module}".endswith(tuple(f".{name}" for name in given))

    def _by_pattern(self, key: str, module: str, default: float) -> float:
        """The value of the first pattern in this setting that matches the end of the module's name."""
        patterns: dict[str, float] = self.get(key, dict[str, float], {})
        for pattern, value in patterns.items():
            if self._matches(key, rf"(.*\.)?({pattern})", module):
                return value
        return default

    def _matches(self, key: str, pattern: str, module: str) -> bool:
        try:
            return bool(re.fullmatch(pattern, module))
        except re.error as error:
            raise self.error(f"{key} is no regular expression ({error}). Fix that value.", key) from None
