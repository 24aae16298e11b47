"""Looks at a machine, and changes nothing."""

import grp
import json
import platform
import pwd
import re
import shutil
import subprocess
from dataclasses import dataclass
from enum import Enum
from ipaddress import IPv4Address, IPv4Network
from pathlib import Path
from typing import Any

from narc.errors import NarcError
from narc.node.install.client import Client, read_client
from narc.node.install.settings import USER

BRIDGE = "narc0"
_CNI_PLUGINS = ("bridge", "firewall", "host-local")
_NOBODY = 65534


@dataclass(frozen=True, slots=True, kw_only=True)
class Distribution:
    refresh: tuple[str, ...]
    install: tuple[str, ...]
    cni_plugins: Path
    packages: dict[str, str]  # by the program that each provides


DEBIAN = Distribution(
    refresh=("apt-get", "update"),
    # Left alone, Ubuntu's needrestart restarts services after an install, Nomad among them.
    install=(
        *("env", "DEBIAN_FRONTEND=noninteractive", "NEEDRESTART_SUSPEND=1"),
        *("apt-get", "install", "--yes", "--no-remove", "--no-install-recommends"),
    ),
    cni_plugins=Path("/usr/lib/cni"),
    packages={
        "nft": "nftables",
        "iptables": "iptables",
        "qemu-system-x86_64": "qemu-system-x86",
        "qemu-img": "qemu-utils",
        "podman": "podman",
    },
)
FEDORA = Distribution(
    refresh=(),
    install=("dnf", "install", "--assumeyes"),
    cni_plugins=Path("/usr/libexec/cni"),
    packages=DEBIAN.packages
    | {"iptables": "iptables-nft", "qemu-system-x86_64": "qemu-system-x86-core", "qemu-img": "qemu-img"},
)


class Firewalld(Enum):
    ABSENT, STOPPED, RUNNING, DONE = "absent", "stopped", "running", "lets runners through"


@dataclass(frozen=True, slots=True, kw_only=True)
class Machine:
    distribution: Distribution
    narc: Path
    nomad_config: Path
    client: Client
    programs: frozenset[str]
    nomad_finds_cni: bool
    has_cni_package: bool
    has_podman_plugin: bool
    has_kvm: bool
    nomad_version: tuple[int, ...] = ()  # empty if there is no nomad command to ask
    uid: int  # that of the user `narc`, or a free one
    groups: frozenset[str] | None  # None while there is no such user
    enabled_units: frozenset[str]
    firewalld: Firewalld
    forwards: bool
    addresses: tuple[IPv4Address, ...]
    networks: tuple[IPv4Network, ...]  # attached to the machine, the runners' aside


def observe(narc: Path, nomad_config: Path, units: list[str]) -> Machine:
    distribution = distribution_of(platform.freedesktop_os_release())
    if not Path("/run/systemd/system").is_dir():
        raise NarcError("This machine does not run systemd. `narc node install --render DIR` writes the files to use.")
    client = read_client(nomad_config)
    user = next((user for user in pwd.getpwall() if user.pw_name == USER), None)
    if user and user.pw_uid == 0:
        raise NarcError(f"The user {USER} is root under another name. Runners need an unprivileged one: remove it.")
    _check_runnable(narc)
    nomad_says = _says("nomad", "version") if shutil.which("nomad") else ""
    taken = {user.pw_uid for user in pwd.getpwall()}
    return Machine(
        distribution=distribution,
        narc=narc,
        nomad_config=nomad_config,
        client=client,
        programs=frozenset(name for name in distribution.packages if shutil.which(name)),
        nomad_finds_cni=all(shutil.which(name, path=client.cni_path) for name in _CNI_PLUGINS),
        has_cni_package=(distribution.cni_plugins / "bridge").exists(),
        has_podman_plugin=any(client.plugin_dir.glob("nomad-driver-podman")),
        nomad_version=tuple(map(int, re.findall(r"\d+", nomad_says)[:3])),
        has_kvm=Path("/dev/kvm").exists(),
        uid=user.pw_uid if user else max(set(range(100, 999)) - taken),
        groups=frozenset(group.gr_name for group in grp.getgrall() if USER in group.gr_mem) if user else None,
        enabled_units=frozenset(unit for unit in units if _says("systemctl", "is-enabled", unit) == "enabled"),
        firewalld=firewalld_state(),
        forwards=Path("/proc/sys/net/ipv4/ip_forward").read_text().strip() == "1",
        addresses=tuple(IPv4Address(each["local"]) for link in _ip("address") for each in link["addr_info"]),
        networks=tuple(
            IPv4Network(route["dst"])
            for route in _ip("route", "show", "scope", "link")
            if route["dst"] != "default" and route.get("dev") != BRIDGE
        ),
    )


def distribution_of(release: dict[str, str]) -> Distribution:
    family = [release.get("ID", ""), *release.get("ID_LIKE", "").split()]
    if {"debian", "ubuntu"} & set(family):
        return DEBIAN
    if family[0] == "fedora":
        return FEDORA
    raise NarcError(
        f"narc sets up Debian, Ubuntu and Fedora, not {release.get('PRETTY_NAME', family[0])}. On NixOS use the "
        "flake's nixosModules.node. Elsewhere, `narc node install --render DIR` writes the files to use."
    )


def _check_runnable(narc: Path) -> None:
    """Every runner starts with this program, run without privilege, which rules out a copy in root's home."""
    try:
        subprocess.run(
            [narc, "--version"], check=True, capture_output=True, cwd="/", user=_NOBODY, group=_NOBODY, extra_groups=[]
        )
    except (OSError, subprocess.CalledProcessError):
        raise NarcError(
            f"Runners start with {narc}, which users other than root cannot run. Install narc where all can read it, "
            "such as a virtual environment in /opt/narc, and run that copy."
        ) from None


def firewalld_state() -> Firewalld:
    if not shutil.which("firewall-cmd"):
        return Firewalld.ABSENT
    question = ["--zone=trusted", f"--query-interface={BRIDGE}"]
    if _says("firewall-cmd", "--state") != "running":
        return Firewalld.DONE if _says("firewall-offline-cmd", *question) == "yes" else Firewalld.STOPPED
    done = all(_says("firewall-cmd", *scope, *question) == "yes" for scope in ([], ["--permanent"]))
    return Firewalld.DONE if done else Firewalld.RUNNING


def _ip(*arguments: str) -> list[dict[str, Any]]:
    return [entry for entry in json.loads(_says("ip", "-json", "-4", *arguments) or "[]") if entry]


def _says(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()
    except OSError as error:
        raise NarcError(f"Cannot run {command[0]}: {error.strerror}. Install it, and try again.") from None
