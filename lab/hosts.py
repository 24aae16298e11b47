"""Test hosts round a runner node, each a network namespace with no way out. The node is the lab's own namespace."""

import contextlib
import ctypes
import os
import select
import socket
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from lab.node import nft
from lab.nomad import Nomad
from lab.process import wait_for

_CLONE_NEWNET = 0x40000000


class Destination(NamedTuple):
    address: str
    port: int = 8000


NODE_ADDRESS, OTHER_NODE = "198.51.100.1", "198.51.100.20"
INTERNET = Destination("203.0.113.10")
ALLOWED = Destination("10.9.0.5", 3000)
# What a runner reaches only while the rules are off, given a node that allows ALLOWED and knows of OTHER_NODE.
FORBIDDEN = {
    "another port of the allowed host": Destination(ALLOWED.address),
    "the allowed port of another host": Destination("10.9.0.6", ALLOWED.port),
    "private, 172.16/12": Destination("172.16.9.5"),
    "private, 192.168/16": Destination("192.168.9.5"),
    "tailnet": Destination("100.64.9.5"),
    "link-local and metadata": Destination("169.254.77.7"),
    "benchmarking": Destination("198.18.9.5"),
    "reserved": Destination("240.0.9.5"),
    "another node's public address": Destination(OTHER_NODE),
    "the node's public address": Destination(NODE_ADDRESS),
    "the node's gateway address": Destination("10.231.64.1"),
    "a port published to a container": Destination(NODE_ADDRESS, 8081),
    "a port published to a public address": Destination(NODE_ADDRESS, 8082),
}
_PUBLISHED = f"""
table ip published {{
    chain prerouting {{
        type nat hook prerouting priority dstnat;
        fib daddr type local tcp dport 8081 dnat to 172.16.9.5:8000
        fib daddr type local tcp dport 8082 dnat to {INTERNET.address}:8000
    }}
}}
"""
_SLEEPERS = """
variable "number" { type = number }
job "sleepers" {
  group "sleeper" {
    count = var.number
    network { mode = "cni/narc" }
    task "sleep" {
      driver = "raw_exec"
      user   = "narc"
      config {
        command = "/bin/sleep"
        args    = ["900"]
      }
    }
  }
}
"""


class Host:
    """A network namespace that this thread can act in."""

    def __init__(self, name: str = "", address: str = "") -> None:
        """The current namespace, or one of `ip netns`, where Nomad names an allocation's after its id."""
        self.namespace = Path(f"/run/netns/{name}" if name else "/proc/thread-self/ns/net").open("rb")  # noqa: SIM115
        self.address = address

    @contextlib.contextmanager
    def inside(self) -> Iterator[None]:
        home = Host()
        self._enter()
        try:
            yield
        finally:
            home._enter()
            home.namespace.close()

    def _enter(self) -> None:
        if ctypes.CDLL(None, use_errno=True).setns(self.namespace.fileno(), _CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def ip(self, *commands: str) -> None:
        with self.inside():
            subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)

    def sysctl(self, name: str, value: int) -> None:
        with self.inside():
            Path("/proc/sys", *name.split(".")).write_text(str(value))

    def listen(self, port: int, kind: socket.SocketKind = socket.SOCK_STREAM) -> socket.socket:
        """A socket on every address. The kernel completes connections, so nothing need accept them."""
        with self.inside():
            server = socket.socket(socket.AF_INET6, kind)
        server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        server.bind(("::", port))
        if kind == socket.SOCK_STREAM:
            server.listen(4096)
        return server

    def reaches(self, destinations: dict[str, Destination], timeout: float) -> set[str]:
        """Which of the destinations accept a connection from here. All are tried at once."""
        with contextlib.ExitStack() as stack:
            probes = {}
            for name, destination in destinations.items():
                with self.inside():
                    family, kind, _, _, address = socket.getaddrinfo(*destination, type=socket.SOCK_STREAM)[0]
                    probe = probes[name] = stack.enter_context(socket.socket(family, kind))
                probe.setblocking(False)
                probe.connect_ex(address)
            for probe in probes.values():
                if not select.select([], [probe], [], timeout)[1]:
                    timeout = 0  # the others have had as long
            return {name for name, probe in probes.items() if _is_connected(probe)}


def _is_connected(probe: socket.socket) -> bool:
    with contextlib.suppress(OSError):
        return bool(probe.getpeername())
    return False


@contextlib.contextmanager
def surroundings() -> Iterator[Host]:
    """One host next to the node, which answers for INTERNET, ALLOWED and all that is FORBIDDEN."""
    addresses = {address for address, _ in [INTERNET, *FORBIDDEN.values()]}
    remote = addresses - {NODE_ADDRESS, OTHER_NODE, FORBIDDEN["the node's gateway address"].address}
    node = Host()
    node.ip(
        "netns add world",
        "link add uplink type veth peer name eth0 netns world",
        f"address add {NODE_ADDRESS}/24 dev uplink",
        "link set uplink up",
        # No default route, so that whatever else is tried, such as the machine's resolver, fails at once.
        *(f"route add {address} via {OTHER_NODE}" for address in remote),
    )
    world = Host("world")
    world.ip(
        "link set lo up",
        "link set eth0 up",
        f"address add {OTHER_NODE}/24 dev eth0",
        f"route add default via {NODE_ADDRESS}",
        *(f"address add {address} dev eth0" for address in remote),
    )
    nft(_PUBLISHED)
    with node.listen(INTERNET.port), world.listen(INTERNET.port), world.listen(ALLOWED.port):
        yield world


def allocations(nomad: Nomad, count: int) -> list[Host]:
    """The networks of idle allocations on cni/narc."""
    job = nomad.register(_SLEEPERS, {"number": count})
    wait_for(lambda: [each["ClientStatus"] for each in nomad.allocations(job)] == ["running"] * count, "allocations")
    details = [nomad.call("GET", f"/allocation/{each['ID']}") for each in nomad.allocations(job)]
    return [Host(each["ID"], each["NetworkStatus"]["Address"]) for each in details]
