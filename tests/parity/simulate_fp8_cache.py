"""What e4m3 keys and values cost a model, simulated in transformers in float32.

A model folder is scored on the tokens of its expected.json, or else on text.txt. Without folders,
the seeded models are scored.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from make_expected import HERE, all_logprobs, load_reference, tokenize_text, write_model
from seeded_models import fill
from transformers import DynamicCache


def rounded(states: torch.Tensor) -> torch.Tensor:
    return states.clamp(-448, 448).to(torch.float8_e4m3fn).float()


def fp8_logprobs(model: Any, tokens: list[int]) -> torch.Tensor:
    cache: Any = DynamicCache()
    update = cache.update
    cache.update = lambda k, v, *args, **kwargs: update(rounded(k), rounded(v), *args, **kwargs)
    logits = model(torch.tensor([tokens]), cache=cache).logits[0]
    return torch.log_softmax(logits, dim=-1)


def report(name: str, folder: Path, tokens: list[int]) -> None:
    model = load_reference(folder, "none")
    rows = [all_logprobs(model, tokens)[:-1], fp8_logprobs(model, tokens)[:-1]]
    exact, fp8 = (each[range(len(tokens) - 1), tokens[1:]] for each in rows)
    error = (fp8 - exact).abs()
    same = (rows[0].argmax(-1) == rows[1].argmax(-1)).float().mean()
    print(
        f"{name}, {len(tokens)} tokens: mean error {error.mean():.4f}, largest {error.max():.3f}, "
        f"perplexity {(-exact.mean()).exp():.2f} -> {(-fp8.mean()).exp():.2f}, "
        f"same likeliest token {same:.1%}"
    )


def report_seeded() -> None:
    for path in sorted((HERE / "expected" / "seeded").glob("*.json")):
        if "packed" in path.stem:
            continue
        expected = json.loads(path.read_text())
        tensors = {each["name"]: fill(each, seed) for seed, each in enumerate(expected["recipes"])}
        with tempfile.TemporaryDirectory() as folder:
            write_model(Path(folder), expected["config"], tensors)
            report(path.stem, Path(folder), expected["tokens"])


def main() -> None:
    parser = argparse.ArgumentParser(description="Simulates an fp8 KV cache in transformers.")
    parser.add_argument("models", type=Path, nargs="*")
    folders = parser.parse_args().models
    torch.set_grad_enabled(False)
    for folder in folders:
        expected = folder / "expected.json"
        known = json.loads(expected.read_text())["tokens"] if expected.exists() else None
        report(str(folder), folder, known or tokenize_text(folder))
    if not folders:
        report_seeded()


if __name__ == "__main__":
    main()
