"""What the operator decides about a node, checked and in one spelling."""

import ipaddress
import re
from collections.abc import Iterable
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network
from pathlib import Path

from narc.errors import NarcError

USER = "narc"
DEFAULT_SUBNET = IPv4Network("10.231.64.0/20")
DEFAULT_DNS = (IPv4Address("1.1.1.1"), IPv4Address("8.8.8.8"))
_ALLOW = re.compile(r"(?P<network>[\d./]+)(:(?P<first>\d+)(-(?P<last>\d+))?(/(?P<protocol>tcp|udp))?)?", re.ASCII)
_LOOPBACK = "is a loopback address, which in a runner means the runner itself. Use another of the node's addresses."


@dataclass(frozen=True, slots=True)
class Allowed:
    """A destination that runners may reach. Without ports, every port and protocol."""

    network: IPv4Network
    ports: str = ""
    protocol: str = "tcp"

    def __str__(self) -> str:
        return str(self.network).removesuffix("/32") + (f":{self.ports}/{self.protocol}" if self.ports else "")


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    allow: tuple[Allowed, ...] = ()
    cluster: tuple[IPv4Network, ...] = ()
    dns: tuple[IPv4Address, ...] = DEFAULT_DNS
    labels: tuple[str, ...] = ("*",)
    subnet: IPv4Network = DEFAULT_SUBNET
    cache: Path = Path("/var/lib/narc/images")
    router: bool = False

    @property
    def reachable(self) -> list[Allowed]:
        """What the operator allowed, and the DNS servers."""
        resolvers = [Allowed(IPv4Network(server), "53", protocol) for server in self.dns for protocol in ("udp", "tcp")]
        return list(dict.fromkeys([*self.allow, *resolvers]))


def parse_allow(values: Iterable[str]) -> tuple[Allowed, ...]:
    return tuple(dict.fromkeys(_allowed(text) for text in _items(values)))


def parse_cluster(values: Iterable[str]) -> tuple[IPv4Network, ...]:
    """IPv6 addresses are checked and then left out, since all of IPv6 is closed to runners."""
    networks = [_network(text) for text in _items(values)]
    return tuple(ipaddress.collapse_addresses(network for network in networks if isinstance(network, IPv4Network)))


def parse_dns(values: Iterable[str]) -> tuple[IPv4Address, ...]:
    servers = []
    for text in _items(values):
        try:
            servers.append(IPv4Address(text))
        except ValueError:
            raise NarcError(f"The DNS server {text!r} is not an IPv4 address, such as 9.9.9.9.") from None
        if servers[-1].is_loopback:
            raise NarcError(f"The DNS server {text} {_LOOPBACK}")
    return tuple(servers) or DEFAULT_DNS


def parse_labels(values: Iterable[str]) -> tuple[str, ...]:
    labels = _items(values)
    for label in labels:
        if not label.isprintable() or "${" in label:
            raise NarcError(f"The label {label!r} has a control character or '${{', which Nomad cannot match.")
    if "*" in labels and len(labels) > 1:
        raise NarcError("The label '*' admits every runner, so it cannot stand with others. Give one or the other.")
    return tuple(labels) or ("*",)


def parse_subnet(text: str) -> IPv4Network:
    subnet = _network(text.strip())
    if not isinstance(subnet, IPv4Network) or not subnet.is_private or not 8 <= subnet.prefixlen <= 28:
        raise NarcError(f"The subnet {text!r} must be a private IPv4 range from /8 to /28, such as {DEFAULT_SUBNET}.")
    return subnet


def _items(values: Iterable[str]) -> list[str]:
    """An option may be repeated or hold a list with commas. An empty one clears the list."""
    items = (item.strip().lower() for value in values for item in value.split(","))
    return list(dict.fromkeys(item for item in items if item))


def _network(text: str) -> IPv4Network | ipaddress.IPv6Network:
    try:
        interface = ipaddress.ip_interface(text)
    except ValueError:
        raise NarcError(f"{text!r} is not an IP address or range, such as 203.0.113.7 or 10.0.0.0/24.") from None
    if interface.ip != interface.network.network_address:
        raise NarcError(f"{text} is ambiguous. Write {interface.ip} for the host or {interface.network} for the range.")
    return interface.network


def _allowed(text: str) -> Allowed:
    match = _ALLOW.fullmatch(text)
    if not match or not isinstance(network := _network(match["network"]), IPv4Network):
        raise NarcError(
            f"Cannot allow {text!r}. Give an IPv4 address or range, not a name or URL, and optionally ports: "
            "10.0.0.5:3000, 10.0.0.5:123/udp, 10.0.0.5:8000-8100 or 10.1.0.0/24."
        )
    if network.is_loopback:
        raise NarcError(f"{text} {_LOOPBACK}")
    if not match["first"]:
        return Allowed(network)
    first, last = int(match["first"]), int(match["last"] or match["first"])
    if not 1 <= first <= last <= 65535:
        raise NarcError(f"Cannot allow {text!r}. Ports go from 1 to 65535, and a range starts with the lower.")
    return Allowed(network, str(first) if first == last else f"{first}-{last}", match["protocol"] or "tcp")
