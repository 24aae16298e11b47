"""What the operator decides about a node, checked and in one spelling."""

import ipaddress
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network
from pathlib import Path
from typing import Any

from narc.errors import NarcError

USER = "narc"
SETTINGS_FILE = Path("/etc/narc/node.json")
DRIVERS = ("qemu", "podman")
DEFAULT_SUBNET = IPv4Network("10.231.64.0/20")
DEFAULT_DNS = (IPv4Address("1.1.1.1"), IPv4Address("8.8.8.8"))
_FORMAT = 1
_PRIVATE = [IPv4Network(each) for each in ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10")]
_ALLOW = re.compile(r"(?P<network>[\d./]+)(:(?P<first>\d+)(-(?P<last>\d+))?(/(?P<protocol>tcp|udp))?)?", re.ASCII)
_LOOPBACK = "is a loopback address, which in a runner means the runner itself. Use another of the node's addresses."

# Settings as the operator typed them, by the names of the fields of Settings.
Options = Mapping[str, Sequence[str]]


@dataclass(frozen=True, slots=True)
class Allowed:
    """A destination that runners may reach. Without ports, every port and protocol."""

    network: IPv4Network
    ports: str = ""
    protocol: str = "tcp"


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    allow: tuple[Allowed, ...] = ()
    cluster: tuple[IPv4Network, ...] = ()
    dns: tuple[IPv4Address, ...] = DEFAULT_DNS
    labels: tuple[str, ...] = ("*",)
    subnet: IPv4Network = DEFAULT_SUBNET
    cache: Path = Path("/var/lib/narc/images")
    drivers: tuple[str, ...] = ("qemu",)
    router: bool = False

    @property
    def reachable(self) -> list[Allowed]:
        """What the operator allowed, and the DNS servers."""
        resolvers = [Allowed(IPv4Network(server), "53", protocol) for server in self.dns for protocol in ("udp", "tcp")]
        return list(dict.fromkeys([*self.allow, *resolvers]))


def parse_allow(values: Iterable[str]) -> tuple[Allowed, ...]:
    return tuple(dict.fromkeys(_allowed(text.lower()) for text in _items(values)))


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


def parse_subnet(values: Sequence[str]) -> IPv4Network:
    subnet = _network(values[-1].strip())
    if not isinstance(subnet, IPv4Network) or not any(map(subnet.subnet_of, _PRIVATE)) or subnet.prefixlen > 28:
        raise NarcError(f"The subnet {subnet} must be a private IPv4 range of /28 or more, such as {DEFAULT_SUBNET}.")
    return subnet


def parse_cache(values: Sequence[str]) -> Path:
    cache = Path(values[-1].strip())
    # QEMU's options and Nomad's interpolation give other characters a meaning.
    if not re.fullmatch(r"(/[\w@+-][\w.@+-]*){2,}", str(cache)):
        raise NarcError(
            f"The image cache {values[-1]!r} must be an absolute path to a folder of its own, without spaces or "
            f"commas, such as {Settings().cache}."
        )
    return cache


def parse_drivers(values: Iterable[str]) -> tuple[str, ...]:
    drivers = _items(value.lower() for value in values)
    if not drivers or set(drivers) - set(DRIVERS):
        raise NarcError(f"The drivers are {' and '.join(DRIVERS)}, not {','.join(drivers)!r}.")
    return tuple(drivers)


_PARSERS: dict[str, Callable[[Sequence[str]], Any]] = {
    "allow": parse_allow,
    "cluster": parse_cluster,
    "dns": parse_dns,
    "labels": parse_labels,
    "subnet": parse_subnet,
    "cache": parse_cache,
    "drivers": parse_drivers,
    "router": lambda values: values[-1] == "True",
}


def parse(options: Options) -> Settings:
    return Settings(**{name: _PARSERS[name](values) for name, values in options.items()})


def dumps(options: Options) -> str:
    """What a later install starts from, so that one without options changes no setting."""
    return json.dumps({"format": _FORMAT, "options": options}, indent=2, sort_keys=True) + "\n"


def loads(text: str) -> Options:
    try:
        saved = json.loads(text)
        if saved["format"] > _FORMAT:
            raise NarcError(f"{SETTINGS_FILE} was written by a newer narc. Upgrade narc on this node.")
        options = {name: values for name, values in saved["options"].items() if name in _PARSERS}
        if all(
            isinstance(values, list) and values and all(isinstance(each, str) for each in values)
            for values in options.values()
        ):
            return options
    except (ValueError, LookupError, TypeError, AttributeError):
        pass
    raise NarcError(f"{SETTINGS_FILE} is damaged. Delete it, and run `narc node install` again with all its options.")


def _items(values: Iterable[str]) -> list[str]:
    """An option may be repeated or hold a list with commas. An empty one clears the list."""
    items = (item.strip() for value in values for item in value.split(","))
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
