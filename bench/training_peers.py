"""Times PyTorch's flash back end, forward and backward, on the attention of bench_cuda_training.

It calls the operators beneath scaled_dot_product_attention, which also take windows and ragged
sequences, and which let the backward pass be timed alone.
"""

from dataclasses import dataclass
from itertools import accumulate

import torch
from torch_timing import describe_setup, median_microseconds

CALLS = 4


@dataclass(frozen=True)
class Case:
    name: str
    lengths: tuple[int, ...] = (1024,) * 4
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    causal: bool = True
    window: int | None = None  # Keys seen, the token's own included.


BATCHES = ((1, 1024), (4, 1024), (8, 1024), (32, 128), (1, 8192))
CASES = [
    *(Case(f"{count} x {length}", (length,) * count) for count, length in BATCHES),
    Case("6 ragged, 37 to 1500", (1500, 37, 700, 260, 999, 600)),
    Case("4 x 1024, not causal", causal=False),
    Case("1 x 4096, window 512", (4096,), window=512),
    Case("4 x 1024, heads of 64", head_dim=64),
    Case("4 x 1024, heads of 96", kv_heads=32, head_dim=96),
    Case("4 x 1024, heads of 256", heads=8, kv_heads=4, head_dim=256),
]


def time_case(case: Case) -> tuple[float, float]:
    """The microseconds of the forward and of the backward pass."""
    longest = max(case.lengths)
    rows: tuple[int, ...] = (len(case.lengths), longest)
    starts = None
    if min(case.lengths) < longest:
        rows = (sum(case.lengths),)
        starts = torch.tensor([0, *accumulate(case.lengths)], device="cuda", dtype=torch.int32)

    def normals(heads: int) -> torch.Tensor:
        return torch.randn((*rows, heads, case.head_dim), device="cuda", dtype=torch.bfloat16)

    inputs = (2 * normals(case.heads), normals(case.kv_heads), normals(case.kv_heads))
    of_out = normals(case.heads)
    layout = (starts, starts, longest, longest, 0.0, case.causal)
    window = {"window_size_left": case.window - 1, "window_size_right": 0} if case.window else {}
    forward = torch.ops.aten._flash_attention_forward
    backward = torch.ops.aten._flash_attention_backward
    out, log_sums, seed, offset, _ = forward(*inputs, *layout, False, **window)
    saved = (*inputs, out, log_sums, *layout, seed, offset)
    return (
        median_microseconds(CALLS, lambda _: forward(*inputs, *layout, False, **window)),
        median_microseconds(CALLS, lambda _: backward(of_out, *saved, **window)),
    )


def main() -> None:
    print(describe_setup())
    for case in CASES:
        forward, backward = time_case(case)
        times = f"forward {forward:6.1f} us, backward {backward:6.1f} us"
        print(f"attention {case.name:34} | FlashAttention-2 {times}", flush=True)


if __name__ == "__main__":
    main()
