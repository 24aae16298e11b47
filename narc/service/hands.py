"""Carries out a scale set's actions. Each step is safe to repeat, and a later pass finishes what a crash leaves."""

import asyncio
import contextlib
from dataclasses import dataclass

from narc.core.model import ForgeView, Reason
from narc.core.runners import Runner, ending
from narc.errors import NarcError
from narc.forges import Queue
from narc.http import ApiError
from narc.nomad.cluster import Cluster
from narc.service.journal import Journal

IN_FLIGHT = 3  # seconds for a call whose caller has died or given up to land all the same


@dataclass(frozen=True, slots=True, kw_only=True)
class Identity:
    key: str
    target: str
    forge: str
    name: str
    prefix: str  # of its runners' names


class Hands:
    def __init__(self, identity: Identity, queue: Queue, cluster: Cluster, journal: Journal) -> None:
        self._identity, self._queue, self._cluster, self._journal = identity, queue, cluster, journal
        self._cut_off: set[str] = set()  # runners on lost nodes, which may yet finish their jobs

    async def launch(self, name: str, job: str) -> None:
        identity = self._identity
        await self._cluster.write_credential(job, name, identity.forge, await self._queue.mint(name))
        try:
            child = await self._cluster.dispatch(job, name, identity.target, identity.name)
        except ApiError:
            # The child may exist all the same, and must count against max until a listing settles it.
            await self._listing_after_a_pause()
            raise
        self._journal.launched(name, child)

    async def retire(self, runner: Runner, reason: Reason) -> bool:
        retired = await self._queue.retire(runner.name)
        self._journal.acted("runner deregistered" if retired else "runner kept, as it may have a job", runner, reason)
        return retired

    async def stop(self, runner: Runner, reason: Reason) -> None:
        assert runner.child
        await self._cluster.stop(runner.child)
        self._journal.acted("runner stopped", runner, reason)

    async def reap(self, runner: Runner) -> Reason:
        assert runner.child
        try:
            await self._cluster.delete_credential(runner.child.job, runner.name)
        except ApiError as error:
            if error.transient:
                raise
            self._journal.log.error("credential left behind", runner=runner.name, error=str(error))
        # Unless the forge says otherwise, a runner that was never seen with a job has not run one.
        left_registered = not runner.job
        if runner.child.outcome.lost and runner.job:
            self._cut_off.add(runner.name)
        elif not self._queue.trouble:
            with contextlib.suppress(NarcError):  # the sweep tries again
                left_registered = await self._queue.remove(runner.name)
        reason = ending(runner, left_registered=left_registered)
        self._journal.ended(runner, reason)
        self._cluster.mirror.forget(runner.child)
        return reason

    def belongings(self, forge: ForgeView) -> list[str]:
        """The names of the scale set's variables, and of those of its registrations that could be swept now."""
        self._cut_off = {name for name in self._cut_off if name in forge.jobs and not forge.jobs[name].over}
        names = [*self._cluster.mirror.variables, *(() if self._queue.trouble else forge.registrations)]
        return [name for name in names if name.startswith(self._identity.prefix) and name not in self._cut_off]

    async def sweep(self, name: str) -> bool:
        """Clear away a variable or registration that has no child. False if the forge will not let go of it yet."""
        await self._listing_after_a_pause()
        if name in self._cluster.mirror.children(self._identity.key):
            return True
        if job := self._cluster.mirror.variables.get(name):
            await self._cluster.delete_credential(job, name)
        await self._queue.remove(name)
        if name in self._queue.view().registrations:
            return False
        self._journal.swept(name)
        return True

    async def _listing_after_a_pause(self) -> None:
        await asyncio.sleep(IN_FLIGHT)
        await self._cluster.mirror.relist()
