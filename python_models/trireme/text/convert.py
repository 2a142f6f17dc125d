"""Turns any tokenizer that transformers can load into files that `tokenizers` alone can use.

transformers rebuilds parts of a tokenizer from its class, so a checkpoint's tokenizer.json does
not always give transformers' tokens. This runs as its own process, because the import is slow
and brings torch with it.
"""

import json
import sys
from pathlib import Path
from typing import Any


def convert(source: Path, target: Path) -> None:
    from transformers import AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained(source, trust_remote_code=False, local_files_only=True)
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    template = tokenizer.chat_template
    settings = {
        "chat_template": template.get("default") if isinstance(template, dict) else template,
        "special_tokens": tokenizer.special_tokens_map,
        "eos_token_id": tokenizer.eos_token_id,
        "split_special_tokens": tokenizer.split_special_tokens,
    }
    partial = target.with_suffix(".partial")
    partial.write_text(json.dumps({**settings, "tokenizer": backend.to_str()}))
    partial.replace(target)


if __name__ == "__main__":
    convert(Path(sys.argv[1]), Path(sys.argv[2]))
