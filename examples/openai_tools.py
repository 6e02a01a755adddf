"""A tool call and its result, over the Responses API (pip install openai)."""

import json
import os
from typing import Any

from openai import OpenAI
from openai.types.responses import FunctionToolParam

url = os.environ.get("NIBBLE_URL", "http://127.0.0.1:8000")
client = OpenAI(base_url=f"{url}/v1", api_key=os.environ.get("NIBBLE_API_KEY", "none"))
model = client.models.list().data[0].id

WEATHER = {"Oslo": "snow", "Cairo": "sun"}
tool: FunctionToolParam = {
    "type": "function",
    "name": "weather",
    "description": "The weather in a city.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"enum": list(WEATHER)}},
        "required": ["city"],
    },
    "strict": True,
}

# The server stores nothing, so each request carries the whole conversation.
history: list[Any] = [{"role": "user", "content": "What is the weather in Oslo?"}]
response = client.responses.create(
    model=model,
    input=history,
    tools=[tool],
    tool_choice={"type": "function", "name": "weather"},  # A larger model can be left to choose.
    temperature=0,
)
history += response.output
for item in response.output:
    if item.type == "function_call":
        result = WEATHER[json.loads(item.arguments)["city"]]
        print(f"{item.name}({item.arguments}) = {result}")
        history.append({"type": "function_call_output", "call_id": item.call_id, "output": result})

answer = client.responses.create(
    model=model, input=history, tools=[tool], tool_choice="none", max_output_tokens=16
)
print(answer.output_text)
