"""The `nibble` program: its settings, its errors, its log and how it stops."""

import contextlib
import json
import re
import signal
import socket
import subprocess

import pytest
from harness import (
    BINARY,
    CONFINED,
    MODEL_NAME,
    PATIENCE_SECONDS,
    REPOSITORY,
    TINY_MODEL,
    Server,
    clean_environment,
    error_of,
    nibble,
    wait_until,
)

SMALL = ("--device=cpu", "--quantization=int4")


def served(server, key=None):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    return json.loads(server.request("/v1/models", headers=headers).text)["data"]


@pytest.fixture
def hub(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(REPOSITORY / "tests/hub")
    from mock_hub import MockHub

    with contextlib.closing(MockHub()) as mock:
        mock.push({"config.json": b"{}", "tokenizer.json": b"{}", "model.safetensors": b"weights"})
        mock.env = {
            "HF_ENDPOINT": mock.url,
            "HF_HOME": str(tmp_path),
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": "0",
            "no_proxy": "127.0.0.1",
        }
        yield mock


def test_version_and_help():
    version = r"nibble \d+\.\d+\.\d+ \(cpu(, cuda)?\)(, commit [0-9a-f]{7,}(-dirty)?)?\n"
    assert re.fullmatch(version, nibble("--version").stdout)
    bare = nibble()
    assert bare.returncode == 2
    assert "serve" in bare.stderr


def test_the_manual_names_every_flag():
    manual = (REPOSITORY / "docs/configuration.md").read_text()
    lines = re.findall(r"^  (--\S+)", nibble("serve", "--help").stdout, re.MULTILINE)
    assert len(lines) > 20
    for line in lines:
        assert any(f"`{flag}`" in manual for flag in re.findall(r"--[a-z-]+", line)), line


@pytest.mark.parametrize(
    ("arguments", "env", "expected"),
    [
        (["sevre"], {}, "sevre"),
        (["serve"], {}, "no model"),
        (["download"], {}, "model"),
        (["serve", "m", "--prot=1"], {}, "--prot"),
        (["serve", "m", "--port=65536"], {}, "--port"),
        (["serve", "m", "--port=1", "--grpc-port=1"], {}, "both 1"),
        (["serve", "m", "--max-num-seqs=0"], {}, "--max-num-seqs"),
        (["serve", "m", "--quantization=int3"], {}, "int4"),
        (["serve", "m", "--device=a\nb"], {}, "a b"),
        (["serve", "m", "--gpu-memory-utilization=nan"], {}, "at most 1"),
        (["serve", "m", "--api-key", ""], {}, "--api-key"),
        (["serve", "m", "--chat-template=absent.jinja"], {}, "absent.jinja"),
        (["serve", "m"], {"NIBBLE_CONFIG": "absent.toml"}, "absent.toml"),
        (["serve", "m"], {"NIBBLE_THREADS": "many"}, "NIBBLE_THREADS"),
        (["serve", "m"], {"NIBBLE_SPECULATION": "maybe"}, "NIBBLE_SPECULATION"),
        (["serve", "m", "--max-model-len=1.5"], {}, "--max-model-len"),
        (["serve", "m", "--max-model-len=0"], {}, "--max-model-len"),
        (["serve", "m", "--max-model-len=nan"], {}, "--max-model-len"),
        (["serve", "m", "-tp", "2"], {}, "--tensor-parallel-size can only be 1"),
        (["serve", "m", "--generation_config=vllm"], {}, "--generation-config"),
        (["serve", "m", "--quantization=fp8"], {}, "--quantization"),
        (["serve", "m", "--ssl-ca-certs", "ca.pem"], {}, "--ssl-ca-certs is not supported"),
        (["serve", "m"], {"NIBBLE_API_KEY_FILE": "absent.txt"}, "absent.txt"),
        (["serve", "m"], {"NIBBLE_SKIP_TOKENIZER_INIT": "1"}, "--skip-tokenizer-init"),
    ],
)
def test_a_wrong_setting_is_named(arguments, env, expected):
    assert expected in error_of(nibble(*arguments, env=env), 2)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("prot = 1", "unknown key 'prot'"),
        ("help = true", "unknown key 'help'"),
        ('config = "other.toml"', "unknown key 'config'"),
        ("[serve]", "unknown key 'serve'"),
        ("threads = 1.5", "--threads"),
        ("threads = [1, 2]", "must be text, a number"),
        ("device = cpu", "not valid TOML"),
        ("max_num_seqs = 2", "repeats"),
    ],
)
def test_a_wrong_line_of_the_file_is_named(tmp_path, line, expected):
    config = tmp_path / "nibble.toml"
    config.write_text(f"max-num-seqs = 1\n{line}\n")
    message = error_of(nibble("serve", "m", "--config", config), 2)
    assert f"{config}, line 2" in message
    assert expected in message


