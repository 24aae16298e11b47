import json
import re
import subprocess
from pathlib import Path

import pytest

from lab import github as github_lab
from lab import service
from lab.plain import register_light
from lab.process import wait_for
from lab.prometheus import scraping
from lab.service import scale_set, target
from narc.shipped import shipped

pytestmark = pytest.mark.root  # the lab installs Prometheus from Debian

DASHBOARD = json.loads(shipped("dashboards/narc.json").read_text())
QUERIES = [query["expr"] for panel in DASHBOARD["panels"] for query in panel.get("targets", [])]


def fill(query, target=".*", scaleset=".*"):
    """As Grafana fills in its variables."""
    return query.replace("$target", target).replace("$scaleset", scaleset).replace("$__rate_interval", "10m")


def test_every_query_returns_data_from_a_real_prometheus(nomad):
    nomad.add_client()
    sets = scale_set("linux", register_light(nomad), max=1), scale_set("other", "light")
    with (
        github_lab.served() as github,
        service.running(nomad, table := target(github, "acme", *sets)) as narc,
        scraping({"static_configs": [{"targets": [narc.listen]}]}) as prometheus,
    ):
        github.queue("acme", "linux")
        github.queue("acme", "linux", "sleep 600")
        one = re.escape(table["url"]).replace("\\", "\\\\"), "linux"
        for query in QUERIES:
            for filled in fill(query), fill(query, *one):
                wait_for(lambda filled=filled: prometheus.values(filled), filled)
            if "$scaleset" in query:
                assert not prometheus.values(fill(query, scaleset="absent"))

        for variable, expected in zip(
            DASHBOARD["templating"]["list"][1:], [[table["url"]], ["linux", "other"]], strict=True
        ):
            series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
            assert prometheus.get(f"label/{label}/values", **{"match[]": fill(series, *one)}) == expected

        rules = prometheus.get("rules")["groups"][0]["rules"]
        alerted_on = {name for rule in rules for name in re.findall(r"narc_\w+", rule["query"])}
        assert alerted_on and alerted_on <= set(prometheus.get("label/__name__/values"))


def test_promtool_sees_each_alert_fire_and_stay_quiet():
    cases = Path(__file__).with_name("alerts_test.yml")
    done = subprocess.run(["promtool", "test", "rules", cases], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    alerts = re.findall(r"alert: (\w+)", shipped("dashboards/alerts.yml").read_text())
    assert set(alerts) == set(re.findall(r'alertname="(\w+)", alertstate', cases.read_text()))
