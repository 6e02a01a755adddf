"""Writes the model of make_checkpoint.py as a GGUF file, with seeded random weights, for timing.

Each tensor has the type that `llama-quantize` gives it in a Q4_0 or Q4_K_M file of this shape. The
blocks are drawn directly, not quantized from anything, so the weights are not the checkpoint's.
"""

import argparse
import math
import os
import struct
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import make_checkpoint as shape
import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Value = int | float | str | list[str] | list[int]

ALIGNMENT = 32
ROPE_BASE = 500000.0
# A type's number, and the weights and bytes of its blocks.
TYPES = {"F32": (0, 1, 4), "Q4_0": (2, 32, 18), "Q4_K": (12, 256, 144), "Q6_K": (14, 256, 210)}
FILE_TYPES = {"Q4_0": 2, "Q4_K_M": 15}
NAMES = {
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


@dataclass
class Tensor:
    name: str
    type: str
    extents: tuple[int, ...]  # The fastest first.
    deviation: float = 0

    def size(self) -> int:
        _, block_weights, block_bytes = TYPES[self.type]
        return math.prod(self.extents) // block_weights * block_bytes


def linear_type(mix: str, name: str, layer: int, num_layers: int) -> str:
    if mix == "Q4_0":
        return "Q4_0"
    eighth = num_layers // 8
    is_favoured = layer < eighth or layer >= 7 * num_layers // 8 or (layer - eighth) % 3 == 2
    return "Q6_K" if is_favoured and name in ("attn_v", "ffn_down") else "Q4_K"


def list_tensors(mix: str, num_layers: int) -> list[Tensor]:
    table = (shape.HIDDEN, shape.VOCAB)
    tensors = [
        Tensor("rope_freqs", "F32", (shape.HEAD_DIM // 2,)),
        Tensor("token_embd", mix.removesuffix("_M"), table, 1),
        Tensor("output_norm", "F32", (shape.HIDDEN,)),
        Tensor("output", "Q6_K", table, shape.LOGIT_GAIN / math.sqrt(shape.HIDDEN)),
    ]
    for layer in range(num_layers):
        for name in ("attn_norm", "ffn_norm"):
            tensors.append(Tensor(f"blk.{layer}.{name}", "F32", (shape.HIDDEN,)))
        for linear, (rows, cols, gain) in shape.LINEARS.items():
            name = NAMES[linear]
            kind = linear_type(mix, name, layer, num_layers)
            tensors.append(Tensor(f"blk.{layer}.{name}", kind, (cols, rows), gain / cols**0.5))
    return tensors


def rope_factors() -> NDArray[np.float32]:
    """Llama 3's scaling, as a divisor for each frequency."""
    turns = 8192 * ROPE_BASE ** -np.arange(0, 1, 2 / shape.HEAD_DIM) / (2 * math.pi)
    kept = np.clip((turns - 1) / 3, 0, 1)
    return np.asarray(1 / (kept + (1 - kept) / 8), np.float32)


def draw_blocks(tensor: Tensor, random: np.random.Generator) -> Bytes:
    """Random bytes, but for the factors that set the weights' size."""
    words = random.bit_generator.random_raw(tensor.size() // 8)
    blocks = words.view(np.uint8).reshape(-1, TYPES[tensor.type][2])
    halves = blocks.view(np.uint16)

    def vary(field: int, factor: float, signed: bool) -> None:
        # Keeps a few of the random bits.
        bits = int(np.float16(factor).view(np.uint16))
        noise = (0x3F if bits > 0x400 else 0x3) | (0x8000 if signed else 0)
        halves[:, field] = (halves[:, field] & noise) | (bits & ~noise)

    step = tensor.deviation / shape.LEVEL_DEVIATION
    if tensor.type == "Q4_0":
        vary(0, step, signed=True)
    elif tensor.type == "Q4_K":
        blocks[:, 4:12] = (blocks[:, 4:12] & 0x0F) | 0xA0  # Every 6-bit step is from 32 to 47.
        vary(0, step / 39.5, signed=False)
        factors = blocks.view(np.float16)
        factors[:, 1] = factors[:, 0] * 7.5  # Centres the levels.
    else:
        # Levels are four times as wide, and the steps are any signed byte.
        vary(104, step / 4 / 74, signed=True)
    return blocks


def draw(tensor: Tensor, random: np.random.Generator) -> Bytes:
    if tensor.name == "rope_freqs":
        return rope_factors().view(np.uint8)
    if tensor.type == "F32":
        return random.uniform(0.8, 1.2, tensor.extents).astype(np.float32).view(np.uint8)
    rows = draw_blocks(tensor, random).reshape(tensor.extents[1], -1)
    if tensor.name == "output":  # As in the checkpoint, greedy decoding picks only words.
        rows[: shape.NUM_BYTE_TOKENS] = 0
        rows[shape.NUM_ORDINARY_TOKENS :] = 0
    return rows


def make_metadata(mix: str, num_layers: int) -> dict[str, Value]:
    tokens, merges = shape.make_vocabulary()
    special = shape.SPECIAL_TOKENS
    return {
        "general.architecture": "llama",
        "general.file_type": FILE_TYPES[mix],
        "general.quantization_version": 2,
        "llama.block_count": num_layers,
        "llama.context_length": shape.POSITIONS,
        "llama.embedding_length": shape.HIDDEN,
        "llama.feed_forward_length": shape.MLP,
        "llama.attention.head_count": shape.HEADS,
        "llama.attention.head_count_kv": shape.KV_HEADS,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
        "llama.rope.dimension_count": shape.HEAD_DIM,
        "llama.rope.freq_base": ROPE_BASE,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens + special,
        "tokenizer.ggml.token_type": [1] * len(tokens) + [3] * len(special),
        "tokenizer.ggml.merges": [" ".join(pair) for pair in merges],
        "tokenizer.ggml.bos_token_id": len(tokens) + special.index(shape.BEGIN),
        "tokenizer.ggml.eos_token_id": len(tokens) + special.index(shape.END),
        "tokenizer.chat_template": shape.CHAT_TEMPLATE,
    }


def encode_string(text: str) -> bytes:
    return struct.pack("<Q", len(text.encode())) + text.encode()


def encode_value(value: Value) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", 8) + encode_string(value)
    if isinstance(value, int):
        return struct.pack("<II", 4, value)
    if isinstance(value, float):
        return struct.pack("<If", 6, value)
    items = (encode_string(i) if isinstance(i, str) else struct.pack("<i", i) for i in value)
    item_type = 8 if isinstance(value[0], str) else 5
    return struct.pack("<IIQ", 9, item_type, len(value)) + b"".join(items)


def write_file(path: Path, metadata: dict[str, Value], tensors: list[Tensor], seed: int) -> None:
    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(metadata))
    header += b"".join(encode_string(key) + encode_value(metadata[key]) for key in metadata)
    offsets = [0]
    for tensor in tensors:  # Every size here is a multiple of the alignment.
        axes = len(tensor.extents)
        fields = (axes, *tensor.extents, TYPES[tensor.type][0], offsets[-1])
        header += encode_string(f"{tensor.name}.weight") + struct.pack(f"<I{axes}QIQ", *fields)
        offsets.append(offsets[-1] + tensor.size())
    header += bytes(-len(header) % ALIGNMENT)
    path.write_bytes(header)

    def write_tensor(index: int) -> None:
        with path.open("r+b") as file:
            file.seek(len(header) + offsets[index])
            file.write(draw(tensors[index], np.random.default_rng([seed, index])).data)

    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        list(pool.map(write_tensor, range(len(tensors))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--type", default="Q4_K_M", choices=FILE_TYPES)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--layers", type=int, default=32)
    args = parser.parse_args()
    if args.layers < 1:
        parser.error("--layers must be at least 1")

    args.file.parent.mkdir(parents=True, exist_ok=True)
    tensors = list_tensors(args.type, args.layers)
    write_file(args.file, make_metadata(args.type, args.layers), tensors, args.seed)


if __name__ == "__main__":
    main()
