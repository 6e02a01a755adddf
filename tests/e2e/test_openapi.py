"""/openapi.json is valid, lists the routes that there are, and describes what they really give."""

import json
import re

import pytest
from harness import MODEL_NAME, REPOSITORY, events_of
from jsonschema import Draft202012Validator
from openapi_spec_validator import validate
from scripted import ScriptedServer, hermes_call
from tuning import conversations, serve_tuner, start_endless_job, start_job, wait_for_status

SOURCE = json.loads((REPOSITORY / "server/http/assets/openapi.json").read_text())
OPERATIONS = {
    (method, path): operation
    for path, item in SOURCE["paths"].items()
    for method, operation in item.items()
}
TUNING = {route for route, operation in OPERATIONS.items() if "tags" in operation}
# These need a flag and an adapter, which test_adapters.py has.
ADAPTERS = {("post", "/v1/load_lora_adapter"), ("post", "/v1/unload_lora_adapter")}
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
        for (method, path), operation in OPERATIONS.items()
    }


@pytest.mark.parametrize(("method", "path"), sorted(OPERATIONS.keys() - TUNING - ADAPTERS))
def test_a_route_answers_its_example_as_described(server, method, path):
    operation = OPERATIONS[method, path]
    url = path.format(model=MODEL_NAME, file="main.js")
    body = None
    if method == "post":
        content = operation["requestBody"]["content"][JSON]
        body = content["example"]
        check(body, content["schema"])
    check_reply(server.request(url, body), operation)
    if "text/event-stream" in operation["responses"]["200"]["content"]:
        check_reply(server.request(url, body | {"stream": True}), operation)

    refusal = server.request(url, method="PUT")
    assert (refusal.status, refusal.headers["Allow"]) == (
        405,
        ", ".join(SOURCE["paths"][path]).upper(),
    )
    error = SOURCE["components"]["responses"][
        operation["responses"]["default"]["$ref"].split("/")[-1]
    ]
    check(json.loads(refusal.text), error["content"][JSON]["schema"])


def test_the_routes_of_fine_tuning_answer_as_described(tmp_path):
    asked = set()

    def call(method, path, body=None, headers=None, **names):
        response = tuner.request(path.format(**names), body, headers, method.upper())
        check_reply(response, OPERATIONS[method, path])
        asked.add((method, path))
        return json.loads(response.text)

    form = b"".join(
        b"--x\r\nContent-Disposition: form-data; name=%b\r\n\r\n%b\r\n" % part
        for part in [(b"purpose", b"fine-tune"), (b"file; filename=a", conversations(1))]
    )
    form_type = {"Content-Type": "multipart/form-data; boundary=x"}
    jobs = "/v1/fine_tuning/jobs"
    with serve_tuner(tmp_path) as tuner:
        client = tuner.client()
        file = call("post", "/v1/files", form + b"--x--", form_type)["id"]
        endless = start_endless_job(client)
        for action in ("pause", "resume", "cancel"):
            call("post", jobs + "/{job_id}/" + action, job_id=endless.id)
        wait_for_status(client, start_job(client, b"Broken"), "failed")

        content = OPERATIONS["post", jobs]["requestBody"]["content"][JSON]
        check(content["example"], content["schema"])
        body = content["example"] | {"training_file": file, "validation_file": file}
        job = client.fine_tuning.jobs.retrieve(call("post", jobs, body)["id"])
        job = wait_for_status(client, job, "succeeded")
        # Sorted so that nothing is deleted before it has been read.
        for method, path in sorted(TUNING - asked, reverse=True):
            call(method, path, file_id=file, job_id=job.id, model=job.fine_tuned_model)


def test_reasoning_and_calls_are_as_described(tmp_path):
    tools = {
        "/v1/chat/completions": {"type": "function", "function": {"name": "time"}},
        "/v1/responses": {"type": "function", "name": "time"},
        "/v1/messages": {"name": "time", "input_schema": {"type": "object"}},
    }
    with ScriptedServer(tmp_path) as scripted:
        scripted.say("<think>Hm</think>So" + hermes_call("time"))
        for path, tool in tools.items():
            operation = OPERATIONS["post", path]
            content = operation["requestBody"]["content"][JSON]
            body = content["example"] | {"tools": [tool], "max_tokens": 99, "max_output_tokens": 99}
            check(body, content["schema"])
            for stream in (False, True):
                response = scripted.request(path, body | {"stream": stream})
                assert '"name":"time"' in response.text
                check_reply(response, operation)
