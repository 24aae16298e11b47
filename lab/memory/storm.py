"""A seeded storm of jobs and faults, after which every job must have run and nothing may be left."""

import asyncio
import random
from collections.abc import Callable
from typing import Any

from lab.memory.process import Process
from lab.memory.referee import FOREIGN
from lab.memory.world import AnyJob, World
from lab.wire import Request

LENGTH = 40  # seconds
_FAULTS: list[dict[str, Any]] = [
    {"status": 500},
    {"status": 429, "headers": {"retry-after": "3"}},
    {"reset": True},
    {"hang": True},
    {"lose_reply": True},
    {"lose_reply": True, "status": 502},
    {"latency": 1.0},
]


class Storm:
    def __init__(self, world: World) -> None:
        self.world = world
        self.forges = random.choice([["github"], ["github"], ["gitea"], ["github", "gitea"]])
        self.warm, self.max = random.choice([0, 0, 1, 2]), random.randint(1, 5)
        self.jobs: list[AnyJob] = []
        self.doomed: set[str] = set()  # runners that the storm itself has ended
        self.replicas = random.choice([1, 2])
        self.alive: list[Process] = []

    def targets(self, warm: int) -> list[dict[str, object]]:
        settings = {"max": self.max, "warm": warm, "idle_timeout": "2s", "start_timeout": "15s", "end_timeout": "5s"}
        return [self.world.target(forge, **settings) for forge in self.forges]

    async def play(self) -> None:
        world = self.world
        foreign = self._set_the_scene()
        weather = {
            self._queue: 10,
            self._spoil_calls: 8,
            self._clear: 3,
            self._cancel: 2,
            self._kill_at_a_call: 1,
            self._hand_over: 1,
            self._cut_off: 0.5,
            self._end_a_machine: 2,
            self._upset_nomad: 2,
            self._upset_github: 2,
            self._resize: 1,
        }
        end = asyncio.get_running_loop().time() + LENGTH
        while asyncio.get_running_loop().time() < end:
            self._keep_replicas()
            (event,) = random.choices(list(weather), list(weather.values()))
            event()
            await asyncio.sleep(random.expovariate(1))
        self._calm()

        def settled(condition: Callable[[], bool]) -> Callable[[], bool]:
            return lambda: self._keep_replicas() or condition()

        await world.until(settled(lambda: all(job.result for job in self.jobs)), 600, every=1)
        lost = [job for job in self.jobs if job.result == "failed" and job.runner not in self.doomed]
        assert not lost, lost
        self.warm = 0
        self._resize()
        await world.until(settled(lambda: world.leftovers() == foreign), 180, every=1)

    def _set_the_scene(self) -> list[str]:
        world, switches = self.world, self.world.github.switches
        world.boot = random.choice([0.1, 1, 4])
        world.gitea.version = random.choice(["1.25.5", "1.26.0"])
        world.gitea.zombie_timeout = switches.lost_job_after = 20
        for name in "acquire", "bom", "nulls", "flip_key_case", "never_busy", "numeric_status", "serve_lapsed":
            setattr(switches, name, random.random() < 0.3)
        switches.delete_missing_runner = random.choice([204, 404])
        world.github.mint("acme", FOREIGN, FOREIGN)
        world.gitea.add_runner(FOREIGN, [FOREIGN])
        world.nomad.variables.items[f"nomad/jobs/runner/{FOREIGN}"] = {"jitconfig": "", "forge": "github"}
        world.nomad.register(FOREIGN, size=10**6)
        world.nomad.dispatch(FOREIGN, {"runner_name": FOREIGN, "narc_target": FOREIGN, "narc_scaleset": "linux"})
        return world.leftovers()

    def _keep_replicas(self) -> bool:
        self.alive = [process for process in self.alive if not process.task.done()]
        while len(self.alive) < self.replicas:
            self.alive.append(self.world.spawn(*self.targets(self.warm)))
        assert sum(process.replica.lease.held for process in self.alive) <= 1, "two leaders"
        return False

    def _queue(self) -> None:
        forge = random.choice(self.forges)
        for _ in range(random.choice([1, 1, 1, 3])):
            self.jobs.append(self.world.queue(forge, f"sleep {random.choice([0.1, 1, 3, 8])}"))

    def _cancel(self) -> None:
        for job in self.jobs[-random.randint(1, 3) :]:
            self.world.cancel(job)

    def _spoil_calls(self) -> None:
        server = random.choice([self.world.nomad, *(getattr(self.world, forge) for forge in self.forges)])
        method = random.choice(["*", "GET", "POST", "POST", "PUT", "DELETE"])
        server.faults.add(method, times=random.choice([1, 1, 3, 10]), **random.choice(_FAULTS))

    def _clear(self) -> None:
        for server in self.world.nomad, self.world.github, self.world.gitea:
            server.faults.clear()
        self.world.nomad.lose_events = 0
        self.world.nomad.resize(1000)
        self.world.breakdown = lambda: None

    def _kill_at_a_call(self) -> None:
        process, writes = random.choice(self.alive), iter(range(random.randint(0, 6), -1, -1))

        def count_down(request: Request) -> None:
            if request.method != "GET" and not next(writes, 0):
                process.kill()

        process.wire.on_send = count_down

    def _hand_over(self) -> None:
        random.choice(self.alive).stopping.set()

    def _cut_off(self) -> None:
        wire = random.choice(self.alive).wire
        wire.cut = True
        asyncio.get_running_loop().call_later(random.uniform(1, 25), setattr, wire, "cut", False)

    def _end_a_machine(self) -> None:
        nomad = self.world.nomad
        if running := [(child, each) for child in nomad.children() for each in nomad.live(child["ID"])]:
            child, allocation = random.choice(running)
            if allocation["DesiredStatus"] == "run":
                self.doomed.add(child["Meta"]["runner_name"])
                nomad.crash(allocation) if random.random() < 0.4 else nomad.evict(
                    allocation, lost=random.random() < 0.5
                )

    def _upset_nomad(self) -> None:
        world = self.world
        upsets: list[Callable[[], object]] = [
            world.nomad.drop_streams,
            lambda: world.nomad.register("runner"),
            lambda: world.nomad.resize(random.randint(0, 2)),
            lambda: setattr(world.nomad, "lose_events", 0.5),
            lambda: setattr(world, "breakdown", lambda: random.choice([None, 0, 1])),
        ]
        random.choice(upsets)()

    def _upset_github(self) -> None:
        github = self.world.github
        upsets: list[Callable[[], object]] = [
            github.expire_tokens,
            lambda: github.scale_set("acme", "linux") and github.evict_session("acme", "linux"),
            lambda: setattr(github.switches, random.choice(["lose_events", "repeat_events", "delay_events"]), 0.5),
            lambda: setattr(github.switches, "empty_runner_list", not github.switches.empty_runner_list),
        ]
        random.choice(upsets)()

    def _resize(self) -> None:
        self.warm = self.warm and random.randint(0, 2)
        for process in self.alive:
            self.world.reload(process, *self.targets(self.warm))

    def _calm(self) -> None:
        self._clear()
        switches = self.world.github.switches
        switches.lose_events = switches.repeat_events = switches.delay_events = switches.empty_runner_list = False
        for process in self.alive:
            process.wire.on_send = lambda request: None
