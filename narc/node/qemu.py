"""Running QEMU to build something, and following the guest's console."""

import collections
import contextlib
import ctypes
import json
import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from threading import Timer

from narc.errors import NarcError
from narc.node.cache import report
from narc.node.machine import find
from narc.node.spec import Shape

_PR_SET_PDEATHSIG = 1
_CONTROL = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\x1bc|[\x00-\x08\x0b-\x1f]")
_SAID = re.compile(r"narc: (.*)")


class Console:
    def __init__(self, process: subprocess.Popen[str], task: str) -> None:
        self.process, self.task = process, task
        self.said: list[str] = []
        self.timed_out = False
        self._tail: collections.deque[str] = collections.deque(maxlen=60)
        self._started = time.monotonic()

    def expect(self, message: str) -> None:
        """Pass on the guest's progress until it says this."""
        assert self.process.stdout
        for raw in self.process.stdout:
            if line := _CONTROL.sub("", raw).strip():
                self._tail.append(line)
            if said := _SAID.search(line):
                self.said.append(said[1])
                report(f"  {time.monotonic() - self._started:4.0f} s  {said[1]}")
                if said[1] == message:
                    return
        raise self.failure("took too long" if self.timed_out else f"failed (QEMU's status: {self.process.wait()})")

    def wait(self) -> None:
        """Until QEMU has ended, and whatever it started."""
        assert self.process.stdout
        self._tail.extend(self.process.stdout.read().splitlines())
        if status := self.process.wait():
            raise self.failure(f"did not end well (QEMU's status: {status})")

    def failure(self, how: str) -> NarcError:
        return NarcError("\n  | ".join([f"{self.task} {how}. The end of its console:", *self._tail]))

    def time_out(self) -> None:
        self.timed_out = True
        self.process.kill()


@contextlib.contextmanager
def running(task: str, command: list[str], work: Path, timeout: float, fds: Sequence[int] = ()) -> Iterator[Console]:
    report(task)
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        env=os.environ | {"TMPDIR": str(work)},
        pass_fds=fds,
        preexec_fn=_die_with_parent,
    ) as process:
        console = Console(process, task)
        timer = Timer(timeout, console.time_out)
        timer.start()
        try:
            yield console
        finally:
            timer.cancel()
            timer.join()
            process.kill()


def img(*arguments: str | Path) -> str:
    done = subprocess.run([find("qemu-img"), *arguments], capture_output=True, text=True, preexec_fn=_die_with_parent)
    if done.returncode:
        raise NarcError(done.stderr.strip())
    return done.stdout


def virtual_size(disk: Path) -> float:
    """In MB."""
    return int(json.loads(img("info", "--output=json", "--force-share", disk))["virtual-size"]) / 2**20


@contextlib.contextmanager
def scratch(work: Path) -> Iterator[Path]:
    """A folder for what a build needs but does not keep."""
    with tempfile.TemporaryDirectory(dir=work) as folder:
        yield Path(folder)


def check_accelerator(shape: Shape) -> None:
    if shape.accelerator == "kvm" and not os.access("/dev/kvm", os.R_OK | os.W_OK):
        raise NarcError(
            "/dev/kvm is missing or closed to this user. Enable virtualization and add the user to the group kvm, "
            "or choose the accelerator tcg, which is software emulation and many times slower."
        )


def _die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
