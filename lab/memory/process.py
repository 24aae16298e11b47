"""A narc process: the real replica, on a wire that can be cut at any call."""

import asyncio
import contextlib
import random
import time
from collections.abc import AsyncGenerator, Awaitable, Callable

from lab.memory.nomad import MemoryNomad
from lab.wire import Request, Response
from narc.config import Config
from narc.http import Call, Reply
from narc.service.metrics import Metrics
from narc.service.replica import Replica
from narc.service.report import Report, RunnerReport, ScaleSetReport, report

ENV = {"NOMAD_ADDR": "http://nomad.test:4646"}


class Wire:
    """A Transport to handlers in memory."""

    def __init__(self, deliver: Callable[[Request], Awaitable[Response]], nomad: MemoryNomad) -> None:
        self.cut = False
        self.on_send: Callable[[Request], None] = lambda request: None
        self._deliver, self._nomad = deliver, nomad
        self._writes: list[asyncio.Task[Response]] = []

    async def send(self, call: Call) -> Reply:
        request = Request(call.method, call.url, {k.lower(): v for k, v in call.headers.items()}, call.body or b"")
        if self.cut:
            raise ConnectionError("no route")
        self.on_send(request)
        if call.method == "GET":
            response = await self._travel(request)
        else:
            # A write that has left lands, even if its sender dies or gives up.
            self._writes.append(write := asyncio.create_task(self._travel(request)))
            write.add_done_callback(lambda _: write.cancelled() or write.exception())
            response = await asyncio.shield(write)
        return Reply(response.status, {k.lower(): v for k, v in response.headers.items()}, response.body)

    async def _travel(self, request: Request) -> Response:
        await asyncio.sleep(random.uniform(0.001, 0.01))
        response = await self._deliver(request)
        await asyncio.sleep(random.uniform(0.001, 0.01))
        return response

    async def chunks(self, call: Call) -> AsyncGenerator[bytes, None]:
        if (await self.send(call)).status != 200:
            raise ConnectionError("refused")
        async with contextlib.aclosing(self._nomad.events(from_the_start="index" not in call.url.query)) as events:
            async for line in events:
                if not self.cut:
                    yield line


class Process:
    def __init__(self, config: Config, wire: Wire) -> None:
        self.wire, self.metrics = wire, Metrics()
        self.replica = Replica(config, ENV, wire, self.metrics)
        self.stopping = asyncio.Event()
        self.task = asyncio.create_task(self.replica.run(self.stopping))

    async def stop(self) -> None:
        self.stopping.set()
        await self.task

    def kill(self) -> None:
        self.wire.cut = True
        self.task.cancel()

    @property
    def report(self) -> Report:
        return report(self.replica, time.time())

    @property
    def leads(self) -> bool:
        """Whether it is the leader, and in touch with everything."""
        return bool(self.report["scalesets"]) and not self.report["troubles"]

    def scale_set(self, name: str = "linux") -> ScaleSetReport:
        return next(each for each in self.report["scalesets"] if each["name"] == name)

    def runners(self, *states: str) -> list[RunnerReport]:
        runners = [runner for each in self.report["scalesets"] for runner in each["runners"]]
        return [runner for runner in runners if not states or runner["state"] in states]
