"""Measures fine-tuning on an H100, idle and while streams decode, beside transformers with PEFT.

A job of rank 16 on every linear layer trains the made-up 8B checkpoint on batches of sequences of
1,024 tokens. Rates are those that a client sees in the job's events.
"""

import argparse
import json
import random
import shlex
import signal
import string
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from serving import BenchmarkError, Server, finish, running, serve, wait_until

RANK = 16
LENGTH = 1024
BATCH = 4
STREAMS = 16
NUM_EXAMPLES = 400
WARM_UP_STEPS = 2


def call(server: Server, path: str, body: bytes | None = None, kind: str = "") -> dict[str, Any]:
    headers = {"Content-Type": kind or "application/json"}
    request = urllib.request.Request(f"http://{server.address}{path}", body, headers)
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            return dict(json.load(reply))
    except urllib.error.HTTPError as error:
        raise BenchmarkError(f"{path}: {error.read().decode()}") from error


def conversation(generator: random.Random, num_words: int) -> dict[str, object]:
    """Each word of three letters is a token, and all but a few are the assistant's."""
    words = ("".join(generator.choices(string.ascii_lowercase, k=3)) for _ in range(num_words))
    reply = "".join(f" {word}" for word in words)
    return {
        "messages": [{"role": "user", "content": " go"}, {"role": "assistant", "content": reply}]
    }


def upload_examples(server: Server) -> str:
    generator = random.Random(0)
    probe = conversation(generator, 1) | {"add_generation_prompt": False}
    num_words = LENGTH + 1 - call(server, "/tokenize", json.dumps(probe).encode())["count"]
    lines = "\n".join(json.dumps(conversation(generator, num_words)) for _ in range(NUM_EXAMPLES))
    form = (
        '--part\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nfine-tune\r\n'
        '--part\r\nContent-Disposition: form-data; name="file"; filename="words.jsonl"\r\n\r\n'
        f"{lines}\r\n--part--\r\n"
    )
    return str(call(server, "/v1/files", form.encode(), "multipart/form-data; boundary=part")["id"])


class Job:
    def __init__(self, server: Server, path: str) -> None:
        self.server = server
        self.path = path

    def after_steps(self, count: int) -> tuple[float, int]:
        """The time at which so many more steps have ended, and the tokens trained by then."""
        goal = None
        while True:
            events = call(self.server, f"{self.path}/events?limit=4")["data"]
            steps = [event["data"] for event in events if event["type"] == "metrics"]
            latest = steps[0] if steps else {"step": 0}
            goal = goal or latest["step"] + count
            if latest["step"] >= goal:
                return time.monotonic(), latest["trained_tokens"]
            job = call(self.server, self.path)
            if job["status"] not in ("validating_files", "queued", "running"):
                raise BenchmarkError(f"the job has {job['status']}: {job['error']}")
            time.sleep(0.003)

    def rate(self, steps: int) -> float:
        start, tokens_before = self.after_steps(1)
        end, tokens = self.after_steps(steps)
        return (tokens - tokens_before) / (end - start)


@contextmanager
def training(server: Server, file: str, **choices: object) -> Iterator[Job]:
    hyperparameters = {"lora_rank": RANK, "batch_size": BATCH, "n_epochs": 1, **choices}
    body = json.dumps({"training_file": file, "hyperparameters": hyperparameters}).encode()
    job = Job(server, "/v1/fine_tuning/jobs/" + call(server, "/v1/fine_tuning/jobs", body)["id"])
    job.after_steps(WARM_UP_STEPS)
    yield job
    call(server, f"{job.path}/cancel", b"{}")


def while_decoding(server: Server, job: Job, steps: int) -> Iterator[str]:
    log = server.out / "decoding.log"
    command = server.bench_command(
        "decoding", concurrency=STREAMS, num_prompts=STREAMS, input_len=LENGTH, output_len=4096
    )
    all_started = server.num_first_tokens() + STREAMS
    with running(command, log) as streams:
        wait_until(lambda: server.num_first_tokens() >= all_started, streams, log)
        rate = job.rate(steps)
        streams.send_signal(signal.SIGINT)
        finish(streams, log)
    (point,) = server.points("decoding")
    if point["cut"] != STREAMS or not point["decode"]:
        raise BenchmarkError("the streams ended before the measurement did")
    yield f"| Training while {STREAMS} streams decode, tokens/s | {rate:,.0f} |"
    yield f"| Those streams, tokens/s | {point['decode']['tokens_per_second']:,.0f} |"
    p99 = point["inter_token_ms"]["p99"]
    yield f"| Their p99 inter-token time, from the first token on, ms | {p99:.1f} |"
    yield f"| Their longest gap once all decode, ms | {point['decode']['longest_gap_ms']:.1f} |"


def measure_nibble(args: argparse.Namespace) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as state:
        flags = ["--no-speculation", "--enable-fine-tuning", f"--state-dir={state}"]
        flags += shlex.split(args.extra)
        with serve(args.build / "nibble", args.model, flags, args.out / "server.log") as server:
            yield f"{server.device}, ready in {server.ready_seconds:.1f} s\n"
            yield "| Figure | Measured |\n|---|---:|"
            file = upload_examples(server)
            with training(server, file) as job:
                yield f"| Training, tokens/s | {job.rate(args.steps):,.0f} |"
                yield from while_decoding(server, job, 3 * args.steps)
            with training(server, file, optimizer="qpola") as job:
                yield f"| Training with QPOLA, tokens/s | {job.rate(args.steps):,.0f} |"
            with training(server, file, recompute=True) as job:
                yield f"| Training with recomputation, tokens/s | {job.rate(args.steps):,.0f} |"


def run_script(args: argparse.Namespace, name: str, *words: object) -> str:
    log = Path(args.out, f"{name}.log")
    command = [sys.executable, str(Path(__file__).with_name(name)), *map(str, words)]
    with running(command, log) as process:
        finish(process, log)
    return log.read_text(errors="replace")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("build", type=Path, nargs="?", default="build", help="the build folder")
    add("--out", type=Path, default=Path("results"), help="for logs; default: %(default)s")
    model = Path(tempfile.gettempdir(), "nibble-checkpoints", "llama-8b-shape-int4-g128")
    add("--model", type=Path, default=model, help="made if missing; default: %(default)s")
    add("--steps", type=int, default=10, help="timed for each figure")
    add("--extra", default="", metavar="FLAGS", help="for the server")
    add("--no-peer", action="store_true", help="leave PEFT out")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    if not (args.model / "model.safetensors.index.json").exists():
        run_script(args, "make_checkpoint.py", args.model)
    for line in measure_nibble(args):
        print(line, flush=True)
    if not args.no_peer:
        output = run_script(args, "h100_training_peer.py", args.model, RANK, BATCH, LENGTH)
        print("\n".join(line for line in output.splitlines() if line.startswith("|")))


if __name__ == "__main__":
    try:
        main()
    except BenchmarkError as error:
        sys.exit(str(error))
