"""Times cuDNN and FlashAttention, through PyTorch, on the shapes of bench_cuda_attention.

The peers read contiguous keys rather than pages. Times are medians of graph replays over caches
that together exceed L2.
"""

from dataclasses import dataclass

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch_timing import describe_setup, median_microseconds

HEADS, KV_HEADS, HEAD_DIM = 32, 8, 128
COLD_BYTES = 200 << 20
PEERS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention-2": SDPBackend.FLASH_ATTENTION}


@dataclass(frozen=True)
class Case:
    name: str
    sequences: int
    rows: int
    keys: int


CASES = [
    *(Case(f"decode 1 x {keys}", 1, 1, keys) for keys in (1024, 4096, 32768)),
    *(Case(f"decode {count} x 1024", count, 1, 1024) for count in (16, 64, 256)),
    *(Case(f"prefill {rows}", 1, rows, rows) for rows in (512, 2048, 8192)),
]


def time_case(case: Case) -> float:
    def normals(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device="cuda", dtype=torch.float16)

    layers = COLD_BYTES // (4 * case.sequences * KV_HEADS * case.keys * HEAD_DIM) + 2
    queries = 2 * normals(case.sequences, HEADS, case.rows, HEAD_DIM)
    caches = normals(layers, 2, case.sequences, KV_HEADS, case.keys, HEAD_DIM)

    def enqueue(call: int) -> torch.Tensor:
        keys, values = caches[call % layers]
        return scaled_dot_product_attention(
            queries, keys, values, is_causal=case.rows > 1, enable_gqa=True
        )

    return median_microseconds(max(layers, 8), enqueue)


def main() -> None:
    print(describe_setup())
    for case in CASES:
        line = f"{case.name:36}"
        for name, backend in PEERS.items():
            with sdpa_kernel(backend):
                line += f" | {name} {time_case(case):7.1f} us"
        print(line, flush=True)


if __name__ == "__main__":
    main()
