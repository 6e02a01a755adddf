"""The Helm chart: what it renders, what it refuses, and that the server takes its settings."""

import contextlib
import http.client
import ssl
import tomllib

import kubernetes_validate
import pytest
from chart import helm, render
from harness import BINARY
from programs import SMALL_SERVER, Daemon, free_ports, run

FLEET = {
    "gpu": True,
    "resources": {"limits": {"memory": "32Gi"}},
    "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
    "env": [{"name": "HF_HUB_OFFLINE", "value": "1"}],
    "podLabels": {"team": "search"},
    "models": {"existingClaim": "models"},
    "serviceMonitor": {"enabled": True, "labels": {"release": "monitoring"}},
    "autoscaling": {"enabled": True, "prometheusUrl": "http://prometheus:9090"},
}
TUNER = {
    "fineTuning": {"enabled": True, "storageClassName": "fast"},
    "keys": {"secretName": "keys", "admin": "admin-keys", "hub": "token"},
    "tls": {"secretName": "certificate"},
    "serviceMonitor": {"enabled": True, "tlsConfig": {"serverName": "localhost"}},
    "settings": {"max-queued-requests": 2000000, "served-model-name": ['a "b"', "<c>"]},
}


def pod_of(objects):
    return objects["Deployment"]["spec"]["template"]["spec"]


def settings_of(objects):
    return tomllib.loads(objects["ConfigMap"]["data"]["nibble.toml"])


@pytest.mark.parametrize("values", [{}, FLEET, TUNER], ids=["default", "fleet", "tuner"])
def test_the_objects_are_valid(values):
    lint = helm("lint", "--strict", values=values)
    assert lint.returncode == 0, lint.stdout
    objects = render(values)
    for kind in objects.keys() - {"ServiceMonitor", "ScaledObject"}:
        kubernetes_validate.validate(objects[kind], "1.34", strict=True)

    pod, settings = pod_of(objects), settings_of(objects)
    labels = objects["Deployment"]["spec"]["template"]["metadata"]["labels"]
    assert objects["Service"]["spec"]["selector"].items() <= labels.items()
    mounts = {mount["name"] for mount in pod["containers"][0]["volumeMounts"]}
    assert mounts == {volume["name"] for volume in pod["volumes"]}
    assert pod["enableServiceLinks"] is False
    drain_seconds = settings["shutdown-delay"] + settings["shutdown-timeout"]
    assert pod["terminationGracePeriodSeconds"] > drain_seconds


def test_a_fleet_takes_gpus_and_leaves_its_size_to_the_autoscaler():
    objects = render(FLEET)
    limits = pod_of(objects)["containers"][0]["resources"]["limits"]
    assert limits == {"memory": "32Gi", "nvidia.com/gpu": 1}
    assert settings_of(objects)["device"] == "cuda"
    assert "replicas" not in objects["Deployment"]["spec"]
    assert objects["ScaledObject"]["spec"]["scaleTargetRef"]["name"] == "nibble"
    watched = objects["ServiceMonitor"]["spec"]["selector"]["matchLabels"]
    assert watched.items() <= objects["Service"]["metadata"]["labels"].items()


def test_two_tuners_never_share_the_volume():
    objects = render(TUNER)
    assert objects["Deployment"]["spec"]["replicas"] == 1
    assert objects["Deployment"]["spec"]["strategy"] == {"type": "Recreate"}
    claim = {"claimName": objects["PersistentVolumeClaim"]["metadata"]["name"]}
    assert {"name": "state", "persistentVolumeClaim": claim} in pod_of(objects)["volumes"]


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        ({"image": {}}, "image.repository"),
        ({"keys": {"secret": "keys"}}, "secret"),
        ({"settings": {"api_key": "x"}}, "keys.secretName"),
        ({"settings": {"port": 1}}, "settings.port"),
        ({"autoscaling": {"enabled": True}}, "prometheusUrl"),
        (TUNER | {"replicas": 2}, "one replica"),
        (TUNER | FLEET | {"serviceMonitor": {}}, "one replica"),
    ],
)
def test_wrong_values_are_refused(values, reason):
    result = helm("template", "nibble", values=values)
    assert result.returncode != 0
    assert reason in result.stderr


def lay_out_secrets(pod, root):
    """Writes the files that the pod's Secrets would give it. A key is its entry's name."""
    mounts = {mount["name"]: mount["mountPath"] for mount in pod["containers"][0]["volumeMounts"]}
    keys, tls = root / mounts["keys"][1:], root / mounts["tls"][1:]
    keys.mkdir(parents=True)
    tls.mkdir(parents=True)
    (volume,) = [volume for volume in pod["volumes"] if volume["name"] == "keys"]
    for item in volume["secret"]["items"]:
        (keys / item["path"]).write_text(item["key"])
    subject = ("-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1")
    key = ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-noenc", "-keyout", "tls.key")
    run("openssl", "req", "-x509", *subject, *key, "-out", "tls.crt", cwd=tls)
    return tls / "tls.crt"


def test_the_server_runs_with_the_rendered_settings(model_dir, tmp_path):
    objects = render(TUNER | {"model": str(model_dir)})
    pod = pod_of(objects)
    trust = ssl.create_default_context(cafile=lay_out_secrets(pod, tmp_path))
    config = tmp_path / "nibble.toml"
    text = objects["ConfigMap"]["data"]["nibble.toml"]
    config.write_text(text.replace('"/secrets/', f'"{tmp_path}/secrets/'))
    (port,) = free_ports(1)

    def status(path, key=""):
        connection = http.client.HTTPSConnection("127.0.0.1", port, context=trust)
        with contextlib.closing(connection):
            connection.request("GET", path, headers={"x-api-key": key} if key else {})
            return connection.getresponse().status

    flags = ("--config", config, "--host=127.0.0.1", f"--port={port}", "--grpc-port=0")
    env = SMALL_SERVER | {"XDG_STATE_HOME": str(tmp_path)}
    with Daemon(BINARY, "serve", *flags, env=env) as server:
        server.wait_for_log("ready in")
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            request = pod["containers"][0][probe]["httpGet"]
            assert (request["scheme"], status(request["path"])) == ("HTTPS", 200)
        keys = ("", "api-keys", "admin-keys")
        assert [status("/v1/models", key) for key in keys] == [401, 200, 200]
        assert [status("/v1/fine_tuning/jobs", key) for key in keys] == [401, 403, 200]
