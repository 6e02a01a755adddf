"""Small models of every served architecture, and recipes for their weights.

A recipe says how to fill a tensor from a hash of its elements' indices. seeded_checkpoint.cc
follows the same recipes, so the weights themselves need not be stored.
"""

import copy
import math
import re
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

Json = dict[str, Any]

VOCAB_SIZE = 333
DTYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}

# With the usual initialization, attention is even and logits are flat, which hides faults. These
# gains give attention scores and logits a standard deviation of about 2.
QUERY_KEY_GAIN = 1.4
LOGIT_GAIN = 2.0
# Gemma's layers must outweigh its scaled embedding, or a tied head only repeats the last token.
OUTPUT_NORM_GAIN = 4.0

# How transformers names the modules of a multimodal model, and how the published files do.
PUBLISHED_NAMES = {
    "model.language_model.": "language_model.model.",
    "lm_head.": "language_model.lm_head.",
    "model.": "",
}


@dataclass(frozen=True)
class SeededModel:
    config: Json
    quantizations: tuple[str, ...]
    published_names: bool = False


def model(
    model_type: str, widths: tuple[int, int], heads: tuple[int, int, int], runs: str, **more: Any
) -> SeededModel:
    config = {
        "model_type": model_type,
        "vocab_size": VOCAB_SIZE,
        "hidden_size": widths[0],
        "intermediate_size": widths[1],
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
        "head_dim": heads[2],
        "num_hidden_layers": 2,
        "max_position_embeddings": 512,
        "torch_dtype": "bfloat16",
    }
    return SeededModel(config | more, tuple(runs.split()))


def compressed(bits: int, group_size: int | None, symmetric: bool) -> Json:
    weights = {
        "type": "int",
        "num_bits": bits,
        "strategy": "group" if group_size else "channel",
        "group_size": group_size,
        "symmetric": symmetric,
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head"],
    }


LLAMA3_SCALING = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}

LONGROPE_SCALING = {
    "type": "longrope",
    "short_factor": [1 + i / 64 for i in range(48)],
    "long_factor": [1 + i / 4 for i in range(48)],
}


def phi3(runs: str, original_context: int, **more: Any) -> SeededModel:
    return model(
        "phi3",
        (192, 224),
        (2, 1, 96),
        runs,
        rope_scaling=LONGROPE_SCALING,
        original_max_position_embeddings=original_context,
        pad_token_id=None,
        **more,
    )


def wrapped_gemma3(published_names: bool, **more: Any) -> SeededModel:
    """Has the heads of Gemma 3 27B, whose scores are not scaled by their size."""
    text = model(
        "gemma3_text",
        (128, 192),
        (4, 2, 128),
        "",
        query_pre_attn_scalar=168,
        sliding_window=70,
        tie_word_embeddings=False,
        **more,
    )
    vision = {
        "model_type": "siglip_vision_model",
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_attention_heads": 1,
        "num_hidden_layers": 1,
        "image_size": 4,
        "patch_size": 2,
        "vision_use_head": False,
    }
    config = {
        "model_type": "gemma3",
        "text_config": text.config,
        "vision_config": vision,
        "mm_tokens_per_image": 4,
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
    }
    return SeededModel(config, ("none",), published_names)


