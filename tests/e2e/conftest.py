"""Fixtures for the black-box tests: the real binary, serving SmolLM2-135M-Instruct."""

import contextlib
import os
from pathlib import Path

import pytest
from harness import TINY_MODEL, Server, serve_test_model
from scripted import ScriptedServer


@pytest.fixture(scope="session")
def model_dir():
    if not os.environ.get("NIBBLE_TEST_MODEL"):
        pytest.skip("NIBBLE_TEST_MODEL does not name the folder of SmolLM2-135M-Instruct")
    return Path(os.environ["NIBBLE_TEST_MODEL"])


@pytest.fixture(scope="session")
def server(model_dir):
    """One server for all tests that need no flags of their own."""
    with serve_test_model(model_dir, "--kv-cache-tokens=16384", "--max-num-seqs=32") as shared:
        yield shared
        assert shared.stop() == 0, shared.log()


@pytest.fixture(scope="session")
def client(server):
    with server.client() as official:
        yield official


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    """One server whose replies are what a test has given to its `say`."""
    with ScriptedServer(tmp_path_factory.mktemp("scripted")) as shared:
        yield shared


@pytest.fixture
def start_server(model_dir):
    """`start_server(*flags, **options)` starts a server that ends with the test."""
    with contextlib.ExitStack() as stack:
        yield lambda *flags, **options: stack.enter_context(
            serve_test_model(model_dir, "--kv-cache-tokens=4096", *flags, **options)
        )


@pytest.fixture
def start_tiny():
    """As `start_server`, but at once, with a model named "tiny" whose words mean nothing."""
    with contextlib.ExitStack() as stack:

        def start(*flags, **options):
            env = {"NIBBLE_SERVED_MODEL_NAME": "tiny"} | options.pop("env", {})
            small = ("--device=cpu", "--threads=1", "--kv-cache-tokens=4096")
            return stack.enter_context(Server(TINY_MODEL, *small, *flags, env=env, **options))

        yield start
