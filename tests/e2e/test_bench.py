"""`nibble bench` against the real server, and against a mock of other OpenAI-style servers."""

import json
import os
import pty
import signal
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from xml.etree import ElementTree

import pytest
from harness import BINARY, MODEL_NAME, PATIENCE_SECONDS, REPOSITORY, clean_environment, wait_until

TEXT = {"choices": [{"text": "a"}]}


def run(*command, env=None, stderr=subprocess.PIPE):
    return subprocess.run(
        list(map(str, command)),
        stdout=subprocess.PIPE,
        stderr=stderr,
        text=True,
        timeout=PATIENCE_SECONDS,
        env=clean_environment() | (env or {}),
    )


@pytest.fixture
def bench(tmp_path):
    """Runs the command and checks its status. The result has the JSON's `.points`, if any."""

    def bench(*flags, status=0, **options):
        path = tmp_path / "figures.json"
        path.unlink(missing_ok=True)
        result = run(BINARY, "bench", "--json", path, *flags, **options)
        assert result.returncode == status, (result.stdout, result.stderr)
        result.points = json.loads(path.read_text())["points"] if path.exists() else None
        return result

    return bench


@pytest.fixture(params=["http", "grpc"])
def target(request):
    """The flag that points at a server, for each transport."""
    if request.param == "http":
        return lambda server: f"--url={server.url}"
    return lambda server: f"--grpc={server.grpc_address}"


def column(result, *keys):
    return [tuple(point[key] for key in keys) for point in result.points]


def test_counts_agree_with_the_servers_and_no_prompt_is_cached(server, target, bench):
    flags = (target(server), "--concurrency=1,2", "--num-prompts=2", "--input-len=17")
    before = server.metric("generation_tokens_total")
    for _ in range(2):
        result = bench(*flags, "--output-len=3")
        keys = ("concurrency", "completed", "prompt_tokens", "cached_tokens", "output_tokens")
        assert column(result, *keys) == [(1, 2, 34, 0, 6), (2, 2, 34, 0, 6)]
    assert server.metric("generation_tokens_total") - before == 24
    assert result.stdout.startswith(f"{MODEL_NAME} at ")
    assert "2 streams: 2 completed, 0 failed" in result.stdout


def test_a_shared_prefix_is_found_in_the_cache(server, target, bench):
    flags = ("--input-len=20", "--shared-prefix-len=16", "--output-len=1", "--num-prompts=3")
    assert column(bench(target(server), *flags), "prompt_tokens", "cached_tokens") == [(60, 32)]


def test_each_word_of_a_chat_is_one_token(server, target, bench):
    flags = (target(server), "--chat", "--output-len=2", "--num-prompts=1", "--seed=1")
    short, long = (bench(*flags, f"--input-len={length}").points[0] for length in (1, 41))
    assert long["prompt_tokens"] - short["prompt_tokens"] == 40


def test_a_prompt_file_with_arrivals(server, target, bench, tmp_path):
    messages = [{"role": "user", "content": "Hi"}]
    lines = [{"prompt": "Hello"}, {"prompt": [5, 6], "max_tokens": 4}, {"messages": messages}]
    path = tmp_path / "prompts.jsonl"
    path.write_text("\r\n\r\n".join(map(json.dumps, lines)), encoding="utf-8-sig")
    result = bench(target(server), "--prompts", path, "--rate=50", "--output-len=2", "--ignore-eos")
    prompt_tokens = 1 + 2 + server.post("/tokenize", messages=messages)["count"]
    keys = ("rate", "completed", "prompt_tokens", "output_tokens", "decode")
    assert column(result, *keys) == [(50, 3, prompt_tokens, 8, None)]


def test_refusals_are_reported_and_end_the_sweep(server, target, bench):
    result = bench(target(server), "--input-len=3000", "--concurrency=1,2", status=1)
    assert column(result, "completed", "failed") == [(0, 4)]
    assert "prompt is too long" in result.stdout


def test_the_time_limit_cancels_open_requests(server, target, bench):
    flags = ("--input-len=4", "--output-len=2000", "--concurrency=2", "--max-seconds=0.5")
    assert column(bench(target(server), *flags), "completed", "failed", "cut") == [(0, 0, 2)]
    server.wait_until_idle()


