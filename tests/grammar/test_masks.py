"""What masks allow, against jsonschema, Pydantic and Python's regular expressions."""

import json
import os
import random
import re
import subprocess
from decimal import Decimal
from pathlib import Path

import jsonschema
import pytest
import regex
from schemas import AMBIGUOUS, MODELS, SCHEMAS, Person, array, integer, number, record, string
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

ROOT = Path(__file__).parents[2]
DRIVER = Path(os.environ.get("NIBBLE_BUILD_DIR", ROOT / "build")) / "grammar_driver"
CONTROLS = ["<|end|>", "[CALL]"]
# So that tokens span the pieces of JSON, and hold parts of characters.
CORPUS = [
    *(json.dumps(schema, ensure_ascii=False, indent=i % 3) for i, schema in enumerate(SCHEMAS)),
    *["語話誤読 🦙🦚🦛 éèê", '</think>{"a', "</think>\n\nyes", "abcabcabc", "x" * 40] * 8,
]


class Driver:
    def __init__(self, folder):
        self.tokenizer = Tokenizer(models.BPE())
        self.tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(False, use_regex=False)
        self.tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(
            vocab_size=700, initial_alphabet=alphabet, max_token_length=41, show_progress=False
        )
        self.tokenizer.train_from_iterator(CORPUS, trainer)
        self.tokenizer.add_special_tokens(CONTROLS)
        self.tokenizer.add_tokens([AddedToken("<call>", normalized=False)])
        self.tokenizer.save(str(folder / "tokenizer.json"))
        self.folder = folder

    def ask_all(self, constraints, texts=(), prefixes=(), num_walks=0):
        shared = {"texts": list(texts), "prefixes": list(prefixes), "num_walks": num_walks}
        questions = [shared | {"constraint": constraint} for constraint in constraints]
        command = [DRIVER, self.folder]
        result = subprocess.run(command, input=json.dumps(questions).encode(), capture_output=True)
        assert result.returncode == 0, result.stderr.decode()
        return json.loads(result.stdout)

    def ask(self, constraint, **question):
        (answer,) = self.ask_all([constraint], **question)
        assert "error" not in answer, answer
        return answer

    def accepted(self, constraint, texts):
        verdicts = self.ask(constraint, texts=texts)["accepted"]
        return [text for text, verdict in zip(texts, verdicts, strict=True) if verdict]

    def texts(self, answer):
        """Of the walks that ended."""
        assert "error" not in answer, answer
        walks = [walk for walk in answer["walks"] if walk is not None]
        assert len(walks) >= len(answer["walks"]) / 2
        texts = self.tokenizer.decode_batch(walks, skip_special_tokens=False)
        for walk, text in zip(walks, texts, strict=True):
            # Decoding replaces bytes that are not UTF-8, by one character that takes three.
            size = sum(len(self.tokenizer.id_to_token(token)) for token in walk)
            yield text, size == len(text.encode())

    def strict_texts(self, answer):
        texts, are_utf8 = zip(*self.texts(answer), strict=True)
        assert all(are_utf8)
        assert not any(control in text for text in texts for control in CONTROLS)
        return texts


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return Driver(tmp_path_factory.mktemp("tokenizer"))


def schema_of(schema, kind="schema"):
    return [kind, json.dumps(schema)]


def validator_of(schema):
    kind = jsonschema.validators.validator_for(schema)
    return kind(schema, format_checker=kind.FORMAT_CHECKER)


def test_random_walks_fit_their_schemas(driver):
    answers = driver.ask_all(map(schema_of, SCHEMAS), num_walks=12)
    for index, (schema, answer) in enumerate(zip(SCHEMAS, answers, strict=True)):
        texts = driver.strict_texts(answer)
        assert len(set(texts)) > 1, schema
        for text in texts:
            validator_of(schema).validate(json.loads(text))
            if index < len(MODELS):
                MODELS[index].model_validate_json(text)


