"""Starts the real `nibble serve` on loopback and gives tests what they need to talk to it."""

import contextlib
import http.client
import json
import os
import re
import signal
import socket
import ssl
import subprocess
import tempfile
import time
from pathlib import Path

import openai
from prometheus_client.parser import text_string_to_metric_families

REPOSITORY = Path(__file__).resolve().parents[2]
BINARY = Path(os.environ.get("NIBBLE_BUILD_DIR", REPOSITORY / "build")).resolve() / "nibble"
MODEL_NAME = "smol"
MODEL_ALIAS = "owner/smol"
MAX_MODEL_LEN = 2048
TINY_MODEL = REPOSITORY / "tests/e2e/quantized_v1"  # Random, with 257 tokens and a context of 256.
SANITIZERS = (
    set(re.findall(rb"__(asan|tsan|ubsan)_", BINARY.read_bytes())) if BINARY.exists() else set()
)
PATIENCE_SECONDS = 1200 if SANITIZERS else 120  # Only bounds a test that would otherwise hang.
# Whatever a test leaves out, the program takes no fixed port and asks no hub.
CONFINED = {"NIBBLE_PORT": "0", "NIBBLE_GRPC_PORT": "0", "HF_HUB_OFFLINE": "1"}

_READY = re.compile(r"HTTP on (https?)://(\S+), gRPC on ([^\s\"]+)")
_SANITIZER_REPORT = re.compile(r"(ERROR|WARNING|SUMMARY): \w+Sanitizer|: runtime error: ")


def wait_until(condition, what):
    """Returns the first true value that `condition` gives."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.02)
    return value


def events_of(stream, named=False):
    """The JSON of each server-sent event. With `named`, each must have its type as its name."""
    events = []
    for name, data in re.findall(r"^(?:event: (.*)\n)?data: (\{.*)\n\n", stream, re.MULTILINE):
        events.append(json.loads(data))
        assert not named or name == events[-1]["type"]
    return events


def clean_environment():
    """This process's environment, less the variables that would configure the server."""
    env = {key: value for key, value in os.environ.items() if not key.startswith("NIBBLE_")}
    # A sanitizer's own status is 1, which tests expect of other failures.
    for name in ("ASAN_OPTIONS", "UBSAN_OPTIONS", "TSAN_OPTIONS"):
        env[name] = ":".join(filter(None, ["exitcode=99", env.get(name)]))
    return env


def nibble(*arguments, env=None, stdin=""):
    """Runs the program to its end."""
    return subprocess.run(
        [BINARY, *map(str, arguments)],
        env=clean_environment() | CONFINED | (env or {}),
        input=stdin,
        capture_output=True,
        text=True,
        timeout=PATIENCE_SECONDS,
        check=False,
    )


def error_of(result, status):
    """The one line that follows the log."""
    assert result.returncode == status, result.stderr
    assert result.stdout == ""
    (line,) = [line for line in result.stderr.splitlines() if not re.match(r"\d{4}-", line)]
    assert line.startswith("nibble: ")
    return line


class Server:
    """A ready `nibble serve ARGUMENTS` on free ports. As a context manager, it ends the process,
    and fails if a sanitizer has reported anything. With TLS, `ca_file` is whom to trust."""

    def __init__(self, *arguments, env=None, program=(BINARY, "serve"), ca_file=None):
        self._tls = ca_file and ssl.create_default_context(cafile=ca_file)
        with contextlib.ExitStack() as stack:
            self._log = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "log"
            self.process = subprocess.Popen(
                [*program, *map(str, arguments), "--port=0", "--grpc-port=0"],
                stdin=subprocess.DEVNULL,
                stdout=stack.enter_context(self._log.open("wb")),
                stderr=subprocess.STDOUT,
                env=clean_environment() | (env or {}),
            )
            stack.callback(self.process.wait)
            stack.callback(self.process.kill)
            scheme, self.http_address, self.grpc_address = wait_until(
                self._addresses, "it is ready"
            )
            self.url = f"{scheme}://{self.http_address}"
            self._cleanup = stack.pop_all()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self._cleanup:
            if SANITIZERS:  # Leaks are looked for only at an orderly exit.
                self.process.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self.process.wait(30)
            assert not _SANITIZER_REPORT.search(self.log()), self.log()

    def _addresses(self):
        assert self.process.poll() is None, f"the server exited:\n{self.log()}"
        match = _READY.search(self.log())
        return match and match.groups()

    def log(self):
        return self._log.read_text(errors="replace")

    def stop(self):
        """Sends SIGTERM and returns the exit status."""
        self.process.send_signal(signal.SIGTERM)
        return self.process.wait(PATIENCE_SECONDS)

    def client(self, api_key="none", strict=False):
        """The official OpenAI client, without retries. A strict one checks the types of replies."""
        return openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=api_key,
            max_retries=0,
            timeout=PATIENCE_SECONDS,
            http_client=openai.DefaultHttpxClient(trust_env=False, verify=self._tls or True),
            _strict_response_validation=strict,
        )

    def open_socket(self, address=None):
        """A bare one, to the HTTP port unless told otherwise."""
        host, port = (address or self.http_address).split(":")
        return socket.create_connection((host, int(port)), PATIENCE_SECONDS)

    def connect(self):
        if self._tls:
            return http.client.HTTPSConnection(
                self.http_address, timeout=PATIENCE_SECONDS, context=self._tls
            )
        return http.client.HTTPConnection(self.http_address, timeout=PATIENCE_SECONDS)

    def request(self, path, body=None, headers=None, method=None):
        """GET, or POST with a body, which is JSON unless it is bytes. The response has `.text`."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        with contextlib.closing(self.connect()) as connection:
            method = method or ("GET" if data is None else "POST")
            connection.request(method, path, data, headers or {})
            response = connection.getresponse()
            response.text = response.read().decode()
            return response

    def post(self, path, **body):
        """The JSON reply to a request that must succeed."""
        response = self.request(path, body)
        assert response.status == 200, response.text
        return json.loads(response.text)

    def samples(self):
        families = text_string_to_metric_families(self.request("/metrics").text)
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        """The value of the one series `vllm:NAME` that has these labels."""
        (value,) = [
            sample.value
            for sample in self.samples()
            if sample.name == f"vllm:{name}" and labels.items() <= sample.labels.items()
        ]
        return value

    def wait_until_idle(self):
        gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
        wait_until(lambda: not any(map(self.metric, gauges)), "every request has ended")


def serve_test_model(model_dir, *flags, env=None, max_model_len=MAX_MODEL_LEN):
    """Serves a model from 4-bit weights on the CPU, under MODEL_NAME and MODEL_ALIAS."""
    return Server(
        model_dir,
        *("--device=cpu", "--quantization=int4", f"--max-model-len={max_model_len}"),
        *("--served-model-name", MODEL_NAME, MODEL_ALIAS),
        *flags,
        env=env,
    )
