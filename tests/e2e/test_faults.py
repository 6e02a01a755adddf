"""A failing device, and gRPC clients that stall. The same for HTTP is in tests/service."""

import contextlib
import json
import os
import resource
import struct
import threading

import grpc
import pytest
from grpc_client import connect, pb, pb_grpc
from harness import PATIENCE_SECONDS, SANITIZERS, events_of, wait_until
from scripted import ScriptedServer

Code = grpc.StatusCode
ENDLESS = pb.GenerateRequest(text="a", ignore_eos=True, logprobs=20)


@pytest.fixture
def impatient(tmp_path):
    with ScriptedServer(tmp_path, flags=["--impatient"]) as server:
        yield server


@contextlib.contextmanager
def silent_call(server, method, **options):
    """A call whose request never comes."""
    over = threading.Event()
    with connect(server) as channel:
        call = channel.stream_stream(f"/nibble.v1.Inference/{method}")
        yield call(iter(over.wait, True), timeout=PATIENCE_SECONDS, **options)
        over.set()


def test_a_device_fault_fails_what_is_in_flight_and_ends_the_process(tmp_path):
    with ScriptedServer(tmp_path) as server, connect(server) as channel:
        server.tell_device("hold")
        stub = pb_grpc.InferenceStub(channel)
        calls = [stub.Generate.future(ENDLESS), stub.GenerateStream(ENDLESS)]
        plain, streamed = server.connect(), server.connect()
        plain.request("POST", "/v1/completions", json.dumps({"prompt": "a"}))
        streamed.request("POST", "/v1/completions", json.dumps({"prompt": "a", "stream": True}))
        gauges = ("num_requests_running", "num_requests_waiting")
        wait_until(lambda: sum(map(server.metric, gauges)) == 4, "all four are in flight")
        server.tell_device("fault")

        reason = "the engine failed: an illegal memory access was encountered"
        for call in calls:
            assert (call.code(), call.details()) == (Code.INTERNAL, reason)
        refusal = plain.getresponse()
        assert (refusal.status, json.load(refusal)["error"]["message"]) == (500, reason)
        assert events_of(streamed.getresponse().read().decode())[-1]["error"]["message"] == reason
        assert server.process.wait(PATIENCE_SECONDS) == 1
        assert "illegal memory access" in server.log().splitlines()[-1]
        assert server.log().count("outcome=error") == 4


def test_a_grpc_request_that_never_comes_is_given_up(impatient):
    for method in pb.DESCRIPTOR.services_by_name["Inference"].methods:
        with silent_call(impatient, method.name) as call:
            assert call.code() == Code.DEADLINE_EXCEEDED
            assert "too slowly" in call.details()


def test_a_grpc_key_is_checked_before_the_request_is_read(start_tiny):
    with silent_call(start_tiny("--api-key=right"), "Generate") as call:
        assert call.code() == Code.UNAUTHENTICATED


def test_a_grpc_request_that_is_broken_or_too_large_is_refused(scripted):
    with connect(scripted) as channel:
        call = channel.unary_unary("/nibble.v1.Inference/Tokenize")
        assert call.future(b"\xff\xff").code() == Code.INVALID_ARGUMENT
        huge = pb.TokenizeRequest(text="a" * (32 << 20)).SerializeToString()
        assert call.future(huge).code() == Code.RESOURCE_EXHAUSTED


def test_a_grpc_client_that_stops_reading_is_dropped(impatient):
    small_window = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    with connect(impatient, *small_window) as channel:
        call = pb_grpc.InferenceStub(channel).GenerateStream(ENDLESS)
        next(call)
        wait_until(lambda: "outcome=abort" in impatient.log(), "the server gives up")
        impatient.wait_until_idle()
        with pytest.raises(grpc.RpcError):
            list(call)


