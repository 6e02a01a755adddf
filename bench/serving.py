"""Runs `nibble serve` on loopback, and `nibble bench` against it, for the benchmark scripts."""

import http.client
import json
import re
import subprocess
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

Point = dict[str, Any]  # An entry of `points` in the JSON of `nibble bench`.

PATIENCE_SECONDS = 120


class BenchmarkError(Exception):
    """A measurement could not be made."""


@contextmanager
def running(command: list[str], log: Path) -> Iterator[subprocess.Popen[bytes]]:
    """A process whose output goes to `log`, and that ends with the block."""
    with log.open("wb") as output:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def failure(log: Path) -> BenchmarkError:
    last_lines = log.read_text(errors="replace").strip().splitlines()[-3:]
    return BenchmarkError(f"{log}: " + " / ".join(map(str.strip, last_lines)))


def finish(process: subprocess.Popen[bytes], log: Path) -> None:
    if process.wait() != 0:
        raise failure(log)


def wait_until(condition: Callable[[], bool], process: subprocess.Popen[bytes], log: Path) -> None:
    """Raises if `process` ends first."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        if process.poll() is not None or time.monotonic() > deadline:
            raise failure(log)
        time.sleep(0.01)


@dataclass(frozen=True)
class Server:
    binary: Path
    out: Path
    address: str
    process_id: int
    device: str
    ready_seconds: float
    weight_gigabytes: float

    def metric(self, name: str) -> float:
        connection = http.client.HTTPConnection(self.address, timeout=PATIENCE_SECONDS)
        connection.request("GET", "/metrics")
        metrics = connection.getresponse().read().decode()
        connection.close()
        return float(find(rf"(?m)^[^#\s]*{name}\S* (\S+)", metrics))

    def memory(self, kind: str) -> int:
        """In bytes. `kind` is VmRSS for what is resident, or VmHWM for its peak."""
        status = Path(f"/proc/{self.process_id}/status").read_text()
        return 1024 * int(find(rf"{kind}:\s*(\d+) kB", status))

    def num_descriptors(self) -> int:
        return len(list(Path(f"/proc/{self.process_id}/fd").iterdir()))

    def open_files(self) -> Counter[str]:
        """What its descriptors stand for."""
        files: Counter[str] = Counter()
        for descriptor in Path(f"/proc/{self.process_id}/fd").iterdir():
            with suppress(FileNotFoundError):
                files[str(descriptor.readlink())] += 1
        return files

    def num_first_tokens(self) -> int:
        """How many requests have had their first token so far."""
        return int(self.metric("time_to_first_token_seconds_count"))

    def bench_command(self, name: str, **flags: object) -> list[str]:
        """Keywords are flags, which a list repeats. The figures go to NAME.json."""
        defaults = {
            "url": f"http://{self.address}",
            "json": self.out / f"{name}.json",
            "max_seconds": PATIENCE_SECONDS,
        }
        words = [
            f"--{key.replace('_', '-')}={value}"
            for key, values in (defaults | flags).items()
            for value in (values if isinstance(values, list) else [values])
        ]
        return [str(self.binary), "bench", *words]

    def points(self, name: str) -> list[Point]:
        return list(json.loads((self.out / f"{name}.json").read_text())["points"])

    def bench(self, name: str, **flags: object) -> list[Point]:
        log = self.out / f"{name}.log"
        with running(self.bench_command(name, **flags), log) as process:
            finish(process, log)
        points = self.points(name)
        if any(point["cut"] for point in points):
            raise BenchmarkError(f"{name} did not end in the time that it was given")
        return points


def spread(values: list[float], style: str) -> str:
    """The median, and the range if there is one."""
    text = f"{median(values):{style}}"
    return f"{text} ({min(values):{style}} to {max(values):{style}})" if len(values) > 1 else text


def find(pattern: str, text: str) -> str:
    match = re.search(pattern, text)
    if not match:
        raise BenchmarkError(f"the server's output has nothing like {pattern}")
    return match[1]


@contextmanager
def serve(binary: Path, model: Path, flags: list[str], log: Path) -> Iterator[Server]:
    """A ready server. It and its load tests write into the folder of `log`."""
    command = [str(binary), "serve", str(model), "--host=127.0.0.1", "--port=0", "--grpc-port=0"]
    start = time.monotonic()
    with running(command + flags, log) as process:
        wait_until(lambda: b", gRPC on " in log.read_bytes(), process, log)
        ready_seconds = time.monotonic() - start
        text = log.read_text(errors="replace")
        size, unit = find(r"weights: (\S+ [MG]B)", text).split()
        yield Server(
            binary=binary,
            out=log.parent,
            address=find(r"HTTP on http://(\S+),", text),
            process_id=process.pid,
            device=find(r"device: (.*)", text),
            ready_seconds=ready_seconds,
            weight_gigabytes=float(size) / (1000 if unit == "MB" else 1),
        )
