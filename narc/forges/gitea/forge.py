"""Gitea as a Forge. One poll serves all of a target's scale sets."""

import asyncio
import functools
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NoReturn

from narc.config import ScaleSet, Target
from narc.core.matching import takers
from narc.core.model import ForgeView, Job
from narc.forges.gitea.client import Client
from narc.forges.gitea.jobs import Listing, Row
from narc.forges.gitea.registrar import Registrar
from narc.forges.protocol import Notes
from narc.forges.roster import Roster
from narc.http import Link, Observer, Transport

POLL_EVERY = 0.5


class Gitea:
    def __init__(self, target: Target, transport: Transport, observe: Observer | None) -> None:
        self.link = Link("gitea")
        self.client = Client(target, transport, observe)
        self.roster = Roster("gitea", self.client, self._listed, slow=5, fast=0.5)
        self._queued, self._running = Listing(self.client, "queued"), Listing(self.client, "in_progress")
        self.registrar = Registrar(self.client, self.roster, self._queued, self._running)
        self.queues: list[GiteaQueue] = []
        self.jobs: dict[str, Job] = {}
        self.unmatched: Sequence[Sequence[str]] = ()
        self.polled = 0.0
        self._queued_at: dict[int, float] = {}

    def configure(self, target: Target) -> None:
        self.client.configure(target)

    def queue(self, settings: ScaleSet, notes: Notes, wake: Callable[[], None]) -> "GiteaQueue":
        return GiteaQueue(self, settings, notes, wake)

    async def watch(self) -> NoReturn:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.roster.watch())
            await self.link.keep(self._poll)
        raise AssertionError

    async def check(self) -> float:
        await self.client.page("jobs", status="queued", page=1, limit=1)
        await self.client.registration_token()
        return await self.client.skew()

    async def _poll(self) -> None:
        began = time.time()
        # In this order, a job that starts meanwhile is in both lists rather than in neither.
        await self._queued.refresh()
        if self.roster.registrations or self._running.rows or self.link.trouble or self.roster.link.trouble:
            await self._running.refresh()
        self._queued.drop(self._running.rows)
        self.link.works()
        self.polled = began
        self._share_out()
        await asyncio.sleep(max(began + POLL_EVERY - time.time(), POLL_EVERY / 5))

    def _share_out(self) -> None:
        queued, running = self._queued.rows, self._running.rows
        # A job's created_at is its run's, which overstates the wait of one that needs others.
        self._queued_at = {id: self._queued_at.get(id) or row.seen for id, row in (running | queued).items()}
        jobs = {row.runner: Job(id=str(id), name=row.name, queued=self._queued_at[id]) for id, row in running.items()}
        # A job is over once Gitea has deleted its runner: from 1.27 a cancelled one leaves the list to clean up first.
        if ending := {n: job for n, job in self.jobs.items() if n not in jobs and n in self.roster.registrations}:
            jobs |= ending
            self.roster.hurry()
        self.registrar.forget_spent()

        open_sets = {queue.settings.name: queue.settings.labels for queue in self.queues if not queue.drained}
        drained = {queue.settings.name: queue.settings.labels for queue in self.queues if queue.drained}
        stuck = {queue.settings.name for queue in self.queues if queue.stuck}
        homes = functools.cache(lambda labels: takers(labels, open_sets, stuck) or takers(labels, drained))
        waiting: defaultdict[str, list[Row]] = defaultdict(list)
        for row in queued.values():
            for home in homes(row.labels):
                waiting[home].append(row)
        self.unmatched = sorted({row.labels for row in queued.values() if not homes(row.labels)})
        changed, self.jobs = jobs != self.jobs, jobs
        for queue in self.queues:
            rows = waiting[queue.settings.name]
            demand = min(len(rows), self._queued.total), rows[0].id if rows else None
            if changed or rows or demand != queue.demand:
                queue.demand = demand
                queue.running = sum(homes(row.labels)[-1:] == [queue.settings.name] for row in running.values())
                queue.wake()

    def _listed(self) -> None:
        for queue in self.queues:
            queue.wake()


class GiteaQueue:
    notice = None

    def __init__(self, forge: Gitea, settings: ScaleSet, notes: Notes, wake: Callable[[], None]) -> None:
        self.settings, self.wake = settings, wake
        self.drained, self.stuck = True, False
        self.running = 0
        self.demand: tuple[int, int | None] = 0, None  # how many jobs wait, and the oldest one's id
        self._forge, self._notes = forge, notes
        self._retirements = asyncio.Lock()

    @property
    def trouble(self) -> str | None:
        return self._forge.link.trouble or self._forge.roster.link.trouble

    def configure(self, settings: ScaleSet, capacity: int, *, leaving: bool, stuck: bool = False) -> None:
        self.settings, self.drained, self.stuck = settings, not capacity, stuck

    async def watch(self) -> NoReturn:
        self._forge.queues.append(self)
        try:
            while True:
                await asyncio.Event().wait()
        finally:
            self._forge.queues.remove(self)

    def view(self) -> ForgeView:
        forge = self._forge
        return ForgeView(
            waiting=None if forge.link.trouble else self.demand[0],
            counted=forge.polled,
            running=self.running,
            seniority=self.demand[1],
            registrations=forge.roster.registrations,
            jobs=forge.jobs,
            complete=not self.trouble,
        )

    def hurry(self) -> None:
        self._forge.roster.hurry()

    async def mint(self, runner: str) -> str:
        await self._notes.save()
        return await self._forge.registrar.mint(runner, self.settings.labels)

    async def retire(self, runner: str) -> bool:
        return await self._forge.registrar.retire(runner, self._retirements)

    async def remove(self, runner: str) -> bool:
        return await self._forge.registrar.remove(runner)

    async def dissolve(self) -> None:
        """Gitea knows nothing of scale sets."""
