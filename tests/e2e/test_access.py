"""Who gets in, and how: keys on every route and RPC, files of keys, and TLS."""

import contextlib
import json
import re
import ssl
import subprocess

import grpc
import openai
import pytest
from grpc_client import connect, pb, pb_grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from harness import PATIENCE_SECONDS, TINY_MODEL, error_of, nibble, wait_until

Code = grpc.StatusCode
OPEN_PATHS = {"/", "/assets/{file}", "/openapi.json", "/health", "/ready", "/metrics"}
RPCS = pb.DESCRIPTOR.services_by_name["Inference"].methods


def needs_admin(method, path):
    return method == "DELETE" or bool(re.match("/v1/(files|fine_tuning|.*lora_adapter)", path))


def bearer(key):
    return {"authorization": f"Bearer {key}"} if key else {}


def denial(server, method, path, headers):
    """The status, if it turns the key away."""
    body = b"{}" if method == "POST" else None
    response = server.request(re.sub("{.*}", "x", path), body, headers, method)
    is_denied = re.search("invalid_api_key|authentication_error|needs the admin key", response.text)
    return response.status if response.status in (401, 403) and is_denied else None


def rpc_code(channel, method, key):
    call = channel.unary_stream(f"/{method.containing_service.full_name}/{method.name}")
    reply = call(b"", metadata=list(bearer(key).items()), timeout=PATIENCE_SECONDS)
    with contextlib.suppress(grpc.RpcError):
        list(reply)
    return reply.code()


# By the key that is sent: what an ordinary route gives, and what an admin's does.
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], {"": (None, None), "wrong": (None, None)}),
        (["--api-key=member"], {"": (401, 401), "wrong": (401, 401), "member": (None, None)}),
        (["--admin-key=boss"], {"": (None, 401), "wrong": (None, 401), "boss": (None, None)}),
        (
            ["--api-key=member", "--api-key=guest", "--admin-key=boss"],
            {"": (401, 401), "bos": (401, 401), "member": (None, 403), "guest": (None, 403)}
            | {"boss": (None, None)},
        ),
    ],
)
def test_every_route_and_rpc(start_tiny, flags, expected):
    server = start_tiny(*flags)
    paths = json.loads(server.request("/openapi.json").text)["paths"]
    routes = [
        (method.upper(), path)
        for path in paths
        for method in paths[path]
        if method in ("get", "post", "delete")
    ]
    assert sum(needs_admin(*route) for route in routes) >= 15
    for key, (ordinary, admin) in expected.items():
        for method, path in [*routes, ("GET", "/junk"), ("PUT", "/health")]:
            is_open = method == "GET" and path in OPEN_PATHS
            wanted = None if is_open else admin if needs_admin(method, path) else ordinary
            for headers in (bearer(key), {"x-api-key": key}):
                assert denial(server, method, path, headers) == wanted, (key, method, path)
        with connect(server) as channel:
            for method in RPCS:
                allowed = [Code.UNAUTHENTICATED] if ordinary else [Code.OK, Code.INVALID_ARGUMENT]
                assert rpc_code(channel, method, key) in allowed, (key, method.name)
    assert not re.search(r"\b(member|guest|boss|wrong)\b", server.log())


def test_a_key_is_checked_before_the_request_is_read(start_tiny, tmp_path):
    server = start_tiny(
        "--api-key=member", "--admin-key=boss", "--enable-fine-tuning", f"--state-dir={tmp_path}"
    )

    def status_of_head(path, key, size):
        with server.open_socket() as connection:
            head = f"POST {path} HTTP/1.1\r\nx-api-key: {key}\r\nExpect: 100-continue\r\n"
            connection.sendall(f"{head}Content-Length: {size}\r\n\r\n".encode())
            return int(connection.recv(1024).split()[1])

    large = 100 << 20
    assert [status_of_head("/v1/files", key, large) for key in ("x", "member")] == [401, 403]
    assert status_of_head("/v1/files", "boss", large) == 100
    assert status_of_head("/v1/files", "boss", 3 * large) == 413
    assert status_of_head("/v1/completions", "boss", large) == 413


