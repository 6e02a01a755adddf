"""The linear layers of AutoAWQ and AutoGPTQ, which pack and unpack their formats on a CPU.

`pip install --no-deps autoawq auto-gptq` is enough. The packages' own __init__.py files import
whole model zoos that need an older transformers, so they are passed over.
"""

import importlib
import importlib.util
import sys
import types
from typing import Any

import torch

Json = dict[str, Any]
State = dict[str, torch.Tensor]


def import_alone(name: str) -> Any:
    package = name.partition(".")[0]
    if package not in sys.modules:
        spec = importlib.util.find_spec(package)
        if spec is None:
            raise ModuleNotFoundError(package)
        sys.modules[package] = importlib.util.module_from_spec(spec)
    if importlib.util.find_spec("accelerate") is None:  # AutoAWQ imports it, but not to pack.
        stand_in = sys.modules["accelerate"] = types.ModuleType("accelerate")
        stand_in.__spec__ = importlib.util.spec_from_loader("accelerate", None)
    return importlib.import_module(name)


def gptq_layer(settings: Json, rows: int, cols: int) -> Any:
    name = "qlinear_cuda" if settings.get("desc_act") else "qlinear_cuda_old"  # Ignores g_idx.
    module = import_alone("auto_gptq.nn_modules.qlinear." + name)
    return module.QuantLinear(settings["bits"], settings["group_size"], cols, rows, bias=False)


def pack(
    settings: Json, linear: Any, scales: torch.Tensor, zeros: torch.Tensor, g_idx: Any = None
) -> State:
    """`scales` and `zeros` are [outputs, groups]."""
    rows, cols = linear.weight.shape
    if settings["quant_method"] == "awq":
        layer = import_alone("awq.modules.linear.gemm").WQLinear_GEMM.from_linear(
            linear, 4, cols // scales.shape[1], scales=scales.T, zeros=zeros.T
        )
    else:
        layer = gptq_layer(settings, rows, cols)
        layer.pack(linear, scales, zeros.clone(), g_idx)
    return {name: tensor.contiguous() for name, tensor in layer.state_dict().items()}


def unpack(settings: Json, state: State) -> torch.Tensor:
    """The weights in float32, as [outputs, inputs]. GPTQ must be of version 1."""
    scales = state["scales"].float()
    if settings["quant_method"] == "awq":
        group_size = len(state["qweight"]) // len(scales)
        dequantize = import_alone("awq.utils.packing_utils").dequantize_gemm
        weights = dequantize(state["qweight"], state["qzeros"], scales, 4, group_size)
    else:
        cols = len(state["qweight"]) * 32 // settings["bits"]
        layer = gptq_layer(settings, scales.shape[1], cols)
        layer.g_idx = state.get("g_idx", layer.g_idx)
        layer.qweight, layer.qzeros, layer.scales = state["qweight"], state["qzeros"], scales
        weights = layer(torch.eye(cols))
    return torch.as_tensor(weights.T.contiguous())
