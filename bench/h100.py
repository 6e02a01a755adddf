"""Measures nibble on an H100 with a Llama-3.1-8B-shaped int4 checkpoint, and prints the table.

Rates and gaps are taken by `nibble bench` over HTTP with streaming, without speculation and with
distinct prompts. Only the checkpoints and the peers need more than Python's standard library.
"""

import argparse
import json
import shlex
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from h100_table import Row, Table
from make_adapter import write_adapter
from serving import BenchmarkError, Point, Server, finish, running, serve, wait_until

DECODE_TARGETS = {1: 450, 16: 5200, 64: 10000, 256: 13000}
NUM_ADAPTERS, ADAPTER_RANK = 8, 16
# Each of our programs, and the script that times other libraries on the same shapes.
KERNEL_PEERS = {
    "bench_cuda_linear": "linear_peers.py",
    "bench_cuda_attention": "attention_peers.py",
    "bench_cuda_training": "training_peers.py",
}
# No reply reaches its end, and its strings are bounded so that even a made-up model moves on.
ENDLESS_SCHEMA = {
    "type": "array",
    "minItems": 10000,
    "items": {
        "type": "object",
        "properties": {
            "name": {"type": "string", "maxLength": 60},
            "day": {"type": "string", "format": "date"},
            "count": {"type": "integer", "minimum": 0, "maximum": 999},
            "size": {"enum": ["small", "medium", "large"]},
        },
        "required": ["name", "day", "count", "size"],
    },
}


@dataclass(frozen=True)
class Scale:
    context: int
    output_lens: dict[int, int]  # By the number of streams.
    sampled_streams: tuple[int, ...]
    prefill_len: int
    stalled_streams: int
    stalled_len: int  # Their output, which must outlast the arriving prompt.
    arriving_len: int
    chart_len: int  # Of prompts and of outputs.


# A stream gains a token for about every 2,000 that later prompts prefill, so the first of 256 has
# some 130 when the last begins. All streams decode only for the rest of its output.
FULL = Scale(1024, {1: 256, 16: 160, 64: 128, 256: 208}, (1, 64), 2048, 16, 8192, 8192, 48)
QUICK = Scale(32, {1: 8, 4: 8}, (1,), 64, 2, 2000, 128, 4)


def streams_text(streams: int) -> str:
    return "1 stream" if streams == 1 else f"{streams} streams"


class Measurements:
    """The parts of the table that need a server."""

    def __init__(self, server: Server, scale: Scale) -> None:
        self.server = server
        self.scale = scale
        self.greedy_points: dict[int, Point] = {}

    def steady_point(self, name: str, streams: int, **flags: object) -> Point:
        """One wave of requests, long enough for all of them to decode at once."""
        output_len = self.scale.output_lens[streams]
        for length in (output_len, 3 * output_len):
            (point,) = self.server.bench(
                f"{name}-{streams}",
                concurrency=streams,
                num_prompts=streams,
                # Early streams are ahead by as much as late ones are behind, so while all decode
                # they are half way through their output on average.
                input_len=self.scale.context - length // 2,
                output_len=length,
                **flags,
            )
            decode = point["decode"]
            if (
                decode
                and decode["seconds"] * decode["tokens_per_second"] >= streams * output_len / 5
            ):
                return point
        raise BenchmarkError(f"{streams} streams hardly decoded together; see --max-num-seqs")

    def greedy(self, streams: int) -> Point:
        if streams not in self.greedy_points:
            self.greedy_points[streams] = self.steady_point("greedy", streams)
        return self.greedy_points[streams]

    def cost(self, figure: str, point: Point, target: float | None) -> Row:
        """How much longer a token takes in `point` than in this server's greedy run."""
        rate = point["decode"]["tokens_per_second"]
        base = self.greedy(point["concurrency"])["decode"]["tokens_per_second"]
        note = f"{rate:,.1f} against {base:,.1f} tokens/s"
        return Row(f"{figure}, % slower", 100 * (base / rate - 1), target, True, note)

    def start(self) -> Iterator[Row]:
        yield Row("Time to ready, s", self.server.ready_seconds, 5, True)
        yield Row("Weights, GB", self.server.weight_gigabytes, 5.9, True)

    def decode(self) -> Iterator[Row]:
        for streams in self.scale.output_lens:
            point = self.greedy(streams)
            decode = point["decode"]
            yield Row(
                f"Decode, {streams_text(streams)}, tokens/s",
                decode["tokens_per_second"],
                DECODE_TARGETS.get(streams),
                note=f"mean context {decode['mean_context']:,.0f}, over {decode['seconds']:.2f} s",
            )

    def prefill_ms(self, name: str, **flags: object) -> float:
        length = self.scale.prefill_len
        (point,) = self.server.bench(name, input_len=length, output_len=1, num_prompts=7, **flags)
        return float(point["first_token_ms"]["p50"])

    def prefill(self) -> Iterator[Row]:
        length, median_ms = self.scale.prefill_len, self.prefill_ms("prefill")
        note = f"median first token in {median_ms:.1f} ms"
        yield Row(f"Prefill of {length:,}, tokens/s", 1e3 * length / median_ms, 42000, note=note)

    def sampling(self) -> Iterator[Row]:
        for streams in self.scale.sampled_streams:
            point = self.steady_point("sampled", streams, temperature=0.8, top_p=0.9)
            yield self.cost(f"Temperature 0.8 and top-p 0.9, {streams_text(streams)}", point, 5)

    def structured(self) -> Iterator[Row]:
        body = json.dumps({"structured_outputs": {"json": ENDLESS_SCHEMA}})
        for streams in self.scale.sampled_streams:
            point = self.steady_point("structured", streams, extra_body=body)
            yield self.cost(f"A JSON schema, {streams_text(streams)}", point, 10)

    def stall(self) -> Iterator[Row]:
        server, scale = self.server, self.scale
        streams = scale.stalled_streams
        log = server.out / "stalled.log"
        command = server.bench_command(
            "stalled",
            concurrency=streams,
            num_prompts=streams,
            input_len=scale.context,
            output_len=scale.stalled_len,
        )
        all_started = server.num_first_tokens() + streams
        with running(command, log) as stalled:
            wait_until(lambda: server.num_first_tokens() >= all_started, stalled, log)
            # With a few tokens of output, so that the gap of its last prefill step is closed.
            (arriving,) = server.bench(
                "arriving", input_len=scale.arriving_len, output_len=4, num_prompts=1
            )
            stalled.send_signal(signal.SIGINT)
            finish(stalled, log)
        (point,) = server.points("stalled")
        if point["cut"] != streams or not point["decode"]:
            raise BenchmarkError("the running streams ended before the long prompt did")
        yield Row(
            f"Longest gap in {streams} streams as {scale.arriving_len:,} tokens arrive, ms",
            point["decode"]["longest_gap_ms"],
            60,
            True,
            f"the prompt's first token in {arriving['first_token_ms']['max']:,.0f} ms",
        )

    def chart(self) -> Iterator[Row]:
        """A sweep with one pair of lengths, shorter than the table's to keep it quick."""
        self.server.bench(
            "chart",
            concurrency=",".join(map(str, self.scale.output_lens)),
            input_len=self.scale.chart_len,
            output_len=self.scale.chart_len,
            svg=self.server.out / "chart.svg",
        )
        yield from ()


