"""The kinds of change that an install makes. Each can say what it would do, and whether it is still to do."""

import difflib
import os
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from narc.errors import NarcError
from narc.node.install.settings import USER


@dataclass(frozen=True, slots=True)
class Run:
    command: tuple[str, ...]

    def __str__(self) -> str:
        return f"run {shlex.join(self.command)}"

    def is_needed(self) -> bool:
        return True

    def apply(self) -> None:
        done = subprocess.run(self.command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise OSError(f"exit status {done.returncode}\n{(done.stderr or done.stdout).strip()}")


@dataclass(frozen=True, slots=True)
class Write:
    path: Path
    text: str

    def __str__(self) -> str:
        return f"write {self.path}"

    def is_needed(self) -> bool:
        return self._present() != self.text

    def diff(self) -> list[str]:
        return list(difflib.unified_diff(self._present().splitlines(), self.text.splitlines(), n=1, lineterm=""))[2:]

    def apply(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        # Nomad and systemd must never find half a file, even after a power cut.
        draft = self.path.with_name(f".{self.path.name}.new")
        with draft.open("w", encoding="utf-8") as file:
            file.write(self.text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self.path)

    def _present(self) -> str:
        return self.path.read_text(encoding="utf-8", errors="replace") if self.path.is_file() else ""


@dataclass(frozen=True, slots=True)
class MakeCache:
    path: Path
    uid: int

    def __str__(self) -> str:
        return f"give {self.path} to the user {USER}"

    def is_needed(self) -> bool:
        if not self.path.exists():
            return True
        if (is_foreign := self.path.stat().st_uid != self.uid) and (self.path.is_file() or any(self.path.iterdir())):
            raise NarcError(f"{self.path} holds someone else's files. Give --cache a new or empty folder.")
        return is_foreign

    def apply(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        shutil.chown(self.path, USER)


Step = Run | Write | MakeCache


def apply(step: Step) -> None:
    try:
        step.apply()
    except OSError as error:
        raise NarcError(f"Could not {step}: {error}\nMend that, and run the same command again.") from None
