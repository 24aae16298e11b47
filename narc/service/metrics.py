"""Counters and histograms. No label holds a runner, job or repository name other than the target's own."""

import functools

from prometheus_client import CollectorRegistry, Counter, Histogram

from narc.core.model import Reason

SCALE_SET = ["target", "scaleset"]
_CALL = ["target", "api", "operation"]
_WAITS = (0.25, 0.5, 1, 2, 5, 10, 20, 30, 60, 120, 300, 600, 1800, 3600)
_LATENCIES = (0.005, 0.025, 0.1, 0.25, 1, 5, 15, 60)


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        counter = functools.partial(Counter, labelnames=SCALE_SET, registry=self.registry)
        wait = functools.partial(Histogram, labelnames=SCALE_SET, buckets=_WAITS, registry=self.registry)

        self.launches = counter("narc_launches", "Runners dispatched.")
        self.dispatch_failures = counter("narc_dispatch_failures", "Launches that the forge or Nomad failed.")
        self.orphans = counter("narc_orphans_swept", "Variables or registrations found without a runner and removed.")
        self.endings = counter("narc_runner_endings", "Runners reaped, by reason.", labelnames=[*SCALE_SET, "reason"])
        self.dispatch_to_online = wait("narc_dispatch_to_online_seconds", "From dispatch until the runner is online.")
        self.dispatch_to_job = wait("narc_dispatch_to_job_seconds", "From dispatch until the runner has a job.")
        self.queue_to_job = wait("narc_queue_to_job_seconds", "From a job being queued until a runner has it.")
        self._calls = counter("narc_api_calls", "Calls to Nomad and the forges.", labelnames=_CALL)
        self._errors = counter("narc_api_errors", "Calls that failed.", labelnames=_CALL)
        self._latency = wait("narc_api_seconds", "How long calls took.", labelnames=_CALL, buckets=_LATENCIES)
        self._by_scale_set: list[Counter | Histogram] = [
            self.launches,
            self.dispatch_failures,
            self.orphans,
            self.dispatch_to_online,
            self.dispatch_to_job,
            self.queue_to_job,
        ]

    def open(self, target: str, scale_set: str) -> None:
        """Start a scale set's series at 0, so that rate() sees their first step."""
        for metric in self._by_scale_set:
            metric.labels(target, scale_set)
        for reason in Reason:
            self.endings.labels(target, scale_set, reason)

    def close(self, target: str, scale_set: str) -> None:
        for metric in *self._by_scale_set, self.endings:
            metric.remove_by_labels({"target": target, "scaleset": scale_set})

    def observe_call(self, target: str, api: str, operation: str, failed: bool, seconds: float) -> None:
        self._calls.labels(target, api, operation).inc()
        self._errors.labels(target, api, operation).inc(failed)
        self._latency.labels(target, api, operation).observe(seconds)
