"""Replies of the tests' own choosing, from a scripted model: tool calls, reasoning, formats and
text. Each is fetched over HTTP and gRPC, streamed and plain, and all four must agree."""

import json
import re
from dataclasses import dataclass, field

import grpc
import jsonschema
import openai
import pytest
from grpc_client import FINISH_REASONS, connect, joined, pb, pb_grpc
from harness import PATIENCE_SECONDS
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from scripted import SCRIPTED_MODEL, ScriptedServer, hermes_call

HELLO = [{"role": "user", "content": "Hello"}]
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "unit": {"enum": ["C", "F"]}},
    "required": ["city"],
}


def tool(name, parameters=None, **more):
    function = {"name": name} | ({"parameters": parameters} if parameters else {}) | more
    return {"type": "function", "function": function}


TOOLS = [tool("weather", CITY), tool("time")]
WEATHER = hermes_call("weather", city='Zürich "}</tool_call>')
WEATHER_CALL = ("weather", '{"city": "Zürich \\"}</tool_call>"}')
TIME = hermes_call("time")
TIME_CALL = ("time", "{}")


@dataclass
class Said:
    text: str = ""
    calls: list = field(default_factory=list)
    reasoning: str = ""
    finish: str = "stop"


def with_ids_checked(ids, said):
    assert len(set(ids)) == len(ids) and all(re.fullmatch("[0-9A-Za-z]{9}", id) for id in ids)
    return said


def from_http(choice):
    message, calls = choice.message, choice.message.tool_calls or []
    assert message.role == "assistant" and all(call.type == "function" for call in calls)
    assert not calls or message.content != ""
    said = Said(
        message.content or "",
        [(call.function.name, call.function.arguments) for call in calls],
        getattr(message, "reasoning_content", ""),
        choice.finish_reason,
    )
    return with_ids_checked([call.id for call in calls], said)


def from_grpc(choice):
    assert [call.index for call in choice.tool_calls] == list(range(len(choice.tool_calls)))
    calls = [(call.name, call.arguments_json) for call in choice.tool_calls]
    said = Said(choice.text, calls, choice.reasoning_content, FINISH_REASONS[choice.finish_reason])
    return with_ids_checked([call.id for call in choice.tool_calls], said)


def grpc_request(options):
    """The gRPC form of a chat request's options."""
    rest = dict(options)
    choice = rest.pop("tool_choice", "auto")
    if isinstance(choice, str):
        choice = {
            "mode": f"MODE_{choice.upper()}",
            "parallel": rest.pop("parallel_tool_calls", None),
        }
    elif allowed := choice.get("allowed_tools"):
        names = [each["function"]["name"] for each in allowed["tools"]]
        choice = {"mode": f"MODE_{allowed['mode'].upper()}", "names": names}
    else:
        choice = {"mode": "MODE_REQUIRED", "names": [choice["function"]["name"]], "parallel": False}
    chat = {
        "messages": rest.pop("messages"),
        "tools_json": json.dumps(rest.pop("tools", [])),
        "tool_choice": choice,
        "chat_template_kwargs_json": json.dumps(rest.pop("chat_template_kwargs", {})),
        "continue_final_message": rest.pop("continue_final_message", False),
    }
    if effort := rest.pop("reasoning_effort", None):
        chat["thinking"] = effort != "none"
    match rest.pop("structured_outputs", None) or rest.pop("response_format", None):
        case {"json": schema} | {"json_schema": {"schema": schema}}:
            rest["format"] = {"json_schema": json.dumps(schema)}
        case {"type": "json_object"}:
            rest["format"] = {"json_object": True}
        case {"choice": texts}:
            rest["format"] = {"choice": {"texts": texts}}
        case {"regex": pattern}:
            rest["format"] = {"regex": pattern}
    return pb.GenerateRequest(chat=chat, **rest)


