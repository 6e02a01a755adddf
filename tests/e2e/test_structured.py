"""Structured output from the real process and model, through the official client."""

import datetime
import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Literal

import jsonschema
import openai
import pytest
from harness import MODEL_NAME
from pydantic import BaseModel, Field


class Person(BaseModel):
    name: str = Field(max_length=20)
    age: int = Field(ge=0, le=120)


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]
    barks: bool


class Home(BaseModel):
    pet: Cat | Dog = Field(discriminator="kind")


class Chain(BaseModel):
    on: bool
    next: "Chain | None"


class Event(BaseModel):
    day: datetime.date


class Capital(BaseModel):
    city: str


class Review(BaseModel):
    mood: Literal["good", "bad", "très bien"]
    score: Annotated[float, Field(gt=0, le=1)] | None = None


ASKS = [
    ("Invent a person.", Person.model_json_schema()),
    ("Describe a pet.", Home.model_json_schema()),
    ("Describe one switch.", Chain.model_json_schema()),
    ("When was the moon landing?", Event.model_json_schema()),
    ("Name the capital of France.", Capital.model_json_schema()),
    ("Rate a fine film.", Review.model_json_schema()),
    ("List some digits.", {"type": "array", "items": {"enum": [1, 2, 3]}, "maxItems": 3}),
    ("Give a flight code.", {"type": "string", "pattern": "^[A-Z]{2}[0-9]+$", "maxLength": 5}),
    ("Say hello in Japanese.", {"type": "string", "pattern": "^[ぁ-ん]{2,3}$"}),
    (
        "Give a pair.",
        {
            "prefixItems": [
                {"type": "integer", "multipleOf": 5, "exclusiveMaximum": 99, "minimum": 0},
                {"type": "null"},
            ],
            "items": False,
        },
    ),
]


def ask(client, question, **options):
    messages = [{"role": "user", "content": question}]
    return client.chat.completions.create(model=MODEL_NAME, messages=messages, **options)


def response_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def test_each_of_200_sampled_replies_fits_or_is_cut_short(client):
    def sample(question, schema):
        options = {"n": 20, "seed": 1, "temperature": 1, "max_tokens": 48}
        question += " Answer in JSON."
        return ask(client, question, response_format=response_format(schema), **options).choices

    with ThreadPoolExecutor(2) as pool:
        batches = list(pool.map(sample, *zip(*ASKS, strict=True)))
    endings = [choice.finish_reason for batch in batches for choice in batch]
    assert len(endings) == endings.count("stop") + endings.count("length") == 200
    assert endings.count("length") <= 20
    checker = jsonschema.FormatChecker()
    for (_, schema), batch in zip(ASKS, batches, strict=True):
        texts = {choice.message.content for choice in batch if choice.finish_reason == "stop"}
        assert len(texts) > 1, schema
        for text in texts:
            jsonschema.validate(json.loads(text), schema, format_checker=checker)


@pytest.mark.parametrize("model", [Person, Capital])
def test_parse_gives_the_pydantic_model(client, model):
    reply = client.chat.completions.parse(
        model=MODEL_NAME,
        messages=[{"role": "user", "content": "Ann, aged 31, lives in Paris. Write it as JSON."}],
        response_format=model,
        temperature=0,
        max_tokens=48,
    )
    assert isinstance(reply.choices[0].message.parsed, model)


def test_a_pattern_and_a_choice_hold_against_the_other_options(client):
    def answer(constraint, **options):
        body = {"structured_outputs": constraint, "min_tokens": 12}
        (choice,) = ask(client, "Is ice cold?", max_tokens=16, extra_body=body, **options).choices
        assert choice.finish_reason == "stop"
        return choice.message.content

    # Token 2 ends a turn.
    assert re.fullmatch(r"\d{3}-[a-c]", answer({"regex": r"\d{3}-[a-c]"}, logit_bias={"2": 100}))
    assert answer({"choice": ["Oui.", "Non."]}) in ("Oui.", "Non.")


def test_a_keyword_that_cannot_be_enforced_is_refused_by_name(client):
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        ask(client, "Hi", response_format=response_format({"type": "array", "uniqueItems": True}))
