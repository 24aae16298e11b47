"""Install GitHub's and Gitea's runners, with their checksums verified. VM and container recipes both run this:

python3 -m narc.guest.install --owner runner
"""

import argparse
import hashlib
import json
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.request
from http.client import HTTPException
from pathlib import Path
from typing import Any, NamedTuple

from narc.errors import NarcError
from narc.guest.runner import ROOT, say

GITHUB_API = "https://api.github.com/repos/actions/runner/releases"
GITHUB_FILES = "https://github.com/actions/runner/releases"
GITEA_FILES = "https://dl.gitea.com"
GITEA_VERSION = "0.2.13"
_ARM = platform.machine() == "aarch64"
_TIMEOUT = 60


class Release(NamedTuple):
    version: str
    url: str
    sha256: str


def github_release(version: str = "latest", mirror: str = "") -> Release:
    """A mirror stands for both of GitHub's addresses: it serves latest, tags/vV and download/vV/FILE."""
    url = f"{mirror.rstrip('/') or GITHUB_API}/" + (version if version == "latest" else f"tags/v{version}")
    system = "linux-arm64" if _ARM else "linux-x64"
    try:
        release = json.loads(_read(url))
        version = release["tag_name"].removeprefix("v")
        (sha256,) = re.findall(rf"<!-- BEGIN SHA {system} -->\s*([0-9a-fA-F]{{64}})", release["body"])
    except (ValueError, KeyError, TypeError):
        raise NarcError(f"{url} does not describe a runner release with a SHA-256 for {system}") from None
    file = f"download/v{version}/actions-runner-{system}-{version}.tar.gz"
    return Release(version, f"{mirror.rstrip('/') or GITHUB_FILES}/{file}", sha256)


def gitea_release(version: str = GITEA_VERSION, mirror: str = "") -> Release:
    name = "act_runner" if version.startswith("0.") else "gitea-runner"
    url = f"{mirror.rstrip('/') or GITEA_FILES}/{name}/{version}/{name}-{version}-linux-{'arm64' if _ARM else 'amd64'}"
    return Release(version, url, _read(f"{url}.sha256").decode(errors="replace").strip()[:64])


def install_github(release: Release, folder: Path) -> None:
    with tempfile.NamedTemporaryFile(dir=folder) as archive:
        _download(release, Path(archive.name))
        subprocess.run(["tar", "--no-same-owner", "-xzf", archive.name, "-C", folder], check=True)


def install_gitea(release: Release, folder: Path) -> None:
    _download(release, folder / "gitea-runner")
    (folder / "gitea-runner").chmod(0o755)


def _download(release: Release, file: Path) -> None:
    content = _read(release.url)
    if (found := hashlib.sha256(content).hexdigest()) != release.sha256.lower():
        raise NarcError(f"{release.url} has the SHA-256 {found}, but its release says {release.sha256}")
    file.write_bytes(content)


def open_url(url: str) -> Any:
    # A new opener, because urllib's shared one keeps the proxy settings that it saw first. Some CDNs refuse its name.
    request = urllib.request.Request(url, headers={"User-Agent": "narc"})
    return urllib.request.build_opener().open(request, timeout=_TIMEOUT)


def _read(url: str, retries: int = 2) -> bytes:
    try:
        with open_url(url) as reply:
            return bytes(reply.read())
    except (OSError, HTTPException, ValueError) as error:
        # One dropped connection must not throw away a whole bake.
        if retries and getattr(error, "code", 500) >= 500 and not isinstance(error, ValueError):
            time.sleep(1)
            return _read(url, retries - 1)
        raise NarcError(f"cannot download {url}: {error}") from None


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description="Install GitHub's and Gitea's runners.")
    parser.add_argument("--root", type=Path, default=ROOT)
    parser.add_argument("--owner", help="the user who will run them")
    parser.add_argument("--runner-version", default="", help="of GitHub's runner: latest (default), a number or none")
    parser.add_argument("--runner-mirror", default="")
    parser.add_argument("--gitea-runner-version", default="", help=f"a number (default {GITEA_VERSION}) or none")
    parser.add_argument("--gitea-runner-mirror", default="")
    options = parser.parse_args(arguments)
    for forge, find, install, version, mirror in [
        ("github", github_release, install_github, options.runner_version or "latest", options.runner_mirror),
        (
            "gitea",
            gitea_release,
            install_gitea,
            options.gitea_runner_version or GITEA_VERSION,
            options.gitea_runner_mirror,
        ),
    ]:
        if version != "none":
            release, folder = find(version.removeprefix("v"), mirror), options.root / forge
            folder.mkdir(parents=True, exist_ok=True)
            install(release, folder)
            say(f"installed the {forge} runner {release.version}")
    if options.owner:
        for path in [options.root, *options.root.rglob("*")]:
            if not path.is_symlink():
                shutil.chown(path, options.owner, options.owner)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except NarcError as error:
        sys.exit(f"narc: {error}")
