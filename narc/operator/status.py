"""`narc status`."""

import asyncio
import functools
import json
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NoReturn

from rich.console import Console, RenderableType
from rich.live import Live
from rich.text import Text

from narc.errors import NarcError
from narc.operator import replicas
from narc.operator.overview import overview
from narc.operator.replicas import Status
from narc.operator.session import connect, whereabouts
from narc.operator.text import printable

_EVERY = 1
_UNWRAPPED = 1000  # in a pipe, a line stays a line


async def show(config_file: Path | None, url: str | None, *, watch: bool, as_json: bool) -> bool:
    """Returns whether all is well."""
    namespace, listen = ("", ("", 0)) if url else whereabouts(config_file)
    console = Console()
    if not console.is_terminal:
        console.width = _UNWRAPPED
    async with connect(namespace) as session:
        fetch = functools.partial(replicas.find, session, listen)
        if url:
            fetch = functools.partial(replicas.ask, session, [replicas.read_url(url)])
        if watch:
            await _watch(console, fetch, as_json)
        status = await fetch()
    if as_json:
        print(json.dumps({"url": status.url, **status.report}, indent=2))
    else:
        console.print(overview(status))
    return status.healthy


async def _watch(console: Console, fetch: Callable[[], Awaitable[Status]], as_json: bool) -> NoReturn:
    """It outlasts a change of leader, and any outage."""

    async def look() -> tuple[object, RenderableType]:
        try:
            status = await fetch()
        except NarcError as error:
            return {"error": str(error)}, Text(printable(error, keep="\n"), "red")
        return {"url": status.url, **status.report}, overview(status)

    if console.is_terminal and not as_json:
        with Live(console=console, auto_refresh=False) as live:
            while True:
                live.update((await look())[1], refresh=True)
                await asyncio.sleep(_EVERY)
    while True:
        data, picture = await look()
        if as_json:
            print(json.dumps(data), flush=True)
        else:
            console.print(picture, "")
        await asyncio.sleep(_EVERY)
