"""Our token ids and decoded text against those of Hugging Face's `tokenizers`."""

import gzip
import json
import os
import random
import subprocess
from pathlib import Path

import gguf
import pytest
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, processors, trainers
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

ROOT = Path(__file__).parents[2]
DRIVER = Path(os.environ.get("NIBBLE_BUILD_DIR", ROOT / "build")) / "tokenizer_driver"

TEXTS = [
    "",
    " ",
    "Hello, world! It's 2024; we'll see, I'M sure they'VE paid $1,234,567.89.",
    "  two leading spaces, trailing too  \n\n\ttabs\r\nand CRLF \n \n",
    "Größere Übel: l'été à Reykjavík, mañana, İstanbul'da ſo 'ſ ǅ",
    "Съешь же ещё этих булок. Ξεσκεπάζω την ψυχοφθόρα.",
    "你好，世界！今日は良い天気ですね。カタカナ 안녕하세요 세계",
    "مرحبا بالعالم ١٢٣ שלום עולם नमस्ते दुनिया १२३ สวัสดีชาวโลก",
    "👩‍👩‍👧‍👦 🇯🇵 ❤️ 👍🏽 🦙🦙 𝔘𝔫𝔦 ½ Ⅷ x² ﬁ Ａ",
    "e\u0301 a\u0323\u0307 a\u0307\u0323 \u212b \u0958 \u1112\u1161\u11ab \uac00\u11a7 \u0344",
    "a\u00a0b\u2003c\u3000d\u180e e\u200bf\u2028g\x85h\x1ci\x0bj\ufeffk\x00l\x04m\x7f",
    "▁ ▁already▁marked ▁▁ Ġspace <0x0A> \ufffd",
    "def f(x):\n    if x <= 0:\n        return {'a': [1, 2]}  # TODO\n\n\n\treturn x**2\n",
    "https://example.com/a/b?c=d&e=%20 camelCaseHTTPServer snake_case_9 </div>\n//\n/",
    (ROOT / "engine/text/tokenizer/bpe.cc").read_text(encoding="utf-8"),
]
LONG_RUNS = [unit * 20_000 + "x" for unit in [" ", "\n", "a", "A", "7", "=", "語", " \n", "🦙"]]
FRAGMENTS = [
    *" \t\n\r'.,-_/<>|[]0179aesAST▁é\u0301\u0323\u00a0\u3000語한я٣🦙",
    *["  ", "    ", "\n\n", "the", " the", "ing", "'s", "'LL", "123", "Hello", " world"],
]
# Ranges that Unicode has left alone since before the oldest tables in use on either side.
CODE_RANGES = [(0, 0x5FF), (0x900, 0x97F), (0x1100, 0x11FF), (0x1E00, 0x209F), (0x3000, 0x30FF)]
CODE_RANGES += [(0x4E00, 0x4FFF), (0xAC00, 0xACFF), (0xFB00, 0xFB4F), (0x1F600, 0x1F64F)]


def random_texts(spellings, count):
    generator = random.Random(1)

    def piece():
        kind = generator.random()
        if kind < 0.12:
            return generator.choice(spellings)
        if kind < 0.16:
            return generator.choice(spellings)[:-1]
        if kind < 0.35:
            return chr(generator.randint(*generator.choice(CODE_RANGES)))
        return generator.choice(FRAGMENTS)

    return ["".join(piece() for _ in range(generator.randint(1, 30))) for _ in range(count)]


def run_driver(folder, questions):
    return subprocess.run(
        [DRIVER, folder],
        check=False,
        input=json.dumps(questions),
        capture_output=True,
        encoding="utf-8",
    )


def ask(folder, questions):
    result = run_driver(folder, questions)
    assert result.returncode == 0, result.stderr
    answers = json.loads(result.stdout)
    assert len(answers) == len(questions)
    return answers


def added_spellings(reference):
    tokens = [token.content for _, token in sorted(reference.get_added_tokens_decoder().items())]
    return tokens[:12] + tokens[-12:]


def check_encoding(folder, reference, texts):
    answers = ask(folder, [{"text": text} for text in texts])
    for text, answer in zip(texts, answers, strict=True):
        label = repr(text[:200])
        assert answer["ids"] == reference.encode(text, add_special_tokens=False).ids, label
        if len(text) < 100:
            assert answer["ids_with_special"] == reference.encode(text).ids, label
    return [answer["ids"] for answer in answers]


