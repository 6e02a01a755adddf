"""Varied schemas: those that Pydantic writes, some in Zod's manner, and odd ones."""

import datetime
import decimal
import enum
import ipaddress
import uuid
from typing import Annotated, Any, Literal

from pydantic import UUID4, BaseModel, ConfigDict, Field, HttpUrl


class Color(enum.Enum):
    RED = "red"
    REDDISH = "reddish"
    TEAL = 'te"al é'


class Address(BaseModel):
    street: str = Field(min_length=2, max_length=30)
    code: str = Field(pattern=r"^\d{5}(-\d{4})?$")


class Person(BaseModel):
    name: str
    age: int = Field(ge=0, lt=130)
    height: float = Field(gt=0.5, le=2.72)
    home: Address | None = None
    color: Color = Color.RED


class Tree(BaseModel):
    value: bool
    children: list["Tree"] = Field(max_length=2)


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog", "wolf"] = "dog"
    friend: "Owner | None" = None


class Owner(BaseModel):
    pet: Cat | Dog = Field(discriminator="kind")


class Formats(BaseModel):
    day: datetime.date
    moment: datetime.datetime
    clock: datetime.time
    span: datetime.timedelta
    id: uuid.UUID
    random_id: UUID4
    v4: ipaddress.IPv4Address
    v6: ipaddress.IPv6Address


class Containers(BaseModel):
    pair: tuple[int, str]
    counts: dict[str, int] = Field(max_length=3)
    by_color: dict[Color, None]
    by_code: dict[Annotated[str, Field(pattern="^[a-c]+$")], bool]
    grid: list[list[Annotated[int, Field(multiple_of=7)]]] = Field(min_length=1, max_length=2)
    anything: Any


class Open(BaseModel):
    model_config = ConfigDict(extra="allow")
    a: bool
    price: decimal.Decimal | None = Field(None, max_digits=5, decimal_places=2)


class Link(BaseModel):
    url: HttpUrl


Dog.model_rebuild()
MODELS = [Person, Tree, Owner, Formats, Containers, Open]


def record(*optional, **properties):
    """A closed object, in which all but the named properties are required."""
    required = [name for name in properties if name not in optional]
    return {
        "type": "object",
        "properties": properties,
        "required": required,
        "additionalProperties": False,
    }


def string(**keywords):
    return {"type": "string", **keywords}


def number(**keywords):
    return {"type": "number", **keywords}


def integer(**keywords):
    return {"type": "integer", **keywords}


def array(items, **keywords):
    return {"type": "array", "items": items, **keywords}


SAFE_INTEGER = integer(minimum=1 - 2**53, maximum=2**53 - 1)
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
LIKE_ZODS = [
    record(
        "share",
        email=string(format="email", pattern=r"^(?!_)(?!.*\.\.)[\w.]+@(\w+\.)+[a-z]{2,}$"),
        visits=SAFE_INTEGER,
        share={"anyOf": [number(exclusiveMinimum=0, exclusiveMaximum=1), {"type": "null"}]},
    ),
    string(minLength=4, maxLength=9, allOf=[{"pattern": r"^a\..*"}, {"pattern": ".*z$"}]),
    string(format="lowercase", pattern="^[^A-Z]*$", maxLength=5),
    {
        "oneOf": [
            record(kind=string(const="circle"), radius=number(exclusiveMinimum=0)),
            record(kind=string(enum=["square", "box"]), side=SAFE_INTEGER | {"multipleOf": 5}),
        ]
    },
    {
        "type": "object",
        "propertyNames": string(enum=["a", "b"]),
        "additionalProperties": {"type": "boolean"},
        "required": ["a", "b"],
    },
    record("never", "note", never={"not": {}}, note={"anyOf": [{"not": {}}, string()]}),
    record(name=string(maxLength=3), children=array({"$ref": "#"}, maxItems=2)),
    DRAFT_7 | array([string(), {"const": 1}], additionalItems={"type": "null"}, minItems=2),
    DRAFT_7 | record(a=integer(minimum=-3, maximum=3), b={"$ref": "#/properties/a"}),
]
# At every level.
AMBIGUOUS = {"anyOf": [array({"$ref": "#"}, maxItems=2), array({"$ref": "#"}, minItems=1)]}
ODD = [
    True,
    {"type": "object"},
    {"type": ["string", "null"], "minLength": 200, "maxLength": 100_000},
    string(minLength=40, maxLength=45),
    string(pattern="^(ab[cd])*$", minLength=70, maxLength=73),
    string(pattern='^[à-ÿ語🦙\n"\\\\\x01]{3,50}x$', maxLength=60),
    string(pattern=r"\d", maxLength=4),
    *(string(format=name) for name in ["email", "hostname", "uri", "json-pointer", "date-time"]),
    number(minimum=-0.25, exclusiveMaximum=-0.125),
    number(multipleOf=0.25, minimum=-2, maximum=1e3),
    array(integer(minimum=0, maximum=9), minItems=50, maxItems=1_000_000),
    {"enum": [1, 1.5, 10, "a", "abc", None, [1, {"b": []}], {}], "maxLength": 2, "minimum": 1.2},
    {"enum": ["a", "b", 1.0], "allOf": [{"enum": ["b", 1]}]},
    {"properties": {"é\n": {}, "a": {}}, "additionalProperties": integer(), "minProperties": 1},
    {"allOf": [{"properties": {"a": integer(minimum=5)}}, record(a={"maximum": 6}, b=string())]},
    record("a", "b", a=integer(), b=string()) | {"anyOf": [{"required": [n]} for n in "ab"]},
    {"oneOf": [string(), array(True), record(a=True), record(b=True), {"const": 3}]},
    {"$defs": {"a/b c": {"type": "null"}}, "prefixItems": [{"$ref": "#/$defs/a~1b%20c"}]},
    AMBIGUOUS,
]
SCHEMAS = [model.model_json_schema() for model in [*MODELS, Link]] + LIKE_ZODS + ODD
