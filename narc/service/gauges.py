"""Gauges, read from the report at each scrape."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from narc.core.model import State
from narc.service.metrics import SCALE_SET
from narc.service.report import Report, ScaleSetReport


@dataclass(frozen=True, eq=False)
class Gauges(Collector):
    report: Callable[[], Report]

    def collect(self) -> Iterator[GaugeMetricFamily]:
        report = self.report()

        def each(name: str, text: str, value: Callable[[ScaleSetReport], float]) -> GaugeMetricFamily:
            return _gauge(name, text, SCALE_SET, (((s["target"], s["name"]), value(s)) for s in report["scalesets"]))

        def split(
            name: str, text: str, by: str, values: Callable[[ScaleSetReport], Mapping[str, float]]
        ) -> GaugeMetricFamily:
            rows = (((s["target"], s["name"], k), v) for s in report["scalesets"] for k, v in values(s).items())
            return _gauge(name, text, [*SCALE_SET, by], rows)

        yield split("narc_runners", "Live runners.", "state", _runners)
        yield split("narc_jobs", "Jobs at the forge.", "state", _jobs)
        yield split(
            "narc_wait_cause", "1 for what holds up jobs.", "cause", lambda s: {s["cause"]: 1} if s["cause"] else {}
        )
        yield each("narc_target_runners", "Runners that the scale set should have.", lambda s: s["wanted"])
        yield each("narc_max_runners", "The max in force.", lambda s: s["max"])
        yield each("narc_wait_seconds", "For how long jobs have waited with none starting.", lambda s: s["waited"])
        yield each("narc_scaleset_healthy", "1 while the scale set can launch.", lambda s: not s["trouble"])
        unmatched = (((target,), len(labels)) for target, labels in report["unmatched"].items())
        yield _gauge(
            "narc_unmatched_label_sets", "Label sets of waiting jobs that no scale set takes.", ["target"], unmatched
        )
        yield GaugeMetricFamily("narc_leader", "1 on the replica that acts.", report["role"] == "leader")
        yield GaugeMetricFamily("narc_config_ok", "0 if the last reload was refused.", not report["config_error"])
        yield _gauge("narc_build_info", "The version.", ["version"], [((report["version"],), 1)])


def _runners(scale_set: ScaleSetReport) -> dict[str, float]:
    return {state: sum(runner["state"] is state for runner in scale_set["runners"]) for state in State}


def _jobs(scale_set: ScaleSetReport) -> dict[str, float]:
    return {} if scale_set["waiting"] is None else {"waiting": scale_set["waiting"], "running": scale_set["running"]}


def _gauge(name: str, text: str, labels: list[str], rows: Iterable[tuple[tuple[str, ...], float]]) -> GaugeMetricFamily:
    gauge = GaugeMetricFamily(name, text, labels=labels)
    for values, value in rows:
        gauge.add_metric(values, value)
    return gauge
