"""Checks, then times, cuBLAS and Humming on the layer of bench_cuda_linear.

cuBLAS reads bf16 weights. Humming (`pip install humming-kernels`) reads int4 in groups of 128 with
zero points. The peers only multiply, while our kernels also do what follows each product.
"""

import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import metadata, util

import torch
from torch_timing import describe_setup, median_microseconds

SHAPES = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]  # Outputs and inputs.
ROWS = [1, 4, 8, 16, 32, 64, 128, 256, 512, 2048]
GROUP_SIZE = 128
COPIES = 4  # Together nine times the size of L2 at 4 bits, so the weights are always cold.
TOLERANCE = 0.02  # Of a row's largest result; a peer may round partial sums to bf16.

Linear = Callable[[torch.Tensor], torch.Tensor]
Layer = list[Linear]


class Weights:
    """A random int4 matrix, and the values that it stands for."""

    def __init__(self, outputs: int, inputs: int) -> None:
        groups = (outputs, inputs // GROUP_SIZE)
        self.codes = torch.randint(16, (outputs, inputs), dtype=torch.uint8, device="cuda")
        self.zeros = torch.randint(16, groups, dtype=torch.uint8, device="cuda")
        self.scales = ((0.5 + torch.rand(groups, device="cuda")) / 512).bfloat16()
        steps = self.codes.view(*groups, GROUP_SIZE).float() - self.zeros[..., None]
        self.values = (steps * self.scales[..., None]).view(outputs, inputs)


def cublas_layers(weights: list[Weights]) -> list[Layer]:
    return [
        [partial(torch.nn.functional.linear, weight=matrix.values.bfloat16()) for matrix in weights]
        for _ in range(COPIES)
    ]


def pack_rows(nibbles: torch.Tensor) -> torch.Tensor:
    """Eight neighbours of a row to a word, the first in its lowest bits."""
    return (nibbles[:, ::2] | nibbles[:, 1::2] << 4).contiguous().view(torch.int32)


def humming_module(matrix: Weights) -> torch.nn.Module:
    from humming.layer import HummingLayer

    config = {"dtype": "uint4", "group_size": GROUP_SIZE, "has_zero_point": True}
    module = HummingLayer(*matrix.codes.shape, config, torch_dtype=torch.bfloat16).cuda()
    module.load_from_tensors(
        {
            "weight": pack_rows(matrix.codes),
            "weight_scale": matrix.scales,
            "zero_point": pack_rows(matrix.zeros.T).T,
        }
    )
    module.transform()
    return module


def humming_layers(weights: list[Weights]) -> list[Layer]:
    from humming.kernel.humming import HummingKernel
    from humming.tune import get_heuristics_config

    copies = [[humming_module(matrix) for matrix in weights] for _ in range(COPIES)]
    configs = [module.humming_config for module in copies[0]]
    # Humming's own choices, but only for our row counts: left alone, it would compile a kernel for
    # every range of rows up to 8,192, one matrix after another.
    tunings = [
        json.dumps([(rows - 1, rows, get_heuristics_config(config, rows)) for rows in ROWS])
        for config in configs
    ]
    with ThreadPoolExecutor() as pool:
        builds = [
            pool.submit(HummingKernel.prepare_kernels, config.to_str(), tuning_config=tuning)
            for config, tuning in zip(configs, tunings, strict=True)
        ]
    for build in builds:
        build.result()
    return [
        [partial(module, tuning_config=tunings[i]) for i, module in enumerate(modules)]
        for modules in copies
    ]


def check(peer: str, layer: Layer, weights: list[Weights], inputs: list[torch.Tensor]) -> None:
    for linear, matrix, activations in zip(layer, weights, inputs, strict=True):
        want = activations.float() @ matrix.values.T
        error = ((linear(activations) - want).abs().amax(1) / want.abs().amax(1)).max().item()
        if not error <= TOLERANCE:  # A NaN fails too.
            shape = " x ".join(map(str, matrix.values.shape))
            raise SystemExit(f"{peer} is off by {error:.1%} on {shape} at {len(want)} rows")


def time_layer(layers: list[Layer], inputs: list[torch.Tensor]) -> float:
    def enqueue(call: int) -> None:
        for linear, activations in zip(layers[call % COPIES], inputs, strict=True):
            linear(activations)

    # As many calls as in cuda_layer.h, because the clock drops during a longer burst.
    rows = len(inputs[0])
    calls = 2 * COPIES if rows <= 64 else COPIES if rows <= 512 else 2
    return median_microseconds(calls, enqueue)


def main() -> None:
    print(describe_setup())
    torch.manual_seed(0)
    weights = [Weights(*shape) for shape in SHAPES]
    peers = {"cuBLAS bf16": cublas_layers(weights)}
    if util.find_spec("humming"):
        peers[f"Humming {metadata.version('humming-kernels')} int4"] = humming_layers(weights)
    else:
        print("Humming is skipped: humming-kernels is not installed")
    print("One layer's linears")
    for rows in ROWS:
        inputs = [torch.randn(rows, width, device="cuda").bfloat16() for _, width in SHAPES]
        line = f"{rows:4} rows"
        for name, layers in peers.items():
            check(name, layers[0], weights, inputs)
            line += f" | {name} {time_layer(layers, inputs):7.1f} us"
        print(line, flush=True)


if __name__ == "__main__":
    main()
