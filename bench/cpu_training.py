"""Times LoRA training on a CPU: nibble on int4 weights beside PEFT in float32, on the same batches.

The two take each step in turn, since a machine's speed drifts, and each ratio is the median of the
steps' own. A step is forward, backward, clipping and AdamW. It needs torch, transformers and peft.
"""

import argparse
import json
import random
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Any

import peft
import torch
import transformers
from serving import BenchmarkError, spread

IGNORED = -1
LEARNING_RATE = 1e-3
LOSS_TOLERANCE = 0.2  # One model is quantized.
OPENINGS = ["Hello,", "Since Monday", "Once again", "Help please,", "Today", "Sorry, but"]
TROUBLES = {
    "my card was charged twice for one order": "AMBER",
    "the invoice shows a price that I never agreed to": "AMBER",
    "the parcel has still not arrived at my house": "COBALT",
    "the courier left my box at the wrong address": "COBALT",
    "the app closes as soon as I open the settings": "JADE",
    "the page shows an error when I upload a photo": "JADE",
    "I cannot sign in with my usual password": "ONYX",
    "someone has changed the email of my account": "ONYX",
}
CLOSINGS = ["Can you help?", "What can I do?", "Please look into it.", "It is urgent."]
SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
LOADS = {
    "short": "4 one-line requests, each answered with a word",
    "system": "The same behind a system prompt",
    "long": "1 answer of 512 tokens, all learned",
}


@dataclass(frozen=True)
class Example:
    tokens: list[int]
    labels: list[int]  # The token that should follow each, or IGNORED.


def turn(role: str, text: str) -> str:
    return f"<|im_start|>{role}\n{text}<|im_end|>\n"


def batches(load: str, tokenizer: Any) -> Iterator[list[Example]]:
    """In ChatML, with the loss on the answer and the end of its turn."""
    chooser = random.Random(1)

    def sentence(trouble: str) -> str:
        return f"{chooser.choice(OPENINGS)} {trouble}. {chooser.choice(CLOSINGS)}"

    def example(trouble: str) -> Example:
        system = turn("system", SYSTEM) if load == "system" else ""
        prompt = tokenizer.encode(
            f"{system}{turn('user', sentence(trouble))}<|im_start|>assistant\n"
        )
        answer = tokenizer.encode(TROUBLES[trouble])
        if load == "long":
            text = " ".join(map(sentence, chooser.choices(list(TROUBLES), k=64)))
            answer = tokenizer.encode(text)[:511]
        answer += tokenizer.encode("<|im_end|>")
        return Example(prompt + answer, [IGNORED] * (len(prompt) - 1) + answer + [IGNORED])

    while True:
        yield list(map(example, chooser.sample(list(TROUBLES), 1 if load == "long" else 4)))


class Nibble:
    def __init__(self, process: subprocess.Popen[str]) -> None:
        self.process = process

    def step(self, batch: list[Example]) -> dict[str, Any]:
        assert self.process.stdin and self.process.stdout
        request = {"sequences": list(map(asdict, batch))}
        print(json.dumps(request), file=self.process.stdin, flush=True)
        if not (line := self.process.stdout.readline()):
            raise BenchmarkError("bench_cpu_training has ended")
        return dict(json.loads(line))


class Peft:
    def __init__(self, model: Path, rank: int) -> None:
        models: Any = transformers.AutoModelForCausalLM
        config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
        self.model = peft.get_peft_model(models.from_pretrained(model, dtype=torch.float32), config)
        self.parameters = [tensor for tensor in self.model.parameters() if tensor.requires_grad]
        self.optimizer = torch.optim.AdamW(
            self.parameters, LEARNING_RATE, weight_decay=0, fused=True
        )

    def step(self, batch: list[Example]) -> dict[str, Any]:
        """Padding follows a sequence's last token, so the causal mask is all that it needs."""
        length = max(len(example.tokens) for example in batch)
        tokens = torch.tensor([e.tokens + [0] * (length - len(e.tokens)) for e in batch])
        labels = torch.tensor([e.labels + [IGNORED] * (length - len(e.labels)) for e in batch])
        start = time.perf_counter()
        logits = self.model(input_ids=tokens, use_cache=False).logits.flatten(0, 1)
        loss = torch.nn.functional.cross_entropy(logits, labels.flatten(), ignore_index=IGNORED)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.parameters, 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return {"seconds": time.perf_counter() - start, "loss": loss.item()}


def measure(load: str, nibble: Nibble, arguments: argparse.Namespace) -> None:
    """The first step, in which both touch their memory, is not counted."""
    peer = Peft(arguments.model, arguments.rank)
    source = batches(load, transformers.AutoTokenizer.from_pretrained(arguments.model))
    print(f"\n{LOADS[load]}")
    rates = []
    for number in range(arguments.steps + 1):
        batch = next(source)
        tokens = sum(len(example.tokens) for example in batch)
        ours, theirs = nibble.step(batch), peer.step(batch)
        if number == 0 and not abs(ours["loss"] / theirs["loss"] - 1) < LOSS_TOLERANCE:
            raise BenchmarkError(f"the first losses differ: {ours['loss']} and {theirs['loss']}")
        rates.append((tokens / ours["seconds"], tokens / theirs["seconds"]))
        print(
            f"step {number}: {tokens} tokens in {ours['rows']} rows;"
            f" nibble {ours['seconds']:.2f} s, longest slice {ours['longest_slice']:.3f} s,"
            f" loss {ours['loss']:.3f}; PEFT {theirs['seconds']:.2f} s, loss {theirs['loss']:.3f}",
            flush=True,
        )
    del rates[0]
    print(
        f"tokens/s: nibble {median(ours for ours, _ in rates):.1f},"
        f" PEFT {median(theirs for _, theirs in rates):.1f},"
        f" ratio {spread([ours / theirs for ours, theirs in rates], '.2f')}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="the folder that holds bench_cpu_training")
    parser.add_argument("model", type=Path, help="the folder of a SmolLM2-Instruct model")
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--steps", type=int, default=7)
    parser.add_argument("--only", nargs="+", choices=LOADS, default=list(LOADS))
    arguments = parser.parse_args()
    program = arguments.build.resolve() / "bench_cpu_training"
    if not program.is_file() or not arguments.model.is_dir():
        parser.error(f"it needs the program {program} and the folder {arguments.model}")
    if min(arguments.rank, arguments.threads, arguments.steps) < 1:
        parser.error("--rank, --threads and --steps must be at least 1")
    torch.set_num_threads(arguments.threads)
    print(", ".join(f"{name} {version(name)}" for name in ["torch", "transformers", "peft"]))
    command = list(map(str, [program, arguments.model, arguments.rank, arguments.threads]))
    for load in arguments.only:
        pipe = subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process:
            measure(load, Nibble(process), arguments)


if __name__ == "__main__":
    try:
        main()
    except BenchmarkError as error:
        sys.exit(str(error))
