"""Turns any tokenizer that transformers can load into a file that `tokenizers` alone can use. Run by helper.py.

transformers rebuilds parts of a tokenizer from its class, so a checkpoint's tokenizer.json does
not always give transformers' tokens.
"""

import json
import sys
from pathlib import Path
from typing import Any

from trireme.checkpoint.ask_transformers import answer
from trireme.checkpoint.files import clean_view


def convert(source: Path, family: str, trust_remote_code: str, *names: str) -> dict[str, Any]:
    if trust_remote_code != "True":  # transformers starts seconds sooner if it finds no torch.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    from transformers import AutoTokenizer

    with clean_view(source, names) as clean:
        # Without the model's own config, which may be one that transformers cannot read.
        (clean / "config.json").write_text(json.dumps({"model_type": family}))
        trusted = trust_remote_code == "True" and any(name.endswith(".py") for name in names)
        tokenizer: Any = AutoTokenizer.from_pretrained(clean, trust_remote_code=trusted, local_files_only=True)
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    pipeline, template = json.loads(backend.to_str()), tokenizer.chat_template
    return {
        "chat_template": template.get("default") if isinstance(template, dict) else template,
        "tool_template": template.get("tool_use") if isinstance(template, dict) else None,
        "special_tokens": tokenizer.special_tokens_map,
        "eos_token_id": tokenizer.eos_token_id,
        "split_special_tokens": tokenizer.split_special_tokens,
        "longest_token": max(map(len, backend.get_vocab())),
        "separator_ids": [] if "tokenizer.json" in names or "vocab.json" in names else _keep_whitespace(pipeline),
        "tokenizer": json.dumps(pipeline),
    }


def _keep_whitespace(pipeline: dict[str, Any]) -> list[int]:
    """Some SentencePiece tokenizers, such as fastchat-t5's, have whitespace among their added tokens.

    They were trained with the text cut at those tokens and each part encoded alone, so the tokens
    must be matched before the normaliser folds them into spaces. Returns the ids to cut at when decoding.
    """
    added = [token for token in pipeline["added_tokens"] if not token["special"]]
    if not any(token["content"].isspace() for token in added):
        return []
    for token in added:
        token.update(normalized=False, lstrip=False, rstrip=False)
    return [token["id"] for token in added]


if __name__ == "__main__":
    answer(convert)
