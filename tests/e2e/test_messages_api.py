"""/v1/messages through Anthropic's SDK, which here checks every reply against its own types."""

import json
from typing import Literal

import anthropic
import pydantic
import pytest
from harness import MAX_MODEL_LEN, MODEL_NAME, PATIENCE_SECONDS, events_of
from scripted import SCRIPTED_MODEL, hermes_call

CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Zürich"]}},
    "required": ["city"],
}
WEATHER = {"name": "weather", "input_schema": CITY}
TIME = {"name": "time", "input_schema": {"type": "object", "properties": {}}}
HELLO = [{"role": "user", "content": "Hi"}]
GREEDY = {"model": MODEL_NAME, "extra_body": {"temperature": 0}}


class Answer(pydantic.BaseModel):
    colour: Literal["red", "blue"]


def connect(server, **credentials):
    return anthropic.Anthropic(
        base_url=server.url,
        max_retries=0,
        timeout=PATIENCE_SECONDS,
        http_client=anthropic.DefaultHttpxClient(trust_env=False),
        _strict_response_validation=True,
        **credentials or {"api_key": "none"},
    )


@pytest.fixture
def real(server):
    with connect(server) as client:
        yield client.messages


@pytest.fixture
def recited(scripted):
    with connect(scripted) as client:
        yield client.messages


def fetch(messages_api, stream, **request):
    request = {"model": SCRIPTED_MODEL, "messages": HELLO, "max_tokens": 999} | request
    if not stream:
        return messages_api.create(**request)
    with messages_api.stream(**request) as helper:
        return helper.get_final_message()


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


both_ways = pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])


@both_ways
def test_the_real_model_says_what_it_says_in_chat(real, client, stream):
    asked = [{"role": "user", "content": "What is the capital of Italy?"}]
    system = {"role": "system", "content": "Be brief."}
    chat = client.chat.completions.create(
        model=MODEL_NAME, messages=[system, *asked], temperature=0, max_tokens=12
    )
    message = fetch(real, stream, system="Be brief.", messages=asked, max_tokens=12, **GREEDY)
    assert "Rome" in message.content[0].text == chat.choices[0].message.content
    counted = real.count_tokens(model=MODEL_NAME, system="Be brief.", messages=asked)
    assert prompt_tokens(message) == counted.input_tokens == chat.usage.prompt_tokens
    assert message.usage.cache_read_input_tokens > 0
    assert message.usage.output_tokens == chat.usage.completion_tokens


def test_parse_with_the_real_model(real):
    message = real.parse(messages=HELLO, max_tokens=64, output_format=Answer, **GREEDY)
    assert isinstance(message.parsed_output, Answer)


def test_a_tool_loop_with_the_real_model(real):
    history = [{"role": "user", "content": "What is the weather in Oslo?"}]
    shared = {"messages": history, "tools": [WEATHER], **GREEDY}
    first = fetch(real, True, tool_choice={"type": "tool", "name": "weather"}, **shared)
    (call,) = first.content
    assert first.stop_reason == "tool_use" and call.input["city"] in ("Oslo", "Zürich")
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "snow"}
    history += [
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result]},
    ]
    assert fetch(real, False, tool_choice={"type": "none"}, max_tokens=4, **shared).content[0].text


@both_ways
def test_thinking_text_and_calls_go_back_untouched(scripted, recited, stream):
    scripted.say(
        "<think>Två</think>Wait." + hermes_call("weather", city="Zürich") + hermes_call("time")
    )
    first = fetch(recited, stream, tools=[WEATHER, TIME])
    thinking, text, *calls = first.content
    assert (thinking.thinking, text.text, first.stop_reason) == ("Två", "Wait.", "tool_use")
    assert thinking.signature
    assert [(call.name, call.input) for call in calls] == [
        ("weather", {"city": "Zürich"}),
        ("time", {}),
    ]

    results = [
        {
            "type": "tool_result",
            "tool_use_id": calls[0].id,
            "content": [{"type": "text", "text": "A"}],
        },
        {"type": "tool_result", "tool_use_id": calls[1].id, "content": "B", "is_error": True},
        {"type": "text", "text": "C"},
    ]
    history = [
        *HELLO,
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": results},
    ]
    scripted.say("Snow.")
    second = fetch(recited, stream, messages=history)
    assert (second.content[0].text, second.stop_reason) == ("Snow.", "end_turn")
    made = [
        {"function": {"name": call.name, "arguments": json.dumps(call.input)}} for call in calls
    ]
    as_chat = [
        *HELLO,
        {"role": "assistant", "reasoning_content": "Två", "content": "Wait.", "tool_calls": made},
        {"role": "tool", "content": "A"},
        {"role": "tool", "content": "Error: B"},
        {"role": "user", "content": "C"},
    ]
    assert prompt_tokens(second) == scripted.post("/tokenize", messages=as_chat)["count"]


