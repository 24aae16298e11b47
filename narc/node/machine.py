"""The virtual machine. Its devices are defined only here: the runner job reads what `lay_out` writes."""

import json
import os
import re
import shlex
import shutil
import time
from pathlib import Path

from narc.errors import NarcError
from narc.guest.clone import Clone
from narc.guest.host import CLONE, CLONE_SIZE, CREDENTIAL, EXIT_PORT, SITE
from narc.guest.site import Site
from narc.node.cache import DISK
from narc.node.spec import Shape

QEMU = "qemu-system-x86_64"
MEMORY, STATE, CONFIG = "memory", "state", "machine.cfg"
# Reserved for benchmarks. QEMU's default, 10.0.2.0/24, would hide a subnet that many sites use.
NETWORK, MAC = "198.19.255", "52:54:00:12:34:56"
CPU_MODEL = {"kvm": "host", "tcg": "Nehalem"}
SANDBOX = "on,obsolete=deny,elevateprivileges=deny,resourcecontrol=deny"
# Leaves the guest's memory out of the saved state. QEMU has no command-line option for it.
IGNORE_SHARED = {"capabilities": [{"capability": "x-ignore-shared", "state": True}]}


def command(shape: Shape, folder: Path) -> list[str]:
    """As Nomad's driver and the runner job put it together, but for -snapshot and -incoming."""
    return [
        *(find(QEMU), "-machine", f"type=q35,accel={shape.accelerator}", "-nographic"),
        *("-drive", f"file={str(folder / DISK).replace(',', ',,')},if=none,id=image0"),
        *("-m", f"{shape.memory}M", "-smp", str(shape.cpus), "-cpu", CPU_MODEL[shape.accelerator]),
        *("-nodefaults", "-no-user-config", "-no-reboot", "-serial", "stdio", "-sandbox", SANDBOX),
        *("-readconfig", str(folder / CONFIG)),
    ]


def find(program: str) -> str:
    if not (path := shutil.which(program)):
        raise NarcError(f"{program} is not on PATH; install QEMU (on Debian: qemu-system-x86 and qemu-utils)")
    return path


def fingerprint() -> list[object]:
    """What a saved machine depends on besides its image and shape: QEMU, the CPU, the kernel and these devices."""
    qemu = Path(find(QEMU)).resolve()
    with Path("/proc/cpuinfo").open() as cpus:
        cpu = re.findall(r"(?m)^(?:model name|flags|microcode)\s*:.*", cpus.read(8192).partition("\n\n")[0])
    return [str(qemu), qemu.stat().st_size, qemu.stat().st_mtime, cpu, os.uname().release, devices(), CPU_MODEL]


def devices(**disks: Path) -> str:
    """No balloon: it would punch holes in the memory file that all clones share."""
    return "".join(
        [
            section("device", driver="virtio-blk-pci", drive="image0", bootindex=1),
            section("netdev", "net", type="user", net=f"{NETWORK}.0/24", ipv6="off"),
            section("device", driver="virtio-net-pci", netdev="net", mac=MAC, romfile=""),
            # Some images' GRUB does not boot without a display.
            section("device", driver="VGA", vgamem_mb=4),
            section("device", driver="isa-debug-exit", iobase=EXIT_PORT, iosize=1),
            *(
                section("drive", name, file=file, format="raw", readonly="on", snapshot="off", **{"if": "none"})
                + section("device", driver="virtio-blk-pci", drive=name, serial=name)
                for name, file in disks.items()
            ),
        ]
    )


def memory_file(shape: Shape, file: Path, *, share: bool) -> str:
    """Unshared, a clone reads the template's pages until it writes to them."""
    backend = {"qom-type": "memory-backend-file", "mem-path": file, "size": f"{shape.memory}M"}
    machine = section("machine", **{"memory-backend": "ram"})
    return section("object", "ram", share="on" if share else "off", **backend) + machine


def section(group: str, name: str = "", /, **options: object) -> str:
    header = f'[{group} "{name}"]' if name else f"[{group}]"
    return "".join([f"{header}\n", *(f'  {key} = "{value}"\n' for key, value in options.items())])


def write_site(site: Site, folder: Path) -> Path:
    """With no resolvers given, the guest asks QEMU, which asks this machine's."""
    (folder / SITE).write_text(json.dumps(site | {"dns": site["dns"] or [f"{NETWORK}.3"]}))
    return folder / SITE


def lay_out(
    template: Path, shape: Shape, folder: Path, credential: Path, hostname: str, *, trial: bool = False
) -> None:
    """Put in `folder` all that QEMU needs to start one clone of a template."""
    name = re.sub("[^a-z0-9]+", "-", hostname.lower())[-63:].strip("-") or "runner"
    clone = Clone(hostname=name, entropy=os.urandom(64).hex(), time=time.time(), trial=trial)
    (folder / CLONE).touch(0o600)
    (folder / CLONE).write_text(json.dumps(clone).ljust(CLONE_SIZE))
    (folder / DISK).unlink(missing_ok=True)
    (folder / DISK).symlink_to(template / DISK)
    config = devices(**{SITE: template / SITE, CLONE: folder / CLONE, CREDENTIAL: credential})
    if shape.resume:
        config += memory_file(shape, template / MEMORY, share=False) + _resume_script(template / STATE, folder)
    (folder / CONFIG).write_text(config)


def _resume_script(state: Path, folder: Path) -> str:
    """Nothing runs beside QEMU to send it commands, so its monitor reads them from a file."""
    commands = [
        {"execute": "qmp_capabilities"},
        {"execute": "migrate-set-capabilities", "arguments": IGNORE_SHARED},
        {"execute": "migrate-incoming", "arguments": {"uri": f"exec:cat {shlex.quote(str(state))}"}},
    ]
    (folder / "monitor.in").write_text("".join(f"{json.dumps(command)}\n" for command in commands))
    (folder / "monitor.out").write_text("")
    pipe = section("chardev", "script", backend="pipe", path=folder / "monitor")
    return pipe + section("mon", "script", chardev="script", mode="control")
