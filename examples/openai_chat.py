"""A streamed reply, and one that follows a schema, with OpenAI's SDK (pip install openai)."""

import os
from typing import Literal

from openai import OpenAI
from pydantic import BaseModel

url = os.environ.get("NIBBLE_URL", "http://127.0.0.1:8000")
client = OpenAI(base_url=f"{url}/v1", api_key=os.environ.get("NIBBLE_API_KEY", "none"))
model = client.models.list().data[0].id

for chunk in client.chat.completions.create(
    model=model,
    messages=[{"role": "user", "content": "What is the capital of France?"}],
    max_completion_tokens=16,
    temperature=0,
    stream=True,
):
    print(chunk.choices[0].delta.content or "", end="", flush=True)
print()


class Review(BaseModel):
    sentiment: Literal["positive", "negative"]


reply = client.chat.completions.parse(
    model=model,
    messages=[{"role": "user", "content": "Classify this review: a wonderful film."}],
    response_format=Review,
    temperature=0,
)
print(reply.choices[0].message.parsed)
