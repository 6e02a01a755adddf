"""Overloads `nibble serve` with clients good and bad, and fails unless it holds up.

Three times as many clients as the server has places share a small KV pool. A third of them leave in
mid-request, some never read, and some send what must be refused. The standard library is enough.
"""

import argparse
import asyncio
import collections
import contextlib
import http.client
import json
import multiprocessing
import random
import re
import socket
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from serving import PATIENCE_SECONDS, BenchmarkError, Server, serve
from tiny_model import write_tiny_model

CONTEXT = 256
TOKEN_IDS = range(200)  # Every model has these.
OVERLOAD = 3
# Kinds of client, and how often each comes.
MIX = {"reads": 55, "leaves": 33, "never reads": 2, "is bad": 10}
MAX_UNREAD_CONNECTIONS = 64
MAX_MEMORY_GROWTH_BYTES = 8 << 20  # From the second quarter of the run to the last.
IDLE_GAUGES = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
PROBES = ("/health", "/ready", "/metrics")

Usage = tuple[int, int]  # Tokens of the prompt and of the completion.


def post(path: str, body: object, request_id: str) -> bytes:
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nConnection: close\r\nX-Request-Id: {request_id}\r\n"
    return f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data


def good_request(chance: random.Random, request_id: str, **changes: object) -> bytes:
    body: dict[str, Any] = {
        "max_tokens": chance.randint(1, 48),
        "ignore_eos": True,
        "temperature": chance.choice([0, 0.8]),
        "seed": chance.randrange(1 << 32),
        "n": chance.choice([1] * 7 + [2]),
        "stop": chance.choice([None] * 7 + ["e"]),
        "response_format": chance.choice([None] * 15 + [{"type": "json_object"}]),
    }
    if chance.random() < 0.5:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    if chance.random() < 0.25 and not changes:
        words = "".join(chance.choices("abc ", k=chance.randint(1, 60)))
        body["messages"] = [{"role": "user", "content": words}]
        return post("/v1/chat/completions", body, request_id)
    shared = [chance.randrange(4)] * chance.choice([0, 0, 70])
    body["prompt"] = shared + chance.choices(TOKEN_IDS, k=chance.randint(1, 40))
    return post("/v1/completions", body | changes, request_id)


def bad_request(chance: random.Random, request_id: str) -> tuple[bytes, int]:
    """Also gives the status that it must get."""
    fine = post("/v1/completions", {"prompt": "a"}, request_id)
    bodies: list[tuple[object, int]] = [
        (b'{"prompt": "a', 400),
        (b"[" * 1000, 400),
        (b'{"prompt": "\xff"}', 400),
        ({"prompt": [1] * (CONTEXT + 1)}, 400),
        ({"prompt": "word " * 60000}, 400),
        ({"prompt": [-1]}, 400),
        ({"prompt": "a", "top_p": 7}, 400),
        ({"prompt": "a", "n": 1000}, 400),
        ({"prompt": "a", "guided_regex": "(" * chance.randint(1, 2000)}, 400),
        ({"prompt": "a", "model": request_id}, 404),
    ]
    if chance.random() < 0.75:
        body, status = chance.choice(bodies)
        return post("/v1/completions", body, request_id), status
    return chance.choice(
        [
            (fine.replace(b"/v1/completions", f"/{request_id}".encode()), 404),
            (fine.replace(b"POST", b"PUT"), 405),
            (fine.replace(b"Length: ", b"Length: 99999999"), 413),
            (fine.replace(b"Length: ", b"Length: x"), 400),
        ]
    )


def usage_of(response: bytes) -> Usage | None:
    """That of a reply which is whole. A chunk of HTTP never ends inside an event."""
    is_stream = b"text/event-stream" in response[:400]
    if is_stream and (b'data: {"error"' in response or b"data: [DONE]" not in response[-40:]):
        return None
    usage = response[response.rfind(b'"usage":{') :]
    prompt = re.search(rb'"prompt_tokens":(\d+)', usage)
    completion = re.search(rb'"completion_tokens":(\d+)', usage)
    return (int(prompt[1]), int(completion[1])) if prompt and completion else None


