"""`nibble quantize` and `nibble perplexity`, on a tiny model that the tests write themselves."""

import json
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
from harness import BINARY, PATIENCE_SECONDS, REPOSITORY, clean_environment, wait_until
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

TEXT_FILE = REPOSITORY / "tests/parity/text.txt"
# What the first release wrote of `write_tiny_model`, calibrated on TEXT_FILE. Never write it again:
# it stands for the folders that users have.
VERSION_1 = Path(__file__).parent / "quantized_v1"
LAYER = "model.layers.0."
SHAPES = {
    "self_attn.q_proj": (64, 64),
    "self_attn.k_proj": (32, 64),
    "self_attn.v_proj": (32, 64),
    "self_attn.o_proj": (64, 64),
    "mlp.gate_proj": (128, 64),
    "mlp.up_proj": (128, 64),
    "mlp.down_proj": (64, 128),
}


def write_tiny_model(folder):
    folder.mkdir()
    letters = ["<s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>"}')
    (folder / "generation_config.json").write_text('{"eos_token_id": 0}')
    (folder / "chat_template.jinja").write_text("{{ messages[-1].content }}")
    config = {
        "model_type": "llama",
        "dtype": "float16",
        "vocab_size": len(letters),
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "max_position_embeddings": 256,
        "tie_word_embeddings": True,
    }
    (folder / "config.json").write_text(json.dumps(config))
    shapes = {LAYER + name: shape for name, shape in SHAPES.items()}
    shapes["model.embed_tokens"] = (len(letters), 64)
    random = np.random.default_rng(0)
    tensors = {name: random.normal(0, 0.15, shape) for name, shape in shapes.items()}
    for name in ("model.norm", LAYER + "input_layernorm", LAYER + "post_attention_layernorm"):
        tensors[name] = random.normal(1, 0.2, 64)
    save_file(
        {name + ".weight": tensor.astype(np.float16) for name, tensor in tensors.items()},
        folder / "model.safetensors",
    )
    return folder


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("source") / "tiny")


