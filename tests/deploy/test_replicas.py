"""deploy/haproxy.cfg in a real HAProxy, in front of two real servers."""

import concurrent.futures
import contextlib
import itertools
import json
import re
import socketserver
import struct
import threading

import grpc
import pytest
from grpc_client import pb, pb_grpc
from harness import BINARY, PATIENCE_SECONDS, events_of, wait_until
from programs import DEPLOY, SMALL_SERVER, Daemon, fetch, free_ports

HOSTS = ("127.0.0.2", "127.0.0.3")
COUNT = {"prompt": "1, 2, 3,", "max_tokens": 5, "temperature": 0}
COUNTED = " 4, 5"


class NameServer(socketserver.BaseRequestHandler):
    """Stands for Docker's DNS: every name has the addresses HOSTS."""

    def handle(self):
        query, udp = self.request
        question = query[12 : query.index(0, 12) + 5]
        is_for_ipv4 = question[-4:-2] == b"\0\1"
        # A pointer to the question's name, type A, class IN, the time to live, and the length.
        record = struct.pack("!HHHIH", 0xC00C, 1, 1, 600, 4)
        answers = [record + bytes(map(int, host.split("."))) for host in HOSTS if is_for_ipv4]
        head = query[:2] + struct.pack("!5H", 0x8180, 1, len(answers), 0, 0)
        udp.sendto(head + question + b"".join(answers), self.client_address)


class Fleet:
    def __init__(self, stack, model_dir):
        self._stack, self._model_dir = stack, model_dir
        front, front_grpc, self._port, self._grpc_port = free_ports(4)
        self.address, self.grpc_address = f"127.0.0.1:{front}", f"127.0.0.1:{front_grpc}"
        self.replicas = {host: self._launch(host, delay=2) for host in HOSTS}
        for replica in self.replicas.values():
            replica.wait_for_log("ready in")
        names = stack.enter_context(socketserver.UDPServer(("127.0.0.1", 0), NameServer))
        threading.Thread(target=names.serve_forever, args=[0.05]).start()
        stack.callback(names.shutdown)
        env = {
            "LISTEN_HTTP": self.address,
            "LISTEN_GRPC": self.grpc_address,
            "NAME_SERVER": f"127.0.0.1:{names.server_address[1]}",
            "REPLICA_HTTP_PORT": str(self._port),
            "REPLICA_GRPC_PORT": str(self._grpc_port),
        }
        self.haproxy = stack.enter_context(Daemon("haproxy", "-f", DEPLOY / "haproxy.cfg", env=env))
        self.haproxy.wait_for_log("is UP")
        self._wait_until_whole()

    def _launch(self, host, delay):
        flags = (f"--host={host}", f"--port={self._port}", f"--grpc-port={self._grpc_port}")
        env = SMALL_SERVER | {"NIBBLE_SHUTDOWN_DELAY": str(delay)}
        return self._stack.enter_context(Daemon(BINARY, "serve", self._model_dir, *flags, env=env))

    def start(self, host, delay):
        self.replicas[host] = self._launch(host, delay)
        self.replicas[host].wait_for_log("ready in")

    def _wait_until_whole(self):
        """Only for an idle fleet: under load, every probe goes to the replica with less work."""
        seen = set()

        def both_answered():
            with contextlib.suppress(ConnectionRefusedError):
                if (response := fetch(self.address, "/ready")).status == 200:
                    seen.add(response.getheader("X-Replica"))
            return len(seen) == 2

        wait_until(both_answered, "HAProxy uses both replicas")

    def wait_until_busy(self, host):
        def is_busy():
            metrics = fetch(f"{host}:{self._port}", "/metrics").text
            return re.search(r"^vllm:num_requests_running\{.*\} [1-9]", metrics, re.MULTILINE)

        wait_until(is_busy, f"{host} has work")

    def complete(self, headers=None, **body):
        response = fetch(self.address, "/v1/completions", COUNT | body, headers)
        assert response.status == 200, response.text
        return response


@pytest.fixture(scope="module")
def fleet(model_dir):
    with contextlib.ExitStack() as stack:
        yield Fleet(stack, model_dir)


def assert_sessions_are_spread_and_stay(replica_of):
    homes = {session: replica_of(session) for session in ("a", "b", "c", "d")}
    assert len(set(homes.values())) == 2
    # Turn-taking would also bring the same order to the same replicas.
    for session in "aabbddcc":
        assert replica_of(session) == homes[session]


@pytest.mark.parametrize(
    "naming",
    [
        lambda session: {"headers": {"X-Session-Id": f"header {session}"}},
        lambda session: {"prompt_cache_key": f"key {session}", "user": "one for all"},
        lambda session: {"padding": "x" * 500_000, "user": f"user {session}"},
        lambda session: {"metadata": {"user_id": f"metadata {session}"}},
    ],
    ids=["header", "prompt_cache_key", "user", "metadata"],
)
def test_a_session_keeps_its_replica(fleet, naming):
    assert_sessions_are_spread_and_stay(
        lambda session: fleet.complete(max_tokens=1, **naming(session)).getheader("X-Replica")
    )


def test_a_grpc_session_keeps_its_replica(fleet):
    with grpc.insecure_channel(fleet.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel:
        stub = pb_grpc.InferenceStub(channel)

        def replica_of(session):
            _, call = stub.GetModelInfo.with_call(
                pb.GetModelInfoRequest(), PATIENCE_SECONDS, [("x-session-id", session)]
            )
            return dict(call.initial_metadata())["x-replica"]

        assert_sessions_are_spread_and_stay(replica_of)


def keep_asking(fleet, session, stream, stop):
    """Returns the replica of each reply. Nothing is tried twice."""
    replicas = []
    while not stop.is_set():
        response = fleet.complete({"X-Session-Id": session} if session else None, stream=stream)
        if stream:
            assert response.text.endswith("data: [DONE]\n\n")
        events = events_of(response.text) if stream else [json.loads(response.text)]
        assert "".join(event["choices"][0]["text"] for event in events) == COUNTED
        replicas.append(response.getheader("X-Replica"))
    return replicas


# The first round stops replicas that have the compose file's delay. They come back without one, so
# in the second round HAProxy learns of a drain from refusals, and must send those requests again.
@pytest.mark.parametrize("stopping", ["with a delay", "at once"])
def test_a_rolling_restart_loses_no_request(fleet, stopping):
    stop = threading.Event()
    kinds = list(itertools.product([None, f"one {stopping}", f"two {stopping}"], [True, False]))
    with concurrent.futures.ThreadPoolExecutor(len(kinds)) as pool:
        clients = [pool.submit(keep_asking, fleet, *kind, stop) for kind in kinds]
        try:
            for host in HOSTS:
                fleet.wait_until_busy(host)
                fleet.replicas[host].stop()
                fleet.start(host, delay=0)
                fleet.wait_until_busy(host)  # So HAProxy has taken it back.
        finally:
            stop.set()
    for client in clients:
        assert len(set(client.result())) == 2