class FourWays:
    def __init__(self, server, client, channel):
        self.server, self.client, self.stub = server, client, pb_grpc.InferenceStub(channel)

    def create(self, options, **named):
        return self.client.chat.completions.create(
            model=SCRIPTED_MODEL, messages=options["messages"], extra_body=options, **named
        )

    def __call__(self, script, **options):
        options = {"messages": HELLO, "temperature": 0, "max_tokens": 400} | options
        self.server.say(script)
        plain = self.create(options)
        ChatCompletion.model_validate(plain.to_dict(), strict=True)
        state = ChatCompletionStreamState()
        for chunk in self.create(options, stream=True):
            ChatCompletionChunk.model_validate(chunk.to_dict(), strict=True)
            state.handle_chunk(chunk)
        request = grpc_request(options)
        unary = self.stub.Generate(request, timeout=PATIENCE_SECONDS)
        (streamed,) = joined(self.stub.GenerateStream(request, timeout=PATIENCE_SECONDS))

        said = from_http(plain.choices[0])
        assert said == from_http(state.current_completion_snapshot.choices[0])
        assert said == from_grpc(unary.choices[0]) == from_grpc(streamed)
        self.reasoning_tokens = plain.usage.completion_tokens_details.reasoning_tokens
        assert self.reasoning_tokens == unary.usage.reasoning_tokens
        self.stop_text = getattr(plain.choices[0], "stop_reason", "")
        assert self.stop_text == unary.choices[0].stop_text == streamed.stop_text
        return said

    def refuses(self, **options):
        """The error that all four give before any stream starts."""
        options = {"messages": HELLO} | options
        for stream in (False, True):
            with pytest.raises(openai.BadRequestError) as refusal:
                self.create(options, stream=stream)
        for call in (self.stub.Generate, lambda request: next(self.stub.GenerateStream(request))):
            with pytest.raises(grpc.RpcError) as failure:
                call(grpc_request(options))
            assert failure.value.code() == grpc.StatusCode.INVALID_ARGUMENT
        return refusal.value.body


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    with ScriptedServer(tmp_path_factory.mktemp("scripted")) as server:
        with server.client() as client, connect(server) as channel:
            yield FourWays(server, client, channel)


def test_text_and_then_several_calls(ask):
    said = ask(f"One <moment>.\n{WEATHER}\n{TIME}", tools=TOOLS)
    assert said == Said("One <moment>.", [WEATHER_CALL, TIME_CALL], finish="tool_calls")
    assert ask("No <tool> needed. \n", tools=TOOLS) == Said("No <tool> needed. \n")


def named(name):
    return {"type": "function", "function": {"name": name}}


def only(name, mode):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [named(name)]}}


@pytest.mark.parametrize(
    ("script", "options", "calls"),
    [
        (TIME + WEATHER, {"tool_choice": "required"}, [TIME_CALL, WEATHER_CALL]),
        (TIME + WEATHER, {"parallel_tool_calls": False}, [TIME_CALL]),
        (WEATHER + WEATHER, {"tool_choice": named("weather")}, [WEATHER_CALL]),
        (TIME + "It is noon.", {}, [TIME_CALL]),
        ("No.", {"tool_choice": named("time")}, [TIME_CALL]),
        ("No.", {"tool_choice": only("time", "required")}, [TIME_CALL]),
        (WEATHER, {"tool_choice": only("time", "auto")}, [TIME_CALL]),
    ],
)
def test_tool_choice_binds_the_model(ask, script, options, calls):
    said = ask(script, tools=TOOLS, reasoning_effort="none", **options)
    assert said == Said(calls=calls, finish="tool_calls")


def test_with_no_call_allowed_the_model_sees_no_tools(ask):
    assert ask(TIME, tools=TOOLS, tool_choice="none") == Said(TIME)
    assert "weather" not in ask.server.prompt(messages=HELLO, tools=TOOLS, tool_choice="none")


@pytest.mark.parametrize(
    "wrong",
    [hermes_call("weather", city=7), hermes_call("weather", city="Bern", unit="K"), "<tool_call>x"],
)
def test_a_call_that_has_begun_is_held_to_its_schema(ask, wrong):
    ((name, arguments),) = ask(wrong, tools=TOOLS[:1]).calls
    assert name == "weather"
    jsonschema.validate(json.loads(arguments), CITY)