@pytest.mark.parametrize(
    "content",
    [
        b"one\ntwo\n",
        b"\xef\xbb\xbfone\r\ntwo",
        b"# Ada's\r\r  one \t\rtwo  # Bob's, until May\r",
    ],
)
def test_keys_of_a_file_join_those_of_the_environment(start_tiny, tmp_path, content):
    (tmp_path / "keys").write_bytes(content)
    (tmp_path / "admin").write_text("boss\n")
    env = {"NIBBLE_API_KEY": "three, four\n", "NIBBLE_ADMIN_KEY_FILE": str(tmp_path / "admin")}
    server = start_tiny(f"--api-key-file={tmp_path / 'keys'}", env=env)
    assert "keys: 4 for the API, 1 for admins" in server.log()
    for key in ("one", "two", "three", "four"):
        assert denial(server, "GET", "/v1/models", bearer(key)) is None
        assert denial(server, "GET", "/v1/files", bearer(key)) == 403
    assert denial(server, "GET", "/v1/files", bearer("boss")) is None
    assert denial(server, "GET", "/v1/models", bearer("#")) == 401
    assert nibble("chat", f"--grpc={server.grpc_address}", env=env).returncode == 0


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"", "holds no key"),
        (b"# secret\n\n", "holds no key"),
        (b"one\r\nsecret,two\r\n", "line 2"),
        (b'"secret"\n', "line 1"),
        (b"Bearer secret\n", "line 1"),
        ("secret\n".encode("utf-16"), "UTF-8"),
        (b"boss\n", "must not be an API key as well"),
    ],
)
def test_a_doubtful_file_of_keys_stops_the_start(tmp_path, content, expected):
    (tmp_path / "keys").write_bytes(content)
    result = nibble("serve", TINY_MODEL, f"--api-key-file={tmp_path / 'keys'}", "--admin-key=boss")
    assert expected in error_of(result, 2)
    assert "secret" not in result.stderr


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    """A root, an intermediate and a server's certificate; chain.pem has the last two."""
    folder = tmp_path_factory.mktemp("pems")

    def certify(name, *more):
        command = ["openssl", "req", "-x509", "-newkey", "ec", "-subj", f"/CN={name}", "-nodes"]
        command += ["-pkeyopt", "ec_paramgen_curve:P-256", "-keyout", f"{name}.key"]
        subprocess.run([*command, "-out", f"{name}.pem", *more], cwd=folder, check=True)
        return (folder / f"{name}.pem").read_text()

    certify("root")
    certify("stranger")
    middle = certify("middle", "-CA", "root.pem", "-CAkey", "root.key")
    names = "subjectAltName=IP:127.0.0.1"
    own = certify("own", "-CA", "middle.pem", "-CAkey", "middle.key", "-addext", names)
    (folder / "chain.pem").write_text(own + middle)
    lock = ["openssl", "pkey", "-in", "own.key", "-aes128", "-passout", "pass:word"]
    subprocess.run([*lock, "-out", "locked.key"], cwd=folder, check=True)
    return folder


@pytest.fixture
def secure(start_tiny, pems):
    files = [f"--ssl-certfile={pems / 'chain.pem'}", f"--ssl-keyfile={pems / 'own.key'}"]
    return start_tiny(*files, "--api-key=member", ca_file=pems / "root.pem")


