"""What can be settled about a model from its configs, before any weight is read. No torch here."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from trireme import host
from trireme.checkpoint.bundle import Bundle, Inventory
from trireme.checkpoint.files import has_tokenizer, is_local, tokenizer_files
from trireme.checkpoint.fingerprint import Fingerprint
from trireme.checkpoint.generation_config import notes_on_sampling_defaults, read_sampling_defaults
from trireme.checkpoint.source import Source
from trireme.config.errors import LoadError
from trireme.config.options import ModelOptions
from trireme.config.request import Limits
from trireme.config.sampling_defaults import SamplingDefaults
from trireme.models.fallback.spec import FallbackSpec
from trireme.models.families import read_spec
from trireme.models.spec import ModelSpec
from trireme.models.vision.layouts import ImageLayouts
from trireme.preflight.vision import image_refusal, inventory_of, processor_folder
from trireme.scheduler.scheduler import Speculation
from trireme.text.chat import read_template
from trireme.text.images.prompt import ImagePrompts, ImageTokens
from trireme.text.parsers.detect import check_flags
from trireme.text.tokenizer import Tokenizer, converted

_FULL_SPEED_CHUNK = 4096  # Tokens of one prompt that keep a GPU busy.


@dataclass(frozen=True)
class Setup:
    """A checkpoint that has been found, with its spec and the limits that follow from the flags."""

    options: ModelOptions  # With absolute paths, and the token limits filled in.
    spec: ModelSpec
    limits: Limits
    bundle: Bundle
    tokenizer_files: list[Path]
    tokenizer_family: str  # The model_type, by which transformers may choose the tokenizer's class.

    @cached_property
    def converted_tokenizer(self) -> Path:
        return converted(self.tokenizer_files, self.tokenizer_family, self.options.trust_remote_code)

    @cached_property
    def sampling_defaults(self) -> SamplingDefaults:
        return read_sampling_defaults(self.bundle) if self.options.generation_config == "auto" else SamplingDefaults()

    @cached_property
    def chat_template(self) -> str | None:
        """The text of --chat-template."""
        return self.options.chat_template and read_template(self.options.chat_template)

    @cached_property
    def fingerprints(self) -> list[Fingerprint]:
        """Of --model-id and its base, as they were when the first engine was launched."""
        sources = (self.bundle.base, self.bundle.adapter)
        return [Fingerprint.of(source) for source in sources if source]

    @cached_property
    def adapter_fingerprints(self) -> dict[str, Fingerprint]:
        """The same, for --lora-adapters."""
        return {name: Fingerprint.of(source) for name, source in self.bundle.named.items()}

    @cached_property
    def image_layouts(self) -> ImageLayouts:
        return ImageLayouts(self.bundle.base.folder, processor_folder(self.bundle))

    def tokenizer(self) -> Tokenizer:
        parsers = self.options.tool_call_parser, self.options.reasoning_parser
        tokenizer = Tokenizer(self.converted_tokenizer, not self.limits.encoder, self.chat_template, *parsers)
        tokenizer.image_refusal = self.limits.image_refusal
        if (vision := self.spec.vision) and not self.limits.image_refusal:
            placeholder = vision.image_token if vision.placeholder is None else vision.placeholder
            tokens = ImageTokens(vision.image_token, placeholder, vision.frame)
            tokenizer.images = ImagePrompts(tokens, tokenizer.added_tokens.get, self.image_layouts.of_size)
        return tokenizer

    def inventory(self) -> Inventory | None:
        return inventory_of(self.bundle, self.options, self.spec, self.limits)

    def gpus(self) -> int:
        """How many GPUs may be used."""
        return host.visible_gpus() if self.options.may_use_gpus else 0

    @cached_property
    def max_concurrent_requests(self) -> int:
        """The flag, or its default on this machine. With the flag, no GPU is looked for."""
        return self.options.max_concurrent_requests or max_requests(self.options, self.gpus() > 0)

    def shards(self) -> int:
        """How many shards to run here. A model repository leaves it open, as it may be built on another machine."""
        options = self.options
        if options.num_shard or options.sharded == "false":
            return options.num_shard or 1
        if options.nnodes > 1:
            if self.spec.max_shards < options.nnodes:
                raise LoadError(f"--nnodes is {options.nnodes}, but this model takes {self.spec.max_shards} shards.")
            return min(max(self.gpus(), 1), self.spec.max_shards // options.nnodes) * options.nnodes
        if options.sharded == "true" and self.gpus() < 2:
            raise LoadError(
                f"--sharded true needs two or more GPUs, and there are {self.gpus()}. Set --num-shard instead."
            )
        return min(max(self.gpus(), 1), self.spec.max_shards)


def prepare(options: ModelOptions, *, refresh: bool = False, with_weights: bool = False) -> Setup:
    """Fetches the configs and the tokenizer, and checks the flags against them."""
    check_flags(options.tool_call_parser, options.reasoning_parser)
    code = options.trust_remote_code
    bundle = Bundle.find(options, refresh)
    source = bundle.base
    if with_weights and not source.repo:
        source.headers()  # A missing or damaged file is told before transformers is asked about the config.
    spec = read_spec(bundle, code)
    if source.gguf and isinstance(spec, FallbackSpec):
        raise LoadError(
            f"{source.name} needs transformers to run its {spec.family} model, which then cannot be a GGUF file. "
            "Use the model's safetensors checkpoint."
        )
    if options.allow_adapter_updates and isinstance(spec, FallbackSpec):
        raise LoadError(
            f"transformers runs {spec.family} models for Trireme, and so they cannot take --allow-adapter-updates. "
            "Drop the flag, and serve one adapter as --model-id."
        )
    limits = replace(_limits(options, spec), image_refusal=image_refusal(options, spec, bundle))
    if (options.num_shard or 1) > spec.max_shards:
        raise LoadError(
            f"--num-shard is {options.num_shard}, but this {spec.family} model has only {spec.max_shards} "
            f"{spec.shard_limit}. Use at most {spec.max_shards}."
        )
    tokenizer = _find_tokenizer(options, bundle, spec, refresh)
    if template := options.chat_template:
        read_template(template)
    notes = notes_on_sampling_defaults(bundle, applied=options.generation_config == "auto")
    bundle = replace(bundle, notes=(*bundle.notes, *notes))
    options = replace(
        options,
        model_id=_anchored(options.model_id),
        base_model=source.name if bundle.adapter and not source.repo else options.base_model,
        lora_adapters=",".join(f"{name}={_anchored(*at)}" for name, at in options.named_adapters().items()) or None,
        tokenizer=tokenizer.name if options.tokenizer and is_local(options.tokenizer) else options.tokenizer,
        chat_template=str(Path(template).absolute()) if template and "{" not in template else template,
        max_input_tokens=limits.max_input_tokens,
        max_total_tokens=limits.max_total_tokens,
    )
    # For some families transformers would replace the steps that a GGUF file names. For Llama it does not.
    family = "llama" if tokenizer.gguf else spec.family
    return Setup(options, spec, limits, bundle, tokenizer_files(tokenizer.folder), family)


def _find_tokenizer(options: ModelOptions, bundle: Bundle, spec: ModelSpec, refresh: bool) -> Source:
    source = bundle.adapter if bundle.adapter and has_tokenizer(bundle.adapter.folder) else bundle.base
    if options.tokenizer:
        source = Source.find(options.tokenizer, refresh=refresh, code=options.trust_remote_code)
    elif spec.tokenizer and not has_tokenizer(source.folder):
        try:
            source = Source.find(spec.tokenizer)
        except LoadError as error:
            raise LoadError(f"This checkpoint has no tokenizer of its own. Pass --tokenizer, because {error}") from None
    if source.gguf:
        source.gguf.require_tokenizer()
    return source


def _anchored(place: str, revision: str | None = None) -> str:
    """A folder or Hub id, spelt so that it means the same from any working directory."""
    if is_local(place):
        place = str(Path(place).expanduser().absolute())
    return f"{place}@{revision}" if revision else place


def token_budget(options: ModelOptions, on_gpu: bool) -> int:
    """The most tokens that one step computes."""
    return options.max_batch_prefill_tokens or (8192 if on_gpu else 256)


def max_requests(options: ModelOptions, on_gpu: bool) -> int:
    """The most requests that are running or waiting."""
    return options.max_concurrent_requests or (512 if on_gpu else 128)


def max_running(options: ModelOptions, on_gpu: bool) -> int:
    """The most sequences in one step."""
    return min(max_requests(options, on_gpu), token_budget(options, on_gpu))


def retained_tokens(options: ModelOptions, on_gpu: bool) -> int | None:
    """The size of the prefix cache, or None for all that fit. On a CPU, untouched memory is left to other programs."""
    if options.prefix_cache_tokens is not None:
        return options.prefix_cache_tokens
    return None if on_gpu else 4096


def snapshot_budget(options: ModelOptions, on_gpu: bool) -> int:
    """The most recurrent states that the prefix cache keeps."""
    tokens = retained_tokens(options, on_gpu)
    if tokens == 0:
        return 0
    if options.prefix_cache_snapshots is not None:
        return options.prefix_cache_snapshots
    return max(2 * max_requests(options, on_gpu) if tokens is None else tokens // 256, 16)


def speculation(options: ModelOptions, on_gpu: bool) -> Speculation:
    """A step of few rows is bound by reading the weights, so draft tokens up to that many are nearly free."""
    return Speculation(options.speculate, rows=max(128 if on_gpu else 12, options.speculate + 1))


def _limits(options: ModelOptions, spec: ModelSpec) -> Limits:
    cache = options.max_batch_total_tokens

    def cache_holds(length: int, chunk: int) -> bool:
        """Sliding windows and recurrent layers need less cache than a sequence is long."""
        return not cache or spec.cache_layout.capacity_for_one(length, chunk) <= cache

    # The default is the whole context only if that prefills at full speed, on whichever machine serves it.
    holds_context = cache_holds(spec.context, options.max_batch_prefill_tokens or _FULL_SPEED_CHUNK)
    total = options.max_total_tokens or (cache if cache and not holds_context else spec.context)
    if total > spec.context and spec.firm_context:
        raise LoadError(f"--max-total-tokens is {total}, but {spec.firm_context}. Use at most {spec.context}.")
    if not cache_holds(total, chunk=0):
        raise LoadError(
            f"--max-batch-total-tokens {cache} cannot hold one request of --max-total-tokens {total}. "
            "Raise the first or lower the second."
        )
    longest = options.max_input_tokens or max(total - 1, 1)
    if longest >= total:
        fix = (
            f"Use at most {total - 1}: {spec.firm_context}."
            if total == spec.context and spec.firm_context
            else "Lower the first or raise the second."
        )
        raise LoadError(
            f"A prompt of --max-input-tokens {longest} leaves no room for an answer within "
            f"--max-total-tokens {total}. {fix}"
        )
    has_encoder = spec.sequence_rules.decoder_start is not None
    return Limits(longest, total, spec.vocab_size, has_encoder, tuple(options.named_adapters()))