def test_dozens_of_sloppy_tools_work_but_a_strict_one_is_refused(ask):
    sloppy = [
        {"type": "object", "properties": {"a": {"not": {"type": "null"}}}},
        {"properties": {"a": {"type": "int"}}},
        {"type": "dict", "properties": {"a": {"$ref": "#/nowhere"}}},
        {"type": "object", "properties": {"a": {"pattern": "(?<=a)("}}, "required": True},
    ]
    tools = [tool(f"t{i}", CITY | {"title": str(i)}) for i in range(60)]
    tools += [tool(f"s{i}", schema) for i, schema in enumerate(sloppy)]
    script = "".join(hermes_call(f"s{i}", a=1) for i in range(4)) + hermes_call("t59", city=7)
    *loose, (_, arguments) = ask(script, tools=tools).calls
    assert loose == [(f"s{i}", '{"a": 1}') for i in range(4)]
    jsonschema.validate(json.loads(arguments), CITY)
    error = ask.refuses(tools=[*tools, tool("exact", sloppy[0], strict=True)])
    assert error["param"] == "tools[64].function.parameters" and "not" in error["message"]


def test_a_call_cut_short_says_so_and_can_be_sent_back(ask):
    said = ask(WEATHER, tools=TOOLS, max_tokens=WEATHER.index("rich") + 1)
    assert said == Said(calls=[("weather", '{"city": "Zü')], finish="length")
    call = {"id": "c", "function": {"name": "weather", "arguments": said.calls[0][1]}}
    history = [
        *HELLO,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "?"},
    ]
    assert "Zü" in ask.server.prompt(messages=history, tools=TOOLS)


def test_reasoning_comes_apart_and_is_bound_by_nothing(ask):
    thought = f"<think>\nOr {TIME}?\n</think>"
    assert ask(f"{thought}\n\nYes.") == Said("Yes.", reasoning=f"Or {TIME}?")
    assert ask.reasoning_tokens == len(thought)
    for choice in ("auto", "required"):
        said = ask(f"{thought}\n\n{WEATHER}", tools=TOOLS, tool_choice=choice, stop=["?", "city"])
        assert said == Said("", [WEATHER_CALL], f"Or {TIME}?", "tool_calls")
    said = ask(f"{thought}\n\nnot so", structured_outputs={"choice": ["yes", "no"]})
    assert said == Said("no", reasoning=f"Or {TIME}?")
    assert ask(thought, max_tokens=10) == Said(reasoning="Or", finish="length")


@pytest.mark.parametrize(
    "off", [{"chat_template_kwargs": {"enable_thinking": False}}, {"reasoning_effort": "none"}]
)
def test_thinking_can_be_turned_off(ask, off):
    assert ask.server.prompt(messages=HELLO, **off).endswith("<think></think>")
    assert ask("<think>a</think>", **off, structured_outputs={"regex": "b+"}) == Said("b")


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
def test_reasoning_reaches_the_template_under_either_name(ask, key):
    history = [*HELLO, {"role": "assistant", "content": "So.", key: "Hm."}]
    assert "<think>Hm.</think>So." in ask.server.prompt(messages=history)


SCHEMA = {"type": "json_schema", "json_schema": {"name": "place", "schema": CITY}}


@pytest.mark.parametrize(
    ("option", "text"),
    [
        ({"response_format": SCHEMA}, '{"city": "Bern"}'),
        ({"structured_outputs": {"json": CITY}}, '{"city": "Bern", "unit": "F"}'),
        ({"response_format": {"type": "json_object"}}, '{"a": ["<think>"]}'),
        ({"structured_outputs": {"regex": r" \d{2}é"}}, " 42é"),
        ({"structured_outputs": {"choice": ["a", "a b"]}}, "a b"),
    ],
)
def test_a_format_lets_its_text_through_and_no_more(ask, option, text):
    assert ask(text + "! Anything else?", ignore_eos=True, **option) == Said(text)


