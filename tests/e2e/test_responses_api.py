"""/v1/responses through OpenAI's SDK, which here checks every reply against its own types."""

import json
from typing import Literal

import openai
import pydantic
import pytest
from harness import MAX_MODEL_LEN, MODEL_NAME, events_of
from scripted import SCRIPTED_MODEL, hermes_call

CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Zürich"]}},
    "required": ["city"],
}
WEATHER = {"type": "function", "name": "weather", "parameters": CITY}
TIME = {"type": "function", "name": "time"}
QUESTION = "What is the capital of France?"


class Trip(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]
    by_train: bool


@pytest.fixture
def real(server):
    with server.client(strict=True) as client:
        yield client.responses


@pytest.fixture
def recited(scripted):
    with scripted.client(strict=True) as client:
        yield client.responses


def fetch(responses, stream, model=SCRIPTED_MODEL, **request):
    """The response. Of a stream, it checks that the events come in order and add up to it."""
    if not stream:
        return responses.create(model=model, **request)
    with responses.stream(model=model, **request) as helper:
        events = list(helper)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    response = events[-1].response
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{response.status}")
    for index, item in enumerate(response.output):
        own = [event for event in events if getattr(event, "output_index", None) == index]
        assert (own[0].type, own[-1].type) == (
            "response.output_item.added",
            "response.output_item.done",
        )
        assert own[0].item.id == own[-1].item.id == item.id
        assert "".join(event.delta for event in own if event.type.endswith(".delta")) == text_of(
            item
        )
    return response


def text_of(item):
    if item.type in ("message", "reasoning"):
        return "".join(part.text for part in item.content)
    return item.arguments if item.type == "function_call" else item.input


def prompt_size(scripted, messages, tools=()):
    """How long the same conversation's prompt is in the chat API."""
    functions = [{"type": "function", "function": tool} for tool in tools]
    return scripted.post("/tokenize", messages=messages, tools=functions)["count"]


both_ways = pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])


@both_ways
def test_the_real_model_says_what_it_says_in_chat(real, client, stream):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": QUESTION}]
    chat = client.chat.completions.create(
        model=MODEL_NAME, messages=messages, temperature=0, max_tokens=12
    )
    response = fetch(
        real,
        stream,
        MODEL_NAME,
        instructions="Be brief.",
        input=QUESTION,
        temperature=0,
        max_output_tokens=12,
    )
    assert "Paris" in response.output_text == chat.choices[0].message.content
    assert response.usage.input_tokens == chat.usage.prompt_tokens
    assert response.usage.output_tokens == chat.usage.completion_tokens
    assert response.usage.input_tokens_details.cached_tokens > 0
    assert (response.instructions, response.max_output_tokens) == ("Be brief.", 12)


def test_parse_with_the_real_model(real):
    response = real.parse(model=MODEL_NAME, input="Plan a trip.", text_format=Trip, temperature=0)
    assert isinstance(response.output_parsed, Trip)


def test_a_tool_loop_with_the_real_model(real):
    history = [{"role": "user", "content": "What is the weather in Oslo?"}]
    shared = {"model": MODEL_NAME, "tools": [WEATHER], "temperature": 0}
    (call,) = fetch(
        real, True, input=history, tool_choice="required", parallel_tool_calls=False, **shared
    ).output
    assert json.loads(call.arguments)["city"] in ("Oslo", "Zürich")
    history += [call, {"type": "function_call_output", "call_id": call.call_id, "output": "snow"}]
    assert real.create(input=history, tool_choice="none", max_output_tokens=4, **shared).output_text


@both_ways
def test_reasoning_text_and_calls_go_back_untouched(scripted, recited, stream):
    scripted.say(
        "<think>Två</think>Wait." + hermes_call("weather", city="Zürich") + hermes_call("time")
    )
    history = [{"role": "user", "content": "Hi"}]
    first = fetch(recited, stream, input=history, tools=[WEATHER, TIME])
    assert [(item.type, text_of(item), item.status) for item in first.output] == [
        ("reasoning", "Två", "completed"),
        ("message", "Wait.", "completed"),
        ("function_call", '{"city": "Zürich"}', "completed"),
        ("function_call", "{}", "completed"),
    ]
    assert 0 < first.usage.output_tokens_details.reasoning_tokens < first.usage.output_tokens

    calls = first.output[2:]
    history += first.output
    history += [
        {"type": "function_call_output", "call_id": c.call_id, "output": "ok"} for c in calls
    ]
    scripted.say("Snow.")
    second = fetch(recited, stream, input=history)
    assert (second.status, second.output_text) == ("completed", "Snow.")
    as_chat = [
        history[0],
        {
            "role": "assistant",
            "reasoning_content": "Två",
            "content": "Wait.",
            "tool_calls": [
                {"id": c.call_id, "function": {"name": c.name, "arguments": c.arguments}}
                for c in calls
            ],
        },
        *({"role": "tool", "tool_call_id": c.call_id, "content": "ok"} for c in calls),
    ]
    assert second.usage.input_tokens == prompt_size(scripted, as_chat)