def test_a_waiting_grpc_call_is_kept_alive_by_pings(impatient):
    """No client library shows its pings, so this speaks HTTP/2 (RFC 9113) itself."""
    data, headers, settings, ping, acknowledged, end_of_stream, end_of_headers = 0, 1, 4, 6, 1, 1, 4

    def frame(kind, flags, stream, payload):
        return len(payload).to_bytes(3, "big") + struct.pack("!BBI", kind, flags, stream) + payload

    fields = {":method": "POST", ":scheme": "http", ":authority": "localhost", "te": "trailers"}
    fields = {
        ":path": "/nibble.v1.Inference/Generate",
        **fields,
        "content-type": "application/grpc",
    }
    literals = "".join(f"\0{chr(len(k))}{k}{chr(len(v))}{v}" for k, v in fields.items()).encode()
    message = ENDLESS.SerializeToString()
    impatient.tell_device("hold")
    with impatient.open_socket(impatient.grpc_address) as wire, wire.makefile("rb") as incoming:
        wire.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(settings, 0, 0, b""))
        wire.sendall(frame(headers, end_of_headers, 1, literals))
        wire.sendall(frame(data, end_of_stream, 1, struct.pack("!BI", 0, len(message)) + message))
        num_pings = 0
        while num_pings < 5:
            head = incoming.read(9)
            payload = incoming.read(int.from_bytes(head[:3], "big"))
            if head[3] in (settings, ping) and not head[4] & acknowledged:
                wire.sendall(frame(head[3], acknowledged, 0, payload if head[3] == ping else b""))
                num_pings += head[3] == ping
        assert impatient.metric("num_requests_running") == 1
    impatient.tell_device("go on")


def test_calls_past_the_limit_are_refused_until_a_place_is_free(start_tiny):
    server = start_tiny("--max-connections=1")
    with connect(server) as channel:

        def code():
            return (
                pb_grpc.InferenceStub(channel).GetModelInfo.future(pb.GetModelInfoRequest()).code()
            )

        with silent_call(server, "Generate") as call:
            wait_until(lambda: call.done() or code() == Code.RESOURCE_EXHAUSTED, "one is refused")
            assert not call.done() or call.code() == Code.RESOURCE_EXHAUSTED
        wait_until(lambda: code() == Code.OK, "the place is free")


def answers_over_grpc(server):
    """On a connection of its own."""
    with connect(server, ("grpc.use_local_subchannel_pool", 1)) as channel:
        ask = pb_grpc.InferenceStub(channel).GetModelInfo
        return ask.future(pb.GetModelInfoRequest(), timeout=PATIENCE_SECONDS).code() == Code.OK


def test_grpc_connections_past_the_limit_are_closed_until_a_place_is_free(start_tiny):
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    server = start_tiny("--max-connections=2")
    with contextlib.ExitStack() as stack:
        for _ in range(2 + 1024):
            last = stack.enter_context(server.open_socket(server.grpc_address))
            assert last.recv(1)  # Of the server's HTTP/2 settings.
        with server.open_socket(server.grpc_address) as surplus:
            assert surplus.recv(1) == b""
        assert server.metric("request_refused_total", reason="overloaded") == 1
        last.close()
        wait_until(lambda: answers_over_grpc(server), "the place is free")


@pytest.mark.skipif(
    b"ubsan" in SANITIZERS, reason="without a free descriptor, UBSan finds every type wrong"
)
def test_both_ports_outlast_a_shortage_of_descriptors(start_tiny):
    server = start_tiny()
    pid = server.process.pid
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    few = len(os.listdir(f"/proc/{pid}/fd")) + 8
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (few, limits[1]))
    with contextlib.ExitStack() as stack:
        for address in [server.grpc_address, server.http_address] * 32:
            stack.enter_context(server.open_socket(address))
        wait_until(lambda: len(os.listdir(f"/proc/{pid}/fd")) >= few, "none is left")
    resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
    assert server.request("/health").status == 200
    assert answers_over_grpc(server)
