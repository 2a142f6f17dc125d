"""Writes a Triton model repository for a checkpoint."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2 as pb

from trireme.config.errors import LoadError
from trireme.config.options import DEFAULT_NAME, FORMAT_VERSION, model_name
from trireme.config.request import INPUTS, OUTPUTS, Tensor, tensor_of
from trireme.preflight.setup import Setup

_HEADER = "# Written by `trireme build`"
_INPUTS = {name: tensor_of(entry) for name, entry in INPUTS.items()}
_REQUEST = {"request": Tensor("UINT8", "The tokenized request.", many=True)}
_PROGRESS = {"progress": Tensor("UINT8", "New tokens, or a heartbeat.", many=True)}
# The ensemble's steps in order, with their inputs and outputs.
_STEPS = {"tokenizer": (_INPUTS, _REQUEST), "llm": (_REQUEST, _PROGRESS), "detokenizer": (_PROGRESS, OUTPUTS)}


def write_repository(setup: Setup, output: Path, ensemble: str = DEFAULT_NAME) -> None:
    """Other models in `output` are left alone, and so are any of these names that we did not write."""
    files = repository_files(setup, ensemble)
    try:
        for name in files:
            path = output / name
            if path.name == "config.pbtxt" and path.exists() and not path.read_text().startswith(_HEADER):
                raise LoadError(f"{path} is another model's. Move that model, or choose another --output.")
        for name, text in files.items():
            (output / name).parent.mkdir(parents=True, exist_ok=True)
            (output / name).write_text(text)
    except OSError as error:
        raise LoadError(f"Cannot write {error.filename}: {error.strerror}. Choose another --output.") from None


def repository_files(setup: Setup, ensemble: str) -> dict[str, str]:
    spec = setup.spec
    header = (
        f"{_HEADER} from the config of a {spec.family} model with {spec.vocab_size} tokens and a context of\n"
        f"# {spec.context}. To change it, build again with other flags.\n"
    )
    files = {
        f"{config.name}/config.pbtxt": header + text_format.MessageToString(config, use_short_repeated_primitives=True)
        for config in _configs(setup, ensemble)
    }
    for part in (*_STEPS, "unary"):
        files[f"{model_name(ensemble, part)}/1/model.py"] = f"from trireme.backend.{part} import TritonPythonModel\n"
    files[f"{ensemble}/1/.keep"] = ""  # Triton wants a version folder, and git keeps no empty one.
    return files


def _configs(setup: Setup, name: str) -> list[Any]:
    ensemble = _config(name, _INPUTS, OUTPUTS)
    ensemble.platform = "ensemble"
    configs = [ensemble]
    for part, (inputs, outputs) in _STEPS.items():
        config = _python(_config(model_name(name, part), inputs, outputs), setup.options.to_parameters())
        if part == "tokenizer":
            _spell_out_batch(config, -1)  # An ensemble wants this for a step's batch dimension.
        else:
            config.model_transaction_policy.decoupled = True
        configs.append(config)
        step = ensemble.ensemble_scheduling.step.add(model_name=config.name, model_version=-1)
        step.input_map.update({tensor: tensor for tensor in inputs})
        step.output_map.update({tensor: tensor for tensor in outputs})
    parameters = {"format_version": str(FORMAT_VERSION), "ensemble": ensemble.name}
    unary = _python(_config(model_name(name, "unary"), _INPUTS, OUTPUTS), parameters)
    _spell_out_batch(unary, 1)
    return [*configs, unary]


def _config(name: str, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> Any:
    # A batch dimension of 1, as TensorRT-LLM's clients send. The engine batches across requests.
    config = pb.ModelConfig(name=name, max_batch_size=1)
    for tensors, side, extra in (
        (inputs, config.input, {"optional": inputs is _INPUTS}),
        (outputs, config.output, {}),
    ):
        for tensor_name, tensor in tensors.items():
            side.add(
                name=tensor_name,
                data_type=f"TYPE_{tensor.datatype}",
                dims=[-1 if tensor.many else 1],
                **extra,
            )
    return config


def _python(config: Any, parameters: Mapping[str, str]) -> Any:
    config.backend = "python"
    # One instance on the CPU, even for `llm`: its engine processes pick their own GPUs.
    config.instance_group.add(count=1, kind=pb.ModelInstanceGroup.KIND_CPU)
    for name, value in parameters.items():
        config.parameters[name].string_value = value
    return config


def _spell_out_batch(config: Any, size: int) -> None:
    """For a model that batches, Triton refuses a request with no known input before we can name the typo."""
    config.max_batch_size = 0
    for tensor in (*config.input, *config.output):
        tensor.dims.insert(0, size)