def test_the_key_is_sent(start_server, bench):
    locked = start_server("--api-key=secret")
    for address in (f"--url={locked.url}/v1/", f"--grpc={locked.grpc_address}"):
        flags = (address, "--input-len=1", "--output-len=1", "--num-prompts=1")
        assert "key" in bench(*flags, status=1).stderr
        assert column(bench(*flags, "--api-key=secret"), "completed") == [(1,)]
        assert column(bench(*flags, env={"NIBBLE_API_KEY": "secret"}), "completed") == [(1,)]


def test_the_h100_script_makes_its_table(model_dir, tmp_path):
    script = REPOSITORY / "bench" / "h100.py"
    flags = ("--quick", "--extra=--device cpu --quantization int4", "--only=start,prefill,stall")
    result = run(
        sys.executable, script, BINARY.parent, "--model", model_dir, "--out", tmp_path, *flags
    )
    assert result.returncode == 0, result.stdout + result.stderr
    rows = json.loads((tmp_path / "table.json").read_text())["rows"]
    assert [row["figure"].split()[0] for row in rows] == ["Time", "Weights,", "Prefill", "Longest"]


def test_a_made_up_adapter_is_served(start_server, model_dir, bench, tmp_path):
    script = REPOSITORY / "bench" / "make_adapter.py"
    assert run(sys.executable, script, model_dir, tmp_path / "adapter", "--rank=2").returncode == 0
    server = start_server(f"--lora-modules=made-up={tmp_path / 'adapter'}")
    flags = ("--input-len=4", "--output-len=2", "--num-prompts=2", f"--url={server.url}")
    assert column(bench(*flags, "--model=made-up", f"--model={MODEL_NAME}"), "completed") == [(2,)]


def events(*chunks):
    return "".join(f"data: {json.dumps(chunk)}\r\n\r\n" for chunk in chunks)


class MockHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(200, json.dumps({"data": [{"id": self.server.model}]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.path, body))
        self.server.may_answer.wait()
        self.reply(*self.server.replies[(len(self.server.requests) - 1) % len(self.server.replies)])

    def reply(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def mock():
    """Gives its `replies` in turn; by default, three chunks and no usage."""
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHandler) as mock:
        mock.flag = f"--url=http://127.0.0.1:{mock.server_port}"
        mock.model = "mock"
        mock.requests = []
        mock.replies = [(200, events(TEXT, TEXT, TEXT) + "data: [DONE]\n\n")]
        mock.may_answer = threading.Event()
        mock.may_answer.set()
        threading.Thread(target=mock.serve_forever, args=(0.01,)).start()
        yield mock
        mock.may_answer.set()
        mock.shutdown()


def test_without_usage_chunks_are_counted(mock, bench):
    result = bench(mock.flag, "--num-prompts=2")
    keys = ("output_tokens", "without_usage", "prefill_tokens_per_second")
    assert column(result, *keys) == [(6, 2, None)]
    assert "2 replies had no usage" in result.stdout


def test_flags_reach_the_request_and_a_seed_repeats_it(mock, bench):
    for seed in (7, 7, 8):
        flags = ("--model=other", "--temperature=0.8", "--top-p=0.9", "--output-len=5")
        extra = '--extra-body={"response_format": {"type": "json_object"}}'
        bench(mock.flag, *flags, extra, "--num-prompts=1", f"--seed={seed}")
    first, repeated, other = mock.requests
    assert first == repeated != other
    path, body = first
    assert (path, len(body.pop("prompt"))) == ("/v1/completions", 512)
    assert body == {
        "model": "other",
        "max_tokens": 5,
        "temperature": 0.8,
        "top_p": 0.9,
        "response_format": {"type": "json_object"},
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True, "continuous_usage_stats": True},
    }


def test_requests_take_several_models_in_turn(mock, bench):
    result = bench(mock.flag, "--model=a", "--model", "b,c", "--model=d", "--num-prompts=5")
    assert [body["model"] for _, body in mock.requests] == ["a", "b,c", "d", "a", "b,c"]
    assert result.stdout.startswith("a, b,c, d at ")


