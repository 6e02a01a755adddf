"""`nibble tune` and the SDK's example, against a server with a tiny model that trains at once."""

import contextlib
import json
import os
import pty
import re
import shlex
import signal
import subprocess
import sys

import pytest
from harness import BINARY, PATIENCE_SECONDS, REPOSITORY, Server, clean_environment
from tuning import conversations, serve_arguments, serve_tuner

ADMIN_KEY = "admin-key"


@pytest.fixture(scope="module")
def tuner(tmp_path_factory):
    with serve_tuner(tmp_path_factory.mktemp("state"), "--admin-key", ADMIN_KEY) as server:
        yield server


@pytest.fixture
def data(tmp_path):
    path = tmp_path / "it's data.jsonl"
    path.write_bytes(conversations(8))
    return path


def start(server, *arguments, key=ADMIN_KEY, stderr=subprocess.PIPE):
    return subprocess.Popen(
        [BINARY, "tune", "--url", server.url, *map(str, arguments)],
        env=clean_environment() | {"NIBBLE_ADMIN_KEY": key},
        stdout=subprocess.PIPE,
        stderr=stderr,
        text=True,
    )


def tune(server, *arguments, **options):
    process = start(server, *arguments, **options)
    out, err = process.communicate(timeout=PATIENCE_SECONDS)
    return process.returncode, out, err


def test_it_follows_a_job_and_says_how_to_ask_the_model(tuner, data):
    flags = ["--suffix=mine", "--seed=3", "--epochs=5", "--batch-size=4", "--lora-rank=4"]
    flags += ["--learning-rate=0.01", "--optimizer=qpola", "--validation-file", data]
    status, out, err = tune(tuner, data, *flags)
    assert status == 0, err
    client = tuner.client(ADMIN_KEY)
    job = client.fine_tuning.jobs.retrieve(re.match(r"job (\S+)", err)[1])
    assert out == job.fine_tuned_model + "\n" and "mine" in out
    chosen = job.hyperparameters
    assert (job.seed, chosen.n_epochs, chosen.batch_size) == (3, 5, 4)
    assert (chosen.lora_rank, chosen.learning_rate, chosen.optimizer) == (4, 0.01, "qpola")

    losses = [float(loss) for loss in re.findall(r"step \d+/10: loss ([\d.]+)", err)]
    assert len(losses) == 10 and losses[-1] < losses[0]
    assert len(re.findall("validation loss", err)) == 5
    words = shlex.split(err.splitlines()[-1])
    assert words[:2] == ["curl", f"{tuner.url}/v1/chat/completions"] and ADMIN_KEY not in err
    assert client.chat.completions.create(**json.loads(words[-1]), max_tokens=1).model == out[:-1]
    assert tune(tuner, "--follow", job.id)[:2] == (0, out)


def test_a_terminal_is_shown_the_curve_on_one_line(tuner, data):
    ours, theirs = pty.openpty()
    process = start(tuner, data, "--epochs=1", stderr=theirs)
    os.close(theirs)
    process.communicate(timeout=PATIENCE_SECONDS)
    shown = b""
    with open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):  # Its end is EIO.
        while piece := terminal.read(4096):
            shown += piece
    assert process.returncode == 0
    assert re.search(r"\r\x1b\[Kstep 3/4 [▁-█]{3} loss [^\n]*\r\x1b\[Kstep 4/4", shown.decode())


def test_ctrl_c_leaves_the_job_and_says_how_to_follow_or_cancel_it(tuner, data):
    data.write_bytes(conversations(2000))
    process = start(tuner, data, "--epochs=100", "--batch-size=1")
    job_id = process.stderr.readline().split()[1]
    process.send_signal(signal.SIGINT)
    assert process.wait(PATIENCE_SECONDS) == 130
    follow, cancel = (shlex.split(line) for line in process.communicate()[1].splitlines()[-2:])
    assert follow == ["nibble", "tune", "--url", tuner.url, "--follow", job_id]
    assert cancel == [*follow[:4], "--cancel", job_id]
    assert tune(tuner, *cancel[4:])[0] == 0
    status, out, err = tune(tuner, *follow[4:])
    assert (status, out, err.splitlines()[-1]) == (1, "", "nibble: the job was cancelled")


def test_failures_are_explained(tuner, data, tmp_path):
    with Server(*serve_arguments()) as plain:
        turned_off = tune(plain, data)
    broken = tmp_path / "broken.jsonl"
    broken.write_text(data.read_text() + '{"prompt": "a"}\n')
    files = tuner.client(ADMIN_KEY).files
    num_files = len(files.list().data)
    for (status, out, err), expected_status, words in [
        (tune(tuner), 2, "FILE, --follow or --cancel"),
        (tune(tuner, tmp_path / "absent"), 2, "absent"),
        (tune(tuner, data, "--learning-rate=nan"), 2, "must be finite"),
        (tune(tuner, data, "--ca-file", data), 2, "must begin with https://"),
        (tune(tuner, data, key="wrong"), 1, "--api-key"),
        (turned_off, 1, "--enable-fine-tuning"),
        (tune(tuner, data, "--lora-rank=999"), 1, "lora_rank"),
        (tune(tuner, "--follow", "../none"), 1, "no such job"),
        (tune(tuner, broken), 1, "line 9: `completion` is missing"),
    ]:
        assert (status, out) == (expected_status, "") and words in err.splitlines()[-1], err
    assert len(files.list().data) == num_files + 1  # A job that is refused leaves no file.


@pytest.mark.parametrize("rate", [100, 1e6, 1e12])
def test_a_rate_that_ruins_the_model_fails_the_job(tuner, data, rate):
    status, _, err = tune(tuner, data, "--epochs=3", "--seed=1", f"--learning-rate={rate}")
    assert status == 1 and "the job failed: training diverged" in err, err


def test_the_example_runs(tuner, tmp_path):
    output = subprocess.check_output(
        [sys.executable, "-B", REPOSITORY / "examples/fine_tuning/teach.py", tmp_path],
        env={"NIBBLE_URL": tuner.url, "NIBBLE_ADMIN_KEY": ADMIN_KEY},
        text=True,
        timeout=PATIENCE_SECONDS,
    )
    assert len(re.findall(r"\d+ of 40 right", output)) == 2
    assert len(json.loads((tmp_path / "answers.json").read_text())) == 40
    names = sorted(path.name for path in (tmp_path / "adapter").iterdir())
    assert names == ["adapter_config.json", "adapter_model.safetensors"]
    rows = [row for path in tmp_path.glob("*.jsonl") for row in path.read_text().splitlines()]
    assert len(rows) == len(set(rows)) == 120
