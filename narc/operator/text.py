"""Text for a terminal."""

import re
import unicodedata

_ESCAPES = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(\x07|\x1b\\)|[ -/]*[0-~])")


def printable(text: object, keep: str = "") -> str:
    """Others' text, without what could move the cursor or reorder a line. `keep` names control characters to spare."""
    spaced = re.sub(r"[\t\n]", lambda space: space[0] if space[0] in keep else " ", _ESCAPES.sub("", str(text)))
    return "".join(char for char in spaced if char in keep or unicodedata.category(char) not in ("Cc", "Cf", "Cs"))


def age(seconds: float) -> str:
    minutes, second = divmod(int(seconds), 60)
    hours, minute = divmod(minutes, 60)
    return f"{hours}h{minute:02}m" if hours else f"{minute}m{second:02}s" if minute else f"{second}s"
