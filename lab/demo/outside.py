"""The demo's two ways through the wall of its network: in to the Gitea, and out to a user's own forge."""

import contextlib
import os
import socket
import subprocess
import threading
from collections.abc import Iterator
from ipaddress import ip_address
from pathlib import Path
from typing import NoReturn
from urllib.parse import urlsplit

import click
import psutil

from lab import namespace, vm
from lab.demo.show import follow, heading, status
from lab.node import runner_user
from lab.nomad import cluster
from lab.process import scratch, wait_for
from lab.proxy import relay
from lab.service import Narc, Table, running, scale_set
from narc.errors import NarcError
from narc.operator.init import IMAGES, pin, read_target

RESOLVER = "10.0.2.3"  # slirp4netns's own, which asks the machine's


def let_in(door: socket.socket, server: tuple[str, int]) -> str:
    """Pass the connections of a socket that was opened before the lab was isolated. Returns its address."""

    def carry(near: socket.socket) -> None:
        with near, socket.create_connection(server) as far:
            relay(near, far)

    def accept() -> NoReturn:
        while True:
            threading.Thread(target=carry, args=[door.accept()[0]], daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    return f"127.0.0.1:{door.getsockname()[1]}"


def serve(url: str, forge: str, token_file: Path, *, lab_image: bool) -> None:
    """Serve a real forge until interrupted. The machine's own network and firewall stay as they are."""
    try:
        url = read_target(url, forge).url
        image = {} if lab_image else _ubuntu()
    except NarcError as error:
        raise click.ClickException(str(error)) from None
    allow = [namespace.ADDRESS, *_forge_addresses(url)]
    machine = [
        each.address for card in psutil.net_if_addrs().values() for each in card if each.family == socket.AF_INET
    ]
    dns = namespace.ADDRESS if lab_image else RESOLVER
    with _isolated_with_a_way_out(), cluster() as nomad, vm.vm_node(nomad, allow=allow, cluster=machine, dns=dns):
        heading("Preparing the image. The first time, this takes some minutes.")
        if (upkeep := vm.run_upkeep(nomad, **image))["ClientStatus"] != "complete":
            raise click.ClickException(nomad.logs(upkeep["ID"], next(iter(upkeep["TaskStates"])), "stderr"))
        linux = scale_set("nomad-linux", vm.register_vm_job(nomad, **image), max=2)
        target = {"url": url, "forge": forge, "auth": {"token_file": str(token_file)}, "scaleset": [linux]}
        with running(nomad, target, wait=False) as narc:
            wait_for(lambda: narc.leads() or narc.log("out of touch") or narc.daemon.process.poll(), "narc")
            if not narc.leads():
                raise click.ClickException("narc cannot serve that forge; its log is above")
            status(narc)
            heading("Serving jobs with `runs-on: nomad-linux`. Ctrl-C lets them finish, then ends the demo.")
            try:
                follow(narc)
            finally:
                _wind_down(narc, target)


def _wind_down(narc: Narc, target: Table) -> None:
    """A configuration cannot be empty, so the scale set gives way to one whose forge is never reached."""
    heading("Removing the demo's runners and scale set from your forge.")
    narc.reload(target | {"url": "http://127.0.0.1:1/none"})
    wait_for(lambda: narc.log("scale set wound down"), "running jobs to finish", timeout=24 * 3600, every=0.5)


def _ubuntu() -> dict[str, object]:
    url, checksum = pin(IMAGES["qemu"])
    subprocess.run(["usermod", "--append", "--groups", "kvm", runner_user().pw_name], check=True)
    return {"image_url": url, "image_sha256": checksum, "accelerator": "kvm", "memory": 4096, "disk": 20480}


def _forge_addresses(url: str) -> list[str]:
    """Runners may reach a forge that is on a private network or on this machine, at its one port."""
    parts = urlsplit(url)
    try:
        address = socket.gethostbyname(parts.hostname or "")
    except OSError:
        raise click.BadParameter(f"cannot find the host of {url}", param_hint="--url") from None
    if ip_address(address).is_loopback:
        raise click.BadParameter("VMs cannot reach loopback; give the forge's network address", param_hint="--url")
    return [f"{address}:{parts.port or (443 if parts.scheme == 'https' else 80)}"]


@contextlib.contextmanager
def _isolated_with_a_way_out() -> Iterator[None]:
    """slirp4netns stays on the machine's network, and makes the lab's connections as an ordinary program would."""
    slirp = f"read _ && exec slirp4netns --configure --disable-host-loopback --mtu=65520 {os.getpid()} tap0"
    quiet = subprocess.DEVNULL
    with (
        subprocess.Popen(
            ["sh", "-c", slirp], stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
        ) as helper,
        scratch() as folder,
    ):
        try:
            namespace.isolate()
            assert helper.stdin
            helper.stdin.write(b"\n")
            helper.stdin.flush()
            wait_for(lambda: "tap0" in psutil.net_if_addrs(), "slirp4netns", timeout=10)
            (folder / "resolv.conf").write_text(f"nameserver {RESOLVER}\n")
            subprocess.run(["mount", "--bind", folder / "resolv.conf", "/etc/resolv.conf"], check=True)
            yield
        finally:
            helper.terminate()
