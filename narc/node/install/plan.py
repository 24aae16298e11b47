"""Decides what makes a machine a runner node. No I/O but reading the shipped files."""

from collections.abc import Iterator
from pathlib import Path

from narc.errors import NarcError
from narc.node.install import network
from narc.node.install.client import FILE_NAME, PODMAN_PLUGIN, client_config
from narc.node.install.machine import BRIDGE, Firewalld, Machine
from narc.node.install.settings import SETTINGS_FILE, USER, Options, Settings, dumps, parse
from narc.node.install.steps import MakeCache, Run, Step, Write

RULES_FILE = Path("/etc/narc/narc.nft")
FIREWALL_UNIT, PODMAN_UNIT = "narc-firewall.service", "podman.socket"
_UNITS = Path("/etc/systemd/system")
_LOAD = f"/usr/sbin/nft -f {RULES_FILE}"
_FIREWALL = f"""\
# Written by `narc node install`. Stopping this unit leaves the rules in force.
[Unit]
Description=Firewall for narc's runners
After=nftables.service
Before=nomad.service

[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart={_LOAD}
ExecReload={_LOAD}

# Wanted, not required: Nomad must start for the node's other work, and runners check the rules themselves.
[Install]
WantedBy=multi-user.target nomad.service
"""
_AFTER_FLUSH = f"""\
# Written by `narc node install`. This unit flushes all rules, so put narc's back.
[Service]
ExecStartPost=-{_LOAD}
ExecReload=-{_LOAD}
ExecStopPost=-{_LOAD}
"""
_PROGRAMS = {"qemu": ["qemu-system-x86_64", "qemu-img"], "podman": ["podman"]}


def settle(saved: Options, given: Options, machine: Machine) -> Options:
    """The options in force. Whether the node was a router can be seen only before its first runner."""
    if () < machine.nomad_version < (1, 11, 2):
        version = ".".join(map(str, machine.nomad_version))
        raise NarcError(f"This node has Nomad {version}, and runners need 1.11.2 or later. Upgrade it first.")
    options = {"router": [str(machine.forwards)], **saved, **given}
    subnet = parse(options).subnet
    if clash := next((each for each in machine.networks if each.overlaps(subnet)), None):
        raise NarcError(f"The runners' subnet {subnet} overlaps this node's network {clash}. Give another --subnet.")
    if "cluster" not in options and (public := next((each for each in machine.addresses if each.is_global), None)):
        raise NarcError(
            f"This node has the public address {public}, so others may have one too, and runners could reach them. "
            "Name them all with --cluster ADDRESS,RANGE, or say that there are none with --cluster ''."
        )
    return options


def plan(options: Options, machine: Machine) -> Iterator[Step]:
    """Nomad's files come last, so that a node never offers itself before it is ready."""
    settings = parse(options)
    yield from _user(settings, machine)
    yield from _packages(settings, machine)
    if "qemu" in settings.drivers:
        yield MakeCache(settings.cache, machine.uid)
    if "podman" in settings.drivers and PODMAN_UNIT not in machine.enabled_units:
        yield _run("systemctl", "enable", "--now", PODMAN_UNIT)
    yield Write(SETTINGS_FILE, dumps(options))
    yield Write(RULES_FILE, network.rules(settings))
    yield Write(_UNITS / FIREWALL_UNIT, _FIREWALL)
    yield Write(_UNITS / "nftables.service.d/narc.conf", _AFTER_FLUSH)
    if FIREWALL_UNIT not in machine.enabled_units:
        yield _run("systemctl", "enable", FIREWALL_UNIT)
    # Always, since that mends a node whose rules were flushed or whose last install was cut short.
    yield _run("systemctl", "daemon-reload")
    yield _run("systemctl", "reload-or-restart", FIREWALL_UNIT)
    yield from open_firewalld(machine.firewalld)
    yield Write(machine.client.cni_config_dir / "narc.conflist", network.conflist(settings))
    plugins = None if machine.nomad_finds_cni else machine.distribution.cni_plugins
    config = client_config(settings, machine.client, narc=machine.narc, uid=machine.uid, cni_plugins=plugins)
    yield Write(machine.nomad_config / FILE_NAME, config)


def warnings(options: Options, machine: Machine) -> Iterator[str]:
    settings, client = parse(options), machine.client
    if not client.enabled:
        yield f"No file in {machine.nomad_config} has `client {{ enabled = true }}`, so this node will take no runner."
    if "cluster" not in options:
        yield "Runners can reach any public address. If nodes have some, even through NAT, name them with --cluster."
    if "qemu" in settings.drivers and not machine.has_kvm:
        yield "There is no /dev/kvm, so VMs cannot use KVM. Turn on virtualization, or use --driver podman."
    if "qemu" in settings.drivers and client.plugins.get("qemu", {}).get("args_allowlist"):
        yield "Nomad's qemu plugin has an args_allowlist. It must hold every flag in the runner job's args."
    if "podman" in settings.drivers and not machine.has_podman_plugin:
        yield f"Nomad has no Podman driver yet. Put HashiCorp's {PODMAN_PLUGIN} in {client.plugin_dir}."


def _user(settings: Settings, machine: Machine) -> Iterator[Step]:
    if machine.groups is None:
        account = ["--uid", str(machine.uid), "--home-dir", "/nonexistent", "--shell", "/usr/sbin/nologin"]
        yield _run("useradd", "--system", "--user-group", *account, USER)
    if "qemu" in settings.drivers and "kvm" not in (machine.groups or ()):
        yield _run("usermod", "--append", "--groups", "kvm", USER)


def _packages(settings: Settings, machine: Machine) -> Iterator[Step]:
    distribution = machine.distribution
    programs = ["nft", "iptables", *(program for driver in settings.drivers for program in _PROGRAMS[driver])]
    missing = [distribution.packages[program] for program in programs if program not in machine.programs]
    if not machine.nomad_finds_cni and not machine.has_cni_package:
        missing.append("containernetworking-plugins")
    if missing and distribution.refresh:
        yield Run(distribution.refresh)
    if missing:
        yield _run(*distribution.install, *missing)


def open_firewalld(state: Firewalld) -> Iterator[Step]:
    """Leave the bridge to narc's rules. A zone of narc's own would need a reload, which drops others' runtime rules."""
    trust = ["--zone=trusted", f"--change-interface={BRIDGE}"]
    if state is Firewalld.STOPPED:
        yield _run("firewall-offline-cmd", *trust)
    if state is Firewalld.RUNNING:
        yield _run("firewall-cmd", "--permanent", *trust)
        yield _run("firewall-cmd", *trust)


def _run(*command: str) -> Run:
    return Run(command)