SERVER_PARTS: dict[str, Callable[[Measurements], Iterator[Row]]] = {
    "start": Measurements.start,
    "decode": Measurements.decode,
    "prefill": Measurements.prefill,
    "sampling": Measurements.sampling,
    "structured": Measurements.structured,
    "stall": Measurements.stall,
    "chart": Measurements.chart,
}
PARTS = [*SERVER_PARTS, "groups", "adapters", "gguf", "kernels"]


def checkpoint(args: argparse.Namespace, group_size: int) -> Path:
    return Path(args.checkpoints, f"llama-8b-shape-int4-g{group_size}")


def make_missing_checkpoints(args: argparse.Namespace, group_sizes: list[int]) -> None:
    script = Path(__file__).with_name("make_checkpoint.py")
    with ExitStack() as stack:
        makers = []
        for size in group_sizes:
            folder = checkpoint(args, size)
            if not (folder / "model.safetensors.index.json").exists():  # It is written last.
                command = [sys.executable, str(script), str(folder), f"--group-size={size}"]
                log = args.out / f"checkpoint-{size}.log"
                makers.append((stack.enter_context(running(command, log)), log))
        for process, log in makers:
            finish(process, log)


@contextmanager
def warm_server(
    args: argparse.Namespace, model: Path, name: str, *more_flags: str
) -> Iterator[Measurements]:
    scale = QUICK if args.quick else FULL
    flags = [
        "--no-speculation",
        f"--served-model-name={model.resolve().name}",
        *more_flags,
        *shlex.split(args.extra),
    ]
    with serve(args.build / "nibble", model, flags, args.out / f"{name}.log") as server:
        server.bench("warm-up", input_len=scale.context, output_len=8, num_prompts=2)
        yield Measurements(server, scale)


def measure_adapters(args: argparse.Namespace, model: Path, plain: Measurements) -> Iterator[Row]:
    """Against the figures that `plain`, a server without slots, has already given."""
    names = [f"adapter-{seed}" for seed in range(NUM_ADAPTERS)]
    with tempfile.TemporaryDirectory() as folder:
        for seed, name in enumerate(names):
            write_adapter(Path(folder, name), model, ADAPTER_RANK, seed)
        modules = [f"{name}={Path(folder, name)}" for name in names]
        with warm_server(args, model, "server-adapters", "--lora-modules", *modules) as served:
            served.server.bench("load", model=names, input_len=8, output_len=2, num_prompts=8)
            for streams in plain.scale.sampled_streams:
                among, used = streams_text(streams), names[:streams]
                unused = served.steady_point("unused-adapters", streams)
                yield plain.cost(f"Adapters loaded and unused, {among}", unused, None)
                point = served.steady_point("adapters", streams, model=used)
                figure = f"Adapters of rank {ADAPTER_RANK}, {len(used)} over {among}"
                yield plain.cost(figure, point, 20 if streams == 64 else None)
            base_ms = served.prefill_ms("prefill-unused-adapters")
            adapted_ms = served.prefill_ms("prefill-adapter", model=names[0])
    note = f"{adapted_ms:.1f} against {base_ms:.1f} ms"
    yield Row("Prefill with an adapter, % slower", 100 * (adapted_ms / base_ms - 1), note=note)


