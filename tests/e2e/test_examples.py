"""Runs each program of examples/ against a server that has a key."""

import os
import shutil
import subprocess
import sys

import pytest
from harness import PATIENCE_SECONDS, REPOSITORY, serve_test_model

KEY = "example-key"
EXPECTED = {
    "anthropic_chat.py": ["Paris"],
    "curl.sh": ['"object":"list"', "Paris", "data: [DONE]", '"finish_reason":"stop"'],
    "grpcurl.sh": ["2048", "Paris", "FINISH_REASON_"],
    "openai_chat.py": ["Paris", "sentiment='"],
    "openai_tools.py": ['weather({"city":'],
}


@pytest.fixture(scope="module")
def keyed(model_dir):
    with serve_test_model(model_dir, "--kv-cache-tokens=4096", "--api-key", KEY) as server:
        yield server


@pytest.mark.parametrize("name", sorted(p.name for p in (REPOSITORY / "examples").glob("*.*")))
def test_an_example_runs(keyed, name):
    if name == "grpcurl.sh" and not shutil.which("grpcurl"):
        pytest.skip("grpcurl is not on the PATH")
    path = REPOSITORY / "examples" / name
    environment = {
        "PATH": os.environ["PATH"],
        "NIBBLE_URL": keyed.url,
        "NIBBLE_GRPC_ADDRESS": keyed.grpc_address,
        "NIBBLE_API_KEY": KEY,
    }
    command = [sys.executable, path] if path.suffix == ".py" else [path]
    output = subprocess.check_output(command, env=environment, text=True, timeout=PATIENCE_SECONDS)
    for text in EXPECTED[name]:
        assert text in output
