"""A server whose model says what the test tells it to: tests/drivers/scripted_server.cc."""

import json

from harness import BINARY, Server
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SCRIPTED_MODEL = "scripted"

# Hermes calls and reasoning, in as few lines as will do.
TEMPLATE = """\
{% if tools %}<|im_start|>tools {{ tools | tojson }}<|im_end|>{% endif %}
{% for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}
<|im_end|>{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"""


def hermes_call(name, **arguments):
    """What the model writes to call a tool, under the default template."""
    call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{call}\n</tool_call>"


def byte_tokenizer():
    """Each byte is a token, so replies are cut at every place. Only these few are longer."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(
        ["<s>", "<|im_start|>", "<|im_end|>", "[TOOL_CALLS]", "<|python_tag|>"]
    )
    return tokenizer.to_str()


class ScriptedServer(Server):
    """A Server that keeps its files in `folder`. `tokenizer` is the text of a tokenizer.json."""

    def __init__(
        self, folder, template=TEMPLATE, tokenizer=None, bos="<s>", eos="<|im_end|>", flags=()
    ):
        self._script = folder / "script.txt"
        self.say("")
        (folder / "chat_template.jinja").write_text(template)
        (folder / "tokenizer.json").write_text(tokenizer or byte_tokenizer())
        config = {"bos_token": bos, "eos_token": eos}
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
        super().__init__(folder, *flags, program=[BINARY.parent / "scripted_server"])

    def say(self, text):
        """Makes `text` the reply to every later request."""
        staged = self._script.with_suffix(".new")
        staged.write_text(text)
        staged.replace(self._script)

    def tell_device(self, order):
        """On "hold" its steps wait; on "fault" they fail for good; on "go on" they run."""
        hold = self._script.with_name("hold")
        if order != "go on":
            self._script.with_name(order).touch()
        if order != "hold":
            hold.unlink(missing_ok=True)

    def prompt(self, **body):
        """The text that the model is given for a chat request."""
        tokens = self.post("/tokenize", **body)["tokens"]
        return self.post("/detokenize", tokens=tokens)["prompt"]