def test_a_prompt_of_many_megabytes_arrives_whole(mock, bench):
    bench(mock.flag, "--input-len=1600000", "--num-prompts=1")
    assert [len(body["prompt"]) for _, body in mock.requests] == [1600000]


def test_each_kind_of_failure_is_counted(mock, bench):
    mock.replies += [
        (429, json.dumps({"error": {"message": "full"}})),
        (502, "\x1b[2JBad\nGateway\x9b2J°"),
        (200, events(TEXT, {"error": {"message": "on fire"}})),
        (200, events(TEXT)),
        (200, "data: {\n\n"),
    ]
    result = bench(mock.flag, "--num-prompts=12", status=1)
    assert column(result, "completed", "failed", "output_tokens") == [(2, 10, 6)]
    assert result.points[0]["errors"] == {
        "HTTP 429: full": 2,
        "HTTP 502: \x1b[2JBad\nGateway\x9b2J°": 2,
        "the stream failed: on fire": 2,
        "the reply is not a stream that ends in [DONE] or a finish_reason": 2,
        "an event is not a JSON object": 2,
    }
    assert "2 x HTTP 502:  [2JBad Gateway 2J°\n" in result.stdout


def test_the_chart_keeps_a_models_name_as_text(mock, bench, tmp_path):
    mock.model = "</text><script>&'\"é\x00\uffff"
    bench(mock.flag, "--concurrency=1,2", "--svg", tmp_path / "chart.svg")
    chart = ElementTree.parse(tmp_path / "chart.svg")
    assert chart.find("{*}text").text.rstrip() == "</text><script>&'\"é"
    assert len(chart.findall("{*}circle")) >= 4


def test_an_interrupt_still_reports(mock):
    mock.may_answer.clear()
    command = [BINARY, "bench", mock.flag, "--concurrency=2,4"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        wait_until(lambda: len(mock.requests) == 2, "both requests are open")
        process.send_signal(signal.SIGINT)
        output, _ = process.communicate(timeout=PATIENCE_SECONDS)
    assert "2 streams: 0 completed, 0 failed, 2 cut short" in output
    assert "4 streams" not in output


def test_progress_is_shown_only_on_a_terminal(mock, bench):
    mock.may_answer.clear()
    assert bench(mock.flag, "--max-seconds=0.3").stderr == ""
    reader, terminal = pty.openpty()
    command = [BINARY, "bench", mock.flag]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=terminal) as process:
        os.close(terminal)
        shown = os.read(reader, 100)
        process.kill()
    os.close(reader)
    assert shown.startswith(b"\r1 stream: 0 of 4 ended, ")


@pytest.mark.parametrize("name", ["chat", "long-prompt", "shared-prefix", "burst"])
def test_scenarios_run(mock, name):
    script = REPOSITORY / "bench" / "scenario"
    result = run(
        script, name, mock.flag, "--concurrency=1", env={"NIBBLE_BUILD_DIR": BINARY.parent}
    )
    assert "1 stream: 4 completed" in result.stdout, result.stderr


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["--concurrency=0"], 2, "--concurrency"),
        (["--rate=nan"], 2, "--rate"),
        (["--rate=1", "--concurrency=1"], 2, "excludes"),
        (["--top-p=2"], 2, "--top-p"),
        (["--extra-body=[]"], 2, "--extra-body"),
        (["--input-len=4", "--shared-prefix-len=5"], 2, "--shared-prefix-len"),
        (["--api-key=a\r\nb: c"], 2, "--api-key"),
        (["--prompts", ""], 2, "--prompts"),
        (["--concurrency=8", "--num-prompts=2"], 1, "2 prompts cannot fill 8 streams"),
        (["--prompts=no/such.jsonl"], 1, "cannot read no/such.jsonl"),
        (["--svg=no/such.svg"], 1, "cannot write no/such.svg"),
    ],
)
def test_wrong_flags_send_nothing(mock, flags, status, message):
    result = run(BINARY, "bench", mock.flag, *flags)
    assert (result.returncode, mock.requests) == (status, [])
    assert message in result.stderr


def test_a_server_that_is_not_there(bench):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        for flag in (f"--url=http://{address}", f"--grpc={address}"):
            assert address in bench(flag, status=1).stderr
            assert column(bench(flag, "--model=any", status=1), "failed") == [(4,)]
