"""The gRPC API of the real process, through the official grpcio client."""

import contextlib
import json
import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_client import FINISH_REASONS, connect, joined, pb, pb_grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from harness import MAX_MODEL_LEN, MODEL_ALIAS, MODEL_NAME, PATIENCE_SECONDS, wait_until

Code = grpc.StatusCode
Health = health_pb2.HealthCheckResponse
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
ENDLESS = {"text": "Once upon a time", "ignore_eos": True}


@pytest.fixture
def channel(server):
    with connect(server) as opened:
        yield opened


@pytest.fixture
def stub(channel):
    return pb_grpc.InferenceStub(channel)


def generate(stub, **fields):
    return stub.Generate(pb.GenerateRequest(**fields), timeout=PATIENCE_SECONDS)


def stream(stub, **fields):
    return stub.GenerateStream(pb.GenerateRequest(**fields), timeout=PATIENCE_SECONDS)


@contextlib.contextmanager
def fails_with(code, words=""):
    with pytest.raises(grpc.RpcError) as failure:
        yield
    assert failure.value.code() == code
    assert words in failure.value.details()


def test_chat_agrees_with_http(stub, client):
    options = {"model": MODEL_ALIAS, "temperature": 0, "max_tokens": 12}
    reply = generate(stub, chat={"messages": QUESTION}, **options)
    expected = client.chat.completions.create(messages=QUESTION, **options)
    assert "Paris" in reply.choices[0].text
    assert reply.choices[0].text == expected.choices[0].message.content
    assert reply.model == MODEL_ALIAS
    assert reply.usage.prompt_tokens == expected.usage.prompt_tokens
    assert reply.usage.completion_tokens == expected.usage.completion_tokens
    assert len(reply.choices[0].token_ids) == reply.usage.completion_tokens
    assert generate(stub, chat={"messages": QUESTION}, **options).usage.cached_tokens > 0
    salted = generate(stub, chat={"messages": QUESTION}, cache_salt="another tenant", **options)
    assert salted.usage.cached_tokens == 0


GREEDY = {"temperature": 0}
HOT = {"temperature": 3, "seed": 7}
END_AT_ONCE = {"logit_bias": {2: 100}}  # <|im_end|>


@pytest.mark.parametrize(
    ("base", "option"),
    [
        (HOT, {"seed": 8}),
        (HOT, {"temperature": 0}),
        (HOT, {"top_p": 0.01}),
        (HOT, {"top_k": 2}),
        (HOT, {"min_p": 0.9}),
        (HOT, {"n": 2}),
        (GREEDY | {"logit_bias": {198: 100, 216: 99}}, {"presence_penalty": 2}),
        (GREEDY | {"logit_bias": {198: 100, 216: 99}}, {"frequency_penalty": 2}),
        (GREEDY, {"repetition_penalty": 20}),
        (GREEDY, END_AT_ONCE),
        (GREEDY | END_AT_ONCE, {"min_tokens": 3}),
        (GREEDY | END_AT_ONCE, {"ignore_eos": True}),
        (GREEDY | END_AT_ONCE | {"ignore_eos": True}, {"skip_special_tokens": False}),
        (GREEDY, {"stop": [","]}),
        (GREEDY | {"stop": [","]}, {"include_stop_str_in_output": True}),
        (GREEDY, {"stop_token_ids": [28]}),  # ","
        (GREEDY, {"echo": True}),
    ],
    ids=lambda options: "-".join(options),
)
def test_option_takes_effect_as_over_http(stub, server, base, option):
    def over_grpc(options):
        reply = generate(stub, text=prompt, max_tokens=6, **options)
        return [(choice.text, FINISH_REASONS[choice.finish_reason]) for choice in reply.choices]

    prompt = "red, blue, red, blue, red,"
    reply = server.post("/v1/completions", prompt=prompt, max_tokens=6, **(base | option))
    expected = [(choice["text"], choice["finish_reason"]) for choice in reply["choices"]]
    assert over_grpc(base | option) == expected
    assert over_grpc(base) != expected


