"""A site whose servers are known only to its proxy, under .test names, with certificates from a private CA."""

import contextlib
import datetime
import select
import socket
import socketserver
import ssl
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import dns.message
import dns.rcode
import dns.rdatatype
import dns.rrset
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from lab.namespace import ADDRESS
from lab.process import scratch
from lab.vm.mirror import Mirror, serving

PROXY_NAME, SERVER_NAME = "proxy.test", "server.test"


class ProxiedSite:
    def __init__(self, folder: Path) -> None:
        self.ca, self.tls = _certify(folder / "server.pem")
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
                _relay(self.connection, server)

        def do_GET(self) -> None:
            self.send_response(302)
            self.send_header("Location", site.mirror + urlsplit(self.path).path)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *_: object) -> None:
            pass

    with scratch() as folder:
        site = ProxiedSite(folder)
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


def _relay(one: socket.socket, other: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while data := (source := select.select([one, other], [], [])[0][0]).recv(2**20):
            (other if source is one else one).sendall(data)


def _certify(file: Path) -> tuple[str, ssl.SSLContext]:
    """A new CA's certificate, and a context for a server that it vouches for."""
    ca_key, key = ec.generate_private_key(ec.SECP256R1()), ec.generate_private_key(ec.SECP256R1())
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)

    def sign(name: str, public: ec.EllipticCurvePublicKey, extension: x509.ExtensionType) -> bytes:
        issuer, subject = x509.Name.from_rfc4514_string("CN=lab CA"), x509.Name.from_rfc4514_string(f"CN={name}")
        builder = x509.CertificateBuilder(issuer, subject, public, x509.random_serial_number(), now - day, now + day)
        return builder.add_extension(extension, critical=True).sign(ca_key, hashes.SHA256()).public_bytes(Encoding.PEM)

    certificate = sign(SERVER_NAME, key.public_key(), x509.SubjectAlternativeName([x509.DNSName(SERVER_NAME)]))
    file.write_bytes(certificate + key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(file)
    return sign("lab CA", ca_key.public_key(), x509.BasicConstraints(ca=True, path_length=0)).decode(), context
