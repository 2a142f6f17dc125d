"""Rewrites the tables in docs/reference.md from the tables of flags and fields in the code."""

import json
import re
from dataclasses import fields
from pathlib import Path
from typing import Literal, get_args, get_origin

from trireme.config.options import ModelOptions, flag_name, flag_of
from trireme.config.request import OUTPUTS, SamplingParams, tensor_of
from trireme.config.tensor import Tensor

PAGE = Path(__file__).parents[1] / "docs/reference.md"


def flags() -> list[list[str]]:
    rows = [["Flag", "Default", "Meaning"]]
    for flag in fields(ModelOptions):
        names = ", ".join(f"`{flag_name(name)}`" for name in (flag.name, flag_of(flag).alias) if name)
        choices = [
            f"`{value}`"
            for kind in (flag.type, *get_args(flag.type))
            if get_origin(kind) is Literal
            for value in get_args(kind)
        ]
        doc = flag_of(flag).doc + (f" One of {', '.join(choices)}." if choices else "")
        rows.append([names, "" if flag.default is None else f"`{flag.default}`", doc])
    return rows


def inputs() -> list[list[str]]:
    rows = [["Input", "Type", "Default", "Values", "Meaning"]]
    for entry in fields(SamplingParams):
        tensor = tensor_of(entry)
        names = ", ".join(f"`{name}`" for name in (entry.name, tensor.alias) if name)
        default = "" if entry.default in (None, ()) else json.dumps(entry.default)
        rows.append([names, datatype(tensor), default, tensor.bounds(), tensor.doc])
    return rows


def outputs() -> list[list[str]]:
    return [
        ["Output", "Type", "Holds"],
        *([f"`{name}`", datatype(tensor), tensor.doc] for name, tensor in OUTPUTS.items()),
    ]


def datatype(tensor: Tensor) -> str:
    return tensor.datatype + "[-1]" * tensor.many


def rewrite(page: str) -> str:
    """Each table is found by its first heading."""
    for heading, *rows in (flags(), inputs(), outputs()):
        table = "".join(f"| {' | '.join(row)} |\n" for row in (heading, ["---"] * len(heading), *rows))
        before, after = re.split(rf"^\| {heading[0]} \|.*\n(?:\|.*\n)*", page, flags=re.MULTILINE)
        page = before + table + after
    return page


if __name__ == "__main__":
    PAGE.write_text(rewrite(PAGE.read_text()))
