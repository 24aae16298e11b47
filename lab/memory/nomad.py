"""The part of Nomad's API that the service calls."""

import asyncio
import contextlib
import copy
import random
from collections.abc import AsyncGenerator

from lab.memory.scheduler import Json, Machine, Scheduler, is_live
from lab.memory.variables import Variables
from lab.wire import Faults, Request, Response, Route, Router, reply

_NOT_FOUND = Response(404, body=b"job not found")


class MemoryNomad(Scheduler):
    def __init__(self, machine: Machine) -> None:
        super().__init__(machine)
        self.variables = Variables()
        self.lose_events = 0.0  # the chance for each
        self.dispatched: dict[str, str] = {}  # by idempotency token
        routes: dict[str, Route] = {
            "GET /v1/event/stream": lambda request: reply({}),
            "GET /v1/jobs": self._list_jobs,
            "GET /v1/allocations": self._list_allocations,
            "GET /v1/job/(.+)/allocations": lambda request, id: reply(self.allocations.get(id, [])),
            "GET /v1/job/(.+)/evaluations": self._evaluations,
            "GET /v1/job/(.+)": lambda request, id: reply(self.jobs[id]) if id in self.jobs else _NOT_FOUND,
            "POST /v1/job/(.+)/dispatch": self._dispatch,
            "POST /v1/job/(.+)/scale": self._scale,
        }
        self.faults = Faults(Router(routes | self.variables.routes))

    def register(self, name: str, *, size: int = 1, restarts: int = 0) -> str:
        """Register a runner job, or a new version of it."""
        restart = {"Attempts": restarts, "Mode": "fail"}
        group = {"Name": "runner", "Count": 1, "RestartPolicy": restart, "Tasks": [{"Name": "runner"}]}
        parameters = {"MetaRequired": ["runner_name", "narc_target", "narc_scaleset"]}
        job = {"ID": name, "ParentID": "", "Type": "batch", "Stop": False, "Status": "running", "Size": size}
        self.submit(job | {"ParameterizedJob": parameters, "TaskGroups": [group]})
        return name

    def children(self) -> list[Json]:
        """Those that are waiting to run or have not yet ended."""
        return [job for id, job in self.jobs.items() if job["ParentID"] and (id in self.unplaced or self.live(id))]

    def dispatch(self, parent: str, meta: dict[str, str]) -> str:
        id = f"{parent}/dispatch-{meta['runner_name']}-{len(self.jobs)}"
        self.submit(copy.deepcopy(self.jobs[parent]) | {"ID": id, "ParentID": parent, "Meta": meta})
        return id

    def drop_streams(self) -> None:
        for subscriber in self.subscribers:
            subscriber.put_nowait(None)

    def replay_history(self) -> None:
        """As a restarted server does, while it reads its log."""
        for subscriber in self.subscribers:
            for line in self.history:
                subscriber.put_nowait(line)

    async def events(self, *, from_the_start: bool) -> AsyncGenerator[bytes, None]:
        queue = asyncio.Queue[bytes | None]()
        for past in self.history[-100 if from_the_start else -1 :]:
            queue.put_nowait(past)
        self.subscribers.append(queue)
        with contextlib.ExitStack() as stack:
            stack.callback(self.subscribers.remove, queue)
            yield b"{}"
            while line := await queue.get():
                if random.random() >= self.lose_events:
                    yield line

    def _list_jobs(self, request: Request) -> Response:
        assert request.url.query["filter"] == 'ParentID != "" and Status != "dead"'
        stubs = [self._stub(job) for job in self.jobs.values() if job["ParentID"] and job["Status"] != "dead"]
        return reply(stubs, headers={"x-nomad-index": str(self.index)})

    def _stub(self, job: Json) -> Json:
        statuses = [allocation["ClientStatus"] for allocation in self.allocations[job["ID"]]]
        summary = {status.title(): statuses.count(status) for status in ("complete", "failed", "lost")}
        stub = {key: job[key] for key in ("ID", "ParentID", "Meta", "Stop", "Status", "SubmitTime")}
        return stub | {"JobSummary": {"Summary": {"runner": summary}}}

    def _list_allocations(self, request: Request) -> Response:
        return reply([allocation for each in self.allocations.values() for allocation in each if is_live(allocation)])

    def _evaluations(self, request: Request, id: str) -> Response:
        failed = {"runner": {"DimensionExhausted": {"memory": 1}}} if id in self.unplaced else None
        return reply([{"ModifyIndex": 1, "FailedTGAllocs": failed}])

    def _dispatch(self, request: Request, parent: str) -> Response:
        if parent not in self.jobs:
            return Response(500, body=b"parameterized job not found")
        token = request.url.query.get("idempotency_token", str(random.random()))
        if token not in self.dispatched:
            self.dispatched[token] = self.dispatch(parent, request.json()["Meta"])
        return reply({"DispatchedJobID": self.dispatched[token]})

    def _scale(self, request: Request, id: str) -> Response:
        if id not in self.jobs:
            return _NOT_FOUND
        self.jobs[id]["TaskGroups"][0]["Count"] = request.json()["Count"]
        self.submit(self.jobs[id])
        return reply({})