def test_with_tools_and_a_format_a_reply_is_one_or_the_other(ask):
    options = {"tools": TOOLS, "response_format": SCHEMA}
    assert ask(TIME, **options).calls == [TIME_CALL]
    text = '{"city": "<tool_call>[]"}'
    assert ask(text + TIME, **options) == Said(text)


def test_a_last_message_can_be_continued(ask):
    options = {"continue_final_message": True}
    begun = [*HELLO, {"role": "assistant", "content": "Well, "}]
    assert ask.server.prompt(messages=begun, **options).endswith("assistant\nWell, ")
    assert ask(" <think>so", messages=begun, **options) == Said(" <think>so")
    begun[1]["content"] = "<think>First"
    assert ask("ly</think>So", messages=begun, **options) == Said("So", reasoning="ly")


def test_characters_and_stop_strings_span_tokens(ask):
    assert ask("é🦀日本") == Said("é🦀日本")
    assert ask("é🦀日本", max_tokens=7) == Said("é🦀\ufffd", finish="length")
    assert ask("a🦀🦀!b", stop=["never", "🦀!"]) == Said("a🦀")
    assert ask.stop_text == "🦀!"
    assert ask("a🦀", stop=["🦀!"]) == Said("a🦀")
    assert ask(f"a{TIME}", tools=TOOLS, stop=["ab"]) == Said("a", [TIME_CALL], finish="tool_calls")


def test_choices_make_their_own_calls(ask):
    ask.server.say(TIME)
    reply = ask.create({"messages": HELLO, "tools": TOOLS, "n": 3})
    assert len({choice.message.tool_calls[0].id for choice in reply.choices}) == 3


def test_a_reply_may_run_up_to_the_context_but_a_prompt_not_past_it(ask):
    def of_size(size):
        return [{"role": "user", "content": "a" * size}]

    spare = ask.server.post("/tokenize", messages=of_size(0))
    room = spare["max_model_len"] - spare["count"]
    assert ask("abcdef", messages=of_size(room - 3)) == Said("abc", finish="length")
    exact = ask.refuses(messages=of_size(room + 1))
    assert exact["message"] == "prompt is too long: 32769 tokens > 32768 maximum"
    huge = ask.refuses(messages=of_size(1_000_000))
    assert exact["code"] == huge["code"] == "context_length_exceeded"
    words = re.match(
        r"prompt is too long: (\d+) tokens > 32768 maximum .*estimated", huge["message"]
    )
    assert int(words[1]) == pytest.approx(1_000_000, rel=0.01)


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": named("other")}, "tool_choice"),
        ({"tools": {}}, "tools"),
        ({"tools": [1]}, "tools[0]"),
        ({"tools": TOOLS * 513}, "tools"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"tools": [{"type": "function"}]}, "tools[0].function.name"),
        ({"tools": [tool('a"b')]}, "tools[0].function.name"),
        ({"tools": [tool("a", "text")]}, "tools[0].function.parameters"),
        ({"tools": [tool("a", {"type": "array"}, strict=True)]}, "tools[0].function.parameters"),
        ({"tools": [tool("a", strict="yes")]}, "tools[0].function.strict"),
        ({"structured_outputs": {"regex": "("}}, "structured_outputs.regex"),
        ({"structured_outputs": {"choice": []}}, "structured_outputs.choice"),
        ({"structured_outputs": {"json": {"not": CITY}}}, "structured_outputs.json"),
        (
            {"messages": [{"role": "user"}], "continue_final_message": True},
            "continue_final_message",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(ask, options, param):
    assert ask.refuses(**options)["param"] == param


@pytest.mark.parametrize("key", ["disable_any_whitespace", "disable_additional_properties"])
def test_vllms_options_for_a_schema_are_not_dropped(ask, key):
    options = {"messages": HELLO, "structured_outputs": {"json": CITY, key: True}}
    with pytest.raises(openai.BadRequestError) as refusal:
        ask.create(options, stream=False)
    assert refusal.value.param == f"structured_outputs.{key}"
