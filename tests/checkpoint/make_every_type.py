"""Writes gguf/every_type.gguf: corners of a real model's matrices, which `llama-quantize` has given
every quantized type that is served. Or writes what transformers computes from any GGUF file.

    make_every_type.py model MODEL_FOLDER       with llama-quantize on PATH
    make_every_type.py expected FILE OUT.json   needs torch
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file
from write_gguf import begin_file, finish_file, read_safetensors

HERE = Path(__file__).parent
SIZES = {
    "vocab_size": 320,
    "hidden_size": 256,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
}
# By a tensor's module; the rest are 256 long.
SHAPES = {
    "embed_tokens": (320, 256),
    "q_proj": (128, 256),
    "k_proj": (64, 256),
    "v_proj": (64, 256),
    "o_proj": (256, 128),
    "gate_proj": (64, 256),
    "up_proj": (64, 256),
    "down_proj": (256, 64),
}
TYPES = {
    "0.attn_[qk]": "q4_k",
    "0.attn_v": "q6_k",
    "0.attn_output": "q5_0",
    "0.ffn_(gate|up)": "q5_k",
    "0.ffn_down": "q4_1",
    "1.attn_[qkv]": "q4_0",
    "1.attn_output": "q5_1",
    "1.ffn_(gate|up|down)": "q8_0",
}


def cut_model(source: Path, folder: Path) -> None:
    tensors = {}
    for name, tensor in read_safetensors(source / "model.safetensors"):
        if "layers" not in name or int(name.split(".")[2]) < SIZES["num_hidden_layers"]:
            corner = tuple(map(slice, SHAPES.get(name.split(".")[-2], (256,))))
            tensors[name] = np.ascontiguousarray(tensor[corner])
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | SIZES))

    document = json.loads((source / "tokenizer.json").read_text())
    bpe = document["model"]
    bpe["vocab"] = {token: i for token, i in bpe["vocab"].items() if i < SIZES["vocab_size"]}
    bpe["merges"] = [merge for merge in bpe["merges"] if merge.replace(" ", "") in bpe["vocab"]]
    (folder / "tokenizer.json").write_text(json.dumps(document))
    (folder / "tokenizer_config.json").write_bytes((source / "tokenizer_config.json").read_bytes())


def write_model(source: Path) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        cut_model(source, folder)
        finish_file(begin_file(folder, folder / "plain.gguf", "smollm", "F16"))
        command = ["llama-quantize", "--token-embedding-type", "q6_k"]
        for pattern, kind in TYPES.items():
            command += ["--tensor-type", f"blk.{pattern}.weight={kind}"]
        files = [str(folder / "plain.gguf"), str(HERE / "gguf/every_type.gguf")]
        subprocess.run([*command, *files, "Q4_0", "1"], check=True)


def write_expected(file: Path, out: Path) -> None:
    """transformers reads the configuration, the vocabulary and the weights from the file itself."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
    from transformers.modeling_gguf_pytorch_utils import load_gguf_checkpoint

    config = AutoConfig.from_pretrained(file.parent, gguf_file=file.name)
    with torch.device("meta"):
        model: Any = AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]
    tensors = load_gguf_checkpoint(str(file), return_tensors=True, model_to_load=model)["tensors"]
    model = type(model).from_pretrained(None, config=config, state_dict=tensors, dtype="float32")
    tokenizer = AutoTokenizer.from_pretrained(file.parent, gguf_file=file.name)
    tokens = tokenizer.encode((HERE.parent / "parity/text.txt").read_text())[:200]
    with torch.no_grad():
        rows = torch.log_softmax(model(torch.tensor([tokens])).logits[0], dim=-1)
    logprobs = [round(rows[i, token].item(), 4) for i, token in enumerate(tokens[1:])]
    out.write_text(json.dumps({"tokens": tokens, "none": {"logprobs": logprobs}}) + "\n")


if __name__ == "__main__":
    action, *paths = sys.argv[1:]
    (write_model if action == "model" else write_expected)(*map(Path, paths))
