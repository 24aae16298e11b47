"""`narc doctor --probe`: launches a real runner, sees it come online, and clears it away.

The runner has a scale set and a label of its own, both its name. So the service does not adopt or sweep it, and no
workflow asks for it. Its variable is written first and deleted last, which lets a later probe find and clear what a
killed one left.
"""

import asyncio
import contextlib
import random
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

from narc.config import ScaleSet, Target
from narc.core.model import Child, Phase
from narc.core.names import scale_set_key
from narc.errors import NarcError
from narc.forges import open_forge
from narc.nomad.cluster import Cluster
from narc.nomad.mirror import Mirror
from narc.operator.findings import Finding, fail, ok, warn
from narc.operator.session import Session

_EVERY = 0.1
_PATIENCE = 60
_UNPLACED = 30


async def leftovers(session: Session, target: Target, scale_set: str, job: str) -> list[str]:
    variables = await session.read("vars", prefix=f"nomad/jobs/{job}/{_prefix(target, scale_set)}")
    return [variable["Path"].rpartition("/")[2] for variable in variables or []]


def _prefix(target: Target, scale_set: str) -> str:
    return f"probe-{scale_set_key(target.url, scale_set)[:6]}-"


async def probe(session: Session, target: Target, settings: ScaleSet, timeout: float) -> AsyncIterator[Finding]:
    for name in await leftovers(session, target, settings.name, settings.job):
        async with Probe(session, target, settings, name).afoot(leaving=True):
            pass
        yield ok(f"cleared away the earlier {name}")
    name = f"{_prefix(target, settings.name)}{random.getrandbits(32):08x}"
    async with Probe(session, target, settings, name).afoot() as fresh:
        finding = await fresh.run(timeout)
    yield finding


class UnsavedNotes(dict[str, str]):
    """Nothing needs storing: the name alone says that a probe made its scale set."""

    def get(self, name: str) -> str:  # type: ignore[override]
        return super().get(name, "")

    async def save(self, **changes: str) -> None:
        self.update(changes)


class Probe:
    def __init__(self, session: Session, target: Target, settings: ScaleSet, name: str) -> None:
        self._name, self._job, self._target = name, settings.job, target
        self._settings = settings.model_copy(update={"name": name, "labels": (name,)})
        self._forge = open_forge(target, session.transport)
        self._notes = UnsavedNotes()
        self._queue = self._forge.queue(self._settings, self._notes, lambda: None)
        self._mirror = Mirror(session.nomad, lambda _: None)
        self._cluster = Cluster(session.nomad, self._mirror)
        self._watches: list[asyncio.Task[Any]] = []

    @contextlib.asynccontextmanager
    async def afoot(self, *, leaving: bool = False) -> AsyncIterator["Probe"]:
        """However this is left, the probe is cleared away."""
        try:
            await _to_the_end(self._begin(leaving))
            yield self
        finally:
            try:
                if self._watches:
                    await _to_the_end(self._clear())
            finally:
                await self._stop_watching()

    async def _begin(self, leaving: bool) -> None:
        await self._mirror.follow_job(self._job)
        # Before the forge is watched, since that makes the scale set.
        await self._cluster.write_credential(self._job, self._name, self._target.forge, "none yet")
        # One that is leaving opens no session at GitHub, where a dead probe's may still stand.
        self._queue.configure(self._settings, 0, leaving=leaving)
        self._watches = [asyncio.create_task(each.watch()) for each in (self._mirror, self._queue, self._forge)]

    async def run(self, timeout: float) -> Finding:
        await self._in_touch()
        if self._queue.view().waiting:
            return warn("not tried: a job with no labels waits, which any Gitea runner would take", "Try again later.")
        began = time.monotonic()
        await _to_the_end(self._launch())
        phase, since = Phase.UNPLACED, began
        while True:
            self._queue.hurry()
            child, now, seen = self._child(), time.monotonic(), self._queue.view().registrations.get(self._name)
            assert child
            phase, since = child.phase, since if child.phase is phase else now
            logs = f"Read `narc logs {self._name}`."
            if seen and seen.online:
                return ok(f"{self._name} came online on {child.node} after {now - began:.1f} s")
            if phase not in (Phase.UNPLACED, Phase.PREPARING, Phase.RUNNING):
                return fail(f"the runner ended on {child.node}: {child.outcome.detail or 'it never came online'}", logs)
            if phase is Phase.UNPLACED and now - since > min(_UNPLACED, timeout):
                return fail(f"Nomad cannot place it: {await self._cluster.why_unplaced(child)}", "Make room for it.")
            if phase is Phase.RUNNING and now - since > min(self._settings.start_timeout, timeout):
                remedy = f"{logs} A forge at a private address needs `narc node install --allow ADDRESS`."
                return fail(f"the runner runs on {child.node}, but is not online after {now - since:.0f} s", remedy)
            if phase is Phase.PREPARING and now - since > timeout:
                return fail(f"{child.node} is still preparing it after {timeout:g} s", f"{logs} Or raise --timeout.")
            await asyncio.sleep(_EVERY)

    async def _launch(self) -> None:
        job, name = self._job, self._name
        await self._cluster.write_credential(job, name, self._target.forge, await self._queue.mint(name))
        await self._cluster.dispatch(job, name, self._target.url, name)

    async def _clear(self) -> None:
        await self._in_touch()
        await self._mirror.relist()
        # A job can still reach it: Gitea gives one with no labels to any runner.
        while not self._is_over() and not await self._queue.retire(self._name):
            await asyncio.sleep(1)
        if (child := self._child()) and not self._is_over():
            await self._cluster.stop(child)
            await self._until(self._is_over, lambda: f"{self._name} has not stopped")
        await self._queue.remove(self._name)
        await self._stop_watching()
        await self._notes.save(created="by a probe")
        await self._queue.dissolve()
        await self._cluster.delete_credential(self._job, self._name)

    def _child(self) -> Child | None:
        return self._mirror.children(scale_set_key(self._target.url, self._name)).get(self._name)

    def _is_over(self) -> bool:
        return not (child := self._child()) or child.phase is Phase.OVER

    async def _in_touch(self) -> None:
        def trouble() -> str:
            return self._queue.trouble or self._mirror.link.trouble or ""

        await self._until(lambda: not trouble(), trouble)

    async def _until(self, condition: Callable[[], bool], complaint: Callable[[], str]) -> None:
        deadline = time.monotonic() + _PATIENCE
        while not condition():
            if time.monotonic() > deadline:
                raise NarcError(f"{complaint()}; `narc doctor --probe` clears away what is left")
            await asyncio.sleep(_EVERY)

    async def _stop_watching(self) -> None:
        for watch in self._watches:
            watch.cancel()
        await asyncio.gather(*self._watches, return_exceptions=True)


async def _to_the_end(work: Coroutine[Any, Any, None]) -> None:
    """Put off an interruption until `work` is done. A second one gets through."""
    task = asyncio.create_task(work)
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        await task
        raise
