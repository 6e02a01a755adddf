"""Times PyTorch's GPU work by replaying a graph, as cuda_timing.h does for our kernels."""

import statistics
from collections.abc import Callable

import torch


def describe_setup() -> str:
    return f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}"


def median_microseconds(calls: int, enqueue: Callable[[int], object]) -> float:
    """The time of one call, in a graph of enqueue(0) to enqueue(calls - 1)."""
    enqueue(0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in range(calls):
            enqueue(call)
    times: list[float] = []
    for _ in range(9):
        start, stop = (torch.Event("cuda", enable_timing=True) for _ in range(2))
        # The untimed replay keeps the GPU busy while the host enqueues the timed one.
        graph.replay()
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
        times.append(1000 * start.elapsed_time(stop) / calls)
    return statistics.median(times)
