"""One copy of the service. It leads while it holds the lock, and stands by otherwise."""

import asyncio
import functools
from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass

import structlog

from narc.config import Config
from narc.errors import NarcError
from narc.http import Call, Reply, Transport
from narc.nomad.client import Nomad
from narc.nomad.lease import Lease
from narc.service.leader import Leader
from narc.service.metrics import Metrics

log = structlog.get_logger()


@dataclass(frozen=True)
class WhileLeading:
    """Refuses calls once the lease has run out. A process that was frozen runs its tasks before its timers."""

    transport: Transport
    lease: Lease

    async def send(self, call: Call) -> Reply:
        if not self.lease.held:
            raise ConnectionError("this replica no longer leads")
        return await self.transport.send(call)

    def chunks(self, call: Call) -> AsyncGenerator[bytes, None]:
        return self.transport.chunks(call)


class Replica:
    def __init__(self, config: Config, env: Mapping[str, str], transport: Transport, metrics: Metrics) -> None:
        self.config = config
        self.config_error: str | None = None  # why the last reload was refused
        self.leader: Leader | None = None
        connect = functools.partial(
            Nomad, env, config.nomad.namespace, observe=functools.partial(metrics.observe_call, "")
        )
        # The lease has a client of its own, so that no burst of launches can delay a renewal.
        self.lease = Lease(connect(transport), config.nomad.state_variable)
        self._transport = WhileLeading(transport, self.lease)
        self._nomad, self._metrics = connect(self._transport), metrics

    def configure(self, config: Config) -> None:
        if (config.nomad, config.listen) != (self.config.nomad, self.config.listen):
            raise NarcError("listen and [nomad] cannot change on a reload; restart narc")
        self.config = config
        if self.leader:
            self.leader.configure(config)

    async def run(self, stop: asyncio.Event) -> None:
        """Serve until `stop` is set, then hand over, leaving every runner running."""
        async with asyncio.TaskGroup() as tasks:
            campaign = tasks.create_task(self.lease.link.keep(self._lead_if_free))
            await stop.wait()
            if self.leader:
                await self.leader.settle(timeout=1)
            campaign.cancel()
        await self.lease.release()

    async def _lead_if_free(self) -> None:
        if not await self.lease.acquire():
            return
        log.info("leading")
        self.leader = Leader(self.config, self._nomad, self._transport, self._metrics)
        try:
            async with asyncio.TaskGroup() as tasks:
                leading = tasks.create_task(self.leader.run())
                await self.lease.hold()
                self.lease.link.trouble = "nomad: the lock could not be renewed"
                log.warning("no longer leading: the lock could not be renewed")
                leading.cancel()
        finally:
            self.leader = None
