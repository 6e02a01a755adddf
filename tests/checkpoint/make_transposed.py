"""Writes transposed/: corners of a real layer as AutoAWQ and AutoGPTQ pack them, and a CRC-32 of
each row of float32 weights as they unpack it. Run it with tests/parity on PYTHONPATH, for
packers.py.
"""

import json
import zlib
from pathlib import Path

import torch
from packers import Json, State, pack, unpack
from real_weights import assign_groups, group_members, real_matrix
from safetensors.torch import save_file

ROWS = 96
ROOT = Path(__file__).parent / "transposed"


def awq(group_size: int) -> Json:
    return {"quant_method": "awq", "version": "GEMM", "bits": 4, "group_size": group_size}


def gptq(bits: int, group_size: int, sym: bool, **more: object) -> Json:
    return {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": sym} | more


CASES = {
    "awq_32": (96, awq(32)),
    "awq_64": (128, awq(64)),
    "awq_128": (384, awq(128)),
    "awq_channels": (64, awq(-1)),
    "gptq4_128_symmetric": (256, gptq(4, 128, True)),
    "gptq4_channels": (64, gptq(4, -1, False, desc_act=True)),
    "gptq8_32": (160, gptq(8, 32, False)),
    "gptq8_128": (256, gptq(8, 128, False)),
    "gptq8_channels": (64, gptq(8, -1, True)),
    "gptq4_32_act_order": (160, gptq(4, 32, False, desc_act=True)),
    "gptq8_64_act_order": (128, gptq(8, 64, True, desc_act=True)),
    "gptq4_64_v2": (128, gptq(4, 64, False, checkpoint_format="gptq_v2")),
    "gptq8_32_symmetric_v2": (64, gptq(8, 32, True, checkpoint_format="gptq_v2")),
}


def make_layer(cols: int, settings: Json) -> tuple[State, torch.Tensor]:
    top = 2 ** settings["bits"]
    group_size = cols if settings["group_size"] < 0 else settings["group_size"]
    g_idx = assign_groups(cols, group_size, settings.get("desc_act", False))
    weight = real_matrix(ROWS, cols)
    low, high = group_members(weight, g_idx).aminmax(dim=-1)
    if settings.get("sym"):
        high = torch.maximum(high, -low)
        low = -high
    scales = ((high - low) / (top - 1)).half().float()
    # AutoGPTQ spoils the neighbors of a zero point of 0.
    zeros = (-low / scales).round().clamp(int(settings["quant_method"] == "gptq"), top - 1)
    if settings.get("sym"):
        zeros.fill_(top // 2)
    levels = (weight / scales[:, g_idx] + zeros[:, g_idx]).round().clamp(0, top - 1)
    linear = torch.nn.Linear(cols, ROWS, bias=False)
    linear.weight.data = scales[:, g_idx] * (levels - zeros[:, g_idx])

    state = pack(settings, linear, scales, zeros, g_idx)
    weights = unpack(settings, state)
    assert torch.equal(weights, linear.weight)
    if settings.get("checkpoint_format") == "gptq_v2":
        # AutoGPTQ writes only version 1, which takes one from each zero point.
        state["qzeros"] = pack(settings, linear, scales, zeros + 1)["qzeros"]
    return state | {"scales": state["scales"].half()}, weights


def write_settings(folder: Path, settings: Json) -> None:
    if settings["bits"] == 8:  # As the first GPTQ checkpoints have them.
        own = {key: value for key, value in settings.items() if key != "quant_method"}
        (folder / "quantize_config.json").write_text(json.dumps(own) + "\n")
    else:
        (folder / "config.json").write_text(json.dumps({"quantization_config": settings}) + "\n")


def main() -> None:
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    checksums = {}
    for name, (cols, settings) in CASES.items():
        state, weights = make_layer(cols, settings)
        folder = ROOT / name
        folder.mkdir(parents=True, exist_ok=True)
        save_file({f"layer.{part}": state[part] for part in state}, folder / "model.safetensors")
        write_settings(folder, settings)
        checksums[name] = torch.tensor([zlib.crc32(row.tobytes()) for row in weights.numpy()])
    widths = {name: str(cols) for name, (cols, _) in CASES.items()}
    save_file(checksums, ROOT / "expected.safetensors", widths)


if __name__ == "__main__":
    main()
