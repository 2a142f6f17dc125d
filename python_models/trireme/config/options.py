"""The model flags. ModelOptions is their one table, for the command line, the LLM class and config.pbtxt."""

import os
import re
from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields
from typing import Any, Literal, Self

from trireme.config.coerce import coerce
from trireme.config.errors import LoadError, did_you_mean

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_NAME = "ensemble"
# `trireme serve` writes this file into the `llm` model's folder to stop it gracefully. The model then refuses new
# requests, and fails the remaining ones at the Unix time that the file holds.
DRAIN_FILE = "drain"
# The version of a generated model repository. Raise it when an older Trireme would misread a new repository.
FORMAT_VERSION = 1
# Starts each line that our Triton models log, which tells them from Triton's own.
LOG_MARK = "[trireme]"
# Starts the log's line for a request. A JSON object follows.
REQUEST_LINE = "Request "
# Each model logs this as it starts, so that `trireme serve` can watch its process.
MODEL_PROCESS = "The model %s runs in process %s"
_QUANTIZE = (
    *("int8", "int4", "eetq", "bitsandbytes", "bitsandbytes-nf4", "bitsandbytes-fp4"),
    # These name the format that a checkpoint is stored in, as TGI's gptq and awq do.
    *("gptq", "awq", "compressed-tensors", "fp8", "mxfp4", "nvfp4"),
)


@dataclass(frozen=True)
class Flag:
    """What a field of ModelOptions declares beyond its name, type and default."""

    doc: str
    variable: str = ""  # Its environment variable, if that is not its name in upper case.
    alias: str = ""  # Another name for it.
    may_be_zero: bool = False  # Other numbers must be positive.


def _flag(default: Any, doc: str, *, variable: str = "", alias: str = "", may_be_zero: bool = False) -> Any:
    return field(default=default, metadata={"flag": Flag(doc, variable, alias, may_be_zero)})


def flag_of(entry: Field[Any]) -> Flag:
    flag: Flag = entry.metadata["flag"]
    return flag


