"""Staying in touch with a server, and knowing when narc is not."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import NoReturn

import structlog

from narc.errors import NarcError
from narc.http.wire import ApiError

log = structlog.get_logger()


class Link:
    def __init__(self, name: str) -> None:
        self.name = name
        self.trouble: str | None = f"{name}: connecting"
        self._logged = False

    def works(self) -> None:
        if self._logged:
            log.info("back in touch", link=self.name)
        self.trouble, self._logged = None, False

    async def keep(self, step: Callable[[], Awaitable[object]]) -> NoReturn:
        """Repeat `step`, which calls `works` once it has heard from the server."""
        failures = 0
        while True:
            try:
                await step()
                failures = 0
            except Exception as error:  # a reply of an unforeseen shape must not end the watch
                foreseen = isinstance(error, NarcError)
                self.trouble = str(error) if foreseen else f"{self.name}: unexpected {type(error).__name__}"
                if not self._logged:
                    log.warning("out of touch", link=self.name, error=self.trouble, exc_info=not foreseen)
                self._logged, failures = True, failures + 1
                told = error.retry_after if isinstance(error, ApiError) else 0
                await asyncio.sleep(max(told, min(4, 2 ** min(failures, 8) / 8)))