def check_decoding(folder, reference, id_lists):
    special = {key for key, token in reference.get_added_tokens_decoder().items() if token.special}
    for ids, answer in zip(id_lists, ask(folder, [{"ids": ids} for ids in id_lists]), strict=True):
        assert answer["text"] == reference.decode(ids, skip_special_tokens=False), ids
        # `tokenizers` itself fails to skip a special token that its normalizer rewrites.
        ordinary = [key for key in ids if key not in special]
        assert answer["text_without_special"] == reference.decode(ordinary), ids


def read_real(name):
    if not os.environ.get("NIBBLE_TEST_REAL_FILES"):
        pytest.skip("NIBBLE_TEST_REAL_FILES is not set")
    path = Path(os.environ["NIBBLE_TEST_REAL_FILES"]) / "tokenizers" / name
    return path.read_bytes() if path.exists() else gzip.open(f"{path}.gz").read()


# Each model's tokenizer.json, and its tokenizer_config.json where there is one.
REAL_MODELS = {
    "SmolLM2": (None, None),
    "Llama-2": ("Llama-2", "Llama-2"),
    "Llama-3": ("Llama-3", None),
    "Llama-3.2": ("Llama-3", "Llama-3.2-3B-Instruct"),
    "Mistral-v0.3": ("Mistral-7B-Instruct-v0.3", "Mistral-7B-Instruct-v0.3"),
    "Mistral-Nemo": ("Mistral-Nemo", None),
    "Phi-3": ("Phi-3-mini", "Phi-3-mini"),
    "Qwen2.5": ("Qwen2", "Qwen2.5-7B-Instruct"),
    "Qwen3": ("Qwen2", "Qwen3"),
}


def reference_document(document, config):
    """The tokenizer.json that transformers would save: with the configuration's added tokens."""
    added = {token["id"]: token for token in document["added_tokens"]}
    for key, token in config.get("added_tokens_decoder", {}).items():
        added[int(key)] = {"id": int(key), **token}
    return {**document, "added_tokens": [added[key] for key in sorted(added)]}


@pytest.fixture(scope="module", params=REAL_MODELS)
def real(request, tmp_path_factory):
    tokenizer_name, config_name = REAL_MODELS[request.param]
    if tokenizer_name is None:
        if not os.environ.get("NIBBLE_TEST_MODEL"):
            pytest.skip("NIBBLE_TEST_MODEL is not set")
        folder = Path(os.environ["NIBBLE_TEST_MODEL"])
        return folder, Tokenizer.from_file(str(folder / "tokenizer.json"))
    document = json.loads(read_real(f"{tokenizer_name}.tokenizer.json"))
    config = json.loads(read_real(f"{config_name}.tokenizer_config.json")) if config_name else {}
    if request.param == "Llama-3.2":
        settings = json.loads(read_real("Llama-3.1.settings-only.tokenizer.json"))
        document["post_processor"] = settings["post_processor"]
    folder = tmp_path_factory.mktemp("tokenizer")
    (folder / "tokenizer.json").write_text(json.dumps(document))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder, Tokenizer.from_str(json.dumps(reference_document(document, config)))


def test_real_tokenizer_encodes_and_decodes_alike(real):
    folder, reference = real
    texts = TEXTS + random_texts(added_spellings(reference), 1000)
    id_lists = check_encoding(folder, reference, texts + LONG_RUNS)
    check_decoding(folder, reference, id_lists[: len(texts)])


# The name that llama.cpp's converter gives each byte-level model's splitting.
GGUF_SPLITTINGS = {
    "SmolLM2": "smollm",
    "Llama-3.2": "llama-bpe",
    "Mistral-Nemo": "tekken",
    "Qwen3": "qwen2",
}
GGUF_VOCABULARIES = {"Llama-2": "Llama-2", "Phi-3": "Phi-3-mini"}


