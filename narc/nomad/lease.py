"""Leadership, as a lock on a Nomad Variable."""

import asyncio
import contextlib
import random
import uuid

from narc.errors import NarcError
from narc.http import Link
from narc.nomad.client import Nomad

TTL = 10  # the least that Nomad takes; it frees a silent holder's lock after twice this and the lock delay
RENEW_EVERY = 2
ASK_EVERY = 1


class Lease:
    def __init__(self, nomad: Nomad, state_variable: str) -> None:
        self.link = Link("nomad")
        self._nomad, self._path = nomad, f"var/{state_variable}/lock"
        self._id = ""  # of a lock that may be ours: with an id of our own choosing, a lost reply loses no lock
        self._expires = 0.0

    @property
    def held(self) -> bool:
        return _now() < self._expires

    async def acquire(self) -> bool:
        """Try once, and pause if another replica leads."""
        if not (self._id and await self._claim("renew")):
            # Never the old id: Nomad would take it, and still release it when its lock delay ends.
            self._id = str(uuid.UUID(int=random.getrandbits(128)))
            await self._claim("acquire")
        self.link.works()
        if not self.held:
            await asyncio.sleep(ASK_EVERY)
        return self.held

    async def hold(self) -> None:
        """Renew the lock, and return once it cannot be relied on."""
        while self.held:
            await asyncio.sleep(min(RENEW_EVERY, self._expires - _now()))
            with contextlib.suppress(NarcError):
                await self._claim("renew")

    async def release(self) -> None:
        self._expires = 0
        if self._id:
            with contextlib.suppress(NarcError):
                await self._call("release", {"Lock": {"ID": self._id}})

    async def _claim(self, verb: str) -> bool:
        sent = _now()
        lock = {"ID": self._id, "TTL": f"{TTL}s", "LockDelay": "1s"}
        granted = await self._call(verb, {"Items": {"format": "1"}, "Lock": lock})
        self._id, self._expires = (self._id, sent + TTL) if granted else ("", 0)
        return granted

    async def _call(self, verb: str, body: object) -> bool:
        url, headers = self._nomad.url(self._path, {f"lock-{verb}": ""}), self._nomad.headers()
        reply = await self._nomad.api.send(f"{verb} lock", "PUT", url, headers, body, absent=[404, 409], timeout=4)
        return reply.status == 200


def _now() -> float:
    """A clock that nobody can set back."""
    return asyncio.get_running_loop().time()
