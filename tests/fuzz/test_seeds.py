"""A seed that its parser refuses would leave the fuzzer at the first check."""

import os
import subprocess
from pathlib import Path

import make_seeds
import pytest

BUILD = Path(os.environ.get("NIBBLE_BUILD_DIR", Path(__file__).parents[2] / "build"))


@pytest.mark.parametrize("target", make_seeds.SEEDS)
def test_the_seeds_are_accepted(target, tmp_path):
    paths = []
    for number, seed in enumerate(make_seeds.SEEDS[target]()):
        paths.append(tmp_path / str(number))
        paths[-1].write_bytes(seed)
    output = subprocess.check_output([BUILD / "fuzz_replay", target, *paths], text=True)
    assert output.splitlines() == ["accepted"] * len(paths)
