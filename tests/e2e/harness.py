"""Starts the real `nibble serve` on loopback and gives tests what they need to talk to it."""

import contextlib
import http.client
import json
import os
import re
import signal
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
PATIENCE_SECONDS = 120  # Only bounds a test that would otherwise hang.

_READY = re.compile(r"HTTP on http://(\S+), gRPC on (\S+)")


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
    return {key: value for key, value in os.environ.items() if not key.startswith("NIBBLE_")}


class Server:
    """A ready `nibble serve ARGUMENTS` on free ports. As a context manager, it ends the process."""

    def __init__(self, *arguments, env=None, program=(BINARY, "serve")):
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
            self.http_address, self.grpc_address = wait_until(self._addresses, "it is ready")
            self.url = f"http://{self.http_address}"
            self._cleanup = stack.pop_all()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._cleanup.close()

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
            http_client=openai.DefaultHttpxClient(trust_env=False),
            _strict_response_validation=strict,
        )

    def connect(self):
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