def measure_serving(args: argparse.Namespace, table: Table) -> None:
    # Groups of 32 are a second checkpoint, which a model of the user's own does not have.
    groups = "groups" in args.only and not args.model
    if not args.model:
        make_missing_checkpoints(args, [128, 32] if groups else [128])
    model = args.model or checkpoint(args, 128)
    with warm_server(args, model, "server") as main:
        table.device = main.server.device
        for name, measure in SERVER_PARTS.items():
            if name in args.only:
                with table.part(name):
                    table.rows += measure(main)
        # The other servers are compared with this one, which must first give up the GPU's memory.
        if groups:
            main.greedy(1)
        if "adapters" in args.only:
            for streams in main.scale.sampled_streams:
                main.greedy(streams)
    if groups:
        with table.part("groups"), warm_server(args, checkpoint(args, 32), "server-32") as fine:
            point = fine.steady_point("groups-of-32", 1)
            table.rows.append(main.cost("Groups of 32, 1 stream", point, 12))
    if "adapters" in args.only:
        with table.part("adapters"):
            table.rows += measure_adapters(args, model, main)


def measure_gguf(args: argparse.Namespace, table: Table) -> None:
    script = Path(__file__).with_name("make_gguf.py")
    for kind in ("Q4_0", "Q4_K_M"):
        file = Path(args.checkpoints, f"llama-8b-shape-{kind}.gguf")
        if not file.exists():
            unfinished, log = file.with_suffix(".part"), args.out / f"checkpoint-{kind}.log"
            command = [sys.executable, str(script), str(unfinished), f"--type={kind}"]
            with running(command, log) as process:
                finish(process, log)
            unfinished.rename(file)
        with warm_server(args, file, f"server-{kind}") as served:
            server = served.server
            table.device = table.device or server.device
            note = f"{server.weight_gigabytes:.2f} GB, ready in {server.ready_seconds:.2f} s"
            rate = served.steady_point(kind, 1)["decode"]["tokens_per_second"]
            table.rows.append(Row(f"GGUF {kind}, 1 stream, tokens/s", rate, 420, note=note))


def measure_kernels(args: argparse.Namespace, table: Table) -> None:
    def record(name: str, *command: str | Path) -> None:
        log = args.out / f"{name}.log"
        with table.part(name), running(list(map(str, command)), log) as process:
            finish(process, log)
            table.kernels[name] = log.read_text(errors="replace")

    for program, script in KERNEL_PEERS.items():
        if (args.build / program).exists():
            record(program, args.build / program)
            record(script, sys.executable, Path(__file__).with_name(script))


def parse_parts(text: str) -> list[str]:
    parts = text.split(",")
    if not set(parts) <= set(PARTS):
        raise argparse.ArgumentTypeError(f"choose from {','.join(PARTS)}")
    return parts


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("build", type=Path, nargs="?", default="build", help="the build folder")
    add("--out", type=Path, help="for the table, JSON, chart and logs; default: BUILD/h100")
    add("--only", type=parse_parts, default=PARTS, help=f"some of {','.join(PARTS)}")
    add("--extra", default="", metavar="FLAGS", help="for the server: --extra='--dtype half'")
    add("--model", type=Path, help="serve this folder in place of the made-up checkpoint")
    add("--quick", action="store_true", help="tiny sizes, to try the script on a CPU")
    checkpoints = Path(tempfile.gettempdir(), "nibble-checkpoints")
    add("--checkpoints", type=Path, default=checkpoints, help="22 GB; default: %(default)s")
    args = parser.parse_args()
    args.build = args.build.resolve()
    args.out = args.out or args.build / "h100"
    if not (args.build / "nibble").exists():
        parser.error(f"{args.build} has no nibble; build it first")
    return args


def main() -> int:
    args = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the server is stopped.
    args.out.mkdir(parents=True, exist_ok=True)
    table = Table()
    try:
        if set(args.only) - {"gguf", "kernels"}:
            with table.part("serving"):
                measure_serving(args, table)
        if "gguf" in args.only and not args.model:
            with table.part("gguf"):
                measure_gguf(args, table)
        if "kernels" in args.only:
            measure_kernels(args, table)
    except KeyboardInterrupt:
        table.failures.append("interrupted")
    table.write(args.out)
    print(table.markdown(), end="")
    return 1 if table.failures else 0


if __name__ == "__main__":
    sys.exit(main())
