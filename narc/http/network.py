"""The transport over real sockets."""

import contextlib
import functools
import ipaddress
import ssl
import urllib.request
from collections.abc import AsyncGenerator, AsyncIterator

import aiohttp

from narc.http.wire import Call, Reply, Route

LARGEST_REPLY = 64 << 20


class Network:
    def __init__(self) -> None:
        self._sessions: dict[str | None, aiohttp.ClientSession] = {}

    async def aclose(self) -> None:
        for session in self._sessions.values():
            await session.close()

    async def send(self, call: Call) -> Reply:
        async with self._open(call) as response:
            body = bytearray()
            async for chunk in response.content.iter_any():
                body += chunk
                if len(body) > LARGEST_REPLY:
                    raise ConnectionError(f"the reply is larger than the limit of {LARGEST_REPLY >> 20} MiB")
            return Reply(response.status, {k.lower(): v for k, v in response.headers.items()}, bytes(body))

    async def chunks(self, call: Call) -> AsyncGenerator[bytes, None]:
        async with self._open(call) as response:
            if response.status != 200:
                raise ConnectionError(f"HTTP {response.status}: {(await response.content.read(200))!r}")
            async for chunk in response.content.iter_any():
                yield chunk

    @contextlib.asynccontextmanager
    async def _open(self, call: Call) -> AsyncIterator[aiohttp.ClientResponse]:
        route, secure = call.route, call.url.scheme == "https"
        try:
            async with self._session(route.socket).request(
                call.method,
                call.url,
                headers=call.headers,
                data=call.body,
                allow_redirects=False,  # a redirect would carry a token to another server
                proxy=proxy_for(call.url.scheme, call.url.host or "", call.url.port) if route.use_proxy else None,
                ssl=_tls(route) if secure else True,
                server_hostname=route.server_name if secure else None,
            ) as response:
                yield response
        except aiohttp.ClientResponseError as error:
            # Its own text quotes the URL, which may hold a token or a proxy's password.
            raise ConnectionError(f"a bad reply from the server or proxy: {error.status} {error.message}") from None
        except aiohttp.InvalidURL:
            raise ConnectionError("the URL or the proxy's URL is not valid") from None
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            raise ConnectionError(str(error) or type(error).__name__) from None

    def _session(self, socket: str | None) -> aiohttp.ClientSession:
        if socket not in self._sessions:
            self._sessions[socket] = aiohttp.ClientSession(
                # Each Api bounds its own calls and sets their deadlines.
                connector=aiohttp.UnixConnector(socket, limit=0) if socket else aiohttp.TCPConnector(limit=0),
                timeout=aiohttp.ClientTimeout(),
                cookie_jar=aiohttp.DummyCookieJar(),
            )
        return self._sessions[socket]


@functools.lru_cache(maxsize=256)
def proxy_for(scheme: str, host: str, port: int | None) -> str | None:
    """The proxy that the environment names for a server. As in Nomad's own client, no_proxy may hold CIDR ranges."""
    proxies = urllib.request.getproxies()
    for entry in proxies.get("no", "").split(","):
        with contextlib.suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip(), strict=False):
                return None
    proxy = None if urllib.request.proxy_bypass(f"{host}:{port}") else proxies.get(scheme)
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


def _tls(route: Route) -> ssl.SSLContext:
    files = filter(None, [route.ca_file, route.ca_folder, route.certificate, route.key])
    return _tls_of_version(route, tuple((stat.st_ino, stat.st_mtime_ns) for stat in (file.stat() for file in files)))


@functools.lru_cache(maxsize=32)
def _tls_of_version(route: Route, _version: object) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=route.ca_file)
    for certificate in route.ca_folder.iterdir() if route.ca_folder else ():
        context.load_verify_locations(certificate)
    if route.ca_file and route.system_trust:
        context.load_default_certs()
    if route.certificate:
        context.load_cert_chain(route.certificate, route.key)
    if not route.verify:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context