def write_gguf_vocabulary(path, reference, splitting, change=lambda keys: None):
    """Without a splitting it is SentencePiece's, whose scores fall in the order of the merges."""
    size = reference.get_vocab_size()
    tokens = [reference.id_to_token(key) for key in range(size)]
    kinds = [gguf.TokenType.NORMAL] * size
    for key, token in reference.get_added_tokens_decoder().items():
        kinds[key] = gguf.TokenType.CONTROL if token.special else gguf.TokenType.USER_DEFINED
    merges = json.loads(reference.to_str())["model"]["merges"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("gpt2" if splitting else "llama")
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    if splitting:
        writer.add_tokenizer_pre(splitting)
        writer.add_token_merges([" ".join(merge) for merge in merges])
    else:
        ranks = {"".join(merge): rank for rank, merge in enumerate(merges)}
        # Runs of spaces share the worst score.
        writer.add_token_scores([-float(ranks.get(t, 0)) if t.strip("▁") else -1e9 for t in tokens])
    leading = reference.encode("").ids
    writer.add_add_bos_token(bool(leading))
    if leading:
        writer.add_bos_token_id(leading[0])
    change(writer.kv_data[0])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()


@pytest.mark.parametrize(
    "real", [*GGUF_SPLITTINGS, *GGUF_VOCABULARIES, "Mistral-v0.3"], indirect=True
)
def test_gguf_vocabulary_encodes_and_decodes_as_its_source(real, request, tmp_path):
    _, reference = real
    name = request.node.callspec.params["real"]
    path = tmp_path / "vocabulary.gguf"
    if name in GGUF_VOCABULARIES:
        path.write_bytes(read_real(f"{GGUF_VOCABULARIES[name]}.vocab.gguf"))
        # These come from other revisions than the tokenizer.json files: both add BOS, and Llama 2
        # is without the early fault that docs/models.md describes.
        document = json.loads(reference.to_str())
        for token in document["added_tokens"]:
            token["normalized"] = False
        reference = Tokenizer.from_str(json.dumps(document))
        reference.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    else:
        write_gguf_vocabulary(path, reference, GGUF_SPLITTINGS.get(name))
    texts = TEXTS + random_texts(added_spellings(reference), 300)
    check_decoding(path, reference, check_encoding(path, reference, texts))


@pytest.mark.parametrize("real", ["Mistral-v0.3"], indirect=True)
def test_gguf_vocabulary_without_true_scores(real, tmp_path):
    def flatten(keys):  # As the converter does when a folder has no tokenizer.model.
        scores = keys["tokenizer.ggml.scores"].value
        scores[:] = [-1000.0] * len(scores)

    _, reference = real
    write_gguf_vocabulary(tmp_path / "v.gguf", reference, None, flatten)
    check_encoding(tmp_path / "v.gguf", reference, TEXTS + random_texts(["[INST]"], 300))


@pytest.mark.parametrize("name", GGUF_VOCABULARIES.values())
def test_gguf_vocabulary_gives_the_ids_of_llama_cpp(tmp_path, name):
    path = tmp_path / "vocabulary.gguf"
    path.write_bytes(read_real(f"{name}.vocab.gguf"))
    texts = read_real("cases.inp").decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = read_real(f"{name}.cases.out").decode().splitlines()
    answers = ask(path, [{"text": text} for text in texts])
    assert [answer["ids"] for answer in answers] == [list(map(int, ids.split())) for ids in lines]


def test_message_cannot_spell_a_control_token(real):
    folder, reference = real
    added = reference.get_added_tokens_decoder()
    special = {key: token.content for key, token in added.items() if token.special}
    mark = special[min(special)]
    spellings = list(special.values())[:8]

    def prompt(message):
        begin = len(f"{mark} user: ".encode())
        ranges = [[begin, begin + len(message.encode())]]
        return {"text": f"{mark} user: {message} {mark}", "ranges": ranges}

    harmless = [prompt(text) for text in TEXTS if "<" not in text]
    hostile = [prompt(text) for text in spellings + random_texts(spellings, 200)]
    answers = ask(folder, harmless + hostile)
    for question, answer in zip(harmless, answers, strict=False):
        assert answer["ids"] == reference.encode(question["text"], add_special_tokens=False).ids
    for question, answer in zip(hostile, answers[len(harmless) :], strict=True):
        assert [key for key in answer["ids"] if key in special] == [min(special)] * 2, question


def trained_tokenizer(byte_level):
    """A small vocabulary whose merges cross spaces and digits, so that a wrong split shows."""
    tokenizer = Tokenizer(models.BPE())
    corpus = TEXTS[:-1] + random_texts([" "], 400)
    if byte_level:
        tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.decoder = decoders.ByteLevel()
        options = {"initial_alphabet": pre.ByteLevel.alphabet()}
    else:
        corpus += [text.replace(" ", "▁") for text in corpus]
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence(steps)
        fallback = [f"<0x{byte:02X}>" for byte in range(256)]
        options = {"special_tokens": ["<unk>", *fallback], "limit_alphabet": 90}
    trainer = trainers.BpeTrainer(vocab_size=1200, show_progress=False, **options)
    tokenizer.train_from_iterator(corpus, trainer)
    document = {**json.loads(tokenizer.to_str()), "added_tokens": []}
    if not byte_level:
        document["model"].update(byte_fallback=True, unk_token="<unk>")
    return json.dumps(document)


@pytest.fixture(scope="module")
def vocabularies():
    return {byte_level: trained_tokenizer(byte_level) for byte_level in (False, True)}


def then_bytes(*steps):
    return pre.Sequence([*steps, pre.ByteLevel(add_prefix_space=False, use_regex=False)])


UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
LEAD, SUFFIX = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
PHI_4_PATTERN = (
    f"{LEAD}{UPPER}*{LOWER}+{SUFFIX}|{LEAD}{UPPER}+{LOWER}*{SUFFIX}|"
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
BEHAVIORS = ["isolated", "removed", "contiguous", "merged_with_previous", "merged_with_next"]
TEMPLATE = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 5), ("</s>", 6)])

