"""A node's image cache. An entry is a folder that appears whole, by one rename, and never changes.

v1/base/SHA256            a download
v1/image/RECIPE-TIME      a baked image
v1/template/IMAGE-SHAPE   a saved machine, on top of its image
v1/work/NAME              what the holder of lock/NAME is building
v1/note/NAME              a small fact, such as a job's last good image
"""

import contextlib
import fcntl
import json
import os
import shutil
import struct
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from narc.errors import NarcError

KINDS = "base", "image", "template"
DISK = "disk.qcow2"
_INFO = "info.json"
_FLOCK = "hhqqi"


def report(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


class Entry(NamedTuple):
    folder: Path

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def id(self) -> str:
        return f"{self.folder.parent.name}/{self.name}"

    @property
    def disk(self) -> Path:
        return self.folder / DISK

    def exists(self) -> bool:
        return (self.folder / _INFO).exists()

    def info(self) -> dict[str, Any]:
        return dict(json.loads((self.folder / _INFO).read_text()))

    def touch(self) -> None:
        os.utime(self.folder / _INFO)

    def last_used(self) -> float:
        return (self.folder / _INFO).stat().st_mtime

    def size(self) -> int:
        return sum(file.stat().st_blocks * 512 for file in self.folder.iterdir())

    def is_open(self) -> bool:
        """QEMU holds byte locks on every disk that it has open, backing files included."""
        with self.disk.open("rb") as disk:
            blocker = fcntl.fcntl(disk, fcntl.F_GETLK, struct.pack(_FLOCK, fcntl.F_WRLCK, 0, 0, 0, 0))
        return bool(struct.unpack(_FLOCK, blocker)[0] != fcntl.F_UNLCK)


class Busy(NarcError):
    """Another process holds the lock."""


class Cache:
    def __init__(self, folder: Path) -> None:
        self.root = folder.absolute() / "v1"

    def create(self) -> None:
        # Private, because a template holds the site's settings, and a proxy's password may be among them.
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        for name in *KINDS, "work", "lock", "note":
            (self.root / name).mkdir(exist_ok=True)

    def entry(self, kind: str, name: str) -> Entry:
        return Entry(self.root / kind / name)

    def entries(self, kind: str, prefix: str = "") -> list[Entry]:
        return [Entry(info.parent) for info in sorted(self.root.glob(f"{kind}/{prefix}*/{_INFO}"))]

    def note(self, name: str, *, since: float = 0) -> Any:
        """A note's value, or None if it has not been written since that time."""
        with contextlib.suppress(FileNotFoundError, ValueError):
            file = self.root / "note" / name
            return json.loads(file.read_text()) if file.stat().st_mtime >= since else None
        return None

    def notes(self, prefix: str, *, since: float) -> list[Any]:
        return [note for file in self.root.glob(f"note/{prefix}*") if (note := self.note(file.name, since=since))]

    def write_note(self, name: str, value: object) -> None:
        draft = self.root / "note" / f".{os.urandom(8).hex()}"
        draft.write_text(json.dumps(value))
        # The kernel's own stamps lag the clock by a tick.
        os.utime(draft, (time.time(), time.time()))
        draft.replace(draft.with_name(name))

    @contextlib.contextmanager
    def lock(self, name: str, *, wait: bool = True, shared: bool = False) -> Iterator[None]:
        """The kernel frees the lock of a process that dies."""
        with (self.root / "lock" / name).open("a") as file:
            try:
                fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
            except BlockingIOError:
                raise Busy(f"another process is building {name}") from None
            yield

    @contextlib.contextmanager
    def workshop(self, name: str, *, wait: bool = True, retry_after: float = 0) -> Iterator[Path]:
        """An empty folder in which only this process builds `name`.

        Those who waited for a build that failed get its error, as do all who come in the next `retry_after` seconds.
        """
        asked = time.time()
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(self.lock(name, wait=False))
            except Busy as busy:
                if not wait:
                    raise
                report(f"Waiting: {busy}")
                stack.enter_context(self.lock(name))
            if failure := self.note(f"failed-{name}", since=asked - retry_after):
                raise NarcError(failure)
            work = self.root / "work" / name
            shutil.rmtree(work, ignore_errors=True)
            work.mkdir()
            stack.callback(shutil.rmtree, work, ignore_errors=True)
            try:
                yield work
            except NarcError as error:
                self.write_note(f"failed-{name}", str(error))
                raise
            (self.root / "note" / f"failed-{name}").unlink(missing_ok=True)

    def publish(self, work: Path, entry: Entry, **info: object) -> None:
        (work / _INFO).write_text(json.dumps({"created": time.time(), **info}))
        for path in [*work.iterdir(), work]:
            descriptor = os.open(path, os.O_RDONLY)
            os.fsync(descriptor)
            os.close(descriptor)
        shutil.rmtree(entry.folder, ignore_errors=True)
        work.rename(entry.folder)

    def claim(self, *entries: Entry) -> bool:
        """Mark entries as just used, which keeps the collector off them for a while. False if one is not there."""
        with self.lock("collector", shared=True):
            if not all(entry.exists() for entry in entries):
                return False
            for entry in entries:
                entry.touch()
            return True

    def discard(self, entry: Entry) -> None:
        """Take an entry away at once. `sweep` frees its space."""
        entry.folder.rename(self.root / "work" / f"discarded-{os.urandom(8).hex()}")

    def sweep(self) -> None:
        """Delete what was discarded, and what builders left when they were killed."""
        for work in self.root.glob("work/*"):
            if work.name.startswith("discarded-"):
                shutil.rmtree(work, ignore_errors=True)
                continue
            with contextlib.suppress(Busy), self.lock(work.name, wait=False):
                shutil.rmtree(work, ignore_errors=True)
