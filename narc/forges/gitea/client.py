"""Gitea's calls for one target."""

import asyncio
import math
import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from yarl import URL

from narc import __version__
from narc.config import Target, read_secret
from narc.core.model import Registration
from narc.errors import NarcError
from narc.http import Api, ApiError, Observer, Route, Transport

CALLS_AT_ONCE = 12
OLDEST_VERSION = (1, 25)
_NEEDS = {
    "admin": "a site administrator's token with write:admin",
    "orgs": "an owner's token with write:organization",
    "repos": "the owner's token with write:repository",
    "user": "that user's token with write:user",
}


@dataclass(frozen=True, slots=True)
class Place:
    root: URL  # of the instance
    scope: str  # the REST path of the target
    version: tuple[int, ...]

    @property
    def actions(self) -> URL:
        return self.root / "api/v1" / self.scope / "actions"


@dataclass(frozen=True, slots=True)
class Page:
    rows: list[Any]
    total: int


class Client:
    def __init__(self, target: Target, transport: Transport, observe: Observer | None) -> None:
        self._api = Api("gitea", transport, at_once=CALLS_AT_ONCE, observe=observe)
        self._place: Place | None = None
        self._lock = asyncio.Lock()
        self._registration_token = ""
        self.configure(target)

    def configure(self, target: Target) -> None:
        self._target = target
        self._api.route = Route(ca_file=target.ca_file)

    async def place(self) -> Place:
        async with self._lock:
            self._place = self._place or await self._locate()
            return self._place

    async def _locate(self) -> Place:
        """A URL does not say where a sub-path ends and an owner begins, so ask, without the token."""
        origin, path = URL(self._target.url).origin(), self._target.path
        for split in range(len(path), max(len(path) - 3, -1), -1):
            root = origin.joinpath(*path[:split], encoded=True)
            reply = await self._api.send("find API", "GET", root / "api/v1/version", {}, absent=range(300, 500))
            # A Gitea that requires signing in refuses in JSON.
            if reply.status in (200, 401, 403) and "json" in reply.headers.get("content-type", ""):
                return Place(root, await self._scope(root, path[split:]), await self._version(root))
        raise NarcError(f"no Gitea answers at {self._target.url}; give the URL of the instance, an owner or a repo")

    async def _version(self, root: URL) -> tuple[int, ...]:
        text = (await self._api.call("read version", "GET", root / "api/v1/version", self._headers))["version"]
        version = tuple(map(int, re.findall(r"\d+", text)[:2])) or OLDEST_VERSION
        if version < OLDEST_VERSION:
            raise NarcError(f"Gitea {text} cannot list jobs; narc needs 1.25 or later")
        return version

    async def _scope(self, root: URL, path: Sequence[str]) -> str:
        if len(path) != 1:
            return f"repos/{'/'.join(path)}" if path else "admin"
        api = root / "api/v1"
        # A token for an org may not read users, and the other way round.
        me = await self._api.call("read user", "GET", api / "user", self._headers, absent=[403])
        return "user" if me and me["login"].lower() == path[0].lower() else f"orgs/{path[0]}"

    @property
    def _headers(self) -> dict[str, str]:
        assert self._target.auth.token_file
        return {"Authorization": f"token {read_secret(self._target.auth.token_file)}"}

    async def call(
        self,
        operation: str,
        method: str,
        path: str,
        body: object = None,
        *,
        absent: Container[int] = (),
        query: Mapping[str, str | int] | None = None,
    ) -> Any:
        """Call `<scope>/actions/<path>`."""
        place = await self.place()
        url = (place.actions / path).with_query(query)
        try:
            return await self._api.call(operation, method, url, self._headers, body, absent=absent)
        except ApiError as error:
            if error.status not in (401, 403, 404):
                raise
            self._place = None  # the next token may be another kind of owner's
            remedy = f"check the URL, and that token_file holds {_NEEDS[place.scope.split('/')[0]]}"
            raise ApiError(f"{error}; {remedy}", status=error.status) from None

    async def page(self, kind: str, **query: str | int) -> Page:
        reply = await self.call(f"list {kind}", "GET", kind, query=query)
        return Page(reply[kind] or [], reply["total_count"])

    async def everything(self, kind: str, **query: str | int) -> tuple[dict[int, Any], bool]:
        """All rows by id, and whether none can have been missed."""
        # With no page number, 1.25 gives every row in one consistent list. Later versions give the first page.
        first = await self.page(kind, limit=50, **query)
        rows, most = {row["id"]: row for row in first.rows}, first.total
        if first.rows and len(rows) < most:
            size = len(first.rows)
            # Rows move towards the first page as the list drains, so reading backwards repeats some but misses none.
            for number in range(math.ceil(most / size), 0, -1):
                page = await self.page(kind, page=number, limit=size, **query)
                rows |= {row["id"]: row for row in page.rows}
                most = max(most, page.total)
        return dict(sorted(rows.items())), len(rows) >= most

    async def runners(self) -> tuple[dict[str, Registration], bool]:
        rows, whole = await self.everything("runners")
        return {row["name"]: _registration(row) for row in rows.values()}, whole

    async def runner(self, id: int) -> Registration | None:
        row = await self.call("read runner", "GET", f"runners/{id}", absent=[404])
        return _registration(row) if row else None

    async def delete_runner(self, id: int) -> bool:
        """Returns whether it was there."""
        return await self._succeeds("delete runner", "DELETE", id)

    async def disable_runner(self, id: int) -> bool:
        """Returns whether it worked, which it does from 1.26."""
        return (await self.place()).version >= (1, 26) and await self._succeeds(
            "disable runner", "PATCH", id, {"disabled": True}
        )

    async def _succeeds(self, operation: str, method: str, id: int, body: object = None) -> bool:
        url = (await self.place()).actions / f"runners/{id}"
        return (await self._api.send(operation, method, url, self._headers, body, absent=[404, 405])).status < 300

    async def registration_token(self) -> str:
        if not self._registration_token:
            reply = await self.call("get registration token", "POST", "runners/registration-token")
            self._registration_token = reply["token"]
        return self._registration_token

    async def register(self, name: str, labels: Sequence[str]) -> Mapping[str, Any]:
        body = {"name": name, "version": f"narc-{__version__}", "labels": labels, "ephemeral": True}
        try:
            reply = await self.as_runner("Register", body | {"token": await self.registration_token()}, {})
        except ApiError as error:
            if "token" not in error.body:
                raise
            self._registration_token = ""  # someone has reset it
            reply = await self.as_runner("Register", body | {"token": await self.registration_token()}, {})
        return dict(reply["runner"])

    async def as_runner(self, method: str, body: object, headers: Mapping[str, str]) -> Any:
        url = (await self.place()).root / "api/actions/runner.v1.RunnerService" / method
        return await self._api.call(method.lower(), "POST", url, headers, body)

    async def skew(self) -> float:
        return await self._api.skew((await self.place()).root / "api/v1/version")


def _registration(row: Mapping[str, Any]) -> Registration:
    # Gitea's busy flag means only that the runner spoke in the last 10 s, so jobs are read from their own listing.
    labels = frozenset(label["name"] for label in row["labels"] or [] if not row.get("disabled"))
    return Registration(id=row["id"], online=row["status"] != "offline", labels=labels)
