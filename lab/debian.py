"""What the tests of `narc node install` need: a Debian VM with Nomad and narc on it, and a real firewalld."""

import base64
import contextlib
import json
import os
import shutil
import subprocess
import xmlrpc.client
from collections.abc import Iterator
from http.client import HTTPException
from pathlib import Path
from typing import cast

from lab.node import nft
from lab.process import Daemon, free_port, scratch, wait_for
from lab.programs import cached, debian, installed_narc, program
from lab.vm import image
from lab.vm.mirror import mirror

_SHELL = """\
import subprocess, xmlrpc.server
server = xmlrpc.server.SimpleXMLRPCServer(("", 7000))
server.register_function(lambda script: subprocess.getstatusoutput(script), "run")
server.serve_forever()
"""
_UNIT = "[Service]\nExecStart={}\nKillMode=process\n[Install]\nWantedBy=multi-user.target\n"
_BUS = """<busconfig>
  <listen>{address}</listen>
  <policy context="default"><allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/></policy>
</busconfig>"""


class DebianVM:
    """The lab's cloud image under emulation, with the unit nomad.service and a root shell for the test."""

    def __init__(self, folder: Path) -> None:
        self.narc, self._port = installed_narc(), free_port()
        self._make_disks(folder)
        command = [
            *("qemu-system-x86_64", "-machine", "q35,accel=tcg", "-cpu", "Nehalem", "-m", "2G", "-nographic"),
            *("-nic", f"user,model=virtio,ipv6=off,hostfwd=tcp:127.0.0.1:{self._port}-:7000"),
            *("-drive", f"file={image.cloud_image()},if=virtio,snapshot=on"),
            *("-drive", f"file={folder}/programs.raw,format=raw,if=virtio"),
            *("-drive", f"driver=vvfat,dir={folder}/seed,label=cidata,readonly=on,if=virtio"),
        ]
        self.qemu = Daemon(command, folder / "console")

    def _make_disks(self, folder: Path) -> None:
        venv = self.narc.parent.parent
        shutil.copytree(venv, folder / "programs", symlinks=True)
        shutil.copy(program("nomad"), folder / "programs/bin")
        image.run(["mkfs.ext4", "-q", "-d", folder / "programs", folder / "programs.raw", "500M"])
        files = {
            "/opt/shell.py": _SHELL,
            "/etc/systemd/system/shell.service": _UNIT.format("/usr/bin/python3 /opt/shell.py"),
            "/etc/systemd/system/nomad.service": _UNIT.format(f"{venv}/bin/nomad agent -config /etc/nomad.d"),
            "/etc/cloud/cloud-init.disabled": "",
            "/etc/apt/sources.list.d/qemu.list": f"deb [trusted=yes] {image.MIRROR}/qemu ./\n",
        }
        user_data = {
            "cloud_init_modules": ["write_files", "mounts", "bootcmd"],
            "cloud_config_modules": [],
            "cloud_final_modules": [],
            "write_files": [{"path": path, "content": text} for path, text in files.items()],
            "mounts": [["/dev/vdb", str(venv), "ext4", "ro"]],
            "bootcmd": [f"ln -s {venv}/bin/nomad /usr/bin", "systemctl enable --now --no-block shell"],
        }
        (folder / "seed").mkdir()
        (folder / "seed/user-data").write_text(f"#cloud-config\n{json.dumps(user_data)}")
        (folder / "seed/meta-data").write_text('{"instance-id": "node"}')

    def run(self, script: str, *, status: int = 0) -> str:
        """What a shell script prints. It must end with `status`."""
        with xmlrpc.client.ServerProxy(f"http://127.0.0.1:{self._port}") as shell:
            found, output = cast("tuple[int, str]", shell.run(f"set -e\n{script}"))
        if found != status:
            raise RuntimeError(f"{script}\nended with {found}:\n{output}")
        return output

    def write(self, path: str, text: str) -> None:
        self.run(f"mkdir -p $(dirname {path}); echo {base64.b64encode(text.encode()).decode()} | base64 -d >{path}")

    def boot_id(self) -> str | None:
        with contextlib.suppress(OSError, HTTPException):
            return self.run("cat /proc/sys/kernel/random/boot_id")
        return None

    def reboot(self) -> None:
        before = self.boot_id()
        with contextlib.suppress(OSError, HTTPException):
            self.run("systemctl reboot")
        wait_for(lambda: self.boot_id() not in (None, before), "the VM to reboot", timeout=600, every=0.5)


@contextlib.contextmanager
def debian_vm() -> Iterator[DebianVM]:
    with scratch() as folder, mirror() as files:
        files.add("qemu", qemu_packages())
        vm = DebianVM(folder)
        try:
            wait_for(vm.boot_id, "the VM to boot", timeout=600, every=0.5)
            yield vm
        finally:
            vm.qemu.stop()


def qemu_packages() -> Path:
    """An apt repository with QEMU and all that it depends on."""

    def download(folder: Path) -> None:
        print("Fetching QEMU for the Debian VM", flush=True)
        image.run(["apt-get", "update", "-qq"])
        elsewhere = ["-oDir::State::status=/dev/null", f"-oDir::Cache::archives={folder}", "-oAPT::Sandbox::User=root"]
        wanted = ["--download-only", "--no-install-recommends", "qemu-system-x86", "qemu-utils"]
        image.run(["apt-get", "install", "-qq", *elsewhere, *wanted])
        image.make_repository(folder)

    return cached("qemu-packages", download)


def firewalld_files() -> Path:
    """Unpacked rather than installed, because installing it would start it on this machine's own network."""

    def unpack(folder: Path) -> None:
        image.run(["apt-get", "update", "-qq"])
        image.run(
            ["apt-get", "download", "-qq", "-oAPT::Sandbox::User=root", "firewalld", "python3-firewall"], cwd=folder
        )
        for deb in list(folder.glob("*.deb")):
            image.run(["dpkg-deb", "--extract", deb, folder])

    debian("dbus-daemon", "python3-dbus", "python3-gi", "python3-nftables")
    return cached("firewalld", unpack)


@contextlib.contextmanager
def firewalld() -> Iterator[dict[str, str]]:
    """firewalld in the lab's namespace, on a bus of its own. Gives the environment in which firewall-cmd finds it."""
    files = firewalld_files()
    nft("")  # refuses outside the lab's namespace
    with scratch() as folder, contextlib.ExitStack() as daemons:
        env = {
            "DBUS_SYSTEM_BUS_ADDRESS": f"unix:path={folder}/bus",
            "PATH": f"{files}/usr/bin:{os.environ['PATH']}",
            "PYTHONPATH": f"{files}/usr/lib/python3/dist-packages",
        }
        (folder / "bus.conf").write_text(_BUS.format(address=env["DBUS_SYSTEM_BUS_ADDRESS"]))
        daemons.callback(Daemon(["dbus-daemon", f"--config-file={folder}/bus.conf"], folder / "bus.log").stop)
        wait_for((folder / "bus").exists, "D-Bus")
        shutil.copytree(files / "etc/firewalld", folder / "etc")
        paths = [
            f"--system-config={folder}/etc",
            f"--default-config={files}/usr/lib/firewalld",
            f"--log-file={folder}/log",
        ]
        daemons.callback(
            Daemon([files / "usr/sbin/firewalld", "--nofork", "--nopid", *paths], folder / "out", env).stop
        )
        wait_for(
            lambda: subprocess.run(["firewall-cmd", "-q", "--state"], env=env).returncode == 0, "firewalld", every=0.3
        )
        yield env
