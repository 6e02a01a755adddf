"""LoRA adapters through the official clients, on a tiny model. tests/parity has their accuracy."""

import json
import subprocess
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import anthropic
import numpy as np
import openai
import pytest
from grpc_client import connect, pb, pb_grpc
from harness import BINARY, PATIENCE_SECONDS, Server, clean_environment, wait_until
from safetensors.numpy import save_file
from test_quantize import LAYER, SHAPES, VERSION_1

ADMIN = {"Authorization": "Bearer admin"}
PROMPT = "The same prompt, long enough to fill two pages."
HELLO = [{"role": "user", "content": PROMPT}]
FLAGS = ("--device=cpu", "--threads=1", "--served-model-name=base", "--kv-cache-tokens=2048")


def write_adapter(folder, seed, rank=4, **settings):
    random = np.random.default_rng(seed)
    tensors = {}
    for module, (rows, cols) in SHAPES.items():
        for half, shape in (("A", (rank, cols)), ("B", (rows, rank))):
            name = f"base_model.model.{LAYER}{module}.lora_{half}.weight"
            tensors[name] = random.normal(0, 0.2, shape).astype(np.float32)
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 8, "target_modules": "all-linear"}
    (folder / "adapter_config.json").write_text(json.dumps(config | settings))
    return folder


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    return write_adapter(root / "one", 1), write_adapter(root / "two", 2, rank=20)


@pytest.fixture(scope="module")
def served(folders):
    second = json.dumps({"name": "team/two", "path": str(folders[1]), "base_model_name": "x"})
    with Server(
        VERSION_1,
        *FLAGS,
        *("--lora-modules", f"one={folders[0]}", second),
        *("--max-loras=1", "--max-num-seqs=2", "--no-speculation"),
        *("--allow-runtime-lora-updating", "--admin-key=admin"),
    ) as server:
        yield server
        assert server.stop() == 0, server.log()


@pytest.fixture(scope="module")
def official(served):
    with served.client() as client:
        yield client


def complete(client, model, max_tokens=12, **options):
    return client.completions.create(
        model=model,
        prompt=PROMPT,
        temperature=0,
        max_tokens=max_tokens,
        extra_body={"ignore_eos": True},
        **options,
    )


def fingerprint(client, model):
    return tuple(complete(client, model, logprobs=0).choices[0].logprobs.token_logprobs)


def load(server, name, path, headers=ADMIN, **more):
    body = {"lora_name": name, "lora_path": str(path)} | more
    return server.request("/v1/load_lora_adapter", body, headers)


def unload(server, name, headers=ADMIN):
    return server.request("/v1/unload_lora_adapter", {"lora_name": name}, headers)


def refusal(response):
    error = json.loads(response.text)["error"]
    return response.status, error["param"], error["message"]


def adapter_info(server):
    (sample,) = [each for each in server.samples() if each.name == "vllm:lora_requests_info"]
    assert abs(sample.value - time.time()) < PATIENCE_SECONDS
    return sample.labels


def test_adapters_are_listed_under_their_parent(served, official):
    listed = [(model.id, model.model_extra.get("parent")) for model in official.models.list()]
    assert listed == [("base", None), ("one", "base"), ("team/two", "base")]
    assert official.models.retrieve("team/two").model_extra["parent"] == "base"
    with connect(served) as channel:
        info = pb_grpc.InferenceStub(channel).GetModelInfo(pb.GetModelInfoRequest())
    assert (info.names, info.adapters) == (["base"], ["one", "team/two"])


def test_the_model_picks_the_adapter_on_every_api(served, official):
    http_client = anthropic.DefaultHttpxClient(trust_env=False)
    claude = anthropic.Anthropic(base_url=served.url, api_key="none", http_client=http_client)
    texts = set()
    with claude, connect(served) as channel:
        for model in ("base", "one", "team/two"):
            greedy = {"model": model, "extra_body": {"temperature": 0}}
            chat = official.chat.completions.create(messages=HELLO, max_tokens=12, **greedy)
            response = official.responses.create(input=PROMPT, max_output_tokens=12, **greedy)
            message = claude.messages.create(messages=HELLO, max_tokens=12, **greedy)
            request = pb.GenerateRequest(
                model=model, chat={"messages": HELLO}, max_tokens=12, temperature=0
            )
            rpc = pb_grpc.InferenceStub(channel).Generate(request, timeout=PATIENCE_SECONDS)
            text = chat.choices[0].message.content
            assert {chat.model, response.model, message.model, rpc.model} == {model}
            assert {response.output_text, message.content[0].text, rpc.choices[0].text} == {text}
            assert served.post("/tokenize", model=model, prompt="ab")["count"] == 3
            texts.add(text)
    assert len(texts) == 3


def test_more_adapters_than_slots_take_turns_and_answer_as_alone(official):
    models = ["base", "one", "team/two"]
    alone = [fingerprint(official, model) for model in models]
    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(lambda model: fingerprint(official, model), 4 * models)) == 4 * alone