def test_tls_over_http(secure):
    assert secure.url.startswith("https://")
    options = {"model": "tiny", "prompt": "a", "temperature": 0, "n": 8, "logprobs": 20}
    options |= {"max_tokens": 100, "extra_body": {"ignore_eos": True, "padding": "x" * 300_000}}
    with secure.client("member") as client:
        plain = client.completions.create(**options).choices[7].text
        chunks = [chunk.choices[0] for chunk in client.completions.create(**options, stream=True)]
        assert "".join(chunk.text for chunk in chunks if chunk.index == 7) == plain
    with pytest.raises(openai.AuthenticationError):
        secure.client("other").models.list()
    with secure.open_socket() as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\n\r\n")
        assert re.fullmatch(b"HTTP/1.1 400 .*use https://.*", connection.recv(4096), re.DOTALL)
    with secure.open_socket() as connection, pytest.raises(ssl.SSLCertVerificationError):
        ssl.create_default_context().wrap_socket(connection, server_hostname="127.0.0.1")
    assert secure.stop() == 0


def test_a_client_that_leaves_is_noticed_through_tls(secure):
    body = {"prompt": ["a"] * 8, "n": 128, "ignore_eos": True}
    connection = secure.connect()
    connection.request("POST", "/v1/completions", json.dumps(body), bearer("member"))
    wait_until(lambda: secure.metric("num_requests_running") > 0, "it runs")
    connection.close()
    secure.wait_until_idle()
    assert secure.metric("request_success_total", finished_reason="abort") > 0


def test_tls_over_grpc(secure, pems):
    trust = grpc.ssl_channel_credentials((pems / "root.pem").read_bytes())
    with grpc.secure_channel(
        secure.grpc_address, trust, [("grpc.enable_http_proxy", 0)]
    ) as channel:
        request = pb.GenerateRequest(text="a", max_tokens=3, ignore_eos=True)
        stub = pb_grpc.InferenceStub(channel)
        reply = stub.Generate(request, metadata=list(bearer("member").items()))
        assert reply.usage.completion_tokens == 3
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert health.status == health.SERVING
    with connect(secure) as plain:
        assert rpc_code(plain, RPCS[0], "member") == Code.UNAVAILABLE


def test_our_clients_trust_only_whom_they_are_told_to(secure, pems):
    load = ["bench", "--chat", "--input-len=4", "--output-len=4", "--num-prompts=2"]
    grpc_flag = f"--grpc={secure.grpc_address}"
    commands = [[*load, f"--url={secure.url}"], [*load, grpc_flag]]
    for command in [*commands, ["chat", grpc_flag, "--max-tokens=2"]]:
        for trust, status in [(f"--ca-file={pems / 'root.pem'}", 0), ("--tls", 1)] + [
            (f"--ca-file={pems / 'stranger.pem'}", 1)
        ]:
            result = nibble(*command, "--api-key=member", trust, stdin="Hello\n")
            assert result.returncode == status, result.stderr
    assert "https://" in error_of(nibble(*load, "--tls", f"--url=http://{secure.http_address}"), 2)


def test_one_file_saved_on_windows_may_hold_the_chain_and_the_key(start_tiny, pems, tmp_path):
    text = (pems / "own.key").read_text() + (pems / "chain.pem").read_text()
    (tmp_path / "all.pem").write_text(text, encoding="utf-8-sig", newline="\r\n")
    server = start_tiny(f"--ssl-certfile={tmp_path / 'all.pem'}", ca_file=pems / "root.pem")
    assert server.request("/health").status == 200
    trust = f"--ca-file={pems / 'root.pem'}"
    assert nibble("chat", f"--grpc={server.grpc_address}", trust).returncode == 0


@pytest.mark.parametrize(
    ("certificate", "key", "expected"),
    [
        ("chain.pem", "stranger.key", "not that of the first certificate"),
        ("chain.pem", "locked.key", "passphrase"),
        ("chain.pem", None, "no private key"),
        ("own.key", "own.key", "no certificate"),
        (None, "own.key", "needs --ssl-certfile"),
    ],
)
def test_unusable_pems_stop_the_start(pems, certificate, key, expected):
    files = {"--ssl-certfile": certificate, "--ssl-keyfile": key}
    flags = [f"{flag}={pems / name}" for flag, name in files.items() if name]
    assert expected in error_of(nibble("serve", TINY_MODEL, *flags), 2)
