"""The process as an operator meets it: metrics, logs, browsers, overload and shutdown."""

import contextlib
import datetime
import json
import re
import signal
import subprocess
import sys

import openai
import pytest
from grpc_client import connect, pb, pb_grpc
from harness import BINARY, MODEL_NAME, PATIENCE_SECONDS, REPOSITORY, clean_environment, wait_until

ENDLESS = {"model": MODEL_NAME, "prompt": "a", "extra_body": {"ignore_eos": True}}


def test_metrics_count_what_usage_reports(server):
    server.wait_until_idle()
    names = ["prompt_tokens_total", "generation_tokens_total", "inter_token_latency_seconds_count"]
    names += ["time_to_first_token_seconds_count", "request_queue_time_seconds_count"]
    names += ["e2e_request_latency_seconds_count"]

    def read():
        finished = server.metric("request_success_total", finished_reason="length")
        return [server.metric(name, model_name=MODEL_NAME) for name in names] + [finished]

    before = read()
    usage = server.post("/v1/completions", prompt=[7, 8, 9], max_tokens=2, ignore_eos=True)["usage"]
    growth = [new - old for old, new in zip(before, read(), strict=True)]
    assert growth == [usage["prompt_tokens"], usage["completion_tokens"], 1, 1, 1, 1, 1]
    assert server.metric("cache_config_info", block_size="16", num_gpu_blocks="1024") == 1


def test_junk_makes_no_series(server):
    def series():
        return {(sample.name, str(sample.labels)) for sample in server.samples()}

    before = series()
    assert server.request("/junk").status == 404
    assert server.request("/v1/completions", {"model": "junk", "prompt": "a"}).status == 404
    assert series() == before


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_pages(server, stream):
    server.wait_until_idle()
    aborted = server.metric("request_success_total", finished_reason="abort")
    with contextlib.closing(server.connect()) as connection:
        body = {"prompt": "a", "ignore_eos": True, "stream": stream}
        connection.request("POST", "/v1/completions", json.dumps(body))
        wait_until(lambda: server.metric("kv_cache_usage_perc") > 0, "the request runs")
    server.wait_until_idle()
    assert server.metric("request_success_total", finished_reason="abort") == aborted + 1


def test_every_reply_has_a_request_id(server):
    def id_of(path, body=None, **headers):
        return server.request(path, body, headers).headers["X-Request-Id"]

    stream = {"prompt": "a", "max_tokens": 1, "stream": True}
    calls = [("/health",), ("/junk",), ("/tokenize", b"{"), ("/v1/completions", stream)]
    made = [id_of(*call) for call in calls] + [id_of("/", Host="page.example")]
    made += [id_of("/health", **{"x-request-id": own}) for own in ("", "a\tb", "é", "a" * 129)]
    assert len(set(made)) == len(made)
    assert all(re.fullmatch("[0-9a-f]{24}", each) for each in made)
    for call in calls:
        assert id_of(*call, **{"x-request-id": "trace/7 of 9"}) == "trace/7 of 9"


def test_web_pages_are_kept_out_by_default(server):
    def status(**headers):
        return server.request("/v1/models", headers=headers).status

    assert status(Host="localhost:1") == status(Host="[::1]:1") == status(Origin=server.url) == 200
    assert status(Host="page.example") == status(Host="localhost.page.example") == 403
    assert status(Origin="https://page.example") == status(Origin="null") == 403


def test_keys_hosts_and_origins(start_server):
    key, page = "s3cret-key", "https://page.example"
    server = start_server(
        "--api-key", key, "--allowed-hosts=llm.example", "--allowed-origins", page
    )
    for path in ("/health", "/ready", "/metrics", "/", "/assets/main.js", "/openapi.json"):
        assert server.request(path, headers={"Host": "LLM.example:80"}).status == 200
    for path in ("/v1/completions", "/v1/chat/completions", "/tokenize", "/detokenize", "/junk"):
        assert server.request(path, {}).status == 401
    for path in ("/v1/responses", "/v1/messages", "/v1/messages/count_tokens"):
        assert server.request(path, {}).status == 401
    assert server.request("/assets/../v1/models").status == 404
    for path in ("/v1/models", f"/v1/models/{MODEL_NAME}", "/health/../v1/models"):
        assert server.request(path).status == 401
    with pytest.raises(openai.AuthenticationError):
        server.client(key + "x").models.list()
    assert server.client(key).completions.create(model=MODEL_NAME, prompt="diary", max_tokens=1).id

    asking = {"Origin": page, "Access-Control-Request-Headers": "authorization"}
    preflight = server.request("/v1/completions", headers=asking, method="OPTIONS")
    assert preflight.status == 200
    assert preflight.headers["Access-Control-Allow-Headers"] == "authorization"
    assert preflight.headers["Access-Control-Allow-Methods"] == "GET, POST, DELETE"
    refusal = server.request("/v1/models", headers={"Origin": page})
    assert (refusal.status, refusal.headers["Access-Control-Allow-Origin"]) == (401, page)

    assert server.stop() == 0
    assert key not in server.log() and "diary" not in server.log()