@dataclass(frozen=True)
class ModelOptions:
    """Which model to load, and how to run it. Each field is a flag, like vLLM's EngineArgs."""

    model_id: str = _flag(
        DEFAULT_MODEL,
        "A Hugging Face Hub id, a folder or a .gguf file. A type after it, as in :Q4_K_M, chooses a GGUF.",
    )
    revision: str | None = _flag(None, "A branch, tag or commit on the Hub.")
    tokenizer: str | None = _flag(
        None, "A Hub id or folder to take the tokenizer from instead.", variable="TRIREME_TOKENIZER"
    )
    chat_template: str | None = _flag(
        None,
        "A Jinja file, a tokenizer_config.json or a template's text, in place of the checkpoint's.",
        alias="tokenizer_config_path",
    )
    tool_call_parser: str = _flag(
        "auto", "The [format of tool calls](agents.md#formats). auto takes it from the checkpoint."
    )
    reasoning_parser: str = _flag(
        "auto", "The [format of reasoning](agents.md#formats), or none. auto takes it from the checkpoint."
    )
    generation_config: Literal["auto", "none", "vllm"] | None = _flag(
        None,
        "auto takes [sampling defaults](#sampling-defaults) from the checkpoint. The others do not.",
    )
    flat_text_output: bool = _flag(
        False, "Give text_output the shape [1], as [TensorRT-LLM's clients](#tensorrt-llms-clients) expect."
    )
    base_model: str | None = _flag(
        None, "If --model-id is a LoRA adapter: the Hub id or folder to apply it to. Default: the one that it names."
    )
    lora_adapters: str | None = _flag(
        None, "Adapters that requests choose by adapter_id, with commas between: name=folder, name=Hub id or Hub id."
    )
    quantize: str | None = _flag(
        None,
        "Quantize while loading: int8 (also eetq, bitsandbytes), int4, bitsandbytes-nf4 or bitsandbytes-fp4. "
        "A quantized checkpoint needs no flag.",
    )
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = _flag(
        "auto", "Of the weights and the cache. auto keeps the checkpoint's; on a GPU float32 becomes 16-bit."
    )
    num_shard: int | None = _flag(None, "Tensor-parallel processes in all. Default: every visible GPU, else 1.")
    sharded: Literal["true", "false"] | None = _flag(None, "false means one shard; true insists on several.")
    enable_expert_parallel: bool = _flag(
        False, "Give each shard some whole experts of a mixture, instead of a slice of every expert."
    )
    nnodes: int = _flag(1, "Hosts that share the shards evenly. The others run `trireme worker`.")
    master_addr: str = _flag("localhost", "With --nnodes: the address at which the other hosts reach the first.")
    master_port: int = _flag(29500, "With --nnodes: the port of their rendezvous.")
    shard_timeout: float = _flag(
        10.0, "Seconds of silence after which a shard counts as frozen.", variable="TRIREME_SHARD_TIMEOUT"
    )
    step_timeout: float = _flag(
        300.0, "Seconds in one step after which the engine counts as hung.", variable="TRIREME_STEP_TIMEOUT"
    )
    max_input_tokens: int | None = _flag(
        None, "The longest prompt. Default: one less than --max-total-tokens.", alias="max_input_length"
    )
    max_total_tokens: int | None = _flag(
        None, "The most tokens in a prompt and its answer together. Default: the model's context."
    )
    max_batch_prefill_tokens: int | None = _flag(
        None, "Tokens computed in one step; longer prompts go in chunks. Default: 256 on CPU, 8192 on GPUs."
    )
    max_batch_total_tokens: int | None = _flag(
        None, "The KV cache's size. Default: what half of the available memory holds, or a GPU's free memory."
    )
    prefix_cache_tokens: int | None = _flag(
        None,
        "Tokens of finished requests kept for others that begin alike; 0 turns sharing off. "
        "Default: 4096 on CPU, all that fit on GPUs.",
        variable="TRIREME_PREFIX_CACHE_TOKENS",
        may_be_zero=True,
    )
    speculate: int = _flag(
        0, "The most draft tokens to propose by n-gram lookup. It never changes an answer.", may_be_zero=True
    )
    max_concurrent_requests: int | None = _flag(
        None, "Requests running or waiting; more are refused as overload. Default: 128 on CPU, 512 on GPUs."
    )
    detokenizer_count: int | None = _flag(
        None, "[Processes](operations.md#several-processes) that turn tokens into responses. Default: 1."
    )
    cuda_memory_fraction: float = _flag(1.0, "The share of each GPU's memory to use.")
    cuda_graphs: str | None = _flag(
        None,
        "Batch sizes to replay decode steps at, with commas between; 0 is none. Other steps are replayed up to twice "
        "as many tokens as the largest, and at most 1024. Default: 1, 2, 4, 8, 16, 24, … 512.",
    )
    attention: Literal["auto", "flash-attn", "triton", "reference"] = _flag(
        "auto",
        "On a GPU. auto is flash-attn where it is installed and applies, else our Triton-language kernel.",
        variable="TRIREME_ATTENTION",
    )
    trust_remote_code: bool = _flag(
        False, "Run a checkpoint's own code, if neither Trireme nor transformers has its model."
    )
    kernels: Literal["auto", "reference", "cuda", "portable", "avx2", "avx512", "avx512_bf16"] = _flag(
        "auto",
        "auto is the fastest; reference is plain torch; those after cuda run on the CPU.",
        variable="TRIREME_KERNELS",
    )
    prefix_cache_snapshots: int | None = _flag(
        None,
        "For a model with recurrent layers: the most [snapshots](hybrids.md#snapshots) of their state that the prefix "
        "cache keeps. Default: one for each 256 of its tokens and at least 16, or on GPUs 2 for each request.",
        variable="TRIREME_PREFIX_CACHE_SNAPSHOTS",
        may_be_zero=True,
    )
    allow_adapter_updates: bool = _flag(False, "Let clients [load and unload adapters](live-adapters.md) as it serves.")
    max_adapter_memory: float | None = _flag(
        None,
        "With --allow-adapter-updates: the gigabytes of a shard that [adapters may take](live-adapters.md#memory). "
        "Default: 1 on GPUs, and on CPU what is free.",
    )
    disable_log_requests: bool = _flag(False, "Leave out [the log's line](observability.md#the-log) for each request.")
    max_log_len: int | None = _flag(
        None, "Characters of each prompt to put in that line. Default: none.", may_be_zero=True
    )
    language_model_only: bool = _flag(False, "Load no vision tower, and refuse [images](images.md).")

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validates values from any source, by name or alias. Numbers may be strings, as they are in config.pbtxt."""
        known = {entry.name: entry for entry in fields(cls)}
        known |= {flag_of(entry).alias: entry for entry in fields(cls) if flag_of(entry).alias}
        parsed = {}
        for name, value in values.items():
            if name not in known:
                raise LoadError(f"There is no option {name}.{did_you_mean(name, known)}")
            entry = known[name]
            unset = value is None or (value == "" and entry.default is None)
            if not unset:
                parsed[entry.name] = _parse_value(name, entry, value)
        options = cls(**parsed)
        options._check()
        return options

    @classmethod
    def from_parameters(cls, parameters: Mapping[str, str]) -> Self:
        """Reads the parameters of a config.pbtxt."""
        values = dict(parameters)
        version = values.pop("format_version", "none")
        if version != str(FORMAT_VERSION):
            raise LoadError(
                f"This model repository has format version {version}, and this Trireme reads version "
                f"{FORMAT_VERSION}. Upgrade Trireme, or write the repository again with `trireme build`."
            )
        return cls.parse(values)

    def to_parameters(self) -> dict[str, str]:
        """The parameters to write into a config.pbtxt."""
        values = {name: str(value) for name, value in vars(self).items() if value is not None and value is not False}
        return {"format_version": str(FORMAT_VERSION), **values}

    @property
    def may_use_gpus(self) -> bool:
        return self.kernels in ("auto", "reference", "cuda")

    @property
    def requests_choose_adapters(self) -> bool:
        return bool(self.named_adapters()) or self.allow_adapter_updates

    def named_adapters(self) -> dict[str, tuple[str, str | None]]:
        """Parses --lora-adapters into each name's folder or Hub id, and its revision if it ends with @revision."""
        adapters: dict[str, tuple[str, str | None]] = {}
        for entry in filter(None, map(str.strip, (self.lora_adapters or "").split(","))):
            name, equals, place = map(str.strip, entry.partition("="))
            if not equals:
                place = name
            place, revision = split_revision(place)
            if not equals:
                name = place
            if not name or not place or name in adapters:
                problem = "has a name that another has too" if name in adapters else "is not name=path"
                raise LoadError(f"In --lora-adapters, {entry!r} {problem}. Write: one=./first,two=./second")
            adapters[name] = place, revision
        return adapters

    def _check(self) -> None:
        """Refuses what the fields' types cannot, and flags that contradict each other."""
        self.named_adapters()
        if self.cuda_graphs and not re.fullmatch(r"\d{1,9}(, ?\d{1,9})*", self.cuda_graphs):
            raise LoadError(f"--cuda-graphs cannot be {self.cuda_graphs!r}. Give batch sizes such as 1,2,4,8, or 0.")
        if self.quantize and self.quantize not in _QUANTIZE:
            raise LoadError(
                f"--quantize {self.quantize} is not supported. Use one of: {', '.join(_QUANTIZE)}; "
                "or drop the flag, which a quantized checkpoint does not need."
            )
        if self.cuda_memory_fraction > 1:
            raise LoadError(f"--cuda-memory-fraction must be at most 1, not {self.cuda_memory_fraction}.")
        if self.master_port > 65535:
            raise LoadError(f"--master-port must be at most 65535, not {self.master_port}.")
        if self.allow_adapter_updates and self.nnodes > 1:
            raise LoadError(
                "--allow-adapter-updates does not work with --nnodes, as the other hosts cannot be given the files. "
                "Drop it, and name the adapters in --lora-adapters on every host."
            )
        shards = 1 if self.sharded == "false" else self.num_shard
        if shards and shards % self.nnodes:
            raise LoadError(f"{shards} shards cannot be spread evenly over --nnodes {self.nnodes}. Set --num-shard.")
        if self.num_shard and self.sharded and (self.num_shard > 1) != (self.sharded == "true"):
            raise LoadError(f"--sharded {self.sharded} contradicts --num-shard {self.num_shard}. Drop one.")