@pytest.mark.parametrize("config", sorted((REPOSITORY / "configs").glob("*.toml")), ids=str)
def test_the_example_files_get_as_far_as_the_model(config, tmp_path):
    result = nibble("serve", tmp_path, "--config", config, "--host=127.0.0.1")
    assert "config.json" in error_of(result, 1)


def test_a_flag_beats_a_variable_which_beats_a_file_saved_on_windows(model_dir, tmp_path):
    config = tmp_path / "nibble.toml"
    lines = [
        f"model = '{model_dir}'",
        "served-model-name = ['from-file']",
        "api_key = 'se#cret, too'  # A comment.",
        "max-model-len = 100",
        "max-num-seqs = 3",
        "log-level = 'INFO'",
        "kv-cache-tokens = 1_024",
        "no-enable-prefix-caching = true",
    ]
    config.write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    env = {
        "NIBBLE_CONFIG": str(config),
        "NIBBLE_SERVED_MODEL_NAME": "one, two",
        "NIBBLE_MAX_MODEL_LEN": "200",
        "NIBBLE_MAX_NUM_SEQS": "tcp://127.0.0.1:1",
        "NIBBLE_KV_CACHE_TOKENS": "",
    }
    with Server(*SMALL, "--max-model-len=300", env=env) as server:
        assert server.request("/v1/models").status == 401
        models = served(server, key="se#cret, too")
        assert [(each["id"], each["max_model_len"]) for each in models] == [
            ("one", 300),
            ("two", 300),
        ]
        with server.client("se#cret, too") as client:
            for _ in range(2):
                reply = client.completions.create(model="one", prompt=[5] * 70, max_tokens=1)
                assert reply.usage.prompt_tokens_details.cached_tokens == 0
        assert "up to 3 requests" in server.log()
        assert "KV cache: 1024 tokens" in server.log()


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.05},
        {"top_k": 2},
        {"top_p": 0.1},
        {"min_p": 0.9},
        {"repetition_penalty": 0.1},
    ],
    ids=str,
)
def test_overrides_are_what_a_request_leaves_out(start_tiny, settings):
    def text(server, **options):
        with server.client() as client:
            reply = client.completions.create(
                model="tiny", prompt="ab", max_tokens=24, seed=1, extra_body=options
            )
        return reply.choices[0].text

    plain = start_tiny()
    overridden = start_tiny("--override-generation-config", json.dumps(settings))
    assert text(overridden) == text(plain, **settings) != text(plain)
    neutral = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
    assert text(overridden, **neutral) == text(plain)


@pytest.mark.parametrize(
    "value, cause",
    [
        ("temperature=1", "must be a JSON object"),
        ("[]", "must be a JSON object"),
        ('{"temperature": "1"}', "temperature must be a number from 0 to 2"),
        ('{"top_p": 1.5}', "top_p must be a number from 0 to 1"),
        ('{"top_k": 1.5}', "top_k must be a whole number"),
        ('{"max_new_tokens": 9}', 'not "max_new_tokens"'),
    ],
)
def test_a_bad_override_is_named(tmp_path, value, cause):
    assert cause in error_of(nibble("serve", tmp_path, "--override-generation-config", value), 2)


def test_a_command_line_of_vllm_works(model_dir):
    idle = {
        "--enable-auto-tool-choice": [],
        "--tool-call-parser": ["hermes"],
        "--reasoning_parser": ["qwen3"],
        "--trust_remote_code": [],
        "--tensor-parallel-size": ["1"],
        "--enforce-eager": [],
        "--swap-space": ["4"],
        "--limit-mm-per-prompt": ['{"image": 0}'],
        "--quantization": ["awq_marlin"],
    }
    with Server(
        *("--model", model_dir, "--served_model_name", "my_model", "--device=cpu"),
        *("--max_model_len=0.5K", "--kv_cache_tokens=1024", "--enable_prefix_caching"),
        *("--allowed-origins", '["https://a.example", "https://b.example"]'),
        *(word for flag, values in idle.items() for word in (flag, *values)),
    ) as server:
        assert [(m["id"], m["max_model_len"]) for m in served(server)] == [("my_model", 512)]
        assert server.request("/health", headers={"Origin": "https://b.example"}).status == 200
        noted = re.findall(r"(--\S+) .*changes nothing: ", server.log())
        assert sorted(noted) == sorted(flag.replace("_", "-") for flag in idle)


