"""`narc logs`: what a runner's tasks have printed, which Nomad keeps until the node collects the allocation."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from narc.errors import NarcError
from narc.http import ApiError, Call
from narc.nomad.children import read_allocation
from narc.nomad.client import escape
from narc.nomad.placement import why_unplaced
from narc.operator.session import Session
from narc.operator.text import printable

_STREAMS = "stdout", "stderr"
_EVERY = 0.5
_QUIET = 1  # Nomad's stream outlives its task, so silence is the only sign of its end
_COLLECTED = "Nomad no longer has the logs of {}: its node is gone, or has collected the allocation."


async def find_child(session: Session, runner: str) -> Any:
    """The child job of the runner that has this name, or else of the only one whose name has this in it."""
    runner = runner.strip().lower()
    children = await session.read("jobs", meta="true", filter='ParentID != ""')
    named = {(child.get("Meta") or {}).get("runner_name", "").lower(): child for child in children or []}
    named.pop("", None)
    fitting = [runner] if runner in named else sorted(name for name in named if runner in name)
    if not fitting:
        raise NarcError(
            f"The namespace {session.nomad.namespace} has no runner {runner!r}. `narc status` lists the live ones, "
            "and Nomad forgets an ended one after 4 hours by default."
        )
    if len(fitting) > 1:
        raise NarcError(f"{len(fitting)} runners fit {runner!r}, such as {', '.join(fitting[:3])}. Give more of it.")
    return named[fitting[0]]


@dataclass(frozen=True, slots=True)
class Reader:
    session: Session
    child: str
    follow: bool
    write: Callable[[str], None]  # takes the tasks' output
    tell: Callable[[str], None]  # takes narc's remarks

    async def read(self) -> None:
        if not (allocation := await self._placed()):
            return
        job = (await self.session.read(f"allocation/{allocation['ID']}"))["Job"]
        tasks = [task for group in job["TaskGroups"] for task in group["Tasks"]]
        # Side by side where they run side by side, so that following one does not hold up another.
        for stage in sorted({_stage(task) for task in tasks}):
            readings = [self._task(task["Name"]) for task in tasks if _stage(task) == stage]
            for reading in [asyncio.gather(*readings)] if self.follow else readings:
                await reading
        while (allocation := await self._allocation()) and read_allocation(allocation).live and self.follow:
            await asyncio.sleep(_EVERY)
        if allocation:
            self.tell(_verdict(allocation))

    async def _allocation(self) -> Any:
        """The first: a later one would have found the credential spent."""
        allocations = await self.session.read(f"job/{escape(self.child)}/allocations", all="true")
        return min(allocations or [], key=lambda each: each["CreateIndex"], default=None)

    async def _placed(self) -> Any:
        told = None
        while not (allocation := await self._allocation()):
            job = await self.session.job(self.child)
            if not job or job["Status"] == "dead":
                raise NarcError("This runner has no logs: it was never placed, or Nomad has collected its allocation.")
            why = why_unplaced(await self.session.read(f"job/{escape(self.child)}/evaluations"))
            if why != told:
                self.tell(f"Not placed yet{': ' if why else ''}{why}")
            if not self.follow:
                break
            told = why
            await asyncio.sleep(_EVERY)
        return allocation

    async def _state(self, task: str) -> tuple[str, bool, bool]:
        """The allocation's id, whether the task has started, and whether it is over."""
        if not (allocation := await self._allocation()):
            raise NarcError(_COLLECTED.format("this runner"))
        state = (allocation["TaskStates"] or {}).get(task, {})
        started = not (state.get("StartedAt") or "0001").startswith("0001")
        return allocation["ID"], started, state.get("State") == "dead" or not read_allocation(allocation).live

    async def _task(self, task: str) -> None:
        allocation, started, over = await self._state(task)
        while self.follow and not started and not over:
            await asyncio.sleep(_EVERY)
            allocation, started, over = await self._state(task)
        if not started:
            return
        self.tell(f"==> {task}")
        if self.follow and not over:
            await asyncio.gather(*(self._follow(allocation, task, stream) for stream in _STREAMS))
            return
        for stream in _STREAMS:
            self._print(await self._whole(allocation, task, stream))

    async def _follow(self, allocation: str, task: str, stream: str) -> None:
        nomad, heard = self.session.nomad, time.monotonic()
        url = nomad.url(f"client/fs/logs/{allocation}", _query(task, stream) | {"follow": "true"})

        async def relay() -> None:
            nonlocal heard
            chunks, rest = self.session.transport.chunks(Call("GET", url, nomad.headers(), route=nomad.api.route)), b""
            async with contextlib.aclosing(chunks):
                async for chunk in chunks:
                    lines, end, rest = (rest + chunk).rpartition(b"\n")
                    self._print(lines + end)
                    heard = time.monotonic()

        relaying = asyncio.create_task(relay())
        try:
            while not (await self._state(task))[2]:
                if relaying.done():
                    await self._whole(allocation, task, stream)  # it words a refusal better
                    raise NarcError(f"Nomad broke off the log of {task}: {relaying.exception() or 'no reason given'}")
                await asyncio.sleep(_EVERY)
            heard = time.monotonic()
            while time.monotonic() < heard + _QUIET:
                await asyncio.sleep(_QUIET / 4)
        finally:
            relaying.cancel()
        # A last line with no end has not been relayed.
        self._print((await self._whole(allocation, task, stream)).rpartition(b"\n")[2])

    async def _whole(self, allocation: str, task: str, stream: str) -> bytes:
        nomad = self.session.nomad
        url = nomad.url(f"client/fs/logs/{allocation}", _query(task, stream))
        try:
            return (await nomad.api.send("read logs", "GET", url, nomad.headers(), timeout=60)).body
        except ApiError as error:
            if error.status in (404, 500):
                raise NarcError(f"{_COLLECTED.format(task)} ({error})") from None
            raise

    def _print(self, output: bytes) -> None:
        # A job writes to its console what it likes.
        if text := printable(output.decode(errors="replace"), keep="\t\n"):
            self.write(text.removesuffix("\n"))


def _query(task: str, stream: str) -> dict[str, str]:
    return {"task": task, "type": stream, "origin": "start", "offset": "0", "plain": "true"}


def _stage(task: Mapping[str, Any]) -> int:
    lifecycle = task.get("Lifecycle") or {}
    return 1 if lifecycle.get("Sidecar") else {"prestart": 0, "poststop": 2}.get(lifecycle.get("Hook", ""), 1)


def _verdict(raw: Mapping[str, Any]) -> str:
    allocation = read_allocation(raw)
    outcome = allocation.outcome
    how = "is running" if allocation.live else "was stopped" if outcome.stopped else "ended"
    code = f" with exit code {outcome.code}" if outcome.code is not None else ""
    detail = "it ran out of memory" if outcome.oom else "its node was lost" if outcome.lost else outcome.detail
    return f"Allocation {allocation.id[:8]} on {allocation.node} {how}{code}{': ' if detail else ''}{detail}"