BYTE_LEVEL_SETTINGS = {
    "phi-4": {"pre_tokenizer": then_bytes(pre.Split(Regex(PHI_4_PATTERN), "removed", True))},
    "prefix-space": {"pre_tokenizer": pre.ByteLevel(add_prefix_space=True)},
    "digit-runs": {"pre_tokenizer": then_bytes(pre.Digits(individual_digits=False))},
    "regex-replace": {"normalizer": norm.Replace(Regex(r"[^\S\n]{2,}|^-"), "_")},
    "template": {"post_processor": processors.Sequence([processors.ByteLevel(), TEMPLATE])},
    "whole-words": {"pre_tokenizer": pre.ByteLevel(), "ignore_merges": True},
    **{form: {"normalizer": getattr(norm, form)()} for form in ["NFC", "NFD", "NFKC", "NFKD"]},
    **{
        f"{behavior}-{invert}": {
            "pre_tokenizer": then_bytes(pre.Split(Regex(r"\s|e"), behavior, invert))
        }
        for behavior in BEHAVIORS
        for invert in (False, True)
    },
}
SENTENCEPIECE_SETTINGS = {
    "gemma-3": {
        "normalizer": norm.Replace(" ", "▁"),
        "pre_tokenizer": pre.Split(" ", "merged_with_previous"),
    },
    "prepend": {"normalizer": norm.Sequence([norm.Prepend("▁"), norm.Replace(" ", "▁")])},
    "unknown": {"byte_fallback": False},
    "fused-unknown": {"byte_fallback": False, "fuse_unk": True},
    **{
        f"metaspace-{scheme}-{split}": {"pre_tokenizer": pre.Metaspace("▁", scheme, split)}
        for scheme in ("always", "first", "never")
        for split in (False, True)
    },
}
ADDED_TOKENS = [
    AddedToken("<|a|>", special=True),
    AddedToken("<|a|>>", special=True, normalized=True),
    AddedToken("[L]", lstrip=True, normalized=False),
    AddedToken("[R]", rstrip=True, normalized=False),
    AddedToken("[L R]", lstrip=True, rstrip=True, normalized=True),
    AddedToken("word", single_word=True, normalized=False),
    AddedToken("\n\n\n\n\n\n\n", normalized=False),
]


@pytest.mark.parametrize("name", [*BYTE_LEVEL_SETTINGS, *SENTENCEPIECE_SETTINGS])
def test_setting_encodes_alike(name, vocabularies, tmp_path):
    reference = Tokenizer.from_str(vocabularies[name in BYTE_LEVEL_SETTINGS])
    for key, value in {**BYTE_LEVEL_SETTINGS, **SENTENCEPIECE_SETTINGS}[name].items():
        setattr(reference if hasattr(reference, key) else reference.model, key, value)
    reference.add_tokens(ADDED_TOKENS)
    reference.save(str(tmp_path / "tokenizer.json"))
    reference = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    check_encoding(tmp_path, reference, TEXTS[:-1] + random_texts(added_spellings(reference), 300))


