"""The compose files, as Docker Compose reads them. No engine is needed, and none is asked."""

import json
import shutil
from pathlib import Path

import pytest
from harness import BINARY, MODEL_NAME, Server
from programs import DEPLOY, SMALL_SERVER, run


@pytest.fixture
def deploy(tmp_path):
    """A copy, without the .env that a developer may have."""
    return shutil.copytree(DEPLOY, tmp_path / "deploy", ignore=shutil.ignore_patterns(".env"))


def services_of(deploy, *overrides):
    files = ["--file=compose.yaml", *(f"--file=compose.{name}.yaml" for name in overrides)]
    text = run("docker-compose", *files, "--profile=load", "config", "--format=json", cwd=deploy)
    return json.loads(text)["services"]


@pytest.mark.parametrize("overrides", [(), ("gpu",), ("replicas",), ("gpu", "replicas")], ids=str)
def test_every_combination_is_whole(deploy, overrides):
    services = services_of(deploy, *overrides)
    nibble = services["nibble"]
    assert Path(nibble["build"]["context"], nibble["build"]["dockerfile"]).is_file()
    assert services["load"]["image"] == nibble["image"]
    assert ("devices" in str(nibble.get("deploy"))) == ("gpu" in overrides)
    mounts = [mount for service in services.values() for mount in service.get("volumes", [])]
    assert all(Path(mount["source"]).exists() for mount in mounts if mount["type"] == "bind")

    ports = {
        port["published"]: (name, port["host_ip"])
        for name, service in services.items()
        for port in service.get("ports", [])
    }
    front = "haproxy" if "replicas" in overrides else "nibble"
    assert ports["8000"] == ports["50051"] == (front, "127.0.0.1")
    assert {address for _, address in ports.values()} == {"127.0.0.1"}
    assert "ports" not in nibble or front == "nibble"
    assert f"--url=http://{front}:8000" in services["load"]["entrypoint"]


def test_the_load_test_runs_against_a_server_set_up_by_the_env_file(deploy, model_dir):
    (deploy / ".env").write_text(
        f"NIBBLE_MODEL={model_dir}\nNIBBLE_API_KEY=one,two\nNIBBLE_SERVED_MODEL_NAME={MODEL_NAME}\n"
    )
    services = services_of(deploy)
    nibble, load = services["nibble"], services["load"]
    with Server(env=nibble["environment"] | SMALL_SERVER) as server:
        assert server.request("/v1/models").status == 401
        flags = dict(flag.split("=") for flag in load["entrypoint"][2:] + load["command"])
        flags |= {"--url": server.url, "--concurrency": "2", "--input-len": "8"}
        words = [f"{flag}={value}" for flag, value in flags.items()]
        run(BINARY, load["entrypoint"][1], *words, "--num-prompts=2", env=load["environment"])
        assert server.metric("generation_tokens_total", model_name=MODEL_NAME) == 2 * 64