def random_schema(dice, depth):
    def some(**keywords):
        return {key: value for key, value in keywords.items() if dice.random() < 0.4}

    def inner():
        return random_schema(dice, depth - 1)

    low, high = sorted(dice.randint(0, 5) for _ in range(2))
    leaves = [
        lambda: string(**some(minLength=low, maxLength=high, pattern=dice.choice(["^a+$", "b"]))),
        lambda: number(**some(exclusiveMinimum=low - 2.5, maximum=high, multipleOf=0.5)),
        lambda: integer(**some(minimum=-high, exclusiveMaximum=low, multipleOf=3)),
        lambda: {"enum": dice.sample([0, 3, "a", "bb", None, [], {"a": 0}], 3)},
        lambda: dice.choice([True, True, False, {"type": "null"}]),
    ]
    branches = [
        lambda: array(inner(), **some(minItems=low, maxItems=high, prefixItems=[inner(), inner()])),
        lambda: (
            {"type": "object"}
            | some(properties=some(a=inner(), b=inner()), required=["a"], minProperties=1)
            | some(additionalProperties=inner())
        ),
        lambda: {dice.choice(["anyOf", "oneOf", "allOf"]): [inner(), inner()]},
    ]
    return dice.choice(leaves + branches * 3 if depth > 0 else leaves)()


def test_random_schemas_are_enforced_or_refused(driver):
    schemas = [random_schema(random.Random(seed), 3) for seed in range(200)]
    answers = driver.ask_all(map(schema_of, schemas), num_walks=3)
    refusals = [answer["error"] for answer in answers if "error" in answer]
    assert len(refusals) < 80
    assert all("oneOf" in refusal or "no value" in refusal for refusal in refusals)
    for schema, answer in zip(schemas, answers, strict=True):
        for walk in filter(None, answer.get("walks", [])):
            validator_of(schema).validate(json.loads(driver.tokenizer.decode(walk)))


def test_valid_documents_are_accepted_as_people_write_them(driver):
    home = {"street": 'Große "Straße"\t語🦙/\\', "code": "12345"}
    people = [
        {"name": "", "age": 0, "height": 2.72},
        {"name": "x" * 500, "age": 129, "height": 1, "home": home, "color": "reddish"},
        {"name": "\x00", "age": 7, "height": 0.51, "home": None},
    ]
    styles = [
        {},
        {"separators": (",", ":")},
        {"indent": 4, "ensure_ascii": False},
        {"indent": "\t"},
    ]
    texts = [json.dumps(person, **style) for person in people for style in styles]
    for schema in (Person.model_json_schema(), {"type": "object"}):
        assert driver.accepted(schema_of(schema), texts) == texts


def test_white_space_is_bounded_and_text_is_well_formed(driver):
    bad = [
        "[" + " " * 40 + "]",
        "[\n\n]",
        " []",
        "[] ",
        "[1,]",
        "01",
        r'"\ud800"',
        '"\n"',
        '"[CALL]"',
    ]
    assert driver.accepted(schema_of({}), bad) == []


def test_big_limits_are_exact(driver):
    lengths = [2999, 3000, 5000, 5001]
    for schema, unit in [(string(), "語"), (string(pattern="^(a|b)*$"), "ab")]:
        texts = [json.dumps((unit * n)[:n], ensure_ascii=False) for n in lengths]
        limited = schema | {"minLength": 3000, "maxLength": 5000}
        assert driver.accepted(schema_of(limited), texts) == texts[1:3]


def test_no_number_is_too_large_for_a_double(driver):
    finite = ["1e5", "1.5E+05", "-1e-007", "1e199", "9" * 20 + "e279"]
    infinite = ["9" * 20 + "e289", "1e309"]
    assert driver.accepted(schema_of(number()), finite + infinite) == finite


def test_a_long_list_of_titled_constants(driver):
    zones = {"oneOf": [{"const": f"zone {n}", "title": str(n)} for n in range(2000)]}
    assert driver.accepted(schema_of(zones), ['"zone 1999"', '"zone 2000"']) == ['"zone 1999"']


