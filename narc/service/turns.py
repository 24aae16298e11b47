"""Lets scale sets with older work launch first."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

LONGEST_WAIT = 0.15  # older work goes first, but cannot hold up the rest


class Turns:
    def __init__(self) -> None:
        self._launches: dict[asyncio.Future[None], int] = {}

    @contextlib.asynccontextmanager
    async def take(self, seniority: int | None) -> AsyncIterator[None]:
        if seniority is None:
            yield
            return
        mine = asyncio.get_running_loop().create_future()
        self._launches[mine] = seniority
        try:
            await asyncio.sleep(0)  # for the other scale sets that the same poll has woken
            if older := [launch for launch, other in self._launches.items() if other < seniority]:
                await asyncio.wait(older, timeout=LONGEST_WAIT)
            yield
        finally:
            del self._launches[mine]
            mine.set_result(None)
