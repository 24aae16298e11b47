"""A scale set's message session."""

import contextlib
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Self

from yarl import URL

from narc.errors import NarcError
from narc.forges.github import replies
from narc.forges.github.client import SETS, Client
from narc.forges.protocol import Notes
from narc.http import ApiError

POLL_TIMEOUT = 65  # GitHub holds a poll for about 50 s


class SessionLost(NarcError):
    """GitHub no longer knows the session, or its scale set."""


class Session:
    def __init__(self, client: Client, scale_set: int, reply: object) -> None:
        self.scale_set = scale_set
        self._client = client
        self._state = replies.Session.model_validate(reply)
        self._last_message: int | None = None

    @classmethod
    async def open(cls, client: Client, scale_set: int, notes: Notes) -> Self:
        path = f"{SETS}/{scale_set}/sessions"
        if stale := notes.get("session"):
            # Left alone, a dead process's session would shut this one out for a minute or more.
            with contextlib.suppress(ApiError):
                await client.call("close session", "DELETE", f"{path}/{stale}", absent=[400, 404])
        try:
            return cls(client, scale_set, await client.call("open session", "POST", path, {"ownerName": "narc"}))
        except ApiError as error:
            if error.status == 409:
                held = "another process holds the scale set's session at GitHub; narc takes over once it lets go"
                raise NarcError(held) from None
            raise

    @property
    def id(self) -> str:
        return self._state.session_id

    @property
    def statistics(self) -> replies.Statistics | None:
        """As of opening, or the last refresh."""
        return self._state.statistics

    async def refresh(self) -> None:
        reply = await self._client.call("refresh session", "PATCH", self._path, absent=[400, 404])
        if not reply:
            raise SessionLost("GitHub has ended the scale set's session")
        self._state = replies.Session.model_validate(reply)

    async def close(self) -> None:
        with contextlib.suppress(NarcError):
            await self._client.call("close session", "DELETE", self._path)

    async def poll(self, capacity: int) -> replies.Message | None:
        def send() -> Awaitable[Any]:
            url = self._queue.extend_query({"lastMessageId": self._last_message} if self._last_message else {})
            headers = self._headers | {"X-ScaleSetMaxCapacity": str(capacity)}
            return self._client.polls.call("poll", "GET", url, headers, timeout=POLL_TIMEOUT)

        reply = await self._with_token(send)
        return replies.Message.model_validate(reply) if reply else None

    def is_repeat(self, message: replies.Message) -> bool:
        return self._last_message is not None and message.message_id <= self._last_message

    async def acknowledge(self, message: replies.Message) -> None:
        def send() -> Awaitable[Any]:
            url = (self._queue / str(message.message_id)).with_query(self._queue.query)
            return self._client.polls.call("acknowledge", "DELETE", url, self._headers, absent=[404])

        await self._with_token(send)
        self._last_message = max(message.message_id, self._last_message or 0)

    async def acquire(self, requests: Iterable[int]) -> None:
        """Claim jobs, as GHES requires. Those that another scale set has won are no loss."""
        if ids := list(requests):
            path = f"{SETS}/{self.scale_set}/acquirejobs"
            await self._with_token(
                lambda: self._client.call(
                    "acquire jobs", "POST", path, ids, token=self._state.message_queue_access_token, absent=[400, 409]
                )
            )

    async def _with_token(self, send: Callable[[], Awaitable[Any]]) -> Any:
        try:
            return await send()
        except ApiError as error:
            if error.status != 401:
                raise
        await self.refresh()
        return await send()

    @property
    def _path(self) -> str:
        return f"{SETS}/{self.scale_set}/sessions/{self.id}"

    @property
    def _queue(self) -> URL:
        if not self._state.message_queue_url:
            raise SessionLost("GitHub gave the session no message queue")
        return URL(self._state.message_queue_url, encoded=True)

    @property
    def _headers(self) -> dict[str, str]:
        token = self._state.message_queue_access_token
        return {"Authorization": f"Bearer {token}", "Accept": "application/json; api-version=6.0-preview"}
