"""Registers Gitea runners, and deregisters them without stranding a job.

Gitea deletes a runner even while it is being given a job, which can then never report. So a runner is first fenced
off from new jobs, and deleted only once a fetch that was in flight must have landed.
"""

import asyncio
import json
import time

from narc.core.matching import matches
from narc.core.model import Registration
from narc.forges.gitea.client import Client
from narc.forges.gitea.jobs import Listing
from narc.forges.roster import Roster
from narc.http import ApiError

FETCH_TIMEOUT = 5  # the runner's own limit on a fetch
_PASSED_OVER = (
    15  # an idle runner asks at least every 5 s, so one that has left a job this long is not going to take it
)


class Registrar:
    def __init__(self, client: Client, roster: Roster, queued: Listing, running: Listing) -> None:
        self._client, self._roster, self._queued, self._running = client, roster, queued, running
        # Before 1.26 only a runner itself can change its labels. These stay in memory, and go once it has a job.
        self._voices: dict[str, dict[str, str]] = {}

    async def mint(self, name: str, labels: tuple[str, ...]) -> str:
        try:
            runner = await self._client.register(name, labels)
        except ApiError:
            self._roster.hurry()  # it may have registered the runner all the same
            raise
        self._roster.put(name, Registration(id=int(runner["id"]), labels=frozenset(labels)))
        self._voices[name] = {"x-runner-uuid": runner["uuid"], "x-runner-token": runner["token"]}
        file = {
            "id": int(runner["id"]),
            "uuid": runner["uuid"],
            "name": name,
            "token": runner["token"],
            "address": str((await self._client.place()).root).rstrip("/"),
            # Without the suffix the runner rewrites this file, and fails if it cannot.
            "labels": [f"{label}:host" for label in labels],
            "ephemeral": True,
        }
        return json.dumps(file)

    def forget_spent(self) -> None:
        busy = {row.runner for row in self._running.rows.values()}
        self._voices = {n: v for n, v in self._voices.items() if n in self._roster.registrations and n not in busy}

    async def retire(self, name: str, one_at_a_time: asyncio.Lock) -> bool:
        """The last checks of each runner wait their turn, so that none sits in a queue between check and deletion."""
        listed = self._roster.registrations.get(name)
        if fenced := listed and await self._fence(name, listed.id):
            await asyncio.sleep(FETCH_TIMEOUT)
        async with one_at_a_time:
            if fenced and await self._may_take_a_job(fenced):
                return False
            if not await self._running.read_all() or any(row.runner == name for row in self._running.rows.values()):
                return False
            # A guest that was still booting has come online, and declared its labels again.
            if fenced and await self._client.runner(fenced.id) not in (fenced, None):
                return False
            await self.remove(name)
        return True

    async def remove(self, name: str) -> bool:
        registration = self._roster.registrations.get(name)
        if not registration:
            return False
        deleted = await self._client.delete_runner(registration.id)
        self._roster.put(name, None)
        return deleted

    async def _fence(self, name: str, id: int) -> Registration | None:
        """Returns the runner as it is then. Before 1.26, one adopted from an earlier process keeps its labels."""
        if not await self._client.disable_runner(id) and name in self._voices:
            try:
                await self._client.as_runner("Declare", {"version": "retiring", "labels": []}, self._voices[name])
            except ApiError as error:
                if "unregistered" not in error.body:
                    raise
        return await self._client.runner(id)

    async def _may_take_a_job(self, registration: Registration) -> bool:
        if not registration.online:
            return False
        await self._queued.refresh()
        fresh = (row for row in self._queued.rows.values() if time.time() - row.seen < _PASSED_OVER)
        return any(matches(row.labels, registration.labels or ()) for row in fresh)