MODELS = {
    "llama3": model(
        "llama", (256, 384), (4, 1, 128), "none int4", rope_theta=5e5, rope_scaling=LLAMA3_SCALING
    ),
    "smollm2": model(
        "llama", (192, 352), (3, 1, 64), "none int8 int4", rope_theta=1e5, tie_word_embeddings=True
    ),
    # Widths that are no multiple of 32 are not quantized, so int4 gives a mix of formats.
    "llama2_odd_widths": model(
        "llama",
        (200, 136),
        (2, 2, 96),
        "none int4",
        rope_scaling={"type": "linear", "factor": 2.0},
        attention_bias=True,
        mlp_bias=True,
        hidden_act="gelu_pytorch_tanh",
        torch_dtype="float16",
    ),
    "mistral": model("mistral", (160, 224), (4, 2, 96), "none int4", sliding_window=72),
    "qwen2": model(
        "qwen2",
        (160, 288),
        (7, 1, 64),
        "none int8",
        rope_theta=1e6,
        use_sliding_window=True,
        sliding_window=40,
        max_window_layers=1,
        tie_word_embeddings=True,
    ),
    "qwen3": model(
        "qwen3",
        (128, 160),
        (2, 1, 256),
        "none int4",
        rope_parameters={"rope_type": "default", "rope_theta": 1e6},
        use_sliding_window=True,
        sliding_window=33,
        layer_types=["sliding_attention", "full_attention"],
        torch_dtype="float32",
    ),
    "qwen2_yarn": model(
        "qwen2",
        (128, 160),
        (2, 1, 64),
        "none",
        rope_scaling={"type": "yarn", "factor": 2.0, "original_max_position_embeddings": 256},
    ),
    # The tests serve 384 tokens, and give transformers from 90 to 320, so both choose alike.
    "phi3_short": phi3("none", 384, sliding_window=95),
    "phi3_long": phi3("int4", 64),
    "phi4_mini": model(
        "phi3",
        (384, 160),
        (3, 1, 128),
        "none int4",
        partial_rotary_factor=0.75,
        rope_scaling=LONGROPE_SCALING,
        original_max_position_embeddings=64,
        tie_word_embeddings=True,
        pad_token_id=None,
    ),
    "gemma3": model(
        "gemma3_text",
        (160, 224),
        (2, 1, 256),
        "none int4",
        sliding_window=40,
        sliding_window_pattern=2,
        rope_scaling={"rope_type": "linear", "factor": 8.0},
    ),
    "gemma3_wrapped": wrapped_gemma3(True, sliding_window_pattern=2, rope_local_base_freq=3000),
    "gemma3_wrapped_modules": wrapped_gemma3(
        False,
        layer_types=["full_attention", "sliding_attention"],
        rope_parameters={
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5e5},
            "sliding_attention": {"rope_type": "default", "rope_theta": 2e4},
        },
    ),
    "llama3_packed_zero_points": model(
        "llama",
        (256, 384),
        (4, 1, 128),
        "none",
        rope_theta=5e5,
        rope_scaling=LLAMA3_SCALING,
        quantization_config=compressed(4, 128, symmetric=False),
    ),
    "qwen3_packed_symmetric": model(
        "qwen3",
        (128, 256),
        (2, 1, 128),
        "none",
        tie_word_embeddings=True,
        torch_dtype="float16",
        quantization_config=compressed(4, 128, symmetric=True),
    ),
    "qwen2_packed_channels": model(
        "qwen2", (160, 224), (2, 2, 64), "none", quantization_config=compressed(8, None, False)
    ),
    "qwen3_packed_awq": model(
        "qwen3",
        (128, 256),
        (2, 1, 128),
        "none",
        torch_dtype="float16",
        quantization_config={"quant_method": "awq", "bits": 4, "group_size": 128},
    ),
    "qwen2_packed_gptq": model(
        "qwen2",
        (128, 192),
        (2, 1, 64),
        "none",
        torch_dtype="float16",
        quantization_config={"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": True},
    ),
    "mistral_packed_act_order": model(
        "mistral",
        (256, 384),
        (2, 1, 128),
        "none",
        sliding_window=None,
        torch_dtype="float16",
        quantization_config={
            "quant_method": "gptq",
            "bits": 4,
            "group_size": 128,
            "desc_act": True,
        },
    ),
}


def float_recipe(name: str, dtype: str, shape: list[int], center: float, spread: float) -> Json:
    """Uniform in center +- spread."""
    return {
        "name": name,
        "dtype": dtype,
        "shape": shape,
        "center": float(f"{center:.3g}"),
        "spread": float(f"{spread:.3g}"),
    }


