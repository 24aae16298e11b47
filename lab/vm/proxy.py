"""A site whose servers are known only to its proxy, under .test names, with certificates from a private CA."""

import contextlib
import socket
import socketserver
import ssl
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import dns.message
import dns.rcode
import dns.rdatatype
import dns.rrset
import trustme

from lab.namespace import ADDRESS
from lab.proxy import relay
from lab.vm.mirror import Mirror, serving

PROXY_NAME, SERVER_NAME = "proxy.test", "server.test"


class ProxiedSite:
    def __init__(self) -> None:
        self.ca, self.tls = _certify()
        self.proxy = self.mirror = ""
        self.tunnels: list[str] = []

    def variables(self) -> dict[str, str]:
        return {"proxy": self.proxy, "ca_certificates": self.ca}


@contextlib.contextmanager
def proxied_site(files: Mirror) -> Iterator[ProxiedSite]:
    """The lab's resolver knows only the proxy. That sends plain requests on to the mirror's https address."""

    class Proxy(BaseHTTPRequestHandler):
        def do_CONNECT(self) -> None:
            site.tunnels.append(self.path)
            with socket.create_connection((ADDRESS, int(self.path.rpartition(":")[2]))) as server:
                self.send_response(200)
                self.end_headers()
                relay(self.connection, server)

        def do_GET(self) -> None:
            self.send_response(302)
            self.send_header("Location", site.mirror + urlsplit(self.path).path)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *_: object) -> None:
            pass

    site = ProxiedSite()
    proxy, mirror = ThreadingHTTPServer((ADDRESS, 0), Proxy), ThreadingHTTPServer((ADDRESS, 0), files.handler())
    mirror.socket = site.tls.wrap_socket(mirror.socket, server_side=True)
    site.proxy = f"http://{PROXY_NAME}:{proxy.server_address[1]}"
    site.mirror = f"https://{SERVER_NAME}:{mirror.server_address[1]}"
    with serving(proxy), serving(mirror), serving(socketserver.UDPServer((ADDRESS, 53), _Resolver)):
        yield site


class _Resolver(socketserver.DatagramRequestHandler):
    def handle(self) -> None:
        reply = dns.message.make_response(dns.message.from_wire(self.rfile.read()), recursion_available=True)
        question = reply.question[0]
        if str(question.name) != f"{PROXY_NAME}.":
            reply.set_rcode(dns.rcode.NXDOMAIN)
        elif question.rdtype == dns.rdatatype.A:
            reply.answer.append(dns.rrset.from_text(question.name, 60, "IN", "A", ADDRESS))
        self.wfile.write(reply.to_wire())


def _certify() -> tuple[str, ssl.SSLContext]:
    """A new CA's certificate, and a context for a server that it vouches for."""
    ca, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    ca.issue_cert(SERVER_NAME).configure_cert(context)
    return ca.cert_pem.bytes().decode(), context
