"""Tools and parsed replies from the real model, through the official OpenAI client."""

from typing import Literal

import openai
import pydantic
import pytest
from harness import MODEL_NAME

OPTIONS = {"model": MODEL_NAME, "temperature": 0, "max_tokens": 60}


class Capital(pydantic.BaseModel):
    """Looks up a capital."""

    country: Literal["France", "Peru"]


def plain(client, **options):
    return client.chat.completions.parse(**OPTIONS | options).choices[0]


def streamed(client, **options):
    with client.chat.completions.stream(**OPTIONS | options) as stream:
        return stream.get_final_completion().choices[0]


@pytest.mark.parametrize("ask", [plain, streamed])
def test_a_loop_that_feeds_our_replies_back_untouched(client, ask):
    tools = [openai.pydantic_function_tool(Capital)]
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    named = {"type": "function", "function": {"name": "Capital"}}
    for choice in (named, "required"):
        reply = ask(
            client, messages=messages, tools=tools, tool_choice=choice, parallel_tool_calls=False
        )
        (call,) = reply.message.tool_calls
        assert (reply.finish_reason, reply.message.content) == ("tool_calls", None)
        assert isinstance(call.function.parsed_arguments, Capital)
        messages += [reply.message, {"role": "tool", "tool_call_id": call.id, "content": "Paris"}]
    reply = ask(client, messages=messages, tools=tools, tool_choice="none", response_format=Capital)
    assert reply.finish_reason == "stop" and isinstance(reply.message.parsed, Capital)


def test_a_raw_completion_can_have_a_format(client):
    bound = {"structured_outputs": {"regex": " [A-Z][a-z]{4}"}}
    reply = client.completions.create(
        prompt="The capital of France is", extra_body=bound, **OPTIONS
    )
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (" Paris", "stop")
