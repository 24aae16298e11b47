"""A template: an image in one shape, booted, saved before any credential exists, and proven by a trial."""

import shlex
import socket
import time
from pathlib import Path

from qemu.qmp import QMPError
from qemu.qmp.legacy import QEMUMonitorProtocol

from narc.errors import NarcError
from narc.guest.host import CLONE, CLONE_SIZE, CREDENTIAL, CREDENTIAL_SIZE, PASSED, READY, SITE
from narc.node import machine, qemu
from narc.node.cache import DISK, Entry
from narc.node.spec import Shape, Spec

TIMEOUT = 600


def make_template(image: Entry, spec: Spec, work: Path) -> None:
    """For a plain boot, the template is only a disk of the right size."""
    qemu.check_accelerator(spec.shape)
    if (least := qemu.virtual_size(image.disk)) > spec.shape.disk:
        raise NarcError(f"disk is {spec.shape.disk} MB, but this image needs at least {least:.0f}")
    qemu.img("create", "-f", "qcow2", "-F", "qcow2", "-b", image.disk, work / DISK, f"{spec.shape.disk}M")
    machine.write_site(spec.site, work)
    if spec.shape.resume:
        _save(spec.shape, work)
    _try(spec.shape, work)


def _save(shape: Shape, work: Path) -> None:
    ours, theirs = socket.socketpair()
    with ours, theirs, qemu.scratch(work) as scratch:
        (scratch / DISK).symlink_to(work / DISK)
        blanks = {CLONE: _blank(scratch / CLONE, CLONE_SIZE), CREDENTIAL: _blank(scratch / CREDENTIAL, CREDENTIAL_SIZE)}
        (scratch / machine.CONFIG).write_text(
            machine.devices(**{SITE: work / SITE}, **blanks)
            + machine.memory_file(shape, work / machine.MEMORY, share=True)
            + machine.section("chardev", "qmp", backend="socket", fd=theirs.fileno())
            + machine.section("mon", "qmp", chardev="qmp", mode="control")
        )
        command = machine.command(shape, scratch)
        with qemu.running("Booting the template", command, scratch, TIMEOUT, [theirs.fileno()]) as console:
            theirs.close()
            console.expect(READY)
            try:
                _migrate(ours, work / machine.STATE)
            except (QMPError, EOFError) as error:
                raise console.failure(f"worked, but saving it did not ({error})") from None
            console.process.terminate()
            console.wait()


def _migrate(connection: socket.socket, state: Path) -> None:
    with QEMUMonitorProtocol(connection) as monitor:
        monitor.connect()
        monitor.cmd("migrate-set-capabilities", **machine.IGNORE_SHARED)
        monitor.cmd("migrate", uri=f"exec:cat >{shlex.quote(str(state))}")
        while (progress := monitor.cmd_raw("query-migrate")["return"])["status"] != "completed":
            if progress["status"] in ("failed", "cancelled"):
                raise QMPError(progress.get("error-desc", progress["status"]))
            time.sleep(0.02)


def _try(shape: Shape, work: Path) -> None:
    with qemu.scratch(work) as scratch:
        machine.lay_out(work, shape, scratch, _blank(scratch / CREDENTIAL, CREDENTIAL_SIZE), "trial", trial=True)
        command = [*machine.command(shape, scratch), "-snapshot", *(["-incoming", "defer"] if shape.resume else [])]
        with qemu.running("Trying the template", command, scratch, TIMEOUT) as console:
            console.expect(PASSED)
            console.wait()


def _blank(file: Path, size: int) -> Path:
    file.write_bytes(bytes(size))
    return file
