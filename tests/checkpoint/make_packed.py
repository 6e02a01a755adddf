"""Writes packed/: corners of a real layer as the compressed-tensors library packs and unpacks them.

Needs a release that still writes act-order, such as 0.15.
"""

import json
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.compressors.pack_quantized.base import (
    PackedQuantizationCompressor,
)
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams
from real_weights import assign_groups, group_members, real_matrix
from safetensors.torch import save_file

ROWS = 11  # Leaves the last word of zero points part empty.
COLS = 256
SCHEMES: dict[str, dict[str, Any]] = {
    "int4_groups": {"num_bits": 4, "group_size": 32, "symmetric": True},
    "int4_groups_zeros": {"num_bits": 4, "group_size": 64, "symmetric": False},
    "int4_channels_zeros": {"num_bits": 4, "strategy": "channel", "symmetric": False},
    "int8_groups": {"num_bits": 8, "group_size": 64, "symmetric": True},
    "int8_groups_zeros": {"num_bits": 8, "group_size": 32, "symmetric": False},
    "int8_channels": {"num_bits": 8, "strategy": "channel", "symmetric": True},
    "int4_128": {"num_bits": 4, "group_size": 128, "symmetric": True},
    "int8_128": {"num_bits": 8, "group_size": 128, "symmetric": True},
    "int4_act_order": {"num_bits": 4, "group_size": 32, "symmetric": False, "actorder": "group"},
    "int8_act_order": {"num_bits": 8, "group_size": 64, "symmetric": True, "actorder": "group"},
}


def pack(scheme: Any) -> dict[str, torch.Tensor]:
    weight = real_matrix(ROWS, COLS)
    act_order = scheme.weights.actorder is not None
    g_idx = assign_groups(COLS, scheme.weights.group_size or COLS, act_order)
    groups = group_members(weight, g_idx)
    scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights)
    state = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
    if act_order:
        state["weight_g_idx"] = g_idx
    return dict(PackedQuantizationCompressor.compress(state, scheme))


def main() -> None:
    torch.manual_seed(0)
    tensors: dict[str, torch.Tensor] = {}
    expected, groups = {}, {}
    for layer, arguments in SCHEMES.items():
        scheme = QuantizationScheme(targets=[layer], weights=QuantizationArgs(**arguments))
        state = pack(scheme)
        tensors |= {f"{layer}.{name}": tensor.contiguous() for name, tensor in state.items()}
        expected[layer] = PackedQuantizationCompressor.decompress(state, scheme)["weight"]
        groups[layer] = scheme.model_dump(mode="json")

    folder = Path(__file__).parent / "packed"
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    save_file(expected, folder / "expected.safetensors")
    settings = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": groups,
    }
    (folder / "config.json").write_text(json.dumps({"quantization_config": settings}) + "\n")


if __name__ == "__main__":
    main()