def test_logprobs_agree_with_http(stub, server):
    ids = stub.Tokenize(pb.TokenizeRequest(text="The sky is")).token_ids
    options = {"temperature": 0, "max_tokens": 3, "logprobs": 2, "echo": True}
    scores = generate(stub, tokens={"ids": ids}, **options).choices[0].logprobs
    expected = server.post("/v1/completions", prompt=list(ids), **options)["choices"][0]["logprobs"]
    assert [score.token_id for score in scores[: len(ids)]] == ids
    assert [score.token_bytes.decode() for score in scores] == expected["tokens"]
    assert [score.text_offset for score in scores] == expected["text_offset"]
    assert not scores[0].HasField("logprob")
    assert [s.logprob for s in scores[1:]] == pytest.approx(expected["token_logprobs"][1:])
    best, second = scores[-1].top
    assert (best.token_id, best.logprob) == (scores[-1].token_id, scores[-1].logprob)
    assert second.logprob == pytest.approx(
        expected["top_logprobs"][-1][second.token_bytes.decode()]
    )


def test_stream_joins_to_the_plain_reply(stub):
    options = {"text": "日本の首都は", "n": 2, "seed": 1, "max_tokens": 12, "logprobs": 1}
    messages = list(stream(stub, **options))
    plain = generate(stub, **options)
    assert len({message.id for message in messages}) == 1
    assert joined(messages) == list(plain.choices)
    assert messages[-1].usage.completion_tokens == plain.usage.completion_tokens


def test_a_batch_is_its_prompts_one_by_one(stub):
    prompts = [{"text": "One,"}, {"tokens": {"ids": [100, 200]}}, {"chat": {"messages": QUESTION}}]
    options = {"n": 2, "seed": 1, "max_tokens": 3}
    alone = [
        choice.text for each in prompts for choice in generate(stub, **each, **options).choices
    ]
    batch = generate(stub, batch={"prompts": prompts}, **options)
    assert [choice.text for choice in batch.choices] == alone
    assert joined(stream(stub, batch={"prompts": prompts}, **options)) == list(batch.choices)


def test_every_call_has_a_request_id(stub):
    def id_of(call):
        return dict(call.initial_metadata())["x-request-id"]

    request = pb.GenerateRequest(text="a", max_tokens=1)
    mine = [("x-request-id", "trace 7")]
    assert id_of(stub.Generate.future(request, metadata=mine)) == "trace 7"
    assert id_of(stub.GenerateStream(request, metadata=mine)) == "trace 7"
    assert id_of(stub.Generate.future(pb.GenerateRequest(), metadata=mine)) == "trace 7"
    info = pb.GetModelInfoRequest()
    made = [
        id_of(stub.GetModelInfo.future(info, metadata=m)) for m in ([], [(mine[0][0], "x" * 129)])
    ]
    assert made[0] != made[1] and [len(id) for id in made] == [24, 24]


def test_32_streams_at_once(stub):
    options = [{"text": f"Story {i % 4}:", "seed": i % 4, "max_tokens": 8} for i in range(32)]
    alone = [list(generate(stub, **fields).choices) for fields in options[:4]]
    calls = [stream(stub, **fields) for fields in options]
    with ThreadPoolExecutor(32) as readers:
        assert list(readers.map(joined, calls)) == alone * 8


def test_tokenize_detokenize_and_model_info(stub, server):
    text = "naïve 🦙<|im_end|>"
    ids = stub.Tokenize(pb.TokenizeRequest(text=text)).token_ids
    assert ids == server.post("/tokenize", prompt=text)["tokens"]
    assert stub.Detokenize(pb.DetokenizeRequest(token_ids=ids)).text == text
    messages = [{"role": "user", "content": text}]
    for opens_turn in (True, False):
        chat = {"messages": messages, "add_generation_prompt": opens_turn}
        ids = stub.Tokenize(pb.TokenizeRequest(chat=chat)).token_ids
        assert ids == server.post("/tokenize", **chat)["tokens"]
        assert list(ids).count(2) == 2  # The system's turn and the user's; not the user's text.
    info = stub.GetModelInfo(pb.GetModelInfoRequest())
    assert info.names == [MODEL_NAME, MODEL_ALIAS]
    assert (info.max_model_len, info.vocab_size) == (MAX_MODEL_LEN, 49152)
    assert info.device.startswith("CPU")
    with fails_with(Code.INVALID_ARGUMENT, "-1"):
        stub.Detokenize(pb.DetokenizeRequest(token_ids=[-1]))
    with fails_with(Code.NOT_FOUND, MODEL_NAME):
        stub.Tokenize(pb.TokenizeRequest(model="other", text="a"))


