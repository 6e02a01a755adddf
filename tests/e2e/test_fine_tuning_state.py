"""The state folder: through kills, restarts, other models, full disks and later releases."""

import concurrent.futures
import contextlib
import itertools
import json
import random
import resource
import shutil
import sqlite3
import time
from pathlib import Path

import openai
import pytest
from grpc_client import connect, pb, pb_grpc
from harness import PATIENCE_SECONDS, Server, nibble, wait_until
from test_quantize import write_tiny_model
from tuning import (
    ANSWER,
    QUESTION,
    ask,
    conversations,
    events_of_job,
    results_of,
    serve_arguments,
    serve_tuner,
    start_endless_job,
    start_job,
    steps_of,
    tuning_metric,
    upload,
    wait_for_status,
    wait_for_step,
)

# What the first release left of a job that succeeded and one that was paused, and what it answered
# about them. Never write it again: it stands for the folders that users have.
VERSION_1 = Path(__file__).parent / "state_v1"
SOME_ID = "0123456789abcdef01234567"


def refusal_to_start(state, *flags, status=1):
    tuning = ("--enable-fine-tuning", f"--state-dir={state}")
    run = nibble("serve", *serve_arguments(), *tuning, *flags)
    assert run.returncode == status, run.stderr
    return run.stderr


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def names(folder):
    return {path.name for path in folder.iterdir()}


def losses(client, job):
    return [(step["step"], step["train_loss"]) for step in steps_of(client, job)]


@pytest.fixture
def old_state(tmp_path):
    return shutil.copytree(VERSION_1 / "state", tmp_path / "state")


def run_sql(state, statement):
    with contextlib.closing(sqlite3.connect(state / "nibble.db")) as database, database:
        return database.execute(statement).fetchall()


def as_after_a_crash(state, interruptions=0):
    change = f"status = 'running', interruptions = {interruptions}"
    run_sql(state, f"UPDATE jobs SET {change} WHERE status = 'paused'")


def keep_uploading(client, acknowledged):
    with contextlib.suppress(openai.APIConnectionError):
        for number in itertools.count(len(acknowledged)):
            content = str(number).encode() * 20000
            acknowledged[upload(client, content).id] = content


def test_kills_lose_nothing_and_change_nothing(tmp_path):
    data = conversations(40, repeats=19)
    settings = {"n_epochs": 5, "batch_size": 1, "lora_rank": 4, "checkpoint_steps": 7}
    with serve_tuner(tmp_path / "undisturbed") as server:
        client = server.client()
        began = time.monotonic()
        job = wait_for_status(client, start_job(client, data, settings), "succeeded")
        seconds = time.monotonic() - began
        expected = results_of(client, job), losses(client, job)

    state, moments, job, files, events = tmp_path / "killed", random.Random(8), None, {}, []
    for _ in range(8):
        with serve_tuner(state) as server, concurrent.futures.ThreadPoolExecutor() as pool:
            client = server.client()
            job = job or wait_for_step(client, start_job(client, data, settings), 1)
            seen, events = events, events_of_job(client, job)
            assert events[: len(seen)] == seen
            uploads = pool.submit(keep_uploading, client, files)
            # The first kill comes at once, so that it falls within the job however fast that is.
            time.sleep(moments.uniform(0, seconds / 8) if seen else 0)
            server.process.kill()
            uploads.result()

    with serve_tuner(state) as server:
        client = server.client()
        job = wait_for_status(client, job, "succeeded")
        assert (results_of(client, job), losses(client, job)) == expected
        assert sum("goes on" in event.message for event in events_of_job(client, job)) > 0
        assert {file: client.files.content(file).content for file in files} == files
        assert names(state / "files") == {
            each.id for each in client.files.list(purpose="fine-tune")
        }
        checkpoints = {each.id for each in client.fine_tuning.jobs.checkpoints.list(job.id)}
        wait_until(lambda: names(state / "models") == checkpoints, "old checkpoints are gone")
        answer = ask(client, job.fine_tuned_model)
    with serve_tuner(state) as server:
        assert ask(server.client(), job.fine_tuned_model) == answer
    assert names(state / "trainers") == set()


