"""One server's API, as narc calls it."""

import asyncio
import contextlib
import json
import math
import time
from collections.abc import AsyncGenerator, Callable, Container, Iterator, Mapping
from email.utils import parsedate_to_datetime
from typing import Any

import ijson
from yarl import URL

from narc import __version__
from narc.http.wire import ApiError, Call, Reply, Route, Transport

# Told of each call: the API, the operation, whether it failed, and its seconds.
Observer = Callable[[str, str, bool, float], None]

_HEADERS = {"User-Agent": f"narc/{__version__}", "Content-Type": "application/json", "Accept": "application/json"}
_LONGEST_PAUSE = 3600


class Api:
    def __init__(self, name: str, transport: Transport, *, at_once: int, observe: Observer | None = None) -> None:
        self.name = name
        self.route = Route()
        self._transport, self._observe = transport, observe
        self._slots = asyncio.Semaphore(at_once)
        self._paused_until = 0.0

    async def call(
        self,
        operation: str,
        method: str,
        url: URL,
        headers: Mapping[str, str],
        body: object = None,
        *,
        absent: Container[int] = (),
        timeout: float = 15,
    ) -> Any:
        """The reply's JSON. None if it is empty, or if its status is one of `absent`."""
        reply = await self.send(operation, method, url, headers, body, absent=absent, timeout=timeout)
        return None if reply.status in absent else self.parse(operation, reply)

    def parse(self, operation: str, reply: Reply) -> Any:
        try:
            return json.loads(reply.body) if reply.body.strip() else None
        except ValueError:
            raise ApiError(f"{self.name}: {operation}: the reply is not JSON; is the URL right?") from None

    async def send(
        self,
        operation: str,
        method: str,
        url: URL,
        headers: Mapping[str, str],
        body: object = None,
        *,
        absent: Container[int] = (),
        timeout: float = 15,
    ) -> Reply:
        call = Call(
            method, url, {**_HEADERS, **headers}, None if body is None else json.dumps(body).encode(), self.route
        )
        async with self._slots:
            began, failed = time.time(), False
            if (pause := self._paused_until - began) > 0:
                raise ApiError(
                    f"{self.name}: rate limited for {math.ceil(pause)} s more", status=429, retry_after=pause
                )
            try:
                with self._translated(operation, timeout):
                    async with asyncio.timeout(timeout):
                        reply = await self._transport.send(call)
                if reply.status >= 300 and reply.status not in absent:
                    raise self._refusal(operation, reply)
                return reply
            except ApiError:
                failed = True
                raise
            finally:
                if self._observe:
                    self._observe(self.name, operation, failed, time.time() - began)

    async def skew(self, url: URL) -> float:
        """How far the server's clock is ahead of ours, to within a second."""
        reply = await self.send("read clock", "GET", url, {}, absent=range(300, 600))
        return parsedate_to_datetime(reply.headers["date"]).timestamp() - time.time() if "date" in reply.headers else 0

    async def stream(
        self, operation: str, url: URL, headers: Mapping[str, str], array: str
    ) -> AsyncGenerator[list[Any], None]:
        """The items of `array` in an endless run of JSON objects: at each arrival, those that it completes.

        No object is held whole, so it may have any size. The caller sets the deadline.
        """
        call = Call("GET", url, {**_HEADERS, **headers, "Accept-Encoding": "identity"}, route=self.route)
        items = ijson.sendable_list()
        parser = ijson.items_coro(items, f"{array}.item", multiple_values=True)
        with self._translated(operation, 0):
            async with contextlib.aclosing(self._transport.chunks(call)) as chunks:
                async for chunk in chunks:
                    parser.send(chunk)
                    yield items[:]
                    items.clear()
            raise ConnectionError("the server closed the stream")

    @contextlib.contextmanager
    def _translated(self, operation: str, timeout: float) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            raise ApiError(f"{self.name}: {operation}: no reply within {timeout:g} s") from None
        except ConnectionError as error:
            raise ApiError(f"{self.name}: {operation}: {error}") from None
        except ijson.JSONError:  # its own text quotes the stream
            raise ApiError(f"{self.name}: {operation}: the stream broke off, or is not JSON") from None

    def _refusal(self, operation: str, reply: Reply) -> ApiError:
        body = reply.body[:4096].decode("utf-8-sig", "replace")
        pause = min(_pause(reply, body, time.time()), _LONGEST_PAUSE)
        self._paused_until = max(self._paused_until, time.time() + pause)
        said = body
        with contextlib.suppress(ValueError, LookupError, TypeError):
            said = str(json.loads(body)["message"])
        if reply.status < 400:
            said = "the server redirects; configure the URL that it has moved to"
        request = reply.headers.get("x-github-request-id") or reply.headers.get("activityid")
        message = f"{self.name}: {operation}: HTTP {reply.status}: {' '.join(said.split())[:300]}"
        message += f" (request {request})" if request else ""
        return ApiError(message, status=reply.status, body=body, retry_after=pause)


def _pause(reply: Reply, body: str, now: float) -> float:
    """How long a reply tells its caller to stay away."""
    with contextlib.suppress(KeyError, ValueError):
        after = reply.headers["retry-after"].strip()
        return float(after) if after.isdigit() else parsedate_to_datetime(after).timestamp() - now
    if reply.status not in (403, 429):
        return 0
    with contextlib.suppress(KeyError, ValueError):
        if reply.headers["x-ratelimit-remaining"] == "0":
            return max(1, int(reply.headers["x-ratelimit-reset"]) - now)
    # Nomad's 429 says only that it has too many connections at this moment.
    return 60 if "secondary rate" in body.lower() or (reply.status == 429 and "connections" not in body) else 0
