"""Finds a local checkpoint's folder, and its weight and tokenizer files."""

import codecs
import os
import re
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from trireme.checkpoint.config import read_json
from trireme.config.errors import LoadError

# A "form" is the file that a checkpoint's weights are found by: the only weights file, or the index of several.
# They are in order of preference. An index decides which files hold the weights, whatever else lies beside it.
WEIGHT_FORMS = (
    "model.safetensors.index.json",
    "model.safetensors",
    "pytorch_model.bin.index.json",
    "pytorch_model.bin",
)
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FORMS = ("adapter_model.safetensors", "adapter_model.bin")
QUANTIZATION_FILES = ("quantize_config.json", "quant_config.json")
TEKKEN = "tekken.json"  # Mistral's own tokenizer file.
TIKTOKEN = "tiktoken.model"  # Moonshot's. How to split a text into words is written only in its code,
TIKTOKEN_CODE = ("tokenization_kimi.py", "tokenization_moonshot.py")  # which is read but never run.
VOCABULARIES = ("tokenizer.json", "vocab.json", "tokenizer.model", "spiece.model", TIKTOKEN, TEKKEN)
# Of the named templates, transformers picks only these two by itself.
NAMED_TEMPLATES = {name: f"additional_chat_templates/{name}.jinja" for name in ("default", "tool_use")}
PROCESSOR_FILES = ("processor_config.json", "chat_template.json")  # Each may have a template, in this order.
IMAGE_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")  # The second may hold the first.
TOKENIZER_FILES = (
    *VOCABULARIES,
    *TIKTOKEN_CODE,
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    *NAMED_TEMPLATES.values(),
    *PROCESSOR_FILES,
)
_LFS_POINTER = b"version https://git-lfs"
_REPO = r"(?P<repo>\w[\w.-]*/\w[\w.-]*)"
# A repository's or a file's page, or Ollama's hf.co/org/repo:TYPE.
_HUB_ADDRESS = re.compile(
    rf"(?:https?://)?(?:hf|huggingface)\.co/{_REPO}(?::|/(?:blob|resolve|tree)/[^/]+/?|/)?(?P<selector>[^?]*)(?:\?.*)?"
)
_HUB_GGUF_PATH = re.compile(rf"{_REPO}/(?P<selector>.+\.gguf)")


def split_selector(source: str) -> tuple[str, str | None]:
    """Separates a folder or Hub id from what follows its colon: the type or the name of one of its GGUF files."""
    match = re.fullmatch(r"([^:]+):(\w[\w./+-]*)", source)
    return (match[1], match[2]) if match and not os.path.exists(os.path.expanduser(source)) else (source, None)


def is_local(source: str) -> bool:
    """Whether this names a folder or a file rather than a Hub repository."""
    source, _ = split_selector(source)
    return os.path.exists(os.path.expanduser(source)) or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", source)


def hub_id_meant_by(source: str) -> str | None:
    """For a name that is no path here, but a Hub page's address or a GGUF file's path within a repository."""
    match = _HUB_ADDRESS.fullmatch(source) or _HUB_GGUF_PATH.fullmatch(source)
    if not match or os.path.exists(source.partition("/")[0]):
        return None
    selector = match["selector"]
    return f"{match['repo']}:{selector}" if selector else match["repo"]


def local_folder(source: str, revision: str | None) -> Path:
    """The folder itself, or the right snapshot if it is one of the Hub cache's models--org--name folders."""
    folder = Path(source).expanduser().absolute()
    try:
        os.listdir(folder)
    except PermissionError:
        raise LoadError(f"User {os.getuid()} may not read {folder}. Check its permissions and its parents'.") from None
    except (OSError, ValueError):
        problem = "is a file" if os.path.exists(folder) else "does not exist"
        raise LoadError(
            f"{folder} {problem}. Give a checkpoint's folder, a .gguf file or a Hub id; in a container, "
            "check that the volume is mounted (docker run -v HOST_FOLDER:FOLDER)."
        ) from None
    if not (folder / "snapshots").is_dir() or present(folder / "config.json"):
        return folder
    snapshots = sorted(path.name for path in (folder / "snapshots").iterdir())
    ref = folder / "refs" / (revision or "main")
    commit = ref.read_text().strip() if ref.is_file() else revision or ""
    matching = [name for name in snapshots if name.startswith(commit)]
    if len(matching) != 1:
        raise LoadError(
            f"Cannot tell which snapshot in {folder} is {revision or 'main'}. "
            f"Set --revision to one of: {', '.join(snapshots) or '(there are none)'}."
        )
    return folder / "snapshots" / matching[0]


def present(path: Path) -> bool:
    """Whether a file is there. A dangling link counts, so that `require` reports it and it is not passed over."""
    return path.exists() or path.is_symlink()