@both_ways
def test_what_codex_sends(scripted, recited, stream):
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
    tools = [
        {"type": "web_search"},
        {"type": "custom", "name": "apply_patch", "format": grammar},
        {"type": "namespace", "name": "agents", "description": "Helpers", "tools": [TIME]},
    ]
    patch = '*** Begin Patch\n+"é"\\'
    scripted.say(hermes_call("apply_patch", input=patch) + hermes_call("agents__time"))
    history = [
        {"role": role, "type": "message", "content": [{"type": "input_text", "text": text}]}
        for role, text in [("developer", "B"), ("user", "C"), ("user", "D")]
    ]
    request = {"instructions": "A", "store": False, "include": ["reasoning.encrypted_content"]}
    response = fetch(
        recited, stream, input=history, tools=tools, reasoning={"summary": "auto"}, **request
    )
    custom, function = response.output
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "apply_patch", patch)
    assert (function.type, function.namespace, function.name) == ("function_call", "agents", "time")

    scripted.say("Done.")
    history += [
        custom,
        {"type": "custom_tool_call_output", "call_id": custom.call_id, "output": "E"},
    ]
    call = {"function": {"name": "apply_patch", "arguments": json.dumps({"input": patch})}}
    as_chat = [
        {"role": "system", "content": "A\n\nB"},
        {"role": "user", "content": "C\n\nD"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "E"},
    ]
    usage = fetch(recited, stream, input=history, **request).usage
    assert usage.input_tokens == prompt_size(scripted, as_chat)


@pytest.mark.parametrize(
    "choice",
    [TIME, {"type": "allowed_tools", "mode": "required", "tools": [TIME]}],
    ids=["named", "allowed"],
)
def test_a_chosen_tool_is_called(scripted, recited, choice):
    scripted.say(hermes_call("tame"))
    tools = [{"type": "function", "name": "tame"}, TIME]
    response = fetch(recited, False, input="Hi", tools=tools, tool_choice=choice)
    assert [item.name for item in response.output] == ["time"]


@both_ways
def test_a_reply_that_is_cut_short_is_incomplete(scripted, recited, stream):
    script = "So" + hermes_call("weather", city="Oslo")
    scripted.say(script)
    response = fetch(
        recited, stream, input="Hi", tools=[WEATHER], max_output_tokens=script.index("slo")
    )
    assert (response.status, response.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )
    assert [item.status for item in response.output] == ["completed", "incomplete"]


def test_each_event_is_named(scripted):
    scripted.say("a")
    events = events_of(
        scripted.request("/v1/responses", {"input": "Hi", "stream": True}).text, named=True
    )
    assert [event["type"].removeprefix("response.") for event in events] == [
        *("created", "in_progress", "output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done", "completed"),
    ]


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"input": []}, "input"),
        ({"input": 1}, "input"),
        ({"input": [{"role": "tool", "content": "a"}]}, "input[0].role"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0].type"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input[0].content[0].type",
        ),
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"store": True}, "store"),
        ({"background": True}, "background"),
        ({"truncation": "auto"}, "truncation"),
        ({"top_logprobs": 1}, "top_logprobs"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"tools": [{"type": "local_shell"}]}, "tools[0].type"),
        ({"tools": [TIME, TIME]}, "tools[1].name"),
        ({"tools": [TIME], "tool_choice": {"type": "web_search"}}, "tool_choice.type"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
    ],
)
def test_a_refusal_names_its_field(recited, options, field):
    with pytest.raises(openai.BadRequestError) as caught:
        recited.create(model=SCRIPTED_MODEL, stream=True, **{"input": "Hi"} | options)
    assert caught.value.param == field


def test_an_overflow_has_its_code(real):
    with pytest.raises(openai.BadRequestError, match="prompt is too long") as caught:
        real.create(model=MODEL_NAME, input="a " * MAX_MODEL_LEN, stream=True)
    assert caught.value.code == "context_length_exceeded"
