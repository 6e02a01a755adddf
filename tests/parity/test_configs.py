"""Our reading of config.json against that of transformers, as written and as it saves it anew."""

import importlib
import json
import os
import subprocess
from pathlib import Path

import pytest
from transformers import AutoConfig

HERE = Path(__file__).parent
DRIVER = Path(os.environ.get("NIBBLE_BUILD_DIR", HERE.parents[1] / "build")) / "config_driver"
REAL_FILES = os.environ.get("NIBBLE_TEST_REAL_FILES")

SCALINGS = ["default", "linear", "llama3", "yarn", "longrope"]  # As RotaryConfig::Scaling has them.
SIZES = ["vocab_size", "hidden_size", "intermediate_size", "num_attention_heads"]
SIZES += ["num_key_value_heads", "max_position_embeddings", "rms_norm_eps"]
MODEL_TYPES = ["llama", "mistral", "qwen2", "qwen3", "phi3", "gemma3_text", "gemma3"]

LINEAR = {"rope_type": "linear", "factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
LONGROPE = {"type": "longrope", "short_factor": [1.5] * 24, "long_factor": [3.0] * 24}
CORNERS = {
    "gemma_bases": {"model_type": "gemma3_text", "rope_theta": 5e5, "rope_local_base_freq": 3e3},
    "gemma_global_only": {
        "model_type": "gemma3_text",
        "rope_parameters": {"full_attention": LINEAR},
    },
    "gemma_both_forms": {
        "model_type": "gemma3_text",
        "rope_scaling": LINEAR,
        "rope_parameters": {"full_attention": {"rope_theta": 7e4}, "sliding_attention": YARN},
    },
    "gemma_yarn": {"model_type": "gemma3", "text_config": {"rope_scaling": YARN}},
    "gemma_untied": {"model_type": "gemma3", "tie_word_embeddings": False},
    "phi_original_context": {
        "model_type": "phi3",
        "max_position_embeddings": 16384,
        "partial_rotary_factor": 0.5,
        "rope_scaling": LONGROPE,
    },
    "qwen_late_layers": {"model_type": "qwen2", "use_sliding_window": True},
}


def all_configs():
    configs = {name: {"model_type": name} for name in MODEL_TYPES} | CORNERS
    for path in sorted(HERE.glob("expected/seeded/*.json")):
        configs["seeded_" + path.stem] = json.loads(path.read_text())["config"]
    cases = [pytest.param(json.dumps(config), id=name) for name, config in configs.items()]
    if not REAL_FILES:
        skip = pytest.mark.skip(reason="NIBBLE_TEST_REAL_FILES is not set")
        return [*cases, pytest.param(None, id="real", marks=skip)]
    paths = sorted(Path(REAL_FILES).glob("configs/*.config.json"))
    assert paths
    return cases + [pytest.param(path.read_text(), id=path.name) for path in paths]


CONFIGS = all_configs()


def read_theirs(text, folder):
    (folder / "config.json").write_text(text)
    return AutoConfig.from_pretrained(folder, trust_remote_code=False)


def read_ours(folder, served_context=0):
    command = [DRIVER, folder / "config.json", str(served_context)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def layer_types(text):
    alike = "sliding_attention" if getattr(text, "sliding_window", None) else "full_attention"
    return getattr(text, "layer_types", None) or [alike] * text.num_hidden_layers


def check_layer(ours, text, layer_type, head_dim):
    assert ours["window"] == (text.sliding_window if layer_type == "sliding_attention" else 0)
    rotary = text.rope_parameters.get(layer_type, text.rope_parameters)
    assert ours["base"] == rotary["rope_theta"]
    assert SCALINGS[ours["scaling"]] == rotary["rope_type"]
    assert ours["original_context"] == rotary.get("original_max_position_embeddings", 0)
    assert 2 * len(ours["frequencies"]) == int(head_dim * rotary.get("partial_rotary_factor", 1))
    if "factor" in rotary:
        assert ours["factor"] == rotary["factor"]


@pytest.mark.parametrize("source", CONFIGS)
def test_settings_are_those_of_transformers(source, tmp_path):
    config = read_theirs(source, tmp_path)
    ours = read_ours(tmp_path)
    config.to_json_file(tmp_path / "config.json")
    assert "rope_parameters" in (tmp_path / "config.json").read_text()
    assert read_ours(tmp_path) == ours

    text = config.get_text_config()
    head_dim = getattr(text, "head_dim", text.hidden_size // text.num_attention_heads)
    activation = getattr(text, "hidden_activation", None) or text.hidden_act
    for layer, layer_type in zip(ours.pop("layers"), layer_types(text), strict=True):
        check_layer(layer, text, layer_type, head_dim)
    theirs = {key: getattr(text, key) for key in SIZES} | {
        "head_dim": head_dim,
        "attention_scale": getattr(text, "query_pre_attn_scalar", head_dim) ** -0.5,
        "tied": config.tie_word_embeddings,
        "silu": activation == "silu",
        "float16": str(config.dtype).removeprefix("torch.") == "float16",
    }
    assert ours == pytest.approx(theirs, rel=1e-6)


def rotary_module(text):
    name = type(text).__name__.removesuffix("Config").removesuffix("Text")
    module = importlib.import_module(type(text).__module__.replace("configuration_", "modeling_"))
    return getattr(module, name + "RotaryEmbedding")(text)


def test_frequencies_are_those_of_transformers(tmp_path):
    torch = pytest.importorskip("torch")
    for case in [case for case in CONFIGS if not case.marks]:
        text = read_theirs(case.values[0], tmp_path).get_text_config()
        for context in (2, text.max_position_embeddings):
            module = rotary_module(text)
            layers = read_ours(tmp_path, context)["layers"]
            for layer_type, ours in dict(zip(layer_types(text), layers, strict=True)).items():
                which = [layer_type] if text.model_type == "gemma3_text" else []
                # The angles at position 1 are the frequencies; the other sets the length.
                cos, sin = module(torch.zeros(1), torch.tensor([[1, context - 1]]), *which)
                turns = torch.complex(cos, sin)[0, 0].chunk(2)[0]
                assert ours["frequencies"] == pytest.approx(turns.angle().tolist(), 1e-5), case.id
                assert ours["attention_factor"] == pytest.approx(turns[0].abs().item()), case.id
