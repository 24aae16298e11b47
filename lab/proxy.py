"""An HTTP proxy that tunnels to the lab's servers by name, and to nothing else."""

import contextlib
import select
import socket
import socketserver
import threading
from collections.abc import Iterator, Mapping

from lab.namespace import ADDRESS


class Proxy(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, servers: Mapping[str, tuple[str, int]]) -> None:
        super().__init__((ADDRESS, 0), _Tunnel)
        self.servers = servers
        self.asked: list[str] = []
        self.url = f"http://{ADDRESS}:{self.server_address[1]}"


class _Tunnel(socketserver.StreamRequestHandler):
    server: Proxy

    def handle(self) -> None:
        name = self.rfile.readline().split()[1].decode()
        while self.rfile.readline().strip():
            pass
        self.server.asked.append(name)
        if name not in self.server.servers:
            self.wfile.write(b"HTTP/1.1 502 Bad Gateway\r\n\r\n")
            return
        with socket.create_connection(self.server.servers[name]) as far:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            relay(self.connection, far)


def relay(one: socket.socket, other: socket.socket) -> None:
    """Copy bytes both ways until either end hangs up."""
    with contextlib.suppress(OSError):
        while data := (source := select.select([one, other], [], [])[0][0]).recv(2**20):
            (other if source is one else one).sendall(data)


@contextlib.contextmanager
def tunnelling(servers: Mapping[str, tuple[str, int]]) -> Iterator[Proxy]:
    """`servers` maps "name:port" to where it really listens."""
    with Proxy(servers) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
