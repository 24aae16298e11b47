"""A target's registered runners, as last listed and as changed since."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import NoReturn, Protocol

from narc.core.model import Registration
from narc.http import Link

_REST_PER_RUNNER = 0.002  # a long listing is asked for less often


class Source(Protocol):
    async def runners(self) -> tuple[dict[str, Registration], bool]:
        """Every runner by name, and whether the listing is sure to have missed none."""

    async def runner(self, id: int) -> Registration | None: ...


class Roster:
    def __init__(self, name: str, source: Source, changed: Callable[[], None], *, slow: float, fast: float) -> None:
        """It lists every `slow` seconds, or every `fast` seconds while it is hurried."""
        self.link = Link(name)
        self.registrations: dict[str, Registration] = {}
        self._source, self._changed, self._slow, self._fast = source, changed, slow, fast
        self._hurried = asyncio.Event()
        self._touched: set[str] = set()

    def hurry(self) -> None:
        self._hurried.set()

    def put(self, name: str, registration: Registration | None) -> None:
        """Note a change that a listing already under way may not show."""
        self._touched.add(name)
        self._set(name, registration)

    async def watch(self) -> NoReturn:
        await self.link.keep(self._list_and_rest)

    async def _list_and_rest(self) -> None:
        began = time.time()
        self._hurried.clear()
        self._touched.clear()
        listed: dict[str, Registration | None]
        found, exact = await self._source.runners()
        listed = dict.fromkeys(self.registrations) | found
        for name in [] if exact else [name for name in listed if name not in found]:
            if name not in self._touched:
                listed[name] = await self._source.runner(self.registrations[name].id)
        for name, registration in listed.items():
            if name not in self._touched:
                self._set(name, registration)
        self.link.works()
        self._changed()

        await asyncio.sleep(max(began + self._fast - time.time(), len(found) * _REST_PER_RUNNER))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._slow - self._fast):
                await self._hurried.wait()

    def _set(self, name: str, registration: Registration | None) -> None:
        if registration:
            self.registrations[name] = registration
        else:
            self.registrations.pop(name, None)
