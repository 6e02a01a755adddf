"""Writes a PEFT LoRA folder with seeded random weights on every linear layer, for timing.

The model is one whose layers are named as Llama's. Needs only the standard library.
"""

import argparse
import json
import random
import struct
from pathlib import Path
from typing import Any

# The high byte of a bf16 holds its sign and all but one bit of its exponent. This keeps the sign of
# a random byte and puts the size between 2^-9 and 2^-7, so an adapter nudges the model.
SMALL_HIGH_BYTES = bytes(byte & 0x80 | 0x3B for byte in range(256))


def linear_shapes(config: dict[str, Any]) -> dict[str, tuple[int, int]]:
    """Outputs and inputs."""
    hidden, mlp = config["hidden_size"], config["intermediate_size"]
    heads = config["num_attention_heads"]
    head_dim = config.get("head_dim") or hidden // heads
    kv_width = config.get("num_key_value_heads", heads) * head_dim
    return {
        "self_attn.q_proj": (heads * head_dim, hidden),
        "self_attn.k_proj": (kv_width, hidden),
        "self_attn.v_proj": (kv_width, hidden),
        "self_attn.o_proj": (hidden, heads * head_dim),
        "mlp.gate_proj": (mlp, hidden),
        "mlp.up_proj": (mlp, hidden),
        "mlp.down_proj": (hidden, mlp),
    }


def write_adapter(folder: Path, model: Path, rank: int, seed: int) -> None:
    config = json.loads((model / "config.json").read_text())
    shapes = linear_shapes(config)
    tensors = {}
    size = 0
    for layer in range(config["num_hidden_layers"]):
        for name, (rows, cols) in shapes.items():
            for factor, shape in (("A", (rank, cols)), ("B", (rows, rank))):
                start, size = size, size + 2 * shape[0] * shape[1]
                key = f"base_model.model.model.layers.{layer}.{name}.lora_{factor}.weight"
                tensors[key] = {"dtype": "BF16", "shape": shape, "data_offsets": (start, size)}
    header = json.dumps(tensors).encode()
    header += b" " * (-len(header) % 8)
    values = bytearray(random.Random(seed).randbytes(size))
    values[1::2] = values[1::2].translate(SMALL_HIGH_BYTES)

    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "adapter_model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.write(values)
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": rank,
        "lora_alpha": 2 * rank,
        "target_modules": [name.split(".")[1] for name in shapes],
    }
    (folder / "adapter_config.json").write_text(json.dumps(settings, indent=2) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="the model's folder")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.rank < 1:
        parser.error("--rank must be at least 1")
    write_adapter(args.folder, args.model, args.rank, args.seed)


if __name__ == "__main__":
    main()
