"""/healthz, /metrics and /status."""

import contextlib
from collections.abc import AsyncIterator, Callable

from aiohttp import web
from prometheus_client import CollectorRegistry
from prometheus_client.aiohttp import make_aiohttp_handler

from narc.errors import NarcError
from narc.service.report import Report


@contextlib.asynccontextmanager
async def serving(
    host: str, port: int, report: Callable[[], Report], registry: CollectorRegistry
) -> AsyncIterator[None]:
    async def healthz(_: web.Request) -> web.Response:
        now = report()
        body = {"healthy": not now["troubles"], "role": now["role"], "troubles": now["troubles"]}
        return web.json_response(body, status=503 if now["troubles"] else 200)

    async def config(_: web.Request) -> web.Response:
        """Apart from /healthz, since a replica that has refused a reload serves on."""
        error = report()["config_error"]
        troubles = {"config": f"it refused its last reload: {error}"} if error else {}
        return web.json_response({"troubles": troubles}, status=503 if error else 200)

    async def status(_: web.Request) -> web.Response:
        return web.json_response(report())

    app = web.Application()
    pages = {
        "/healthz": healthz,
        "/healthz/config": config,
        "/status": status,
        "/metrics": make_aiohttp_handler(registry),
    }
    app.add_routes([web.get(path, handler) for path, handler in pages.items()])
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.2)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host or None, port).start()
        except OSError as error:
            raise NarcError(f"cannot listen on {host}:{port}: {error.strerror}; change listen") from None
        yield
    finally:
        await runner.cleanup()