def require(path: Path) -> Path:
    """Refuses a file that is missing or unreadable, a dangling link, or a Git LFS pointer."""
    if not path.exists():
        if path.is_symlink():
            raise LoadError(
                f"{path} is a link to {path.readlink()}, which does not exist. Copy the checkpoint with its links "
                "followed (cp -rL), or copy or mount the whole models--… folder, blobs included."
            )
        raise LoadError(f"{path} does not exist. Copy or download the whole checkpoint.")
    try:
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
    except OSError as error:
        raise LoadError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None
    if start == _LFS_POINTER:
        raise LoadError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in {path.parent}.")
    return path


def choose_form(names: Collection[str], forms: tuple[str, ...]) -> str | None:
    """The preferred form among these file names."""
    for form in forms:
        if form in names:
            return form
    if forms != WEIGHT_FORMS or QUANTIZATION_FILES[0] not in names:
        return None
    # AutoGPTQ names its one file after its settings, as in gptq_model-4bit-128g.safetensors.
    others = [name for name in names if name.endswith(".safetensors") and name not in ADAPTER_FORMS]
    others = others or [name for name in names if re.fullmatch(r"gptq_model.*\.bin", name)]
    return others[0] if len(others) == 1 else None


def weight_form(folder: Path, forms: tuple[str, ...] = WEIGHT_FORMS) -> str | None:
    """The form of the weights in this folder, if it has any."""
    names = set(os.listdir(folder))
    for index in [form for form in forms if form.endswith(".index.json") and form in names]:
        # Saving a single file over a sharded checkpoint deletes the shards, but leaves their index behind.
        has_single_file = index.removesuffix(".index.json") in names
        if has_single_file and not any(present(folder / name) for name in weight_map(folder, index)):
            names.remove(index)
    return choose_form(names, forms)


def weight_map(folder: Path, form: str) -> dict[str, list[str] | None]:
    """For each weights file, the names of the tensors to take from it, or None for all."""
    if not form.endswith(".json"):
        return {form: None}
    index = read_json(require(folder / form)).get("weight_map")
    if not isinstance(index, dict) or not index:
        raise LoadError(f"{folder / form} has no weight_map. Save or download the checkpoint again.")
    files: dict[str, list[str]] = {}
    for tensor, file in index.items():
        files.setdefault(str(file), []).append(tensor)
    return dict(files)


def has_weights(folder: Path, forms: tuple[str, ...] = WEIGHT_FORMS) -> bool:
    form = weight_form(folder, forms)
    return form is not None and all((folder / name).exists() for name in weight_map(folder, form))


def has_tokenizer(folder: Path) -> bool:
    return any(present(folder / name) for name in VOCABULARIES)


def has_image_processor(folder: Path) -> bool:
    own, shared = (folder / name for name in IMAGE_PROCESSOR_FILES)
    return present(own) or (shared.exists() and b'"image_processor"' in shared.read_bytes())


def without_spare_tekken(names: list[str]) -> list[str]:
    """A tekken.json is read only if there is no other vocabulary."""
    has_other = any(name in VOCABULARIES and name != TEKKEN for name in names)
    return [name for name in names if name != TEKKEN or not has_other]


def tokenizer_files(folder: Path) -> list[Path]:
    """The files that the tokenizer and its chat templates are built from. The first is the vocabulary."""
    if not has_tokenizer(folder):
        raise LoadError(
            f"{folder} has no tokenizer (none of {', '.join(VOCABULARIES)}). "
            "Pass --tokenizer with the Hub id or folder of the model that it was trained from."
        )
    names = without_spare_tekken([name for name in TOKENIZER_FILES if present(folder / name)])
    if names[0] != TIKTOKEN:
        names = [name for name in names if name not in (TIKTOKEN, *TIKTOKEN_CODE)]
    if "tokenizer.json" in names:  # Then the older forms are not read, and may well be LFS pointers.
        names = [name for name in names if name not in (*VOCABULARIES[1:], "merges.txt")]
    elif "vocab.json" in names:
        require(folder / "merges.txt")
    return [require(folder / name) for name in names]


@contextmanager
def clean_view(folder: Path, names: Iterable[str] | None = None) -> Iterator[Path]:
    """A temporary folder of links to a checkpoint's files, or only to `names`, for transformers to load from.

    It makes transformers read what Trireme does. It has one form of weights, as transformers would prefer a stale
    single file to an index. It has no adapter, which transformers would apply, and no byte-order marks.
    """
    form = weight_form(folder)
    kept = {form, *weight_map(folder, form)} if form else set()
    if names is None:
        left_out = {ADAPTER_CONFIG, *WEIGHT_FORMS} - kept
        names = {path.name for path in folder.iterdir()} - left_out
    with tempfile.TemporaryDirectory(prefix="trireme-") as view:
        for name in names:
            source, target = folder / name, Path(view, name)
            if source.suffix in (".json", ".py") and source.is_file():
                target.write_bytes(source.read_bytes().removeprefix(codecs.BOM_UTF8))
            else:
                target.symlink_to(source)
        yield Path(view)
