"""Nomad's HTTP API, reached as the NOMAD_* variables say."""

import ipaddress
from collections.abc import AsyncGenerator, Container, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from yarl import URL

from narc.config import read_secret
from narc.errors import NarcError
from narc.http import Api, Observer, Route, Transport

CALLS_AT_ONCE = 16  # an agent allows each client address 100 connections


class Nomad:
    def __init__(
        self, env: Mapping[str, str], namespace: str, transport: Transport, observe: Observer | None = None
    ) -> None:
        self.namespace = namespace
        self.api = Api("nomad", transport, at_once=CALLS_AT_ONCE, observe=observe)
        self._env = {name: value.strip() for name, value in env.items() if name.startswith("NOMAD_") and value.strip()}
        self.base, self.api.route = _address(self._env)

    async def call(
        self,
        operation: str,
        method: str,
        path: str,
        body: object = None,
        *,
        absent: Container[int] = (),
        timeout: float = 15,
        **query: str,
    ) -> Any:
        """Call `/v1/<path>` in narc's namespace. Ids in `path` go through `escape`."""
        url, headers = self.url(path, query), self.headers()
        return await self.api.call(operation, method, url, headers, body, absent=absent, timeout=timeout)

    async def listing(self, operation: str, path: str, **query: str) -> tuple[Any, int]:
        """A list, and the index of the last change that it reflects."""
        reply = await self.api.send(operation, "GET", self.url(path, query), self.headers())
        return self.api.parse(operation, reply), int(reply.headers["x-nomad-index"])

    def events(self, **query: str | Sequence[str]) -> AsyncGenerator[list[Any], None]:
        """One batch can take many megabytes: a restarted client reports every allocation that Nomad remembers on it."""
        return self.api.stream("follow events", self.url("event/stream", query), self.headers(), "Events")

    def url(self, path: str, query: Mapping[str, str | Sequence[str]]) -> URL:
        region = {"region": self._env["NOMAD_REGION"]} if "NOMAD_REGION" in self._env else {}
        return URL(f"{self.base}/v1/{path}", encoded=True).extend_query(
            {"namespace": self.namespace, **region, **query}
        )

    def headers(self) -> dict[str, str]:
        file = self._env.get("NOMAD_TOKEN_FILE")
        token = read_secret(Path(file)) if file else self._env.get("NOMAD_TOKEN")
        headers = {"X-Nomad-Token": token} if token else {}
        # Compressing a listing costs the agent more than sending it.
        return headers | {"Accept-Encoding": "identity"}


def escape(identifier: str) -> str:
    return quote(identifier, safe="")


def _address(env: Mapping[str, str]) -> tuple[str, Route]:
    address = env.get("NOMAD_ADDR", "http://127.0.0.1:4646")
    if address.lower().startswith("unix://"):
        return "http://localhost", Route(socket=address[len("unix://") :], use_proxy=False)
    try:
        url = URL(address)
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not url.host or url.user:
        raise NarcError("NOMAD_ADDR must be a URL such as http://127.0.0.1:4646 or unix:///path/to/api.sock")

    def file(name: str) -> Path | None:
        return Path(env[name]) if name in env else None

    return str(url).rstrip("/"), Route(
        use_proxy=not _is_loopback(url.host),
        system_trust=False,
        ca_file=file("NOMAD_CACERT"),
        ca_folder=file("NOMAD_CAPATH"),
        certificate=file("NOMAD_CLIENT_CERT"),
        key=file("NOMAD_CLIENT_KEY"),
        server_name=env.get("NOMAD_TLS_SERVER_NAME"),
        verify=env.get("NOMAD_SKIP_VERIFY", "").lower() not in ("1", "t", "true"),
    )


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
