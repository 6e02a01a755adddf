"""Writes a small, valid input of each kind for each target of targets.cc into FOLDER/TARGET/, and
the seeds' words into FOLDER.dict. Needs only Python itself."""

import json
import math
import re
import struct
import sys
from pathlib import Path

TESTS = Path(__file__).parents[1]
WIDTH = 32
LINEARS = {
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
TOKENS = ["<s>", "</s>", "a", "b", "ab", "▁", "Ġ", "<0x0A>"]


def parts(*values):
    """Bytes stay as they are, a text is UTF-8, and all else is JSON."""
    texts = [v if isinstance(v, bytes | str) else json.dumps(v, ensure_ascii=False) for v in values]
    return b"\0".join(text if isinstance(text, bytes) else text.encode() for text in texts)


def safetensors_model(linear, quantization):
    """`linear` maps the suffixes of a linear layer's tensors to their types and shapes."""
    tensors = {"model.embed_tokens.weight": ("F16", [len(TOKENS), WIDTH])}
    for norm in ("norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"):
        tensors[f"model.{norm}.weight"] = ("BF16", [WIDTH])
    for layer in LINEARS:
        tensors |= {f"model.layers.0.{layer}.{key}": value for key, value in linear.items()}
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for name, (dtype, shape) in tensors.items():
        size = math.prod(shape) * int(dtype[-2:]) // 8
        header[name] = {
            "dtype": dtype,
            "shape": shape,
            "data_offsets": [len(data), len(data) + size],
        }
        data += struct.pack("<2q", WIDTH, WIDTH) if dtype == "I64" else bytes(size)
    config = {
        "model_type": "llama",
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_attention_heads": 1,
        "num_hidden_layers": 1,
        "vocab_size": len(TOKENS),
        "max_position_embeddings": 64,
        "tie_word_embeddings": True,
        "rope_scaling": {"rope_type": "linear", "factor": 2.0},
        "quantization_config": quantization,
    }
    text = json.dumps(header, separators=(",", ":")).encode()
    return parts(config, struct.pack("<Q", len(text)) + text + data)


def safetensors_seeds():
    words = WIDTH // 8
    groups = {"qzeros": ("I32", [1, words]), "scales": ("F16", [1, WIDTH])}
    settings = {"bits": 4, "group_size": WIDTH}
    packed = json.loads((TESTS / "e2e/quantized_v1/config.json").read_text())["quantization_config"]
    return [
        safetensors_model({"weight": ("BF16", [WIDTH, WIDTH])}, None),
        safetensors_model(
            {"qweight": ("I32", [words, WIDTH]), "g_idx": ("I32", [WIDTH]), **groups},
            {"quant_method": "gptq", "desc_act": True, "sym": False, **settings},
        ),
        safetensors_model(
            {"qweight": ("I32", [WIDTH, words]), **groups},
            {"quant_method": "awq", "version": "gemm", "zero_point": True, **settings},
        ),
        safetensors_model(
            {
                "weight_packed": ("I32", [WIDTH, words]),
                "weight_scale": ("F16", [WIDTH, 1]),
                "weight_zero_point": ("I32", [words, 1]),
                "weight_shape": ("I64", [2]),
            },
            packed,
        ),
    ]


def gguf_value(value):
    """Its type's number, and its bytes."""
    if isinstance(value, str):
        return 8, struct.pack("<Q", len(value.encode())) + value.encode()
    if isinstance(value, list):
        head = struct.pack("<IQ", gguf_value(value[0])[0], len(value))
        return 9, head + b"".join(gguf_value(element)[1] for element in value)
    kind, code = {int: (5, "<i"), float: (6, "<f"), bool: (7, "<?")}[type(value)]
    return kind, struct.pack(code, value)


def gguf_model(tensor_type, row_bytes, vocabulary):
    sizes = {
        "block_count": 1,
        "context_length": 64,
        "embedding_length": WIDTH,
        "feed_forward_length": WIDTH,
        "attention.head_count": 1,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": 1e4,
    }
    metadata = {"general.architecture": "llama", "general.alignment": 32}
    metadata |= {f"llama.{key}": value for key, value in sizes.items()}
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    shapes = {"token_embd": [WIDTH, len(TOKENS)], "output_norm": [WIDTH]}
    shapes |= {f"blk.0.{name}_norm": [WIDTH] for name in ("attn", "ffn")}
    shapes |= {f"blk.0.{name}": [WIDTH, WIDTH] for name in LINEARS.values()}
    header = b"GGUF" + struct.pack("<IQQ", 3, len(shapes), len(metadata))
    for key, value in metadata.items():
        kind, encoded = gguf_value(value)
        header += gguf_value(key)[1] + struct.pack("<I", kind) + encoded
    size = 0
    for name, shape in shapes.items():
        kind, num_bytes = (tensor_type, row_bytes * shape[1]) if shape[1:] else (0, 4 * WIDTH)
        header += gguf_value(f"{name}.weight")[1]
        header += struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, size)
        size += num_bytes + -num_bytes % 32
    return header + bytes(-len(header) % 32 + size)


