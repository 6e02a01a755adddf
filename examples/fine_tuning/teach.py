"""Teaches the served model to route support tickets, with OpenAI's SDK, and chats meanwhile.

    ./run serve --enable-fine-tuning
    python examples/fine_tuning/teach.py FOLDER

FOLDER gets the data, the adapter, and the tuned model's answers for check_with_peft.py.
"""

import argparse
import itertools
import json
import os
import sys
import time
import warnings
from pathlib import Path
from typing import Any

import tickets
from openai import OpenAI
from openai.types.fine_tuning import FineTuningJob

MAX_ANSWER_TOKENS = 6
CHAT_PERIOD_SECONDS = 20
BRIEF = {"role": "system", "content": "Be brief."}
QUESTIONS = ["What is the capital of France?", "Name a planet.", "What is 2 + 2?"]

# The SDK marks the fine-tuning API as deprecated, which does not concern this server.
warnings.filterwarnings("ignore", "deprecated$", DeprecationWarning)

url = os.environ.get("NIBBLE_URL", "http://127.0.0.1:8000")
key = os.environ.get("NIBBLE_ADMIN_KEY") or os.environ.get("NIBBLE_API_KEY") or "none"
client = OpenAI(base_url=f"{url}/v1", api_key=key)


def ask(model: str, messages: Any, max_tokens: int) -> str:
    reply = client.chat.completions.create(
        model=model, messages=messages, max_completion_tokens=max_tokens, temperature=0
    )
    return reply.choices[0].message.content or ""


def examine(model: str, folder: Path) -> list[dict[str, Any]]:
    """Prints how many held-out tickets the model routes right, and returns its answers."""
    answers = []
    num_right = 0
    for line in (folder / "test.jsonl").read_text().splitlines():
        *prompt, wanted = json.loads(line)["messages"]
        answer = ask(model, prompt, MAX_ANSWER_TOKENS)
        answers.append({"messages": prompt, "max_tokens": MAX_ANSWER_TOKENS, "answer": answer})
        num_right += answer.strip() == wanted["content"]
    print(f"{model}: {num_right} of {len(answers)} right; {prompt[-1]['content']} -> {answer!r}")
    return answers


def upload(path: Path) -> str:
    return client.files.create(file=path, purpose="fine-tune").id


def follow(job: FineTuningJob) -> FineTuningJob:
    """Waits for the job's end. The server answers all the while."""
    questions = itertools.cycle(QUESTIONS)
    next_chat = time.monotonic() + 1
    while job.status not in ("succeeded", "failed", "cancelled"):
        if (start := time.monotonic()) >= next_chat:
            print(client.fine_tuning.jobs.list_events(job.id, limit=1).data[0].message)
            question = next(questions)
            answer = ask(job.model, [BRIEF, {"role": "user", "content": question}], 10)
            print(f"  {question} -> {answer!r} in {time.monotonic() - start:.1f} s")
            next_chat = start + CHAT_PERIOD_SECONDS
        time.sleep(0.5)
        job = client.fine_tuning.jobs.retrieve(job.id)
    return job


def download(job: FineTuningJob, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for file_id in job.result_files:
        name = Path(client.files.retrieve(file_id).filename).name
        client.files.content(file_id).write_to_file(folder / name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--optimizer", choices=["adamw", "qpola"], default="adamw")
    parser.add_argument("--seed", type=int, default=0, help="of the data and of the job")
    options = parser.parse_args()
    folder = options.folder

    tickets.write_files(folder, options.seed)
    base = client.models.list().data[0].id
    examine(base, folder)

    start = time.monotonic()
    hyperparameters: Any = {"optimizer": options.optimizer}  # One of nibble's extensions.
    job = client.fine_tuning.jobs.create(
        model=base,
        training_file=upload(folder / "train.jsonl"),
        validation_file=upload(folder / "validation.jsonl"),
        suffix="tickets",
        seed=options.seed,
        method={"type": "supervised", "supervised": {"hyperparameters": hyperparameters}},
    )
    job = follow(job)
    if job.fine_tuned_model is None:
        sys.exit(f"the job {job.status}: {job.error.message if job.error else ''}")
    print(f"trained on {job.trained_tokens} tokens in {time.monotonic() - start:.0f} s")

    answers = examine(job.fine_tuned_model, folder)
    (folder / "answers.json").write_text(json.dumps(answers, indent=1))
    download(job, folder / "adapter")


if __name__ == "__main__":
    main()
