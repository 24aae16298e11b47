"""How a VM and its node talk: small raw disks in; the console and an exit code out.

Disks need no driver but the root disk's. Cloud images may lack the modules for fw_cfg, virtio-rng and the like.
"""

import ctypes
import mmap
import os
import termios
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from narc.errors import NarcError
from narc.exits import Exit
from narc.guest.runner import say

# The disks, by serial number. A guest learns their sizes when it boots, so those that differ between clones are padded.
SITE, CLONE, CREDENTIAL = "site", "clone", "credential"
CLONE_SIZE, CREDENTIAL_SIZE = 4096, 65536
# What the guest says on its console.
BAKED, READY, PASSED = "bake complete", "ready for a credential", "trial passed"
EXIT_PORT = 0xF4
_RB_POWER_OFF = 0x4321FEDC


def find_disk(serial: str) -> Path:
    for device in Path("/sys/block").glob("vd*"):
        if (device / "serial").read_text() == serial:
            return Path("/dev", device.name)
    raise NarcError(f"this VM has no {serial} disk; narc's runner job must start it")


def read_disk(device: Path) -> str:
    """A disk's text, read past the page cache, which holds what the template saw."""
    with os.fdopen(os.open(device, os.O_RDONLY | os.O_DIRECT), "rb", buffering=0) as disk:
        size = disk.seek(0, os.SEEK_END)
        with mmap.mmap(-1, size) as aligned:
            os.preadv(disk.fileno(), [aligned], 0)
            return aligned.read().strip(b"\0 ").decode(errors="replace")


def finish(work: Callable[[], int]) -> NoReturn:
    """Do the work, and whatever happens power off, with its result as QEMU's exit code."""
    code: int = Exit.GUEST_FAILED
    try:
        code = work()
    except Exception as error:
        say(f"failed: {error if isinstance(error, NarcError) else repr(error)}")
    finally:
        power_off(code)


def power_off(code: int) -> NoReturn:
    """Stop at once. The disk is thrown away, so nothing needs shutting down."""
    try:
        if os.isatty(1):
            termios.tcdrain(1)
        if code:
            _exit_qemu(code)
    finally:
        ctypes.CDLL(None).reboot(_RB_POWER_OFF)
    raise SystemExit(code)


def _exit_qemu(code: int) -> None:
    """Write to QEMU's exit port. Cloud kernels may lack /dev/port, so this runs the instruction itself."""
    if ctypes.CDLL(None).ioperm(EXIT_PORT, 1, 1) == 0:
        page = mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
        page.write(bytes([0xB0, code // 2, 0xE6, EXIT_PORT, 0xC3]))  # mov al, n; out port, al; ret
        ctypes.CFUNCTYPE(None)(ctypes.addressof(ctypes.c_char.from_buffer(page)))()
