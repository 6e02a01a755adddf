"""Seeded models as GGUF files. The `gguf` package writes their headers and decodes their blocks.

A quantized matrix is hashed bytes, but for the fp16 fields of its blocks, which are made to fit.
"""

import math
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from seeded_models import VOCAB_SIZE, Json, SeededModel, fill, hashes, make_recipes, model

# Where a block's fp16 fields lie, and the ratios between them that center its weights on zero.
FIELDS = {
    "Q4_0": {0: 1.0},
    "Q4_1": {0: 1.0, 2: -7.5},
    "Q5_0": {0: 1.0},
    "Q5_1": {0: 1.0, 2: -15.5},
    "Q8_0": {0: 1.0},
    "Q4_K": {0: 1.0, 2: 7.5},
    "Q5_K": {0: 1.0, 2: 15.5},
    "Q6_K": {208: 1.0},
}


@dataclass(frozen=True)
class SeededGguf:
    model: SeededModel
    architecture: gguf.MODEL_ARCH
    types: dict[str, str]  # A matrix has the type of the first key that is part of its name.


GGUF_MODELS = {
    # As in a Q4_K_M file, values have more bits than queries and keys in some layers only.
    "llama_packed_gguf_k": SeededGguf(
        model("llama", (256, 512), (2, 1, 128), "none", rms_norm_eps=1e-5, rope_theta=5e5),
        gguf.MODEL_ARCH.LLAMA,
        {
            "0.attn_v": "Q6_K",
            "0.ffn_down": "Q6_K",
            "attn_output": "Q5_K",
            "output": "Q6_K",
            "": "Q4_K",
        },
    ),
    "gemma3_packed_gguf": SeededGguf(
        model(
            "gemma3_text",
            (160, 224),
            (2, 1, 256),
            "none",
            rms_norm_eps=1e-6,
            rope_theta=1e6,
            sliding_window=40,
        ),
        gguf.MODEL_ARCH.GEMMA3,
        {"0.ffn_down": "Q4_1", "1.ffn_down": "Q5_1", "1.attn": "Q5_0", "embd": "Q8_0", "": "Q4_0"},
    ),
}


def fill_blocks(recipe: Json, seed: int) -> Any:
    blocks = hashes(seed, math.prod(recipe["shape"])).astype(np.uint8).reshape(recipe["shape"])
    for field in recipe["fields"]:
        values = fill(field | {"dtype": "F16", "shape": [len(blocks), 1]}, seed).numpy()
        blocks[:, field["offset"] : field["offset"] + 2] = values.view(np.uint8)
    return blocks


def block_recipe(name: str, kind: Any, count: int, scale: float) -> Json:
    block_weights, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    fields = [
        {"offset": offset, "center": center, "spread": center / 4}
        for offset, ratio in FIELDS[kind.name].items()
        for center in [float(f"{ratio * scale:.3g}")]
    ]
    shape = [count // block_weights, block_bytes]
    return {"name": name, "dtype": kind.name, "shape": shape, "fields": fields}


def fitted_block_recipe(name: str, kind: Any, plain: Json) -> Json:
    """Its weights have the variance of the plain recipe's."""
    count = math.prod(plain["shape"])
    deviation = gguf.dequantize(fill_blocks(block_recipe(name, kind, count, 1), 0), kind).std()
    return block_recipe(name, kind, count, plain["spread"] / math.sqrt(3) / float(deviation))


def as_transformers_holds(seeded: SeededGguf, name: str, weights: Any) -> torch.Tensor:
    if seeded.architecture == gguf.MODEL_ARCH.GEMMA3 and weights.ndim == 1:
        weights = weights - 1
    if seeded.architecture == gguf.MODEL_ARCH.LLAMA and ("q_proj" in name or "k_proj" in name):
        pairs = weights.reshape(-1, seeded.model.config["head_dim"] // 2, 2, weights.shape[1])
        weights = pairs.swapaxes(1, 2).reshape(weights.shape)
    return torch.from_numpy(weights.copy())


def add_metadata(writer: gguf.GGUFWriter, config: Json) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(VOCAB_SIZE)
    if "sliding_window" in config:
        writer.add_sliding_window(config["sliding_window"])


def write_header(seeded: SeededGguf, stored: dict[str, tuple[Any, Any]]) -> bytes:
    """All that precedes the first tensor's data."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.gguf"
        writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[seeded.architecture])
        add_metadata(writer, seeded.model.config)
        for name, (data, kind) in stored.items():
            writer.add_tensor(name, data, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path.read_bytes()[: gguf.GGUFReader(path).data_offset]


def make_gguf(seeded: SeededGguf) -> tuple[bytes, list[Json], dict[str, torch.Tensor]]:
    """The file's header, the recipes of what follows it, and the weights for transformers."""
    names = gguf.get_tensor_name_map(seeded.architecture, seeded.model.config["num_hidden_layers"])
    recipes, stored, tensors = [], {}, {}
    for seed, plain in enumerate(make_recipes(seeded.model)):
        name = str(names.get_name(plain["name"], (".weight",)))
        if len(plain["shape"]) == 1:
            kind = gguf.GGMLQuantizationType.F32
            offset = seeded.architecture == gguf.MODEL_ARCH.GEMMA3
            recipe = plain | {"name": name, "dtype": "F32", "center": plain["center"] + offset}
            data = fill(recipe, seed).numpy()
        else:
            part = next(part for part in seeded.types if part in name)
            kind = gguf.GGMLQuantizationType[seeded.types[part]]
            recipe = fitted_block_recipe(name, kind, plain)
            data = fill_blocks(recipe, seed).reshape(plain["shape"][0], -1)
        recipes.append(recipe)
        stored[name] = data, kind
        weights = gguf.dequantize(data, kind)
        tensors[plain["name"]] = as_transformers_holds(seeded, plain["name"], weights)
    return write_header(seeded, stored), recipes, tensors
