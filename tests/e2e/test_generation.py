"""Completions and chat, as the official OpenAI client sees them."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from harness import MAX_MODEL_LEN, MODEL_ALIAS, MODEL_NAME
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
COUNTING = "1, 2, 3, 4, 5,"


def complete(client, prompt=COUNTING, **options):
    options = {"model": MODEL_NAME, "temperature": 0, "max_tokens": 8} | options
    return client.completions.create(prompt=prompt, **options)


def chat(client, messages=QUESTION, **options):
    options = {"model": MODEL_NAME, "temperature": 0, "max_tokens": 8} | options
    return client.chat.completions.create(messages=messages, **options)


def text_of(client, **options):
    return complete(client, **options).choices[0].text


def test_chat_answers_and_ends_by_itself(client):
    reply = chat(client, model=MODEL_ALIAS, max_tokens=None, stop=None)
    ChatCompletion.model_validate(reply.to_dict(), strict=True)
    (choice,) = reply.choices
    assert "Paris" in choice.message.content
    assert "<|" not in choice.message.content
    assert (choice.finish_reason, reply.model) == ("stop", MODEL_ALIAS)
    assert reply.usage.total_tokens == reply.usage.prompt_tokens + reply.usage.completion_tokens


def test_a_chat_stream_is_the_plain_reply_in_pieces(client):
    options = {"logprobs": True, "top_logprobs": 3, "max_completion_tokens": 5}
    plain = chat(client, **options)
    *chunks, last = chat(client, stream=True, stream_options={"include_usage": True}, **options)
    for chunk in [*chunks, last]:
        ChatCompletionChunk.model_validate(chunk.to_dict(), strict=True)
    choices = [chunk.choices[0] for chunk in chunks]
    assert "".join(choice.delta.content for choice in choices) == plain.choices[0].message.content
    assert [choice.delta.role for choice in choices] == ["assistant", None, None, None, None]
    assert [choice.finish_reason for choice in choices] == [None, None, None, None, "length"]
    entries = [entry for choice in choices for entry in choice.logprobs.content]
    assert entries == plain.choices[0].logprobs.content
    for entry in entries:
        assert bytes(entry.bytes).decode() == entry.token == entry.top_logprobs[0].token
        assert entry.logprob == entry.top_logprobs[0].logprob >= entry.top_logprobs[2].logprob
    assert all(chunk.usage is None for chunk in chunks)
    assert (last.choices, last.usage.completion_tokens) == ([], 5)


def test_the_stream_helper_builds_a_reply_that_can_be_sent_back(client):
    options = {"model": MODEL_NAME, "messages": QUESTION, "stop": " ", "n": 2, "seed": 1}
    with client.chat.completions.stream(**options) as stream:
        replies = [choice.message for choice in stream.get_final_completion().choices]
    assert [reply.role for reply in replies] == ["assistant", "assistant"]
    history = [*QUESTION, replies[0].model_dump(), {"role": "user", "content": "Thanks"}]
    assert chat(client, history, max_tokens=1).usage.completion_tokens == 1


def test_usage_is_streamed_only_when_asked(client):
    assert all(chunk.usage is None and chunk.choices for chunk in complete(client, stream=True))
    always = {"include_usage": True, "continuous_usage_stats": True}
    chunks = complete(client, max_tokens=3, stream=True, stream_options=always)
    assert [chunk.usage.completion_tokens for chunk in chunks] == [1, 2, 3, 3]


def test_32_streams_at_once_equal_each_alone(client):
    def run(i):
        prompt = f"Story {i}:" + " once" * (i % 7)
        options = {"temperature": i % 2, "seed": i, "max_tokens": 3 + i % 3, "logprobs": 1}
        chunks = complete(client, prompt, stream=True, **options)
        return [chunk.choices[0].to_dict() for chunk in chunks]

    with ThreadPoolExecutor(32) as pool:
        together = list(pool.map(run, range(32)))
    assert together == [run(i) for i in range(32)]
    assert len({json.dumps(stream) for stream in together}) == 32


def test_a_stop_string_may_span_tokens(client):
    assert text_of(client) == " 6, 7, 8"
    reply = complete(client, stop=["never", ", 8"])
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (" 6, 7", "stop")
    chunks = complete(client, stop=", 9", stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == " 6, 7, 8"


def test_a_character_cut_by_the_limit_stays_valid(client):
    reply = complete(client, "🦀" * 8, max_tokens=4, logprobs=0)
    text, tokens = reply.choices[0].text, reply.choices[0].logprobs.tokens
    assert all(token.startswith("bytes:") for token in tokens)
    raw = bytes.fromhex("".join(tokens).replace("bytes:", "").replace("\\x", ""))
    assert text == raw.decode(errors="replace")
    assert text.endswith("\ufffd")


def test_seeded_choices_differ_and_repeat(client):
    def texts(seed):
        reply = complete(client, "A word:", temperature=1.5, n=3, seed=seed, max_tokens=5)
        assert [choice.index for choice in reply.choices] == [0, 1, 2]
        return [choice.text for choice in reply.choices]

    first = texts(-7)
    assert len(set(first)) == 3
    assert texts(-7) == first != texts(2**64 - 1)


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}])
def test_a_filter_can_make_hot_sampling_greedy(client, narrow):
    assert text_of(client, temperature=5, max_tokens=3, extra_body=narrow) == " 6,"


@pytest.mark.parametrize(
    "penalty", [{"presence_penalty": 2}, {"frequency_penalty": 2}, {"repetition_penalty": 50}]
)
def test_a_penalty_changes_a_repetitive_reply(client, penalty):
    options = {"prompt": "no no no", "max_tokens": 6}
    assert text_of(client, **options, extra_body=penalty) != text_of(client, **options)


def test_bias_and_the_rules_for_ending(server, client):
    (end,) = server.post("/tokenize", prompt="<|im_end|>")["tokens"]
    (comma,) = server.post("/tokenize", prompt=",")["tokens"]

    def length(**rules):
        reply = complete(client, logit_bias={end: 100}, max_tokens=4, extra_body=rules)
        return reply.usage.completion_tokens, reply.choices[0].finish_reason

    assert length() == (1, "stop")
    assert length(min_tokens=2) == (3, "stop")
    assert length(ignore_eos=True) == (4, "length")
    assert text_of(client, extra_body={"stop_token_ids": [comma]}) == " 6"


def test_an_evaluator_scores_a_batch_of_token_prompts(server, client):
    texts = ["The quick brown fox jumps over the lazy dog, again and again, for ever.", "Hi you"]
    prompts = [server.post("/tokenize", prompt=text)["tokens"] for text in texts]
    complete(client, prompts, max_tokens=1)  # So that their pages are cached.
    reply = complete(client, prompts, echo=True, logprobs=1, max_tokens=1)
    only_scored = complete(client, texts, echo=True, logprobs=1, max_tokens=0)
    for choice, scored, text, prompt in zip(
        reply.choices, only_scored.choices, texts, prompts, strict=True
    ):
        scores = choice.logprobs
        assert choice.text == "".join(scores.tokens) == text + scores.tokens[-1]
        assert len(scores.token_logprobs) == len(prompt) + 1
        assert scores.token_logprobs[0] is None and scores.top_logprobs[0] is None
        assert all(-math.inf < value <= 0 for value in scores.token_logprobs[1:])
        assert scores.token_logprobs[-1] == max(scores.top_logprobs[-1].values())
        offsets = [len("".join(scores.tokens[:i])) for i in range(len(prompt) + 1)]
        assert scores.text_offset == offsets
        assert scored.text == text
        assert scored.logprobs.token_logprobs == scores.token_logprobs[:-1]
    assert reply.usage.prompt_tokens == sum(map(len, prompts))
    assert only_scored.usage.completion_tokens == 0


def test_cached_tokens_are_reported_and_kept_apart_by_salt(client):
    def cached(salt):
        reply = complete(
            client, list(range(100, 140)), max_tokens=1, extra_body={"cache_salt": salt}
        )
        Completion.model_validate(reply.to_dict(), strict=True)
        return reply.usage.prompt_tokens_details.cached_tokens

    assert [cached("a"), cached("a"), cached("b")] == [0, 32, 0]


@pytest.mark.parametrize("stream", [False, True])
def test_an_overlong_prompt_is_refused_before_any_stream(client, stream):
    with pytest.raises(openai.BadRequestError) as caught:
        complete(client, [5] * (MAX_MODEL_LEN + 1), stream=stream)
    assert caught.value.code == "context_length_exceeded"
    expected = f"prompt is too long: {MAX_MODEL_LEN + 1} tokens > {MAX_MODEL_LEN} maximum"
    assert caught.value.body["message"] == expected


def test_models(client):
    assert [model.id for model in client.models.list()] == [MODEL_NAME, MODEL_ALIAS]
    assert client.models.retrieve(MODEL_ALIAS).max_model_len == MAX_MODEL_LEN
    for call in (lambda: client.models.retrieve("other"), lambda: chat(client, model="other")):
        with pytest.raises(openai.NotFoundError) as caught:
            call()
        assert caught.value.code == "model_not_found"
