"""Make a stranger of a clone, which wakes with the template's randomness, clock, name and machine id."""

import contextlib
import fcntl
import os
import socket
import struct
import time
from pathlib import Path
from typing import TypedDict

_RNDADDENTROPY, _RNDRESEEDCRNG = 0x40085203, 0x5207


class Clone(TypedDict):
    hostname: str
    entropy: str  # in hex
    time: float
    trial: bool


def become(clone: Clone) -> None:
    _reseed(bytes.fromhex(clone["entropy"]))
    _set_clock(clone["time"])
    _set_hostname(clone["hostname"])
    _set_machine_id(os.urandom(16).hex())


def _reseed(entropy: bytes) -> None:
    with Path("/dev/urandom").open("wb") as device:
        fcntl.ioctl(device, _RNDADDENTROPY, struct.pack("ii", 8 * len(entropy), len(entropy)) + entropy)
        fcntl.ioctl(device, _RNDRESEEDCRNG)


def _set_clock(prepared: float) -> None:
    """Each source is a little behind: the node's stamp by QEMU's start-up, the hardware clock by its whole seconds."""
    hardware = 0
    with contextlib.suppress(OSError):
        hardware = int(Path("/sys/class/rtc/rtc0/since_epoch").read_text())
    time.clock_settime(time.CLOCK_REALTIME, max(prepared, hardware))


def _set_hostname(name: str) -> None:
    socket.sethostname(name)
    Path("/etc/hostname").write_text(f"{name}\n")
    with Path("/etc/hosts").open("a") as hosts:
        hosts.write(f"127.0.1.1 {name}\n")


def _set_machine_id(new: str) -> None:
    file = Path("/etc/machine-id")
    old = file.read_text().strip()
    file.write_text(f"{new}\n")
    # journald goes on writing under the id that it started with, and journalctl looks under the new one.
    for journals in Path("/run/log/journal"), Path("/var/log/journal"):
        if (journals / old).is_dir():
            (journals / new).symlink_to(old)
