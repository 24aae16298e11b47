"""Nomad's scheduler and one client: places children, runs their machines and tells of both."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable
from typing import Any

Json = dict[str, Any]
Machine = Callable[[Json], Awaitable[int]]  # runs a child job's runner, and returns its exit code


def is_live(allocation: Json) -> bool:
    return allocation["ClientStatus"] in ("pending", "running")


class Scheduler:
    def __init__(self, machine: Machine) -> None:
        self.memory = 1000  # the node's; each job takes its "Size"
        self.prestart = 0.1  # seconds
        self.kill_timeout = 1.0
        self.jobs: dict[str, Json] = {}
        self.allocations: dict[str, list[Json]] = {}  # by job
        self.unplaced: dict[str, Json] = {}
        self.subscribers: list[asyncio.Queue[bytes | None]] = []
        self.index = 0  # of the last event
        self.history: list[bytes] = []
        self._machine = machine
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._used = 0

    def submit(self, job: Json) -> None:
        self.jobs[job["ID"]] = job
        job["SubmitTime"] = int(time.time() * 1e9)
        self.publish("JobRegistered", Job=job)
        if job["ParentID"]:
            self.allocations.setdefault(job["ID"], [])
            self._evaluate(job)

    def purge(self, id: str) -> None:
        """The job's allocations vanish with it, and no event tells of them."""
        for allocation in filter(is_live, self.allocations.pop(id, [])):
            self._release(allocation)
        self.publish("JobDeregistered", Job=self.jobs.pop(id), Deleted=True)

    def publish(self, kind: str, **payload: object) -> None:
        self.index += 1
        line = json.dumps({"Events": [{"Index": self.index, "Type": kind, "Payload": payload}]}).encode()
        self.history.append(line)
        for subscriber in self.subscribers:
            subscriber.put_nowait(line)

    def live(self, job: str) -> list[Json]:
        return list(filter(is_live, self.allocations[job]))

    def evict(self, allocation: Json, *, lost: bool = False) -> None:
        """Stop an allocation or lose its node. Either way Nomad places a replacement."""
        self._stop(allocation, lost=lost)
        self._evaluate(self.jobs[allocation["JobID"]])

    def cut_off(self, allocation: Json) -> None:
        """Lose an allocation whose machine runs on."""
        self._update(allocation, DesiredStatus="stop", ClientStatus="lost")
        self._evaluate(self.jobs[allocation["JobID"]])

    def crash(self, allocation: Json, *, oom: bool = False) -> None:
        self._finish(allocation, 137, oom=oom)

    def resize(self, memory: int) -> None:
        self.memory = memory
        self._place()

    def _evaluate(self, job: Json) -> None:
        if job["TaskGroups"][0]["Count"]:
            job["Status"], self.unplaced[job["ID"]] = "pending", job
            asyncio.get_running_loop().call_later(0.02, self._place)
            return
        job["Status"] = "dead"
        self.unplaced.pop(job["ID"], None)
        for allocation in self.live(job["ID"]):
            self._stop(allocation)

    def _place(self) -> None:
        for job in list(self.unplaced.values()):
            if self._used + job["Size"] <= self.memory:
                self._used += job["Size"]
                del self.unplaced[job["ID"]]
                job["Status"], index = "running", self.index + 1
                allocation = {"ID": f"alloc-{index}", "JobID": job["ID"], "NodeName": "node1", "CreateIndex": index}
                self.allocations[job["ID"]].append(allocation)
                self._update(allocation, ClientStatus="pending", DesiredStatus="run", TaskStates=None)
                self._tasks[allocation["ID"]] = asyncio.create_task(self._run(job, allocation))

    async def _run(self, job: Json, allocation: Json) -> None:
        while self.live(job["ID"])[0] is not allocation:
            await asyncio.sleep(0.1)
        self._update(allocation, ClientStatus="running", TaskStates={"runner": {"State": "pending"}})
        await asyncio.sleep(self.prestart)
        self._update(allocation, TaskStates={"runner": {"State": "running"}})
        self._finish(allocation, await self._machine(job))

    def _stop(self, allocation: Json, *, lost: bool = False) -> None:
        self._update(allocation, DesiredStatus="stop")
        if lost:
            self._end(allocation, ClientStatus="lost")
        else:
            started = (allocation["TaskStates"] or {}).get("runner", {}).get("State") == "running"
            asyncio.get_running_loop().call_later(self.kill_timeout if started else 0, self._finish, allocation, 0)

    def _finish(self, allocation: Json, code: int, oom: bool = False) -> None:
        event = {"Type": "Terminated", "ExitCode": code, "Details": {"oom_killed": str(oom).lower()}}
        task = {"State": "dead", "Failed": bool(code), "Events": [event | {"DisplayMessage": f"Exit Code: {code}"}]}
        if is_live(allocation) and allocation["DesiredStatus"] == "run":
            self.jobs[allocation["JobID"]]["Status"] = "dead"
        self._end(allocation, ClientStatus="failed" if code else "complete", TaskStates={"runner": task})

    def _end(self, allocation: Json, **changes: object) -> None:
        if is_live(allocation):
            self._release(allocation)
            self._update(allocation, **changes)
            self._place()

    def _release(self, allocation: Json) -> None:
        self._tasks.pop(allocation["ID"]).cancel()
        self._used -= self.jobs[allocation["JobID"]]["Size"]

    def _update(self, allocation: Json, **changes: object) -> None:
        allocation.update(changes, ModifyIndex=self.index + 1)
        self.publish("AllocationUpdated", Allocation=allocation)
