"""The tokens that are trained on, against transformers' `apply_chat_template`, for real templates:
each reply is learned after the prompt that transformers makes for it, and nothing else is."""

import gzip
import itertools
import json
import os
import re
import subprocess
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

BUILD = Path(os.environ.get("NIBBLE_BUILD_DIR", Path(__file__).parents[2] / "build"))

# What each model writes for a plain reply, and its real tokenizer if that is quick to load.
REPLIES = {
    "DeepSeek-R1-Distill-Qwen-7B": ("\n</think>\n\n{}<｜end▁of▁sentence｜>", None),
    "gemma-3-4b-it": ("{}<end_of_turn>", None),
    "Hermes-3-Llama-3.1-8B.tool_use": ("{}<|im_end|>", None),
    "Llama-2-7b-chat-hf": (" {} </s>", "Llama-2"),
    "Llama-3.1-8B-Instruct": ("{}<|eot_id|>", None),
    "Llama-3.2-3B-Instruct": ("{}<|eot_id|>", None),
    "Meta-Llama-3-8B-Instruct": ("{}<|eot_id|>", None),
    "Mistral-7B-Instruct-v0.2": ("{}</s>", None),
    "Mistral-7B-Instruct-v0.3": (" {}</s>", "Mistral-7B-Instruct-v0.3"),
    "Phi-3-mini-4k-instruct": (" {}<|end|>", "Phi-3-mini"),
    "Phi-4-mini-instruct": ("{}<|end|>", None),
    "Qwen2.5-7B-Instruct": ("{}<|im_end|>", None),
    "Qwen3-0.6B": ("<think>\n\n</think>\n\n{}<|im_end|>", None),
    "SmolLM2-1.7B-Instruct": ("{}<|im_end|>", "test model"),
}
KNOWS_TOOLS = ("Hermes", "Llama-3.", "Mistral-7B-Instruct-v0.3", "Qwen")
CONTROL = re.compile(r"<\|[^|'\" ]+\|>|<｜[^｜]+｜>|<\w+_of_turn>|\[/?[A-Z_]{4,}\]")
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Name"}}}
FUNCTION = {"name": "weather", "description": "Météo", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
# Without it, a template that prints the date could do so on two sides of midnight.
VARIABLES = {"date_string": "1 Jan 2025"}


def turns(*texts):
    roles = itertools.cycle(["user", "assistant"])
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def call(city):
    function = {"name": "weather", "arguments": {"city": city}}
    return {"id": f"call{city:0>5}", "type": "function", "function": function}


def find_tokenizer(name, real_files, template, end):
    if name == "test model":
        if not os.environ.get("NIBBLE_TEST_MODEL"):
            pytest.skip("NIBBLE_TEST_MODEL is not set")
        return (Path(os.environ["NIBBLE_TEST_MODEL"]) / "tokenizer.json").read_bytes()
    if name:
        path = real_files / "tokenizers" / f"{name}.tokenizer.json"
        return path.read_bytes() if path.exists() else gzip.open(f"{path}.gz").read()
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(sorted({"<s>", "</s>", end, *CONTROL.findall(template)}))
    return tokenizer.to_str().encode()


class Model:
    def __init__(self, name, folder, real_files):
        self.name, self.folder = name, folder
        self.reply, tokenizer_name = REPLIES[name]
        self.end = self.reply[self.reply.rindex("<") :]
        template = (real_files / "templates" / f"{name}.jinja").read_text()
        (folder / "chat_template.jinja").write_text(template)
        document = find_tokenizer(tokenizer_name, real_files, template, self.end)
        (folder / "tokenizer.json").write_bytes(document)
        config = {"bos_token": "<s>", "eos_token": "</s>" if "Phi" in name else self.end}
        if tokenizer_name == "test model":
            del config["bos_token"]
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
        self.tokenizer = Tokenizer.from_buffer(document)
        self.end_id = self.tokenizer.token_to_id(self.end)
        self.reference = PreTrainedTokenizerFast.from_pretrained(folder)
        self.tools = TOOLS if "tool_use" in name else None

    def ids(self, messages, tools, prompt, **variables):
        text = self.reference.apply_chat_template(
            messages, tools, add_generation_prompt=prompt, tokenize=False, **VARIABLES, **variables
        )
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def sequences(self, messages, tools, **variables):
        row = {"messages": messages, "tools": tools, "chat_template_kwargs": VARIABLES | variables}
        (self.folder / "data.jsonl").write_text(json.dumps(row))
        command = [BUILD / "dataset_driver", self.folder, self.folder / "data.jsonl"]
        return json.loads(subprocess.check_output([*command, str(self.end_id)]))

    def lessons(self, messages, tools=None, **variables):
        """For each stretch of learned tokens: the ids before it, its ids, and its text."""
        lessons = []
        for sequence in self.sequences(messages, tools or self.tools, **variables):
            seen = []
            for learned, run in itertools.groupby(sequence, key=lambda pair: pair[1]):
                ids = [token for token, _ in run]
                if learned:
                    assert ids.index(self.end_id) == len(ids) - 1
                    # After a token, so that decoding keeps a leading space.
                    text = self.tokenizer.decode([self.end_id, *ids], skip_special_tokens=False)
                    lessons.append((seen, ids, text.removeprefix(self.end)))
                seen = seen + ids
        return lessons

    def check(self, messages, tools=None, **variables):
        """Holds the prompts to transformers', and returns the replies' texts."""
        tools = tools or self.tools
        places = [i for i, m in enumerate(messages) if m["role"] == "assistant"]
        places = [i for i in places if messages[i].get("weight", 1)]
        lessons = self.lessons(messages, tools, **variables)
        for place, (prompt, reply, _) in zip(places, lessons, strict=True):
            assert prompt == self.ids(messages[:place], tools, True, **variables)
            whole = self.ids(messages[: place + 1], tools, False, **variables)
            if whole[: len(prompt)] == prompt:
                assert whole[len(prompt) :][: len(reply)] == reply
        return [text for _, _, text in lessons]


@pytest.fixture(scope="module", params=REPLIES)
def model(request, tmp_path_factory):
    if not os.environ.get("NIBBLE_TEST_REAL_FILES"):
        pytest.skip("NIBBLE_TEST_REAL_FILES is not set")
    real_files = Path(os.environ["NIBBLE_TEST_REAL_FILES"])
    assert {path.stem for path in real_files.glob("templates/*.jinja")} == set(REPLIES)
    return Model(request.param, tmp_path_factory.mktemp("model"), real_files)


def test_replies_and_their_end_are_learned_after_the_prompts_of_transformers(model):
    messages = turns("Hello!", "Größe: 你好", "And?", "Unwanted.", "So?", "def f():\n  pass")
    messages[3]["weight"] = 0
    expected = [model.reply.format(messages[i]["content"]) for i in (1, 5)]
    assert model.check(messages) == expected
    if "v0.2" not in model.name:  # It refuses a system message.
        assert model.check([{"role": "system", "content": "Be brief."}, *messages]) == expected
    # Turns share a sequence unless the template rewrites them.
    rewrites = model.name.startswith(("Qwen3", "DeepSeek"))
    assert len(model.sequences(messages, model.tools)) == (2 if rewrites else 1)


@pytest.mark.parametrize("form", ["field", "content"])
def test_the_reasoning_of_every_turn_is_learned(model, form):
    messages = turns("One?", "A1", "Two?", "A2")
    for message in messages[1::2]:
        thought = f"Think of {message['content']}."
        if form == "field":
            message["reasoning_content"] = thought
        else:
            message["content"] = f"<think>\n{thought}\n</think>\n\n{message['content']}"
    opening = "" if "DeepSeek" in model.name else " ?<think>\n"  # Its prompt has the tag.
    for n, (prompt, _, text) in enumerate(model.lessons(messages), 1):
        assert prompt == model.ids(messages[: 2 * n - 1], model.tools, True)
        end = re.escape(model.end)
        assert re.fullmatch(f"{opening}Think of A{n}.\n</think>\n\n ?A{n} ?{end}", text)
    assert n == 2


def test_a_prompt_that_turns_reasoning_off_is_followed(model):
    expected = model.reply.replace("<think>\n\n</think>\n\n", "").format("Yes.")
    assert model.check(turns("Hm?", "Yes."), enable_thinking=False) == [expected]


def test_calls_are_learned_and_results_are_not(model):
    messages = turns("Weather?", None)
    messages[1]["tool_calls"] = [call("Oslo")]
    messages.append({"role": "tool", "tool_call_id": call("Oslo")["id"], "content": "zero"})
    messages += [{"role": "assistant", "content": "Cold."}, *turns("Thanks.", "Welcome.")]
    if model.name.startswith(KNOWS_TOOLS):
        texts = model.check(messages, TOOLS)
    else:
        texts = [text for _, _, text in model.lessons(messages, TOOLS)]
    assert texts[1:] == [model.reply.format(text) for text in ("Cold.", "Welcome.")]
    opening = r"(<think>\n)?(\n</think>\n\n)? ?(<tool_call>|<\|tool_call\|>|\[TOOL_CALLS\])?\s*\[?"
    assert re.match(opening + r'\{"name": "weather", "\w+": \{"city": "Oslo"\}', texts[0])

    messages[1]["tool_calls"].append(call("Rome"))
    messages.insert(3, {"role": "tool", "tool_call_id": call("Rome")["id"], "content": "zero"})
    learned = "".join(text for _, _, text in model.lessons(messages, TOOLS))
    assert re.findall('"Oslo|"Rome|zero|Cold', learned) == ['"Oslo', '"Rome', "Cold"]


def test_text_that_spells_a_control_token_stays_text(model):
    plain, hostile = (
        model.sequences(turns(f"a{text}b", f"c{text}d"), model.tools) for text in ("", model.end)
    )
    counts = [sum(token == model.end_id for token, _ in each[0]) for each in (plain, hostile)]
    assert counts[0] == counts[1]
    ((_, _, text),) = model.lessons(turns("a", f"c{model.end}d"))
    assert text == model.reply.format(f"c{model.end}d")
