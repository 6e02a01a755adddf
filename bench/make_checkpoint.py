"""Writes a checkpoint shaped like Llama-3.1-8B, with seeded random weights, for timing.

The linear layers are int4 with zero points in the compressed-tensors layout; the embedding table
and the head are bf16. The tokenizer's words are made up. Needs torch, safetensors and tokenizers.
The same seed gives the same weights on the same kind of device.
"""

import argparse
import itertools
import json
import math
import string
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

Tensors = dict[str, torch.Tensor]

HIDDEN = 4096
HEADS = 32
KV_HEADS = 8
HEAD_DIM = 128
MLP = 14336
VOCAB = 128256
POSITIONS = 131072

BEGIN, TURN, END = "<|begin|>", "<|turn|>", "<|end|>"
SPECIAL_TOKENS = [BEGIN, TURN, END]
NUM_ORDINARY_TOKENS = VOCAB - len(SPECIAL_TOKENS)
NUM_BYTE_TOKENS = 256

CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "<|turn|>{{ message.role }}\n{{ message.content }}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)

# Outputs, inputs and gain. Queries and keys are raised so that attention is uneven; what is added
# to the residual is lowered so that its size stays near one through 32 layers.
LINEARS = {
    "self_attn.q_proj": (HEADS * HEAD_DIM, HIDDEN, 1.3),
    "self_attn.k_proj": (KV_HEADS * HEAD_DIM, HIDDEN, 1.3),
    "self_attn.v_proj": (KV_HEADS * HEAD_DIM, HIDDEN, 1.0),
    "self_attn.o_proj": (HIDDEN, HEADS * HEAD_DIM, 0.25),
    "mlp.gate_proj": (MLP, HIDDEN, 1.0),
    "mlp.up_proj": (MLP, HIDDEN, 1.0),
    "mlp.down_proj": (HIDDEN, MLP, 0.4),
}
LOGIT_GAIN = 2.0
LEVEL_DEVIATION = math.sqrt((16**2 - 1) / 12)  # Of a level that is uniform from 0 to 15.


class RandomWeights:
    def __init__(self, seed: int, group_size: int) -> None:
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.generator = torch.Generator(self.device).manual_seed(seed)
        self.group_size = group_size

    def uniform(self, shape: tuple[int, ...], low: float, high: float) -> torch.Tensor:
        # Drawn in float32 and rounded, since drawing in bf16 is biased.
        values = torch.empty(shape, device=self.device)
        return values.uniform_(low, high, generator=self.generator).bfloat16()

    def words(self, rows: int, cols: int) -> torch.Tensor:
        values = torch.empty((rows, cols), dtype=torch.int32, device=self.device)
        return values.random_(-(2**31), 2**31, generator=self.generator)

    def gain(self) -> torch.Tensor:
        return self.uniform((HIDDEN,), 0.8, 1.2)

    def layer(self, index: int) -> Tensors:
        tensors = {
            "input_layernorm.weight": self.gain(),
            "post_attention_layernorm.weight": self.gain(),
        }
        for name, (rows, cols, gain) in LINEARS.items():
            groups = cols // self.group_size
            scale = gain / (LEVEL_DEVIATION * math.sqrt(cols))
            tensors[f"{name}.weight_packed"] = self.words(rows, cols // 8)
            tensors[f"{name}.weight_scale"] = self.uniform((rows, groups), scale * 0.8, scale * 1.2)
            # Zero points of 7 or 8, around the levels' mean.
            zeros = (self.words(rows // 8, groups) & 0x11111111).long() + 0x77777777
            tensors[f"{name}.weight_zero_point"] = zeros.int()
            tensors[f"{name}.weight_shape"] = torch.tensor([rows, cols])
        return {f"model.layers.{index}.{name}": tensor for name, tensor in tensors.items()}

    def embedding(self) -> Tensors:
        limit = math.sqrt(3)
        return {"model.embed_tokens.weight": self.uniform((VOCAB, HIDDEN), -limit, limit)}

    def head(self) -> Tensors:
        limit = LOGIT_GAIN * math.sqrt(3 / HIDDEN)
        head = self.uniform((VOCAB, HIDDEN), -limit, limit)
        # Greedy decoding then picks only words, each of which streams as text, and never stops.
        head[:NUM_BYTE_TOKENS] = 0
        head[NUM_ORDINARY_TOKENS:] = 0
        return {"model.norm.weight": self.gain(), "lm_head.weight": head}


def write_weights(folder: Path, weights: RandomWeights, num_layers: int) -> None:
    shards = itertools.chain(
        (make() for make in (weights.embedding, weights.head)),
        map(weights.layer, range(num_layers)),
    )
    weight_map: dict[str, str] = {}
    with ThreadPoolExecutor(8) as pool:
        writes = []
        for number, shard in enumerate(shards, 1):
            name = f"model-{number:05}-of-{num_layers + 2:05}.safetensors"
            weight_map |= dict.fromkeys(shard, name)
            writes.append(pool.submit(save_file, shard, folder / name, {"format": "pt"}))
        for write in writes:
            write.result()
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": weight_map})


def make_vocabulary() -> tuple[list[str], list[tuple[str, str]]]:
    """Each word is an earlier token and one more letter, so that it encodes to itself."""
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = []
    stems = ["\u0120"]  # How byte-level vocabularies spell a space.
    for stem in stems:
        if len(tokens) == NUM_ORDINARY_TOKENS:
            break
        for letter in string.ascii_lowercase[: NUM_ORDINARY_TOKENS - len(tokens)]:
            merges.append((stem, letter))
            tokens.append(stem + letter)
            stems.append(stem + letter)
    return tokens, merges


def write_tokenizer(folder: Path) -> None:
    tokens, merges = make_vocabulary()
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": BEGIN,
        "eos_token": END,
        "model_max_length": POSITIONS,
        "chat_template": CHAT_TEMPLATE,
    }
    write_json(folder / "tokenizer_config.json", settings)


def make_config(num_layers: int, group_size: int) -> dict[str, Any]:
    scheme = {
        "type": "int",
        "num_bits": 4,
        "strategy": "group",
        "group_size": group_size,
        "symmetric": False,
    }
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "torch_dtype": "bfloat16",
        "hidden_size": HIDDEN,
        "intermediate_size": MLP,
        "num_hidden_layers": num_layers,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "head_dim": HEAD_DIM,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-5,
        "vocab_size": VOCAB,
        "tie_word_embeddings": False,
        "bos_token_id": NUM_ORDINARY_TOKENS + SPECIAL_TOKENS.index(BEGIN),
        "eos_token_id": NUM_ORDINARY_TOKENS + SPECIAL_TOKENS.index(END),
        "max_position_embeddings": POSITIONS,
        "rope_theta": 500000.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
        "quantization_config": {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": scheme}},
            "ignore": ["lm_head"],
        },
    }


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--group-size", type=int, default=128, choices=[32, 64, 128, 256])
    parser.add_argument("--layers", type=int, default=32)
    args = parser.parse_args()
    if args.layers < 1:
        parser.error("--layers must be at least 1")

    args.folder.mkdir(parents=True, exist_ok=True)
    write_json(args.folder / "config.json", make_config(args.layers, args.group_size))
    write_tokenizer(args.folder)
    write_weights(args.folder, RandomWeights(args.seed, args.group_size), args.layers)


if __name__ == "__main__":
    main()