def test_what_claude_code_sends(scripted):
    def text(words):
        return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}

    scripted.say("Hello.")
    with connect(scripted, auth_token="none") as client:
        message = fetch(
            client.beta.messages,
            True,
            betas=["context-management-2025-06-27"],
            system=[text("x-anthropic-billing-header: cc_version=2.1;"), text("A"), text("B")],
            messages=[*HELLO, {"role": "system", "content": [text("C")]}],
            max_tokens=64000,
            metadata={"user_id": "someone"},
            thinking={"type": "adaptive"},
            output_config={"effort": "high"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        )
    assert message.content[0].text == "Hello."
    as_chat = [{"role": "system", "content": "A\n\nB"}, *HELLO, {"role": "system", "content": "C"}]
    assert prompt_tokens(message) == scripted.post("/tokenize", messages=as_chat)["count"]


def test_thinking_and_a_prefill_reach_the_template(scripted, recited):
    def count(messages, **options):
        return recited.count_tokens(model=SCRIPTED_MODEL, messages=messages, **options).input_tokens

    assert count(HELLO, thinking={"type": "disabled"}) == count(HELLO) + len("<think></think>")
    assert count([*HELLO, {"role": "assistant", "content": "Well"}]) == count(HELLO) + len("Well")


@both_ways
def test_each_way_to_stop(scripted, recited, stream):
    def ending(**request):
        message = fetch(recited, stream, **request)
        return [block.text for block in message.content], message.stop_reason, message.stop_sequence

    scripted.say("one two")
    assert ending(stop_sequences=["x", " t"]) == (["one"], "stop_sequence", " t")
    assert ending(stop_sequences=["o"]) == ([], "stop_sequence", "o")
    assert ending(max_tokens=2) == (["on"], "max_tokens", None)


def test_the_end_of_the_context_is_told_from_the_limit(start_server):
    with connect(start_server(max_model_len=48)) as client:
        asked = [{"role": "user", "content": "Tell me a long story."}]
        message = fetch(client.messages, False, messages=asked, **GREEDY)
    assert message.stop_reason == "model_context_window_exceeded"


def test_a_call_that_is_cut_short_has_an_empty_input(scripted, recited):
    script = hermes_call("weather", city="Oslo")
    scripted.say(script)
    message = fetch(recited, False, tools=[WEATHER], max_tokens=script.index("slo"))
    assert (message.stop_reason, message.content[0].input) == ("max_tokens", {})


def test_parallel_calls_can_be_turned_off(scripted, recited):
    scripted.say(hermes_call("time") * 2)
    for single in (False, True):
        choice = {"type": "any", "disable_parallel_tool_use": single}
        assert len(fetch(recited, False, tools=[TIME], tool_choice=choice).content) == 2 - single


def test_each_event_is_named(scripted):
    scripted.say("a")
    body = {"messages": HELLO, "max_tokens": 9, "stream": True}
    events = events_of(scripted.request("/v1/messages", body).text, named=True)
    assert [event["type"] for event in events] == [
        *("message_start", "content_block_start", "content_block_delta", "content_block_stop"),
        *("message_delta", "message_stop"),
    ]
    assert events[0]["message"]["usage"]["input_tokens"] > 0


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image"}]}]},
            "messages[0].content[0].type",
        ),
        ({"max_tokens": None}, "max_tokens"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type"),
        ({"tools": [{"name": "a"}]}, "tools[0].input_schema"),
        ({"tool_choice": {"type": "some"}}, "tool_choice.type"),
        ({"container": "a"}, "container"),
    ],
)
def test_a_refusal_names_its_field(recited, options, field):
    with pytest.raises(anthropic.BadRequestError) as caught:
        fetch(recited, True, **options)
    assert caught.value.body["error"]["type"] == "invalid_request_error"
    assert caught.value.body["error"]["message"].startswith(f"`{field}` ")


def test_keys_and_errors_in_anthropics_form(start_server):
    server = start_server("--api-key=right")

    def error_of(credentials, **request):
        with (
            connect(server, **credentials) as client,
            pytest.raises(anthropic.APIStatusError) as caught,
        ):
            fetch(client.messages, False, **request)
        assert caught.value.body["type"] == "error"
        assert caught.value.request_id == caught.value.response.headers["x-request-id"]
        return caught.value.body["error"]

    invalid = {"type": "authentication_error", "message": "the API key is not valid"}
    assert error_of({"api_key": "wrong"}) == error_of({"auth_token": "wrong"}) == invalid
    for credentials in (
        {"api_key": "right"},
        {"auth_token": "right"},
        {"auth_token": "wrong", "default_headers": {"X-Api-Key": "right"}},
    ):
        assert error_of(credentials, model="absent")["type"] == "not_found_error"
    long = [{"role": "user", "content": "a " * MAX_MODEL_LEN}]
    overflow = error_of({"api_key": "right"}, model=MODEL_NAME, messages=long)
    assert overflow["message"].startswith("prompt is too long: ")
