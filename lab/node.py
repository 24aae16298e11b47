"""A Nomad client set up as a runner node, from the files that `narc node install` writes."""

import pwd
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path

from filelock import FileLock

from lab.namespace import ADDRESS
from lab.nomad import Nomad
from lab.process import Daemon
from lab.programs import CACHE, installed_narc
from narc.node.install import network
from narc.node.install.client import Client, client_config
from narc.node.install.machine import DEBIAN
from narc.node.install.settings import USER, Settings, parse_allow, parse_cluster, parse_dns, parse_labels


def add_runner_node(
    nomad: Nomad,
    name: str = "node1",
    *,
    labels: str = "*",
    allow: Iterable[str] = (ADDRESS,),
    cluster: Iterable[str] = (),
    dns: str = ADDRESS,
    cache: Path | None = None,
    config: str = "",
    cpu: int = 400_000,
    memory: int = 400_000,
) -> Daemon:
    """Start a client with the network `cni/narc` and load the firewall, which all of a lab's nodes share.

    Its meta is `narc_bin`, `narc_cache`, `narc_labels` and `narc_dns`: the runners' DNS servers, with commas between.
    A guest must be told those, since the node's own resolver is out of its reach. raw_exec runs only as narc or nobody.
    """
    settings = Settings(
        allow=parse_allow(allow),
        cluster=parse_cluster(cluster),
        dns=parse_dns([dns]),
        labels=parse_labels([labels]),
        cache=cache or nomad.folder / f"{name}-images",
    )
    uid = runner_user().pw_uid
    settings.cache.mkdir(parents=True, exist_ok=True)
    shutil.chown(settings.cache, USER, USER)
    networks = nomad.folder / f"{name}-cni"
    networks.mkdir()
    (networks / "narc.conflist").write_text(network.conflist(settings))
    load_firewall(settings)
    client = client_config(settings, Client(), narc=installed_narc(), uid=uid, cni_plugins=DEBIAN.cni_plugins)
    # Within one file Nomad merges repeated blocks.
    own = f'client {{ cni_config_dir = "{networks}" }}\n'
    return nomad.add_client(name, client + own + config, cpu=cpu, memory=memory)


def runner_user() -> pwd.struct_passwd:
    """The unprivileged user of a runner's tasks, made if this machine lacks it."""
    with FileLock(CACHE / "user.lock"):
        if USER not in {user.pw_name for user in pwd.getpwall()}:
            subprocess.run(["useradd", "--system", "--user-group", "--shell", "/usr/sbin/nologin", USER], check=True)
    return pwd.getpwnam(USER)


def load_firewall(settings: Settings) -> None:
    nft(network.rules(settings))


def unload_firewall() -> None:
    nft("delete table inet narc\ndelete table bridge narc\n")


def nft(script: str) -> None:
    """Run nftables commands, but never on the machine's own network."""
    if ADDRESS not in subprocess.check_output(["ip", "address", "show", "lo"], text=True):
        raise RuntimeError("call lab.namespace.isolate() before changing the firewall")
    subprocess.run(["nft", "-f", "-"], input=script, text=True, check=True)
