"""Adapters that PEFT makes and saves, with PEFT as their oracle."""

import copy
import warnings

import peft
import torch

from tests.support import tiny


def adapt(base, folder, *, vocabulary=None, seed=0, model=None, saving=None, **settings):
    """Every tensor that training would change is changed. `.model` is what PEFT then loads from the folder."""

    def fresh():
        own = model() if model else copy.deepcopy(base.model)
        own.name_or_path = own.config._name_or_path = str(base.folder)
        if vocabulary:
            own.resize_token_embeddings(vocabulary, mean_resizing=False)
            own.generation_config.suppress_tokens = list(range(tiny.VOCABULARY, vocabulary))  # No text for them.
        return own

    torch.manual_seed(seed)
    task = "SEQ_2_SEQ_LM" if base.model.config.is_encoder_decoder else "CAUSAL_LM"
    config = peft.LoraConfig(**{"task_type": task, "r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        trained = peft.get_peft_model(fresh(), config)
        for parameter in trained.parameters():
            if parameter.requires_grad:
                parameter += torch.randn_like(parameter) * 0.08
        trained.save_pretrained(folder, **saving or {})
        return tiny.Checkpoint(folder, peft.PeftModel.from_pretrained(fresh(), folder).eval())
