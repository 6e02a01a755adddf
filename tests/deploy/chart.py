"""Runs helm on the chart, without a cluster."""

import json

import yaml
from programs import DEPLOY, attempt

RELEASE, NAMESPACE = "nibble", "serving"


def helm(*arguments, values):
    text = json.dumps({"image": {"repository": "example.org/nibble"}} | values)
    command = ("helm", *arguments, DEPLOY / "helm/nibble", "--values=/dev/stdin")
    return attempt(*command, input=text, env={"KUBECONFIG": "/dev/null"})


def render(values):
    """The chart's objects, by kind."""
    result = helm("template", RELEASE, f"--namespace={NAMESPACE}", values=values)
    assert result.returncode == 0, result.stderr
    return {item["kind"]: item for item in yaml.safe_load_all(result.stdout) if item}
