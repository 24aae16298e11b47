"""GitHub as a Forge."""

import time
from collections.abc import Callable, Sequence
from typing import NoReturn

from narc.config import ScaleSet, Target
from narc.core.model import ForgeView, Registration
from narc.errors import NarcError
from narc.forges.github import scale_set
from narc.forges.github.client import Client
from narc.forges.github.listener import Listener
from narc.forges.protocol import Notes
from narc.forges.roster import Roster
from narc.http import Observer, Transport


class GitHub:
    unmatched: Sequence[Sequence[str]] = ()  # GitHub shows a scale set only the jobs that it matches

    def __init__(self, target: Target, transport: Transport, observe: Observer | None) -> None:
        self.client = Client(target, transport, observe)
        # No message says that a runner has come online, so that takes a listing.
        self.roster = Roster("github", self.client, self._listed, slow=15, fast=0.5)
        self.queues: list[GitHubQueue] = []
        self._target = target

    def configure(self, target: Target) -> None:
        self._target = target
        self.client.configure(target)

    def queue(self, settings: ScaleSet, notes: Notes, wake: Callable[[], None]) -> "GitHubQueue":
        return GitHubQueue(self, settings, notes, wake)

    async def watch(self) -> NoReturn:
        await self.roster.watch()

    async def check(self) -> float:
        for group in {settings.runner_group for settings in self._target.scaleset}:
            await scale_set.group_id(self.client, group)
        await self.client.runners()
        return await self.client.skew()

    def _listed(self) -> None:
        for queue in self.queues:
            queue.follow_listing()


class GitHubQueue:
    def __init__(self, forge: GitHub, settings: ScaleSet, notes: Notes, wake: Callable[[], None]) -> None:
        self._forge, self._client, self._roster = forge, forge.client, forge.roster
        self._notes, self._wake = notes, wake
        self._listener = Listener(forge.client, settings, notes, wake)
        self._ledger = self._listener.ledger

    @property
    def trouble(self) -> str | None:
        return self._listener.link.trouble or self._listener.stale or self._roster.link.trouble

    @property
    def notice(self) -> str | None:
        return self._listener.notice

    def configure(self, settings: ScaleSet, capacity: int, *, leaving: bool, stuck: bool = False) -> None:
        self._listener.configure(settings, capacity, leaving)

    async def watch(self) -> NoReturn:
        self._forge.queues.append(self)
        try:
            self.follow_listing()
            await self._listener.watch()
        finally:
            self._forge.queues.remove(self)

    def follow_listing(self) -> None:
        registrations = self._roster.registrations
        self._ledger.reconcile(registrations, time.time())
        # A busy flag is believed when it is set. Unset, it is sometimes wrong.
        id = self._notes.get("id")
        for name, registration in registrations.items():
            if registration.busy and str(registration.scale_set) == id:
                self._ledger.has_job(name)
        self._wake()

    def view(self) -> ForgeView:
        listener = self._listener
        return ForgeView(
            waiting=0 if listener.leaving else None if listener.link.trouble else self._ledger.waiting,
            running=self._ledger.running,
            registrations=self._roster.registrations,
            jobs=self._ledger.jobs,
            complete=not self._roster.link.trouble,
        )

    def hurry(self) -> None:
        self._roster.hurry()

    async def mint(self, runner: str) -> str:
        if self._listener.id is None:
            raise NarcError("the scale set is not yet known at GitHub")
        try:
            minted = await self._client.mint(self._listener.id, runner)
        except NarcError:
            self._roster.hurry()  # it may have registered the runner all the same
            raise
        self._roster.put(runner, minted.runner.registration)
        return minted.encoded_jit_config

    async def retire(self, runner: str) -> bool:
        registration = self._roster.registrations.get(runner) or await self._find(runner)
        if registration and not await self._client.delete_runner(registration.id):
            self._roster.put(runner, registration)
            self._ledger.refused_for(runner)
            return False
        self._roster.put(runner, None)
        self._ledger.job_is_over(runner)
        return True

    async def _find(self, runner: str) -> Registration | None:
        listed, _ = await self._client.runners()
        if not listed and (id := self._notes.get("id")):
            # GitHub has been seen to list no runners by mistake, so its own count must agree.
            found = await scale_set.read(self._client, id)
            if found and found.statistics and found.statistics.total_registered_runners:
                raise NarcError("GitHub lists no runners, though it counts some")
        return listed.get(runner)

    async def remove(self, runner: str) -> bool:
        registration, job = self._roster.registrations.get(runner), self._ledger.jobs.get(runner)
        if not registration:
            return False
        finished = bool(job and job.over)
        # DELETE may answer 204 for a runner that is already gone.
        left = not finished and await self._client.runner(registration.id) is not None
        # A runner that died with a job stays until GitHub gives up on it, and is then swept as an orphan.
        if not (left or finished) or await self._client.delete_runner(registration.id):
            self._roster.put(runner, None)
            self._ledger.job_is_over(runner)
        return left

    async def dissolve(self) -> None:
        await scale_set.dissolve(self._client, self._listener.settings, self._notes)
