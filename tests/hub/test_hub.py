"""The hub client against a mock hub on loopback, and beside huggingface_hub on one cache."""

import json
import os
import random
import socket
import ssl
import subprocess
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from mock_hub import REPOSITORY, MockHub, etag_of
from safetensors.numpy import save

BUILD = Path(os.environ.get("NIBBLE_BUILD_DIR", Path(__file__).parents[2] / "build")).resolve()
WEIGHTS = random.Random(0).randbytes(300_000)
NEEDED = {
    "config.json": b"{}",
    "tokenizer.json": b'{"model": {}}',
    "quantize_config.json": b'{"bits": 4}',
    "chat_template.jinja": b"",
    "additional_chat_templates/tool_use.jinja": b"{{ tools }}",
    "model.safetensors": WEIGHTS,
}
UNNEEDED = {"pytorch_model.bin": b"old", "consolidated.safetensors": b"other"}


def sharded(*shards):
    index = {"weight_map": {f"tensor{i}": shard for i, shard in enumerate(shards)}}
    files = {name: NEEDED[name] for name in ("config.json", "tokenizer.json")}
    files["model.safetensors.index.json"] = json.dumps(index).encode()
    return files | {shard: shard.encode() for shard in shards}


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


class Client:
    """Runs our client with a home of its own, and no variable of the surrounding machine."""

    def __init__(self, hub, home):
        self.home = home
        self.cache = home / ".cache/huggingface/hub"
        self.blobs = self.cache / "models--owner--model/blobs"
        self.environment = {"HOME": str(home), "HF_ENDPOINT": hub.url}

    def start(self, model=REPOSITORY, revision="", **variables):
        return subprocess.Popen(
            [BUILD / "hub_driver", model, revision],
            env=self.environment | {name: str(value) for name, value in variables.items()},
            cwd=self.home,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def finish(self, process, status=0):
        self.output, self.errors = process.communicate(timeout=60)
        assert process.returncode == status, self.errors
        return Path(self.output.splitlines()[-1]) if status == 0 else self.errors

    def resolve(self, *arguments, **variables):
        return self.finish(self.start(*arguments, **variables))

    def error(self, *arguments, **variables):
        return self.finish(self.start(*arguments, **variables), status=1)

    def leave_partial_weights(self, content):
        self.blobs.mkdir(parents=True)
        (self.blobs / f"{etag_of('model.safetensors', WEIGHTS)}.incomplete").write_bytes(content)


@pytest.fixture
def hub():
    hub = MockHub()
    hub.push(NEEDED | UNNEEDED)
    yield hub
    hub.close()


@pytest.fixture
def client(hub, tmp_path):
    return Client(hub, tmp_path)


@pytest.fixture
def dead_url():
    """A port of ours on which nothing listens."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{holder.getsockname()[1]}"


def weight_ranges(hub):
    return [request.range for request in hub.downloads() if request.server == "store"]


def test_fetches_only_what_is_needed_and_only_once(hub, client):
    folder = client.resolve()
    assert folder == client.cache / "models--owner--model/snapshots" / hub.refs["main"]
    assert contents(folder) == NEEDED
    assert "model.safetensors 300000/300000" in client.errors
    hub.requests.clear()
    assert client.resolve() == folder
    assert {(request.method, request.name) for request in hub.requests} == {("HEAD", "config.json")}
    hub.requests.clear()
    assert client.resolve(REPOSITORY, hub.refs["main"]) == folder
    assert hub.requests == []


def test_fetches_the_shards_of_the_index(hub, client):
    files = sharded("a.safetensors", "sub folder/b#1.safetensors", "a.safetensors")
    hub.push(files | UNNEEDED, ref="refs/pr/1")
    assert contents(client.resolve(REPOSITORY, "refs/pr/1")) == files


def test_huggingface_hub_reads_our_cache(client):
    folder = client.resolve()
    for name in NEEDED:
        path = huggingface_hub.hf_hub_download(
            REPOSITORY, name, cache_dir=client.cache, local_files_only=True
        )
        assert Path(path) == folder / name
    scan = huggingface_hub.scan_cache_dir(client.cache)
    assert scan.warnings == []
    assert [(repo.repo_id, set(repo.refs)) for repo in scan.repos] == [(REPOSITORY, {"main"})]


def test_we_read_the_cache_of_huggingface_hub(hub, client):
    for name in ("config.json", "tokenizer.json", "model.safetensors"):
        path = huggingface_hub.hf_hub_download(
            REPOSITORY, name, cache_dir=client.cache, endpoint=hub.url, token=False
        )
    hub.requests.clear()
    assert client.resolve(HF_HUB_OFFLINE=1) == Path(path).parent
    assert hub.requests == []
    assert contents(client.resolve()) == NEEDED
    # The third file that was lacking is empty.
    lacking = ["quantize_config.json", "additional_chat_templates/tool_use.jinja"]
    assert [each.name for each in hub.downloads()] == lacking


def test_follows_a_branch_but_keeps_the_old_commit_until_the_new_is_whole(hub, client):
    old = client.resolve()
    newer = NEEDED | {"model.safetensors": b"newer weights"}
    hub.push(newer)
    hub.corrupt = True
    assert client.resolve() == old
    assert client.resolve(HF_HUB_OFFLINE="true") == old
    hub.corrupt = False
    hub.requests.clear()
    assert contents(client.resolve()) == newer
    assert [request.name for request in hub.downloads()] == ["model.safetensors"]


def test_cached_model_needs_no_hub(hub, client, dead_url):
    assert "cannot fetch config.json" in client.error(HF_ENDPOINT=dead_url)
    assert "HF_HUB_OFFLINE" in client.error(HF_HUB_OFFLINE=1)
    folder = client.resolve()
    assert client.resolve(HF_ENDPOINT=dead_url) == folder
    hub.statuses = [503]
    assert client.resolve() == folder
    hub.hub_is_open.clear()
    assert client.resolve(HF_HUB_ETAG_TIMEOUT=1000) == folder


def test_cache_that_cannot_be_written(hub, client):
    (client.home / "file").touch()
    assert "cannot write to the cache" in client.error(HF_HUB_CACHE=client.home / "file/hub")
    # Permissions do not stop root, so a file stands where the locks would go.
    folder = client.resolve()
    (client.cache / ".locks").rename(client.home / "locks")
    (client.cache / ".locks").touch()
    hub.push(NEEDED | {"config.json": b"{ }"})
    assert client.resolve() == folder


@pytest.mark.parametrize(
    ("variable", "below"),
    [("HF_HUB_CACHE", ""), ("HF_HOME", "hub"), ("XDG_CACHE_HOME", "huggingface/hub")],
)
def test_cache_location(client, variable, below):
    assert client.resolve(**{variable: "~/there"}).parents[2] == client.home / "there" / below


def test_resumes_after_broken_connections_and_server_errors(hub, client):
    hub.statuses = [503, 429]
    hub.cuts = [1000] * 5
    assert contents(client.resolve()) == NEEDED
    assert weight_ranges(hub) == [None] + [f"bytes={n}000-" for n in range(1, 6)]


@pytest.mark.parametrize(
    ("partial", "honours_ranges", "ranges"),
    [
        pytest.param(WEIGHTS[:5000], True, ["bytes=5000-"], id="good"),
        pytest.param(WEIGHTS[:5000], False, ["bytes=5000-"], id="server-cannot-resume"),
        pytest.param(bytes(5000), True, ["bytes=5000-", None], id="damaged"),
        pytest.param(WEIGHTS, True, [], id="whole"),
        pytest.param(WEIGHTS + b"!", True, [None], id="too-long"),
    ],
)
def test_resumes_an_earlier_run(hub, client, partial, honours_ranges, ranges):
    client.leave_partial_weights(partial)
    hub.honours_ranges = honours_ranges
    assert contents(client.resolve()) == NEEDED
    assert weight_ranges(hub) == ranges


def test_wrong_bytes_never_enter_the_cache(hub, client):
    hub.corrupt = True
    assert "model.safetensors arrived with the wrong checksum" in client.error()
    assert not (client.blobs / etag_of("model.safetensors", WEIGHTS)).exists()
    hub.corrupt = False
    hub.etag = "0" * 40
    assert "config.json arrived with the wrong checksum" in client.error(HF_HOME="other")


def test_two_processes_share_one_download(hub, client):
    hub.store_is_open.clear()
    processes = [client.start(), client.start()]
    for process in processes:
        assert any(line.startswith("model.safetensors 0/") for line in process.stderr)
    hub.store_is_open.set()
    assert [contents(client.finish(process)) for process in processes] == [NEEDED, NEEDED]
    assert weight_ranges(hub) == [None]


def test_token_opens_a_gated_model_and_stays_with_the_hub(hub, client):
    hub.token = "hf_made_up"
    assert "is gated" in client.error()
    assert "hf_wrong" not in client.error(HF_TOKEN="hf_wrong")
    assert contents(client.resolve(HF_TOKEN=hub.token)) == NEEDED
    (client.home / "token").write_bytes(b"\xef\xbb\xbfhf_made_up\r\n")
    assert contents(client.resolve(HF_HOME=client.home)) == NEEDED
    assert [r.authorization for r in hub.requests if r.server == "store"] == [None, None]


def test_proxy_is_used(hub, client, dead_url):
    assert contents(client.resolve(HF_ENDPOINT=dead_url, http_proxy=hub.url, no_proxy="")) == NEEDED


def test_private_certificate_must_be_named(tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=hub"
    command += " -addext subjectAltName=IP:127.0.0.1"
    arguments = [*command.split(), "-out", certificate, "-keyout", key]
    subprocess.run(arguments, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    hub = MockHub(tls)
    hub.push(NEEDED)
    client = Client(hub, tmp_path)
    assert "SSL_CERT_FILE" in client.error()
    for variable in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        folder = client.resolve(HF_HOME=tmp_path / variable, **{variable: certificate})
        assert contents(folder) == NEEDED
    hub.close()


def test_folder_is_returned_as_it_is(hub, client):
    (client.home / REPOSITORY).mkdir(parents=True)
    assert client.resolve() == Path(REPOSITORY)
    assert hub.requests == []


@pytest.mark.parametrize(
    ("model", "revision", "words"),
    [
        ("owner/modle", "", "check the spelling"),
        (REPOSITORY, "v9", "no such revision"),
        (REPOSITORY, "../main", "not a branch"),
        ("./missing", "", "neither a folder nor"),
        ("owner/../model", "", "neither a folder nor"),
        (__file__, "", "is a file"),
    ],
)
def test_wrong_names_are_explained(client, model, revision, words):
    assert words in client.error(model, revision)
    assert not client.cache.exists()


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_missing_file_is_named(hub, client, name):
    hub.push({key: value for key, value in NEEDED.items() if key != name})
    error = client.error()
    assert "cannot be served" in error
    assert name.removeprefix("model.") in error


def test_names_from_the_hub_stay_inside_the_cache(hub, client):
    for shard in ("../../out.safetensors", str(client.home / "out.safetensors")):
        hub.push(sharded(shard))
        assert "not a file in the model's folder" in client.error()
    hub.push(NEEDED)
    hub.etag = "../../out"
    assert "no valid commit, ETag or size" in client.error()
    assert list(client.home.rglob("out*")) == []


def test_a_deeply_nested_shard_index_is_refused(hub, client):
    index = b'{"weight_map": {"a": ' + b"[" * 300_000 + b"]" * 300_000 + b"}}"
    hub.push(sharded() | {"model.safetensors.index.json": index})
    assert "model.safetensors.index.json" in client.error()


GGUF_PARTS = [f"Q8_0/m-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]
GGUF_NAMES = ["m-Q4_K_M.gguf", "m-Q4_K_S.gguf", "mmproj-Q4_K_M.gguf", "../m-Q5_0.gguf", *GGUF_PARTS]
GGUF_FILES = {name: name.encode() for name in GGUF_NAMES}


@pytest.mark.parametrize(("tag", "names"), [("q4_k_m", ["m-Q4_K_M.gguf"]), ("Q8_0", GGUF_PARTS)])
def test_tag_fetches_only_its_gguf_files(hub, client, dead_url, tag, names):
    commit = hub.push(GGUF_FILES)
    snapshot = client.cache / "models--owner--model/snapshots" / commit
    model = f"{REPOSITORY}:{tag}"
    for variables in ({}, {}, {"HF_HUB_OFFLINE": 1}, {"HF_ENDPOINT": dead_url}):
        assert client.resolve(model, **variables) == snapshot / names[0]
    assert contents(snapshot) == {name: GGUF_FILES[name] for name in names}
    assert [request.name for request in hub.downloads()] == names
    theirs = huggingface_hub.try_to_load_from_cache(REPOSITORY, names[0], cache_dir=client.cache)
    assert Path(theirs) == snapshot / names[0]

    (snapshot / names[-1]).unlink()
    assert f"{model} at revision main" in client.error(model, HF_HUB_OFFLINE=1)


@pytest.mark.parametrize(
    ("suffix", "words"),
    [
        ("", f"as in {REPOSITORY}:Q4_K_M (it has {GGUF_PARTS[0]}, m-Q4_K_M.gguf, m-Q4_K_S.gguf)"),
        (":Q4_K", "no GGUF file for Q4_K; after the colon, name one of Q8_0/"),
        (":Q5_0", "no GGUF file for Q5_0"),  # Its name leads out of the cache.
        (":m", "several GGUF files for m"),
    ],
)
def test_wrong_tag_lists_the_choices(hub, client, suffix, words):
    hub.push(GGUF_FILES)
    assert words in client.error(REPOSITORY + suffix)
    assert not hub.downloads()


def test_a_server_fetches_an_adapter_and_later_finds_it_offline(hub, client):
    weights = {
        "base_model.model.model.layers.0.mlp.up_proj.lora_A.weight": np.ones((8, 64), np.float32),
        "base_model.model.model.layers.0.mlp.up_proj.lora_B.weight": np.ones((128, 8), np.float32),
    }
    files = {"adapter_config.json": b"{}", "adapter_model.safetensors": save(weights)}
    commit = hub.push(files | UNNEEDED)
    snapshot = client.cache / "models--owner--model/snapshots" / commit
    command = [BUILD / "nibble", "serve", Path(__file__).parents[1] / "e2e/quantized_v1"]
    command += ["--device=cpu", "--port=0", "--grpc-port=0", f"--lora-modules=a={REPOSITORY}"]
    for offline in ("0", "1"):
        environment = client.environment | {"HF_HUB_OFFLINE": offline}
        with subprocess.Popen(
            command, env=environment, stderr=subprocess.PIPE, text=True
        ) as server:
            loaded = any(f"adapter a: {snapshot}" in line for line in server.stderr)
            server.kill()
        assert loaded
        assert contents(snapshot) == files
