"""The part of Gitea that the service calls, for the org "acme", and Gitea's runner."""

import asyncio
import itertools
import json
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lab.light_runner import act_out
from lab.wire import Faults, Request, Response, Route, Router, reply

URL = "https://gitea.test"
_ACTIONS = "/api/v1/orgs/acme/actions"
_RUNNER = "/api/actions/runner.v1.RunnerService"


@dataclass(eq=False)
class Job:
    id: int
    labels: Sequence[str]
    script: str
    state: str = "queued"
    runner: str | None = None
    result: str | None = None
    lost: bool = False
    phantom: bool = False  # listed as queued, but never handed out
    started_at: float = 0


@dataclass(eq=False)
class Runner:
    id: int
    name: str
    labels: Sequence[str]
    token: str
    seen: float = 0
    disabled: bool = False
    stuck: bool = False  # it lost a race for a job, and no longer looks for one
    job: Job | None = None


class MemoryGitea:
    def __init__(self, version: str = "1.25.5") -> None:
        self.version = version
        self.zombie_timeout = 600.0
        self.jobs: list[Job] = []
        self.registered: dict[int, Runner] = {}
        self.rows_listed = 0
        self._ids = itertools.count(1)
        routes: dict[str, Route] = {
            "GET /api/v1/version": lambda request: reply({"version": self.version}),
            "GET /api/v1/user": lambda request: reply({"login": "lab"}),
            f"GET {_ACTIONS}/jobs": self._list_jobs,
            f"GET {_ACTIONS}/runners": self._list_runners,
            f"POST {_ACTIONS}/runners/registration-token": lambda request: reply({"token": "registration-secret"}),
            **{rf"{method} {_ACTIONS}/runners/(\d+)": self._one_runner for method in ("GET", "PATCH", "DELETE")},
            f"POST {_RUNNER}/Register": self._register,
            f"POST {_RUNNER}/Declare": self._declare,
        }
        self.faults = Faults(Router(routes))

    def queue(self, labels: str | Sequence[str], script: str = "true") -> Job:
        self.jobs.append(Job(len(self.jobs) + 1, [labels] if isinstance(labels, str) else labels, script))
        return self.jobs[-1]

    def add_runner(self, name: str, labels: Sequence[str]) -> Runner:
        runner = Runner(next(self._ids), name, labels, f"{random.getrandbits(160):040x}")
        self.registered[runner.id] = runner
        return runner

    def cancel(self, job: Job) -> None:
        self._end(job, "canceled")

    def fetch(self, runner: Runner) -> Job | None:
        runner.seen = time.time()
        if runner.id not in self.registered or runner.job or runner.disabled or runner.stuck:
            return None
        for job in self.jobs:
            if job.state == "queued" and not job.phantom and set(job.labels) <= set(runner.labels):
                runner.job, job.state, job.runner, job.started_at = job, "in_progress", runner.name, time.time()
                return job
        return None

    async def run(self, runner_file: str) -> int:
        """Be the runner. Like the real one it polls on after being deleted, and does not notice a cancellation."""
        file = json.loads(runner_file)
        if not (runner := self.registered.get(file["id"])):
            return 1
        runner.labels, runner.seen = [label.removesuffix(":host") for label in file["labels"]], time.time()
        await asyncio.sleep(0.06)
        while not (job := self.fetch(runner)):
            await asyncio.sleep(2)
        seconds, succeeds = act_out(job.script)
        try:
            await asyncio.sleep(seconds)
            if runner.id in self.registered:
                self._end(job, "succeeded" if succeeds else "failed")
            return 0
        finally:
            asyncio.get_running_loop().call_later(self.zombie_timeout, self._end, job, "failed", True)

    def _end(self, job: Job, result: str, lost: bool = False) -> None:
        if not job.result:
            job.state, job.result, job.lost = "completed", result, lost
            self.registered = {id: runner for id, runner in self.registered.items() if runner.job is not job}

    def _page(self, request: Request, rows: Sequence[Any]) -> Sequence[Any]:
        query = request.url.query
        if "page" in query or not self.version.startswith("1.25"):
            limit, number = min(50, int(query.get("limit", 30))), int(query.get("page", 1))
            rows = rows[(number - 1) * limit : number * limit]
        self.rows_listed += len(rows)
        return rows

    def _list_jobs(self, request: Request) -> Response:
        status = request.url.query["status"]
        jobs = [job for job in self.jobs if job.state == status]
        return reply({"total_count": len(jobs), "jobs": [_job(job) for job in self._page(request, jobs)]})

    def _list_runners(self, request: Request) -> Response:
        runners = sorted(self.registered.values(), key=lambda runner: -runner.seen)
        return reply({"total_count": len(runners), "runners": [_runner(each) for each in self._page(request, runners)]})

    def _one_runner(self, request: Request, id: str) -> Response:
        if not (runner := self.registered.get(int(id))):
            return reply({"message": "Runner not found"}, 404)
        if request.method == "PATCH":
            if self.version.startswith("1.25"):
                return Response(405)
            runner.disabled = request.json()["disabled"]
        if request.method == "DELETE":
            del self.registered[runner.id]  # whether or not it has a job
            return Response(204)
        return reply(_runner(runner))

    def _register(self, request: Request) -> Response:
        runner = self.add_runner(request.json()["name"], request.json()["labels"])
        return reply({"runner": {"id": str(runner.id), "uuid": f"uuid-{runner.id}", "token": runner.token}})

    def _declare(self, request: Request) -> Response:
        for runner in self.registered.values():
            if runner.token == request.headers["x-runner-token"]:
                runner.labels, runner.seen = request.json()["labels"], time.time()
                return reply({})
        return reply({"message": "rpc error: code = Unauthenticated desc = unregistered runner"}, 500)


def _job(job: Job) -> dict[str, Any]:
    return {
        "id": job.id,
        "name": "test",
        "labels": job.labels,
        "url": f"{URL}/api/v1/repos/acme/app/actions/jobs/{job.id}",
    } | ({"runner_name": job.runner} if job.runner else {})


def _runner(runner: Runner) -> dict[str, Any]:
    return {
        "id": runner.id,
        "name": runner.name,
        "status": "online" if time.time() - runner.seen < 60 else "offline",
        "labels": [{"name": label} for label in runner.labels],
    } | ({"disabled": True} if runner.disabled else {})
