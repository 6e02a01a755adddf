"""Measures nibble beside ik_llama.cpp's server on a CPU, with the same GGUF files and threads.

`nibble bench` drives the two in turn, for several rounds, without speculation, at one KV capacity.
A machine's speed drifts, so each ratio is the median of the rounds' own ratios.
"""

import argparse
import http.client
import json
import os
import shlex
import socket
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from serving import BenchmarkError, Point, Server, find, running, serve, spread, wait_until

LONGEST_ROW_SECONDS = 3600
BANDWIDTH = "Memory reads, GB/s"
LONE_DECODE = "One stream, decode"
PREFILL = "Prefill, 512 tokens"
BATCH_DECODE = "16 streams, while all decode"
WEIGHTS = "Weights, GB"

Figures = dict[str, float]


@dataclass(frozen=True)
class Load:
    streams: int
    num_prompts: int
    input_len: int
    output_len: int
    figures: dict[str, str]  # The table's name for each rate that is taken from it.


LOADS = {
    "decode": Load(1, 2, 32, 128, {LONE_DECODE: "decode"}),
    "prefill": Load(1, 2, 512, 1, {PREFILL: "prefill"}),
    "long": Load(
        1, 1, 4096, 64, {"Prefill, 4,096 tokens": "prefill", "Decode at 4,096 tokens": "decode"}
    ),
    "streams": Load(
        16, 16, 256, 128, {"16 streams, 256 in and 128 out": "output", BATCH_DECODE: "decode"}
    ),
}
# By the number of streams: little more than the loads need. The peer divides its cache among its
# slots, so each number of streams gets servers of its own.
KV_TOKENS = {1: 4352, 16: 6656}


def rate(point: Point, kind: str) -> float | None:
    """None if the streams never all decoded at once."""
    if kind == "decode":
        return float(point["decode"]["tokens_per_second"]) if point["decode"] else None
    return float(point[f"{kind}_tokens_per_second"])


def free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return int(listener.getsockname()[1])


def is_healthy(address: str) -> bool:
    connection = http.client.HTTPConnection(address, timeout=10)
    try:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    except OSError:
        return False
    finally:
        connection.close()


def read_into_cache(file: Path) -> None:
    """Else the first server to start waits for the disk, and spares the second that."""
    with file.open("rb") as stream:
        while stream.read(1 << 24):
            pass


def memory_figures(server: Server) -> Figures:
    names = {"Resident memory, MB": "VmRSS", "Peak resident memory, MB": "VmHWM"}
    return {name: server.memory(key) / 1e6 for name, key in names.items()}


@dataclass(frozen=True)
class Comparison:
    build: Path
    peer: Path
    peer_flags: list[str]
    model: Path
    threads: int
    loads: list[str]
    out: Path

    def serve_nibble(self, streams: int, log: Path) -> AbstractContextManager[Server]:
        flags = [
            "--device=cpu",
            "--no-speculation",
            f"--threads={self.threads}",
            f"--kv-cache-tokens={KV_TOKENS[streams]}",
            f"--max-model-len={KV_TOKENS[streams] // streams}",
        ]
        return serve(self.build / "nibble", self.model, flags, log)

    @contextmanager
    def serve_peer(self, streams: int, log: Path) -> Iterator[Server]:
        port = free_port()
        address = f"127.0.0.1:{port}"
        command = [self.peer, "-m", self.model, "--host", "127.0.0.1", "--port", port]
        command += ["-t", self.threads, "-np", streams, "-c", KV_TOKENS[streams]]
        # Else it copies old prompts into a second cache, which costs it time and memory.
        command += ["--cache-ram", 0, *self.peer_flags]
        start = time.monotonic()
        with running([str(word) for word in command], log) as process:
            wait_until(lambda: is_healthy(address), process, log)
            yield Server(
                binary=self.build / "nibble",
                out=log.parent,
                address=address,
                process_id=process.pid,
                device="",
                ready_seconds=time.monotonic() - start,
                weight_gigabytes=0,
            )

    def measure_loads(self, server: Server, streams: int, label: str) -> Figures:
        server.bench(f"{label}-warm-up", num_prompts=1, input_len=16, output_len=4)
        figures = {}
        for name in (name for name in self.loads if LOADS[name].streams == streams):
            load = LOADS[name]
            (point,) = server.bench(
                f"{label}-{name}",
                concurrency=streams,
                num_prompts=load.num_prompts,
                input_len=load.input_len,
                output_len=load.output_len,
                max_seconds=LONGEST_ROW_SECONDS,
            )
            made, wanted = point["output_tokens"], load.num_prompts * load.output_len
            if made != wanted:
                raise BenchmarkError(f"{label} made {made} tokens of {wanted} in '{name}'")
            print(f"{self.model.name} {label} {name}: {point['seconds']:.0f} s", file=sys.stderr)
            for figure, kind in load.figures.items():
                if (value := rate(point, kind)) is not None:
                    figures[figure] = value
        return figures

    def measure_bandwidth(self) -> float:
        command = [str(self.build / "bench_cpu_model"), f"threads={self.threads}", "only=bandwidth"]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        return float(find(r"memory reads (\S+) GB/s", output))

    def measure_round(self, number: int) -> dict[str, Figures]:
        figures: dict[str, Figures] = defaultdict(dict)
        contenders = [("nibble", self.serve_nibble), ("peer", self.serve_peer)]
        for index, streams in enumerate(sorted({LOADS[name].streams for name in self.loads})):
            for who, start in contenders if number % 2 else reversed(contenders):
                label = f"{who}-{number}"
                if who == "nibble" and index == 0:  # Just before the decoding that it judges.
                    figures["machine"][BANDWIDTH] = self.measure_bandwidth()
                with start(streams, self.out / f"{label}-server-{streams}.log") as server:
                    figures[who] |= self.measure_loads(server, streams, label)
                    if index == 0:
                        figures[who] |= {"Ready, s": server.ready_seconds} | memory_figures(server)
                    if who == "nibble":
                        figures["machine"][WEIGHTS] = server.weight_gigabytes
        return figures