def test_a_refused_token_is_not_repeated():
    assert "hunter2" not in error_of(nibble("serve", "m", "--hf_token=hunter2"), 2)


@pytest.mark.parametrize("flag", ["--port", "--grpc-port"])
def test_a_taken_port_fails_before_the_model_is_looked_for(flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        message = error_of(nibble("serve", "absent/model", flag, port), 1)
    assert f"127.0.0.1:{port}" in message
    assert message.endswith(f"another {flag}")


@pytest.mark.parametrize(("asked", "limit"), [(9000, 8192), (1000, 512)])
def test_a_context_that_cannot_be_had_is_refused_with_both_numbers(model_dir, asked, limit):
    result = nibble("serve", model_dir, *SMALL, "--kv-cache-tokens=512", "--max-model-len", asked)
    assert re.search(rf"--max-model-len is {asked}\b.* {limit} tokens", error_of(result, 1))


@pytest.mark.parametrize("word", ["fp8", "fp8_e4m3"])
def test_an_fp8_cache_is_refused_on_the_cpu(model_dir, word):
    result = nibble("serve", model_dir, *SMALL, "--kv-cache-dtype", word)
    assert "--kv-cache-dtype fp8 needs a GPU" in error_of(result, 1)


def test_cpu_kernels_can_be_forced(start_tiny):
    server = start_tiny("--cpu-kernels=portable")
    assert re.search("(?i)device: CPU.*portable", server.log())
    assert server.post("/v1/completions", prompt="a", max_tokens=1)["choices"]
    refused = nibble("serve", TINY_MODEL, "--device=cpu", "--cpu-kernels=mmx")
    assert "--cpu-kernels is mmx, but this CPU runs only: auto" in error_of(refused, 1)


def test_the_context_shrinks_to_fit_and_the_logged_curl_line_works(model_dir):
    name = """it's "$(a)" `model`"""
    key = {"NIBBLE_API_KEY": "hunter2"}
    with Server(
        model_dir, *SMALL, "--kv-cache-tokens=512", "--served-model-name", name, env=key
    ) as server:
        assert served(server, key="hunter2")[0]["max_model_len"] == 512
        line = wait_until(lambda: re.search(r"^  (curl .*)\n", server.log(), re.MULTILINE), "curl")
        env = clean_environment() | key | {"no_proxy": "127.0.0.1"}
        reply = json.loads(subprocess.check_output(["sh", "-c", line[1]], env=env))
        assert reply["model"] == name
        assert reply["choices"][0]["message"]["content"]
        for fact in (
            "device: CPU",
            "weights: ",
            "context: 512 tokens (the model's 8192",
            "ready in",
        ):
            assert fact in server.log()
        assert "hunter2" not in server.log()


def test_speculation_is_counted_and_changes_no_token(server, start_server):
    request = {
        "model": MODEL_NAME,
        "prompt": "The quick brown fox jumps over the lazy dog. " * 4,
        "max_tokens": 40,
        "temperature": 0.3,
        "seed": 1,
        "logprobs": 1,
    }
    accepted = "spec_decode_num_accepted_tokens_total"
    before = server.metric(accepted)
    speculated = server.post("/v1/completions", **request)
    assert server.metric(accepted) > before
    plain = start_server("--no-speculation")
    assert plain.post("/v1/completions", **request)["choices"] == speculated["choices"]
    assert plain.metric("spec_decode_num_draft_tokens_total") == 0


def open_stream(server, max_tokens):
    return server.client().completions.create(
        model=MODEL_NAME,
        prompt="Once",
        max_tokens=max_tokens,
        stream=True,
        extra_body={"ignore_eos": True},
    )


def test_sigint_lets_an_open_stream_finish(start_server):
    server = start_server()
    stream = open_stream(server, max_tokens=60)
    next(stream)
    server.process.send_signal(signal.SIGINT)
    assert list(stream)[-1].choices[0].finish_reason == "length"
    assert server.process.wait(PATIENCE_SECONDS) == 0


def test_a_second_signal_does_not_wait(start_server):
    server = start_server("--shutdown-timeout=1000")
    with open_stream(server, max_tokens=2000) as stream:
        next(stream)
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: "stopping" in server.log(), "the drain begins")
        assert server.stop() == 128 + signal.SIGTERM