def test_gguf_vocabulary_in_the_manner_of_gemma(tmp_path):
    """Runs of spaces are added tokens, stored as spaces, and turn markers have no type."""
    runs, markers = ["▁▁", "▁▁▁"], ["<start_of_turn>", "<end_of_turn>"]
    tokens = ["<unk>", "▁", "a", "\n", *runs, "▁a", *markers]
    merges = [("▁▁", "▁"), ("▁", "▁"), ("▁", "a")]
    reference = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    reference.normalizer = norm.Replace(" ", "▁")
    reference.decoder = decoders.Replace("▁", " ")
    reference.add_tokens([AddedToken(run, normalized=False) for run in runs])
    reference.add_special_tokens(markers)

    def restate(keys):
        keys["tokenizer.ggml.tokens"].value[4:6] = ["  ", "   "]
        keys["tokenizer.ggml.token_type"].value[-2:] = [gguf.TokenType.NORMAL] * 2
        keys["tokenizer.ggml.add_space_prefix"] = gguf.GGUFValue(False, gguf.GGUFValueType.BOOL)

    path = tmp_path / "v.gguf"
    write_gguf_vocabulary(path, reference, None, restate)
    texts = ["<start_of_turn>a\n  a a   a<end_of_turn>\n", "a▁▁a▁▁▁", " a"]
    check_decoding(path, reference, check_encoding(path, reference, texts))


def test_gguf_vocabulary_in_the_manner_of_phi_4(tmp_path):
    """Markers swallow the space around them, and the unknown token is stored decoded."""
    tokens = [*sorted(pre.ByteLevel.alphabet()), "ï¿", "ï¿½"]
    merges = [("ï", "¿"), ("ï¿", "½")]
    reference = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    reference.pre_tokenizer = pre.ByteLevel(add_prefix_space=False)
    reference.decoder = decoders.ByteLevel()
    reference.add_special_tokens([AddedToken("<|im_sep|>", lstrip=True, rstrip=True)])

    def restate(keys):
        keys["tokenizer.ggml.tokens"].value[257] = "\ufffd"
        keys["tokenizer.ggml.token_type"].value[257] = gguf.TokenType.CONTROL
        keys["tokenizer.ggml.unknown_token_id"] = gguf.GGUFValue(257, gguf.GGUFValueType.UINT32)

    path = tmp_path / "v.gguf"
    write_gguf_vocabulary(path, reference, "dbrx", restate)
    check_decoding(path, reference, check_encoding(path, reference, ["a \n<|im_sep|> b\ufffd"]))


def test_broken_characters_decode_alike(vocabularies, tmp_path):
    (tmp_path / "tokenizer.json").write_text(vocabularies[True])
    generator = random.Random(2)
    id_lists = [[generator.randrange(300) for _ in range(12)] for _ in range(2000)]
    check_decoding(tmp_path, Tokenizer.from_str(vocabularies[True]), id_lists)


@pytest.mark.parametrize(
    ("part", "value", "words"),
    [
        ("normalizer", norm.Lowercase(), "normalizer Lowercase"),
        ("pre_tokenizer", pre.Whitespace(), "pre-tokenizer Whitespace"),
        ("pre_tokenizer", pre.Sequence([pre.ByteLevel(), pre.Digits()]), "Digits after ByteLevel"),
        ("pre_tokenizer", pre.Split(Regex("[a-z&&[^e]]"), "isolated"), "character classes"),
        ("post_processor", processors.BertProcessing(("a", 1), ("b", 2)), "BertProcessing"),
        ("decoder", decoders.WordPiece(), "WordPiece"),
        ("model", models.WordPiece({"a": 0}, unk_token="a"), "model WordPiece"),
        ("model", models.Unigram([("a", -1.0)], 0), "model Unigram"),
        ("model", models.BPE({"a": 0}, [], dropout=0.5), "dropout"),
    ],
)
def test_other_settings_are_refused_by_name(part, value, words, vocabularies, tmp_path):
    tokenizer = Tokenizer.from_str(vocabularies[True])
    setattr(tokenizer, part, value)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    result = run_driver(tmp_path, [])
    assert result.returncode == 1
    for expected in (words, "not supported", "tokenizer.json"):
        assert expected in result.stderr
