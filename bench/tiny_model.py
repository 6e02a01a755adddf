"""Writes a seeded Llama of two million parameters, with the standard library alone.

It is just large enough that the engine, and not a client in Python, is what a load wears out.
"""

import json
import math
import random
import shutil
import struct
from pathlib import Path

HIDDEN = 256
MLP = 1024
LAYERS = 2
VOCAB = 257
# Its tokenizer, in which each byte is a token, and its chat template.
TEXT_FILES_FROM = Path(__file__).resolve().parents[1] / "tests/e2e/quantized_v1"


def tensor_shapes() -> dict[str, list[int]]:
    layer = {f"self_attn.{name}_proj": [HIDDEN, HIDDEN] for name in "qkvo"}
    layer |= {f"mlp.{name}_proj": [MLP, HIDDEN] for name in ("gate", "up")}
    layer |= {"mlp.down_proj": [HIDDEN, MLP]}
    layer |= {f"{name}_layernorm": [HIDDEN] for name in ("input", "post_attention")}
    shapes = {f"layers.{i}.{name}": shape for i in range(LAYERS) for name, shape in layer.items()}
    shapes |= {"embed_tokens": [VOCAB, HIDDEN], "norm": [HIDDEN]}
    return {f"model.{name}.weight": shape for name, shape in shapes.items()}


def random_bf16(chance: random.Random, shape: list[int]) -> bytes:
    """Gains of one, or weights of either sign from 1/32 to 1/8."""
    count = math.prod(shape)
    if len(shape) == 1:
        return b"\x80\x3f" * count
    data = bytearray(chance.randbytes(2 * count))
    data[1::2] = data[1::2].translate(b"\x3d\xbd" * 128)
    return bytes(data)


def write_tiny_model(folder: Path, seed: int) -> Path:
    shutil.copytree(TEXT_FILES_FROM, folder)
    config = {
        "model_type": "llama",
        "hidden_size": HIDDEN,
        "intermediate_size": MLP,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 4,
        "max_position_embeddings": 256,
        "tie_word_embeddings": True,
        "vocab_size": VOCAB,
    }
    (folder / "config.json").write_text(json.dumps(config))
    chance = random.Random(seed)
    header, data = {}, b""
    for name, shape in tensor_shapes().items():
        begin = len(data)
        data += random_bf16(chance, shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [begin, len(data)]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)
    return folder
