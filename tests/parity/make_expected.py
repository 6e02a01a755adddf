"""Writes what transformers computes in float32, for the tests of this folder to compare with.

    make_expected.py seeded [NAME...]        expected/seeded/*.json
    make_expected.py real MODEL OUT.json     a real model's log-probabilities of text.txt
    make_expected.py cut MODEL FOLDER        its first layers as a small model, with expected.json

Needs torch, transformers and, for `seeded`, compressed-tensors, gguf and what packers.py names.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from packers import unpack
from safetensors.torch import load_file, save_file
from seeded_gguf import GGUF_MODELS, make_gguf
from seeded_models import MODELS, VOCAB_SIZE, Json, SeededModel, fill, hashes, make_recipes
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForCausalLM

HERE = Path(__file__).parent
GROUP_SIZE = 32
SEEDED_TEXT_LENGTH = 320
GREEDY_PROMPT_LENGTH = 90
GREEDY_STEPS = 48
CUT_VOCAB_SIZE = 1000


def round_trip(weights: torch.Tensor, bits: int) -> torch.Tensor:
    """What engine/checkpoint/quantize.cc makes of a matrix, bit for bit."""
    if weights.shape[1] % GROUP_SIZE:
        return weights
    groups = weights.reshape(-1, GROUP_SIZE)
    low = groups.amin(1, keepdim=True).clamp(max=0)
    high = groups.amax(1, keepdim=True).clamp(min=0)
    scale = ((high - low) / 15 if bits == 4 else torch.maximum(high, -low) / 127).half().float()
    inverse = torch.where(scale > 0, 1 / scale, 0)
    steps = (groups * inverse).round()
    if bits == 4:
        zero = (-low * inverse).round().clamp(max=15)
        steps = (steps + zero).clamp(0, 15) - zero
    else:
        steps = steps.clamp(-127, 127)
    return (steps * scale).reshape(weights.shape)


def load_reference(folder: Path, quantization: str) -> Any:
    config = AutoConfig.from_pretrained(folder)
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        folder,
        config=config,
        dtype=torch.float32,
        attn_implementation="eager",
        output_loading_info=True,
    )
    model, report = loaded
    if report["missing_keys"]:  # transformers would fill them at random.
        raise ValueError(f"{folder} lacks {report['missing_keys']}")
    if quantization != "none":
        for name, parameter in model.named_parameters():
            if parameter.dim() == 2:
                bits = 4 if quantization == "int4" and "_proj" in name else 8
                parameter.copy_(round_trip(parameter, bits))
    return model


def all_logprobs(model: Any, tokens: list[int]) -> torch.Tensor:
    return torch.log_softmax(model(torch.tensor([tokens])).logits[0], dim=-1)


def score(model: Any, tokens: list[int]) -> list[float]:
    """The log-probability of each token but the first."""
    rows = all_logprobs(model, tokens)
    return [round(rows[i, token].item(), 4) for i, token in enumerate(tokens[1:])]


def continue_greedily(model: Any, prompt: list[int]) -> Json:
    """The likeliest tokens, and by how much each beat the next best."""
    tokens: list[int] = []
    margins = []
    for _ in range(GREEDY_STEPS):
        best = all_logprobs(model, prompt + tokens)[-1].topk(2)
        tokens.append(int(best.indices[0]))
        margins.append(round(float(best.values[0] - best.values[1]), 3))
    return {"prompt_length": len(prompt), "tokens": tokens, "margins": margins}


def write_json(path: Path, content: Json) -> None:
    members = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in content.items()]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("{\n" + ",\n".join(members) + "\n}\n")


def write_model(folder: Path, config: Json, tensors: dict[str, torch.Tensor]) -> None:
    write_json(folder / "config.json", config)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def write_seeded(folder: Path, config: Json, tensors: dict[str, torch.Tensor]) -> None:
    """transformers cannot run AWQ or GPTQ in float32, so it gets what their makers unpack."""
    settings = config.get("quantization_config", {})
    if settings.get("quant_method") in ("awq", "gptq"):
        config = {key: value for key, value in config.items() if key != "quantization_config"}
        for layer in [name.removesuffix("qweight") for name in tensors if "qweight" in name]:
            parts = [
                part for part in ("qweight", "qzeros", "scales", "g_idx") if layer + part in tensors
            ]
            state = {part: tensors.pop(layer + part) for part in parts}
            tensors[layer + "weight"] = unpack(settings, state)
    write_model(folder, config, tensors)


def seeded_files(name: str) -> tuple[SeededModel, Json, dict[str, torch.Tensor]]:
    """The model, what a test needs to write its files, and its tensors."""
    if name in GGUF_MODELS:
        header, recipes, tensors = make_gguf(GGUF_MODELS[name])
        return GGUF_MODELS[name].model, {"gguf_header": header.hex(), "recipes": recipes}, tensors
    recipes = make_recipes(MODELS[name])
    tensors = {recipe["name"]: fill(recipe, seed) for seed, recipe in enumerate(recipes)}
    return MODELS[name], {"recipes": recipes}, tensors


def make_seeded(names: list[str]) -> None:
    # No token comes twice, which lets a test steer generation along any part of the text.
    tokens = hashes(1000, VOCAB_SIZE).argsort()[:SEEDED_TEXT_LENGTH].tolist()
    for name in names:
        seeded, files, tensors = seeded_files(name)
        expected = {"config": seeded.config, **files, "tokens": tokens}
        with tempfile.TemporaryDirectory() as folder:
            write_seeded(Path(folder), seeded.config, tensors)
            for quantization in seeded.quantizations:
                model = load_reference(Path(folder), quantization)
                expected[quantization] = {
                    "logprobs": score(model, tokens),
                    "greedy": continue_greedily(model, tokens[:GREEDY_PROMPT_LENGTH]),
                }
        write_json(HERE / "expected" / "seeded" / f"{name}.json", expected)


def tokenize_text(model_folder: Path) -> list[int]:
    tokenizer = Tokenizer.from_file(str(model_folder / "tokenizer.json"))
    return list(tokenizer.encode((HERE / "text.txt").read_text()).ids)


def write_scores(model_folder: Path, tokens: list[int], path: Path) -> None:
    expected: Json = {"tokens": tokens}
    for quantization in ("none", "int8", "int4"):
        model = load_reference(model_folder, quantization)
        expected[quantization] = {"logprobs": score(model, tokens)}
    write_json(path, expected)


def make_cut(model_folder: Path, folder: Path, num_layers: int) -> None:
    tokens = tokenize_text(model_folder)
    used = sorted(set(tokens))
    kept = (used + sorted(set(range(CUT_VOCAB_SIZE)) - set(used)))[:CUT_VOCAB_SIZE]
    tensors = {}
    for name, tensor in load_file(model_folder / "model.safetensors").items():
        if name in ("model.embed_tokens.weight", "lm_head.weight"):
            tensors[name] = tensor[kept]
        elif not name.startswith("model.layers.") or int(name.split(".")[2]) < num_layers:
            tensors[name] = tensor
    config = json.loads((model_folder / "config.json").read_text())
    write_model(
        folder, config | {"num_hidden_layers": num_layers, "vocab_size": len(kept)}, tensors
    )
    write_scores(folder, [kept.index(token) for token in tokens], folder / "expected.json")


def main() -> None:
    parser = argparse.ArgumentParser(description="Writes the expected outputs of the parity tests.")
    modes = parser.add_subparsers(dest="mode", required=True)
    modes.add_parser("seeded").add_argument("names", nargs="*", default=[*MODELS, *GGUF_MODELS])
    real, cut = modes.add_parser("real"), modes.add_parser("cut")
    for mode in (real, cut):
        mode.add_argument("model", type=Path)
        mode.add_argument("out", type=Path)
    cut.add_argument("--layers", type=int, default=3)
    args = parser.parse_args()

    torch.set_grad_enabled(False)
    if args.mode == "seeded":
        make_seeded(args.names)
    elif args.mode == "real":
        write_scores(args.model, tokenize_text(args.model), args.out)
    else:
        make_cut(args.model, args.out, args.layers)


if __name__ == "__main__":
    main()
