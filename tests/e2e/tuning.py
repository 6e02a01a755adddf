"""A tiny model to fine-tune, data for it, and ways to follow a job with the official client."""

import json
from pathlib import Path

from harness import TINY_MODEL, Server, wait_until

TEMPLATE = Path(__file__).parent / "state_v1/chat_template.jinja"
QUESTION = [{"role": "user", "content": "Is 7 fine?"}]
ANSWER = "yes"


def serve_arguments(model=TINY_MODEL):
    return (
        *(model, "--device=cpu", "--threads=1", "--kv-cache-tokens=1024"),
        *("--served-model-name=tiny", f"--chat-template={TEMPLATE}"),
    )


def serve_tuner(state, *flags, model=TINY_MODEL):
    return Server(*serve_arguments(model), "--enable-fine-tuning", f"--state-dir={state}", *flags)


def conversation(question, answer=ANSWER):
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return json.dumps({"messages": messages}).encode() + b"\n"


def conversations(count, repeats=1):
    return b"".join(conversation(f"Is {number} fine?" * repeats) for number in range(count))


def upload(client, content, name="data.jsonl"):
    return client.files.create(file=(name, content), purpose="fine-tune")


def start_job(client, content, hyperparameters=None, **fields):
    settings = {"n_epochs": 1} | (hyperparameters or {})
    return client.fine_tuning.jobs.create(
        model="tiny",
        training_file=upload(client, content).id,
        method={"type": "supervised", "supervised": {"hyperparameters": settings}},
        **{"seed": 1} | fields,
    )


def start_endless_job(client):
    """It has 30,000 steps of 240 tokens, and no test waits for its end."""
    return start_job(client, conversations(300, repeats=19), {"n_epochs": 100, "batch_size": 1})


def wait_for(client, job, condition):
    """The job, once `condition` holds of it. It must not end before that."""

    def look():
        now = client.fine_tuning.jobs.retrieve(job.id)
        assert condition(now) or now.finished_at is None, now
        return condition(now) and now

    return wait_until(look, f"{job.id} is as expected")


def wait_for_status(client, job, status):
    return wait_for(client, job, lambda now: now.status == status)


def wait_for_step(client, job, step):
    return wait_for(client, job, lambda now: now.progress["step"] >= step)


def events_of_job(client, job):
    """Oldest first."""
    return list(client.fine_tuning.jobs.list_events(job.id, limit=500))[::-1]


def steps_of(client, job):
    return [event.data for event in events_of_job(client, job) if event.type == "metrics"]


def results_of(client, job):
    return {
        client.files.retrieve(file).filename: client.files.content(file).content
        for file in job.result_files
    }


def ask(client, model):
    """The reply, and its tokens' log-probabilities."""
    (choice,) = client.chat.completions.create(
        model=model, messages=QUESTION, temperature=0, max_tokens=8, logprobs=True
    ).choices
    return choice.message.content, [token.logprob for token in choice.logprobs.content]


def tuning_metric(server, name, **labels):
    (value,) = [
        sample.value
        for sample in server.samples()
        if sample.name == f"nibble_fine_tuning_{name}" and labels.items() <= sample.labels.items()
    ]
    return value