def packed_recipes(layer: str, dtype: str, shape: list[int], limit: float, how: Json) -> list[Json]:
    """A word is (hash & mask) + base."""
    rows, cols = shape
    bits = how["num_bits"]
    groups = [rows, cols // (how["group_size"] or cols)]
    step = limit / 2 ** (bits - 1)
    levels = {"shape": [rows, cols * bits // 32], "mask": 0xFFFFFFFF, "base": 0}
    recipes = [
        {"name": f"{layer}.weight_packed", "dtype": "I32"} | levels,
        float_recipe(f"{layer}.weight_scale", dtype, groups, step, step / 3),
        {"name": f"{layer}.weight_shape", "dtype": "I64", "shape": [2], "values": shape},
    ]
    if not how["symmetric"]:
        mask, base = (0x33333333, 0x66666666) if bits == 4 else (0x1F1F1F1F, 0x70707070)
        zeros = {"shape": [math.ceil(rows * bits / 32), groups[1]], "mask": mask, "base": base}
        recipes.append({"name": f"{layer}.weight_zero_point", "dtype": "I32"} | zeros)
    return recipes


def act_order_recipe(layer: str, cols: int, group_size: int) -> Json:
    """Layers that read the same input share their order, as they do after GPTQ."""
    reader = re.sub(r"[kv]_proj", "q_proj", layer).replace("up_proj", "gate_proj")
    ranks = hashes(zlib.crc32(reader.encode()), cols).argsort()
    values = (ranks // group_size).tolist()
    return {"name": f"{layer}.g_idx", "dtype": "I32", "shape": [cols], "values": values}


def transposed_recipes(layer: str, shape: list[int], limit: float, how: Json) -> list[Json]:
    """AWQ, or symmetric GPTQ of version 1, in 4 bits."""
    rows, cols = shape
    groups = cols // how["group_size"]
    if how["quant_method"] == "awq":
        levels, zeros = [cols, rows // 8], {"mask": 0x33333333, "base": 0x66666666}
    else:
        levels, zeros = [cols // 8, rows], {"mask": 0, "base": 0x77777777}
    words = {"dtype": "I32", "mask": 0xFFFFFFFF, "base": 0}
    recipes = [
        {"name": f"{layer}.qweight", "shape": levels} | words,
        {"name": f"{layer}.qzeros", "shape": [groups, rows // 8]} | words | zeros,
        float_recipe(f"{layer}.scales", "F16", [groups, rows], limit / 8, limit / 24),
    ]
    if how.get("desc_act"):
        recipes.append(act_order_recipe(layer, cols, how["group_size"]))
    return recipes


def norm_gains(config: Json, name: str) -> tuple[float, float]:
    """Their center and spread, as stored: Gemma adds 1 to them."""
    is_gemma = config["model_type"].startswith("gemma3")
    offset = 1 if is_gemma else 0
    if name.endswith(("q_norm.weight", "k_norm.weight")):
        return QUERY_KEY_GAIN - offset, 0.5
    if is_gemma and ".post_" in name:
        return OUTPUT_NORM_GAIN - offset, 1
    return 1 - offset, 0.3


def parameter_recipes(config: Json, name: str, shape: list[int]) -> list[Json]:
    dtype = DTYPES[config["torch_dtype"]]
    if name.endswith(".bias"):
        return [float_recipe(name, dtype, shape, 0, 0.5)]
    if len(shape) == 1:
        return [float_recipe(name, dtype, shape, *norm_gains(config, name))]

    limit = math.sqrt(3 / shape[1])  # Keeps the variance of a row's sum.
    if "_proj" not in name:
        return [float_recipe(name, dtype, shape, 0, limit * LOGIT_GAIN)]
    if "q_proj" in name or "k_proj" in name:
        limit *= QUERY_KEY_GAIN
    if "quantization_config" not in config:
        return [float_recipe(name, dtype, shape, 0, limit)]
    layer, settings = name.removesuffix(".weight"), config["quantization_config"]
    if settings["quant_method"] != "compressed-tensors":
        return transposed_recipes(layer, shape, limit, settings)
    how = settings["config_groups"]["group_0"]["weights"]
    return packed_recipes(layer, dtype, shape, limit, how)


def stored_name(seeded: SeededModel, name: str) -> str:
    if not seeded.published_names:
        return name
    prefix = next(prefix for prefix in PUBLISHED_NAMES if name.startswith(prefix))
    return PUBLISHED_NAMES[prefix] + name.removeprefix(prefix)


def make_recipes(seeded: SeededModel) -> list[Json]:
    """The names and shapes are those that transformers gives the model."""
    settings = copy.deepcopy(seeded.config)  # transformers writes into the nested settings.
    settings.pop("quantization_config", None)
    with torch.device("meta"):
        skeleton: Any = AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings))
    return [
        recipe
        for name, parameter in skeleton.named_parameters()
        for recipe in parameter_recipes(
            seeded.config, stored_name(seeded, name), list(parameter.shape)
        )
    ]


def hashes(seed: int, count: int) -> Any:
    bits = np.arange(count, dtype=np.uint32) + np.uint32((seed + 1) * 0x9E3779B9 % 2**32)
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):
        bits = (bits ^ (bits >> 15)) * np.uint32(multiplier)
    return bits ^ (bits >> 15)


def fill(recipe: Json, seed: int) -> torch.Tensor:
    if "values" in recipe:
        return torch.tensor(
            recipe["values"], dtype=torch.int32 if recipe["dtype"] == "I32" else None
        )
    bits = hashes(seed, math.prod(recipe["shape"])).reshape(recipe["shape"])
    if "mask" in recipe:
        words = (bits & np.uint32(recipe["mask"])) + np.uint32(recipe["base"])
        return torch.from_numpy(words.view(np.int32))
    unit = (bits >> 16).astype(np.float32) / 32768 - 1
    values = np.float32(recipe["center"]) + np.float32(recipe["spread"]) * unit
    dtype = next(name for name, short in DTYPES.items() if short == recipe["dtype"])
    return torch.from_numpy(values).to(getattr(torch, dtype))