def split_revision(place: str) -> tuple[str, str | None]:
    """Separates an adapter's folder or Hub id from the @revision that it may end with."""
    if "@" not in place or os.path.exists(os.path.expanduser(place)):
        return place, None
    place, _, revision = place.rpartition("@")
    return place, revision


def _parse_value(name: str, entry: Field[Any], value: Any) -> Any:
    """`name` is the one that the user wrote, which may be an alias."""
    # The LLM class takes Python's own forms too: truth values, paths, and adapters as a mapping.
    if isinstance(value, bool):
        value = str(value).lower()
    elif hasattr(value, "__fspath__") or entry.name == "cuda_graphs":
        value = str(value)
    elif isinstance(value, Mapping):
        value = ",".join(f"{key}={place}" for key, place in value.items())
    try:
        value = coerce(value, entry.type)
    except ValueError as error:
        raise LoadError(f"{flag_name(name)} cannot be {value!r}: {error}.") from None
    may_be_zero = flag_of(entry).may_be_zero
    if type(value) in (int, float) and not (0 < value < 2**31 or (may_be_zero and value == 0)):
        least = "at least" if may_be_zero else "above"
        raise LoadError(f"{flag_name(name)} must be {least} 0 and below 2**31, not {value}.")
    return value


def model_name(name: str, part: str) -> str:
    """Triton's name for the tokenizer, llm, detokenizer, unary or adapters model of the ensemble called `name`."""
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,99}", name, re.ASCII) or name in ("tokenizer", "llm", "detokenizer"):
        raise LoadError(f"--name cannot be {name!r}. Use letters, digits, _, . and -, and not a step's own name.")
    return part if name == DEFAULT_NAME and part not in ("unary", "adapters") else f"{name}_{part}"


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")