def test_a_signal_during_the_download_ends_it(hub):
    hub.store_is_open.clear()
    environment = clean_environment() | CONFINED | hub.env
    with subprocess.Popen([BINARY, "serve", "owner/model"], env=environment) as process:
        try:
            wait_until(lambda: any(each.server == "store" for each in hub.requests), "it downloads")
        finally:
            process.terminate()
    assert process.returncode == 0


def test_a_json_log_has_the_download_and_the_failure_as_json(hub):
    result = nibble("serve", "owner/model", "--log-format=json", env=hub.env)
    lines = [json.loads(line) for line in result.stderr.splitlines()]
    assert "downloading model.safetensors: 100% of 0.0 MB" in [line["message"] for line in lines]
    assert (result.returncode, lines[-1]["level"]) == (1, "critical")
    assert "config.json" in lines[-1]["message"]


def test_download_prints_the_folder_alone(hub, tmp_path):
    commit = hub.push({**hub.commits[hub.refs["main"]], "model.safetensors": b"older"}, ref="v1")
    result = nibble("download", "owner/model", "--revision=v1", env=hub.env)
    folder = tmp_path / "hub/models--owner--model/snapshots" / commit
    assert result.stdout == f"{folder}\n"
    assert (folder / "model.safetensors").read_bytes() == b"older"
    assert re.search(r"\[#{20}\] 100% .* model\.safetensors\n", result.stderr)
    assert "owner/misspelt" in error_of(nibble("download", "owner/misspelt", env=hub.env), 1)


def test_inspect_foretells_what_serving_takes(model_dir, start_server, tmp_path):
    (tmp_path / "config.json").write_bytes((model_dir / "config.json").read_bytes())
    *whole, verdict = nibble("inspect", model_dir, "--quantization=int4").stdout.splitlines()
    assert verdict.endswith("tensors, tokenizer and chat template")
    *alone, verdict = nibble("inspect", tmp_path, "--quantization=int4").stdout.splitlines()
    assert verdict.endswith("its configuration alone")
    assert alone == whole

    log = start_server().log()
    report = dict(re.split(": +", line) for line in whole)
    assert f"model: {report['model']}\n" in log
    assert f"weights: {report['weights']}\n" in log
    tokens, megabytes = re.search(r"KV cache: (\d+) tokens, (\S+) MB", log).groups()
    # 30 layers hold keys and values of 3 heads of 64 halves. The server pads its pages a little.
    assert report["KV cache"].startswith("23.0 MB for 1000 tokens")
    assert float(megabytes) / int(tokens) * 1000 == pytest.approx(23.04, rel=0.02)


def test_inspect_takes_the_configuration_file_itself(tmp_path):
    # Gemma 3 1B, which is just short of a billion parameters.
    sizes = {"hidden_size": 1152, "intermediate_size": 6912, "vocab_size": 262144}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 1}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3_text"} | sizes | heads))
    report = nibble("inspect", tmp_path / "config.json").stdout
    assert "Gemma 3, 26 layers, 1.0B parameters" in report
    assert report.endswith("its configuration alone\n")


def test_inspect_fetches_only_the_configuration(hub):
    files = {
        "config.json": b'{"model_type": "llama", "torch_dtype": "float16"}',
        "quantize_config.json": b'{"bits": 4, "group_size": 128}',
        "tokenizer.json": b"{}",
    }
    hub.push(files | {"model.safetensors": b"large"})
    report = nibble("inspect", "owner/model", env=hub.env).stdout
    assert "6.7B parameters, int4 in groups of 128, head fp16\n" in report
    assert [each.name for each in hub.downloads()] == ["config.json", "quantize_config.json"]
    hub.push(files | {"pytorch_model.bin": b"large"})
    assert "no weights in safetensors" in error_of(nibble("inspect", "owner/model", env=hub.env), 1)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model_type": "mamba"}, '"mamba", which is not supported'),
        ({"head_dim": 80}, "the head size is 80"),
        ({"hidden_size": 1 << 24, "vocab_size": 1 << 24, "head_dim": 64}, "100 trillion"),
        ({"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 96}}, "of 96"),
    ],
)
def test_inspect_says_why_a_model_cannot_be_served(tmp_path, changes, reason):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"} | changes))
    assert reason in error_of(nibble("inspect", tmp_path), 1)
