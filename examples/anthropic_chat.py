"""A streamed reply with Anthropic's SDK (pip install anthropic)."""

import os

from anthropic import Anthropic

url = os.environ.get("NIBBLE_URL", "http://127.0.0.1:8000")
client = Anthropic(base_url=url, api_key=os.environ.get("NIBBLE_API_KEY", "none"))
model = client.models.list().data[0].id

with client.messages.stream(
    model=model,
    messages=[{"role": "user", "content": "What is the capital of France?"}],
    max_tokens=16,
    extra_body={"temperature": 0},
) as stream:
    for text in stream.text_stream:
        print(text, end="", flush=True)
print()
