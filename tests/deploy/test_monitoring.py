"""The alerts, the dashboard and the autoscaler's queries, in a Prometheus that scrapes a server."""

import json
import math
import re
import urllib.parse
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml
from chart import NAMESPACE, RELEASE, render
from harness import Server, wait_until
from programs import DEPLOY, SMALL_SERVER, Daemon, fetch, free_ports, run

CONFIG = DEPLOY / "prometheus/prometheus.yml"
ALERTS = DEPLOY / "prometheus/alerts.yml"
RULE_TESTS = Path(__file__).with_name("alerts_test.yml")
RULES = [rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]]
DASHBOARD = json.loads((DEPLOY / "grafana/dashboards/nibble.json").read_text())
PANELS = [panel for panel in DASHBOARD["panels"] if panel["type"] != "row"]
SELECTOR = re.compile(r"[\w:]+\{[^}]*\}")


@dataclass
class Prometheus:
    address: str
    time: float | None = None  # At which queries are evaluated. None is now.

    def evaluate(self, query):
        fields = {"query": query} | ({"time": self.time} if self.time else {})
        response = fetch(self.address, "/api/v1/query?" + urllib.parse.urlencode(fields))
        assert response.status == 200, response.text
        return json.loads(response.text)["data"]["result"]

    def values_of(self, query):
        return [float(series["value"][1]) for series in self.evaluate(query)]


def config_for(server):
    """Ours, with the server's address in place of discovery, and with the operator's labels."""
    config = yaml.safe_load(CONFIG.read_text())
    (job,) = config["scrape_configs"]
    del job["dns_sd_configs"]
    labels = {"namespace": NAMESPACE, "service": RELEASE}
    job["static_configs"] = [{"targets": [server.http_address], "labels": labels}]
    job["scrape_interval"] = "500ms"
    return json.dumps(config | {"rule_files": [str(ALERTS)]})


@pytest.fixture(scope="module")
def prometheus(model_dir, tmp_path_factory):
    """One that has seen a server before and after some requests. It is asked about the moment of
    that scrape, since a later one may time out on a busy machine and leave every series stale."""
    folder = tmp_path_factory.mktemp("prometheus")
    address = f"127.0.0.1:{free_ports(1)[0]}"
    flags = (
        f"--config.file={folder}/config.yml",
        f"--storage.tsdb.path={folder}/series",
        f"--web.listen-address={address}",
        "--scrape.discovery-reload-interval=100ms",
    )
    tuning = ("--enable-fine-tuning", f"--state-dir={folder}/state")
    with Server(model_dir, *tuning, env=SMALL_SERVER) as server:
        (folder / "config.yml").write_text(config_for(server))
        with Daemon("prometheus", *flags) as daemon:
            daemon.wait_for_log("Server is ready")
            present = Prometheus(address)
            wait_until(lambda: present.values_of("up") == [1], "the server is scraped")
            # One token over and over is guessed, and the second prompt is cached.
            request = {"prompt": "a b c " * 8, "max_tokens": 32, "logit_bias": {"81": 100}}
            for _ in range(2):
                server.post("/v1/completions", **request)
            counted = "vllm:request_generation_tokens_count"
            scraped_at = f"timestamp({counted}) and {counted} == 2"
            (moment,) = wait_until(lambda: present.values_of(scraped_at), "they are scraped")
            yield Prometheus(address, moment)


def test_promtool_accepts_the_configuration_and_its_rules():
    assert f"{len(RULES)} rules found" in run("promtool", "check", "config", CONFIG)


def test_each_alert_fires_when_it_should():
    run("promtool", "test", "rules", RULE_TESTS)
    groups = yaml.safe_load(RULE_TESTS.read_text())["tests"]
    cases = [case for group in groups for case in group["alert_rule_test"]]
    fired = {case["alertname"] for case in cases if "exp_alerts" in case}
    assert fired == {rule["alert"] for rule in RULES}


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule["alert"])
def test_an_alert_reads_real_series_and_is_quiet_on_a_sound_server(prometheus, rule):
    selectors = SELECTOR.findall(rule["expr"])
    assert selectors
    for selector in selectors:
        assert prometheus.evaluate(selector), selector
    if rule["alert"] != "NibbleFirstTokenIsSlow":  # That would time this machine.
        assert prometheus.evaluate(rule["expr"]) == []


@pytest.mark.parametrize("panel", PANELS, ids=lambda panel: panel["title"])
def test_a_panel_has_numbers_and_the_labels_of_its_legend(prometheus, panel):
    for target in panel["targets"]:
        query = target["expr"].replace("$model", ".*").replace("$__rate_interval", "5m")
        results = prometheus.evaluate(query)
        assert results, query
        for series in results:
            assert math.isfinite(float(series["value"][1])), query
            assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= series["metric"].keys()


def test_the_autoscaler_gets_one_number_from_each_query(prometheus):
    scaler = render({"autoscaling": {"enabled": True, "prometheusUrl": "x"}})["ScaledObject"]
    queries = [trigger["metadata"]["query"] for trigger in scaler["spec"]["triggers"]]
    assert [len(prometheus.values_of(query)) for query in queries] == [1, 1]
