"""All that the leading replica runs: the mirror of Nomad, each target's watch and each scale set's loop."""

import asyncio
import contextlib
import functools
from typing import NoReturn

import structlog

from narc.config import Config, Target
from narc.core.names import runner_prefix, scale_set_key
from narc.forges import Forge, open_forge
from narc.http import Link, Transport
from narc.nomad.client import Nomad
from narc.nomad.cluster import Cluster
from narc.nomad.mirror import Mirror
from narc.nomad.state import Store
from narc.service.hands import Identity
from narc.service.journal import Journal
from narc.service.metrics import Metrics
from narc.service.scaler import Scaler
from narc.service.turns import Turns


class Leader:
    def __init__(self, config: Config, nomad: Nomad, transport: Transport, metrics: Metrics) -> None:
        self.link = Link("nomad")
        self.mirror = Mirror(nomad, self._wake)
        self.scalers: dict[str, Scaler] = {}
        self._config, self._transport, self._metrics = config, transport, metrics
        self._cluster = Cluster(nomad, self.mirror)
        self._store = Store(nomad, config.nomad.state_variable)
        self._tasks = asyncio.TaskGroup()
        self._loops: dict[str, asyncio.Task[None]] = {}
        self._targets: dict[tuple[str, str], tuple[Forge, Turns, asyncio.Task[NoReturn]]] = {}
        self._changed = asyncio.Event()

    def configure(self, config: Config) -> None:
        self._config = config
        self._changed.set()

    async def run(self) -> None:
        try:
            async with self._tasks:
                self._tasks.create_task(self.mirror.watch())
                await self.link.keep(self._follow_configuration)
        finally:
            for scaler in self.scalers.values():
                scaler.journal.close()

    async def settle(self, timeout: float) -> None:
        """Start nothing more, and let the launches under way finish."""
        for scaler in self.scalers.values():
            scaler.paused = True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while any(scaler.launching for scaler in self.scalers.values()):
                    await asyncio.sleep(0.02)

    async def _follow_configuration(self) -> None:
        self._changed.clear()
        if not self._store.loaded:
            await self._store.load()
        wanted = {
            scale_set_key(target.url, settings.name): target.model_copy(update={"scaleset": (settings,)})
            for target in self._config.target
            for settings in target.scaleset
        }
        await self._forget_ended(wanted)
        for key, target in wanted.items():
            await self._store.record(key).set_target(target)
        records = self._store.records.items()
        leaving = {key: record.target for key, record in records if key not in wanted and record.get("settings")}
        for key, target in (leaving | wanted).items():
            await self.mirror.follow_job(target.scaleset[0].job)
            self._serve(key, target, leaving=key in leaving)
        for target in self._config.target:
            self._target(target)[0].configure(target)
        for name, (forge, _, watch) in list(self._targets.items()):
            if not any(scaler.forge is forge for scaler in self.scalers.values()):
                watch.cancel()
                del self._targets[name]
        self.link.works()
        await self._changed.wait()

    async def _forget_ended(self, wanted: dict[str, Target]) -> None:
        for key, loop in list(self._loops.items()):
            scaler = self.scalers[key]
            if loop.done() or (key in wanted and wanted[key].forge != scaler.identity.forge):
                loop.cancel()
                await self._store.delete(key)
                scaler.journal.log.info("scale set wound down")
                scaler.journal.close()
                del self._loops[key], self.scalers[key]

    def _serve(self, key: str, target: Target, *, leaving: bool) -> None:
        (settings,) = target.scaleset
        if key not in self.scalers:
            prefix = runner_prefix(self._store.deployment, target.url, settings.name)
            identity = Identity(key=key, target=target.url, forge=target.forge, name=settings.name, prefix=prefix)
            forge, turns, _ = self._target(target)
            journal = Journal(self._metrics, target.url, settings.name)
            scaler = Scaler(identity, settings, forge, self._store.record(key), self._cluster, turns, journal)
            with structlog.contextvars.bound_contextvars(target=target.url, scaleset=settings.name):
                self.scalers[key], self._loops[key] = scaler, self._tasks.create_task(scaler.run(), name=settings.name)
            self._loops[key].add_done_callback(lambda _: self._changed.set())
        scaler = self.scalers[key]
        scaler.settings, scaler.leaving = settings, leaving
        scaler.wake()

    def _target(self, target: Target) -> tuple[Forge, Turns, asyncio.Task[NoReturn]]:
        name = target.forge, target.url.lower()
        if name not in self._targets:
            forge = open_forge(target, self._transport, functools.partial(self._metrics.observe_call, target.url))
            with structlog.contextvars.bound_contextvars(target=target.url):
                self._targets[name] = forge, Turns(), self._tasks.create_task(forge.watch(), name=target.url)
        return self._targets[name]

    def _wake(self, key: str | None) -> None:
        for scaler in self.scalers.values() if key is None else filter(None, [self.scalers.get(key)]):
            scaler.wake()