def table(rounds: list[dict[str, Figures]]) -> Iterator[str]:
    yield "| Tokens/s, unless named | nibble | Peer | Ratio (range) |"
    yield "|---|---:|---:|---:|"
    for name in rounds[0]["nibble"]:
        both = [each for each in rounds if name in each["nibble"] and name in each["peer"]]
        ours, theirs = ([each[who][name] for each in both] for who in ("nibble", "peer"))
        if both:
            ratios = spread([a / b for a, b in zip(ours, theirs, strict=True)], ".2f")
            digits = ",.0f" if median(ours) >= 100 else ".3g"
            yield f"| {name} | {median(ours):{digits}} | {median(theirs):{digits}} | {ratios} |"


def shares(rounds: list[dict[str, Figures]]) -> Iterator[str]:
    figures = [each["nibble"] | each["machine"] for each in rounds]
    yield f"- {BANDWIDTH}: {spread([each[BANDWIDTH] for each in figures], '.1f')}"
    if LONE_DECODE in figures[0]:
        read = [each[LONE_DECODE] * each[WEIGHTS] / each[BANDWIDTH] for each in figures]
        yield f"- Share of that at which one stream reads the weights: {spread(read, '.0%')}"
    batched = [each for each in figures if BATCH_DECODE in each and PREFILL in each]
    if batched:
        of_prefill = [each[BATCH_DECODE] / each[PREFILL] for each in batched]
        yield f"- 16 streams decoding, against nibble's own prefill: {spread(of_prefill, '.0%')}"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="the folder of nibble and bench_cpu_model")
    parser.add_argument("peer", type=Path, help="the peer's llama-server")
    parser.add_argument("models", type=Path, nargs="+", metavar="GGUF")
    parser.add_argument("--out", type=Path, default=Path("results"), help="for logs and figures")
    parser.add_argument("--only", nargs="+", choices=list(LOADS), default=list(LOADS))
    parser.add_argument("--rounds", type=int, default=4, help="best an even number")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--peer-flags", default="-rtr -fa on", help="default: %(default)s")
    arguments = parser.parse_args()
    if min(arguments.rounds, arguments.threads) < 1:
        parser.error("--rounds and --threads must be at least 1")
    programs = [arguments.build / "nibble", arguments.build / "bench_cpu_model", arguments.peer]
    for path in programs + arguments.models:
        if not path.is_file():
            parser.error(f"{path} is not a file")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    for model in arguments.models:
        comparison = Comparison(
            build=arguments.build.resolve(),
            peer=arguments.peer.resolve(),
            peer_flags=shlex.split(arguments.peer_flags),
            model=model,
            threads=arguments.threads,
            loads=arguments.only,
            out=arguments.out / model.stem,
        )
        comparison.out.mkdir(parents=True, exist_ok=True)
        read_into_cache(model)
        rounds = []
        for number in range(1, arguments.rounds + 1):
            rounds.append(comparison.measure_round(number))
            (comparison.out / "rounds.json").write_text(json.dumps(rounds, indent=1))
        title = f"{model.name}, threads: {arguments.threads}, rounds: {len(rounds)}"
        report = "\n".join([title, "", *table(rounds), "", *shares(rounds), ""])
        (comparison.out / "table.md").write_text(report)
        print(report, flush=True)


if __name__ == "__main__":
    try:
        main()
    except (BenchmarkError, subprocess.CalledProcessError) as error:
        sys.exit(str(error))
