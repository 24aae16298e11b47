"""Keeps the lab off the machine's network."""

import ctypes
import os
import subprocess
from pathlib import Path

from lab.programs import IS_ROOT

_CLONE_NEWNS, _CLONE_NEWNET = 0x20000, 0x40000000

# Where the lab's servers listen. Guests cannot reach loopback, so as root it is an address reserved for documentation.
ADDRESS = "192.0.2.1" if IS_ROOT else "127.0.0.1"


def isolate() -> None:
    """Move this thread, and all that it starts, into a new network with no way out. Without root, stay on loopback."""
    if not IS_ROOT:
        return
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET | _CLONE_NEWNS):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    # Labs that run side by side must not share network namespaces or address leases.
    for folder in "/run/netns", "/var/lib/cni":
        Path(folder).mkdir(exist_ok=True)
        subprocess.run(["mount", "-t", "tmpfs", "lab", folder], check=True)
    subprocess.run(["ip", "-batch", "-"], input=f"link set lo up\naddr add {ADDRESS} dev lo\n", text=True, check=True)
