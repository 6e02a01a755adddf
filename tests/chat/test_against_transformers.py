"""Our prompts against those of transformers' `apply_chat_template`, byte for byte."""

import datetime
import gzip
import json
import os
import random
import subprocess
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

HERE = Path(__file__).parent
DRIVER = Path(os.environ.get("NIBBLE_BUILD_DIR", HERE.parents[1] / "build")) / "chat_driver"
REAL_FILES = os.environ.get("NIBBLE_TEST_REAL_FILES")
MODEL = os.environ.get("NIBBLE_TEST_MODEL")

TEXTS = [
    "Hello!",
    "",
    "  Größere Übel, l'été\u00a0\n\n",
    "你好，世界！ 안녕하세요 مرحبا नमस्ते 👩‍👩‍👧‍👦\u3000",
    'def f(x):\r\n\treturn {"a": [x < 1 & 2]}  # {{ not jinja }} \\n',
    "<think>\nПодумаем.\n</think>\n\nОтвет: 42",
    "<tool_response>\nok\n</tool_response>",
]
WEATHER = {
    "name": "get_weather",
    "description": 'Météo d\'une ville <天気> & "more"',
    "parameters": {
        "type": "object",
        "properties": {
            "city": {"type": "string", "description": " Stadt, z. B. Köln "},
            "days": {"type": "integer", "description": "1 to 7", "default": None},
            "step": {"type": ["number", "string"], "description": "Hours", "minimum": 1e-05},
            "tags": {"type": "array", "description": "Tags", "items": {"type": "string"}},
        },
        "required": ["city"],
    },
}
CLOCK = {"name": "now", "description": "Time", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": function} for function in (WEATHER, CLOCK)]


class Driver:
    def __init__(self, process):
        self.process = process

    def render(self, folder, messages, tools=None, add_generation_prompt=True, **variables):
        request = {
            "folder": str(folder),
            "messages": messages,
            "tools": tools,
            "variables": variables,
            "add_generation_prompt": add_generation_prompt,
        }
        print(json.dumps(request), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())


@pytest.fixture(scope="module")
def driver():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8"}
    with subprocess.Popen([DRIVER], **pipes) as process:
        yield Driver(process)


def write_model(folder, config, template=None):
    """Makes a folder that both sides can load, with a vocabulary that does not matter."""
    Tokenizer(models.WordLevel({"?": 0}, unk_token="?")).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    if template is not None:
        (folder / "chat_template.jinja").write_bytes(template)
    return folder


def reference(tokenizer, messages, **options):
    """What transformers renders, or None if it fails."""
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False, **options)
    except Exception:
        return None


def snippets():
    lines = (HERE / "snippets.txt").read_text(encoding="utf-8").split("\n")
    return [
        pytest.param(line.replace("⏎", "\n").replace("␍", "\r"), id=f"line{number}")
        for number, line in enumerate(lines, 1)
        if line and not line.startswith("# ")
    ]


@pytest.fixture(scope="module")
def blank_model(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("blank"), {"bos_token": "<s>"})
    return folder, PreTrainedTokenizerFast.from_pretrained(folder)


@pytest.mark.parametrize("snippet", snippets())
def test_snippet(driver, blank_model, snippet):
    folder, tokenizer = blank_model
    source = snippet.removeprefix("! ")
    (folder / "chat_template.jinja").write_bytes(source.encode())
    variables = json.loads((HERE / "snippet_variables.json").read_bytes())
    messages = [
        {"role": "user", "content": "hi", "name": None},
        {"role": "assistant", "content": None, "reasoning": "hm"},
    ]
    expected = reference(tokenizer, messages, chat_template=source, **variables)
    assert (expected is None) == snippet.startswith("! ")
    ours = driver.render(folder, messages, **variables)
    assert ours.get("text") == expected, ours.get("error")


def tool_round(generator):
    calls = []
    for index in range(generator.choice([1, 1, 2])):
        arguments = {"city": generator.choice(TEXTS), "days": 3, "step": 0.5, "tags": []}
        if generator.random() < 0.3:
            arguments = json.dumps(arguments)
        function = {"name": "get_weather", "arguments": arguments}
        calls.append({"id": f"call0000{index}", "type": "function", "function": function})
    request = {"role": "assistant", "content": generator.choice([None, "", "On it."])}
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": generator.choice(TEXTS)}
        for call in calls
    ]
    return [{**request, "tool_calls": calls}, *results]


