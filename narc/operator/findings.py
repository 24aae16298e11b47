"""What `narc doctor` finds."""

from dataclasses import dataclass
from enum import StrEnum, auto


class Level(StrEnum):
    OK = auto()
    WARN = auto()  # jobs run, but less safely or less well than they should
    FAIL = auto()  # jobs do not run


@dataclass(frozen=True, slots=True)
class Finding:
    level: Level
    text: str
    remedy: str = ""


def ok(text: str) -> Finding:
    return Finding(Level.OK, text)


def warn(text: str, remedy: str) -> Finding:
    return Finding(Level.WARN, text, remedy)


def fail(text: str, remedy: str = "") -> Finding:
    """Leave out the remedy if the text has it."""
    return Finding(Level.FAIL, text, remedy)