def test_a_stop_saves_the_job_where_it_is(tmp_path):
    with serve_tuner(tmp_path) as server:
        client = server.client()
        job = wait_for_step(client, start_endless_job(client), 2)
        assert server.stop() == 0
    ((status, saved),) = run_sql(tmp_path, "SELECT status, step FROM jobs")
    assert status == "queued"

    with serve_tuner(tmp_path) as server:
        client = server.client()
        wait_for_step(client, job, saved + 1)
        client.fine_tuning.jobs.pause(job.id)
        wait_for_status(client, start_job(client, conversations(1)), "succeeded")
        reached = client.fine_tuning.jobs.retrieve(job.id).progress["step"]
        assert tuning_metric(server, "steps_total") == reached - saved + 1  # None was repeated.


def test_the_first_format_opens_serves_and_resumes(old_state):
    expected = json.loads((VERSION_1 / "answers.json").read_text())
    with serve_tuner(old_state) as server:
        client = server.client()
        paused, done = client.fine_tuning.jobs.list()
        for now, then in zip([paused, done, *client.files.list()], expected, strict=True):
            assert then.items() <= now.to_dict().items()
        assert ask(client, done.fine_tuned_model)[0] == ANSWER
        assert [len(content) for content in results_of(client, done).values()] == [
            client.files.retrieve(file).bytes for file in done.result_files
        ]

        client.fine_tuning.jobs.resume(paused.id)
        job = wait_for_status(client, paused, "succeeded")
        total = paused.progress["total_steps"]
        assert [step for step, _ in losses(client, job)] == list(range(1, total + 1))
        assert tuning_metric(server, "steps_total") == total - paused.progress["step"]
        assert ask(client, job.fine_tuned_model)[0] == ANSWER


def test_grpc_may_be_the_first_to_ask_for_a_tuned_model(old_state):
    with serve_tuner(old_state) as server, connect(server) as channel:
        _, done = server.client().fine_tuning.jobs.list()
        request = pb.GenerateRequest(
            model=done.fine_tuned_model, chat={"messages": QUESTION}, temperature=0, max_tokens=8
        )
        reply = pb_grpc.InferenceStub(channel).Generate(request, timeout=PATIENCE_SECONDS)
        assert reply.choices[0].text == ANSWER


def test_leftovers_are_swept_and_other_files_are_not(old_state):
    (old_state / "files/notes.txt").write_text("A user's own.")
    kept = set(contents(old_state))
    partial = old_state / f"models/ftckpt_{SOME_ID}.partial-1"
    partial.mkdir()
    (trainer,) = (old_state / "trainers").iterdir()
    for path in (partial / "a", old_state / f"files/file-{SOME_ID}", Path(f"{trainer}.partial")):
        path.write_text("Half")
    with serve_tuner(old_state):
        assert set(contents(old_state)) - {old_state / "nibble.db-journal"} == kept


def test_other_weights_serve_none_of_it_and_lose_none(old_state, tmp_path):
    as_after_a_crash(old_state)
    with serve_tuner(old_state, model=write_tiny_model(tmp_path / "other")) as server:
        client = server.client()
        waiting, done = client.fine_tuning.jobs.list()
        assert [model.id for model in client.models.list()] == ["tiny"]
        assert "kept, but not served" in server.log()
        own = wait_for_status(client, start_job(client, conversations(1)), "succeeded")
        assert client.fine_tuning.jobs.retrieve(waiting.id) == waiting
        assert "waits for a server" in events_of_job(client, waiting)[-1].message
    with serve_tuner(old_state) as server:
        client = server.client()
        assert ask(client, done.fine_tuned_model)[0] == ANSWER
        wait_for_status(client, waiting, "succeeded")
        assert own.fine_tuned_model not in [model.id for model in client.models.list()]


@pytest.mark.parametrize(
    ("interruptions", "flag", "reason"),
    [
        (9, "--max-lora-rank=16", "ended 10 times"),
        (0, "--max-lora-rank=1", "--max-lora-rank 2"),
        (0, "--training-memory=10kB", "reserved"),
    ],
)
def test_a_job_that_cannot_go_on_is_paused(old_state, interruptions, flag, reason):
    as_after_a_crash(old_state, interruptions)
    saved = contents(old_state / "trainers")
    with serve_tuner(old_state, flag) as server:
        job, _ = server.client().fine_tuning.jobs.list()
        wait_for_status(server.client(), job, "paused")
        assert reason in events_of_job(server.client(), job)[-1].message
    assert contents(old_state / "trainers") == saved


