"""What a node fetches itself, through the site's resolvers, proxy and CA."""

import contextlib
import hashlib
import os
import ssl
import time
from collections.abc import Iterator
from http.client import HTTPException
from pathlib import Path
from tempfile import NamedTemporaryFile

import dns.resolver

from narc.errors import NarcError
from narc.guest.install import open_url
from narc.guest.site import Site, proxy_env
from narc.node.cache import report


@contextlib.contextmanager
def through(site: Site) -> Iterator[None]:
    """Make urllib follow the site's settings. In a runner's network, the node's own resolver is out of reach."""
    with contextlib.ExitStack() as stack:
        stack.callback(os.environ.update, dict(os.environ))
        stack.callback(os.environ.clear)
        os.environ.update(proxy_env(site))
        if site["ca_certificates"]:
            system = ssl.get_default_verify_paths().cafile
            bundle = stack.enter_context(NamedTemporaryFile("w"))
            print(
                Path(system).read_text() if system else "", site["ca_certificates"], sep="\n", file=bundle, flush=True
            )
            os.environ["SSL_CERT_FILE"] = bundle.name
        if site["dns"]:
            resolver = dns.resolver.Resolver(configure=False)
            resolver.nameservers = site["dns"]
            dns.resolver.override_system_resolver(resolver)
            stack.callback(dns.resolver.restore_system_resolver)
        yield


def public(url: str) -> str:
    """A URL without its query, which may be a signature."""
    return url.partition("?")[0]


def download(url: str, sha256: str, file: Path) -> None:
    report(f"Downloading {public(url)}")
    digest, reported = hashlib.sha256(), time.monotonic()
    try:
        with open_url(url) as reply, file.open("wb") as out:
            size = int(reply.headers.get("Content-Length", 0))
            while chunk := reply.read(2**20):
                digest.update(chunk)
                out.write(chunk)
                if time.monotonic() > reported + 5:
                    reported = time.monotonic()
                    report(f"  {out.tell() >> 20} of {size >> 20 or '?'} MB")
    except (OSError, HTTPException, ValueError) as error:
        raise NarcError(
            f"cannot download {public(url)}: {error}. "
            "A node reaches a private address only if its firewall allows it: see `narc node install --help`."
        ) from None
    if file.stat().st_size < size:
        raise NarcError(f"the download of {public(url)} broke off after {file.stat().st_size} of {size} bytes")
    if digest.hexdigest() != sha256:
        raise NarcError(
            f"{public(url)} has the SHA-256 {digest.hexdigest()}, not {sha256}. "
            "If the publisher has replaced the file, use the URL of a dated release and its checksum."
        )
