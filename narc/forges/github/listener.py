"""Listens to a scale set's messages, whatever becomes of its session."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import NoReturn

from narc.config import ScaleSet
from narc.forges.github import scale_set
from narc.forges.github.client import SETS, Client
from narc.forges.github.ledger import Ledger
from narc.forges.github.replies import Event, Listing, Message, Statistics
from narc.forges.github.session import POLL_TIMEOUT, Session, SessionLost
from narc.forges.protocol import Notes
from narc.http import ApiError, Link


class Listener:
    def __init__(self, client: Client, settings: ScaleSet, notes: Notes, wake: Callable[[], None]) -> None:
        self.link = Link("github")
        self.ledger = Ledger()
        self.settings = settings
        self.id: int | None = None  # the scale set's, once it is known to be as configured
        self.notice: str | None = None
        self.stale: str | None = None  # set while polls fail though other calls work
        self.leaving = False
        self._client, self._notes, self._wake = client, notes, wake
        self._session: Session | None = None
        self._capacity = self._failed_polls = 0
        self._verified: object = None  # the settings that the scale set was last brought in line with
        self._wait: asyncio.Timeout | None = None

    def configure(self, settings: ScaleSet, capacity: int, leaving: bool) -> None:
        before = self._shape, self._capacity, self.leaving
        self.settings, self._capacity, self.leaving = settings, capacity, leaving
        # GitHub learns the capacity only from a poll, so the one under way is cut short.
        if before != (self._shape, capacity, leaving) and self._wait and not self._wait.expired():
            self._wait.reschedule(0)

    async def watch(self) -> NoReturn:
        try:
            await self.link.keep(self._step)
        finally:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(1):
                    await self._hang_up()

    @property
    def _shape(self) -> object:
        return self.settings.labels, self.settings.runner_group

    async def _step(self) -> None:
        if self.leaving:
            await self._hang_up()
            self.stale = None
            self.link.works()
            await asyncio.sleep(1)
            return
        try:
            session = await self._connect()
            self.link.works()
            self._wake()
            await self._listen(session)
        except SessionLost:
            await self._hang_up()
            raise

    async def _connect(self) -> Session:
        missed = bool(self.link.trouble)
        if self._session and missed:
            await self._session.refresh()
        if not self._session or self._verified != self._shape:
            shape, found = self._shape, await scale_set.ensure(self._client, self.settings, self._notes)
            self.id, self._verified, self.notice = found.id, shape, None
            if not scale_set.has_labels(found, self.settings):
                kept = ", ".join(label.name for label in found.labels)
                self.notice = f"GitHub keeps the labels {kept}; to change them, delete the scale set there or rename it"
        assert self.id is not None
        if not self._session or self._session.scale_set != self.id:
            self._session, missed = await Session.open(self._client, self.id, self._notes), True
        # Before any other call, since a successor can end this session only by its saved id.
        await self._notes.save(session=self._session.id)
        if missed:
            await self._recount(self._session, self._session.statistics)
        return self._session

    async def _listen(self, session: Session) -> None:
        began = time.time()
        try:
            async with asyncio.timeout(None) as self._wait:
                message = await session.poll(self._capacity)
        except TimeoutError:
            return
        except ApiError as error:
            if error.status in (400, 403, 404) and not error.transient:
                raise SessionLost(str(error)) from None
            # Opening or refreshing a session proves nothing about polls, so this stands until one succeeds.
            self._failed_polls += 1
            self.stale = str(error) if self._failed_polls > 1 or time.time() - began > POLL_TIMEOUT - 1 else None
            raise
        finally:
            self._wait = None
        self.stale, self._failed_polls = None, 0
        if message and not session.is_repeat(message):
            await self._handle(session, message)
            return
        await (session.acknowledge(message) if message else self._check_up(session))
        await asyncio.sleep(began + 0.25 - time.time())  # a server that answers at once must not make this spin

    async def _handle(self, session: Session, message: Message) -> None:
        events, now = message.events, time.time()
        self.ledger.count(message.statistics)
        for event in events:
            self.ledger.record(event, now)
        self._wake()
        # Acquired before it is acknowledged, an offer survives a crash.
        await self._acquire(session, [event for event in events if event.message_type == "JobAvailable"])
        await session.acknowledge(message)

    async def _check_up(self, session: Session) -> None:
        """A quiet queue may hide a lost message or a deleted scale set."""
        found = await scale_set.read(self._client, session.scale_set)
        if not found:
            raise SessionLost("the scale set is gone from GitHub")
        await self._recount(session, found.statistics)
        self.ledger.after_a_quiet_poll()
        if self.notice:
            self._verified = None

    async def _recount(self, session: Session, statistics: Statistics | None) -> None:
        self.ledger.count(statistics)
        if statistics and statistics.total_available_jobs:
            path = f"{SETS}/{session.scale_set}/acquirablejobs"
            with contextlib.suppress(ApiError):  # messages bring offers too, so this must not stop the polls
                offers = Listing.model_validate(await self._client.call("list offers", "GET", path) or {})
                await self._acquire(session, [Event.model_validate(offer) for offer in offers.value])

    async def _acquire(self, session: Session, offers: list[Event]) -> None:
        if self._capacity:  # no call gives a job back
            await session.acquire(offer.runner_request_id for offer in offers)

    async def _hang_up(self) -> None:
        session, self._session = self._session, None
        if session:
            await session.close()