@pytest.mark.parametrize(("recorded", "left"), [("step", 0), ("total_steps", 9)])
def test_only_a_new_step_clears_the_count_of_deaths(old_state, recorded, left):
    as_after_a_crash(old_state, interruptions=8)
    run_sql(old_state, f"UPDATE jobs SET step = {recorded}")
    with serve_tuner(old_state) as server:
        client = server.client()
        wait_for_status(client, client.fine_tuning.jobs.list().data[0], "succeeded")
    assert run_sql(old_state, "SELECT max(interruptions) FROM jobs") == [(left,)]


def test_a_later_format_is_refused_untouched(old_state):
    run_sql(old_state, "PRAGMA user_version = 1000")
    (old_state / f"files/file-{SOME_ID}").write_text("Known to that format alone.")
    before = contents(old_state)
    assert "format 1000" in refusal_to_start(old_state)
    assert contents(old_state) == before


@pytest.mark.parametrize("database", [b"", b"Not a database. " * 100])
def test_files_outlive_their_database(old_state, database):
    (old_state / "nibble.db").write_bytes(database)
    before = contents(old_state)
    assert "--state-dir" in refusal_to_start(old_state)
    assert contents(old_state) == before


def test_the_default_folder_takes_one_server(tmp_path):
    env = {"XDG_STATE_HOME": str(tmp_path), "STATE_DIRECTORY": ""}
    with Server(*serve_arguments(), "--enable-fine-tuning", env=env):
        assert (tmp_path / "nibble").stat().st_mode & 0o777 == 0o700
        assert "another server is using" in refusal_to_start(tmp_path / "nibble")


@pytest.mark.parametrize(
    "flag", ["--max-storage-size=lots", "--max-upload-size=1GiB", "--training-slice-ms=0"]
)
def test_a_wrong_limit_is_named(tmp_path, flag):
    assert flag.split("=")[0] in refusal_to_start(tmp_path, flag, status=2)


def test_the_storage_limit(tmp_path):
    with serve_tuner(tmp_path, "--max-storage-size=0.1MB") as server:
        client = server.client()
        large = upload(client, bytes(90_000))
        assert tuning_metric(server, "storage_bytes") == 90_000
        with pytest.raises(openai.BadRequestError, match="--max-storage-size"):
            upload(client, bytes(10_001))
        settings = {"lora_rank": 1}
        job = wait_for_status(client, start_job(client, conversations(2), settings), "failed")
        assert "--max-storage-size" in job.error.message
        client.files.delete(large.id)
        wait_for_status(client, start_job(client, conversations(2), settings), "succeeded")


def test_a_disk_that_takes_no_more_fails_clearly(tmp_path):
    with serve_tuner(tmp_path, "--max-lora-rank=128") as server:
        client = server.client()
        _, unlimited = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (150_000, unlimited))
        with pytest.raises(openai.InternalServerError, match="cannot write.*File too large"):
            upload(client, bytes(200_000))
        assert names(tmp_path / "files") == set()
        settings = {"lora_rank": 16, "n_epochs": 2}  # The trainer's file has 197 kB.
        job = wait_for_status(client, start_job(client, conversations(2), settings), "failed")
        assert job.error.code == "server_error"
        assert "File too large" in job.error.message
        ask(client, "tiny")

        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (unlimited, unlimited))
        wait_for_status(client, start_job(client, conversations(2), settings), "succeeded")
        wait_until(lambda: not names(tmp_path / "trainers"), "the trainers' files are gone")

        jobs = client.fine_tuning.jobs
        settings = {"lora_rank": 128, "n_epochs": 100, "batch_size": 1, "checkpoint_steps": 2}
        job = wait_for_step(client, start_job(client, conversations(100), settings), 3)
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (1_500_000, unlimited))
        job = wait_for_status(client, job, "paused")
        assert "File too large" in events_of_job(client, job)[-1].message
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (unlimited, unlimited))
        jobs.resume(job.id)
        wait_for_step(client, job, job.progress["step"] + 3)
