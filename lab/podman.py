"""Runner containers in the lab: the shipped recipes on a Debian base, Podman's service, and a node with its driver."""

import contextlib
import hashlib
import json
import subprocess
from collections.abc import Iterator, Sequence
from http.server import ThreadingHTTPServer
from pathlib import Path
from typing import Any

import httpx

from lab.node import add_runner_node
from lab.nomad import Nomad
from lab.process import Daemon, scratch, wait_for
from lab.programs import REPO, TOOLS, cached, program
from lab.vm.mirror import Mirror, serving
from narc.node.install.client import PODMAN_PLUGIN
from narc.shipped import shipped

KINDS = "ubuntu", "deb"  # those that Debian can stand in for
_BASE = "localhost/lab-debian"
_INPUTS = ["images/container/*", "narc/guest/*.py", "narc/exits.py", "lab/gitea_runner.py", "lab/podman.py"]
# Podman's defaults may be above what this machine lets a process raise its limits to.
_ULIMITS = ["nofile=4096:4096", "nproc=16384:16384"]


class Podman:
    """Podman with settings and storage of its own, which needs neither systemd nor the machine's network."""

    def __init__(self, folder: Path, images: Path | None = None) -> None:
        self.folder, self.socket = folder, folder / "podman.sock"
        self._nodes: list[tuple[Nomad, str]] = []
        (folder / "containers.conf").write_text(f"""
            [containers]
            default_ulimits = {json.dumps(_ULIMITS)}
            [engine]
            runtime = "runc"
            cgroup_manager = "cgroupfs"
            events_logger = "file"
            lock_type = "file"
            tmp_dir = "{folder}/tmp"
            [network]
            network_config_dir = "{folder}/networks"
        """)
        (folder / "storage.conf").write_text(f"""
            [storage]
            driver = "overlay"
            graphroot = "{folder}/storage"
            runroot = "{folder}/run"
            [storage.options]
            additionalimagestores = {json.dumps([f"{images}/storage"] if images else [])}
        """)
        self.env = {"CONTAINERS_CONF": f"{folder}/containers.conf", "CONTAINERS_STORAGE_CONF": f"{folder}/storage.conf"}

    def run(self, *arguments: str | Path) -> str:
        done = subprocess.run([*self.command(), *arguments], capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"podman {arguments[0]}: {done.stdout[-2000:]}{done.stderr[-2000:]}")
        return done.stdout

    def command(self) -> list[str]:
        return ["env", *(f"{name}={value}" for name, value in self.env.items()), "podman"]

    def add_node(self, nomad: Nomad, name: str = "node1", *, config: str = "", **node: Any) -> Daemon:
        """`add_runner_node`, with the Podman driver."""
        driver = f"""
            plugin_dir = "{self.folder}/plugins"
            plugin "{PODMAN_PLUGIN}" {{
              config {{
                socket_path = "unix://{self.socket}"
                volumes {{ enabled = false }}
              }}
            }}
        """
        agent = add_runner_node(nomad, name, config=driver + config, **node)
        wait_for(lambda: nomad.node(name)["Drivers"].get("podman", {}).get("Healthy"), "the Podman driver")
        self._nodes.append((nomad, name))
        return agent

    def empty(self) -> None:
        """Remove all containers, and let the drivers see that. Without the service, their tasks would never end."""

        def tasks() -> list[dict[str, Any]]:
            lists = (nomad.call("GET", "/allocations", filter=f'NodeName == "{name}"') for nomad, name in self._nodes)
            return [(each["TaskStates"] or {}).get("container", {}) for found in lists for each in found]

        self.run("rm", "--all", "--force", "--time=0")
        with contextlib.suppress(TimeoutError, httpx.TransportError):
            wait_for(lambda: all(task.get("State") != "running" for task in tasks()), "the tasks to end", timeout=10)


def register(nomad: Nomad, name: str = "narc-runner-podman", **variables: object) -> str:
    """Register the shipped job. Its default image is the lab's."""
    return nomad.register(shipped("jobs/narc-runner-podman.nomad.hcl").read_text(), {"name": name} | variables)


@contextlib.contextmanager
def service() -> Iterator[Podman]:
    """Podman's API, with the lab's images and no container. Its containers go with it."""
    with scratch() as folder:
        podman = Podman(folder, images())
        (folder / "plugins").mkdir()
        (folder / "plugins" / PODMAN_PLUGIN).symlink_to(program(PODMAN_PLUGIN))
        daemon = Daemon([*podman.command(), "system", "service", "--time=0", f"unix://{podman.socket}"], folder / "log")
        try:
            wait_for(podman.socket.exists, "Podman's service")
            yield podman
        finally:
            podman.empty()
            daemon.stop()
            subprocess.run(["umount", "--quiet", "--lazy", folder / "storage/overlay"], check=False)


@contextlib.contextmanager
def container_runners(nomad: Nomad, name: str = "node1", labels: Sequence[str] = (), **node: Any) -> Iterator[str]:
    """A new node that runs containers. Gives the id of a registered runner job."""
    with service() as podman:
        podman.add_node(nomad, name, **node)
        yield register(nomad, labels=list(labels))


def images() -> Path:
    """A Podman folder with localhost/narc-runner-KIND. It lasts, so that a changed recipe reuses its layers."""
    store = cached("podman", _import_base)
    files = sorted(file for pattern in _INPUTS for file in REPO.glob(pattern) if file.is_file())
    cached(f"podman-{hashlib.sha256(b''.join(map(Path.read_bytes, files))).hexdigest()[:12]}", lambda _: _build(store))
    return store


def _import_base(store: Path) -> None:
    print("Building a Debian container image", flush=True)
    hooks = [
        *(f"--dpkgopt=path-exclude=/usr/share/{folder}/*" for folder in ["doc", "info", "locale", "man"]),
        "--dpkgopt=force-unsafe-io",
        f"--customize-hook=copy-in {TOOLS / 'act'} /usr/local/bin",
    ]
    subprocess.run(["mmdebstrap", "--quiet", "--variant=apt", *hooks, "bookworm", store / "base.tar"], check=True)
    Podman(store).run(
        "import", "--change=ENV=PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin", store / "base.tar", _BASE
    )
    (store / "base.tar").unlink()


def _build(store: Path) -> None:
    print("Building the runner containers", flush=True)
    with scratch() as folder, serving(server := ThreadingHTTPServer(("127.0.0.1", 0), Mirror(folder).handler())):
        mirror = f"http://127.0.0.1:{server.server_port}"
        options = f"--runner-mirror={mirror}/github --gitea-runner-mirror={mirror}/gitea"
        for kind in KINDS:
            # One image can run containers itself, for the test of `privileged`.
            packages = "podman runc" if kind == "deb" else ""
            arguments = {"KIND": kind, "UBUNTU": _BASE, "PACKAGES": packages, "RUNNER_OPTIONS": options}
            Podman(store).run(
                *("build", "--network=host", "--pull=never", f"--tag=narc-runner-{kind}"),
                *(f"--ulimit={limit}" for limit in _ULIMITS),
                *(f"--build-arg={name}={value}" for name, value in arguments.items()),
                *("--file", REPO / "images/container/Containerfile", REPO),
            )
