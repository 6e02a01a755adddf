"""Runs other people's programs: to their end, or as servers on loopback."""

import contextlib
import http.client
import json
import shutil
import socket
import subprocess
import tempfile

import pytest
from harness import PATIENCE_SECONDS, REPOSITORY, clean_environment, wait_until

DEPLOY = REPOSITORY / "deploy"
# Settings under which the test model starts quickly and takes one core.
SMALL_SERVER = {
    "NIBBLE_DEVICE": "cpu",
    "NIBBLE_QUANTIZATION": "int4",
    "NIBBLE_THREADS": "1",
    "NIBBLE_KV_CACHE_TOKENS": "2048",
}


def find(program):
    return shutil.which(program) or pytest.skip(f"{program} is not installed")


def attempt(program, *arguments, env=None, **options):
    return subprocess.run(
        [find(program), *map(str, arguments)],
        env=clean_environment() | (env or {}),
        capture_output=True,
        text=True,
        timeout=PATIENCE_SECONDS,
        check=False,
        **options,
    )


def run(*command, **options):
    """The output of a command that must succeed."""
    result = attempt(*command, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def free_ports(count):
    with contextlib.ExitStack() as stack:
        listeners = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [listener.getsockname()[1] for listener in listeners]


def fetch(address, path, body=None, headers=None):
    """GET, or POST with a JSON body. The response has `.text`."""
    connection = http.client.HTTPConnection(address, timeout=PATIENCE_SECONDS)
    with contextlib.closing(connection):
        data = None if body is None else json.dumps(body).encode()
        connection.request("POST" if data else "GET", path, data, headers or {})
        response = connection.getresponse()
        response.text = response.read().decode()
        return response


class Daemon:
    """A server's process, which ends with the `with` block."""

    def __init__(self, program, *arguments, env=None):
        command = [find(program), *map(str, arguments)]
        self._log = tempfile.NamedTemporaryFile()
        self.process = subprocess.Popen(
            command,
            env=clean_environment() | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self._log.close()

    def log(self):
        with open(self._log.name, errors="replace") as log:
            return log.read()

    def wait_for_log(self, text, count=1):
        def is_logged():
            assert self.process.poll() is None, self.log()
            return self.log().count(text) >= count

        wait_until(is_logged, f"the log has '{text}'")

    def stop(self):
        self.process.terminate()
        assert self.process.wait(PATIENCE_SECONDS) == 0, self.log()