def random_chat(generator):
    def say(role):
        content = generator.choice(TEXTS)
        if generator.random() < 0.03:
            content = [{"type": "text", "text": content}]
        return {"role": role, "content": content}

    has_tools = generator.random() < 0.5
    messages = [say("system")] if generator.random() < 0.5 else []
    for _ in range(generator.randint(1, 3)):
        messages.append(say("user"))
        if has_tools and generator.random() < 0.5:
            messages += tool_round(generator)
        messages.append(say("assistant"))
        if generator.random() < 0.2:
            field = generator.choice(["reasoning_content", "reasoning", "tool_calls"])
            messages[-1][field] = generator.choice([None] if field == "tool_calls" else TEXTS)
    if generator.random() < 0.7:
        messages.pop()
    if generator.random() < 0.1:
        generator.shuffle(messages)
    options = {"tools": TOOLS if has_tools else None}
    options["add_generation_prompt"] = generator.random() < 0.7
    if generator.random() < 0.3:
        options.update(enable_thinking=False, tools_in_user_message=False, builtin_tools=["a", "b"])
    return messages, options


def real_models():
    def absent(variable):
        return pytest.param(None, marks=pytest.mark.skip(reason=f"{variable} is not set"))

    paths = [Path(MODEL) / "tokenizer_config.json" if MODEL else absent("NIBBLE_TEST_MODEL")]
    if not REAL_FILES:
        return [*paths, absent("NIBBLE_TEST_REAL_FILES")]
    patterns = ["templates/*.jinja", "tokenizers/*tokenizer_config.json*"]
    found = [path for pattern in patterns for path in sorted(Path(REAL_FILES).glob(pattern))]
    assert found
    return paths + [path for path in found if path.suffix == ".jinja" or has_template(path)]


def read_config(path):
    data = path.read_bytes()
    return json.loads(gzip.decompress(data) if path.suffix == ".gz" else data)


def has_template(path):
    return bool(read_config(path).get("chat_template"))


@pytest.fixture(scope="module", params=real_models(), ids=lambda path: path and path.name)
def real_model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("real")
    path = request.param
    if path.suffix == ".jinja":
        return write_model(folder, {"bos_token": "<s>", "eos_token": "</s>"}, path.read_bytes())
    config = read_config(path)
    # Thousands of added tokens take long to load, and a template sees none of them.
    config.pop("added_tokens_decoder", None)
    return write_model(folder, config)


def test_real_template(driver, real_model):
    tokenizer = PreTrainedTokenizerFast.from_pretrained(real_model)
    generator = random.Random(1)
    num_equal = 0
    for _ in range(100):
        messages, options = random_chat(generator)
        today = datetime.date.today()
        expected = reference(tokenizer, messages, **options)
        ours = driver.render(real_model, messages, **options)
        if today != datetime.date.today():
            continue  # Some templates print the date.
        if expected is not None:
            assert ours.get("text") == expected, (ours.get("error"), messages, options)
            num_equal += 1
        elif all(message["content"] is not None for message in messages):
            assert "error" in ours, (messages, options)
    assert num_equal >= 20


def test_null_content_is_empty_text(driver, real_model):
    def render(content):
        messages = [{"role": "user", "content": content}]
        return driver.render(real_model, messages, TOOLS)["text"]

    assert render(None) == render("")


def test_a_template_that_knows_tool_calls_writes_them(driver, real_model):
    function = {"name": "get_weather", "arguments": {"city": "Zürich"}}
    call = {"id": "call00000", "type": "function", "function": function}
    messages = [
        {"role": "user", "content": "Hello!"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": "12 °C"},
    ]
    template = PreTrainedTokenizerFast.from_pretrained(real_model).get_chat_template(tools=TOOLS)
    text = driver.render(real_model, messages, TOOLS).get("text", "")
    assert ("Zürich" in text) == ("tool_calls" in template)


def add_to_strings(value, suffix):
    if isinstance(value, list):
        return [add_to_strings(item, suffix) for item in value]
    if isinstance(value, dict):
        free = ("content", "reasoning_content", "description", "name", "city")
        return {
            key: item + suffix
            if key in free and isinstance(item, str)
            else add_to_strings(item, suffix)
            for key, item in value.items()
        }
    return value


def test_data_ranges_hold_all_of_the_data_and_none_of_the_template(driver, real_model):
    def template_part(reply):
        text = bytearray(reply["text"].encode())
        for begin, end in reversed(reply["data_ranges"]):
            del text[begin:end]
        return text.decode()

    generator = random.Random(2)
    num_checked = 0
    for _ in range(20):
        chat = list(random_chat(generator))
        plain, hostile = (
            driver.render(real_model, messages, **options)
            for messages, options in (add_to_strings(chat, text) for text in ("x", "<|forged|>"))
        )
        if "error" not in plain:
            assert "<|forged|>" in hostile["text"]
            assert template_part(hostile) == template_part(plain) != ""
            num_checked += 1
    assert num_checked >= 3