@pytest.mark.parametrize(
    ("fields", "code", "words"),
    [
        ({}, Code.INVALID_ARGUMENT, "no prompt: set `text`, `tokens` or `chat`"),
        ({"text": "a", "temperature": float("nan")}, Code.INVALID_ARGUMENT, "temperature"),
        ({"tokens": {"ids": [10**6]}}, Code.INVALID_ARGUMENT, "1000000"),
        ({"tokens": {"ids": [5] * 3000}}, Code.INVALID_ARGUMENT, "prompt is too long: 3000"),
        ({"chat": {"messages": QUESTION, "tools_json": "["}}, Code.INVALID_ARGUMENT, "tools"),
        ({"batch": {}}, Code.INVALID_ARGUMENT, "`prompt` must not be empty"),
        ({"batch": {"prompts": [{}] * 1025}}, Code.INVALID_ARGUMENT, "has 1025 prompts"),
        ({"chat": {"tool_choice": {"mode": 7}}}, Code.INVALID_ARGUMENT, "tool_choice.mode"),
        ({"text": "a", "model": "other"}, Code.NOT_FOUND, MODEL_NAME),
    ],
)
def test_bad_request(stub, fields, code, words):
    with fails_with(code, words):
        generate(stub, **fields)
    with fails_with(code, words):
        next(stream(stub, **fields))


