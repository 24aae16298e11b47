"""Tells each step of a runner's life, once, to the log and the metrics."""

from typing import Any

import structlog

from narc.core.model import Reason, State
from narc.core.runners import Runner
from narc.service.metrics import Metrics

_MISHAPS = {
    Reason.DIED,
    Reason.FAILED_TO_START,
    Reason.OOM_KILLED,
    Reason.NODE_LOST,
    Reason.START_TIMEOUT,
    Reason.MAX_DURATION,
    Reason.STALLED,
}


class Journal:
    def __init__(self, metrics: Metrics, target: str, scale_set: str) -> None:
        self.log = structlog.get_logger().bind(target=target, scaleset=scale_set)
        self._metrics, self._labels = metrics, (target, scale_set)
        metrics.open(target, scale_set)

    def close(self) -> None:
        self._metrics.close(*self._labels)

    def launched(self, runner: str, child: str) -> None:
        self._metrics.launches.labels(*self._labels).inc()
        self.log.info("runner launched", runner=runner, child=child)

    def launch_failed(self, runner: str, error: Exception) -> None:
        self._metrics.dispatch_failures.labels(*self._labels).inc()
        self.log.warning("launch failed", runner=runner, error=str(error))

    def moved(self, before: Runner | None, runner: Runner, now: float) -> None:
        if runner.state is not (before.state if before else State.PENDING):
            self.log.info(f"runner {runner.state}", **_facts(runner))
        if not before or not runner.child:
            return
        age = max(0, now - runner.child.dispatched)
        if runner.was_online and not before.was_online and not runner.adopted:
            self._metrics.dispatch_to_online.labels(*self._labels).observe(age)
        # An adopted runner's job may have started long ago, unless the runner was seen to be idle first.
        if runner.job and not before.job and (before.was_online or not runner.adopted):
            self._metrics.dispatch_to_job.labels(*self._labels).observe(age)
            self._metrics.queue_to_job.labels(*self._labels).observe(max(0, now - (runner.job.queued or now)))

    def acted(self, event: str, runner: Runner, reason: Reason) -> None:
        self.log.info(event, reason=reason, **_facts(runner))

    def ended(self, runner: Runner, reason: Reason) -> None:
        assert runner.child
        self._metrics.endings.labels(*self._labels, reason).inc()
        outcome = runner.child.outcome
        tell = self.log.warning if reason in _MISHAPS else self.log.info
        tell("runner ended", reason=reason, exit_code=outcome.code, detail=outcome.detail, **_facts(runner))

    def swept(self, runner: str) -> None:
        self._metrics.orphans.labels(*self._labels).inc()
        self.log.info("orphan swept", runner=runner)


def _facts(runner: Runner) -> dict[str, Any]:
    child, job = runner.child, runner.job
    facts = {
        "runner": runner.name,
        "allocation": child and child.allocation,
        "node": child and child.node,
        "job": job and job.name,
        "job_id": job and job.id,
    }
    return {name: value for name, value in facts.items() if value}
