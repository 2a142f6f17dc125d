"""A wrapper is a multimodal model around a text model, whose settings are in its config's text_config."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from trireme.checkpoint.config import Config
from trireme.config.errors import LoadError
from trireme.models.families.registry import FAMILIES, NotNative, family, with_defaults
from trireme.models.transformer import TransformerSpec
from trireme.models.vision.spec import VisionSpec


@dataclass(frozen=True)
class Wrapper:
    """Given text alone, it computes what its text model does."""

    towers: tuple[str, ...]  # The modules beside the text model: encoders of images or sound, and their projections.
    # It has a head of its own, and so scales or caps its logits only for text models of these types.
    adjusts_logits_of: tuple[str, ...] = ()
    flat: bool = False  # Without a text_config, the text model's settings lie among its own.
    fills_text_config: bool = False  # Its default text_config also supplies the keys that a given one lacks.
    vision: Callable[[Config, Config], VisionSpec] | None = None  # Takes its config and the text model's.

    def register(self, *model_types: str) -> None:
        for model_type in model_types:
            family(model_type)(self.read)

    def read(self, config: Config) -> TransformerSpec:
        text = self._text_config(config)
        text_type = text.get("model_type", str)
        if text_type not in FAMILIES:
            raise NotNative(f"its text model, {text_type}")
        text_family = FAMILIES[text_type]
        text = with_defaults(text, text_family.model_type)
        spec = text_family.read(text)

        # transformers 4 tied the head in text_config. If its class does so by default, that says nothing.
        tied_by_text = spec.head.tied and not text.defaults.get("tie_word_embeddings")
        head = replace(spec.head, tied=config.get("tie_word_embeddings", bool, False) or tied_by_text)
        if text_family.model_type not in self.adjusts_logits_of:
            head = replace(head, scale=1.0, softcap=0.0)
        spec = replace(spec, family=config.get("model_type", str), head=head, towers=self.towers)
        try:
            return replace(spec, vision=self.vision(config, text)) if self.vision else spec
        except LoadError as error:
            return replace(spec, vision_error=str(error))

    def _text_config(self, config: Config) -> Config:
        """With the text model's own model_type, and without its class's defaults."""
        default = config.defaults.get("text_config", {})
        values = config.get("text_config", dict, {})
        if config.values.get("text_config") is None:
            values = (
                {key: value for key, value in config.values.items() if key != "model_type"} if self.flat else default
            )
        elif self.fills_text_config:
            values = default | values
        if "model_type" in default and (config.defaults["text_model_is_fixed"] or "model_type" not in values):
            values = values | {"model_type": default["model_type"]}
        return Config(values, config.path)
