"""The Files and Fine-tuning APIs, through the official client, on a tiny model."""

import json
import random
from urllib.parse import unquote

import openai
import pytest
from harness import Server, wait_until
from tuning import (
    ANSWER,
    ask,
    conversation,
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

LEARNS = {"n_epochs": 4, "batch_size": 2, "learning_rate": 0.01, "lora_rank": 4}


@pytest.fixture(scope="module")
def state(tmp_path_factory):
    return tmp_path_factory.mktemp("state")


@pytest.fixture(scope="module")
def tuner(state):
    with serve_tuner(state, "--max-upload-size=4MiB", "--training-memory=16MiB") as server:
        yield server
        assert server.stop() == 0, server.log()


@pytest.fixture(scope="module")
def api(tuner):
    """It checks every reply against the SDK's types."""
    return tuner.client(strict=True)


@pytest.fixture(scope="module")
def tuned(api):
    job = start_job(
        api,
        conversations(24),
        LEARNS,
        validation_file=upload(api, conversation("Is 99 fine?")).id,
        suffix="agree",
        metadata={"team": "a&b=é"},
    )
    assert (job.status, job.fine_tuned_model) == ("validating_files", None)
    assert job.hyperparameters.learning_rate_multiplier == "auto"
    return wait_for_status(api, job, "succeeded")


def refusal(call, *arguments, status=400, **fields):
    with pytest.raises(openai.APIStatusError) as raised:
        call(*arguments, **fields)
    assert raised.value.status_code == status, raised.value
    return raised.value


def test_a_job_teaches_the_model_and_leaves_the_base_alone(api, tuned):
    assert tuned.fine_tuned_model.startswith("ft:tiny:nibble:agree:")
    assert ask(api, tuned.fine_tuned_model)[0] == ANSWER != ask(api, "tiny")[0]
    assert tuned.fine_tuned_model in [model.id for model in api.models.list()]
    assert (tuned.seed, tuned.metadata, tuned.error) == (1, {"team": "a&b=é"}, None)
    settled = tuned.method.supervised.hyperparameters.to_dict()
    assert settled == tuned.hyperparameters.to_dict()
    assert LEARNS.items() <= settled.items()
    assert (settled["learning_rate_multiplier"], settled["max_length"]) == (1, 256)


def test_every_step_has_one_metrics_event(api, tuner, tuned):
    steps = steps_of(api, tuned)
    assert [step["step"] for step in steps] == list(range(1, 49))
    assert tuned.progress == {"step": 48, "total_steps": 48}
    assert steps[-1]["train_loss"] < steps[0]["train_loss"] / 4
    assert [step["step"] for step in steps if "full_valid_loss" in step] == [12, 24, 36, 48]
    # "u:", the question, an end token, "a:" and the answer; the last end token is only a label.
    rows = sum(2 + len(f"Is {number} fine?") + 1 + 2 + len(ANSWER) for number in range(24))
    assert tuned.trained_tokens == steps[-1]["trained_tokens"] == 4 * rows
    assert tuning_metric(tuner, "tokens_total") >= tuned.trained_tokens
    assert tuning_metric(tuner, "steps_total") >= 48
    assert tuning_metric(tuner, "jobs", status="succeeded") >= 1

    upward = api.fine_tuning.jobs.list_events(tuned.id, limit=7, extra_query={"order": "asc"})
    assert list(upward) == events_of_job(api, tuned)


def test_the_last_checkpoints_can_be_asked_for(api, tuned):
    checkpoints = list(api.fine_tuning.jobs.checkpoints.list(tuned.id, limit=2))
    assert [checkpoint.step_number for checkpoint in checkpoints] == [48, 36, 24]
    names = [checkpoint.fine_tuned_model_checkpoint for checkpoint in checkpoints]
    assert names == [tuned.fine_tuned_model + end for end in ("", ":ckpt-step-36", ":ckpt-step-24")]
    assert len({tuple(ask(api, name)[1]) for name in names}) == 3
    assert checkpoints[1].metrics.train_loss == steps_of(api, tuned)[35]["train_loss"]
    refusal(ask, api, tuned.fine_tuned_model + ":ckpt-step-12", status=404)


def test_another_replica_serves_the_result_files(api, tuned, tmp_path):
    results = results_of(api, tuned)
    assert list(results) == ["adapter_model.safetensors", "adapter_config.json"]
    assert json.loads(results["adapter_config.json"])["r"] == 4
    for name, content in results.items():
        (tmp_path / name).write_bytes(content)
    with Server(*serve_arguments(), "--lora-modules", f"copy={tmp_path}") as replica:
        assert ask(replica.client(), "copy") == ask(api, tuned.fine_tuned_model)

        # That one was not started for fine-tuning.
        for call in (
            replica.client().fine_tuning.jobs.list,
            lambda: upload(replica.client(), b"x"),
        ):
            assert "--enable-fine-tuning" in refusal(call).message


def test_the_older_hyperparameters_the_defaults_and_a_seed(api):
    file = upload(api, conversations(2)).id
    create = api.fine_tuning.jobs.create
    first = create(model="tiny", training_file=file, hyperparameters={"n_epochs": "auto"})
    again = create(model="tiny", training_file=file, seed=first.seed)
    doubled, qpola = (
        create(model="tiny", training_file=file, hyperparameters={"n_epochs": 2} | settings)
        for settings in ({"learning_rate_multiplier": 2}, {"optimizer": "qpola"})
    )
    jobs = [wait_for_status(api, job, "succeeded") for job in (first, again, doubled, qpola)]
    results = [results_of(api, job) for job in jobs]
    assert results[0] == results[1] != results[2] != results[3]
    rates = [max(step["learning_rate"] for step in steps_of(api, job)) for job in jobs]
    assert rates[2] == pytest.approx(2 * rates[0])
    assert jobs[3].hyperparameters.optimizer == "qpola"


def test_deleting_a_model_takes_its_checkpoints_and_files(api, state):
    before = set((state / "models").iterdir())
    job = start_job(api, conversations(2), {"n_epochs": 3}, suffix="../a b,\r\n日本")
    job = wait_for_status(api, job, "succeeded")
    assert job.fine_tuned_model.split(":")[3] == "..-a-b-----"
    assert refusal(api.files.delete, job.result_files[0]).param == "file_id"
    assert refusal(api.fine_tuning.jobs.cancel, job.id).param == "fine_tuning_job_id"
    create = api.fine_tuning.jobs.create
    error = refusal(create, model=job.fine_tuned_model, training_file=job.training_file)
    assert error.param == "model"
    assert refusal(create, model="tiny", training_file=job.result_files[0]).param == "training_file"

    *_, middle, oldest = api.fine_tuning.jobs.checkpoints.list(job.id)
    assert api.models.delete(oldest.fine_tuned_model_checkpoint).deleted
    ask(api, middle.fine_tuned_model_checkpoint)
    assert api.models.delete(job.fine_tuned_model).deleted
    for name in (job.fine_tuned_model, middle.fine_tuned_model_checkpoint):
        refusal(ask, api, name, status=404)
        refusal(api.models.delete, name, status=404)
    refusal(api.files.content, job.result_files[0], status=404)
    assert api.fine_tuning.jobs.retrieve(job.id).result_files == []
    assert set((state / "models").iterdir()) == before
    assert refusal(api.models.delete, "tiny").param == "model"


def test_jobs_queue_and_can_be_paused_resumed_and_cancelled(tuner, state):
    client = tuner.client()  # The SDK's types lack the status `paused`.
    jobs = client.fine_tuning.jobs
    long = wait_for_step(client, start_endless_job(client), 1)
    assert long.estimated_finish >= long.created_at
    short = wait_for_status(client, start_job(client, conversations(2)), "queued")
    ask(client, "tiny")
    assert long.id in refusal(client.files.delete, long.training_file).message
    assert jobs.retrieve(short.id).status == "queued"

    assert jobs.pause(long.id).status == jobs.pause(long.id).status == "paused"
    wait_for_status(client, short, "succeeded")
    reached = jobs.retrieve(long.id).progress["step"]
    assert tuning_metric(tuner, "jobs", status="paused") == 1
    assert jobs.resume(long.id).status == "queued"
    wait_for_step(client, long, reached + 1)

    cancelled = jobs.cancel(long.id)
    assert (cancelled.status, cancelled.fine_tuned_model) == ("cancelled", None)
    wait_for_status(client, start_job(client, conversations(2)), "succeeded")
    steps = [step["step"] for step in steps_of(client, long)]
    assert steps == list(range(1, cancelled.progress["step"] + 1))
    for call in (jobs.cancel, jobs.pause, jobs.resume):
        refusal(call, long.id)
    wait_until(lambda: not any((state / "trainers").iterdir()), "the trainers' files are gone")
    assert client.files.delete(long.training_file).deleted


@pytest.mark.parametrize("field", ["training_file", "validation_file"])
def test_a_broken_line_is_named_before_training(api, tuner, field):
    good, broken = conversations(3), conversations(2) + b'{"messages": "a secret\n'
    files = {"training_file": good, "validation_file": good} | {field: broken}
    job = start_job(
        api, files["training_file"], validation_file=upload(api, files["validation_file"]).id
    )
    job = wait_for_status(api, job, "failed")
    assert (job.error.code, job.error.param) == (f"invalid_{field}", field)
    assert "line 3" in job.error.message
    assert events_of_job(api, job)[-1].level == "error"
    assert steps_of(api, job) == []
    assert "secret" not in tuner.log()


def test_truncation_is_reported(api):
    data = conversation("Hi") + conversation("x" * 40)
    job = wait_for_status(api, start_job(api, data, {"max_length": 20}), "succeeded")
    assert "warn" in [event.level for event in events_of_job(api, job)]
    job = wait_for_status(api, start_job(api, data, {"max_length": 4}), "failed")
    assert job.error.param == "training_file"


def test_a_job_that_diverges_fails_alone(api, tuned):
    wild = {"n_epochs": 20, "learning_rate": 1e12, "lora_alpha": 1e12}
    failing, following = start_job(api, conversations(8), wild), start_job(api, conversations(2))
    assert wait_for_status(api, failing, "failed").error.param == "learning_rate"
    wait_for_status(api, following, "succeeded")
    assert ask(api, tuned.fine_tuned_model)[0] == ANSWER


def test_a_job_that_does_not_fit_fails_alone(tmp_path):
    with serve_tuner(tmp_path, "--training-memory=1MiB") as server:
        client = server.client()
        failing = start_job(client, conversation("x" * 120, "y" * 120), {"lora_rank": 16})
        following = start_job(client, conversation("a"), {"lora_rank": 1})
        assert wait_for_status(client, failing, "failed").error.param == "max_length"
        wait_for_status(client, following, "succeeded")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"training_file": "../nibble.db"}, "training_file"),
        ({"training_file": None}, "training_file"),
        ({"validation_file": "file-none"}, "validation_file"),
        ({"suffix": "é" * 65}, "suffix"),
        ({"seed": 2**63}, "seed"),
        ({"metadata": {"a": 1}}, "metadata"),
        ({"metadata": {str(key): "" for key in range(17)}}, "metadata"),
        ({"integrations": [{"type": "wandb", "wandb": {"project": "p"}}]}, "integrations"),
        ({"method": {"type": "dpo"}}, "method.type"),
        ({"lora_rank": 4}, "lora_rank"),
        ({"hyperparameters": {"epochs": 1}}, "hyperparameters.epochs"),
        ({"hyperparameters": {"n_epochs": "two"}}, "hyperparameters.n_epochs"),
        ({"hyperparameters": {"optimizer": "sgd"}}, "hyperparameters.optimizer"),
        ({"hyperparameters": {"n_epochs": 0}}, "n_epochs"),
        ({"hyperparameters": {"lora_rank": 17}}, "lora_rank"),
        ({"hyperparameters": {"learning_rate": -1}}, "learning_rate"),
        ({"hyperparameters": {"max_length": 257}}, "max_length"),
        ({"hyperparameters": {"checkpoint_steps": 0}}, "checkpoint_steps"),
        (
            {"hyperparameters": {}, "method": {"supervised": {"hyperparameters": {}}}},
            "hyperparameters",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(api, tuned, fields, param):
    create = api.fine_tuning.jobs.create
    error = refusal(create, model="tiny", training_file=tuned.training_file, extra_body=fields)
    assert error.param == param


def test_jobs_are_listed_newest_first_and_by_metadata(api, tuned):
    jobs = api.fine_tuning.jobs
    newest = wait_for_status(api, start_job(api, conversations(1)), "succeeded")
    listed = list(jobs.list(limit=1))
    assert listed[0] == newest
    assert listed == jobs.list(limit=100).data
    assert list(jobs.list(metadata=tuned.metadata)) == [tuned]
    assert list(jobs.list(metadata=tuned.metadata | {"other": ""})) == []
    assert [*jobs.list(extra_query={"metadata": "null"})] == [job for job in listed if job != tuned]
    assert refusal(jobs.list, limit=0).param == "limit"
    assert refusal(jobs.list, after="ftjob-none").param == "after"
    for call in (jobs.retrieve, jobs.cancel, jobs.list_events, jobs.checkpoints.list):
        refusal(call, "ftjob-none", status=404)
    refusal(jobs.create, model="other", training_file=tuned.training_file, status=404)


def test_a_file_comes_back_as_it_went(api, tuner, state):
    content = random.Random(1).randbytes(3 << 20) + b"\r\n--\r\n"
    file = upload(api, content, "../日本; a=b.jsonl")
    assert (file.filename, file.bytes) == ("../日本; a=b.jsonl", len(content))
    assert api.files.wait_for_processing(file.id) == file
    download = api.files.content(file.id)
    assert download.content == content
    header = download.response.headers["Content-Disposition"]
    assert unquote(header) == "attachment; filename*=UTF-8''" + file.filename
    assert header.count(";") == 1
    head = tuner.request(f"/v1/files/{file.id}/content", method="HEAD")
    assert (head.headers["Content-Length"], head.text) == (str(len(content)), "")

    assert api.files.delete(file.id).deleted
    assert not (state / "files" / file.id).exists()
    for call in (api.files.retrieve, api.files.content, api.files.delete):
        refusal(call, file.id, status=404)


def test_files_can_be_deleted_while_they_are_listed(api, tuned):
    first, *ids = [upload(api, b"x").id for _ in range(6)]
    listed = api.files.list(limit=2, order="asc", after=first)
    assert [api.files.delete(file.id).id for file in listed] == ids
    results = {file.id for file in api.files.list(purpose="fine-tune-results")}
    uploads = {file.id for file in api.files.list(purpose="fine-tune")}
    assert set(tuned.result_files) <= results
    assert not results & uploads
    assert list(api.files.list(purpose="batch")) == []


def test_uploads_that_are_refused(api, tuner):
    create = api.files.create
    assert refusal(upload, api, b"").param == "file"
    assert refusal(create, file=b"x", purpose="batch").param == "purpose"
    expiry = {"anchor": "created_at", "seconds": 3600}
    error = refusal(create, file=b"x", purpose="fine-tune", expires_after=expiry)
    assert error.param == "expires_after"
    refusal(upload, api, bytes(4 << 20), status=413)
    assert "multipart/form-data" in tuner.request("/v1/files", {"file": "x"}).text
