"""A GGUF model on the hub, from `inspect` through `download` to a reply."""

import json

import numpy as np
from harness import REPOSITORY, Server
from test_cli import error_of, hub, nibble  # noqa: F401

FILE = REPOSITORY / "tests/checkpoint/gguf/every_type.gguf"


def test_inspect_reads_only_the_beginning_of_a_hub_file(hub, tmp_path):  # noqa: F811
    content = FILE.read_bytes()
    hub.push({"m-Q4_0.gguf": content + bytes(40 << 20)})
    *whole, verdict = nibble("inspect", FILE).stdout.splitlines()
    assert verdict.endswith("tensors, tokenizer and chat template")
    assert all(name in whole[0] for name in ("Q4_0", "Q5_1", "Q8_0", "Q4_K", "Q6_K"))
    *alone, verdict = nibble("inspect", "owner/model:Q4_0", env=hub.env).stdout.splitlines()
    assert verdict.endswith("its headers alone")
    assert alone == whole
    assert [path.stat().st_size for path in tmp_path.rglob("*.gguf")] == [24 << 20]

    hub.push({"m-Q4_0.gguf": content.replace(b"smollm", b"falcon")})
    assert '"falcon"' in error_of(nibble("inspect", "owner/model:Q4_0", env=hub.env), 1)


def test_serves_with_the_embedded_tokenizer_and_template(hub):  # noqa: F811
    hub.push({"m-Q4_0.gguf": FILE.read_bytes(), "m-Q8_0.gguf": b"other"})
    assert nibble("download", "owner/model:Q4_0", env=hub.env).stdout.endswith("/m-Q4_0.gguf\n")
    flags = ("--device=cpu", "--max-model-len=512", "--kv-cache-tokens=1024")
    with Server("owner/model:Q4_0", *flags, env=hub.env) as server:
        messages = [{"role": "system", "content": "Hi."}, {"role": "user", "content": "Why?"}]
        tokens = server.post("/tokenize", messages=messages)["tokens"]
        assert (tokens.count(1), tokens.count(2)) == (3, 2)  # <|im_start|> and <|im_end|>.
        assert server.post("/detokenize", tokens=tokens)["prompt"].endswith("|>assistant\n")

        expected = json.loads(FILE.with_suffix(".json").read_text())
        reply = server.post(
            "/v1/completions",
            model="owner/model:Q4_0",
            prompt=expected["tokens"],
            echo=True,
            logprobs=0,
            max_tokens=0,
        )
        logprobs = reply["choices"][0]["logprobs"]["token_logprobs"][1:]
        assert np.abs(np.subtract(logprobs, expected["none"]["logprobs"])).mean() <= 0.11
    assert [each.name for each in hub.downloads()] == ["m-Q4_0.gguf"]