def test_template_sees_the_whole_chat_and_may_refuse_it(start_server, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text(
        "{{ raise_exception(refusal) if refusal else [messages, tools] | tojson }}",
    )
    server = start_server(f"--chat-template={template}")
    tools = [{"type": "function", "function": {"name": "add"}}]
    call = {"id": "call-1", "name": "add", "arguments_json": '{"a": 1}'}
    messages = [
        {"role": "user", "content": "1?", "name": "Ada"},
        {"role": "assistant", "content": "So.", "reasoning_content": "Hm.", "tool_calls": [call]},
        {"role": "tool", "content": "1", "tool_call_id": "call-1"},
        {"role": "assistant"},
        {"role": "user", "content": ""},
    ]
    with connect(server) as channel:
        stub = pb_grpc.InferenceStub(channel)
        chat = {"messages": messages, "tools_json": json.dumps(tools)}
        ids = stub.Tokenize(pb.TokenizeRequest(chat=chat)).token_ids
        seen = json.loads(stub.Detokenize(pb.DetokenizeRequest(token_ids=ids)).text)
        function = {"name": "add", "arguments": {"a": 1}}
        seen_call = {"id": "call-1", "type": "function", "function": function}
        seen_reply = messages[1] | {"tool_calls": [seen_call], "thinking": "Hm."}
        assert seen == [[messages[0], seen_reply, *messages[2:]], tools]

        # Uncut, this reason would overflow the header that carries the status.
        chat["chat_template_kwargs_json"] = json.dumps({"refusal": "語" * 10_000})
        with fails_with(Code.INVALID_ARGUMENT, "語語..."):
            generate(stub, chat=chat)


def test_cancelling_and_deadlines_stop_generation(stub, server):
    def num_aborted():
        return server.metric("request_success_total", finished_reason="abort")

    server.wait_until_idle()
    before = num_aborted()
    streamed = stream(stub, **ENDLESS)
    plain = stub.Generate.future(pb.GenerateRequest(**ENDLESS))
    wait_until(lambda: server.metric("num_requests_running") == 2, "both run")
    streamed.cancel()
    plain.cancel()
    with fails_with(Code.DEADLINE_EXCEEDED):
        stub.Generate(pb.GenerateRequest(**ENDLESS), timeout=1)
    wait_until(lambda: num_aborted() == before + 3, "all three are aborted")
    server.wait_until_idle()


def test_calls_that_expire_at_any_moment_leave_nothing_behind(stub, server):
    request = pb.GenerateRequest(**ENDLESS)
    for milliseconds in range(60):
        plain = stub.Generate.future(request, timeout=milliseconds / 2000)
        with pytest.raises(grpc.RpcError):
            list(stub.GenerateStream(request, timeout=milliseconds / 2000))
        assert plain.code() != Code.OK
    server.wait_until_idle()
    assert generate(stub, text="a", max_tokens=1).usage.completion_tokens == 1


def test_slow_reader_delays_nobody_and_loses_nothing(stub, server):
    options = {**ENDLESS, "n": 4, "seed": 1, "max_tokens": 30, "logprobs": 20}
    small_window = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    with connect(server, *small_window) as narrow:
        call = stream(pb_grpc.InferenceStub(narrow), **options)
        first = next(call)
        plain = generate(stub, **options)
        server.wait_until_idle()
        messages = [first, *call]
    assert joined(messages) == list(plain.choices)
    assert max(len(message.choices) for message in messages) == 64


def test_health_and_reflection(channel):
    health = health_pb2_grpc.HealthStub(channel)
    for name in ("", "nibble.v1.Inference"):
        assert health.Check(health_pb2.HealthCheckRequest(service=name)).status == Health.SERVING
    database = ProtoReflectionDescriptorDatabase(channel)
    pool = DescriptorPool(database)
    services = {name: pool.FindServiceByName(name) for name in database.get_services()}
    assert "Check" in services["grpc.health.v1.Health"].methods_by_name
    assert "GenerateStream" in services["nibble.v1.Inference"].methods_by_name


def test_key_guards_everything_but_health(start_server):
    def reflect(metadata):
        request = reflection_pb2.ServerReflectionRequest(list_services="*")
        reflection = reflection_pb2_grpc.ServerReflectionStub(channel)
        return reflection.ServerReflectionInfo(iter([request]), metadata=metadata)

    with connect(start_server("--api-key=made-up")) as channel:
        stub = pb_grpc.InferenceStub(channel)
        for metadata in ([], [("authorization", "Bearer wrong")]):
            for method in pb.DESCRIPTOR.services_by_name["Inference"].methods:
                request = getattr(pb, method.input_type.name)()
                with fails_with(Code.UNAUTHENTICATED):
                    next(getattr(stub, method.name)(request, metadata=metadata))
            answers = reflect(metadata)
            assert next(answers).error_response.error_code == Code.UNAUTHENTICATED.value[0]
            with fails_with(Code.UNAUTHENTICATED):
                next(answers)
        key = [("authorization", "Bearer made-up")]
        assert stub.Generate(pb.GenerateRequest(text="a", max_tokens=1), metadata=key).choices
        assert next(reflect(key)).list_services_response.service
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert health.status == Health.SERVING


def test_overload_then_shutdown(start_server):
    server = start_server("--max-num-seqs=1", "--max-queued-requests=1", "--shutdown-timeout=1")
    with connect(server) as channel:
        stub = pb_grpc.InferenceStub(channel)
        health = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        assert next(health).status == Health.SERVING
        running = stream(stub, **ENDLESS)
        next(running)
        waiting = stream(stub, **ENDLESS)
        wait_until(lambda: server.metric("num_requests_waiting") == 1, "one waits")
        with fails_with(Code.RESOURCE_EXHAUSTED):
            generate(stub, **ENDLESS)

        server.process.send_signal(signal.SIGTERM)
        assert next(health).status == Health.NOT_SERVING
        with fails_with(Code.UNAVAILABLE):
            generate(stub, **ENDLESS)
        for call in (running, waiting):
            with fails_with(Code.UNAVAILABLE):
                list(call)
        assert server.process.wait(PATIENCE_SECONDS) == 0
