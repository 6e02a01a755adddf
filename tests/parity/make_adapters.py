"""Writes what PEFT computes in float32 with seeded adapters on the seeded models.

    make_adapters.py [NAME...]        expected/adapters/NAME.json and NAME.safetensors

The first holds two adapters as recipes with their log-probabilities, and sequences to train the
first adapter on. The second holds the gradients of their summed loss, under the names of the
adapter's tensors. Needs peft, and what make_expected.py needs.
"""

import argparse
import copy
import json
import math
import tempfile
from pathlib import Path
from typing import Any

import torch
from make_expected import HERE, load_reference, score, seeded_files, write_json, write_seeded
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from seeded_models import Json, fill, float_recipe
from transformers import AutoModelForCausalLM

FIRST_SEED = 5000
EFFECT = 0.3  # An adapter's output, against its layer's.
# Past every window, and around the kernels' tiles.
LENGTHS = [137, 1, 70, 33]
IGNORED = -1
# A label leads or trails the other logits by this much, so that rounding cannot change the count.
MARGIN = 1.0


def everywhere(rank: int, **more: Any) -> Json:
    return {"target_modules": "all-linear", "r": rank, "lora_alpha": 2 * rank} | more


MIXED_RANKS = everywhere(
    3,
    rank_pattern={"k_proj": 20, r"layers\.1\.mlp\.(up|down)_proj": 1, "v_proj": 8},
    alpha_pattern={"o_proj": 1.5, "^model.layers.0.mlp.gate_proj": 16},
)
# The first and the last site have no adapter.
SOME_MODULES = {"target_modules": ["v_proj", "o_proj", "up_proj"], "r": 8, "lora_alpha": 8}
LAST_LAYER = everywhere(5, layers_to_transform=[1], target_modules=["q_proj", "down_proj"])

# By model: how it is quantized, and the adapter that is trained.
CASES = {
    "smollm2": ("int8", everywhere(16)),
    "llama2_odd_widths": ("int4", everywhere(3, use_rslora=True)),
    "qwen2": ("int8", MIXED_RANKS),
    "qwen3": ("int4", everywhere(4)),
    "phi3_short": ("none", everywhere(8)),
    "phi4_mini": ("int4", everywhere(2, rank_pattern={"0.self_attn.qkv_proj": 17})),
    "gemma3": ("int4", everywhere(4)),
    "gemma3_wrapped": ("none", everywhere(2, exclude_modules=["0.mlp.up_proj"])),
    "llama3_packed_zero_points": ("none", everywhere(4)),
    "qwen3_packed_awq": ("none", SOME_MODULES),
    "mistral_packed_act_order": ("none", everywhere(4)),
    "llama_packed_gguf_k": ("none", everywhere(2)),
    "gemma3_packed_gguf": ("none", LAST_LAYER),
}
# The one that is served beside it.
OTHER = {
    "target_modules": r".*layers\.\d+\.(self_attn\.(qkv|k|o)|mlp\.gate\w*)_proj",
    "r": 24,
    "lora_alpha": 6,
    "use_rslora": True,
}


def load_dequantized(name: str, quantization: str, expected: Json) -> Any:
    """The model of the seeded tests, with plain linear layers that PEFT can wrap."""
    seeded, _, tensors = seeded_files(name)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        write_seeded(Path(folder), seeded.config, tensors)
        model = load_reference(Path(folder), quantization)
        if hasattr(model.config, "quantization_config"):
            score(model, [0, 1])  # The first call unpacks the weights.
            config, weights = copy.deepcopy(model.config), model.state_dict()
            del config.quantization_config
            model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
            model.load_state_dict({key: weights[key] for key in model.state_dict()})
        logprobs = score(model.eval(), expected["tokens"])
    torch.testing.assert_close(logprobs, expected[quantization]["logprobs"], atol=1e-3, rtol=0)
    return model


