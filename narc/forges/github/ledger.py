"""Works out a scale set's demand from GitHub's statistics and events, either of which can be wrong."""

import math
from dataclasses import replace

from narc.core.model import Job, Registration
from narc.forges.github.replies import Event, Statistics, seconds

_REASSIGNED_AFTER = 300  # GitHub takes back a job that no runner has started by then
_REMEMBER = 600


class Ledger:
    def __init__(self) -> None:
        self.statistics = Statistics()
        self.jobs: dict[str, Job] = {}  # by runner name
        self._assigned: dict[str, float] = {}  # jobs that wait, with when narc heard of them
        # Jobs that no longer wait, with when narc heard so, and up to when an assignment of theirs is old news.
        self._closed: dict[str, tuple[float, float]] = {}

    @property
    def running(self) -> int:
        # A listing or a refusal can show that a job has started before the statistics do.
        return max(self.statistics.total_running_jobs, sum(not job.over for job in self.jobs.values()))

    @property
    def waiting(self) -> int:
        # Events count too, because the statistics have been seen to say 0 beside a JobAssigned.
        unnamed = sum(not job.over and not job.id for job in self.jobs.values())
        return max(0, self.statistics.total_assigned_jobs - self.running, len(self._assigned) - unnamed)

    def record(self, event: Event, now: float) -> None:
        assigned = seconds(event.scale_set_assign_time) or 0
        if event.message_type == "JobAssigned":
            if event.key not in self._closed or assigned > self._closed[event.key][1]:
                self._assigned[event.key] = now
        elif event.message_type in ("JobStarted", "JobCompleted"):
            self._assigned.pop(event.key, None)
            # GitHub cancels a job that no runner has taken, and then assigns it again.
            self._closed[event.key] = now, math.inf if event.runner_name else assigned
            known = self.jobs.get(event.runner_name)
            if event.runner_name and not (known and known.over and known.id == event.key):
                self.jobs[event.runner_name] = Job(
                    id=event.key,
                    name=f"{event.owner_name}/{event.repository_name}: {event.job_display_name}",
                    queued=seconds(event.queue_time) or seconds(event.scale_set_assign_time),
                    over=event.message_type == "JobCompleted",
                )

    def count(self, statistics: Statistics | None) -> None:
        self.statistics = statistics or self.statistics
        # Statistics that count any job are not stuck at 0, so they outrank earlier events, which get lost.
        if statistics and statistics.total_assigned_jobs:
            self._assigned.clear()

    def after_a_quiet_poll(self) -> None:
        """A job that idle runners have left alone all that time has gone, and the event that said so was lost."""
        if self.statistics.total_idle_runners:
            self._assigned.clear()

    def has_job(self, runner: str) -> None:
        self.jobs.setdefault(runner, Job())

    def refused_for(self, runner: str) -> None:
        """A refusal to delete a runner is the last word on whether it has a job."""
        self.jobs[runner] = replace(self.jobs.get(runner, Job()), over=False)

    def job_is_over(self, runner: str) -> None:
        if job := self.jobs.get(runner):
            self.jobs[runner] = replace(job, over=True)

    def reconcile(self, registrations: dict[str, Registration], now: float) -> None:
        """Follow a listing: GitHub deregisters a runner when its job ends."""
        for name, job in list(self.jobs.items()):
            if name not in registrations:
                if job.over:
                    del self.jobs[name]
                else:
                    self.job_is_over(name)
        self._assigned = {key: at for key, at in self._assigned.items() if now - at < _REASSIGNED_AFTER}
        self._closed = {key: times for key, times in self._closed.items() if now - times[0] < _REMEMBER}
