"""HTTP for simulated servers: handlers that know no transport, a server for them, and faults to put in between.

A handler can be awaited directly, also on a loop with virtual time. It drops the connection by raising
ConnectionResetError.
"""

import asyncio
import contextlib
import inspect
import itertools
import json
import re
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass, field
from ssl import SSLContext
from typing import Any, ParamSpec, TypeVar

from aiohttp import web
from yarl import URL

from lab.namespace import ADDRESS
from lab.process import free_port

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Request:
    method: str
    url: URL
    headers: Mapping[str, str] = field(default_factory=dict)  # with lower-case names
    body: bytes = b""

    def json(self) -> Any:
        try:
            return json.loads(self.body)
        except ValueError:
            raise Refusal(reply({"message": "Problems parsing JSON"}, 400)) from None


@dataclass(frozen=True, slots=True)
class Response:
    status: int = 200
    headers: Mapping[str, str] = field(default_factory=dict)
    body: bytes = b""

    def json(self) -> Any:
        return json.loads(self.body)


Handler = Callable[[Request], Awaitable[Response]]
Route = Callable[..., Response | Awaitable[Response]]


def reply(data: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(status, {"content-type": "application/json", **(headers or {})}, json.dumps(data).encode())


class Refusal(Exception):
    """Raised under a Router to answer at once."""

    def __init__(self, response: Response) -> None:
        self.response = response


class Router:
    """Routes are keyed "METHOD regex". Each gets the request and the groups of its match, and may be async."""

    def __init__(self, routes: Mapping[str, Route]) -> None:
        self._routes: dict[str, list[tuple[re.Pattern[str], Route]]] = {}
        for key, route in routes.items():
            method, path = key.split()
            self._routes.setdefault(method, []).append((re.compile(path), route))

    async def __call__(self, request: Request) -> Response:
        for path, route in self._routes.get(request.method, []):
            if match := path.fullmatch(request.url.path):
                try:
                    response = route(request, *match.groups())
                    return await response if inspect.isawaitable(response) else response
                except Refusal as refusal:
                    return refusal.response
        return reply({"message": "Not Found"}, 404)


@dataclass(eq=False, kw_only=True)
class Rule:
    """What befalls the requests that match. The effects apply in the order of these fields."""

    method: str = "*"
    path: str = ""  # a regex, searched for in the path
    times: int | None = None  # None: until cleared
    latency: float = 0
    before: Callable[[], object] | None = None  # to stage a race
    hang: bool = False  # until the client gives up, even if the rule is cleared
    reset: bool = False
    lose_reply: bool = False  # the handler runs; then the client gets `status`, or else a reset
    status: int | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    body: bytes = b""
    hits: int = 0


@dataclass(slots=True)
class Call:
    request: Request
    at: float
    began: int  # `began` and `ended` order calls even where no time passes
    ended: int | None = None
    status: int | None = None  # None until a reply is given


def _matches(request: Request, method: str, path: str) -> bool:
    return method in ("*", request.method) and bool(re.search(path, request.url.path))


class Faults:
    """Wraps a handler, to record its calls and spoil some. Rules may be added and cleared from any thread."""

    def __init__(self, handler: Handler) -> None:
        self.handler = handler
        self.rules: list[Rule] = []
        self.calls: list[Call] = []
        self._ticks = itertools.count()

    def add(self, method: str = "*", path: str = "", **effects: Any) -> Rule:
        """For example `add("POST", "generatejitconfig", lose_reply=True, times=1)`. See Rule."""
        rule = Rule(method=method, path=path, **effects)
        self.rules = [*self.rules, rule]
        return rule

    def clear(self, *rules: Rule) -> None:
        """Drop these rules, or all."""
        self.rules = [rule for rule in self.rules if rules and rule not in rules]

    def seen(self, method: str = "*", path: str = "") -> list[Call]:
        return [call for call in self.calls if _matches(call.request, method, path)]

    def peak(self, method: str = "*", path: str = "") -> int:
        """The most such calls that were open at once. Calls overlap only if they wait, so add some latency."""
        calls = self.seen(method, path)
        steps = [(call.began, 1) for call in calls] + [(call.ended, -1) for call in calls if call.ended is not None]
        return max(itertools.accumulate(step for _, step in sorted(steps)), default=0)

    async def __call__(self, request: Request) -> Response:
        self.calls.append(call := Call(request, time.time(), next(self._ticks)))
        try:
            response = await self._spoil(request)
            call.status = response.status
            return response
        finally:
            call.ended = next(self._ticks)

    async def _spoil(self, request: Request) -> Response:
        for rule in self.rules:
            if rule.hits == rule.times or not _matches(request, rule.method, rule.path):
                continue
            rule.hits += 1
            if rule.latency:
                await asyncio.sleep(rule.latency)
            if rule.before:
                rule.before()
            if rule.hang:
                await asyncio.Event().wait()
            if rule.lose_reply:
                await self.handler(request)
            if rule.reset or (rule.lose_reply and rule.status is None):
                raise ConnectionResetError("injected fault")
            if rule.status is not None:
                return Response(rule.status, rule.headers, rule.body)
        return await self.handler(request)


class Server:
    """Serves a handler from a thread of its own."""

    def __init__(self, handler: Handler, host: str, ssl: SSLContext | None) -> None:
        self.handler, self.host, self.port, self._ssl = handler, host, free_port(), ssl
        self.url = f"{'https' if ssl else 'http'}://{host}:{self.port}"
        self.loop = asyncio.new_event_loop()
        self._runner: web.ServerRunner | None = None
        self._thread = threading.Thread(target=self.loop.run_forever, name=self.url, daemon=True)
        self._thread.start()

    def call(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Run a function on the server's loop, where it may touch the handler's state."""
        if threading.current_thread() is self._thread:
            return function(*args, **kwargs)

        async def run() -> T:
            return function(*args, **kwargs)

        return asyncio.run_coroutine_threadsafe(run(), self.loop).result()

    def up(self) -> None:
        asyncio.run_coroutine_threadsafe(self._up(), self.loop).result()

    def down(self) -> None:
        """Cut every connection and refuse new ones. The handler's state and timers live on."""
        asyncio.run_coroutine_threadsafe(self._down(), self.loop).result()

    def close(self) -> None:
        self.down()
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self.loop.close()

    async def _up(self) -> None:
        self._runner = web.ServerRunner(web.Server(self._handle, handler_cancellation=True), shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, self.host, self.port, ssl_context=self._ssl, backlog=4096).start()

    async def _down(self) -> None:
        runner, self._runner = self._runner, None
        if runner and runner.server:
            for connection in runner.server.connections:
                if connection.transport:
                    connection.transport.abort()
            await runner.cleanup()

    async def _handle(self, incoming: web.BaseRequest) -> web.Response:
        headers = {name.lower(): value for name, value in incoming.headers.items()}
        try:
            response = await self.handler(
                Request(incoming.method, incoming.url, headers, await incoming.content.read())
            )
        except ConnectionResetError:
            if incoming.transport:
                incoming.transport.abort()
            return web.Response()
        return web.Response(status=response.status, headers=response.headers, body=response.body)


@contextlib.contextmanager
def serve(handler: Handler, host: str = ADDRESS, ssl: SSLContext | None = None) -> Iterator[Server]:
    with contextlib.closing(Server(handler, host, ssl)) as server:
        server.up()
        yield server