def gguf_seeds():
    common = {"tokens": TOKENS, "bos_token_id": 0, "eos_token_id": 1, "add_bos_token": True}
    pieces = {"model": "llama", "token_type": [3, 3, 1, 1, 1, 1, 4, 6], "scores": [-1.0] * 8}
    merges = {"model": "gpt2", "pre": "qwen2", "token_type": [3, 3] + [1] * 6, "merges": ["a b"]}
    return [gguf_model(2, 18, common | pieces), gguf_model(7, 24, common | merges)]


def tokenizer_seeds():
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [{"id": i, "content": TOKENS[i], **flags, "special": True} for i in (0, 1)]
    model = {"type": "BPE", "vocab": {token: i for i, token in enumerate(TOKENS)}}
    split = {"type": "Split", "pattern": {"Regex": r" ?\p{L}+|\s+(?!\S)"}, "behavior": "Isolated"}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
    spaces = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    unspaces = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    steps = [split | {"invert": False}, {"type": "Digits", "individual_digits": True}, byte_level]
    documents = [
        {
            "normalizer": {"type": "NFC"},
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
            "decoder": byte_level,
            "model": model | {"merges": [["a", "b"]], "ignore_merges": True},
        },
        {
            "normalizer": {"type": "Sequence", "normalizers": [spaces]},
            "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first"},
            "post_processor": {
                "type": "TemplateProcessing",
                "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}],
                "special_tokens": {"<s>": {"ids": [0]}},
            },
            "decoder": {
                "type": "Sequence",
                "decoders": [unspaces, {"type": "ByteFallback"}, {"type": "Fuse"}, strip],
            },
            "model": model | {"merges": ["a b"], "byte_fallback": True, "unk_token": "<s>"},
        },
    ]
    extra = {"8": {"content": "ba", **dict.fromkeys(flags, True), "special": False}}
    config = {"bos_token": "<s>", "eos_token": {"content": "</s>"}, "added_tokens_decoder": extra}
    text = "<s>ab ba  é e\u0301\n12</s>"
    return [parts({"added_tokens": added, **document}, config, text) for document in documents]


def template_seeds():
    variables = (TESTS / "chat/snippet_variables.json").read_bytes()
    lines = (TESTS / "chat/snippets.txt").read_text(encoding="utf-8").split("\n")
    snippets = [line for line in lines if line and not line.startswith(("# ", "! "))]
    return [parts(line.replace("⏎", "\n").replace("␍", "\r"), variables) for line in snippets]


