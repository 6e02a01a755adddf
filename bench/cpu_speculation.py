"""Measures what speculation gains when a real model copies or edits, and loses when it does not.

Two servers, one with --no-speculation, answer the same chats in turn. Rates are those of decoding,
as `nibble bench` sees them, and each ratio is the median of the rounds' own ratios.
"""

import argparse
import json
import shlex
import sys
from pathlib import Path
from statistics import median

from serving import BenchmarkError, Server, serve, spread

PROSE = """\
The ferry to the island leaves twice a day in summer and once a week in winter, and the people who \
live there plan their lives around it. Letters, flour, spare parts and the doctor all arrive on \
the same boat. When a storm keeps it in the harbour, nobody complains much; they open another tin, \
mend what can be mended, and wait for the wind to drop. Marta has kept the island's only shop for \
thirty-one years. She knows that the school orders pencils in August, and that visitors always ask \
for sunscreen on the one afternoon when it rains. Every evening Marta walks down to the pier, \
looks at the sky in the west, and decides how much bread to bake. She is seldom wrong by more than \
a loaf or two, and what is left goes to the hens behind the church."""

MISSPELT = (
    PROSE.replace("arrive", "arive")
    .replace("complains", "complaines")
    .replace("pencils", "pensils")
    .replace("decides", "desides")
)

TASKS = {
    "copy": f"Repeat this text exactly, word for word.\n\n{PROSE}",
    "edit": f"Correct the spelling mistakes in this text, and change nothing else.\n\n{MISSPELT}",
    "write": "Write a long story about a lighthouse keeper who finds a message in a bottle.",
}
MAX_TOKENS = 160


def decode_rate(server: Server, task: str, label: str) -> float:
    prompts = server.out / f"{task}.jsonl"
    prompts.write_text(json.dumps({"messages": [{"role": "user", "content": TASKS[task]}]}))
    (point,) = server.bench(f"{task}-{label}", prompts=prompts, output_len=MAX_TOKENS)
    if not point["decode"]:
        raise BenchmarkError(f"the reply to '{task}' was too short to time")
    return float(point["decode"]["tokens_per_second"])


def guesses(server: Server) -> tuple[float, float]:
    """How many tokens have been guessed so far, and how many of them kept."""
    return (
        server.metric("spec_decode_num_draft_tokens_total"),
        server.metric("spec_decode_num_accepted_tokens_total"),
    )


def measure(plain: Server, guessing: Server, task: str, rounds: int) -> str:
    rates: dict[str, list[float]] = {"plain": [], "guessing": []}
    servers = [("plain", plain), ("guessing", guessing)]
    before = guesses(guessing)
    for number in range(1, rounds + 1):
        for who, server in servers if number % 2 else reversed(servers):
            rates[who].append(decode_rate(server, task, f"{who}-{number}"))
    tried, kept = ((a - b) / rounds for a, b in zip(guesses(guessing), before, strict=True))
    ratios = [a / b for a, b in zip(rates["guessing"], rates["plain"], strict=True)]
    return (
        f"| {task} | {median(rates['plain']):.1f} | {median(rates['guessing']):.1f} "
        f"| {spread(ratios, '.2f')} | {kept:.0f} of {tried:.0f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="the folder of nibble")
    parser.add_argument("model", type=Path, help="anything that `nibble serve` takes")
    parser.add_argument("--out", type=Path, default=Path("results"), help="for logs and figures")
    parser.add_argument("--only", nargs="+", choices=list(TASKS), default=list(TASKS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--extra", default="", help="more flags for both servers")
    arguments = parser.parse_args()
    binary, out = arguments.build.resolve() / "nibble", arguments.out / "speculation"
    if not binary.is_file():
        parser.error(f"{binary} is not a file")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    out.mkdir(parents=True, exist_ok=True)
    flags = ["--device=cpu", *shlex.split(arguments.extra)]
    with (
        serve(binary, arguments.model, [*flags, "--no-speculation"], out / "plain.log") as plain,
        serve(binary, arguments.model, flags, out / "guessing.log") as guessing,
    ):
        print(f"{arguments.model.name}; {plain.device}\n")
        print("| Task | Without, tokens/s | With | Ratio (range) | Guesses kept |")
        print("|---|---:|---:|---:|---:|")
        for task in arguments.only:
            print(measure(plain, guessing, task, arguments.rounds), flush=True)


if __name__ == "__main__":
    try:
        main()
    except BenchmarkError as error:
        sys.exit(str(error))