def test_running_requests_keep_the_weights_that_they_started_with(served, official, folders):
    def start():
        """A stream's head comes once it has its weights, and most of its choices still wait."""
        return complete(official, "live", 200, n=32, stream=True)

    def texts_of(stream):
        texts = defaultdict(str)
        for chunk in stream:
            texts[chunk.choices[0].index] += chunk.choices[0].text
        return set(texts.values())

    old, new = (complete(official, model, 200).choices[0].text for model in ("one", "team/two"))
    assert old != new
    assert load(served, "live", folders[0]).status == 200
    first = start()
    assert load(served, "live", folders[1], load_inplace=True).status == 200
    second = start()
    assert unload(served, "live").text == "Success: LoRA adapter 'live' removed successfully."
    with pytest.raises(openai.NotFoundError):
        complete(official, "live")
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(texts_of, [first, second])) == [{old}, {new}]


def test_the_metrics_name_the_adapters_that_run_and_wait(served, official):
    def shows_both():
        with complete(official, "one", 200, n=128, stream=True):
            info = adapter_info(served)
        return info["running_lora_adapters"] == info["waiting_lora_adapters"] == "one"

    wait_until(shows_both, "a scrape meets choices that run and others that wait")


def test_an_adapter_that_was_replaced_shares_no_pages(served, official, tmp_path):
    for seed in (3, 4):
        folder = write_adapter(tmp_path / str(seed), seed)
        assert load(served, "version", folder, load_inplace=True).status == 200
        usages = [complete(official, "version").usage for _ in range(2)]
        assert [usage.prompt_tokens_details.cached_tokens for usage in usages] == [0, 32]
    assert unload(served, "version").status == 200


def test_a_refused_call_says_why_and_changes_nothing(served, official, folders, tmp_path):
    before = fingerprint(official, "one")
    dora = write_adapter(tmp_path / "dora", 1, use_dora=True)
    wide = write_adapter(tmp_path / "wide", 1, rank=21)
    for response, status, field, words in [
        (load(served, "one", dora, load_inplace=True), 400, "lora_path", "DoRA"),
        (load(served, "new", wide), 400, "lora_path", "--max-lora-rank is 20"),
        (load(served, "new", tmp_path / "none"), 400, "lora_path", "is not a folder"),
        (load(served, "new", f"{folders[0]}\0"), 400, "lora_path", "must name a folder"),
        (load(served, "one", folders[1]), 400, "lora_name", "load_inplace"),
        (load(served, "base", folders[1]), 400, "lora_name", "base model"),
        (load(served, "a,b", folders[1]), 400, "lora_name", "comma"),
        (load(served, "n" * 257, folders[1]), 400, "lora_name", "256 bytes"),
        (load(served, 5, folders[1]), 400, "lora_name", "string"),
        (unload(served, "base"), 404, "lora_name", "no adapter"),
        (load(served, "new", folders[0], headers={}), 401, None, "key"),
        (unload(served, "one", headers={}), 401, None, "key"),
    ]:
        assert refusal(response)[:2] == (status, field)
        assert words in refusal(response)[2]
    assert [model.id for model in official.models.list()] == ["base", "one", "team/two"]
    assert fingerprint(official, "one") == before


def test_a_configuration_that_windows_saved_works_alike(served, official, tmp_path):
    path = write_adapter(tmp_path / "Zürich 1", 1) / "adapter_config.json"
    text = json.dumps(json.loads(path.read_text()), indent=2)
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert load(served, 'a "name"', path.parent).status == 200
    assert fingerprint(official, 'a "name"') == fingerprint(official, "one")
    assert unload(served, 'a "name"').status == 200


def test_junk_names_make_no_series(served, official):
    def series():
        return [(sample.name, sample.labels) for sample in served.samples()]

    served.wait_until_idle()
    before = series()
    with pytest.raises(openai.NotFoundError, match="an adapter that /v1/models lists"):
        complete(official, "junk")
    complete(official, "one")
    assert series() == before
    assert adapter_info(served)["max_lora"] == "1"


def test_the_routes_are_off_unless_allowed(folders):
    with Server(VERSION_1, *FLAGS, "--enable-lora") as server:
        for response in (load(server, "one", folders[0]), unload(server, "one")):
            status, _, message = refusal(response)
            assert status == 403 and "--allow-runtime-lora-updating" in message
    allowed = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True"}
    with Server(VERSION_1, *FLAGS, "--enable-lora", env=allowed) as server:
        assert load(server, "one", folders[0]).status == 200


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["one"], "--lora-modules takes NAME=PATH"),
        (['{{"name": "a"}}'], "path is missing"),
        (["a={0}", "a={1}"], "the name a twice"),
        (["a={0}/none"], "neither a folder nor a Hugging Face name"),
        (["base={0}"], "is a name of the base model"),
        (["a={1}", "--max-lora-rank=8"], "has the rank 20, but --max-lora-rank is 8"),
    ],
)
def test_a_wrong_module_stops_the_start(folders, flags, words):
    command = [BINARY, "serve", VERSION_1, *FLAGS, "--port=0", "--grpc-port=0", "--lora-modules"]
    result = subprocess.run(
        command + [flag.format(*folders) for flag in flags],
        env=clean_environment() | {"HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
        timeout=PATIENCE_SECONDS,
        check=False,
    )
    assert result.returncode != 0
    assert words in result.stderr