def start(*arguments):
    return subprocess.Popen(
        [BINARY, *map(str, arguments), "--threads=1"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=clean_environment(),
        # A shell starts a background job with SIGINT ignored, and the program would keep to that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def run(*arguments, status=0):
    """Returns standard output and standard error."""
    process = start(*arguments)
    output, log = process.communicate(timeout=PATIENCE_SECONDS)
    assert process.returncode == status, log
    return output, log


def refusal(*arguments):
    return run(*arguments, status=1)[1].splitlines()[-1]


def measure(model, file, *flags):
    output, _ = run("perplexity", model, file, "--device=cpu", *flags)
    lines = (line.split(":") for line in output.splitlines())
    return {name: float(value.split()[0]) for name, value in lines}


def nibbles(words):
    """Of each row of int32, in the order of compressed-tensors."""
    return (words[..., None] >> np.arange(0, 32, 4) & 15).reshape(len(words), -1)


@pytest.mark.parametrize("group_size", [32, 64])
def test_writes_the_compressed_tensors_layout(tiny, tmp_path, group_size):
    out = tmp_path / "new/out"
    output, log = run("quantize", tiny, "-o", out, f"--group-size={group_size}")
    assert output == f"{out}\n"
    assert "quantizing: 100%" in log
    assert list(out.parent.iterdir()) == [out]
    for file in tiny.iterdir():
        if file.name not in ("config.json", "model.safetensors"):
            assert (out / file.name).read_bytes() == file.read_bytes()

    # transformers and compressed-tensors were seen to load these settings.
    config = json.loads((VERSION_1 / "config.json").read_text())
    config["quantization_config"]["config_groups"]["group_0"]["weights"].update(
        group_size=group_size, actorder=None
    )
    config["nibble"]["calibration_tokens"] = 0
    assert json.loads((out / "config.json").read_text()) == config

    plain, packed = load_file(tiny / "model.safetensors"), load_file(out / "model.safetensors")
    for name, shape in SHAPES.items():
        weight = f"{LAYER}{name}.weight"
        assert tuple(packed.pop(weight + "_shape")) == shape
        scales = packed.pop(weight + "_scale").astype(np.float32).repeat(group_size, axis=1)
        zeros = nibbles(packed.pop(weight + "_zero_point").T).T.repeat(group_size, axis=1)
        decoded = scales * (nibbles(packed.pop(weight + "_packed")) - zeros)
        assert (abs(decoded - plain.pop(weight)) <= 0.51 * scales).all()
    assert packed.keys() == plain.keys()
    assert all((packed[name] == plain[name]).all() for name in plain)


def test_rounding_gives_what_serving_makes_and_calibration_does_better(tiny, tmp_path):
    run("quantize", tiny, "-o", tmp_path / "rounded")
    (tmp_path / "fitted").mkdir()
    text, seen, held_out = TEXT_FILE.read_text(), tmp_path / "seen", tmp_path / "held-out"
    seen.write_text(text[:900])
    held_out.write_text(text[900:])
    flags = (f"--calibration={seen}", "--calibration-tokens=700")
    assert "calibration: 700 tokens" in run("quantize", tiny, "-o", tmp_path / "fitted", *flags)[1]
    rounded = measure(tmp_path / "rounded", held_out, "--reference", tiny)
    assert rounded == measure(tiny, held_out, "--reference", tiny, "--quantization=int4")
    fitted = measure(tmp_path / "fitted", held_out, "--reference", tiny)
    assert fitted["KL divergence"] < 0.8 * rounded["KL divergence"]


def test_the_first_format_version_gives_the_figures_of_transformers(tiny):
    # From transformers and compressed-tensors in float32, on the same windows.
    figures = measure(VERSION_1, TEXT_FILE, "--reference", tiny)
    assert figures["tokens scored"] == len(TEXT_FILE.read_bytes())
    assert figures["reference perplexity"] == pytest.approx(563.005, rel=1e-3)
    assert figures["perplexity"] == pytest.approx(579.877, rel=5e-3)
    assert figures["KL divergence"] == pytest.approx(0.010625, rel=0.05)
    assert figures["top-1 agreement"] == pytest.approx(0.8256, abs=0.02)


def test_a_later_format_version_is_refused(tmp_path):
    folder = shutil.copytree(VERSION_1, tmp_path / "later")
    config = json.loads((folder / "config.json").read_text())
    config["nibble"]["format_version"] = 1000
    (folder / "config.json").write_text(json.dumps(config))
    assert "format_version is 1000" in refusal("perplexity", folder, TEXT_FILE)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_text_is_read_as_people_save_it(tiny, tmp_path, encoding, line_end):
    text = "Café 日本 🙂\n\nand a second paragraph.\n"
    (tmp_path / "clean").write_bytes(text.encode())
    (tmp_path / "saved").write_bytes(("\ufeff" + text.replace("\n", line_end)).encode(encoding))
    assert measure(tiny, tmp_path / "saved") == measure(tiny, tmp_path / "clean")


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (None, "No such file"),
        (b"", "holds no text"),
        (b"\xef\xbb\xbf \r\n", "holds no text"),
        ("one\ncafé".encode("latin-1"), "not UTF-8 text at line 2"),
        ("no mark".encode("utf-16-le"), "not UTF-8 text at line 1"),
        (b"\xff\xfea\x00b", "not valid UTF-16 at byte 4"),
        (b"<s>", "too short"),
    ],
)
def test_unusable_text_is_refused(tiny, tmp_path, content, reason):
    file = tmp_path / "text"
    if content is not None:
        file.write_bytes(content)
    assert reason in refusal("perplexity", tiny, file)
    assert reason in refusal("quantize", tiny, "-o", tmp_path / "out", "--calibration", file)
    assert not list(tmp_path.glob("out*"))


def test_what_cannot_be_done_is_refused_and_nothing_is_lost(tiny, tmp_path):
    out = tmp_path / "out"
    for size in (128, 48, 0):
        message = refusal("quantize", tiny, "-o", out, f"--group-size={size}")
        assert message.endswith("the sizes that fit this model are 32, 64")
    assert "quantized already" in refusal("quantize", VERSION_1, "-o", out)
    assert "context is 256" in refusal("perplexity", tiny, TEXT_FILE, "--context=257")
    assert not list(tmp_path.iterdir())

    out.mkdir()
    (out / "notes").write_text("mine")
    for taken in (out, out / "notes", tiny):
        assert "already exists" in refusal("quantize", tiny, "-o", taken)
    assert (out / "notes").read_text() == "mine"


def test_a_reference_with_another_tokenizer_is_refused(tiny, model_dir):
    assert "different tokens" in refusal("perplexity", tiny, TEXT_FILE, "--reference", model_dir)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_nothing(model_dir, tmp_path, number):
    with start(
        "quantize", model_dir, "-o", tmp_path / "out", "--calibration", TEXT_FILE
    ) as process:
        wait_until(lambda: any(tmp_path.iterdir()) or process.poll() is not None, "it writes")
        process.send_signal(number)
        assert "interrupted" in process.communicate(timeout=PATIENCE_SECONDS)[1]
    assert process.returncode == 1
    assert not list(tmp_path.iterdir())
