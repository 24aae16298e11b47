"""The real programs that the lab runs, and the cache that keeps them."""

import asyncio
import functools
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

REPO = Path(__file__).parent.parent
IS_ROOT = os.geteuid() == 0
# Outside any home folder, because unprivileged tasks run programs from it.
CACHE = Path(os.environ.get("LAB_CACHE", "/var/tmp/narc-lab" if IS_ROOT else Path.home() / ".cache/narc-lab"))
TOOLS = Path(sys.executable).parent
CONDA = {"nomad": "1.11.3", "gitea": "1.25.5", "actions-runner": "2.324.0", "nomad-driver-podman": "0.5.2"}


def cached(name: str, build: Callable[[Path], object]) -> Path:
    """The cache's folder `name`, which `build` fills unless it has done so before."""
    folder, done = CACHE / name, CACHE / f"{name}.done"
    with FileLock(CACHE / f"{name}.lock"):
        if not done.exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            build(folder)
            done.touch()
    return folder


def conda(package: str) -> Path:
    """The prefix of a conda-forge package."""

    async def install(prefix: Path) -> None:
        import rattler

        print(f"Installing {package} {CONDA[package]}", flush=True)
        spec = f"{package}={CONDA[package]}"
        records = await rattler.solve(["conda-forge"], [spec], virtual_packages=rattler.VirtualPackage.detect())
        await rattler.install(records, prefix, show_progress=False)

    return cached(f"{package}-{CONDA[package]}", lambda prefix: asyncio.run(install(prefix)))


def program(name: str) -> Path:
    return conda(name) / "bin" / name


def debian(*packages: str) -> None:
    """Install whichever of these Debian packages are missing."""
    states = subprocess.run(["dpkg-query", "-Wf", "${db:Status-Status}\n", *packages], capture_output=True, text=True)
    if states.stdout.split() != ["installed"] * len(packages):
        print("Installing", *packages, flush=True)
        apt = functools.partial(subprocess.run, check=True, env=os.environ | {"DEBIAN_FRONTEND": "noninteractive"})
        apt(["apt-get", "update", "-qq"])
        apt(["apt-get", "install", "-qq", "--no-install-recommends", *packages], stdout=subprocess.DEVNULL)


@functools.cache
def installed_narc(*, offline: bool = True) -> Path:
    """The `narc` command as a user gets it: from this checkout's wheel, which lies beside it, and open to all users."""
    with tempfile.TemporaryDirectory() as dist:
        subprocess.run([TOOLS / "hatchling", "build", "-twheel", "-d", dist], cwd=REPO, check=True, capture_output=True)
        (wheel,) = Path(dist).iterdir()

        def install(folder: Path) -> None:
            uv: list[str | Path] = [TOOLS / "uv", "-q", *(["--offline"] if offline else [])]
            subprocess.run([*uv, "venv", "-p", "/usr/bin/python3" if IS_ROOT else sys.executable, folder], check=True)
            options: list[str | Path] = ["--compile-bytecode", "-c", REPO / "requirements-dev.txt"]
            subprocess.run([*uv, "pip", "install", "-p", folder, *options, shutil.copy(wheel, folder)], check=True)

        return cached(f"narc-{hashlib.sha256(wheel.read_bytes()).hexdigest()[:12]}", install) / "bin/narc"