def test_overload_is_refused_and_a_drain_lets_streams_finish(start_server):
    limits = ["--max-num-seqs=1", "--max-queued-requests=1"]
    server = start_server(*limits, f"--shutdown-timeout={PATIENCE_SECONDS}")
    completions = server.client().completions
    running = completions.create(**ENDLESS, stream=True)
    queued = completions.create(**ENDLESS, stream=True, max_tokens=5)
    with pytest.raises(openai.RateLimitError) as caught:
        completions.create(**ENDLESS)
    assert caught.value.response.headers["Retry-After"] == "1"
    with pytest.raises(openai.BadRequestError, match="`n` makes 3 choices, but .* holds 2"):
        completions.create(**ENDLESS, n=3)

    server.process.send_signal(signal.SIGTERM)
    wait_until(lambda: server.request("/ready").status == 503, "it is unready")
    assert server.request("/health").status == 200
    assert server.request("/v1/completions", {"prompt": "a"}).status == 503
    running.close()
    assert [chunk.choices[0].finish_reason for chunk in queued] == [None] * 4 + ["length"]
    assert server.process.wait(PATIENCE_SECONDS) == 0


def test_a_stream_that_outlasts_the_drain_is_told(start_server):
    server = start_server("--shutdown-timeout=0")
    stream = server.client().completions.create(**ENDLESS, stream=True)
    assert server.stop() == 0
    with pytest.raises(openai.APIError, match="shut down"):
        list(stream)


def test_a_shutdown_delay_serves_on_but_sends_clients_elsewhere(start_tiny):
    server = start_tiny(f"--shutdown-delay={PATIENCE_SECONDS}")
    body = {"prompt": "a", "max_tokens": 1}
    assert server.request("/v1/completions", body).headers["Connection"] is None
    server.process.send_signal(signal.SIGTERM)
    wait_until(lambda: server.request("/ready").status == 503, "it is unready")
    late = server.request("/v1/completions", body)
    assert (late.status, late.headers["Connection"]) == (200, "close")
    with connect(server) as channel:
        assert pb_grpc.InferenceStub(channel).Generate(pb.GenerateRequest(text="a", max_tokens=1))
    assert start_tiny("--shutdown-delay=1").stop() == 0


def test_a_json_log_has_one_line_for_each_request(start_tiny):
    name = 'a "b"\n\x1b[2J\x9b{é}'
    server = start_tiny("--log-format=json", "--served-model-name", name)
    body = {"prompt": "dear diary, " * 4, "max_tokens": 9, "ignore_eos": True}
    ids = ["first", 'a" b=\\', "remote", "bad"]
    replies = [server.request("/v1/completions", body, {"x-request-id": id}) for id in ids[:2]]
    with connect(server) as channel:
        request = pb.GenerateRequest(text="dear diary", max_tokens=1, ignore_eos=True, n=2)
        pb_grpc.InferenceStub(channel).Generate(request, metadata=[("x-request-id", "remote")])
    server.request("/v1/completions", body | {"top_p": "diary"}, {"x-request-id": "bad"})
    assert server.metric("request_refused_total", reason="invalid") == 1
    assert server.stop() == 0

    assert server.log().isascii() and "diary" not in server.log()
    lines = [json.loads(line) for line in server.log().splitlines()]
    assert all(datetime.datetime.fromisoformat(line["time"]).tzinfo for line in lines)
    assert sorted(line["request_id"] for line in lines if "request_id" in line) == sorted(ids)
    _, second, remote, bad = (next(x for x in lines if x.get("request_id") == id) for id in ids)
    reply = json.loads(replies[1].text)
    assert reply["id"].endswith(second["id"])
    assert (second["model"], second["outcome"], second["level"]) == (name, "length", "info")
    assert second["prompt_tokens"] == reply["usage"]["prompt_tokens"]
    assert second["cached_tokens"] == reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
    phases = [second[f"{phase}_ms"] for phase in ("queue", "prefill", "decode")]
    assert min(phases) >= 0 and sum(phases) <= second["total_ms"] + 0.2  # Each is rounded.
    assert (remote["choices"], remote["completion_tokens"]) == (2, 2)
    assert (bad["message"], bad["route"], bad["reason"]) == (
        "refused",
        "/v1/completions",
        "invalid",
    )


def test_users_text_cannot_forge_a_line_of_the_text_log(start_tiny):
    server = start_tiny("--served-model-name", "a\n2030-01-01 \x1b[2J\x9b")
    body = {"prompt": "a", "max_tokens": 1}
    server.request("/v1/completions", body, {"x-request-id": "x outcome=forged"})
    assert server.stop() == 0
    assert r'request_id="x outcome=forged" model="a\n2030-01-01 \u001b[2J\u009b" ' in server.log()
    assert not re.search("^2030|[\x1b\x9b]", server.log(), re.MULTILINE)


def test_the_lines_for_requests_can_be_turned_off(start_tiny):
    server = start_tiny("--disable-log-requests")
    server.post("/v1/completions", prompt="a", max_tokens=1)
    assert server.stop() == 0
    assert "request_id" not in server.log()


def test_a_remembered_refusal_of_a_pattern_names_each_requests_own_field(start_tiny):
    server = start_tiny()
    ways = [{"guided_regex": "(a"}, {"structured_outputs": {"regex": "(a"}}] * 2
    replies = [server.request("/v1/completions", {"prompt": "a"} | way) for way in ways]
    errors = [json.loads(reply.text)["error"] for reply in replies]
    assert errors[:2] == errors[2:]
    assert [error["param"].split(".")[0] for error in errors[:2]] == [*ways[0], *ways[1]]


def test_a_short_soak():
    command = [sys.executable, REPOSITORY / "bench/soak.py", f"--build={BINARY.parent}"]
    command += ["--requests=1000", "--max-num-seqs=8", "--device=cpu", "--threads=1"]
    command += ["--max-probe-ms=inf"]  # Each must be answered; how soon is for the benchmark.
    # Freed memory is held back by AddressSanitizer, and would count as growth.
    env = clean_environment()
    env["ASAN_OPTIONS"] += ":quarantine_size_mb=1"
    result = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