def test_a_repeated_schema_counts_once_and_keeps_its_place(driver):
    one, two = (schema_of({"const": n, "description": "x" * 400_000}) for n in (1, 2))
    orders = [["sequence", [one, two, last]] for last in (one, two)]
    answers = driver.ask_all(orders, texts=["121", "122"])
    assert [answer.get("accepted") for answer in answers] == [[True, False], [False, True]]
    small = [["sequence", [schema_of({"const": n}) for n in (1, 2, last)]] for last in (1, 2)]
    assert driver.ask_all(small, texts=["121", "122"]) == answers


def test_ambiguous_recursion_can_be_followed_deeply(driver):
    texts = ["[" * 100 + "]" * closers for closers in (99, 100)]
    assert driver.accepted(schema_of(AMBIGUOUS), texts) == texts[1:]


def test_bounds_admit_exactly_the_numbers_within_them(driver):
    numbers = [Decimal(n) / 20 for n in range(-250, 250)] + [Decimal(n) for n in range(-130, 130)]
    texts = [str(value) for value in numbers] + ["1.50", "10.000", "0.0"]
    for low, high in [(0, 10), (-1.5, 1.5), (-101, -9.95), (0.05, 0.1), (9, 100), (-12, 0)]:
        first, last = Decimal(str(low)), Decimal(str(high))
        closed = [text for text in texts if first <= Decimal(text) <= last]
        for schema, expected in [
            (number(minimum=low, maximum=high), closed),
            (
                {"anyOf": [number(exclusiveMinimum=low, exclusiveMaximum=high), {"const": "x"}]},
                [text for text in closed if Decimal(text) not in (first, last)],
            ),
            (
                number(minimum=low, maximum=high, multipleOf=0.1),
                [text for text in closed if Decimal(text) % Decimal("0.1") == 0],
            ),
        ]:
            assert driver.accepted(schema_of(schema), texts) == expected, schema
    near_one = ["0.9999999999999999", "0.99999999999999999"]  # The second is read as 1.
    assert driver.accepted(schema_of(number(exclusiveMaximum=1)), near_one) == near_one[:1]


PATTERNS = [
    r"(yes|no|nope)\.?",
    r"^[A-Za-z_]\w{0,60}(-\d+)*$",
    r"[^\x00-\x60\u007b-\u8a9d]{2,3}x{,2}",
    r"(?P<unit>a|ab|abc){2,}c?[\w-]{x}",
    r"(語|🦙|é)+ \"[^\"\\]*\"",
    r"(a*b*)*c|",
]


