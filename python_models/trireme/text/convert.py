"""Converts any tokenizer that transformers can load into a file that the `tokenizers` library can use alone.

A checkpoint's tokenizer.json does not always give transformers' tokens, because transformers rebuilds parts of a
tokenizer from its class. Importing transformers takes seconds, so `text.tokenizer.converted` runs this module in a
child process, and caches the result.
"""

import ast
import base64
import json
import sys
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from trireme.checkpoint.ask_transformers import answer
from trireme.checkpoint.config import read_json
from trireme.checkpoint.files import NAMED_TEMPLATES, PROCESSOR_FILES, TEKKEN, TIKTOKEN, TIKTOKEN_CODE, clean_view
from trireme.config.errors import LoadError
from trireme.text.converted_file import ConvertedTokenizer


def convert(source: Path, family: str, trust_remote_code: str, *names: str) -> ConvertedTokenizer:
    """`names` are the tokenizer's files in `source`. All arguments come from the child's command line."""
    if trust_remote_code != "True":  # transformers starts seconds sooner if it finds no torch.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    with clean_view(source, set(names).difference(NAMED_TEMPLATES.values(), PROCESSOR_FILES)) as folder:
        trusted = trust_remote_code == "True" and any(name.endswith(".py") for name in names)
        if TIKTOKEN in names:
            tokenizer = _from_tiktoken(folder, _word_pattern(folder))
        else:
            tokenizer = _from_tekken(folder) if TEKKEN in names else _from_pretrained(folder, family, trusted)
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    pipeline = json.loads(backend.to_str())
    from_sentencepiece = names[0].endswith(".model") and names[0] != TIKTOKEN
    separator_ids = _keep_whitespace(pipeline) if from_sentencepiece else []
    own_templates = _configured_templates(source, names) if TEKKEN in names else tokenizer.chat_template
    templates = _templates(own_templates, source, names) or _by_name(tokenizer.chat_template)
    image_template = None
    with suppress(LoadError, LookupError, TypeError, ValueError):  # Text does not need these files.
        image_template = _processor_templates(source, names).get("default")
    return ConvertedTokenizer(
        tokenizer=json.dumps(pipeline),
        chat_template=templates.get("default"),
        tool_template=templates.get("tool_use"),
        special_tokens=tokenizer.special_tokens_map,
        eos_token_id=tokenizer.eos_token_id,
        split_special_tokens=tokenizer.split_special_tokens,
        longest_token=max(map(len, backend.get_vocab())),
        separator_ids=separator_ids,
        image_template=None if image_template == templates.get("default") else image_template,
    )


def _from_pretrained(folder: Path, family: str, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer

    # The model's own config.json is left out, as transformers may be unable to read it.
    (folder / "config.json").write_text(json.dumps({"model_type": family}))
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code, local_files_only=True)


def _from_tekken(folder: Path) -> Any:
    """Not through AutoTokenizer, which would give mistral-common's own tokenizer where that is installed."""
    from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

    tokenizer: Any = convert_tekken_tokenizer(str(folder / TEKKEN))
    tokenizer.add_bos_token = True  # As mistral-common does.
    return tokenizer


def _from_tiktoken(folder: Path, pattern: str) -> Any:
    """Not through AutoTokenizer, which would run the checkpoint's code or else split words as Llama 3 does."""
    from tokenizers import AddedToken
    from transformers import TokenizersBackend
    from transformers.convert_slow_tokenizer import TikTokenConverter

    rows = [line.split() for line in (folder / TIKTOKEN).read_bytes().splitlines() if line]
    ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in rows}
    converter: Any = TikTokenConverter(pattern=pattern)
    converter.load_tiktoken_bpe = lambda _: ranks  # Its own would need the tiktoken package for those two lines.
    backend = converter.converted()
    # The added tokens follow the ranks, and an id among them that has no name is reserved.
    named = read_json(folder / "tokenizer_config.json").get("added_tokens_decoder", {})
    for id in range(len(ranks), max(map(int, named), default=0) + 1):
        token = named.get(str(id), {"content": f"<|reserved_token_{id}|>", "special": True})
        backend.add_tokens([AddedToken(token["content"], special=token.get("special", False), normalized=False)])
    backend.save(str(folder / "tokenizer.json"))
    return TokenizersBackend.from_pretrained(folder, local_files_only=True)


def _word_pattern(folder: Path) -> str:
    """The `pat_str` in the tokenizer's code: a string, or a list of strings that is joined."""
    for path in filter(Path.exists, (folder / name for name in TIKTOKEN_CODE)):
        for node in ast.walk(ast.parse(path.read_bytes())):
            match node:
                case ast.Assign([ast.Name("pat_str")], ast.Constant(str(pattern))):
                    return pattern
                case ast.Assign([ast.Name("pat_str")], ast.Call(ast.Attribute(ast.Constant("|"), "join"), [pieces])):
                    return "|".join(ast.literal_eval(pieces))
    raise LoadError(f"{TIKTOKEN} needs the pat_str of a {' or '.join(TIKTOKEN_CODE)} beside it")


def _configured_templates(source: Path, names: tuple[str, ...]) -> Any:
    """The checkpoint's own, where transformers reads them beside any vocabulary but a tekken.json."""
    if "chat_template.jinja" in names:
        return (source / "chat_template.jinja").read_text("utf-8-sig")
    if "tokenizer_config.json" in names:
        return read_json(source / "tokenizer_config.json").get("chat_template")
    return None


def _templates(of_tokenizer: Any, source: Path, names: tuple[str, ...]) -> dict[str, str]:
    """The templates by name. A multimodal checkpoint may have them only among its processor's files."""
    templates = _by_name(of_tokenizer)
    for name, file in NAMED_TEMPLATES.items():
        if file in names:
            templates[name] = (source / file).read_text("utf-8-sig")
    return templates if "default" in templates else _processor_templates(source, names) | templates


def _processor_templates(source: Path, names: tuple[str, ...]) -> dict[str, str]:
    """Those in the processor's own files. Older checkpoints have them beside a tokenizer's that knows no images."""
    templates: dict[str, str] = {}
    for file in PROCESSOR_FILES:
        if file in names and "default" not in templates:
            templates = _by_name(read_json(source / file).get("chat_template")) | templates
    return templates


def _by_name(templates: Any) -> dict[str, str]:
    if isinstance(templates, list):
        return {each["name"]: each["template"] for each in templates}
    return {"default": templates} if isinstance(templates, str) else dict(templates or {})


def _keep_whitespace(pipeline: dict[str, Any]) -> list[int]:
    """Edits the pipeline of a SentencePiece tokenizer that has whitespace among its added tokens, as fastchat-t5's has.

    Such a model was trained with the text cut at the added tokens and each part encoded alone. So those tokens must be
    matched before the normalizer folds them into spaces. Returns their ids, at which decoding must cut too.
    """
    added = [token for token in pipeline["added_tokens"] if not token["special"]]
    if not any(token["content"].isspace() for token in added):
        return []
    for token in added:
        token.update(normalized=False, lstrip=False, rstrip=False)
    return [token["id"] for token in added]


if __name__ == "__main__":
    answer(lambda *arguments: asdict(convert(*arguments)))
