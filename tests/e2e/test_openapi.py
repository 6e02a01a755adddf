"""/openapi.json is valid, lists the routes that there are, and describes what they really give."""

import json
import re

import pytest
from harness import MODEL_NAME, REPOSITORY, events_of
from jsonschema import Draft202012Validator
from openapi_spec_validator import validate
from scripted import ScriptedServer, hermes_call

SOURCE = json.loads((REPOSITORY / "server/http/assets/openapi.json").read_text())
OPERATIONS = {path: next(iter(item.items())) for path, item in SOURCE["paths"].items()}
JSON = "application/json"


def check(value, schema):
    Draft202012Validator(schema | {"components": SOURCE["components"]}).validate(value)


def check_reply(response, operation):
    described = operation["responses"]["200"]["content"]
    assert response.status == 200, response.text
    media = response.headers.get_content_type()
    schema = (described.get(media) or described["*/*"])["schema"]
    if media == "text/event-stream":
        values = events_of(response.text)
    else:
        values = [json.loads(response.text) if media == JSON else response.text]
    assert values
    for value in values:
        check(value, schema)


def test_the_description_is_valid(server):
    served = json.loads(server.request("/openapi.json").text)
    validate(served)
    assert re.fullmatch(r"\d+\.\d+\.\d+", served["info"]["version"])
    assert served | {"info": SOURCE["info"]} == SOURCE


def test_it_lists_the_route_table():
    table = (REPOSITORY / "server/http/routes.cc").read_text()
    routes = re.findall(r'\{"([A-Z]+)", "(/[^"]*)",([^}]*)\}', table)
    assert {(method.lower(), path, "kOpen" in rest) for method, path, rest in routes} == {
        (method, path, operation.get("security") == [])
        for path, (method, operation) in OPERATIONS.items()
    }


@pytest.mark.parametrize("path", OPERATIONS)
def test_a_route_answers_its_example_as_described(server, path):
    method, operation = OPERATIONS[path]
    url = path.format(model=MODEL_NAME, file="main.js")
    body = None
    if method == "post":
        content = operation["requestBody"]["content"][JSON]
        body = content["example"]
        check(body, content["schema"])
    check_reply(server.request(url, body), operation)
    if "text/event-stream" in operation["responses"]["200"]["content"]:
        check_reply(server.request(url, body | {"stream": True}), operation)

    refusal = server.request(url, method="DELETE")
    assert (refusal.status, refusal.headers["Allow"]) == (405, method.upper())
    error = SOURCE["components"]["responses"][
        operation["responses"]["default"]["$ref"].split("/")[-1]
    ]
    check(json.loads(refusal.text), error["content"][JSON]["schema"])


def test_reasoning_and_calls_are_as_described(tmp_path):
    tools = {
        "/v1/chat/completions": {"type": "function", "function": {"name": "time"}},
        "/v1/responses": {"type": "function", "name": "time"},
        "/v1/messages": {"name": "time", "input_schema": {"type": "object"}},
    }
    with ScriptedServer(tmp_path) as scripted:
        scripted.say("<think>Hm</think>So" + hermes_call("time"))
        for path, tool in tools.items():
            _, operation = OPERATIONS[path]
            content = operation["requestBody"]["content"][JSON]
            body = content["example"] | {"tools": [tool], "max_tokens": 99, "max_output_tokens": 99}
            check(body, content["schema"])
            for stream in (False, True):
                response = scripted.request(path, body | {"stream": stream})
                assert '"name":"time"' in response.text
                check_reply(response, operation)
