"""A copy of the namespace's runners, shared by all scale sets.

Listings are the truth. Events keep the copy current between them, so that no pass has to wait for Nomad.
"""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from narc.core.model import Child, Phase
from narc.http import ApiError, Link
from narc.nomad.children import Dispatch, read_allocation, read_dispatch
from narc.nomad.client import Nomad, escape
from narc.nomad.runner_job import RunnerJob, read_runner_job

RELIST_EVERY = 20
_UNCLAIMED_AFTER = 600
_SOON = 0.5  # lets one listing serve many who ask
_LATEST = str(2**62)  # with no index, Nomad first replays its last 100 events
_LIVE_CHILDREN = 'ParentID != "" and Status != "dead"'
_LIVE_ALLOCATIONS = (
    'ClientStatus == "pending" or ClientStatus == "running" or (ClientStatus == "unknown" and DesiredStatus == "run")'
)


class Mirror:
    def __init__(self, nomad: Nomad, wake: Callable[[str | None], None]) -> None:
        """`wake` is given the key of the scale set that has changed, or None for all."""
        self.link = Link("nomad")
        self.runner_jobs: dict[str, RunnerJob] = {}
        self.variables: dict[str, str] = {}  # the runner job of each runner that has a credential stored
        self._nomad, self._wake = nomad, wake
        self._dispatches: dict[str, Dispatch] = {}
        self._children: defaultdict[str, dict[str, Child]] = defaultdict(dict)  # by scale set and child id
        self._until_relist: asyncio.Timeout | None = None
        self._relist_wanted = False
        self._jobs_index = self._listings_started = self._last_whole_listing = 0
        self._listed = asyncio.Condition()

    def children(self, owner: str) -> dict[str, Child]:
        return {child.runner: child for child in reversed(self._children[owner].values())}

    async def follow_job(self, name: str) -> None:
        if name not in self.runner_jobs:
            await self._read_runner_job(name)

    async def relist(self) -> None:
        """Wait for a listing that starts after this call. Only then is a child's absence certain."""
        if not self._relist_wanted and self._until_relist and not self._until_relist.expired():
            self._until_relist.reschedule(asyncio.get_running_loop().time() + _SOON)
        self._relist_wanted, started = True, self._listings_started
        async with self._listed:
            await self._listed.wait_for(lambda: self._last_whole_listing > started)

    def add(self, dispatch: Dispatch, *, purged: bool = False) -> None:
        """Take in a child job, keeping what is known of its allocations."""
        known = self._dispatches.setdefault(dispatch.id, dispatch)
        known.stopped |= dispatch.stopped
        known.submitted = dispatch.submitted
        if purged:  # its allocations have gone with it, and no event tells of them
            known.allocations = {id: each for id, each in known.allocations.items() if not each.live}
        self._publish(known)

    def expect(self, id: str, job: str, runner: str, owner: str) -> None:
        """Take in a child that was just dispatched, if its event has not come first."""
        if id not in self._dispatches:
            # Whatever this machine's clock says, the child is no older than the runner job.
            submitted = max(time.time(), self.runner_jobs[job].changed)
            self.add(Dispatch(id=id, job=job, runner=runner, owner=owner, submitted=submitted))

    def mark_stopped(self, child: Child) -> None:
        if known := self._dispatches.get(child.id):
            known.stopped = True
            self._publish(known)

    def forget(self, child: Child) -> None:
        if dispatch := self._dispatches.pop(child.id, None):
            del self._children[dispatch.owner][child.id]

    async def watch(self) -> NoReturn:
        await self.link.keep(self._list_and_follow)

    async def _list_and_follow(self) -> None:
        stream = self._nomad.events(topic=["Job", "Allocation"], index=_LATEST)
        async with contextlib.aclosing(stream):
            try:
                # Nomad sends a heartbeat as soon as it has subscribed, so nothing falls between listing and stream.
                async with asyncio.timeout(10):
                    await anext(stream)
            except TimeoutError:
                raise ApiError("nomad: follow events: no reply within 10 s") from None
            await self._list()
            self.link.works()
            self._wake(None)
            try:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_SOON if self._relist_wanted else RELIST_EVERY) as self._until_relist:
                        async for events in stream:
                            for event in events:
                                await self._apply(event)
            finally:
                self._until_relist = None

    async def _apply(self, event: Mapping[str, Any]) -> None:
        if raw := event["Payload"].get("Allocation"):
            if known := self._dispatches.get(raw["JobID"]):
                known.learn(read_allocation(raw))
                self._publish(known)
        # A restarted server tells its whole history again, which must not bring reaped runners back.
        elif (job := event["Payload"].get("Job")) and event["Index"] > self._jobs_index:
            if job["ID"] in self.runner_jobs:
                await self._read_runner_job(job["ID"])
                self._wake(None)
            elif dispatch := read_dispatch(job):
                dispatch.stopped |= "Deregister" in event["Type"]
                # Nomad also tells of reaped jobs, when it collects them.
                if dispatch.id in self._dispatches or not (dispatch.stopped or job["Status"] == "dead"):
                    self.add(dispatch, purged=bool(event["Payload"].get("Deleted")))

    async def _list(self) -> None:
        self._relist_wanted = False
        self._listings_started += 1
        self._forget_unclaimed()
        known_before = list(self._dispatches)
        jobs, self._jobs_index = await self._nomad.listing("list jobs", "jobs", meta="true", filter=_LIVE_CHILDREN)
        for name in list(self.runner_jobs):
            await self._read_runner_job(name)
        allocations = await self._nomad.call("list allocations", "GET", "allocations", filter=_LIVE_ALLOCATIONS)
        variables = await self._nomad.call("list variables", "GET", "vars", prefix="nomad/jobs/")

        paths = (variable["Path"].split("/") for variable in variables or [])
        self.variables = {path[3]: path[2] for path in paths if len(path) == 4}
        listed = {job["ID"]: job for job in jobs}
        live: defaultdict[str, list[Any]] = defaultdict(list)
        for raw in allocations:
            if "/dispatch-" in raw["JobID"]:
                live[raw["JobID"]].append(raw)
        ids = dict.fromkeys([*known_before, *listed, *live])
        doubtful = [id for id in ids if not self._agrees(id, listed.get(id), live[id])]
        for failure in await asyncio.gather(*map(self._reread, doubtful), return_exceptions=True):
            if failure:
                raise failure
        async with self._listed:
            self._last_whole_listing = self._listings_started
            self._listed.notify_all()

    def _forget_unclaimed(self) -> None:
        """No scale set reaps the children of another deployment in the namespace."""
        for dispatch in list(self._dispatches.values()):
            child = self._children[dispatch.owner][dispatch.id]
            if child.phase is Phase.OVER and time.time() - dispatch.changed > _UNCLAIMED_AFTER:
                self.forget(child)

    def _agrees(self, id: str, job: Mapping[str, Any] | None, live: list[Any]) -> bool:
        """Take in what the listings say of a child, and tell whether that is the whole story."""
        known = self._dispatches.get(id)
        if job is None:
            return not live and (known is None or self._children[known.owner][id].phase is Phase.OVER)
        if not (known := known or read_dispatch(job)):
            return True
        for raw in live:
            known.learn(read_allocation(raw))
        self.add(known)
        groups = job["JobSummary"]["Summary"].values()
        ended = any(group["Complete"] or group["Failed"] or group["Lost"] for group in groups)
        return not ended and len(known.allocations) == len(live)

    async def _reread(self, id: str) -> None:
        job = await self._nomad.call("read job", "GET", f"job/{escape(id)}", absent=[404])
        allocations = await self._nomad.call("read allocations", "GET", f"job/{escape(id)}/allocations", all="true")
        fresh = read_dispatch(job) if job else None
        if known := self._dispatches.get(id) or fresh:
            known.allocations = {raw["ID"]: read_allocation(raw) for raw in allocations or []}
            known.stopped |= not fresh or fresh.stopped or job["Status"] == "dead"
            self.add(known)

    async def _read_runner_job(self, name: str) -> None:
        job = await self._nomad.call("read job", "GET", f"job/{escape(name)}", absent=[404])
        self.runner_jobs[name] = read_runner_job(name, job)

    def _publish(self, dispatch: Dispatch) -> None:
        child = dispatch.child(self.runner_jobs.get(dispatch.job, RunnerJob()))
        if self._children[dispatch.owner].get(child.id) != child:
            self._children[dispatch.owner][child.id] = child
            dispatch.changed = time.time()
            self._wake(dispatch.owner)