@dataclass
class Tally:
    outcomes: collections.Counter[str] = field(default_factory=collections.Counter)
    usages: dict[str, Usage] = field(default_factory=dict)  # By request id, as clients were told.
    stayed: set[str] = field(default_factory=set)  # The ids of all but those who left.
    faults: list[str] = field(default_factory=list)


class Crowd:
    """The clients. Each makes one request after another until all have been made."""

    def __init__(self, server: Server, num_requests: int, seed: int) -> None:
        host, port = server.address.split(":")
        self.address = (host, int(port))
        self.num_requests = num_requests
        self.seed = seed
        self.num_begun = 0
        self.tally = Tally()
        self.unread: collections.deque[socket.socket] = collections.deque()
        self.reply_seconds = 0.1  # A running mean.

    async def run_client(self) -> None:
        while self.num_begun < self.num_requests:
            request_id = f"soak-{self.num_begun}"
            self.num_begun += 1
            chance = random.Random(f"{self.seed} {request_id}")
            (kind,) = chance.choices(list(MIX), list(MIX.values()))
            try:
                outcome = await asyncio.wait_for(
                    self.act(kind, chance, request_id), PATIENCE_SECONDS
                )
                self.tally.outcomes[outcome] += 1
            except (OSError, TimeoutError, BenchmarkError) as error:
                self.tally.faults.append(f"{request_id}, which {kind}: {error!r}")

    async def act(self, kind: str, chance: random.Random, request_id: str) -> str:
        if kind == "leaves":
            with await self.send(good_request(chance, request_id)):
                await asyncio.sleep(chance.uniform(0, self.reply_seconds))
            return "left"
        self.tally.stayed.add(request_id)
        if kind == "never reads":
            request = good_request(chance, request_id, stream=True, logprobs=20, max_tokens=100)
            self.unread.append(await self.send(request, receive_bytes=1024))
            if len(self.unread) > MAX_UNREAD_CONNECTIONS:
                self.unread.popleft().close()
            return "never read"
        if kind == "is bad":
            request, status = bad_request(chance, request_id)
            require_refusal(await self.exchange(request), status)
            return "refused as bad"
        return await self.ask(good_request(chance, request_id), request_id)

    async def ask(self, request: bytes, request_id: str) -> str:
        start = time.monotonic()
        response = await self.exchange(request)
        if response.startswith(b"HTTP/1.1 429"):
            require_refusal(response, 429)
            # As long as a reply would have taken, so that the load stays what was meant.
            await asyncio.sleep(self.reply_seconds)
            return "refused with 429"
        usage = usage_of(response)
        if not response.startswith(b"HTTP/1.1 200") or usage is None:
            raise BenchmarkError(f"no whole reply: {response[:20]!r} ... {response[-300:]!r}")
        self.tally.usages[request_id] = usage
        self.reply_seconds += (time.monotonic() - start - self.reply_seconds) / 50
        return "answered"

    async def send(self, request: bytes, receive_bytes: int = 0) -> socket.socket:
        loop = asyncio.get_running_loop()
        with contextlib.ExitStack() as on_failure:
            connection = on_failure.enter_context(socket.socket())
            connection.setblocking(False)
            if receive_bytes:
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_bytes)
            await loop.sock_connect(connection, self.address)
            await loop.sock_sendall(connection, request)
            on_failure.pop_all()
        return connection

    async def exchange(self, request: bytes) -> bytes:
        response = b""
        with await self.send(request) as connection:
            while more := await asyncio.get_running_loop().sock_recv(connection, 1 << 16):
                response += more
        return response


def require_refusal(response: bytes, status: int) -> None:
    is_explained = b'{"error":{"message":' in response
    says_when = status != 429 or b"Retry-After: " in response
    if not (response.startswith(f"HTTP/1.1 {status}".encode()) and is_explained and says_when):
        raise BenchmarkError(f"not a proper {status}: {response[:400]!r}")