def grammar_seeds():
    patterns = [r"(ab|c){2,5}[^\d\s]*\.é?", r"^(?:\w+@[a-z]{1,3})+\u00e9\x41$"]
    number = {"type": "number", "minimum": -1.5, "exclusiveMaximum": 20}
    text = {"type": "string", "pattern": "^a+b", "minLength": 2, "maxLength": 9}
    node = {"type": "array", "items": {"$ref": "#/$defs/node"}, "maxItems": 2}
    schemas = [
        {"type": "object", "properties": {"a": number, "b": text}, "required": ["a"]},
        {"$defs": {"node": {"anyOf": [node, {"type": "null"}]}}, "$ref": "#/$defs/node"},
        {"anyOf": [{"enum": [1, "é", None]}, {"const": {"a": [True]}}]},
        {"type": "array", "prefixItems": [{"type": "string", "format": "date"}], "minItems": 1},
        {"allOf": [{"type": ["integer", "boolean"]}, {"minimum": 3, "maximum": 1000}]},
        {"type": "object", "additionalProperties": {"type": "integer", "multipleOf": 5}},
    ]
    return [b"\0" + parts(p) for p in patterns] + [b"\1" + parts(schema) for schema in schemas]


def tool_call_seeds():
    call = '{"name": "find", "arguments": {"a": ["}\\"", 1]}}'
    replies = [
        f"<think>Hm</think>\nSo.<tool_call>\n{call}\n</tool_call>\n<tool_call>{call}</tool_call>",
        "<|python_tag|>" + "; ".join([call.replace("arguments", "parameters")] * 2),
        f'[TOOL_CALLS] [{call[:-1]}, "id": "abcdefghi"}}, {call}]',
        f"<|tool_call|>[{call}]<|/tool_call|> Done.",
        f"<tool_call>[{call}, {call}]</tool_call>",
    ]
    return [bytes([5 + i, i]) + reply.encode() for i, reply in enumerate(replies)]


def multipart_seeds():
    body = (
        '--b\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nfine-tune\r\n'
        '--b\r\ncontent-disposition: form-data; name=file; filename="a\\"b.jsonl"\r\n'
        "Content-Type: text/plain\r\n\r\n{}\n-b\r\n--b--\r\n"
    )
    kind = "multipart/form-data; "
    return [parts(kind + "boundary=b", body), parts(kind + 'a=1; boundary="b"', f"-\r\n{body}-")]


def training_data_seeds():
    call = {"id": "1", "function": {"name": "f", "arguments": '{"a": 1}'}}
    messages = [
        {"role": "system", "content": [{"type": "text", "text": "é</s>"}]},
        {"role": "user", "content": "a", "name": "n"},
        {"role": "assistant", "content": None, "tool_calls": [call, call], "weight": 0},
        {"role": "tool", "content": "b", "tool_call_id": "1"},
        {"role": "assistant", "content": "<think>c</think>\nd", "reasoning_content": "e"},
    ]
    turns = [("human", "a"), ("function_call", '{"name": "f"}'), ("observation", "b"), ("gpt", "c")]
    rows = [
        {"messages": messages, "tools": [{"name": "f"}], "chat_template_kwargs": {"a": 1}},
        {"system": "s", "conversations": [{"from": who, "value": text} for who, text in turns]},
        {"prompt": "a", "completion": [{"role": "assistant", "content": "b"}]},
        {"instruction": "a", "input": "b", "output": "c"},
    ]
    files = [parts(row) + b"\r\n" for row in rows]
    files.append(json.dumps(rows[2:], indent=1).encode("utf-16"))
    return [bytes([choice]) + file for choice in (252, 253, 254) for file in files]


SEEDS = {
    "safetensors": safetensors_seeds,
    "gguf": gguf_seeds,
    "tokenizer": tokenizer_seeds,
    "template": template_seeds,
    "grammar": grammar_seeds,
    "tool_calls": tool_call_seeds,
    "multipart": multipart_seeds,
    "training_data": training_data_seeds,
}


def write_seeds(folder):
    words = {b"1e999", b"2147483648", b"9223372036854775807", b"18446744073709551616"}
    for target, make in SEEDS.items():
        (folder / target).mkdir(parents=True, exist_ok=True)
        for number, seed in enumerate(make()):
            (folder / target / f"seed-{number}").write_bytes(seed)
            words.update(re.findall(rb"[A-Za-z_$]{4,30}", seed))
    Path(f"{folder}.dict").write_bytes(b"".join(b'"%s"\n' % word for word in sorted(words)))


if __name__ == "__main__":
    write_seeds(Path(sys.argv[1]))
