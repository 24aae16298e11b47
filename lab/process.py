"""Starting, awaiting and ending the lab's processes."""

import contextlib
import itertools
import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

# Below the range that the kernel gives to outgoing connections, so that a restarted server gets its port back.
_ports = itertools.count(10000 + os.getpid() % 40 * 250)


def free_port() -> int:
    while True:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port := next(_ports)))
            return port


def wait_for(condition: Callable[[], T | None], what: str, timeout: float = 60, every: float = 0.05) -> T:
    """The first true value of `condition`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout:g} s for {what}")
        time.sleep(every)
    return value


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    """A folder that every user may enter, with a path short enough for unix sockets."""
    with tempfile.TemporaryDirectory(prefix="lab", dir="/tmp", ignore_cleanup_errors=True) as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)


class Daemon:
    """A process that logs to a file, and can be stopped and started again."""

    process: subprocess.Popen[bytes]

    def __init__(self, command: Sequence[str | Path], log: Path, env: Mapping[str, str] | None = None) -> None:
        self.command, self.log = command, log
        self.env = {"PATH": os.environ["PATH"], "HOME": str(log.parent), **(env or {})}
        self.start()

    def start(self) -> None:
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                self.command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self.env,
                cwd=self.log.parent,
                start_new_session=True,
            )

    def stop(self, how: signal.Signals = signal.SIGTERM) -> int:
        self.process.send_signal(how)
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self.process.wait(15)
        self.process.kill()
        return self.process.wait()
