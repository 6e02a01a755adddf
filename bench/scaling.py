"""Shows that a request's cost grows no faster than its size, for each thing that has a limit.

Each is sent at a large but usual size and at ten times that, to a new server. The cost is the
server's CPU time, and how far its peak of memory rose. It needs only the standard library.
"""

import argparse
import contextlib
import http.client
import json
import resource
import socket
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from serving import PATIENCE_SECONDS, BenchmarkError, Server, serve

# Ten times the work may cost twice that again, for caches and for buffers that double.
MAX_RATIO = 20
# Below these, a cost is mostly noise.
LEAST_SECONDS = 0.005
LEAST_BYTES = 2 << 20

SENTENCE = "The quick brown fox jumps over the dog. "
ONE_TOKEN = {"prompt": "a", "max_tokens": 1}


def send(server: Server, path: str, data: bytes, status: int = 200, kind: str = "") -> None:
    connection = http.client.HTTPConnection(server.address, timeout=PATIENCE_SECONDS)
    with contextlib.closing(connection):
        connection.request("POST", path, data, {"Content-Type": kind or "application/json"})
        response = connection.getresponse()
        reply = response.read()
    if response.status != status:
        raise BenchmarkError(f"{path} gave {response.status}: {reply[:300]!r}")


def posting(
    path: str, make: Callable[[int], object], status: int = 200
) -> Callable[[Server, int], None]:
    return lambda server, size: send(server, path, json.dumps(make(size)).encode(), status)


def text(size: int) -> str:
    return SENTENCE * (size // len(SENTENCE))


def messages(count: int) -> object:
    return [{"role": ["user", "assistant"][i % 2], "content": SENTENCE} for i in range(count)]


def schema(num_properties: int) -> object:
    names = [f"field_{i}" for i in range(num_properties)]
    properties = dict.fromkeys(names, {"type": "string"})
    return {"type": "object", "properties": properties, "required": names}


def tools(count: int) -> object:
    functions = [{"name": f"tool_{i}", "parameters": schema(5)} for i in range(count)]
    return [{"type": "function", "function": function} for function in functions]


def upload(server: Server, size: int) -> None:
    row = json.dumps({"messages": messages(2)}) + "\n"
    part = '--cut\r\nContent-Disposition: form-data; name="{}\r\n\r\n{}\r\n'
    form = part.format('purpose"', "fine-tune")
    form += part.format('file"; filename="a.jsonl"', row * (size // len(row))) + "--cut--\r\n"
    send(server, "/v1/files", form.encode(), kind="multipart/form-data; boundary=cut")


def hold_connections(server: Server, count: int) -> None:
    host, port = server.address.split(":")
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            connection = stack.enter_context(socket.create_connection((host, int(port))))
            connection.sendall(b"GET /health HTTP/1.1\r\n\r\n")
            if not connection.recv(1024).startswith(b"HTTP/1.1 200"):
                raise BenchmarkError("a probe was refused")


@dataclass(frozen=True)
class Case:
    name: str
    size: int
    run: Callable[[Server, int], None]
    needs_fine_tuning: bool = False


def tokenizing(make: Callable[[int], object]) -> Callable[[Server, int], None]:
    return posting("/tokenize", make)


def completing(make: Callable[[int], dict[str, object]]) -> Callable[[Server, int], None]:
    return posting("/v1/completions", lambda size: ONE_TOKEN | make(size))


CASES = [
    Case("Bytes of text, tokenized", 400_000, tokenizing(lambda n: {"prompt": text(n)})),
    Case("Bytes of one letter, tokenized", 400_000, tokenizing(lambda n: {"prompt": "a" * n})),
    Case(
        "Bytes of a prompt that is too long",
        3_000_000,
        posting("/v1/completions", lambda n: {"prompt": text(n)}, status=400),
    ),
    Case("Tokens, detokenized", 100_000, posting("/detokenize", lambda n: {"tokens": [99] * n})),
    Case("Messages, rendered", 1000, tokenizing(lambda n: {"messages": messages(n)})),
    Case(
        "Tools, rendered", 100, tokenizing(lambda n: {"messages": messages(1), "tools": tools(n)})
    ),
    Case("Keys of a JSON object", 10_000, completing(lambda n: {f"k{i}": i for i in range(n)})),
    Case("Properties of a schema", 100, completing(lambda n: {"guided_json": schema(n)})),
    Case(
        "Stop strings of 1,000 bytes",
        6,
        completing(lambda n: {"stop": [f"{i:a>1000}" for i in range(n)]}),
    ),
    Case("Choices (`n`)", 12, completing(lambda n: {"n": n})),
    Case("Open connections", 1000, hold_connections),
    Case("Bytes of an upload", 20_000_000, upload, needs_fine_tuning=True),
]


def cpu_seconds(server: Server) -> float:
    threads = Path(f"/proc/{server.process_id}/task").glob("*/schedstat")
    return sum(int(path.read_text().split()[0]) for path in threads) / 1e9


def measure(server: Server, case: Case) -> list[tuple[float, int]]:
    """Seconds and bytes, at the two sizes."""
    case.run(server, max(case.size // 10, 1))  # What is set up only once is not counted.
    Path(f"/proc/{server.process_id}/clear_refs").write_text("5")  # Forgets the peak.
    memory = server.memory("VmRSS")
    costs = []
    for size in (case.size, 10 * case.size):
        start = cpu_seconds(server)
        case.run(server, size)
        costs.append((cpu_seconds(server) - start, server.memory("VmHWM") - memory))
    return costs


def run_case(case: Case, args: argparse.Namespace, scratch: Path) -> bool:
    flags = ["--device=cpu", "--threads=1", "--kv-cache-tokens=4096"]
    if case.needs_fine_tuning:
        flags += ["--enable-fine-tuning", f"--state-dir={scratch / 'state'}"]
    with serve(args.build / "nibble", args.model, flags, scratch / "server.log") as server:
        (seconds, memory), (more_seconds, more_memory) = measure(server, case)
    is_linear = more_seconds <= MAX_RATIO * max(seconds, LEAST_SECONDS)
    is_linear &= more_memory <= MAX_RATIO * max(memory, LEAST_BYTES)
    print(
        f"| {case.name} | {case.size:,} | {seconds * 1e3:,.0f} | {more_seconds * 1e3:,.0f} "
        f"| {memory / 1e6:,.0f} | {more_memory / 1e6:,.0f} |{'' if is_linear else ' TOO STEEP'}",
        flush=True,
    )
    return is_linear


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--build", type=Path, default=Path(__file__).resolve().parents[1] / "build")
    parser.add_argument("--only", default="", help="the cases whose names have this text")
    args = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    print("| What | Size | CPU ms | At 10 times | MB | At 10 times |\n|---|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        try:
            results = [
                run_case(each, args, Path(scratch)) for each in CASES if args.only in each.name
            ]
        except (BenchmarkError, OSError) as error:
            sys.exit(f"scaling: {error}")
    sys.exit(0 if results and all(results) else 1)


if __name__ == "__main__":
    main()
