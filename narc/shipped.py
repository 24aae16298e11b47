"""The deployment files that come with narc."""

from pathlib import Path

_PACKAGE = Path(__file__).parent
# A wheel carries the top-level folders of the repository in narc/files.
_ROOT = _PACKAGE / "files" if (_PACKAGE / "files").is_dir() else _PACKAGE.parent


def shipped(name: str) -> Path:
    """The path of a shipped file or folder, such as `jobs/narc.nomad.hcl`."""
    return _ROOT / name
