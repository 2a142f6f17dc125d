"""Random answers to the schemas that pydantic writes, validated by pydantic itself."""

import json
from collections import deque
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from ipaddress import IPv4Address, IPv4Interface, IPv6Address
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

import pydantic
import pytest
from pydantic import BaseModel, Field, StringConstraints, create_model

from tests.support.walks import allowed, answers


class Rig(Enum):
    SQUARE = "square"
    LATEEN = "lateen"


class Galley(BaseModel):
    kind: Literal["galley"]
    oars: int = Field(gt=0, le=170)


class Fleet(BaseModel):
    kind: Literal["fleet"]
    ships: list[Annotated["Galley | Fleet", Field(discriminator="kind")]] = Field(max_length=2)
    escort: "Fleet | None" = Field(None, description="Beside a $ref.")


class Berth(NamedTuple):
    quay: int
    free: bool


KEYWORDS = create_model(
    "Keywords", **dict.fromkeys(("format", "not", "if", "pattern", "$ref", "nullable"), (bool, ...))
)
ENFORCED = [
    *(set[int], frozenset[Rig], deque[bool], tuple[int, str], tuple[bool, ...], tuple[()], Berth),
    *(Path, bytes, Fraction, pydantic.SecretStr, pydantic.Base64Bytes, pydantic.Base64UrlBytes, pydantic.JsonValue),
    *(UUID, pydantic.UUID1, pydantic.UUID4, date, datetime, time, timedelta, pydantic.AwareDatetime),
    *(pydantic.AnyUrl, pydantic.HttpUrl, pydantic.IPvAnyAddress, pydantic.IPvAnyInterface),
    *(IPv4Address, IPv6Address, IPv4Interface),
    *(dict[str, bool], dict[Rig, int], dict[UUID, bool], dict[date, bool], dict[Literal["a", "b"], bool]),
    dict[Annotated[str, StringConstraints(pattern="^k[0-9]$")], bool],
    dict[Annotated[str, StringConstraints(min_length=2, max_length=3)], bool],
    Annotated[dict[str, bool], Field(min_length=1, max_length=2)],
    *(int | str | None, Literal[1, "a", None], Any, Fleet, KEYWORDS),
    Annotated[int, Field(ge=-(2**63), le=2**64, multiple_of=5)],
    Annotated[float, Field(gt=5e-324, lt=1.7e308)],
    Annotated[float, Field(ge=0, le=10, multiple_of=0.25)],
    Annotated[str, Field(max_length=2**40)],
    Annotated[str, Field(pattern=r"^[a-z&&[^aeiou]]\p{Greek}$")],
    Annotated[str, Field(pattern=r"(?i)^[[:alpha:]]x\b[ -~]*$")],
    Annotated[list[bool], Field(max_length=2**40)],
]


@pytest.mark.parametrize("annotation", ENFORCED, ids=lambda annotation: str(annotation)[:50])
def test_pydantic_accepts_every_answer(annotation):
    model = create_model("Answer", value=(annotation, ...))
    for answer in answers(model.model_json_schema()):
        model.model_validate_json(answer)


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (set[int], [3, 1, 2]),
        (Path, "../a b/c.txt"),
        (ZoneInfo, "Europe/Athens"),
        (pydantic.FilePath, "/etc/hosts"),
        (pydantic.Json[int], "3"),
        (pydantic.PostgresDsn, "postgres://me:secret@a:5432,b/ships"),
        (pydantic.IPvAnyNetwork, "2001:db8::/32"),
        (pydantic.HttpUrl, "https://www.example.org:8080/a%20b/?c=d#e"),
        (pydantic.AnyUrl, "mailto:me@example.org"),
        (pydantic.AnyUrl, "file:///tmp/a"),
        (pydantic.AnyUrl, "s3://3-banks/key"),
        (Decimal, "-12.50"),
        (complex, "1+2j"),
        (datetime, "2024-02-29T23:59:59.5+02:00"),
        (timedelta, "P1DT2H30M"),
        (dict[int, bool], {"1": True}),
        (dict[Rig, int], {"lateen": 1}),
    ],
    ids=str,
)
def test_an_ordinary_value_can_be_written(annotation, value):
    assert allowed(pydantic.TypeAdapter(annotation).json_schema(), [value]) == [value]


@pytest.mark.parametrize(
    ("limits", "bounds", "rest", "values"),
    [
        ({}, {}, r"\d*\.?\d*$", [-12.5, "-12.50", ".5"]),
        ({"decimal_places": 2}, {}, r"\d*\.?\d{0,2}0*$", [12.25, "12.250"]),
        ({"max_digits": 3}, {}, r"(?:\d{0,3}|(?=[\d.]{1,4}0*$)\d*\.\d*0*$)", ["123", "1.23"]),
        (
            {"max_digits": 5, "decimal_places": 2},
            {},
            r"(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)",
            [999.99, "1.5"],
        ),
        ({"ge": 1, "le": 2}, {"minimum": 1.0, "maximum": 2.0}, r"\d*\.?\d*$", [1.5]),
    ],
)
def test_decimals_as_pydantic_2_12_writes_them(limits, bounds, rest, values):
    schema = {"anyOf": [{"type": "number"} | bounds, {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*" + rest}]}
    adapter = pydantic.TypeAdapter(Annotated[Decimal, Field(**limits)])
    for answer in answers(schema, 60):
        adapter.validate_json(answer)
    assert allowed(schema, [*values, "", ".", "-", "1x"]) == values


def test_a_thousand_optional_properties():
    model = create_model("Wide", **{f"field_{number}": (bool | None, None) for number in range(1000)})
    schema = model.model_json_schema()
    for answer in answers(schema, 2):
        assert model.model_validate_json(answer).model_fields_set == json.loads(answer).keys()
    assert allowed(schema, [{"field_0": True, "field_999": None}, {"field_1000": True}]) == [
        {"field_0": True, "field_999": None}
    ]