@pytest.mark.parametrize("pattern", PATTERNS)
def test_masks_of_a_pattern_are_those_of_partial_matching(driver, pattern):
    texts = driver.strict_texts(driver.ask(["regex", pattern], num_walks=12))
    assert all(re.fullmatch(pattern, text) for text in texts)
    prefixes = sorted({text[: len(text) * part // 3] for text in texts[:4] for part in range(4)})
    spellings = driver.tokenizer.decode_batch(
        [[n] for n in range(driver.tokenizer.get_vocab_size())]
    )
    whole = {n: text for n, text in enumerate(spellings) if text and "\ufffd" not in text}
    compiled = regex.compile(pattern, regex.ASCII)
    masks = driver.ask(["regex", pattern], prefixes=prefixes)["allowed"]
    for prefix, allowed in zip(prefixes, masks, strict=True):
        fits = {n for n, text in whole.items() if compiled.fullmatch(prefix + text, partial=True)}
        assert set(allowed) & whole.keys() == fits, prefix


def test_look_aheads_and_categories(driver):
    for pattern in [r"(?=.*\d)(?!.*aa)[a1]{4,6}", r"(?!$)a?(b$|c)??d*?"]:
        texts = driver.strict_texts(driver.ask(["regex", pattern], num_walks=30))
        assert all(re.fullmatch(pattern, text) for text in texts)
    assert driver.accepted(["regex", r"\p{Lu}\p{L}\P{L}"], ["É語1", "é語1", "É語a"]) == ["É語1"]


def test_free_text_lasts_until_a_trigger(driver):
    call = ["sequence", [schema_of(record(a=integer())), ["text", "</call>"]]]
    triggers = [["marker", "<call>"], call, ["marker", "[CALL]"], ["text", "!"]]
    calls = ["repeat", ["until", triggers, True], 1, -1]
    reply = ["until", [["marker", "</think>"], calls], False]
    good = ["</think>", "<call></th</think>a<|end|><ca", '</think><<call>{"a": 1}</call>[CALL]!x']
    bad = ["", "</think", "</think><call>", "</think><call>x", "</think>[CALL]", "</think>[CALL]x"]
    assert driver.accepted(reply, good + bad) == good
    # Walks compare masks with trying each token, some of which hold a trigger and what follows it.
    thought = ["until", [["text", "s"], schema_of(record(a=integer()))], False]
    for text, _ in driver.texts(driver.ask(thought, num_walks=30)):
        assert list(json.loads(text.split("s", 1)[1])) == ["a"]


REFUSED = [
    ({"not": string()}, "`not`"),
    ({"if": {}, "then": {}}, "`if`"),
    (
        record(a=record(b=array(True, contains={}))),
        "`contains` cannot be enforced (in the property `a.b`)",
    ),
    (array(True, uniqueItems=True), "`uniqueItems`"),
    ({"dependentRequired": {"a": ["b"]}}, "`dependentRequired`"),
    ({"oneOf": [integer(), number()]}, "`oneOf`"),
    ({"oneOf": [{"const": 1}, {"enum": ["a", 1.0]}, {"const": 2}]}, "`oneOf`"),
    ({"minProperties": 2}, "`minProperties`"),
    ({"patternProperties": {"a": {}, "b": {}}}, "`patternProperties`"),
    (integer(multipleOf=100_003), "`multipleOf`"),
    (string(format="regex"), "`format`"),
    (string(pattern=r"(a)\1"), "back-reference"),
    (string(pattern=r"(?<=a)b"), "look-behind"),
]
MALFORMED = [
    (schema_of({"type": "text"}), "`type`"),
    (schema_of(string(maxLength="3")), "`maxLength`"),
    (schema_of({"properties": {"a": 1}}), "is not a schema"),
    (schema_of({"$ref": "other.json"}), "`$ref`"),
    (schema_of({"$ref": "#/$defs/a"}), "points to nothing"),
    (schema_of(record(a={"$ref": "#"})), "no way to end"),
    (schema_of(string(pattern="^aaa$", maxLength=2)), "no value"),
    (["schema", "{"], "not valid JSON"),
    (["schema", "[" * 10_000], "nests more than 128"),
    (["schema", " " * 2**21], "larger than"),
    (schema_of(string(pattern="a.{30}$", maxLength=99)), "too complex"),
    (schema_of({"allOf": [{"anyOf": [{"minimum": n}, {}]} for n in range(40)]}), "too complex"),
    (["regex", "(" * 10_000], "nests more than 128"),
    *(
        (["regex", broken], "the pattern")
        for broken in ["(", ")", "[a", "*", "a{2,1}", "\\", "[b-a]"]
    ),
]


def test_refusals_name_their_cause(driver):
    cases = [(schema_of(schema), words) for schema, words in REFUSED] + MALFORMED
    answers = driver.ask_all(constraint for constraint, _ in cases)
    for (constraint, words), answer in zip(cases, answers, strict=True):
        assert words in answer.get("error", ""), constraint[1][:200]
        assert answer["field"] == constraint[0]


def test_a_lenient_schema_passes_over_what_it_cannot_enforce(driver):
    schemas = [record(x=schema, y={"const": 1}) for schema, _ in REFUSED]
    for answer in driver.ask_all((schema_of(each, "lenient") for each in schemas), num_walks=2):
        assert all(json.loads(text)["y"] == 1 for text in driver.strict_texts(answer))