@dataclass(frozen=True)
class Sample:
    share_begun: float
    memory_bytes: int
    num_descriptors: int
    kv_usage: float


def time_probe(address: str, path: str) -> float:
    """Milliseconds from connecting to the reply's last byte."""
    start = time.monotonic()
    connection = http.client.HTTPConnection(address, timeout=PATIENCE_SECONDS)
    with contextlib.closing(connection):
        connection.request("GET", path)
        response = connection.getresponse()
        response.read()
    if response.status != 200:
        raise BenchmarkError(f"{path} gave {response.status} under load")
    return 1000 * (time.monotonic() - start)


async def probe(
    server: Server, prober: ProcessPoolExecutor, clients: asyncio.Future[Any]
) -> list[float]:
    loop = asyncio.get_running_loop()
    times: list[float] = []
    while not clients.done():
        for path in PROBES:
            times.append(await loop.run_in_executor(prober, time_probe, server.address, path))
        await asyncio.wait([clients], timeout=0.05)
    return times


async def watch(server: Server, crowd: Crowd, clients: asyncio.Future[Any]) -> list[Sample]:
    samples: list[Sample] = []
    while not clients.done():
        kv_usage = await asyncio.to_thread(server.metric, "kv_cache_usage_perc")
        share = crowd.num_begun / crowd.num_requests
        samples.append(Sample(share, server.memory("VmRSS"), server.num_descriptors(), kv_usage))
        await asyncio.wait([clients], timeout=0.05)
    return samples