def adapter_recipes(model: Any, shapes: dict[str, list[int]], dtype: str) -> list[Json]:
    scales = [module.scaling["default"] for module in model.modules() if hasattr(module, "lora_A")]
    gains = {"lora_A": 1, "lora_B": EFFECT / max(scales)}
    return [
        float_recipe(name, dtype, shape, 0, gains[name.split(".")[-2]] * math.sqrt(3 / shape[1]))
        for name, shape in shapes.items()
    ]


def attach_adapter(base: Any, settings: Json, dtype: str) -> tuple[Any, Json]:
    """PEFT names the files' contents, and reads them back once they have been filled."""
    with tempfile.TemporaryDirectory() as folder:
        fresh = get_peft_model(copy.deepcopy(base), LoraConfig(task_type="CAUSAL_LM", **settings))
        fresh.save_pretrained(folder, save_embedding_layers=False)
        weights = Path(folder) / "adapter_model.safetensors"
        shapes = {name: list(tensor.shape) for name, tensor in load_file(weights).items()}
        recipes = adapter_recipes(fresh, shapes, dtype)
        seeds = enumerate(recipes, FIRST_SEED)
        save_file({recipe["name"]: fill(recipe, seed) for seed, recipe in seeds}, weights)
        model = PeftModel.from_pretrained(copy.deepcopy(base), folder, is_trainable=True)
        config = json.loads((Path(folder) / "adapter_config.json").read_text())
    config["base_model_name_or_path"] = None
    if isinstance(config["target_modules"], list):
        config["target_modules"].sort()
    return model.eval(), {"config": config, "recipes": recipes, "first_seed": FIRST_SEED}


def choose_label(position: int, logits: torch.Tensor, token: int) -> int:
    best = logits.topk(2)
    if position % 2 == 0 and best.values[0] - best.values[1] > MARGIN:
        return int(best.indices[0])
    return token if position % 7 != 5 and best.values[0] - logits[token] > MARGIN else IGNORED


def train_on(model: Any, text: list[int], begin: int, length: int) -> Json:
    """Adds to the gradients. The first quarter stands for a prompt, which has no labels."""
    # What follows a sequence changes only LongRoPE, which then chooses as the tests' server does.
    logits = model(torch.tensor([(text * 2)[begin : begin + max(LENGTHS)]])).logits[0, :length]
    labels = [
        choose_label(i, logits[i], text[begin + i + 1]) if i >= length // 4 else IGNORED
        for i in range(length)
    ]
    wanted = torch.tensor(labels)
    loss: Any = torch.nn.functional.cross_entropy(
        logits, wanted, ignore_index=IGNORED, reduction="sum"
    )
    loss.backward()
    return {
        "tokens": text[begin : begin + length],
        "labels": labels,
        "loss": round(loss.item(), 5),
        "num_correct": int((logits.argmax(-1) == wanted).sum()),
    }


def gradients_of(model: Any) -> dict[str, torch.Tensor]:
    """In fp16, whose rounding is a fifth of the least error that the tests allow."""
    return {
        name.replace(".default", ""): parameter.grad.half()
        for name, parameter in model.named_parameters()
        if parameter.grad is not None
    }


def make_case(name: str) -> None:
    quantization, settings = CASES[name]
    expected = json.loads((HERE / "expected" / "seeded" / f"{name}.json").read_text())
    text = expected["tokens"]
    base = load_dequantized(name, quantization, expected)
    trained, trained_files = attach_adapter(base, settings, "F32")
    other, other_files = attach_adapter(base, OTHER, "BF16")
    with torch.no_grad():
        content: Json = {
            "trained": trained_files | {"logprobs": score(trained, text)},
            "other": other_files | {"logprobs": score(other, text)},
        }
    content["sequences"] = [
        train_on(trained, text, sum(LENGTHS[:i]), length) for i, length in enumerate(LENGTHS)
    ]
    path = HERE / "expected" / "adapters" / f"{name}.json"
    write_json(path, content)
    save_file(gradients_of(trained), path.with_suffix(".safetensors"))


def main() -> None:
    parser = argparse.ArgumentParser(description="Writes the expected outputs of adapters.")
    parser.add_argument("names", nargs="*", default=list(CASES))
    for name in parser.parse_args().names:
        make_case(name)


if __name__ == "__main__":
    main()
