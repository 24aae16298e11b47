"""A web server with all that a bake downloads: the cloud image, its packages and both runners."""

import contextlib
import functools
import hashlib
import json
import subprocess
import threading
from collections.abc import Iterator
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from socketserver import BaseServer
from typing import Any

from lab.namespace import ADDRESS
from lab.process import scratch
from lab.programs import CONDA, REPO, cached, conda
from lab.vm import image
from lab.vm.image import MIRROR, MIRROR_PORT
from narc.guest.install import GITEA_VERSION

RUNNER_VERSION = CONDA["actions-runner"]
# The recipe settings that point a bake here.
RECIPE = {"runner_mirror": f"{MIRROR}/github", "gitea_runner_mirror": f"{MIRROR}/gitea"}


class Mirror:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.requests: list[str] = []
        self.add("cloud.qcow2", image.cloud_image())
        self.add("debian", image.packages())
        self.add("busybox.tar", image.busybox())
        self.release(RUNNER_VERSION)
        gitea = f"gitea/act_runner/{GITEA_VERSION}/act_runner-{GITEA_VERSION}-linux-amd64"
        self.add(gitea, (REPO / "lab/gitea_runner.py").read_text())
        self.add(f"{gitea}.sha256", f"{sha256(self.folder / gitea)}  {Path(gitea).name}\n")

    def add(self, name: str, content: Path | str) -> str:
        """Serve a file, a folder or some text. Returns its URL."""
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        if isinstance(content, Path):
            path.symlink_to(content)
        else:
            path.write_text(content)
        return f"{MIRROR}/{name}"

    def release(self, version: str) -> None:
        """Announce GitHub's runner as the latest release, under this version."""
        self.add(f"github/download/v{version}/actions-runner-linux-x64-{version}.tar.gz", runner_archive())
        notes = f"<!-- BEGIN SHA linux-x64 -->{sha256(runner_archive())}<!-- END SHA linux-x64 -->"
        for name in "latest", f"tags/v{version}":
            self.add(f"github/{name}", json.dumps({"tag_name": f"v{version}", "body": notes}))

    def handler(self) -> type[SimpleHTTPRequestHandler]:
        mirror = self

        class Handler(SimpleHTTPRequestHandler):
            protocol_version = "HTTP/1.1"

            def __init__(self, *connection: Any) -> None:
                super().__init__(*connection, directory=mirror.folder)

            def log_request(self, *_: object) -> None:
                mirror.requests.append(self.path)

            def log_message(self, *_: object) -> None:
                pass

        return Handler


@contextlib.contextmanager
def serving(server: BaseServer) -> Iterator[None]:
    with server:
        threading.Thread(target=server.serve_forever, args=[0.1], daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


@contextlib.contextmanager
def mirror() -> Iterator[Mirror]:
    """The mirror at lab.vm.image.MIRROR, where the cloud image's apt looks. Isolate the network first."""
    with scratch() as folder:
        files = Mirror(folder)
        with serving(ThreadingHTTPServer((ADDRESS, MIRROR_PORT), files.handler())):
            yield files


def runner_archive() -> Path:
    def pack(folder: Path) -> None:
        tar = ["tar", "-I", "gzip -1", "--exclude=./externals/*", "-cf", str(folder / "runner.tar.gz"), "."]
        subprocess.run(tar, cwd=conda("actions-runner") / "lib/actions-runner", check=True)

    return cached(f"runner-archive-{RUNNER_VERSION}", pack) / "runner.tar.gz"


@functools.cache
def sha256(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
