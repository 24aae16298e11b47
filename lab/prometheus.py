"""A real Prometheus, with the shipped alert rules."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import httpx

from lab.process import Daemon, free_port, scratch, wait_for
from narc.shipped import shipped


class Prometheus:
    def __init__(self, http: httpx.Client) -> None:
        self._http = http

    def get(self, path: str, **params: str) -> Any:
        reply = self._http.get(f"/api/v1/{path}", params=params)
        if reply.is_error:
            raise RuntimeError(f"{path} {params}: {reply.status_code} {reply.text}")
        return reply.json()["data"]

    def values(self, query: str) -> list[float]:
        """What a query gives now, less any NaN."""
        samples = (series["value"][1] for series in self.get("query", query=query)["result"])
        return [float(sample) for sample in samples if sample != "NaN"]


@contextlib.contextmanager
def scraping(discovery: Mapping[str, Any]) -> Iterator[Prometheus]:
    """`discovery` is the part of a scrape configuration that finds the targets, such as `static_configs`."""
    with scratch() as folder:
        config = {
            "global": {"scrape_interval": "250ms", "evaluation_interval": "1s"},
            "rule_files": [str(shipped("dashboards/alerts.yml"))],
            "scrape_configs": [{"job_name": "narc", **discovery}],
        }
        (folder / "prometheus.yml").write_text(json.dumps(config))
        address = f"127.0.0.1:{free_port()}"
        options = f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/data"
        daemon = Daemon(["prometheus", *options, f"--web.listen-address={address}"], folder / "log")
        with httpx.Client(base_url=f"http://{address}", trust_env=False, timeout=30) as http:
            prometheus = Prometheus(http)

            def has_scraped() -> bool:
                with contextlib.suppress(httpx.TransportError, RuntimeError):
                    return 1 in prometheus.values("up")
                return False

            try:
                wait_for(has_scraped, "Prometheus to scrape narc")
                yield prometheus
            finally:
                daemon.stop()
