"""GitHub's jobs, runners and scale sets, and how they move. Dicts stand in for sets, to keep their order."""

import asyncio
import contextlib
import itertools
import random
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from lab.github import shapes
from lab.github.shapes import Json
from lab.github.switches import Switches
from lab.github.tokens import new_id


class Timer:
    """At most one pending call."""

    _handle: asyncio.TimerHandle | None = None

    def start(self, seconds: float, function: Callable[[], object]) -> None:
        self.cancel()
        self._handle = asyncio.get_running_loop().call_later(seconds, function)

    def cancel(self) -> None:
        if self._handle:
            self._handle.cancel()


class Bell:
    """Wakes long polls."""

    def __init__(self) -> None:
        self._rung = asyncio.Event()

    def ring(self) -> None:
        self._rung.set()
        self._rung.clear()

    async def wait(self, condition: Callable[[], object], seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not condition():
                    await self._rung.wait()


@dataclass(eq=False)
class Job:
    scope: str
    labels: list[str]
    script: str
    name: str
    repository: str
    request_id: int
    id: str = field(default_factory=new_id)
    # Queued jobs belong to no scale set yet; available ones wait to be acquired, and assigned ones for a runner.
    state: Literal["queued", "available", "assigned", "running", "completed"] = "queued"
    runner: str | None = None
    result: str | None = None  # succeeded, failed or canceled
    lost: bool = False  # it failed because its runner went silent or vanished
    log: str = field(default="", repr=False)
    queued_at: float = field(default_factory=lambda: time.time())
    assigned_at: float | None = None
    started_at: float | None = None
    ended_at: float | None = None
    canceling: bool = False
    reassignments: int = 0
    scale_set: "ScaleSet | None" = field(default=None, repr=False)
    timer: Timer = field(default_factory=Timer, repr=False)


@dataclass(eq=False)
class Runner:
    """A registration."""

    id: int
    name: str
    scale_set: "ScaleSet" = field(repr=False)
    client_id: str = field(default_factory=new_id, repr=False)
    created_on: str = field(default_factory=lambda: shapes.stamp(time.time()), repr=False)
    online: bool = False
    job: Job | None = None
    removed: bool = False
    unaware: bool = False  # its process is never told that it was removed
    connected_at: float | None = None
    disconnected: bool = False
    notify: Callable[[], None] = field(default=lambda: None, repr=False)  # tells its process of a change

    @property
    def busy(self) -> bool:
        return self.job is not None and self.job.state == "running"


@dataclass(eq=False)
class Session:
    owner: str
    scale_set: "ScaleSet" = field(repr=False)
    id: str = field(default_factory=new_id)
    polled_at: float = field(default_factory=lambda: time.time())
    state: Literal["open", "lapsed", "closed", "evicted"] = "open"


class ScaleSet:
    def __init__(self, scope: "Scope", name: str, labels: list[str], group: int) -> None:
        self.scope, self.switches, self.id = scope, scope.switches, next(scope.set_ids)
        self.name, self.labels, self.group = name, labels, group
        self.disable_update, self.deleted, self.created_at = False, False, time.time()
        self.capacity: float | None = None  # None until the first poll, and nothing is assigned before
        self.session: Session | None = None
        self.available: dict[int, Job] = {}  # by request id
        self.assigned: dict[int, Job] = {}
        self.running: dict[int, Runner] = {}
        self.runners: dict[int, Runner] = {}  # by runner id
        self.idle: dict[int, Runner] = {}
        self.listening: dict[int, Runner] = {}  # the idle ones that can be handed a job right now
        self.offers: deque[Json] = deque()
        self.events: deque[Json] = deque()
        self.messages: deque[Json] = deque()  # not yet acknowledged; the first blocks the rest
        self.message_ids = itertools.count(1)
        self.last_statistics = shapes.statistics(self)
        self.bell = Bell()

    def __repr__(self) -> str:
        return f"<scale set {self.id} {self.name!r} of {self.scope.name}>"

    def has_room(self) -> bool:
        return len(self.available) + len(self.assigned) + len(self.running) < (self.capacity or 0)

    def set_capacity(self, capacity: float) -> None:
        before, self.capacity = self.capacity, capacity
        if before is None or (capacity > before and self.switches.rematch_on_raise):
            self.scope.match()

    def end_session(self, how: Literal["lapsed", "closed", "evicted"]) -> None:
        if self.session:
            self.session.state, self.session = how, None
            self.bell.ring()

    def offer(self, job: Job) -> None:
        job.state, job.scale_set, self.available[job.request_id] = "available", self, job
        self.offers.append(shapes.event("JobAvailable", job, self.switches))
        self.bell.ring()

    def acquire(self, request_id: int) -> bool:
        if not (job := self.available.get(request_id)):
            return False
        if random.random() < self.switches.lose_acquires:
            job.timer.start(1, lambda: self.offer(job))
            return False
        self.assign(self.available.pop(request_id))
        return True

    def assign(self, job: Job) -> None:
        job.state, job.scale_set, job.assigned_at = "assigned", self, time.time()
        self.assigned[job.request_id] = job
        self._emit("JobAssigned", job)
        job.timer.cancel()
        if job.reassignments < 3:
            job.timer.start(self.switches.reassign_after, lambda: self._reassign(job))
        self._hand_out()

    def _reassign(self, job: Job) -> None:
        job.reassignments += 1
        self._emit("JobCompleted", job, result="canceled", runnerId=0, runnerName="")
        self.assign(job)

    def set_online(self, runner: Runner, online: bool, *, listening: bool = False) -> None:
        runner.online = online and not runner.removed
        self.idle.pop(runner.id, None)
        self.listening.pop(runner.id, None)
        if runner.online and not runner.job:
            self.idle[runner.id] = runner
            if listening:
                self.listening[runner.id] = runner
                self._hand_out()

    def _hand_out(self) -> None:
        while self.assigned and self.listening:
            self.start(random.choice(list(self.listening.values())))

    def start(self, runner: Runner) -> Job:
        """Give the runner the job that has waited longest."""
        job = runner.job = self.assigned.pop(next(iter(self.assigned)))
        job.state, job.runner, job.started_at = "running", runner.name, time.time()
        job.timer.cancel()
        self.running[job.request_id] = runner
        self.set_online(runner, True)
        self._emit("JobStarted", job, runnerId=runner.id, runnerName=runner.name)
        runner.notify()
        return job

    def expect_renewal(self, job: Job) -> None:
        job.timer.start(self.switches.lost_job_after, lambda: self.scope.complete(job, "failed", lost=True))

    def release(self, job: Job) -> None:
        """Let go of a job that has ended, and of its runner."""
        self.available.pop(job.request_id, None)
        self.assigned.pop(job.request_id, None)
        runner = self.running.pop(job.request_id, None)
        number, name = (runner.id, runner.name) if runner else (0, "")
        self._emit("JobCompleted", job, result=job.result, runnerId=number, runnerName=name)
        if runner:
            self.scope.remove(runner)

    def _emit(self, kind: str, job: Job, **more: object) -> None:
        switches, event = self.switches, shapes.event(kind, job, self.switches, **more)
        for _ in range(0 if random.random() < switches.lose_events else 1 + (random.random() < switches.repeat_events)):
            if switches.delay_events:
                asyncio.get_running_loop().call_later(random.uniform(0, switches.delay_events), self._deliver, event)
            else:
                self._deliver(event)

    def _deliver(self, event: Json) -> None:
        self.events.append(event)
        if len(self.events) > self.switches.backlog:
            self.events.popleft()
        self.bell.ring()

    def post(self, body: str | None, kind: str = "RunnerScaleSetJobMessages") -> None:
        self.last_statistics = shapes.statistics(self)
        message = {"messageId": next(self.message_ids), "messageType": kind, "statistics": self.last_statistics}
        self.messages.append(message if body is None else message | {"body": body})
        self.bell.ring()

    def next_message(self) -> Json | None:
        if not self.messages and (source := self.offers or self.events):
            self.post(shapes.encode([source.popleft() for _ in range(min(50, len(source)))], self.switches))
        return self.messages[0] if self.messages else None


class Scope:
    """An enterprise, organization or repository. Each counts its scale sets and runners from 1."""

    def __init__(self, name: str, switches: Switches) -> None:
        self.name, self.switches = name, switches
        self.groups = {1: "Default"}
        self.sets: dict[int, ScaleSet] = {}
        self.runners: dict[int, Runner] = {}
        self.named: dict[str, Runner] = {}  # by lower-case name
        self.queued: dict[frozenset[str], dict[int, Job]] = {}  # by lower-case labels
        self.registered_at: list[float] = []
        self.set_ids = itertools.count(1)

    def create(self, name: str, labels: list[str], group: int = 1) -> ScaleSet:
        scale_set = ScaleSet(self, name, labels, group)
        self.sets[scale_set.id] = scale_set
        return scale_set

    def delete(self, scale_set: ScaleSet) -> None:
        """Its waiting jobs are queued again and its runners removed, though busy ones finish first."""
        del self.sets[scale_set.id]
        scale_set.deleted = True
        scale_set.bell.ring()
        for runner in [runner for runner in scale_set.runners.values() if not runner.busy]:
            self.remove(runner)
        for job in [*scale_set.assigned.values(), *scale_set.available.values()]:
            self.queue(job)

    def register(self, scale_set: ScaleSet, name: str) -> Runner:
        self.registered_at.append(time.time())
        runner = Runner(len(self.registered_at), name, scale_set)
        self.runners[runner.id] = self.named[name.lower()] = scale_set.runners[runner.id] = runner
        return runner

    def remove(self, runner: Runner) -> None:
        if runner.job and runner.busy:
            self.complete(runner.job, "failed", lost=True)
        if not runner.removed:
            runner.removed = True
            del self.runners[runner.id], self.named[runner.name.lower()], runner.scale_set.runners[runner.id]
            runner.scale_set.set_online(runner, False)
            runner.notify()

    def _line(self, job: Job) -> dict[int, Job]:
        return self.queued.setdefault(frozenset(label.lower() for label in job.labels), {})

    def queue(self, job: Job) -> None:
        job.timer.cancel()
        job.state, job.scale_set, self._line(job)[job.request_id] = "queued", None, job
        self.match()

    def match(self) -> None:
        """Give queued jobs to the scale sets that have all their labels, and room."""
        for scale_set in self.sets.values():
            labels = {label.lower() for label in scale_set.labels}
            lines = [line for wanted, line in self.queued.items() if wanted <= labels]
            while scale_set.has_room() and any(lines):
                line = min(filter(None, lines), key=lambda line: next(iter(line)))
                job = line.pop(next(iter(line)))
                (scale_set.offer if self.switches.acquire else scale_set.assign)(job)

    def cancel(self, job: Job) -> None:
        if job.scale_set and job.state == "running":
            job.canceling = True
            job.scale_set.running[job.request_id].notify()
        else:
            self.complete(job, "canceled")

    def complete(self, job: Job, result: str, *, lost: bool = False) -> None:
        if job.state == "completed":
            return
        job.timer.cancel()
        job.state, job.result, job.lost, job.ended_at = "completed", result, lost, time.time()
        self._line(job).pop(job.request_id, None)
        if job.scale_set:
            job.scale_set.release(job)
            self.match()


class World:
    """All that the simulator's APIs share."""

    def __init__(self, url: str, switches: Switches) -> None:
        self.url, self.switches = url, switches
        self.scopes: dict[str, Scope] = {}
        self.jobs: dict[str, Job] = {}
        self.credentials: dict[str, Runner] = {}  # every runner ever registered, by client id
        self.reused: list[str] = []

    def scope(self, name: str) -> Scope:
        """By the path of its URL: "acme", "acme/app" or "enterprises/big"."""
        name = name.strip("/").lower()
        if name not in self.scopes:
            self.scopes[name] = Scope(name, self.switches)
        return self.scopes[name]

    def connect(self, runner: Runner) -> bool:
        """Let a process become this runner, if none has before."""
        if runner.connected_at is not None:
            self.reused.append(runner.name)
            return False
        if not runner.removed:
            runner.connected_at = time.time()
            runner.scale_set.set_online(runner, True)
        return not runner.removed