async def overload(
    server: Server, crowd: Crowd, num_clients: int
) -> tuple[list[Sample], list[float]]:
    """Also gives the probes' times, taken in another process so that no client of ours adds any."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as prober:
        prober.submit(time_probe, server.address, PROBES[0]).result()  # Starts that process.
        clients = asyncio.gather(*(crowd.run_client() for _ in range(num_clients)))
        _, samples, probe_times = await asyncio.gather(
            clients, watch(server, crowd, clients), probe(server, prober, clients)
        )
    return samples, probe_times


def settles(server: Server, num_descriptors: int) -> bool:
    """Whether the server comes to hold no request, no page and no more descriptors than these."""
    deadline = time.monotonic() + PATIENCE_SECONDS / 4
    while server.num_descriptors() > num_descriptors or any(map(server.metric, IDLE_GAUGES)):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True


def check_accounts(server: Server, log: Path, tally: Tally) -> dict[str, bool]:
    """Those who left are told no usage, so the log stands between the replies and the counters."""
    text = log.read_text(errors="replace")
    lines = collections.Counter(re.findall(r" request_id=(soak-\d+) ", text))
    pattern = r" request_id=(soak-\d+) .* prompt_tokens=(\d+) .* completion_tokens=(\d+) "
    logged = {name: (int(a), int(b)) for name, a, b in re.findall(pattern, text)}
    totals = [sum(usage[part] for usage in logged.values()) for part in (0, 1)]
    counters = [server.metric(f"{name}_tokens_total") for name in ("prompt", "generation")]
    return {
        "each request has one line of the log, unless it left before it was read": (
            tally.stayed <= lines.keys() and set(lines.values()) == {1}
        ),
        "each reply's usage is that of its line": tally.usages.items() <= logged.items(),
        f"the token counters, {counters[0]:.0f} and {counters[1]:.0f}, are the lines' sums": (
            counters == [float(total) for total in totals]
        ),
    }


def check_flatness(samples: list[Sample], most_descriptors: int) -> dict[str, bool]:
    early, late = (
        [each.memory_bytes for each in samples if low < each.share_begun <= low + 0.25]
        for low in (0.25, 0.75)
    )
    if not early or not late:
        raise BenchmarkError("the run was too short to follow its memory: raise --requests")
    before, after = statistics.median(early), statistics.median(late)
    peak = max(each.num_descriptors for each in samples)
    return {
        f"memory stays flat: {before / 1e6:.1f} MB in the second quarter, {after / 1e6:.1f} MB in "
        "the last": after - before <= MAX_MEMORY_GROWTH_BYTES,
        f"descriptors stay within the clients' number: {peak} at most": peak <= most_descriptors,
    }


def check_probes(times: list[float], limit: float) -> dict[str, bool]:
    ranked = sorted(times)
    half, most, longest = (ranked[round(share * (len(times) - 1))] for share in (0.5, 0.99, 1))
    return {
        f"{len(times)} probes are answered within {limit:.0f} ms: half in {half:.1f} ms, 99% in "
        f"{most:.1f} ms, all in {longest:.1f} ms": longest <= limit
    }


def soak(server: Server, log: Path, args: argparse.Namespace) -> bool:
    num_clients = OVERLOAD * 2 * args.max_num_seqs
    idle_files = server.open_files()
    idle_descriptors = idle_files.total()
    crowd = Crowd(server, args.requests, args.seed)
    start = time.monotonic()
    samples, probe_times = asyncio.run(overload(server, crowd, num_clients))
    seconds = time.monotonic() - start
    tally = crowd.tally
    checks = {
        f"every request is answered or refused: {len(tally.faults)} were not": not tally.faults,
        "the server was overloaded, and still answered": all(
            tally.outcomes[outcome] for outcome in ("answered", "refused with 429")
        ),
        "KV use returns to zero while clients are still not reading": settles(
            server, idle_descriptors + len(crowd.unread)
        ),
    }
    for connection in crowd.unread:
        connection.close()
    checks[f"descriptors return to {idle_descriptors}"] = settles(server, idle_descriptors)
    # A client's last connection may linger while it makes its next.
    most_descriptors = idle_descriptors + 2 * num_clients + MAX_UNREAD_CONNECTIONS
    checks |= check_flatness(samples, most_descriptors) | check_accounts(server, log, tally)
    checks |= check_probes(probe_times, args.max_probe_ms)

    print(f"{server.device}: {args.requests} requests of {num_clients} clients in {seconds:.1f} s")
    print(", ".join(f"{count} {outcome}" for outcome, count in tally.outcomes.most_common()))
    peak_kv_usage = max(each.kv_usage for each in samples)
    preemptions = server.metric("num_preemptions_total")
    print(f"KV use reached {peak_kv_usage:.0%}, with {preemptions:.0f} preemptions")
    for claim, holds in checks.items():
        print("ok    " if holds else "FAILED", claim)
    for file, count in (server.open_files() - idle_files).most_common(5):
        print(f"still open: {count} of {file}")
    for fault in tally.faults[:5]:
        print(fault)
    return all(checks.values())


def main() -> None:
    repository = Path(__file__).resolve().parents[1]
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other flags go to `nibble serve`.", allow_abbrev=False
    )
    add = parser.add_argument
    add("--build", type=Path, default=repository / "build", help="the folder that has nibble")
    add("--model", type=Path, help="by default, a tiny random one")
    add("--out", type=Path, help="keep the server's log in this folder")
    add("--requests", type=int, default=20000)
    add("--max-num-seqs", type=int, default=64, help="as many again may queue")
    add("--max-probe-ms", type=float, default=100, help="the slowest that a probe may be")
    add("--seed", type=int, default=0)
    args, more_flags = parser.parse_known_args()
    flags = [
        f"--max-model-len={CONTEXT}",
        f"--max-num-seqs={args.max_num_seqs}",
        f"--max-queued-requests={args.max_num_seqs}",
        f"--kv-cache-tokens={max(CONTEXT, 16 * args.max_num_seqs)}",
    ]
    with tempfile.TemporaryDirectory() as scratch:
        log = (args.out or Path(scratch)) / "soak.log"
        log.parent.mkdir(parents=True, exist_ok=True)
        model = args.model or write_tiny_model(Path(scratch) / "model", args.seed)
        try:
            with serve(args.build / "nibble", model, flags + more_flags, log) as server:
                sys.exit(0 if soak(server, log, args) else 1)
        except (BenchmarkError, OSError) as error:
            sys.exit(f"soak: {error}")


if __name__ == "__main__":
    main()
