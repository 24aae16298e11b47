"""Everything around narc, and a referee that checks the invariants as each call lands."""

import asyncio
import json
import random
import tempfile
import time
from collections.abc import Awaitable, Callable, MutableMapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import structlog
from structlog.testing import capture_logs

from lab import github
from lab.memory import clock, gitea
from lab.memory.nomad import MemoryNomad
from lab.memory.process import Process, Wire
from lab.memory.referee import Referee
from lab.memory.scheduler import Json
from lab.wire import Request, Response
from narc.config import Config

T = TypeVar("T")
AnyJob = github.Job | gitea.Job
URLS = {"github": "https://github.com/acme", "gitea": f"{gitea.URL}/acme"}


class World:
    def __init__(self, folder: Path, log: list[MutableMapping[str, Any]]) -> None:
        self.nomad = MemoryNomad(self._machine)
        self.github = github.GitHub()
        self.gitea = gitea.MemoryGitea()
        self.referee = Referee(self.nomad, self.github, self.gitea)
        self.processes: list[Process] = []
        self.puppets: dict[str, github.Puppet] = {}
        self.boot = 1.0  # seconds from a task's start until its runner connects
        self.breakdown: Callable[[], int | None] = lambda: None  # an exit code for a machine that fails to boot
        self.attentive = True  # whether GitHub's runners take jobs by themselves
        self.token_file = folder / "token"
        self.token_file.write_text(github.PAT)
        self._log = log
        self.nomad.register("runner")

    def target(self, forge: str, *scale_sets: Json, **settings: Any) -> Json:
        """A target with these scale sets, or with one named linux that has these settings."""
        defaults = {"name": "linux", "job": "runner", "max": 10}
        sets = [defaults | each for each in scale_sets or [settings]]
        return {"url": URLS[forge], "forge": forge, "auth": {"token_file": self.token_file}, "scaleset": sets}

    def config(self, targets: Sequence[Json]) -> Config:
        config = Config(target=targets)
        self.referee.allow(config)
        return config

    def spawn(self, *targets: Json) -> Process:
        self.processes.append(Process(self.config(targets), Wire(self._deliver, self.nomad)))
        return self.processes[-1]

    async def start(self, *targets: Json) -> Process:
        process = self.spawn(*targets)
        await self.until(lambda: process.leads, 120)
        return process

    def reload(self, process: Process, *targets: Json) -> None:
        process.replica.configure(self.config(targets))

    def queue(self, forge: str, script: str = "sleep 1", labels: str | Sequence[str] = "linux") -> AnyJob:
        return self.github.queue("acme", labels, script) if forge == "github" else self.gitea.queue(labels, script)

    def cancel(self, job: AnyJob) -> None:
        self.github.cancel(job) if isinstance(job, github.Job) else self.gitea.cancel(job)

    def allocation(self, runner: str | None) -> Json:
        (child,) = (child for child in self.nomad.children() if child["Meta"]["runner_name"] == runner)
        return self.nomad.live(child["ID"])[0]

    def registrations(self) -> list[str]:
        return [each.name for each in self.github.runners()] + [each.name for each in self.gitea.registered.values()]

    def leftovers(self) -> list[str]:
        variables = [path for path in self.nomad.variables.items if path.startswith("nomad/")]
        return variables + self.registrations() + [child["ID"] for child in self.nomad.children()]

    @property
    def launches(self) -> int:
        return len(self.nomad.allocations)

    def log(self, event: str) -> list[MutableMapping[str, Any]]:
        return [entry for entry in self._log if entry["event"] == event]

    def endings(self) -> list[str]:
        return [entry["reason"] for entry in self.log("runner ended")]

    async def until(self, condition: Callable[[], T | None], within: float = 30, every: float = 0.1) -> T:
        deadline = time.time() + within
        while not (value := condition()):
            assert time.time() < deadline, f"not within {within:g} s"
            await asyncio.sleep(every)
        return value

    async def succeed(self, *jobs: AnyJob, within: float = 30) -> None:
        await self.until(lambda: all(job.result for job in jobs), within)
        assert [job.result for job in jobs] == ["succeeded"] * len(jobs)

    async def tidy(self, within: float = 30) -> None:
        await self.until(lambda: not self.leftovers(), within)

    async def _deliver(self, request: Request) -> Response:
        self.referee.check(request)
        handlers = {"nomad.test": self.nomad.faults, "gitea.test": self.gitea.faults}
        return await handlers.get(request.url.host or "", self.github.faults)(request)

    async def _machine(self, child: Json) -> int:
        name = child["Meta"]["runner_name"]
        items = self.nomad.variables.items.get(f"nomad/jobs/{child['ParentID']}/{name}")
        if items is None:
            await asyncio.Event().wait()  # a template blocks for ever on a missing variable
            raise AssertionError
        if (code := self.breakdown()) is not None:
            return code
        await asyncio.sleep(self.boot)
        if items["forge"] == "gitea":
            return await self.gitea.run(items["jitconfig"])
        puppet = self.puppets[name] = self.github.connect(items["jitconfig"], takes=self.attentive)
        try:
            code = await puppet.wait()
            await asyncio.sleep(0.2)  # powering off
            return code
        finally:
            puppet.die()


def simulate(scenario: Callable[[World], Awaitable[object]], seed: int = 0) -> World:
    """Play a scenario. It fails if an invariant is broken at any point, or narc meets an error it did not foresee."""

    async def play() -> World:
        world = World(Path(folder), log)
        try:
            await scenario(world)
            assert not world.referee.breaches, world.referee.breaches
            assert not [entry for entry in log if entry.get("exc_info") or entry["event"] == "pass failed"]
            assert not any(p.task.done() and not p.task.cancelled() and p.task.exception() for p in world.processes)
            world.referee.check_silence(json.dumps([log, *(process.report for process in world.processes)]))
        except BaseException:
            print(f"seed {seed}", world.referee.breaches, world.leftovers(), *log[-150:], sep="\n")
            raise
        finally:
            for process in world.processes:
                process.kill()
        return world

    random.seed(seed)
    structlog.reset_defaults()  # a command run earlier in this process may have silenced the log
    with tempfile.TemporaryDirectory() as folder, capture_logs(processors=[_stamp]) as log:
        return clock.run(play())


def _stamp(logger: object, method: str, entry: MutableMapping[str, Any]) -> MutableMapping[str, Any]:
    return {"at": round(time.time() - clock.EPOCH, 3), **entry}
