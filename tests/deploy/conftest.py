"""Fixtures for the tests of deploy/, which run its files through the programs they are for."""

import os
import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).resolve().parents[1] / "e2e"))


@pytest.fixture(scope="session")
def model_dir():
    if not os.environ.get("NIBBLE_TEST_MODEL"):
        pytest.skip("NIBBLE_TEST_MODEL does not name the folder of SmolLM2-135M-Instruct")
    return Path(os.environ["NIBBLE_TEST_MODEL"])
