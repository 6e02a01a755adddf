"""GGUF files that the `gguf` package or llama-quantize wrote, against that package's reader and
against the transformers folders that they were made from."""

import json
import os
import re
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from write_gguf import begin_file, finish_file

HERE = Path(__file__).parent
DRIVER = Path(os.environ.get("NIBBLE_BUILD_DIR", HERE.parents[1] / "build")) / "model_driver"
HIDDEN, MLP, HEAD, VOCAB = 64, 96, 32, 264
END, TURN_END = 257, 258

SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": MLP,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": HEAD,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 3e-5,
    "rope_theta": 50000.0,
    "tie_word_embeddings": False,
    "eos_token_id": [END, TURN_END],
}
ORIGINAL = {"original_max_position_embeddings": 1024}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONG_ROPE = {
    "rope_type": "longrope",
    "short_factor": np.linspace(1, 2, 12).tolist(),
    "long_factor": np.linspace(1, 9, 12).tolist(),
}
GEMMA = {"model_type": "gemma3_text", "sliding_window": 16, "tie_word_embeddings": True}
FAMILIES = {
    "llama": {"model_type": "llama", "attention_bias": True},
    "llama3": {"model_type": "llama", "rope_scaling": LLAMA3 | ORIGINAL},
    "mistral": {"model_type": "mistral", "sliding_window": 16},
    "qwen2": {"model_type": "qwen2", "rope_scaling": {"rope_type": "yarn", "factor": 4} | ORIGINAL},
    "qwen3": {"model_type": "qwen3", "tie_word_embeddings": True},
    "gemma3": GEMMA
    | {
        "num_hidden_layers": 7,
        "query_pre_attn_scalar": HEAD,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "gemma3_27b": GEMMA | {"num_hidden_layers": 62, "query_pre_attn_scalar": HIDDEN // 4},
    "phi3": {"model_type": "phi3", "sliding_window": 16},
    "phi4_mini": {"model_type": "phi3", "partial_rotary_factor": 0.75, "rope_scaling": LONG_ROPE}
    | ORIGINAL,
}


def layer_shapes(config):
    family = config["model_type"]
    outputs = {"q": 4 * HEAD, "k": 2 * HEAD, "v": 2 * HEAD}
    linears = {"self_attn.o_proj": (HIDDEN, 4 * HEAD), "mlp.down_proj": (HIDDEN, MLP)}
    norms = {"input_layernorm": HIDDEN, "post_attention_layernorm": HIDDEN}
    if family == "phi3":
        linears |= {"self_attn.qkv_proj": (8 * HEAD, HIDDEN), "mlp.gate_up_proj": (2 * MLP, HIDDEN)}
    else:
        linears |= {f"self_attn.{name}_proj": (rows, HIDDEN) for name, rows in outputs.items()}
        linears |= {"mlp.gate_proj": (MLP, HIDDEN), "mlp.up_proj": (MLP, HIDDEN)}
    if family in ("qwen3", "gemma3_text"):
        norms |= {"self_attn.q_norm": HEAD, "self_attn.k_norm": HEAD}
    if family == "gemma3_text":
        norms |= {"pre_feedforward_layernorm": HIDDEN, "post_feedforward_layernorm": HIDDEN}
    shapes = {f"{name}.weight": shape for name, shape in (linears | norms).items()}
    if family == "qwen2" or config.get("attention_bias"):
        shapes |= {f"self_attn.{name}_proj.bias": rows for name, rows in outputs.items()}
    if config.get("attention_bias"):
        shapes["self_attn.o_proj.bias"] = HIDDEN
    return shapes


def write_folder(folder, family):
    config = SIZES | FAMILIES[family]
    shapes = {"model.embed_tokens.weight": (VOCAB, HIDDEN), "model.norm.weight": HIDDEN}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (VOCAB, HIDDEN)
    for i in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{i}.{name}": size for name, size in layer_shapes(config).items()}
    random = np.random.default_rng(0)
    # Sixteenths, which every float type holds exactly.
    tensors = {name: random.integers(-99, 99, shape) / 16 for name, shape in shapes.items()}
    folder.mkdir()
    save_file({name: np.float32(tensors[name]) for name in tensors}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))

    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, [("a", "b")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<eos>", "<end_of_turn>", "<other>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<eos>"}')
    return folder


def read_arrays(path):
    """What model_driver writes, as pairs of a name and an array."""
    result = subprocess.run([DRIVER, path], check=False, capture_output=True)
    assert result.returncode == 0, result.stderr
    arrays, position = [], re.match(rb"(\[.*\n)*", result.stdout).end()  # After any warnings.
    while position < len(result.stdout):
        start = result.stdout.index(b"\n", position) + 1
        name, count = result.stdout[position:start].decode().split()
        arrays.append((name, np.frombuffer(result.stdout, np.float32, int(count), start)))
        position = start + 4 * int(count)
    return arrays


def refusal(path):
    result = subprocess.run([DRIVER, path], check=False, capture_output=True)
    assert result.returncode == 1
    return result.stderr.decode()


def assert_same_model(path, folder):
    for (name, got), (wanted_name, want) in zip(
        read_arrays(path), read_arrays(folder), strict=True
    ):
        assert name == wanted_name
        # The file holds the rotary factors as floats.
        tolerance = 3e-7 if name in ("frequencies", "amplitude") else 0
        assert got.shape == want.shape and np.allclose(got, want, tolerance, 0), name


def convert(folder, path, matrix_type="F16", change=lambda writer: None, **split):
    path.parent.mkdir(exist_ok=True)
    writer = begin_file(folder, path, "gpt-2", matrix_type, **split)
    change(writer)
    finish_file(writer)
    return path


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("models") / "llama", "llama")


def test_every_quantized_type_has_the_weights_of_the_gguf_package():
    path = HERE / "gguf/every_type.gguf"
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    ours = {names.get_name(name): array for name, array in read_arrays(path)}
    types = set()
    for tensor in gguf.GGUFReader(path).tensors:
        if len(tensor.shape) == 1:
            continue
        want = gguf.quants.dequantize(tensor.data, tensor.tensor_type)
        if ".attn_q." in tensor.name or ".attn_k." in tensor.name:
            want = want.reshape(-1, 32, 2, 256).swapaxes(1, 2)
        assert np.array_equal(ours[tensor.name.removesuffix(".weight")], want.ravel()), tensor.name
        types.add(tensor.tensor_type.name)
    assert types == {"Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K"}


@pytest.mark.parametrize("family", FAMILIES)
def test_family_is_the_model_that_it_was_converted_from(tmp_path, family):
    folder = write_folder(tmp_path / "model", family)
    assert_same_model(convert(folder, tmp_path / "model.gguf"), folder)


@pytest.mark.parametrize("matrix_type", ["F32", "BF16"])
def test_other_plain_types(tmp_path, llama, matrix_type):
    assert_same_model(convert(llama, tmp_path / "model.gguf", matrix_type), llama)


def test_file_is_found_in_a_folder_or_without_its_extension(tmp_path, llama):
    path = convert(llama, tmp_path / "a.gguf", change=lambda w: w.add_custom_alignment(256))
    (tmp_path / "mmproj-a.gguf").touch()
    (tmp_path / "config.json").write_text("{}")
    assert_same_model(tmp_path, llama)
    (tmp_path / "b.gguf").touch()
    assert "several GGUF models; name one of a.gguf, b.gguf" in refusal(tmp_path)
    assert_same_model(path.rename(tmp_path / "sha256-0123"), llama)


def test_split_model(tmp_path, llama):
    convert(llama, tmp_path / "m.gguf", split_max_tensors=15, small_first_shard=True)
    first, second, third = sorted(tmp_path.iterdir())
    for path in (tmp_path, first, third):
        assert_same_model(path, llama)
    third.unlink()
    assert f"cannot read {third}" in refusal(first)
    third.write_bytes(
        second.read_bytes().replace(b".weight", b".weighs").replace(b".bias", b".bios")
    )
    assert f"{third} is part 2 of 3" in refusal(first)
    assert "is part 1 of 3, but is not named so" in refusal(first.rename(tmp_path / "m.gguf"))


@pytest.mark.parametrize("family", ["qwen3", "gemma3"])
def test_rotary_base_is_not_guessed(tmp_path, family):
    def forget(writer):
        del writer.kv_data[0][f"{family}.rope.freq_base"]

    path = convert(write_folder(tmp_path / "model", family), tmp_path / "m.gguf", change=forget)
    assert f"{family}.rope.freq_base is missing" in refusal(path)


@pytest.mark.parametrize(("key", "gain"), [("attention_factor", 1.25), ("attn_factor", 0.875)])
def test_yarn_gain_is_read_as_transformers_reads_its_source(tmp_path, key, gain):
    folder = write_folder(tmp_path / "model", "qwen2")
    config = json.loads((folder / "config.json").read_text())
    config["rope_scaling"][key] = gain
    (folder / "config.json").write_text(json.dumps(config))
    path = convert(
        folder, tmp_path / "m.gguf", change=lambda w: w.add_rope_scaling_yarn_attn_factor(gain)
    )
    assert_same_model(path, folder)


@pytest.mark.parametrize("kind", [gguf.TokenType.NORMAL, gguf.TokenType.USER_DEFINED])
def test_end_of_turn_stops_whatever_its_type(tmp_path, llama, kind):
    def retype(writer):
        writer.kv_data[0]["tokenizer.ggml.token_type"].value[TURN_END] = kind

    arrays = dict(read_arrays(convert(llama, tmp_path / "m.gguf", change=retype)))
    assert arrays["end_tokens"].tolist() == [END, TURN_END]


def test_sampling_defaults_and_stop_tokens(tmp_path, llama):
    def recommend(writer):
        writer.add_sampling_temp(0.5)
        writer.add_sampling_top_k(20)
        writer.add_sampling_top_p(7.0)
        writer.add_sampling_penalty_repeat(1.25)
        writer.add_eom_token_id(259)

    arrays = dict(read_arrays(convert(llama, tmp_path / "m.gguf", change=recommend)))
    assert arrays["sampling"].tolist() == [0.5, -1, 20, -1, 1.25]
    assert arrays["end_tokens"].tolist() == [END, TURN_END, 259]


@pytest.mark.parametrize(
    ("settings", "want"),
    [
        ({"temperature": 0.75, "top_p": 0.5, "top_k": -1, "min_p": 0.25}, [0.75, 0.5, 0, 0.25, -1]),
        ({"do_sample": False, "temperature": 0.75, "top_p": None}, [0, -1, -1, -1, -1]),
    ],
)
def test_sampling_defaults_of_a_folder(tmp_path, settings, want):
    folder = write_folder(tmp_path / "model", "llama")
    (folder / "generation_config.json").write_text(json.dumps(settings))
    assert dict(read_arrays(folder))["sampling"].tolist() == want


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("general.architecture", "mamba", 'general.architecture is "mamba"'),
        ("general.type", "adapter", 'general.type is "adapter"'),
        ("llama.expert_count", 8, "mixtures of experts"),
        ("llama.attention.causal", False, "does not generate text"),
        ("llama.pooling_type", 3, "embeds or ranks text"),
        ("llama.attention.clamp_kqv", 8.0, "clamp_kqv is set"),
        ("llama.attention.max_alibi_bias", 8.0, "max_alibi_bias is set"),
        ("llama.rope.scaling.attn_factor", 1.25, "the tensors of LongRoPE are missing"),
        ("llama.attention.head_count", [4, 4], "llama.attention.head_count must be an integer"),
        ("llama.attention.value_length", 64, "value_length must be"),
        ("llama.final_logit_softcapping", 30.0, "final_logit_softcapping is set"),
        ("llama.rope.dimension_count", 16, "dimension_count must be"),
        ("llama.rope.scaling.type", "dynamic", 'rope.scaling.type is "dynamic"'),
        ("tokenizer.ggml.model", "bert", 'tokenizer.ggml.model is "bert"'),
        ("tokenizer.ggml.model", "llama", "tokenizer.ggml.scores must have a number for each"),
        ("tokenizer.ggml.pre", "falcon", 'tokenizer.ggml.pre is "falcon"'),
        ("tokenizer.ggml.token_type", [1], "token_type must have an entry for each token"),
        ("tokenizer.ggml.merges", ["ab"], "merges holds one that is not a pair"),
        ("tokenizer.ggml.merges", [1], "merges must be an array of strings"),
    ],
)
def test_what_is_not_served_is_refused_by_name(tmp_path, llama, key, value, words):
    def change(writer):
        writer.kv_data[0][key] = gguf.GGUFValue(value, gguf.GGUFValueType.get_type(value))

    assert words in refusal(convert(llama, tmp_path / "m.gguf", change=change))
